//! Experiment files: their variables and variants, campaigns in them, and their mistakes.

use crate::experiments::idle;
use crate::support::{TestEnvironment, assert_contains_all};

#[test]
fn a_mistake_gets_its_line_its_cause_and_the_nearest_name_before_anything_starts() {
    let env = TestEnvironment::new();
    // The mistake is on the last line of each.
    for (rest, pieces) in [
        ("comand = 'x'", &["unknown key comand", "command"][..]),
        ("restart = 'allways'", &["allways", "always"]),
        ("after = 'web'", &["would wait for itself"]),
        ("user = 'no-such-user'", &["no user no-such-user"]),
        ("ready = { log = '(' }", &["no regular expression"]),
        ("count = 100000", &["at most 500"]),
        ("count = 'two'", &["two"]),
        ("[network]\ndelay = 5", &["5 is not a time", "500ms"]),
        ("[network]\nloss = '110%'", &["not a share"]),
        ("[workload]\nkind = 'http'\ntarget = 'wbe'", &["wbe", "web"]),
        ("[workload]\nkind = 'http'\ntarget = 'web'\nreads = 'serializable'", &["no use for reads"]),
        ("[workload]\nkind = 'http'\ntarget = 'web'\npath = \"/a\\r\\nX: 1\"", &["a path starts with /"]),
        ("[sensors.cpu]", &["column cpu already"]),
        ("[[faults]]\nkind = 'partiton'", &["partiton", "partition"]),
        ("[[faults]]\nkind = 'kill'\ntarget = 'web-2'", &["web-2", "web-1"]),
        ("[[faults]]\nkind = 'kill'\ntarget = { group = 'web', pik = 1 }", &["pik", "pick"]),
        ("[[faults]]\nkind = 'kill'\ntarget = { where = 'memroy > 1' }", &["memroy", "memory"]),
        ("[[faults]]\nkind = 'kill'\ntarget = 'web'\nwhen = 'SELECT 1 FROM ndoes'", &["ndoes", "nodes"]),
        ("[[faults]]\nkind = 'kill'\ntarget = 'web'\nat = '9s'", &["would not fire"]),
        ("[[faults]]\nkind = 'kill'\ntarget = 'web'\nloss = '1%'", &["no use for loss"]),
        ("[[faults]]\nkind = 'kill'\ntarget = 'web'\nname = 'first'\nafter = 'frist'", &["frist", "first"]),
        ("[[faults]]\nkind = 'partition'\ntarget = 'web'", &["no other host"]),
        ("[[faults]]\nkind = 'syscall'\ntarget = 'web'\nerrors = 'ENOSPAC'", &["ENOSPAC", "ENOSPC"]),
        ("[[faults]]\nkind = 'powerloss'", &["power-loss"]),
        ("[[faults]]\nkind = 'memory'\ntarget = 'web'\nlimit = '64 megs'", &["not a size", "64MiB"]),
        ("[[faults]]\nkind = 'cpu'\ntarget = 'web'\nlimit = '0%'", &["share of a core"]),
        ("[[faults]]\nkind = 'device'\ntarget = 'web'\ndevice = '/dev/urandm'", &["/dev/urandom"]),
        ("[[faults]]\nkind = 'disk-error'\ntarget = 'web'\non = 'wirte'", &["wirte", "write"]),
        ("[[faults]]\nkind = 'clock'\ntarget = 'web'\njump = '-1s'\nclock = 'both'", &["never goes back"]),
        ("[[faults]]\nkind = 'kill'\ntarget = 'web'\nweight = 2", &["[faultload]"]),
        ("[variants.a]\nexpect = 'availabilty > 0'", &["availabilty", "availability"]),
        ("site = 'eu", &[]),
    ] {
        let text = format!("duration = '5s'\n[nodes.web]\ncommand = 'true'\n{rest}");
        env.write("bad.toml", &text);
        let line = format!("bad.toml: line {}:", text.lines().count());
        for command in ["validate", "run"] {
            env.assert_rejected(&format!("faultload {command} bad.toml"), &[&[&*line], pieces].concat());
        }
    }
    env.write("empty.toml", "");
    env.assert_rejected("faultload run empty.toml", &["nothing to run"]);
    env.assert_rejected("faultload run absent.toml", &["cannot read absent.toml"]);
}

#[test]
fn a_file_that_was_saved_on_windows_runs_the_same() {
    let env = TestEnvironment::new();
    let text = "duration = '100ms'\n[nodes.a]\nready = { log = 'b' }\ncommand = '''\necho a \\\n b\nsleep 9\n'''\n";
    env.write("experiment.toml", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    env.run("faultload run experiment.toml --out run.db").assert_success();
    assert_eq!(env.results("run.db").log_of("a-1"), "a b");
}

#[test]
fn variants_share_one_file_and_set_goes_before_them() {
    let env = TestEnvironment::new();
    let text = r#"duration = "100ms"
        expect = "operations = 0"
        vars = { COUNT = 1, WORD = "plain" }
        variants.one = {}
        variants.two = { vars = { COUNT = "2", WORD = "own" }, expect = "operations > 0" }
        nodes.a = { count = "$COUNT", command = 'echo "$WORD"; sleep 9', ready = { log = "." } }"#;
    env.write("experiment.toml", text);
    let run = env.run("faultload run experiment.toml --out run.db --json --set 'WORD=$(id); x'").assert_exit_code(1);
    assert_eq!(run.json().as_array().unwrap().len(), 2);
    let logs = env.results("run.db").query_column("SELECT variant || ':' || line FROM logs ORDER BY id");
    assert_eq!(logs, "one:$(id); x two:$(id); x two:$(id); x");
    env.assert_rejected("faultload run experiment.toml --out run.db", &["--overwrite"]);
    env.assert_rejected("faultload run experiment.toml --out experiment.toml --overwrite", &["the experiment itself"]);
    env.assert_rejected("faultload run experiment.toml --set WROD=x", &["WROD", "WORD"]);
}

#[test]
fn a_program_file_runs_a_campaign_for_each_variant() {
    let env = TestEnvironment::new();
    env.run("mkdir kept && seq 3000 > kept/f").assert_success();
    let text = "variants = { fast.vars.LEVEL = 1, best.vars.LEVEL = 9 }\nexpect = 'faults = 30'
        [program]\ncommand = ['gzip', '-c$LEVEL', 'f']\nmodel = ['reg', 'mem']\nn = 30";
    env.write("kept/gzip.toml", text);
    env.run("faultload run kept/gzip.toml --out ../results/all.db").assert_success();
    let all = env.results("../results/all.db");
    assert_eq!(all.query_column("SELECT count(DISTINCT instructions) FROM summary"), "2");
    assert_eq!(all.query_column("SELECT count(DISTINCT id) FROM injections"), "60");
    let row = all.rows_where("variant = 'best' AND outcome != 'correct'").remove(0);
    assert_eq!(all.replay(&row["id"])["outcome"], row["outcome"]);
    env.write("bad.toml", "[program]\ncommand = ['true']\nmodle = 'reg'");
    env.assert_rejected("faultload validate bad.toml", &["line 3", "modle", "model"]);
    env.write("bad.toml", format!("[program]\ncommand = ['true']{}", idle("a", 1)));
    env.assert_rejected("faultload validate bad.toml", &["nodes is for a service"]);
}

#[test]
fn the_schema_describes_the_keys_of_services_and_of_programs() {
    let schema = TestEnvironment::new().run("faultload validate --schema").assert_success().json();
    assert_eq!(schema["additionalProperties"], false);
    assert_contains_all(&schema["definitions"]["FaultKind"].to_string(), &["partition"]);
    assert_contains_all(
        &schema["definitions"]["Fault"]["properties"]["for"].to_string(),
        &["How long the fault lasts"],
    );
    assert_contains_all(&schema["properties"]["program"].to_string(), &["no_shortcuts"]);
}
