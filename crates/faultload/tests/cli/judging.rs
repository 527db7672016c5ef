//! Outcomes, the marks `leaked` and `damaged`, and the options that affect them, on a program whose reaction to a fault
//! is chosen by its argument.

use crate::support::{TestEnvironment, assert_contains_all};

/// Options for a campaign whose every fault changes the variable that `known_outcomes.c` watches.
const FAULTS: &str = "-n 3 -j 1 --model mem --region guard --in linger";
const HARMLESS: &str = "NOT leaked AND NOT damaged";

fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("known_outcomes.c", "-static -Wno-unused-result");
    env.write("data", "old\n");
    env
}

/// Asserts that every fault gets this outcome and satisfies the SQL condition `more`, with and without shortcuts, when
/// the program reacts with `behaviour`.
#[track_caller]
fn assert_judged(env: &TestEnvironment, options: &str, behaviour: &str, outcome: &str, more: &str) {
    for path in ["", "--no-shortcuts"] {
        let campaign = env.inject(&format!("{FAULTS} {path} {options} -- ./known_outcomes {behaviour}"));
        campaign.assert_all(&format!("outcome = '{outcome}' AND {more} /* {behaviour} {options} {path} */"));
    }
}

#[test]
fn stderr_is_not_compared() {
    assert_judged(&prepared_env(), "", "complain", "correct", "latency ISNULL");
}

#[test]
fn a_difference_in_stdout_or_in_a_file_is_silent_data_corruption() {
    let env = prepared_env();
    for behaviour in ["round", "dally", "misreport", "forget", "chmod", "litter"] {
        assert_judged(&env, "", behaviour, "silent", &format!("{HARMLESS} AND latency ISNULL"));
    }
}

#[test]
fn another_exit_status_or_an_abort_is_detected() {
    let env = prepared_env();
    assert_judged(&env, "", "exit", "detected", "ending = 'exit 3' AND latency > 0");
    assert_judged(&env, "", "abort", "detected", "ending = 'SIGABRT' AND stderr LIKE 'the guard has changed%'");
}

#[test]
fn a_fatal_signal_other_than_abort_is_a_crash() {
    assert_judged(&prepared_env(), "", "crash", "crash", "ending LIKE 'SIGSEGV%' AND latency < 1000");
}

#[test]
fn endless_work_or_output_is_a_hang() {
    let env = prepared_env();
    assert_judged(&env, "", "spin", "hang", &format!("{HARMLESS} AND ending LIKE '%instructions'"));
    assert_judged(&env, "", "flood", "hang", "leaked AND ending LIKE '%output'");
}

#[test]
fn wrong_bytes_before_a_stop_are_leaked_and_not_fail_silent() {
    let env = prepared_env();
    for behaviour in ["leak", "leak-to-file"] {
        assert_judged(&env, "", behaviour, "detected", "leaked AND NOT damaged");
    }
    let summary = env.inject(&format!("{FAULTS} -- ./known_outcomes leak")).summary();
    assert!(summary["leaked"] == 3 && summary["fail_silent"] == 0.0, "{summary}");
}

#[test]
fn a_prefix_of_the_output_a_temporary_file_or_complete_results_are_neither_leaked_nor_damaged() {
    let env = prepared_env();
    for behaviour in ["stop-short", "leave-temporary", "fail-at-end"] {
        assert_judged(&env, "", behaviour, "detected", HARMLESS);
    }
}

#[test]
fn a_lost_file_is_damage_whatever_the_exit_status() {
    let env = prepared_env();
    for behaviour in ["truncate", "remove"] {
        assert_judged(&env, "", behaviour, "detected", "damaged AND NOT leaked");
    }
}

#[test]
fn ignore_leaves_out_only_the_files_that_it_matches() {
    let env = prepared_env();
    assert_judged(&env, "--ignore '*.log'", "litter", "correct", HARMLESS);
    assert_judged(&env, "--ignore '*.log'", "misreport", "silent", HARMLESS);
    assert_judged(&env, "--ignore '*.log' --ignore report", "misreport", "correct", HARMLESS);
}

#[test]
fn mask_leaves_out_only_the_text_that_it_matches() {
    let env = prepared_env();
    assert_judged(&env, "--mask 'took [0-9]+'", "dally", "correct", HARMLESS);
    assert_judged(&env, "--mask 'took [0-9]+'", "round", "silent", HARMLESS);
    assert_judged(&env, "--mask 'good|bad'", "misreport", "correct", HARMLESS);
}

#[test]
fn tolerance_excuses_only_errors_within_it() {
    let env = prepared_env();
    assert_judged(&env, "--tolerance 1e-6", "round", "correct", HARMLESS);
    assert_judged(&env, "--tolerance 1e-9", "round", "silent", HARMLESS);
    assert_judged(&env, "--tolerance 1e-6", "miscount", "silent", HARMLESS);
}

#[test]
fn a_check_takes_the_place_of_the_comparison() {
    let env = prepared_env();
    let check = "--check 'grep -q \"^sum 1.0\" && grep -q good report'";
    for (behaviour, outcome) in
        [("round", "correct"), ("litter", "correct"), ("miscount", "silent"), ("misreport", "silent")]
    {
        assert_judged(&env, check, behaviour, outcome, HARMLESS);
    }
}

#[test]
fn a_check_can_read_the_golden_results_and_the_files_from_before() {
    let env = prepared_env();
    let check = "--check 'cmp - $GOLDEN_STDOUT && cmp report $GOLDEN/report && grep old $BEFORE/data \
        && grep new $GOLDEN/data && ! touch $GOLDEN/data && ! touch $BEFORE/data'";
    for (behaviour, outcome) in [("litter", "correct"), ("dally", "silent"), ("misreport", "silent")] {
        assert_judged(&env, check, behaviour, outcome, HARMLESS);
    }
}

#[test]
fn a_check_that_exits_with_neither_0_nor_1_stops_the_campaign() {
    let line = format!("faultload inject {FAULTS} --check 'grep good report' -- ./known_outcomes forget");
    assert_contains_all(
        &prepared_env().run(&line).assert_exit_code(2).stderr,
        &["--check must exit 0", "No such file"],
    );
}

#[test]
fn a_timeout_judges_hangs_by_the_wall_clock_and_is_not_repeatable() {
    let env = prepared_env();
    let campaign = env.inject(&format!("{FAULTS} --timeout 200ms --golden-timeout 1m -- ./known_outcomes spin"));
    campaign.assert_all("outcome = 'hang' AND ending LIKE '%time'");
    assert_eq!(campaign.summary()["repeatable"], 0);
}

#[test]
fn expectations_decide_the_exit_status() {
    let env = prepared_env();
    let run = |expected: &str| env.run(&format!("faultload inject {FAULTS} {expected} -- ./known_outcomes round"));
    run("--expect 'silent = 3' --expect 'crash_rate = 0'").assert_success();
    let failed = run("--json --expect 'faults = 3' --expect 'silent = 0'").assert_exit_code(1);
    assert_contains_all(&failed.stderr, &["expected silent = 0"]);
    assert_eq!([0, 1].map(|index| failed.json()["expectations"][index]["held"].clone()), [true, false]);
    run("--expect 'silent > NULL'").assert_exit_code(1);
}
