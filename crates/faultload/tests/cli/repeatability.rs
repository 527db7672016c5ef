//! One seed gives the same rows, however the campaign is carried out.

use crate::support::{TestEnvironment, TestResultsFile, scale_by_effort};
use std::sync::Arc;
use std::{hint, thread};

/// Keeps every core busy with a spinning thread, until the returned value is dropped.
fn busy_machine() -> Arc<()> {
    let guard = Arc::new(());
    for _ in 0..thread::available_parallelism().unwrap().get() {
        let weak_guard = Arc::downgrade(&guard);
        thread::spawn(move || {
            while weak_guard.strong_count() > 0 {
                hint::spin_loop();
            }
        });
    }
    guard
}

/// Asserts that a campaign gives the same rows without shortcuts, on a busy machine and in replays.
fn assert_repeats<'a>(env: &'a TestEnvironment, arguments: &str) -> TestResultsFile<'a> {
    let first = env.inject(&format!("-j 1 {arguments}"));
    assert_eq!(first.summary()["repeatable"], 1);
    first.assert_same_rows_as(&env.inject(&format!("-j 2 --no-shortcuts {arguments}")), "--no-shortcuts");
    for _ in 0..scale_by_effort(1) {
        let _load = busy_machine();
        first.assert_same_rows_as(&env.inject(&format!("-j 2 {arguments}")), "on a busy machine");
    }
    for row in first.query("SELECT min(id) AS id, * FROM injections GROUP BY outcome, leaked, latency ISNULL") {
        let replayed = first.replay(&row["id"]);
        for column in ["fault", "instruction", "outcome", "leaked", "damaged", "latency", "ending"] {
            let same = replayed[column] == row[column] || replayed[column].as_bool() == Some(row[column] == 1);
            assert!(same, "the replay has another {column}:\n{replayed}\n{row}");
        }
    }
    first
}

fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("behaviours.c", "-Wno-unused-result");
    env
}

#[test]
fn rows_repeat_for_gzip() {
    let env = TestEnvironment::new();
    env.write("input", (0..3000).map(|number| format!("{}\n", number * number)).collect::<String>());
    let campaign = assert_repeats(&env, "-n 100 --model reg,mem -- gzip input");
    campaign.assert_some("outcome = 'silent'");
    campaign.assert_some("outcome = 'crash' AND latency NOTNULL");
    campaign.assert_same_rows_as(&env.inject("-j 1 -n 100 --model reg,mem -- gzip input"), "twice in a row");
}

#[test]
fn rows_repeat_for_a_program_that_reads_back_what_it_wrote() {
    assert_repeats(&prepared_env(), "-n 100 --in read_back --in mix -- ./behaviours read-back")
        .assert_some("outcome = 'silent'");
}

#[test]
fn rows_repeat_for_a_program_with_shared_mappings() {
    assert_repeats(&prepared_env(), "-n 60 --in share --in mix -- ./behaviours share")
        .assert_some("outcome = 'silent'");
}

#[test]
fn rows_repeat_for_a_program_that_prints_times_and_random_bytes() {
    let env = prepared_env();
    let campaign = assert_repeats(&env, "-n 100 --in tell_time -- ./behaviours tell-time");
    campaign.assert_some("outcome = 'correct'");
    campaign.assert_some("outcome = 'silent'");
}

#[test]
fn rows_repeat_for_a_program_with_signal_handlers() {
    let env = TestEnvironment::new();
    env.compile("signals.c", "-static");
    assert_repeats(&env, "-n 30 -- ./signals").assert_some("outcome != 'correct'");
}

#[test]
fn rows_repeat_for_late_crashes_whose_latency_only_a_replay_gives() {
    let env = prepared_env();
    let campaign = assert_repeats(&env, "-n 40 --in choose -- ./behaviours crash-late");
    let late = campaign.rows_where("outcome = 'crash' AND latency ISNULL");
    assert!(campaign.replay(&late[0]["id"])["instructions_after"].as_u64() > Some(100_000));
}

#[test]
fn rows_repeat_for_hangs_of_every_kind() {
    let env = prepared_env();
    env.write("list", (0..8).fold("function,fault\n".to_owned(), |list, bit| list + &format!("same,edi bit {bit}\n")));
    let campaign = assert_repeats(&env, "--faults list -- ./behaviours hang");
    for ending in ["%budget of instructions", "%budget of system calls%", "waits for%"] {
        campaign.assert_some(&format!("outcome = 'hang' AND ending LIKE '{ending}'"));
    }
}
