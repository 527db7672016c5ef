//! The options that choose how many faults a campaign has, and where they are injected.

use crate::support::{TestEnvironment, assert_contains_all};

fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("tally.c", "");
    env
}

#[test]
fn the_in_option_keeps_faults_to_a_function_and_rows_name_its_lines() {
    let env = prepared_env();
    let campaign = env.inject("-n 50 --model reg,mem --in weigh -- ./tally");
    campaign.assert_all("function = 'weigh' AND file LIKE '%/tally.c' AND line BETWEEN 7 AND 12");
    campaign.assert_some("model = 'reg'");
    campaign.assert_some("model = 'mem'");
}

#[test]
fn the_in_option_keeps_faults_to_a_shared_object() {
    prepared_env().inject("-n 50 --in libc -- ./tally").assert_all("object LIKE '%/libc.so.6'");
}

#[test]
fn region_keeps_memory_faults_to_an_area() {
    let env = prepared_env();
    for area in ["stack", "heap", "static"] {
        let campaign = env.inject(&format!("-n 30 --model mem --region {area} --in weigh -- ./tally"));
        campaign.assert_all(&format!("region = '{area}'"));
    }
}

#[test]
fn region_keeps_memory_faults_to_a_variable() {
    let env = prepared_env();
    let campaign = env.inject("-n 30 --model mem --region histogram --in weigh -- ./tally");
    campaign.assert_all("variable = 'histogram' AND outcome = 'silent'");
}

#[test]
fn a_campaign_with_nothing_to_hit_exits_2() {
    let env = TestEnvironment::new();
    env.compile("known_rates.s", "-static -nostdlib");
    let finished = env.run("faultload inject -n 5 --model mem --region heap -- ./known_rates").assert_exit_code(2);
    assert_contains_all(&finished.stderr, &["no fault was injected"]);
}

#[test]
fn the_program_counter_is_hit_only_on_request() {
    let env = prepared_env();
    env.inject("-n 50 -- ./tally").assert_all("register != 'rip'");
    env.inject("-n 50 --pc -- ./tally").assert_some("register = 'rip' AND outcome = 'crash' AND latency = 0");
}

#[test]
fn faults_hit_general_and_vector_registers_the_flags_and_the_stack_pointer() {
    let env = TestEnvironment::new();
    env.compile("vectors.c", if is_x86_feature_detected!("avx512f") { "-mavx512f" } else { "-mavx2" });
    let campaign = env.inject("-n 300 --in mix --in main -- ./vectors");
    for register in ["e??", "rsp", "flags"] {
        campaign.assert_some(&format!("register GLOB '{register}'"));
    }
    campaign.assert_some("register GLOB '[yz]mm*' AND bit BETWEEN 200 AND 299 AND outcome = 'silent'");
}

#[test]
fn every_run_gets_the_whole_of_stdin() {
    let env = prepared_env();
    env.write("input", "eleven long");
    let [quick, plain] = ["", "--no-shortcuts"]
        .map(|path| env.inject(&format!("-n 50 {path} --stdin input --check 'grep \"^11 bytes\"' -- ./tally")));
    quick.assert_same_rows_as(&plain, "--no-shortcuts");
    quick.assert_some("outcome = 'correct'");
    env.run("echo unread | faultload inject -n 1 --stdin /dev/null --check 'grep \"^0 bytes\"' -- ./tally")
        .assert_success();
}

#[test]
fn a_margin_sets_the_number_of_faults_and_is_kept() {
    let summary = prepared_env().inject("--margin 10% -- ./tally").summary();
    assert_eq!(summary["faults"], 97);
    assert!(summary["crash_high"].as_f64().unwrap() - summary["crash_low"].as_f64().unwrap() <= 0.2, "{summary}");
}

#[test]
fn the_seed_picks_the_faults_and_a_larger_campaign_starts_with_those_of_a_smaller_one() {
    let env = prepared_env();
    let [few, more, other] = ["-n 10 --seed 5", "-n 20 --seed 5", "-n 10 --seed 6"]
        .map(|options| env.inject(&format!("{options} -- ./tally")).rows());
    assert_eq!(few, more[..10]);
    assert!(few.iter().zip(&other).all(|(one, other)| one["instruction"] != other["instruction"]));
}
