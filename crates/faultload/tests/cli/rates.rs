//! Measured rates of silent data corruption agree with those calculated from the source of `programs/known_rates.s`.

use crate::support::{TestEnvironment, TestResultsFile};

fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("known_rates.s", "-static -nostdlib");
    env
}

/// Asserts that the confidence interval of the `silent` rate is narrow and contains the true rate.
fn assert_interval_holds(campaign: &TestResultsFile, rate: f64) {
    let summary = campaign.summary();
    let [low, high] = ["silent_low", "silent_high"].map(|column| summary[column].as_f64().unwrap());
    assert!((low..high).contains(&rate) && high - low < 0.045, "{rate} against {summary}");
}

#[test]
fn the_instruction_count_equals_the_one_worked_out_from_the_source() {
    assert_eq!(prepared_env().inject("-n 1 -- ./known_rates").summary()["instructions"], 8012);
}

#[test]
fn memory_faults_are_silent_as_often_as_they_hit_live_bytes() {
    let env = prepared_env();
    let campaign = env.inject("-n 2000 --model mem --region table -- ./known_rates");
    let is_live =
        "(variable_offset < 64 AND instruction < 2006) OR (variable_offset < 2 AND instruction BETWEEN 8004 AND 8006)";
    campaign.assert_all(&format!("outcome = iif({is_live}, 'silent', 'correct')"));
    assert_interval_holds(&campaign, (64.0 * 2006.0 + 2.0 * 3.0) / (256.0 * 8012.0));
}

#[test]
fn register_faults_are_silent_as_often_as_they_hit_live_bits() {
    let env = prepared_env();
    let campaign = env.inject("-n 2000 --in relay -- ./known_rates");
    campaign.assert_all("outcome = iif(bit < 16, 'silent', 'correct') AND instruction IN (8001, 8002)");
    assert_interval_holds(&campaign, (16.0 / 64.0 + 16.0 / 32.0) / 2.0);
}
