//! `--per-run` with the models that fault calls.

use crate::support::{TestEnvironment, TestResultsFile};

fn env_with_four_calls() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("four_calls.c", "");
    env.write("in", "");
    env
}

fn exit_statuses(campaign: &TestResultsFile) -> String {
    campaign.query_column("SELECT exit_status FROM injections ORDER BY 1")
}

#[test]
fn each_pair_of_system_calls_fails_in_one_run() {
    let env = env_with_four_calls();
    let arguments = "--model syscall --calls open --errors EIO --per-run 2 -- ./four_calls";
    let exact = env.inject_with_and_without_shortcuts(arguments);
    exact.assert_all("fault = 'openat(in) fails with EIO; openat(in) fails with EIO'");
    assert_eq!(exit_statuses(&exact), "3 5 6 9 10 12");
    assert_eq!(exit_statuses(&env.inject(&format!("--timed {arguments}"))), "3 5 6 9 10 12");
    let row = &exact.rows()[1];
    assert_eq!(exact.replay(&row["id"])["exit_status"], row["exit_status"]);
}

#[test]
fn each_three_function_calls_fail_in_one_run() {
    let env = env_with_four_calls();
    let campaign = env.inject_with_and_without_shortcuts("--model call --calls malloc --per-run 3 -- ./four_calls");
    assert_eq!(exit_statuses(&campaign), "112 176 208 224");
    env.assert_rejected("faultload inject --model call --per-run 5 -- ./four_calls", &["fewer than the 5"]);
}

#[test]
fn a_fault_whose_call_never_comes_is_not_in_the_row() {
    let env = TestEnvironment::new();
    env.compile("copier.c", "");
    env.write("in", [7; 250]);
    let campaign = env.inject_with_and_without_shortcuts("--model syscall --per-run 3 -n 40 -- ./copier");
    campaign.assert_implies("kind = 'EIO' AND call != 'openat'", "fault NOT LIKE '%;%' AND outcome = 'detected'");
    campaign.assert_implies("fault LIKE '%;%'", "outcome IN ('correct', 'detected')");
}
