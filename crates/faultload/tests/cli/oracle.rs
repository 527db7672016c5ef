//! Outcomes and latencies equal those of the reference injector, `programs/injector.c`, which single-steps, takes no
//! checkpoints and shares no code with faultload.

use crate::support::{FinishedCommand, TestEnvironment, scale_by_effort};
use std::fs::File;

fn assert_injector_agrees(count: usize, options: &str) {
    let env = TestEnvironment::new();
    env.compile("injector.c", "");
    env.compile("freestanding.c", "-static -nostdlib -fno-stack-protector -fno-PIE -no-pie");
    // With the same path and variables, the stack is in the same place.
    let program = env.path("freestanding");
    let campaign = env.inject(&format!("-n {count} {options} -- {}", program.display()));
    let rows = campaign.rows();
    let faults = rows.iter().map(|row| format!("{} {}\n", row["instruction"], row["fault"].as_str().unwrap()));
    env.write("faults", faults.collect::<String>());
    let output = env.command(env.path("injector")).arg(program).stdin(File::open(env.path("faults")).unwrap()).output();
    let answers = FinishedCommand::from_output("injector", output.unwrap()).assert_success().stdout;

    let (golden, answers) = answers.split_once('\n').unwrap();
    assert_eq!(golden, format!("golden {}", campaign.summary()["instructions"]));
    assert_eq!((rows.len(), answers.lines().count()), (count, count));
    let unequal: Vec<_> = (rows.iter().zip(answers.lines()))
        .filter(|(row, answer)| *answer != format!("{} {}", row["outcome"].as_str().unwrap(), row["latency"]))
        .map(|(row, answer)| format!("{answer}, not {row}"))
        .collect();
    assert!(unequal.is_empty(), "the injector differs on {} rows:\n{}", unequal.len(), unequal.join("\n"));
    let hang = (count >= 1000).then_some("hang");
    for outcome in ["correct", "silent", "detected", "crash"].into_iter().chain(hang) {
        campaign.assert_some(&format!("outcome = '{outcome}'"));
    }
}

#[test]
fn register_faults_have_the_outcomes_that_the_reference_injector_finds() {
    assert_injector_agrees(scale_by_effort(200), "--model reg");
}

#[test]
fn program_counter_faults_have_the_outcomes_that_the_reference_injector_finds() {
    assert_injector_agrees(scale_by_effort(200), "--model reg --pc");
}

#[test]
fn memory_faults_have_the_outcomes_that_the_reference_injector_finds() {
    assert_injector_agrees(scale_by_effort(200), "--model mem");
}
