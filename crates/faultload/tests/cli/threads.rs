//! Exact campaigns on programs with threads, child processes and generated code.

use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, scale_by_effort, skip_without};

fn env_with_threaded_program() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("threads.c", "-pthread -Wno-unused-result");
    env
}

/// Runs a campaign with two cores, and asserts that it is exact, that it hits several threads, and that one worker
/// without shortcuts gives the same rows.
#[track_caller]
fn inject_exactly<'a>(env: &'a TestEnvironment, options: &str, command: &str) -> TestResultsFile<'a> {
    let arguments = format!("--cores 2 {options} -- {command}");
    let campaign = env.inject(&format!("-j 2 {arguments}"));
    assert_eq!(campaign.summary()["repeatable"], 1, "{arguments}");
    assert!(campaign.query_number("SELECT count(DISTINCT thread) FROM injections") >= 2.0, "{arguments}");
    campaign.assert_same_rows_as(&env.inject(&format!("-j 1 --no-shortcuts {arguments}")), &arguments);
    campaign
}

/// Returns the options for a mix of bit faults and failing calls.
fn mixed_faults(count: usize) -> String {
    format!("--model reg,mem,syscall -n {}", scale_by_effort(count))
}

#[test]
fn every_model_gives_the_same_rows_with_and_without_shortcuts_in_threads_and_in_children() {
    let env = env_with_threaded_program();
    for job in ["sum", "children"] {
        let command = format!("./threads {job}");
        let campaign = inject_exactly(&env, "-n 40 --model reg,mem,code,skip,bus --in add_up", &command);
        campaign.assert_all(&format!("program = 'threads' AND thread > 1 AND (process > 1) = ('{job}' = 'children')"));
        campaign.assert_some("outcome = 'silent'");
        campaign.assert_each("routes", "route != 'plain'");
        env.inject_with_and_without_shortcuts(&format!("-n 45 --model syscall,param,call -- {command}"))
            .assert_some("outcome = 'detected'");
        inject_exactly(&env, "-n 8 --persistence intermittent --in add_up", &command);
        env.inject_with_and_without_shortcuts(&format!("-n 6 --model mutate --in add_up -- {command}"))
            .assert_some("outcome != 'correct'");
    }
}

#[test]
fn a_silent_rate_that_is_known_by_construction_is_measured() {
    let env = env_with_threaded_program();
    let campaign = env.inject("-n 1000 --model mem --region table --in add_up -- ./threads sum");
    campaign.assert_all("outcome = iif(variable_offset < 16 * 8, 'silent', 'correct')");
    campaign.assert_each("summary", "abs(silent_rate - 0.25) < 0.04");
}

#[test]
fn a_deadlock_is_reported_with_the_stack_of_each_thread() {
    let env = env_with_threaded_program();
    let refusal = env.run("faultload inject -- ./threads deadlock").assert_exit_code(2).stderr;
    assert_contains_all(&refusal, &["deadlock", "thread 1 of threads waits in futex", "lock_backwards"]);
    env.inject("--model syscall --calls write --errors EIO -- ./threads deadlock-on-error")
        .assert_all("outcome = 'hang' AND difference LIKE 'thread 1 %main%thread 2 %lock_backwards%'");
}

#[test]
fn a_program_that_spins_for_a_thread_and_for_a_timer_ends() {
    let env = env_with_threaded_program();
    env.inject("-n 2 --model mem --region spare --check 'grep -qx rang' -- ./threads spin")
        .assert_all("outcome = 'correct'");
}

fn env_with_spinning_program() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("spinners.c", "-pthread -lm");
    env
}

#[test]
fn calls_and_switches_inside_the_code_cache_give_the_schedule_of_the_tracer() {
    let env = env_with_spinning_program();
    let campaign = inject_exactly(&env, &format!("-n {} --in take_turns", scale_by_effort(40)), "./spinners turns");
    campaign.assert_some("outcome = 'correct'");
    campaign.assert_some("outcome = 'silent'");
}

#[test]
fn a_thread_in_an_endless_loop_over_registers_ends_as_in_a_plain_run() {
    let env = env_with_spinning_program();
    for (job, expected) in
        [("wait", "outcome = 'hang'"), ("give-up", "exit_status = 3"), ("signal", "exit_status >= 10")]
    {
        env.inject_with_and_without_shortcuts(&format!("-n 24 --in mix -- ./spinners {job}")).assert_some(expected);
    }
}

#[test]
fn a_recovery_path_may_start_a_child() {
    env_with_threaded_program()
        .inject("--model syscall --calls write --errors EIO --persistence transient -- ./threads recover")
        .assert_all("outcome = 'correct' AND denied ISNULL");
}

#[test]
fn a_recovery_may_wait_spin_reorder_and_outlive_the_first_process() {
    let env = TestEnvironment::new();
    env.compile("recoveries.c", "-pthread -Wno-unused-result");
    for (job, expected) in [
        ("poll", "outcome = 'correct'"),
        ("order", "outcome = 'correct' AND ifnull(severity, 'low') = 'low'"),
        ("background", "outcome = 'correct'"),
        ("late", "severity = 'medium' AND ending = 'exit 0, while another process was still running'"),
        ("spin", "outcome = 'correct'"),
        ("watchdog", "outcome = 'detected' AND exit_status = 3"),
        ("commands", "outcome = 'correct'"),
        ("children", "ending LIKE '%killed by SIGUSR1'"),
        ("select", "outcome = 'correct'"),
    ] {
        let options = "-j1 --model syscall --calls write --errors EIO --persistence transient --path 'out*'";
        env.inject(&format!("{options} -- ./recoveries {job}")).assert_all(&format!("{expected} AND '{job}' NOTNULL"));
    }
}

#[test]
fn the_program_sees_the_chosen_cores_and_the_summary_notes_settings_that_ask_for_more() {
    let env = env_with_threaded_program();
    env.inject("-n 1 --check 'grep -qx 1' -- ./threads cores");
    env.inject("-n 1 --cores 7 --check 'grep -qx 7' -- ./threads cores");
    let summary = |cores| {
        let line = format!("OMP_NUM_THREADS=4 faultload inject -n 1 --cores {cores} -- ./threads cores");
        env.run(&line).assert_success().stdout
    };
    assert_contains_all(&summary(1), &["OMP_NUM_THREADS asks for 4 threads", "--cores 4"]);
    assert!(!summary(4).contains("OMP_NUM_THREADS"));
}

#[test]
fn faults_are_injected_into_generated_code() {
    let env = TestEnvironment::new();
    env.compile("concurrent.c", "-pthread -Wno-unused-result");
    let campaign = env.inject_with_and_without_shortcuts("-n 2 --model mem --region spare -- ./concurrent generate");
    campaign.assert_all("object ISNULL AND outcome = 'correct' AND instruction NOTNULL");
}

#[test]
fn xz_with_two_threads_is_exact() {
    let (env, command) = (TestEnvironment::new(), "xz -T2 -0 --block-size=30k input");
    env.run("seq 20000 > input").assert_success();
    inject_exactly(&env, &mixed_faults(18), command).assert_some("outcome != 'correct'");
    let campaign = env.inject(&format!("-n 60 --model syscall --calls read,write -- {command}"));
    campaign.assert_implies("kind IN ('EIO', 'ENOSPC') AND path LIKE 'input%'", "outcome = 'detected' AND NOT damaged");
    campaign.assert_implies("kind IN ('short', 'delay')", "outcome = 'correct'");
}

#[test]
fn a_pipeline_hides_the_failure_of_its_first_command_unless_it_sets_pipefail() {
    let env = TestEnvironment::new();
    env.run("seq 20000 > input").assert_success();
    inject_exactly(&env, &mixed_faults(18), "sh -c 'gzip -c input | gzip -d | sort > out; date; mktemp -u'");
    for (option, outcome) in [("", "silent"), ("-o pipefail", "detected")] {
        let options = "--model syscall --calls read --path input --errors EIO";
        let campaign = env.inject(&format!("{options} -- bash {option} -c 'cat input | gzip > out'"));
        campaign.assert_implies("id = 1", &format!("outcome = '{outcome}' AND program = 'cat'"));
    }
}

#[test]
fn a_go_program_is_exact_and_may_sleep_before_it_tries_again() {
    if skip_without("go") {
        return;
    }
    let env = TestEnvironment::new();
    let source = TestEnvironment::program_source("digest.go");
    env.run(&format!("GOCACHE=$PWD/../results/cache go build -o digest {}", source.display())).assert_success();
    inject_exactly(&env, &mixed_faults(12), "./digest");
    env.inject("--model syscall --calls write --errors ENOSPC,short -- ./digest")
        .assert_all("outcome = iif(kind = 'short', 'correct', 'silent') AND path = 'out' AND function = 'main.main'");
    env.inject("--model syscall --calls write --errors EIO --persistence transient -- ./digest retry")
        .assert_all("outcome = 'correct'");
}

#[test]
fn a_java_program_is_exact_and_faults_can_be_kept_to_its_heap() {
    if skip_without("javac") {
        return;
    }
    let env = TestEnvironment::new();
    env.run(&format!("javac -d . {}", TestEnvironment::program_source("Ledger.java").display())).assert_success();
    // With this size the heap ends where the first 4 GiB do.
    let campaign = env.inject("-n 6 -j 1 --model mem --region java-heap -- java -Xmx16m Ledger");
    assert_eq!(campaign.summary()["repeatable"], 1);
    campaign.assert_implies("outcome != 'not_injected'", "fault GLOB 'java-heap 0xf??????? *'");
    // The compiler has made a directory in which JVMs find each other, and whose content would change a golden run.
    env.inject("-n 1 -- sh -c '! test -e /tmp/hsperfdata_$(id -un)'");
    campaign.assert_some("outcome = 'silent'");
}
