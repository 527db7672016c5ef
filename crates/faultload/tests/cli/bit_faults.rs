//! The `code` and `bus` models, and the options that shape a bit fault, on a program in which each fault has a known
//! outcome.

use crate::support::{TestEnvironment, assert_contains_all};

fn prepared_env() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("known_bit_faults.s", "-static -nostdlib -no-pie");
    env
}

/// Injects each listed fault, and returns the exit statuses, which are the amounts by which the program's sums are too
/// large. Also asserts that the plain path and single-stepping give the same rows.
fn excess_sums(env: &TestEnvironment, options: &str, list: &[&str]) -> Vec<String> {
    env.write("list.csv", format!("function,hit,fault\n{}\n", list.join("\n")));
    let campaign = env.inject_with_and_without_shortcuts(&format!("--faults list.csv {options} -- ./known_bit_faults"));
    campaign.assert_same_rows_as(
        &env.inject(&format!("--single-step --faults list.csv {options} -- ./known_bit_faults")),
        "stepping",
    );
    campaign.rows().iter().map(|row| row["ending"].as_str().unwrap_or("none").replace("exit ", "")).collect()
}

#[test]
fn a_transient_bit_is_wrong_once_and_a_permanent_one_until_the_end() {
    let env = prepared_env();
    let list = ["adds,91,r13 bit 1", "adds,91,xmm10 bit 1", "adds,91,step bit 1", "adds,91,\"r13d bits 1,2\""];
    assert_eq!(excess_sums(&env, "", &list), ["2", "2", "2", "6"]);
    // A stuck r13 reaches xmm10 too, from the next round on.
    assert_eq!(excess_sums(&env, "--persistence permanent", &list), ["38", "20", "20", "114"]);
    assert_eq!(
        excess_sums(&env, "--persistence permanent --stuck-at 1", &["adds,91,flags bit 0", "adds,91,step bit 0"]),
        ["10", "0"]
    );
}

#[test]
fn an_intermittent_bit_is_wrong_at_its_interval() {
    // A round has 12 instructions.
    assert_eq!(excess_sums(&prepared_env(), "--persistence intermittent --every 60", &["adds,1,step bit 1"]), ["40"]);
}

#[test]
fn a_bit_that_is_stuck_at_the_value_it_has_changes_nothing_and_is_left_out() {
    let env = prepared_env();
    assert_eq!(excess_sums(&env, "--stuck-at 0", &["adds,1,step bit 0", "adds,1,step bit 1"]), ["255", "none"]);
    let summary = env.inject("--faults list.csv --stuck-at 1 -- ./known_bit_faults").summary();
    assert_eq!(["no_effect", "not_injected", "detected_rate"].map(|column| summary[column].as_f64()), [Some(1.0); 3]);
}

#[test]
fn a_flipped_bit_of_code_stays_flipped() {
    let env = prepared_env();
    // The bit that makes `mov r13d, 1` into `mov r13d, 3`, which feeds two of the sums in each of ten rounds.
    assert_eq!(excess_sums(&env, "", &["round,91,code bit 17"]), ["40"]);
    let campaign = env.inject_with_and_without_shortcuts("-n 150 --model code --in round -- ./known_bit_faults");
    campaign.assert_implies(
        "fault GLOB 'code bit [2-4][0-9] of `mov r13d, 1`' AND fault NOT GLOB '* 2[0-3] *'",
        "outcome = 'correct'",
    );
    campaign.assert_some("ending = 'SIGILL (invalid opcode)' AND latency = 0");
}

#[test]
fn the_rows_of_a_campaign_are_a_list_that_gives_the_same_outcomes() {
    let env = prepared_env();
    let drawn = env.inject("-n 60 --model reg,mem,code --bits 2 --in round --in adds -- ./known_bit_faults");
    env.run(&format!(
        "faultload query {} 'SELECT instruction, fault FROM injections' --format csv > ../results/list",
        drawn.file
    ))
    .assert_success();
    drawn.assert_all("fault LIKE '% bits %,%'");
    drawn.assert_same_rows_as(&env.inject("--faults ../results/list -- ./known_bit_faults"), "listed");
}

#[test]
fn a_list_that_cannot_be_carried_out_is_refused_by_line() {
    let env = prepared_env();
    for (row, piece) in [
        (",adds,101,rax bit 1", "only 100 times"),
        ("99999999,,,rax bit 1", "has only"),
        (",ads,1,rax bit 1", "adds"),
        (",adds,1,eax bit 32", "no bit 32"),
        (",adds,1,stepp bit 1", "step"),
        (",adds,1,step+8 bit 1", "only 8 bytes"),
        (",adds,1,0x10 bit 1", "no memory"),
    ] {
        env.write("list.csv", format!("instruction,function,hit,fault\n5,,,rax bit 1\n{row}\n"));
        env.assert_rejected("faultload inject --faults list.csv -- ./known_bit_faults", &["line 3", piece]);
    }
}

#[test]
fn every_one_of_several_faults_in_a_run_is_injected() {
    let env = prepared_env();
    let campaign = env.inject_with_and_without_shortcuts(
        "-n 30 --model mem --region step --in adds --per-run 3 -- ./known_bit_faults",
    );
    campaign.assert_all("fault GLOB '*(step+?); at *(step+?); at *(step+?)'");
    // Only the lowest byte shows in the status, so one flip alone would show in an eighth of the runs.
    campaign.assert_implies("fault NOT LIKE '%step+0%'", "outcome = 'correct'");
    campaign.assert_implies("fault GLOB '*+[1-7]); at *+[1-7]); at *(step+0)'", "outcome = 'detected'");
}

#[test]
fn models_share_a_campaign_by_their_weights() {
    let env = prepared_env();
    let campaign = env.inject("-n 200 --model reg:3,mem --in stores -- ./known_bit_faults");
    assert!((130..170).contains(&campaign.count("model = 'reg'")));
    assert_eq!(env.inject("-n 12 --model code:2,param -- ./known_bit_faults").count("model = 'param'"), 4);
}

#[test]
fn each_pin_corrupts_the_accesses_that_it_carries() {
    let env = prepared_env();
    let pins = |pins: &str, section: &str| {
        env.inject_with_and_without_shortcuts(&format!(
            "-n 40 --model bus --pins {pins} --in {section} -- ./known_bit_faults"
        ))
    };
    pins("data,lost-write,width", "stores").assert_all("outcome = 'silent'");
    pins("data,width", "idle_loads").assert_all("outcome = 'correct'");
    pins("data,width,stale-read", "loads").assert_all("outcome = 'silent'");
    let addresses = pins("address", "stores");
    addresses.assert_implies(
        "fault GLOB 'address bit [34][0-9] *'",
        "ending = 'SIGSEGV (unmapped address)' AND latency = 0",
    );
    addresses.assert_implies("fault GLOB 'address bit [6-9] *'", "outcome = 'silent'");
}

#[test]
fn a_fault_lasts_for_as_many_accesses_as_it_says() {
    let env = prepared_env();
    for accesses in 1..=4 {
        let first_kept = format!("test $(od -An -v -tx8 -N32 | grep -o 0000000000000000 | wc -l) != {accesses}");
        let campaign = env.inject(&format!(
            "-n 16 --model bus --pins lost-write --in stores --check '{first_kept}' -- ./known_bit_faults"
        ));
        campaign.assert_all(&format!("outcome = iif(fault LIKE '% for {accesses} access%', 'silent', 'correct')"));
    }
}

#[test]
fn a_corrupted_fetch_leaves_the_code_as_it_was() {
    let env = prepared_env();
    let campaign =
        env.inject_with_and_without_shortcuts("-n 400 --model bus --pins fetch --in sets -- ./known_bit_faults");
    // These are the flips of the `code` test, but each affects only one execution of the instruction.
    campaign.assert_implies(
        "fault GLOB 'fetch bit 1[7-9] for 1 access from `mov r13d*'",
        "ending IN ('exit 4', 'exit 8', 'exit 16')",
    );
}

#[test]
fn faults_that_changed_nothing_and_hardware_checks_are_reported_apart() {
    let env = prepared_env();
    let line = "faultload inject -n 60 --out r.db --model bus --pins lost-write,address --in idle_stores -- ./known_bit_faults";
    assert_contains_all(
        &env.run(line).assert_success().stdout,
        &["no effect", "Crashes, by the check", "SIGSEGV (unmapped address)"],
    );
    env.results("r.db").assert_implies("kind = 'lost-write'", "no_effect AND outcome = 'not_injected'");
    env.run("faultload inject -n 9 --model bus --pins stale-read --in idle_loads -- ./known_bit_faults")
        .assert_exit_code(2);
}

#[test]
fn rows_repeat_for_every_shape_of_fault_in_a_real_program() {
    let env = TestEnvironment::new();
    env.run("seq 2000 > input").assert_success();
    for options in
        ["code,bus --per-run 2", "reg,mem,bus --persistence intermittent", "reg,mem --persistence permanent --bits 2"]
    {
        env.inject_with_and_without_shortcuts(&format!("-n 60 --model {options} -- gzip input"))
            .assert_some("outcome = 'crash'");
    }
}
