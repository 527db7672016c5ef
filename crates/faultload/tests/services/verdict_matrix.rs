//! The default verdict, with no `expect`, on a store with each planted bug and on correct ones.

use crate::planted_store::{KILL_FAULT, NO_SETTLING, PAGES, REGISTER, SET, StoreExperiment, UNTIL_THE_END};
use crate::support::{TestEnvironment, assert_contains_all};

/// Asserts that each experiment fails, that it violates just the given measures, and that the terminal names them.
fn assert_each_fails(rows: &[(StoreExperiment, &str)]) {
    let env = TestEnvironment::new();
    for &(experiment, measures) in rows {
        let (run, results) = StoreExperiment { workload_keys: NO_SETTLING, ..experiment }.run(&env);
        assert_eq!(results.violated_measures(), measures, "{}: {run:#?}", experiment.bug);
        results.assert_each("summary", "verdict = 'fail'");
        let run = run.assert_exit_code(1);
        assert_contains_all(&(run.stdout + &run.stderr), &Vec::from_iter(measures.split(' ')));
    }
}

#[test]
fn each_bug_in_a_set_fails_for_its_own_reason() {
    let restart = &format!("{KILL_FAULT}{UNTIL_THE_END}");
    let with = |bug| StoreExperiment { bug, ..SET };
    assert_each_fails(&[
        (with("loses"), "lost_writes"),
        (with("invents"), "unexpected_values"),
        (with("garbage"), "unexpected_values"),
        (with("duplicates"), "duplicated_values"),
        (with("applies-failed-writes"), "failed_writes_present"),
        (with("refuses-everything"), "unresponsive_nodes"),
        (
            StoreExperiment { node_keys: "count = 2", peers: "kv-1 kv-2", ..with("skips-replication") },
            "diverged_replicas",
        ),
        (StoreExperiment { faults: restart, ..with("restarts-empty") }, "lost_writes"),
        (StoreExperiment { faults: restart, ..with("read-only-after-restart") }, "unresponsive_nodes"),
    ]);
}

#[test]
fn each_bug_in_registers_fails_for_its_own_reason() {
    let restart = &format!("{KILL_FAULT}{UNTIL_THE_END}");
    let with = |bug| StoreExperiment { bug, ..REGISTER };
    assert_each_fails(&[
        (with("stale"), "linearizable"),
        (with("loses"), "linearizable"),
        (with("garbage"), "wrong"),
        (with("invents"), "linearizable unexpected_values"),
        (with("applies-failed-writes"), "failed_writes_present linearizable"),
        (StoreExperiment { faults: restart, ..with("restarts-empty") }, "linearizable"),
        (StoreExperiment { faults: restart, ..with("deaf-after-restart") }, "unresponsive_nodes"),
    ]);
}

#[test]
fn each_bug_in_web_pages_fails_for_its_own_reason() {
    let restart = &format!("{KILL_FAULT}{UNTIL_THE_END}");
    let with = |bug| StoreExperiment { bug, ..PAGES };
    assert_each_fails(&[
        (with("wrong-price"), "wrong"),
        (with("empty-page"), "wrong"),
        (StoreExperiment { faults: restart, ..with("dearer-after-restart") }, "wrong"),
        (with("one-page-down"), "unresponsive_nodes"),
    ]);
}

#[test]
fn each_correct_service_passes() {
    let env = TestEnvironment::new();
    let restart = &format!("{KILL_FAULT}{UNTIL_THE_END}");
    for (experiment, checked) in [
        (StoreExperiment { faults: restart, ..SET }, "lost_writes = 0"),
        (StoreExperiment { bug: "lags", ..SET }, "lost_writes = 0"),
        (StoreExperiment { node_keys: "count = 2", peers: "kv-1 kv-2", ..SET }, "diverged_replicas = 0"),
        (StoreExperiment { node_keys: "count = 2", workload_keys: "replicated = false", ..SET }, "lost_writes = 0"),
        (StoreExperiment { faults: restart, ..REGISTER }, "linearizable = 1"),
        (StoreExperiment { faults: restart, ..PAGES }, "wrong = 0"),
    ] {
        let (run, results) = experiment.run(&env);
        run.assert_success();
        results.assert_each("summary", &format!("verdict = 'pass' AND unresponsive_nodes = 0 AND {checked}"));
    }
}
