//! A faulted run that loops on trapped instructions, or takes shared memory without end, is stopped.

use crate::support::TestEnvironment;

const FAIL_THE_WRITE: &str = "--model syscall --calls write --errors EIO --persistence transient";

fn env_with_runaway() -> TestEnvironment {
    let env = TestEnvironment::new();
    env.compile("runaway.c", "");
    env
}

#[test]
fn a_loop_of_trapped_instructions_passes_a_budget_that_is_counted_and_not_timed() {
    let env = env_with_runaway();
    for (way, budget) in [("cpuid", "trapped instructions"), ("rdtsc", "system calls and signals")] {
        env.inject(&format!("{FAIL_THE_WRITE} -- ./runaway {way}"))
            .assert_all(&format!("ending = 'passed its budget of {budget}'"));
    }
}

/// `--timeout` keeps a slow machine from ending these runs for their time.
#[test]
fn every_kind_of_shared_memory_counts_towards_the_cap() {
    let env = env_with_runaway();
    let out_of_memory = "ending = 'passed its budget of memory'";
    for (mode, way, ending) in [
        ("", "mapping", out_of_memory),
        ("", "memfd", out_of_memory),
        ("--timed", "memfd", out_of_memory),
        ("--timed", "segment", "exit_status = 1"),
    ] {
        env.inject(&format!("{FAIL_THE_WRITE} --timeout 5m {mode} -- ./runaway {way}")).assert_all(ending);
    }
}
