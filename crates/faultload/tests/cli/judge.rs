//! Tests `faultload judge` on handwritten histories, and on a collection whose verdicts are known.

use crate::support::{FinishedCommand, TestEnvironment, assert_contains_all, print_uncaptured};
use serde_json::{Value, json};
use std::path::{Path, PathBuf};
use std::{env, fs};

/// Builds an EDN history from entries such as `0 invoke write 1`, which are separated by `|`.
pub fn edn(entries: &str) -> String {
    let line = |entry: &str| {
        let [process, kind, function, value] = Vec::from_iter(entry.trim().splitn(4, ' ')).try_into().unwrap();
        format!("{{:process {process}, :type :{kind}, :f :{function}, :value {value}}}\n")
    };
    entries.split('|').map(line).collect()
}

pub fn judge(history: &str, options: &str) -> FinishedCommand {
    let env = TestEnvironment::new();
    env.write("history", history);
    env.run(&format!("faultload judge history {options}"))
}

fn counterexample(history: &str) -> Value {
    judge(history, "--json").assert_exit_code(1).json()["counterexample"].take()
}

fn lines(counterexample: &Value) -> Value {
    counterexample["operations"]
        .as_array()
        .unwrap()
        .iter()
        .map(|operation| operation["invoked"]["line"].clone())
        .collect()
}

const WRITES: &str = "0 invoke write 1 | 0 ok write 1 | 0 invoke write 2";

#[test]
fn a_read_during_a_write_may_see_either_value() {
    for value in [1, 2] {
        let history = edn(&format!("{WRITES} | 1 invoke read nil | 1 ok read {value} | 0 ok write 2"));
        assert_eq!(
            judge(&history, "").assert_success().stdout,
            "Linearizable. Operations: 3, unknown: 0, left out: 0.\n"
        );
    }
}

#[test]
fn a_stale_read_is_shown_with_processes_lines_and_times() {
    let history = edn(&format!(
        "{WRITES} | 0 ok write 2 | 2 invoke read nil | 2 ok read 2 | 1 invoke read nil :time 1500000000 | 1 ok read 1"
    ));
    let table = "   process  operation  invoked             completed
   0        write 1    line 1              line 2
*  0        write 2    line 3              line 4
*  1        read 1     line 7, 1.500000 s  line 8
";
    assert_contains_all(&judge(&history, "").assert_exit_code(1).stdout, &["Not linearizable.", table]);
    let found = counterexample(&history);
    let read = json!({"process": 1, "f": "read", "value": 1, "invoked": {"line": 7, "time": 1_500_000_000},
        "completed": {"line": 8, "time": null}, "core": true});
    assert_eq!((&found["minimal"], &found["operations"][2]), (&json!(true), &read));
}

#[test]
fn an_unknown_write_may_take_effect_late_or_never_and_a_failed_one_never() {
    let reads = "1 invoke read nil | 1 ok read 1 | 1 invoke read nil | 1 ok read";
    for (ending, last, status) in
        [("0 info write 2 |", 2, 0), ("0 info write 2 |", 1, 0), ("", 2, 0), ("0 fail write 2 |", 2, 1)]
    {
        judge(&edn(&format!("{WRITES} | {ending} {reads} {last}")), "").assert_exit_code(status);
    }
}

#[test]
fn two_cas_cannot_both_replace_one_value() {
    let history = edn(
        "0 invoke write 1 | 0 ok write 1 | 0 invoke cas [1 2] | 1 invoke cas [1 3] | 0 ok cas [1 2] | 1 ok cas [1 3]",
    );
    assert_eq!(lines(&counterexample(&history)), json!([1, 3, 4]));
}

#[test]
fn the_register_starts_empty_unless_told_otherwise() {
    for (value, initial) in
        [("0", "0"), ("-1", "-1"), ("2.0", "2"), ("\"a b\"", "'a b'"), (":on", ":on"), ("true", "true")]
    {
        let history = edn(&format!("0 invoke read nil | 0 ok read {value}"));
        judge(&history, "").assert_exit_code(1);
        judge(&history, &format!("--initial {initial}")).assert_success();
    }
    judge(&edn("0 invoke read nil | 0 ok read \"0\""), "--initial 0").assert_exit_code(1);
}

#[test]
fn a_read_of_nil_passes_only_before_the_first_write() {
    let (read, write) = ("0 invoke read nil | 0 ok read nil", "0 invoke write 1 | 0 ok write 1");
    for options in ["", "--initial 0"] {
        let passed = judge(&edn(&format!("{read} | {write}")), options).assert_success();
        assert_eq!(passed.stderr.contains("initial value, 0"), !options.is_empty());
        assert_contains_all(
            &judge(&edn(&format!("{write} | {read}")), options).assert_exit_code(1).stdout,
            &["read nil"],
        );
    }
}

#[test]
fn keys_are_judged_apart() {
    let start = "0 invoke write [:x 1] | 0 ok write [:x 1] | 0 invoke cas [:y [nil 2]] | 0 ok cas [:y [nil 2]]";
    let history = |key| edn(&format!("{start} | 1 invoke read [{key} nil] | 1 ok read [{key} 1]"));
    assert_contains_all(&judge(&history(":x"), "").assert_success().stdout, &["keys: 2"]);
    assert_eq!(counterexample(&history(":y"))["key"], ":y");
}

#[test]
fn a_key_may_be_a_field_and_a_cas_may_be_flat() {
    let writes = "0 invoke write 1 :key :a | 0 ok write 1 | 0 invoke cas [nil 2] :key :b | 0 ok cas [nil 2] :key :b";
    for (key, status) in [(":a", 0), (":b", 1), (":c", 1)] {
        judge(&edn(&format!("{writes} | 1 invoke read nil :key {key} | 1 ok read 1")), "").assert_exit_code(status);
    }
    for (old, status) in [(1, 0), (3, 1)] {
        let history =
            format!("0 invoke write [:a 1] | 0 ok write [:a 1] | 0 invoke cas [:a {old} 2] | 0 ok cas [:a {old} 2]");
        judge(&edn(&history), "").assert_exit_code(status);
    }
}

#[test]
fn logs_that_were_joined_end_to_end_are_refused_or_ordered_by_time() {
    let writer =
        "0 invoke write 1 :time 10 | 0 ok write 1 :time 20 | 0 invoke write 2 :time 50 | 0 ok write 2 :time 60";
    let reader = |time: f64| format!("1 invoke read nil :time {time} | 1 ok read 1 :time {}", time + 0.5);
    let (correct, stale) = (format!("{writer} | {}", reader(30.0)), format!("{} | {writer}", reader(60.25)));
    for (history, by_time) in [(edn(&correct), 0), (edn(&stale), 1)] {
        assert_contains_all(&judge(&history, "").assert_exit_code(2).stderr, &["by its :time", "--order time"]);
        judge(&history, "--order time").assert_exit_code(by_time);
        judge(&history, "--order file").assert_exit_code(1);
    }
    judge(&edn(&format!("{writer} | {}", reader(60.0))), "--order time").assert_success();
    assert_contains_all(&judge(&edn(WRITES), "--order time").assert_exit_code(2).stderr, &["line 1:", "needs a :time"]);
}

#[test]
fn times_out_of_order_among_invocations_or_among_completions_do_no_harm() {
    let history = "0 invoke write 1 :time 2 | 1 invoke read nil :time 1 | 0 ok write 1 :time 4 | 1 ok read 1 :time 3";
    assert_eq!(judge(&edn(history), "").assert_success().stderr, "");
    assert_contains_all(&judge(&edn(&history.replace(":time", ":shard")), "").assert_success().stderr, &[":shard"]);
}

#[test]
fn jepsens_own_index_outweighs_times_that_are_slightly_out_of_order() {
    let history =
        "0 invoke write 1 :time 1 :index 0 | 0 ok write 1 :time 9 :index 1 | 1 invoke read nil :time 8 :index 2";
    judge(&edn(&format!("{history} | 1 ok read 1 :time 10 :index 3")), "").assert_success();
    judge(&edn(&format!("{history} | 1 ok read nil :time 10 :index 3")), "").assert_exit_code(1);
}

#[test]
fn every_form_of_a_history_gets_the_same_counterexample() {
    let plain = edn(
        "0 invoke write \"a\" | 0 ok write \"a\" | :nemesis info start {\"n1\" #{:n2}} | 1 invoke read nil | 1 ok read nil",
    );
    let json = r#"{"process": 0, "type": "invoke", "f": "write", "value": "a"}
        {":process":0,":type":":ok",":f":":write",":value":"a"}
        {"process": "nemesis", "type": "info", "f": "start", "value": {"n1": ["n2"]}}
        {"process": 1, "type": "invoke", "f": "read"}
        {"process": 1, "type": "ok", "f": "read", "value": null}"#;
    let records = plain.replace("{:process", "#jepsen.history.Op{:error [#object[E 0x1 \"}\"]] :process");
    let commented = format!("({})", plain.replace('\n', " ; a comment ]\n"));
    let windows = format!("\u{feff}[{}]\r\n", json.replace('\n', ",\r\n"));
    for history in [&plain, &format!("[{plain}]"), &records, &commented, json, &windows] {
        assert_eq!(lines(&counterexample(history)), json!([1, 4]), "{history}");
    }
}

#[test]
fn text_from_the_file_cannot_control_the_terminal() {
    let history = edn("\"\x1b[2J\" invoke read nil | \"\x1b[2J\" ok read [\"\u{9b}\" \"\x07\"]");
    assert!(!judge(&history, "").assert_exit_code(1).stdout.contains(['\x1b', '\u{9b}', '\x07']));
}

#[test]
fn a_spent_budget_gives_no_verdict() {
    let history = edn(WRITES);
    assert_contains_all(&judge(&history, "--budget 0s").assert_exit_code(3).stdout, &["No verdict", "--budget"]);
    let verdict = judge(&history, "--budget 0s --json").assert_exit_code(3).json();
    assert_eq!((&verdict["linearizable"], &verdict["exhausted"]), (&Value::Null, &json!("time")));
}

#[test]
fn a_history_in_which_nothing_succeeded_passes_with_a_note() {
    for entries in ["0 invoke write 1 | 0 fail write 1", ":nemesis info kill nil"] {
        assert_contains_all(&judge(&edn(entries), "").assert_success().stderr, &["no operation succeeded"]);
    }
}

#[test]
fn bad_input_gets_its_line_and_its_cause() {
    let (env, start) = (TestEnvironment::new(), edn("0 invoke write 1 | 0 ok write 1"));
    let then = |entries| start.clone() + &edn(entries);
    for (history, pieces) in [
        (String::new(), ["history:", "nothing to judge"]),
        ("[]".into(), ["history:", "nothing to judge"]),
        (edn("0 invoke write 1 | 0 info write 1"), ["history:", "nothing to judge"]),
        ("process,type\n".into(), ["line 1:", "not an entry"]),
        (format!("[{start}"), ["line 3:", "no closing ]"]),
        (format!("[{start}] []"), ["line 3:", "one history"]),
        (format!("{start}{{:process 1,\n:type\n"), ["line 3:", "cut short"]),
        (format!("{start}{{:process 1,\n:value [1}}\n"), ["line 4:", "a ] is missing"]),
        (format!("{start}{{\"process\": 1,\n\"f\" 1}}"), ["line 4:", "bad JSON"]),
        (format!("{start}{{:process 1 :f :read}}"), ["line 3:", "no :type"]),
        (format!("{start}{{:error [{}", "1 ".repeat(3 << 20)), ["line 3:", "4 MiB"]),
        (then("0 invoke add 1"), ["line 3:", "read, write and cas"]),
        (then("0 done read 1"), ["line 3:", "invoke, ok, fail or info"]),
        (then("0 ok read 1"), ["line 3:", "completes nothing"]),
        (then("0 invoke read nil | 0 ok write 1"), ["line 4:", "completes nothing"]),
        (then("0 invoke read nil | 0 invoke read nil"), ["line 4:", "of line 3"]),
        (then("0 invoke write 2 | 0 ok write 3"), ["line 4:", "invocation on line 3"]),
        (then("0 invoke cas 2"), ["line 3:", "[old new]"]),
        (then("0 invoke write [:x 2]"), ["line 3:", "every operation a key"]),
        (then("0 invoke write 2 :key :x"), ["line 3:", "every operation a key"]),
        (then("0 invoke write 2 :register 7"), ["line 3:", "rename it to :key"]),
        (then("0 invoke write 2 :value 3"), ["line 3:", ":value twice"]),
        (then("0 invoke write 2 :time :noon"), ["line 3:", "a number or a date"]),
        (then("0 invoke write 2 :index 5 | 0 ok write 2 :index 4"), ["line 4:", "by its :index"]),
        (then(":nemesis invoke write 2 | :nemesis ok write 2"), ["line 4:", "nemesis uses the register"]),
        (edn("0 invoke read nil :key 1 | 0 ok read 1 :key 2"), ["line 2:", "invocation on line 1"]),
        (edn("0 invoke read [1 nil] | 0 ok read [2 1]"), ["line 2:", "one key"]),
        (edn("0 invoke read nil") + "{:process 0 :type :ok :f :read :result 1}", ["line 2:", ":result is not read"]),
        (r#"{"process":0,"type":"invoke","f":"write","value":1,":value":2}"#.into(), ["line 1:", "value twice"]),
        (then("0 invoke write {:x 2}"), ["line 3:", "collection"]),
        (r#"{"process":0,"type":"invoke","f":"write","value":99999999999999999999}"#.into(), ["line 1:", "digits"]),
    ] {
        env.write("history", history);
        env.assert_rejected("faultload judge history", &pieces);
    }
    env.write("binary", b"\n\xff\xfe");
    env.assert_rejected("faultload judge binary", &["line 2:", "UTF-8"]);
    fs::File::create(env.path("huge")).unwrap().set_len(1 << 30).unwrap();
    env.assert_rejected("faultload judge huge", &["512 MiB"]);
    env.assert_rejected("faultload judge absent", &["cannot read absent"]);
    env.assert_rejected("faultload judge history --initial '[1 2]'", &["--initial", "collection"]);
}

#[test]
fn the_histories_of_knossos_get_their_known_verdicts() {
    let named = env::var_os("FAULTLOAD_HISTORIES").map(PathBuf::from);
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../shared/histories");
    let Some(folder) = named.or(beside.is_dir().then_some(beside)) else {
        return print_uncaptured(
            "NOT RUN: set FAULTLOAD_HISTORIES to the data/cas-register folder of jepsen-io/knossos",
        );
    };
    let env = TestEnvironment::new();
    for (name, status) in [("good", 0), ("bad", 1)] {
        let files = Vec::from_iter(fs::read_dir(folder.join(name)).unwrap().map(|entry| entry.unwrap().path()));
        assert!(!files.is_empty(), "{name} has no histories");
        for file in files.iter().map(|file| file.canonicalize().unwrap()) {
            let output = env.command("faultload").args(["judge", "--initial", "0", "--json"]).arg(&file).output();
            let verdict =
                FinishedCommand::from_output(&file.to_string_lossy(), output.unwrap()).assert_exit_code(status).json();
            assert!(status == 0 || verdict["counterexample"]["minimal"] == true, "{verdict:#}");
        }
    }
}
