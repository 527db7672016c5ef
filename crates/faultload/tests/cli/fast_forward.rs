//! A faulted run that is fast-forwarded from checkpoint to checkpoint ends as one that executes every instruction.

use crate::support::{TestEnvironment, TestResultsFile, skip_without};

fn assert_fast_forwarding_changes_no_row<'a>(
    env: &'a TestEnvironment,
    arguments: &str,
    min_fast_forwarded: f64,
) -> TestResultsFile<'a> {
    // A worker builds checkpoints only once its own runs have paid for them, so a single one uses them the most.
    let campaign = env.inject(&format!("-n 500 -j1 {arguments}"));
    campaign.assert_same_rows_as(&env.inject(&format!("-n 500 --no-shortcuts {arguments}")), arguments);
    let leapt = campaign.query_number("SELECT total(faults) FROM routes WHERE route = 'leapt'");
    assert!(leapt >= min_fast_forwarded, "only {leapt} runs were fast-forwarded");
    campaign
}

#[test]
fn memory_counts_as_touched_by_every_kind_of_instruction_and_call() {
    let env = TestEnvironment::new();
    env.compile("memory_accesses.c", "-Wno-unused-result");
    for ending in ["", "unforeseen"] {
        // With these options, the default seed hits every array.
        let arguments = format!("--model mem --loader -- ./memory_accesses {ending}");
        let campaign = assert_fast_forwarding_changes_no_row(&env, &arguments, 200.0);
        campaign.assert_implies("variable = 'unused'", "outcome = 'correct'");
        for array in ["gathered", "copied", "reversed", "wide", "refilled", "filed"] {
            campaign.assert_some(&format!("variable = '{array}' AND outcome = 'silent'"));
        }
    }
}

#[test]
fn a_run_that_has_diverged_is_resynchronised_with_the_golden_run() {
    if skip_without("bzip2") {
        return;
    }
    let env = TestEnvironment::new();
    env.write("input", (0..3000u64).map(|number| format!("{}\n", number.pow(3))).collect::<String>());
    assert_fast_forwarding_changes_no_row(&env, "--model reg,mem -- bzip2 -1 input", 50.0);
}

#[test]
fn neither_a_growing_heap_nor_a_lack_of_rare_branches_prevents_fast_forwarding() {
    let env = TestEnvironment::new();
    env.compile("sorter.c", "");
    assert_fast_forwarding_changes_no_row(&env, "--model reg -- ./sorter", 5.0);
}
