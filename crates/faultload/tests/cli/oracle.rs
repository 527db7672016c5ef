//! Rows equal those of `programs/injector.c`, which has no clock, no forks and none of faultload's code.

use crate::support::{Finished, Lab, tries};
use std::fs::File;

fn assert_injector_agrees(count: usize, options: &str) {
    let lab = Lab::new();
    lab.compile("injector.c", "");
    lab.compile("bare.c", "-static -nostdlib -fno-stack-protector -fno-PIE -no-pie");
    // With the same path and variables, the stack is in the same place.
    let program = lab.path("bare");
    let campaign = lab.inject(&format!("-n {count} {options} -- {}", program.display()));
    let rows = campaign.rows();
    let faults = rows.iter().map(|row| format!("{} {}\n", row["instruction"], row["fault"].as_str().unwrap()));
    lab.write("faults", faults.collect::<String>());
    let output = lab.command(lab.path("injector")).arg(program).stdin(File::open(lab.path("faults")).unwrap()).output();
    let answers = Finished::of("injector", output.unwrap()).succeeded().stdout;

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
fn register_faults_equal_the_stepping_injectors() {
    assert_injector_agrees(tries(200), "--model reg");
}

#[test]
fn faults_that_may_hit_the_program_counter_equal_the_stepping_injectors() {
    assert_injector_agrees(tries(200), "--model reg --pc");
}

#[test]
fn memory_faults_equal_the_stepping_injectors() {
    assert_injector_agrees(tries(200), "--model mem");
}
