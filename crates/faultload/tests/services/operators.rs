//! Operator faults such as deleted files and wrong settings, weighted faultloads, and corrective actions.

use crate::experiments::{ANSWERED_S, APPLIED_MARKER, APPLIED_S, HTTP, LAST_FAULT_S, LONG_TIMEOUT, NGINX, idle, web};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

#[test]
fn operator_faults_on_files_reach_the_clients_and_are_undone() {
    if skip_without(NGINX) {
        return;
    }
    let mut env = TestEnvironment::new();
    env.drop_root();
    for (fault, mode) in [
        ("'delete'\npath = '*.html'", "error"),
        ("'corrupt-file'\npath = 'index.html'", "wrong"),
        ("'corrupt-file'\npath = 'index.html'\ntruncate = '50%'", "wrong"),
        ("'misconfigure'\npath = 'nginx.conf'\nreplace = 'listen (\\d+)'\nwith = 'listen ${1}0'", "error"),
    ] {
        let faults = format!("[[faults]]\nname = 'main'\ntarget = 'web'\nfor = '1.5s'\nkind = {fault}{APPLIED_MARKER}");
        let [start_s, end_s] =
            ["start_s", "end_s"].map(|column| format!("(SELECT {column} FROM faults WHERE name = 'main')"));
        let served_again = format!("operations WHERE outcome = 'ok' AND sent_s > {end_s}");
        let text = format!("{}{HTTP}{LONG_TIMEOUT}{faults}", web(1));
        let results = env.experiment_until(0.0, &text, &[&format!("{served_again} HAVING count(*) > 40")]);
        results.assert_each(
            &format!("operations WHERE start_s > {APPLIED_S} AND {ANSWERED_S} < {start_s} + 1.5"),
            &format!("mode = '{mode}'"),
        );
        // Undoing `misconfigure` restarts the server, which is known to be back only when it answers.
        let restored_s = if fault.contains("misconfigure") {
            format!("(SELECT min({ANSWERED_S}) FROM {served_again})")
        } else {
            end_s
        };
        results.assert_each(&format!("operations WHERE start_s > {restored_s}"), "outcome = 'ok'");
    }
    let run = env.attempt(0.2, &(idle("a", 1) + "[[faults]]\ntarget = 'a'\nkind = 'delete'\npath = 'absent'")).0;
    assert_contains_all(&run.assert_exit_code(3).stderr, &["could not be applied", "absent"]);
}

#[test]
fn deleting_a_file_of_the_machine_hits_only_the_nodes_view_of_it() {
    let env = TestEnvironment::new();
    env.write("precious", "data");
    let rest = format!(
        "[sensors.there]\nevery = '50ms'\ncommand = 'ls $EXPERIMENT_DIR | grep -c precious; true'
        [[faults]]\ntarget = 'a-1'\nkind = 'delete'\npath = '{}'",
        env.path("prec*").display()
    );
    let sampled =
        format!("samples WHERE sensor = 'there' AND node = 'a-2' AND time_s > {LAST_FAULT_S} HAVING count(*) > 2");
    let results = env.experiment_until(0.0, &(idle("a", 2) + &rest), &["nodes WHERE there = 0", &sampled]);
    assert_eq!(results.query_column("SELECT there FROM nodes ORDER BY node"), "0 1");
    assert!(env.path("precious").exists());
}

#[test]
fn a_weighted_faultload_has_every_type_and_an_order_from_the_seed() {
    let env = TestEnvironment::new();
    let fault = |(name, weight)| {
        format!("[[faults]]\nkind = 'command'\ncommand = 'true'\ntarget = 'a'\nname = '{name}'\nweight = {weight}\n")
    };
    let text = format!(
        "faultload = {{ every = '200ms', slots = 13 }}{}{}",
        idle("a", 1),
        [("x", 200), ("y", 100), ("z", 1)].map(fault).concat()
    );
    let order = |seed| {
        let results = env.experiment_until(3.0, &format!("seed = {seed}\n{text}"), &["faults HAVING count(*) >= 13"]);
        assert_eq!(results.query_column("SELECT count(*) FROM faults GROUP BY name"), "8 4 1");
        results.query_column("SELECT name FROM faults ORDER BY id")
    };
    let [first, again, other] = [1, 1, 2].map(order);
    assert!(first == again && first != other, "{first}\n{again}\n{other}");
    assert_contains_all(&env.attempt(0.5, &text).0.assert_exit_code(2).stderr, &["line 2", "13 slots"]);
}

#[test]
fn a_repair_follows_each_fault_after_its_detection_time_and_counts_towards_its_recovery() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let faults =
        "[[faults]]\nkind = 'kill'\nname = 'crash'\ntarget = { group = 'web', pick = 1 }\nat = '0.4s'\nevery = '2.5s'\ntimes = 2
        [[faults]]\nkind = 'restart'\ncorrective = true\non_fault = 'crash'\nwait = '500ms'";
    let recovered = format!(
        "operations WHERE outcome = 'ok' AND start_s > {LAST_FAULT_S}
        AND node = (SELECT node FROM faults WHERE id = 4) HAVING count(*) > 80"
    );
    let results = env.experiment_until(0.0, &format!("{}{HTTP}{LONG_TIMEOUT}{faults}", web(2)), &[&recovered]);
    assert_eq!(results.query_column("SELECT kind FROM faults ORDER BY id"), "kill restart kill restart");
    results.assert_each("faults WHERE corrective", "recovery_s ISNULL");
    let crashes = "(SELECT crash.recovery_s, repair.start_s - crash.start_s AS detection_s,
            (SELECT min(start_s) FROM operations WHERE node = crash.node AND outcome = 'ok' AND sent_s > repair.start_s)
            - crash.start_s AS outage_s
        FROM faults AS crash JOIN faults AS repair ON repair.id = crash.id + 1 WHERE NOT crash.corrective)";
    results.assert_each(crashes, "detection_s >= 0.5 AND recovery_s >= 0.48 AND abs(recovery_s - outage_s) < 0.2");
    assert!(results.query_number(&format!("SELECT min(detection_s) FROM {crashes}")) < 0.9);
    results.assert_each("summary", "faults = 2 AND recovery_s NOTNULL");
}

#[test]
fn a_command_that_fails_halfway_is_undone_and_does_not_count() {
    let env = TestEnvironment::new();
    let fault = "[[faults]]\ntarget = 'a'\nkind = 'command'\ncommand = 'touch half; false'\nundo = 'rm -v half'";
    let (run, results) = env.attempt(2.0, &(idle("a", 1) + fault));
    run.assert_exit_code(3);
    results.assert_each("faults", "NOT applied AND evidence LIKE 'could not be applied%removed _half_'");
}

#[test]
fn flipped_bits_are_restored_without_reverting_what_was_written_since() {
    let env = TestEnvironment::new();
    let node = "[nodes.a]\nsetup = 'seq 999 > log; cp log state'
        command = '''await() { until [ -e /tmp/$1 ]; do sleep 0.02; done; }
            await flipped; seq 999 | cmp -s - state || echo corrupt; echo 1000 >> log; yes | head -c 4000 > state
            await undone; seq 1000 | cmp - log; sort -u state; echo done; sleep 99'''";
    let faults = "[[faults]]\ntarget = 'a'\nkind = 'corrupt-file'\nname = 'main'\npath = '*'\nbits = 3\nfor = '2s'
        [[faults]]\nkind = 'command'\ncommand = 'touch /tmp/flipped'\non_fault = 'main'
        [[faults]]\ntarget = 'a'\nkind = 'command'\ncommand = 'touch /tmp/undone'\nafter = 'main'";
    let results = env.experiment_until(0.0, &format!("{node}\n{faults}"), &["logs WHERE line = 'done'"]);
    assert_eq!(results.log_of("a-1"), "corrupt y done");
    results.assert_each("faults WHERE name = 'main'", "evidence LIKE '%put back, but for _ places%'");
}
