//! A run leaves nothing behind, however it ends, and concurrent runs do not interfere with each other.

use crate::experiments::{APPLIED_MARKER, APPLIED_S, HTTP, LONG_TIMEOUT, NGINX, idle, web};
use crate::support::{BackgroundCommand, TestEnvironment, assert_contains_all, skip_without, wait_until};
use std::fs;
use std::time::Duration;

/// Counts the live processes whose environment variables mention the test's directory, as those of all of a run's
/// processes do.
pub fn count_run_processes(env: &TestEnvironment) -> usize {
    let mark = env.root().as_os_str().as_encoded_bytes();
    let environments =
        fs::read_dir("/proc").unwrap().flatten().flat_map(|entry| fs::read(entry.path().join("environ")));
    environments.filter(|all| all.windows(mark.len()).any(|part| part == mark)).count()
}

/// Returns the names of the machine's network interfaces, and its mount table.
pub fn interfaces_and_mounts() -> (Vec<String>, String) {
    let names = fs::read_to_string("/proc/net/dev").unwrap();
    let names = names.lines().flat_map(|line| Some(line.split_once(':')?.0.into()));
    (names.collect(), fs::read_to_string("/proc/mounts").unwrap())
}

fn start(env: &TestEnvironment, out: &str) -> BackgroundCommand {
    env.spawn(&format!("faultload run experiment.toml --out {out}"))
}

fn has_operations(env: &TestEnvironment, out: &str) -> bool {
    env.run(&format!("faultload query {out} 'SELECT operations > 50 FROM summary' --format csv")).stdout.contains("\n1")
}

#[test]
fn sigkill_at_any_moment_leaves_nothing_but_results_that_open() {
    if skip_without(NGINX) {
        return;
    }
    for is_unprivileged in [false, true] {
        let (mut env, before) = (TestEnvironment::new(), interfaces_and_mounts());
        let faults = "[[faults]]\nkind = 'pause'\ntarget = 'n'\n[[faults]]\nkind = 'partition'\ntarget = 'web-1'";
        env.write("experiment.toml", format!("duration = '1m'{}{}{HTTP}{LONG_TIMEOUT}{faults}", web(2), idle("n", 10)));
        if is_unprivileged {
            env.drop_root();
        }
        // The delays wait for no event: they spread the kills over the start of a run. The last run is killed under
        // load.
        for (index, delay) in [2, 5, 10, 20, 30, 45, 60, 100, 200, 0].into_iter().enumerate() {
            let (out, run) = (format!("{index}.db"), start(&env, &format!("{index}.db")));
            std::thread::sleep(Duration::from_millis(delay));
            wait_until("operations are on record", || delay > 0 || has_operations(&env, &out));
            assert!(delay > 0 || count_run_processes(&env) > 12);
            run.signal_and_wait("KILL");
            wait_until("all processes are gone", || count_run_processes(&env) == 0);
            assert_eq!(interfaces_and_mounts(), before);
            if env.path(&out).exists() {
                assert!(env.results(&out).query("SELECT * FROM summary").len() <= 1);
            }
        }
        env.results("9.db").assert_each("summary", "operations > 50 AND availability = 1");
        env.results("9.db").assert_each("about", "NOT finished");
    }
}

#[test]
fn an_interrupted_run_is_measured_as_far_as_it_got_and_does_not_pass() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    env.write("experiment.toml", format!("duration = '1m'{}{HTTP}", web(1)));
    let run = start(&env, "run.db");
    wait_until("operations are on record", || has_operations(&env, "run.db"));
    env.run("faultload run experiment.toml --out run.db --overwrite").assert_exit_code(2);
    let ended = run.signal_and_wait("INT");
    assert!(ended.status != Some(0) && count_run_processes(&env) == 0);
    assert_contains_all(&ended.stdout, &["unfinished", "p99"]);
    assert_contains_all(
        &env.run("cp run.db same.db; faultload compare run.db same.db --gate").assert_exit_code(3).stderr,
        &["unfinished"],
    );
}

#[test]
fn two_runs_at_once_have_the_same_addresses_and_do_not_interfere() {
    if skip_without(NGINX) {
        return;
    }
    let mut env = TestEnvironment::new();
    let kill = format!("[[faults]]\nkind = 'kill'\nname = 'main'\ntarget = 'web'{APPLIED_MARKER}");
    let served =
        format!("measures.served = \"SELECT avg(outcome = 'ok') FROM operations WHERE start_s > {APPLIED_S}\"");
    env.write("calm.toml", format!("duration = '3s'\nexpect = 'availability = 1'{}{HTTP}{LONG_TIMEOUT}", web(2)));
    env.write("wild.toml", format!("duration = '3s'\nexpect = 'served = 0'\n{served}{}{HTTP}{kill}", web(2)));
    env.drop_root();
    // With every node killed for good, nothing can be checked at the end, which is inconclusive.
    let start = |(name, status)| (env.spawn(&format!("faultload run {name}.toml")), status);
    for (run, status) in [("calm", 0), ("wild", 3), ("calm", 0)].map(start) {
        run.wait().assert_exit_code(status);
    }
    env.results("faultload-results/wild-1.db").assert_each("expectations", "held");
    assert_eq!(env.run("cd faultload-results; echo *.db").stdout, "calm-1.db calm-2.db wild-1.db\n");
}
