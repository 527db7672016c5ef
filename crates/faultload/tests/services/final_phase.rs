//! The final phase of a run: which nodes it reads, what it cannot know, and the user's own commands around it.

use crate::experiments::{LONG_TIMEOUT, idle, redis};
use crate::planted_store::{KILL_FAULT, NO_SETTLING, PAGES, REGISTER, SET, StoreExperiment};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

#[test]
fn servers_that_never_replicate_fail_with_the_count_of_each() {
    let env = TestEnvironment::new();
    let (run, results) = StoreExperiment { node_keys: "count = 2", workload_keys: NO_SETTLING, ..SET }.run(&env);
    assert_eq!(results.violated_measures(), "diverged_replicas");
    results.assert_each("summary", "lost_writes = 0 AND diverged_replicas = 2");
    let count = |node| results.query_number(&format!("SELECT count(*) FROM final_reads WHERE node = '{node}'"));
    let (first, second) = (count("kv-1"), count("kv-2"));
    let holdings = format!("kv-1 has {first}, kv-2 has {second} of the {} values", first + second);
    let run = run.assert_exit_code(1);
    assert_contains_all(&(run.stdout + &run.stderr), &[&holdings, "replicated = false"]);
}

#[test]
fn a_read_only_replica_is_read_too_and_needs_to_take_no_write() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let replica = redis("--replicaof redis-1 6379").replace("nodes.redis", "nodes.replica");
    let workload = format!("[workload]\nkind = 'redis'\ntarget = ['redis', 'replica']\n{LONG_TIMEOUT}");
    let results = env.experiment(0.5, &format!("{}{replica}{workload}", redis("--repl-diskless-sync-delay 0")));
    results.assert_each("summary", "lost_writes = 0 AND diverged_replicas = 0");
    assert_eq!(results.query_column("SELECT node FROM final_nodes WHERE count >= 25"), "redis-1 replica-1");
}

#[test]
fn a_node_that_was_killed_for_good_with_the_only_copy_makes_the_run_inconclusive() {
    let env = TestEnvironment::new();
    let keys = &format!("{NO_SETTLING}replicated = false");
    let (run, results) =
        StoreExperiment { node_keys: "count = 2", workload_keys: keys, faults: KILL_FAULT, ..SET }.run(&env);
    run.assert_exit_code(3);
    assert_contains_all(&results.notes(), &["which another node may have: kv-1 was killed for good"]);
    results.assert_each("summary", "lost_writes ISNULL");
    assert_eq!(results.query_column("SELECT status FROM final_nodes ORDER BY node"), "killed answered");
}

#[test]
fn a_node_that_its_policy_restarts_after_the_measured_time_is_waited_for() {
    let env = TestEnvironment::new();
    let node_keys = "restart = 'always'\nrestart_delay = '3.5s'";
    let (run, results) = StoreExperiment { node_keys, faults: KILL_FAULT, ..SET }.run(&env);
    run.assert_success();
    results.assert_each("final_nodes", "status = 'answered' AND read_s > 3.5");
}

#[test]
fn a_target_that_crashes_by_itself_fails_the_run_unless_a_fault_may_crash_it_and_another_target_answers() {
    let env = TestEnvironment::new();
    // The command outlasts the store, so that the run sees the node down before its final phase.
    let crash = "[[faults]]\nkind = 'command'\ntarget = 'kv-1'\ncommand = '''kill -9 $(grep -l 'stor[e].py' /proc/[0-9]*/cmdline | cut -d / -f 3)
        while grep -q ':18EB 00000000:0000 0A' /proc/net/tcp; do sleep 0.02; done; sleep 1'''";
    let run = |node_keys| StoreExperiment { node_keys, workload_keys: NO_SETTLING, faults: crash, ..PAGES }.run(&env);
    let (alone, results) = run("count = 1");
    alone.assert_exit_code(1);
    assert_eq!(results.violated_measures(), "unresponsive_nodes");
    let (paired, results) = run("count = 2");
    paired.assert_success();
    assert_eq!(results.query_column("SELECT status FROM final_nodes ORDER BY node"), "crashed answered");
}

#[test]
fn a_set_that_cannot_be_read_from_a_node_that_takes_writes_is_inconclusive() {
    let env = TestEnvironment::new();
    let (run, results) = StoreExperiment { bug: "unreadable", workload_keys: NO_SETTLING, ..SET }.run(&env);
    run.assert_exit_code(3);
    assert_contains_all(&results.notes(), &["kv-1 could not be read (ERR the index is damaged)"]);
    results.assert_each("summary", "lost_writes ISNULL");
}

#[test]
fn data_from_before_the_run_neither_raises_an_alarm_nor_hides_a_loss() {
    let env = TestEnvironment::new();
    let node_keys = r#"setup = '''seq -f '[null, "%g"]' 2000 > journal; echo '[null, "old"]' >> journal
        seq -f '["faultload:register:%g", "7"]' 0 1 >> journal'''"#;
    for experiment in [SET, REGISTER] {
        StoreExperiment { node_keys, ..experiment }.run(&env).0.assert_success();
    }
    let (_, results) = StoreExperiment { bug: "loses", node_keys, workload_keys: NO_SETTLING, ..SET }.run(&env);
    assert_eq!(results.violated_measures(), "lost_writes");
}

#[test]
fn members_from_a_client_of_the_users_own_that_are_not_numbers_are_unexpected() {
    let env = TestEnvironment::new();
    let client = r#"while read -r request; do case $request in
        *add*) echo "$request" | tr -dc 0-9 >> set; echo , >> set; echo '{"type": "ok"}' ;;
        *) echo '{"type": "ok", "value": ['$(cat set)' "oops", null]}' ;;
        esac; done"#;
    let workload = format!("[workload]\nkind = 'command'\ntarget = 'a'\nrate = 20\nconnections = 1\n{LONG_TIMEOUT}");
    let (run, results) = env.attempt(0.3, &format!("{}{workload}command = '''{client}'''", idle("a", 1)));
    run.assert_exit_code(1);
    results.assert_each("summary", "lost_writes = 0 AND unexpected_values = 2");
}

#[test]
fn before_workload_runs_on_the_nodes_and_then_on_the_workloads_host_before_any_operation() {
    let env = TestEnvironment::new();
    let node_keys = "count = 2\nbefore_workload = 'test ! -s journal && echo schema on $NODE'";
    let (run, results) = StoreExperiment {
        node_keys,
        peers: "kv-1 kv-2",
        workload_keys: "before_workload = 'echo schema on $NODE'",
        ..SET
    }
    .run(&env);
    run.assert_success();
    assert_eq!(
        results.query_column("SELECT node FROM logs WHERE line LIKE 'schema on%' ORDER BY id"),
        "kv-1 kv-2 workload"
    );
    let (run, _) =
        StoreExperiment { workload_keys: "before_workload = 'echo no such database; exit 7'", ..SET }.run(&env);
    assert_contains_all(
        &run.assert_exit_code(2).stderr,
        &["failed in before_workload with exit 7", "no such database"],
    );
}

#[test]
fn a_verify_command_that_fails_is_a_violation_and_one_that_does_not_finish_is_inconclusive() {
    let env = TestEnvironment::new();
    let fault = "\n[[faults]]\nkind = 'command'\ntarget = 'a-2'\ncommand = 'touch damage'\nundo = 'touch lifted'";
    let verify = |keys: &str| env.attempt(0.3, &format!("{}{keys}{fault}", idle("a", 2)));
    let (run, results) = verify("verify = 'test $NODE = a-1 || test -e lifted'");
    run.assert_success();
    results.assert_each("summary", "verified = 1");

    let (run, results) = verify("verify = '! ls damage || { echo page 7 is torn >&2; exit 4; }'");
    let run = run.assert_exit_code(1);
    assert_contains_all(&(run.stdout + &run.stderr), &["exit 4", "page 7 is torn"]);
    assert_eq!(results.query_column("SELECT outcome FROM verifications"), "passed failed");
    results.assert_each("summary", "verified = 0");

    for keys in ["verify = 'sleep 999'\nverify_timeout = '100ms'", "verify = './absent'"] {
        let (run, results) = verify(keys);
        run.assert_exit_code(3);
        results.assert_each("summary", "verified ISNULL");
    }
    env.write("experiment.toml", format!("duration = '1s'{}verify = ' '", idle("a", 1)));
    env.assert_rejected("faultload validate experiment.toml", &["the command is empty"]);
}
