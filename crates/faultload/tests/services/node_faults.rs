//! Faults that end, stop and start nodes.

use crate::experiments::{APPLIED_MARKER, APPLIED_S, HTTP, LAST_FAULT_S, LONG_TIMEOUT, NGINX, idle, web};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

/// A node that logs its setup, the files that it finds, its start, and `bye` if it gets SIGTERM.
const LOGGING_NODE: &str = "[nodes.a]\nsetup = 'echo setup'\nready = { log = 'start' }
    command = \"trap 'echo bye; exit' TERM; ls; touch kept; sleep 999 & until grep -qx sleep /proc/$!/comm; do :; done; echo start; wait\"\n";

#[test]
fn kill_stop_and_leave_differ_in_whether_sigterm_is_sent_and_files_are_kept() {
    let env = TestEnvironment::new();
    for (kind, log) in [
        ("kill", "setup start kept start"),
        ("stop", "setup start bye kept start"),
        ("leave", "setup start bye setup start"),
    ] {
        let text = format!("{LOGGING_NODE}[[faults]]\nkind = '{kind}'\ntarget = 'a'\nfor = '200ms'");
        let results = env.experiment_until(
            0.0,
            &text,
            &["faults WHERE end_s NOTNULL", "logs WHERE line = 'start' HAVING count(*) >= 2"],
        );
        assert_eq!(results.log_of("a-1"), log);
        results.assert_each("faults", "applied AND evidence LIKE '2 processes%' AND end_s - start_s >= 0.2");
    }
}

#[test]
fn a_node_that_ignores_a_stop_is_killed_after_its_grace() {
    let env = TestEnvironment::new();
    let node = "[nodes.a]\ncommand = \"trap '' TERM; echo deaf; sleep 999\"\nready = { log = 'deaf' }";
    let text = format!("{node}\n[[faults]]\nkind = 'stop'\ntarget = 'a'\ngrace = '300ms'");
    let results = env.experiment_until(1.0, &text, &["faults WHERE applied", "nodes WHERE NOT up"]);
    results.assert_each("faults", "evidence LIKE '%killed, 300ms after SIGTERM'");
    results.assert_each("nodes", "up = 0");
}

#[test]
fn a_pause_stops_every_process_of_the_node() {
    let env = TestEnvironment::new();
    let node = "[nodes.a]\ncommand = 'tick() { while echo tick; do sleep 0.02; done; }; tick & tick'";
    let pause =
        format!("[[faults]]\nkind = 'pause'\nname = 'main'\ntarget = 'a'\non_log = 'tick'\nfor = '1s'{APPLIED_MARKER}");
    let resumed = "logs WHERE time_s > (SELECT end_s FROM faults WHERE name = 'main') HAVING count(*) > 5";
    let results = env.experiment_until(0.0, &format!("{node}\n{pause}"), &[resumed]);
    // A line gets its time when it is read, which is a little after it was written.
    results.assert_each(
        "logs, faults WHERE name = 'main'",
        &format!("time_s NOT BETWEEN {APPLIED_S} + 0.1 AND start_s + 1"),
    );
}

#[test]
fn the_workload_follows_nodes_that_join_and_leave() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let faults = "[[faults]]\nkind = 'join'\ntarget = 'web'\nat = '0.5s'
        [[faults]]\nkind = 'leave'\ntarget = 'web-1'\nwhen = \"SELECT count(*) > 100 FROM operations WHERE node = 'web-2'\"";
    let start_s = |kind| format!("(SELECT start_s FROM faults WHERE kind = '{kind}')");
    let text = format!("{}spare = 1{HTTP}{LONG_TIMEOUT}{faults}", web(1));
    let results = env.experiment_until(0.0, &text, &[&format!("operations WHERE start_s > {} + 1", start_s("leave"))]);
    results.assert_each("summary", "availability > 0.98");
    results.assert_each("operations WHERE node = 'web-1'", &format!("start_s < {} + 0.2", start_s("leave")));
    results.assert_each("operations WHERE node = 'web-2'", &format!("ifnull(sent_s, start_s) > {}", start_s("join")));
}

#[test]
fn churn_replaces_nodes_and_keeps_their_number() {
    let env = TestEnvironment::new();
    let churn = "spare = 2\n[[faults]]\nkind = 'churn'\ntarget = 'n'\nevery = '200ms'\ntimes = 5";
    let sampled = format!("samples WHERE sensor = 'up' AND time_s > {LAST_FAULT_S} + 0.5");
    let results = env.experiment_until(0.0, &(idle("n", 4) + churn), &["faults HAVING count(end_s) >= 5", &sampled]);
    assert_eq!(results.query_number("SELECT count(*) FROM faults WHERE applied AND evidence LIKE '%joined'"), 5.0);
    assert_eq!(results.query_number("SELECT sum(up) FROM nodes"), 4.0);
}

#[test]
fn a_fault_on_a_site_hits_all_its_nodes_in_one_firing() {
    let env = TestEnvironment::new();
    let fault = "site = ['eu', 'us']\n[[faults]]\nkind = 'kill'\ntarget = { site = 'us' }";
    let text = format!("{}site = 'us'{}{fault}", idle("db", 1), idle("n", 4));
    let results = env.experiment_until(0.5, &text, &["faults WHERE applied", "nodes HAVING sum(NOT up) >= 3"]);
    assert_eq!(results.query_column("SELECT node FROM nodes WHERE NOT up"), "db-1 n-2 n-4");
    results.assert_each("faults", "id = 1");
}

#[test]
fn a_command_is_undone_and_one_that_fails_makes_the_run_inconclusive() {
    let env = TestEnvironment::new();
    let node = idle("a", 1)
        + "[sensors.files]\nevery = '50ms'\ncommand = 'ls | wc -l'\n[[faults]]\nkind = 'command'\ntarget = 'a'\n";
    let text = format!("{node}command = 'touch x'\nundo = 'rm x'\nfor = '1.5s'");
    let results = env.experiment_until(0.0, &text, &["faults, nodes WHERE end_s NOTNULL AND files = 0"]);
    assert_eq!(results.query_column("SELECT max(value) || files FROM samples, nodes WHERE sensor = 'files'"), "10");
    let (run, results) = env.attempt(2.0, &format!("{node}command = 'rm absent'"));
    assert_contains_all(&run.assert_exit_code(3).stderr, &["could not be applied on a-1", "cannot remove 'absent'"]);
    results.assert_each("faults", "NOT applied");
}

#[test]
fn a_node_that_cannot_start_again_is_reported_with_its_log() {
    let env = TestEnvironment::new();
    for (keys, on_restart) in [
        ("ready.log = 'serving'", "exit 1"),
        ("ready.log = 'serving'\nrestart = 'always'\nrestart_delay = '50ms'", "exit 1"),
        ("ready = { log = 'serving', timeout = '2s' }", "sleep 99"),
        ("", "exit 1"),
    ] {
        let node = format!(
            "[nodes.a]\n{keys}\ncommand = 'test -e lock && echo stale lock && {on_restart}; touch lock; echo serving; sleep 99'"
        );
        // With the longer fault, the node is restarted only as the run ends.
        for length in ["50ms", "1h"] {
            let kill = format!(
                "[[faults]]\nkind = 'kill'\ntarget = 'a'\nwhen = 'SELECT count(*) FROM logs'\nfor = '{length}'"
            );
            assert_contains_all(
                &env.attempt(1.0, &format!("{node}\n{kill}")).0.assert_exit_code(1).stderr,
                &["could not start again", "stale lock"],
            );
        }
    }
}

#[test]
fn a_command_that_never_ends_lasts_as_long_as_its_fault() {
    let env = TestEnvironment::new();
    let fault = "[[faults]]\nkind = 'command'\ntarget = 'a'\ncommand = 'sleep 999'\nundo = 'true'\nfor = '2s'";
    let results = env.experiment_until(0.0, &(idle("a", 1) + fault), &["faults WHERE end_s NOTNULL"]);
    // It would be 4 s if the fault's time began only once the command had used up its own.
    results.assert_each("faults", "applied AND end_s - start_s BETWEEN 2 AND 3.7");
}
