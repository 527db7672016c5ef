//! Tests where results go, what is never overwritten, and how an interrupted campaign resumes.

use crate::support::{BackgroundCommand, TestEnvironment, assert_contains_all, wait_until};
use std::fs;

/// The options of a campaign in which each fault spins to its budget, so that it lasts long enough to be interrupted.
const SLOW: &str = "-n 150 -j 1 --model mem --region guard --in linger -- ./known_outcomes spin";

fn with_sentinel() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("known_outcomes.c", "-static -Wno-unused-result");
    env
}

fn start_until_first_rows(env: &TestEnvironment, line: &str, file: &str) -> BackgroundCommand {
    let running = env.spawn(line);
    wait_until("rows are committed", || env.path(file).exists() && env.results(file).count("1") > 0);
    running
}

fn assert_resumes_after(signal: &str, status: Option<i32>, out: &str, file: &str) {
    let env = with_sentinel();
    let line = format!("faultload inject {out} {SLOW}");
    let running = start_until_first_rows(&env, &line, file);
    assert!(env.process_names().len() > 1);
    assert_eq!(running.signal_and_wait(signal).status, status);
    wait_until("the workers have gone", || env.process_names().is_empty());
    let done = env.results(file).count("1");
    assert!((1..150).contains(&done), "{done} rows");

    let resumed = env.run(&line).assert_success();
    assert_contains_all(&resumed.stderr, &[&format!("resuming {file}, which has {done} of 150")]);
    env.results(file).assert_same_rows_as(&env.inject(SLOW), "without a break");
}

#[test]
fn the_same_command_resumes_after_ctrl_c() {
    assert_resumes_after("INT", Some(130), "", "faultload-results/known_outcomes-1.db");
}

#[test]
fn the_same_command_resumes_after_sigkill() {
    assert_resumes_after("KILL", None, "--out here.db", "here.db");
}

#[test]
fn a_file_that_a_campaign_is_writing_is_refused_to_another() {
    let env = with_sentinel();
    let line = format!("faultload inject --out ../results/busy.db {}", SLOW.replace("150", "9000"));
    let _running = start_until_first_rows(&env, &line, "../results/busy.db");
    env.assert_rejected(&line, &["another campaign is writing"]);
    env.assert_rejected(&line.replace("--out", "--overwrite --out"), &["another campaign is writing"]);
}

#[test]
fn a_campaign_stops_when_its_input_changes() {
    let env = with_sentinel();
    env.write("input", "one");
    let line = format!("faultload inject --out here.db --stdin input {}", SLOW.replace("20", "2000"));
    let running = start_until_first_rows(&env, &line, "here.db");
    env.write("input", "another");
    assert_contains_all(&running.wait().assert_exit_code(2).stderr, &["input changed during the campaign"]);
}

#[test]
fn each_finished_campaign_gets_a_new_default_file() {
    let env = with_sentinel();
    for number in 1..=2 {
        let summary = env.run("faultload inject -n 5 --json -- ./known_outcomes").assert_success().json();
        assert_eq!(summary["file"], format!("faultload-results/known_outcomes-{number}.db"));
    }
    assert_eq!(env.run("ls -A faultload-results").stdout, "known_outcomes-1.db\nknown_outcomes-2.db\n");
    env.run("faultload replay faultload-results/known_outcomes-2.db 1").assert_success();
}

#[test]
fn a_finished_campaign_is_found_finished_even_from_another_shell() {
    let env = with_sentinel();
    let line = "faultload inject -n 5 --out here.db -- ./known_outcomes";
    env.run(line).assert_success();
    let before = fs::read(env.path("here.db")).unwrap();
    assert_contains_all(
        &env.run(&format!("SHLVL=7 SSH_TTY=/dev/pts/3 {line}")).assert_success().stderr,
        &["has 5 of 5"],
    );
    assert!(fs::read(env.path("here.db")).unwrap() == before);
}

#[test]
fn a_file_with_another_campaign_is_replaced_only_on_request() {
    let env = TestEnvironment::new();
    env.write("input", "one");
    env.run("faultload inject -n 5 --out here.db -- cat input").assert_success();
    env.assert_rejected(
        "faultload inject -n 5 --seed 2 --out here.db -- cat input",
        &["options differ", "--overwrite"],
    );
    env.write("input", "two");
    env.assert_rejected("faultload inject -n 5 --out here.db -- cat input", &["input has changed", "--overwrite"]);
    env.run("faultload inject -n 7 --out here.db --overwrite -- cat input").assert_success();
    assert_eq!(env.results("here.db").count("1"), 7);
}

#[test]
fn any_other_file_is_replaced_only_on_request_and_never_the_programs_input() {
    let env = TestEnvironment::new();
    env.write("notes", "precious");
    env.assert_rejected("faultload inject -n 5 --out notes -- echo", &["not a faultload results file", "--overwrite"]);
    env.assert_rejected("faultload inject -n 5 --out notes --overwrite -- cat notes", &["the program uses notes"]);
    env.assert_rejected("faultload inject --out notes --overwrite --in nothing -- echo", &["--in"]);
    env.run("faultload inject -n 5 --out notes --overwrite -- echo").assert_success();
    assert_eq!(env.results("notes").count("1"), 5);
}

#[test]
fn the_file_keeps_no_value_of_a_variable_that_could_be_secret() {
    let env = TestEnvironment::new();
    env.run("API_TOKEN=not-for-sharing faultload inject -n 5 --out here.db -- echo").assert_success();
    env.run("grep -c API_TOKEN here.db").assert_success();
    env.run("grep -c not-for-sharing here.db").assert_exit_code(1);
    assert_eq!(env.results("here.db").replay(&1.into())["fault"], env.results("here.db").rows()[0]["fault"]);
}
