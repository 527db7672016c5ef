//! The `schedule` model, on programs with a planted race and on their mended forms.

use crate::support::{
    FinishedCommand, TestEnvironment, TestResultsFile, assert_contains_all, scale_by_effort, skip_without,
};
use serde_json::Value;
use std::fs;
use std::process::Command;

fn source(name: &str) -> String {
    TestEnvironment::program_source(&format!("races/{name}")).display().to_string()
}

fn env_with(build: &str, name: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    fs::copy(source(name), env.path(name)).unwrap();
    // The compilers need the user's own environment.
    let output = Command::new("sh").args(["-c", &format!("{build} {name}")]).current_dir(env.path("")).output();
    FinishedCommand::from_output(build, output.unwrap()).assert_success();
    env
}

fn env_with_c_races() -> TestEnvironment {
    let env = env_with("cc -g -O1 -Wall -Werror -pthread -o races", "races.c");
    env.write("counter", "0\n");
    env
}

/// Returns the number of the line that ends in a mark.
fn marked_line(name: &str, mark: &str) -> usize {
    let text = fs::read_to_string(source(name)).unwrap();
    1 + text.lines().position(|line| line.trim_end_matches(" */").ends_with(mark)).expect("a line has the mark")
}

fn explore<'a>(env: &'a TestEnvironment, schedules: usize, command: &str) -> TestResultsFile<'a> {
    env.inject(&format!("--model schedule -n {schedules} -- {command}"))
}

/// Asserts that a campaign has one finding, at this line and with at most so many forced switches, and returns it.
#[track_caller]
fn assert_one_finding(campaign: &TestResultsFile, severity: &str, line: usize, switches: u32) -> Value {
    let is_shrunk = format!("interleaving ->> 'forced_switches' BETWEEN 1 AND {switches}");
    campaign.assert_each("findings", &format!("severity = '{severity}' AND line = {line} AND {is_shrunk}"));
    let mut findings = campaign.query("SELECT * FROM findings");
    assert_eq!(findings.len(), 1, "{findings:?}");
    findings.remove(0)
}

#[track_caller]
fn assert_mended(env: &TestEnvironment, schedules: usize, command: &str) {
    explore(env, scale_by_effort(schedules), &format!("{command} mended"))
        .assert_all("outcome = 'correct' AND severity ISNULL");
}

#[test]
fn each_race_in_c_is_one_finding_at_its_line_with_one_forced_switch_and_its_mended_form_has_none() {
    let env = env_with_c_races();
    for (race, severity, outcome) in [
        ("lost-update", "medium", "silent"),
        ("early-flag", "high", "crash"),
        ("lock-order", "high", "hang"),
        ("lost-wakeup", "high", "hang"),
        ("file", "medium", "silent"),
        ("mapping", "medium", "silent"),
    ] {
        let campaign = explore(&env, 40, &format!("./races {race}"));
        let finding = assert_one_finding(&campaign, severity, marked_line("races.c", &format!("RACE {race}")), 1);
        assert_eq!(finding["outcome"], outcome, "{race}");
        assert_mended(&env, 40, &format!("./races {race}"));
    }
}

#[test]
fn a_spin_that_never_ends_is_high_and_one_that_waits_for_a_held_thread_is_not() {
    let env = env_with_c_races();
    let campaign = explore(&env, 4, "./races endless-spin");
    assert_one_finding(&campaign, "high", marked_line("races.c", "RACE endless-spin"), 1);
    assert_mended(&env, 40, "./races endless-spin");
    assert_mended(&env, 20, "./races busy-wait");
}

#[test]
fn a_race_in_code_that_only_some_schedules_reach_and_a_child_that_aborts_are_found() {
    let env = env_with_c_races();
    assert_one_finding(&explore(&env, 400, "./races rare-path"), "high", marked_line("races.c", "RACE rare-path"), 3);
    let campaign = explore(&env, 60, "./races child-abort");
    campaign.assert_each("findings", "severity = 'high' AND ending LIKE '%killed by SIGABRT'");
}

#[test]
fn lines_in_another_order_are_low_and_a_failed_check_is_high() {
    let env = env_with_c_races();
    explore(&env, 30, "./races lines").assert_each("findings", "severity = 'low'");
    let checked = env.inject("--model schedule -n 20 --check 'grep -qx 20' -- ./races lost-update");
    checked.assert_each("findings", "severity = 'high' AND difference LIKE '--check%'");
}

#[test]
fn a_finding_is_told_in_source_lines_drawn_and_repeated() {
    let env = env_with_c_races();
    let campaign = env.inject_with_and_without_shortcuts("--model schedule -n 30 -- ./races lost-update");
    campaign.assert_same_rows_as(&env.inject("--model schedule -n 30 -j 1 -- ./races lost-update"), "one worker");
    let write = marked_line("races.c", "RACE lost-update");
    let finding = assert_one_finding(&campaign, "medium", write, 1);
    let stored: Value = serde_json::from_str(finding["interleaving"].as_str().unwrap()).unwrap();
    assert_eq!(campaign.replay(&finding["id"])["interleaving"], stored);
    let sentence =
        format!("was stopped between the read at races.c:{} and the write at races.c:{write}, and", write - 1);
    let replayed = env.run(&format!("faultload replay {} {}", campaign.file, finding["id"])).assert_success().stdout;
    assert_contains_all(&replayed, &[&sentence, &format!("wrote at races.c:{write}"), "* writes balance"]);
    env.run(&format!("faultload report {} --out ../results/report.html", campaign.file)).assert_success();
    let page = fs::read_to_string(env.path("../results/report.html")).unwrap();
    assert_contains_all(&page, &[&sentence, "<th>thread 2</th><th>thread 3</th>", r#"<td class="switch">is stopped"#]);
    if !skip_without("gdb") {
        let commands = "printf 'backtrace 1\\nprint balance\\ncontinue\\n'";
        let session = env.run(&format!("{commands} | faultload replay {} {} --gdb", campaign.file, finding["id"]));
        assert_contains_all(
            &session.stdout,
            &["lose_update", &format!("races.c:{write}"), "$1 = 0", "exited normally"],
        );
    }
}

#[test]
fn a_deadlock_says_who_holds_what() {
    let env = env_with_c_races();
    let holds = |mutex: &str| format!("difference LIKE '%for the mutex {mutex}, which thread _ holds%'");
    explore(&env, 30, "./races lock-order")
        .assert_each("findings", &format!("{} AND {}", holds("accounts"), holds("journal")));
}

#[test]
fn a_lock_that_an_error_path_forgets_takes_a_failed_call_and_a_schedule() {
    let env = env_with_c_races();
    let deadlocks = |options: &str, command: &str| {
        let campaign = env.inject(&format!("-n 150 {options} -- ./races {command}"));
        campaign.query("SELECT difference FROM findings WHERE ending = 'deadlocked' AND severity = 'high'")
    };
    let both = "--model schedule,syscall --calls write --errors EIO";
    let found = deadlocks(both, "error-path");
    assert_eq!(found.len(), 1);
    assert_contains_all(
        found[0]["difference"].as_str().unwrap(),
        &["the mutex journal, which thread 2 held when it ended"],
    );
    assert!(deadlocks("--model schedule", "error-path").is_empty());
    assert!(deadlocks(both, "error-path mended").is_empty());
}

#[test]
fn races_are_found_in_cpp_rust_and_go() {
    for (build, name, command, severity, switches) in [
        ("c++ -g -O2 -std=c++17 -pthread -o pool", "pool.cc", "./pool", "high", 1),
        ("rustc -g -O", "seats.rs", "./seats", "medium", 1),
        // It takes switches to make two goroutines run on different threads.
        ("go build", "visits.go", "./visits", "medium", 3),
    ] {
        let env = env_with(build, name);
        assert_one_finding(&explore(&env, 120, command), severity, marked_line(name, "RACE"), switches);
        assert_mended(&env, 60, command);
    }
}

#[test]
fn races_are_found_in_python_and_java() {
    if scale_by_effort(1) == 1 {
        return crate::support::print_uncaptured(
            "races in Python and Java take minutes, and are tried with EFFORT=2\n",
        );
    }
    for (build, name, command) in
        [("true", "stock.py", "/usr/bin/python3 stock.py"), ("javac -g", "Votes.java", "java Votes")]
    {
        let env = env_with(build, name);
        assert_one_finding(&explore(&env, 300, command), "medium", marked_line(name, "RACE"), 3);
        assert_mended(&env, 50, command);
    }
}

#[test]
fn what_the_model_cannot_do_is_refused() {
    let env = TestEnvironment::new();
    env.assert_rejected("faultload inject --model schedule -- true", &["starts no thread and no child process"]);
    env.assert_rejected("faultload inject --model schedule,reg -- true", &["combines only with syscall"]);
    env.assert_rejected("faultload inject --model schedule --timed -- true", &["--timed", "exact mode"]);
    env.assert_rejected("faultload inject --strategy pct -- true", &["--strategy", "needs --model schedule"]);
}
