//! The severity of findings, memory errors, and what the terminal and the reports show of them.

use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// Options for a campaign whose one fault keeps `error_paths.c` from opening its input.
const FAULT: &str = "--model syscall --calls open --path in --errors EIO --persistence transient -j 1";

fn env_with_error_paths(flags: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("error_paths.c", &format!("-O0 -w {flags}"));
    env.run("echo new > in && echo old > out && echo begun > history.log").assert_success();
    env
}

/// Asserts the outcome and the severity, which is empty for none, that a command gets in both views and the summary.
#[track_caller]
fn assert_rated(env: &TestEnvironment, command: &str, outcome: &str, severity: &str) {
    let campaign = env.inject(&format!("{FAULT} -- {command}"));
    let sql = "SELECT outcome, ifnull(severity, '') AS severity, ending, difference, high, medium, low,
        ifnull((SELECT severity FROM findings), '') AS finding FROM injections, summary";
    let row = &campaign.query(sql)[0];
    assert_eq!([&row["outcome"], &row["severity"], &row["finding"]], [outcome, severity, severity], "{command}: {row}");
    for column in ["high", "medium", "low"] {
        assert_eq!(row[column], u8::from(column == severity), "{command}: {row}");
    }
}

#[test]
fn the_severity_follows_from_the_data_and_the_warning() {
    let env = env_with_error_paths("");
    for (reaction, outcome, severity) in [
        ("ignore", "silent", "high"),
        ("mute", "silent", "high"),
        ("wrong-time", "silent", "high"),
        ("wider", "silent", "high"),
        ("unexecutable", "silent", "high"),
        ("truncate", "detected", "high"),
        ("warn", "silent", "medium"),
        ("tell", "silent", "medium"),
        ("wait", "hang", "medium"),
        ("stray", "silent", "high"),
        ("remark", "correct", "low"),
        ("litter", "correct", "low"),
        ("narrower", "correct", "low"),
        ("no-cache", "correct", "low"),
        ("late", "correct", "low"),
        ("tell-and-recover", "correct", "low"),
        ("recover", "correct", ""),
        ("log", "detected", ""),
    ] {
        assert_rated(&env, &format!("./error_paths {reaction}"), outcome, severity);
    }
}

#[test]
fn a_failed_lookup_excuses_other_content_but_not_a_missing_update() {
    let env = env_with_error_paths("");
    for (fallback, severity) in [("echo 0 > out", "low"), ("true", "high")] {
        let lookup = "cat /etc/nsswitch.conf /etc/passwd > /dev/null 2>&1";
        env.write("owner.sh", format!("if {lookup}; then echo root > out; else {fallback}; fi"));
        let campaign = env.inject("--model syscall --calls open --path /etc/passwd --errors EIO -- sh owner.sh");
        campaign.assert_all(&format!("severity = '{severity}'"));
    }
}

#[test]
fn a_missing_directory_is_harmless_only_if_it_was_to_hold_nothing_but_a_lock() {
    let env = env_with_error_paths("");
    for (action, outcome, severity) in
        [("touch a/b/lock", "correct", "low"), ("touch a/b/lock a/data", "silent", "high"), ("true", "silent", "high")]
    {
        env.write("lock.sh", format!("cat in > /dev/null 2>&1 && mkdir -p a/b && {action}; echo new > out"));
        assert_rated(&env, "sh lock.sh", outcome, severity);
    }
}

#[test]
fn a_stat_of_stdout_fails_only_with_a_named_error() {
    let env = env_with_error_paths("");
    let campaign = |options| env.inject(&format!("--model syscall --calls stat {options} -- ./error_paths recover"));
    let by_default = campaign("");
    by_default.assert_some("path = 'in'");
    assert_eq!(by_default.count("path = '/dev/stdout'"), 0);
    campaign("--errors EIO").assert_some("path = '/dev/stdout'");
}

#[test]
fn an_error_path_that_is_only_long_is_no_hang() {
    let env = env_with_error_paths("");
    assert_rated(&env, "./error_paths long-way", "correct", "");
    env.inject(&format!("{FAULT} --timed -- ./error_paths back-off")).assert_all("outcome = 'correct'");
}

#[test]
fn a_row_says_that_the_other_hard_links_of_its_file_were_not_changed() {
    let env = env_with_error_paths("");
    let inject = || env.inject(&format!("{FAULT} -- ./error_paths spoil-history"));
    inject().assert_all("damaged AND difference NOT LIKE '%hard links%'");
    env.run("ln history.log other").assert_success();
    inject().assert_all("damaged AND difference LIKE '%history.log%other hard links%'");
}

#[test]
fn a_memory_error_is_a_high_crash_however_it_shows_and_an_abort_is_not() {
    let env = env_with_error_paths("");
    for (command, outcome, severity) in [
        ("./error_paths double-free", "crash", "high"),
        ("./error_paths null", "crash", "high"),
        ("./error_paths catch", "crash", "high"),
        ("sh -c './error_paths null; exit 0'", "crash", "high"),
        ("sh -c './error_paths double-free 2> /dev/null || exit 1'", "crash", "high"),
        ("./error_paths assert", "detected", ""),
        ("./error_paths abort", "detected", ""),
        ("sh -c './error_paths assert || exit 1'", "detected", ""),
        ("./error_paths trap", "crash", ""),
    ] {
        assert_rated(&env, command, outcome, severity);
    }
    let campaign = env.inject("--model param --calls open --path in -n 20 -- ./error_paths null");
    campaign.assert_implies("outcome = 'crash'", "severity ISNULL");
}

#[test]
fn sanitizer_builds_work_as_they_are() {
    let env = env_with_error_paths("-fsanitize=address,undefined");
    assert_rated(&env, "./error_paths overflow", "crash", "high");
    assert_rated(&env, "sh -c './error_paths use-after-free 2> errors'", "crash", "high");
    let campaign = env.inject("--model syscall --calls open --errors EMFILE -- ./error_paths use-after-free");
    campaign.assert_each("findings WHERE failure = 'crash'", "path = 'in' AND stderr GLOB '==*heap-use-after-free*'");
    campaign.assert_each("about", "notes LIKE '%LeakSanitizer%switched off%'");
    env.compile("error_paths.c", "-O0 -w -fsanitize=address -static-libasan");
    assert_rated(&env, "./error_paths recover", "correct", "");
}

#[test]
fn a_nil_dereference_in_go_is_a_memory_error_and_a_panic_is_not() {
    if skip_without("go") {
        return;
    }
    let env = TestEnvironment::new();
    let source = r#"package main
        import "os"
        func main() {
            info, err := os.Stat("in")
            if err != nil && len(os.Args) > 1 { panic(err) }
            println(info.Size())
        }"#;
    env.write("size.go", source);
    env.run("touch in && GOCACHE=$PWD/../results/cache go build size.go").assert_success();
    let inject = |arguments| env.inject(&format!("--model syscall --path in --errors EIO -- ./size {arguments}"));
    inject("").assert_all("outcome = 'crash' AND severity = 'high' AND cause LIKE '%nil pointer%'");
    inject("checked").assert_all("outcome = 'detected' AND severity ISNULL");
}

#[test]
fn memory_follows_what_is_touched_and_not_what_is_reserved() {
    let env = TestEnvironment::new();
    env.compile("reservation.c", "");
    let campaign = env.inject_with_and_without_shortcuts("--model reg,mem --region heap -n 40 -j 1 -- ./reservation");
    campaign.assert_some("model = 'mem' AND outcome = 'silent'");
    // Reading the state of every reserved page would take 1 GiB for each of two processes.
    env.run("ulimit -S -d 500000; faultload inject -n 40 -j 1 --out ../results/r.db -- ./reservation").assert_success();
}

#[test]
fn sort_that_cannot_remove_its_temporary_files_is_a_low_finding() {
    let env = TestEnvironment::new();
    env.run("seq 30000 > big").assert_success();
    let campaign = env.inject("--model syscall --calls unlink -n 4 -- sort -S 1M big -o out");
    campaign.assert_all("outcome = 'correct' AND severity = 'low' AND stderr LIKE '%cannot remove%'");
}

#[test]
fn compressed_output_is_judged_by_its_data_and_a_file_that_stays_by_its_successor() {
    let env = TestEnvironment::new();
    env.run("seq 3000 > data && touch in job").assert_success();
    for (otherwise, outcome, severity) in [
        ("gzip -1n data; rm job", "correct", "low"),
        ("gzip -9nk data; rm job", "correct", "low"),
        ("seq 2999 | gzip -9n > data.gz; rm data job", "silent", "high"),
        ("gzip -9n data", "silent", "high"),
    ] {
        let command = format!("sh -c 'if cat in 2> /dev/null; then gzip -9n data; rm job; else {otherwise}; fi'");
        assert_rated(&env, &command, outcome, severity);
    }
}

#[test]
fn an_input_that_stays_beside_its_conversion_is_a_low_finding() {
    let env = TestEnvironment::new();
    env.run("echo sound > a.wav && touch in").assert_success();
    assert_rated(&env, "sh -c 'cp a.wav a.flac; cat in 2> /dev/null && rm a.wav; true'", "correct", "low");
}

#[test]
fn a_zip_archive_is_judged_by_the_names_modes_and_contents_of_its_entries() {
    if skip_without("zip") || skip_without("unzip") {
        return;
    }
    let env = TestEnvironment::new();
    env.run("mkdir -p d/empty && seq 300 > d/a && echo 1 > d/b && touch in").assert_success();
    let archive = "zip -q o.zip d/a d/b d/empty";
    for (otherwise, outcome, severity) in [
        ("zip -qX0 o.zip d/a d/b d/empty".to_owned(), "correct", "low"),
        ("zip -q o.zip d/a d/b".into(), "silent", "high"),
        (format!("chmod 666 d/b; {archive}; chmod 644 d/b"), "silent", "high"),
        (format!("echo 2 > d/b; {archive}; echo 1 > d/b"), "silent", "high"),
        (format!("{archive}; printf XX | dd of=o.zip bs=1 seek=200 conv=notrunc status=none"), "silent", "high"),
    ] {
        let command = format!("sh -c 'if cat in 2> /dev/null; then {archive}; else {otherwise}; fi'");
        assert_rated(&env, &command, outcome, severity);
    }
}

#[test]
fn a_file_that_is_overwritten_in_place_is_one_finding_whichever_call_fails() {
    let env = TestEnvironment::new();
    env.run("echo old > out && echo a > a && echo b > b").assert_success();
    let source = r#"#include <stdio.h>
        int main(void) {
            FILE *out = fopen("out", "w");
            FILE *a = fopen("a", "r");
            FILE *b = fopen("b", "r");
            return !out || !a || !b || fputs("new", out) < 0 || fclose(out);
        }"#;
    env.write("overwrite.c", source);
    env.run("cc -g -o overwrite overwrite.c").assert_success();
    let campaign = env.inject("--model syscall --errors EIO -- ./overwrite");
    assert_eq!(campaign.query_number("SELECT count(DISTINCT site) FROM injections WHERE damaged"), 3.0);
    assert_eq!(campaign.query_column("SELECT failure || ':' || path FROM findings"), "damage:out");
}

#[test]
fn a_line_that_spoils_an_old_file_both_with_and_without_a_report_is_one_finding() {
    let env = TestEnvironment::new();
    let source = r#"#include <stdio.h>
        int main(void) {
            FILE *out = fopen("out", "w");
            if (!out) return 1;
            fputs("new", out);
            fclose(out);
            return puts("saved") < 0 || fflush(stdout);
        }"#;
    env.write("save.c", source);
    env.run("echo old > out && cc -g -o save save.c").assert_success();
    let campaign = env.inject("--model syscall --calls write -- ./save");
    campaign.assert_some("damaged AND outcome = 'detected' AND line = 6");
    assert_eq!(campaign.query_column("SELECT outcome || ':' || failure || ':' || line FROM findings"), "silent:data:6");
}

#[test]
fn the_terminal_says_so_if_a_sweep_has_no_findings() {
    let env = env_with_error_paths("");
    let summary = env.run(&format!("faultload inject {FAULT} --out ../results/r.db -- ./error_paths recover"));
    assert_contains_all(&summary.assert_success().stdout, &["Findings, by call site: none"]);
}

#[test]
fn a_lasting_shortage_counts_towards_the_bug_that_it_trips() {
    let env = TestEnvironment::new();
    env.compile("savers.c", "-O0");
    env.write("settings", "");
    let campaign = env.inject("--model syscall --calls open -- ./savers");
    campaign.assert_some("path = 'settings' AND severity = 'high'");
    assert_eq!(campaign.query_column("SELECT function FROM findings"), "save_first");
    assert_eq!(campaign.summary()["high"], 1);
}

#[test]
fn the_terminal_and_the_reports_begin_with_the_high_findings_and_nothing_says_passed() {
    let env = env_with_error_paths("");
    let options = "--model syscall --calls open,mkdir --errors EIO --out ../results/r.db";
    let summary = env.run(&format!("faultload inject {options} -- ./error_paths double-free")).assert_success().stdout;
    let report = |format| env.run(&format!("faultload report ../results/r.db --format {format}")).stdout;
    for text in [summary, report("md"), report("html"), report("junit")] {
        assert_contains_all(&text, &["high: ", "paths.c:25", "double free detected"]);
        let position = |piece| text.find(piece).unwrap_or(text.len());
        assert!(position("high: ") < position("same exit status"), "{text}");
    }
    let json: serde_json::Value = serde_json::from_str(&report("json")).unwrap();
    assert_eq!([&json["verdict"], &json["runs"][0]["findings"][0]["severity"]], ["measured", "high"]);
    let gate = format!("faultload inject {options} --expect 'high + medium = 0' -- ./error_paths double-free");
    env.run(&gate).assert_exit_code(1);
}
