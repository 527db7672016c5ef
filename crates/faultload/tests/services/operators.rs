//! Operator faults such as deleted files and wrong settings, weighted faultloads, and corrective actions.

use crate::experiments::{HTTP, NGINX, idle, web};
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
        let results = env.experiment(
            1.5,
            &format!("{}{HTTP}[[faults]]\ntarget = 'web'\nat = '0.2s'\nfor = '0.6s'\nkind = {fault}", web(1)),
        );
        results.assert_each("operations WHERE start_s BETWEEN 0.5 AND 0.75", &format!("mode = '{mode}'"));
        results.assert_each("operations WHERE start_s > 1.3", "outcome = 'ok'");
    }
    let run = env.attempt(0.2, &(idle("a", 1) + "[[faults]]\ntarget = 'a'\nkind = 'delete'\npath = 'absent'")).0;
    assert_contains_all(&run.assert_exit_code(1).stderr, &["could not be applied", "absent"]);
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
    assert_eq!(
        env.experiment(0.5, &(idle("a", 2) + &rest)).query_column("SELECT there FROM nodes ORDER BY node"),
        "0 1"
    );
    assert!(env.path("precious").exists());
}

#[test]
fn a_weighted_faultload_has_every_type_and_an_order_from_the_seed() {
    let env = TestEnvironment::new();
    let fault = |(name, weight)| {
        format!("[[faults]]\nkind = 'command'\ncommand = 'true'\ntarget = 'a'\nname = '{name}'\nweight = {weight}\n")
    };
    let text = format!(
        "faultload = {{ every = '50ms', slots = 13 }}{}{}",
        idle("a", 1),
        [("x", 200), ("y", 100), ("z", 1)].map(fault).concat()
    );
    let order = |seed| {
        let results = env.experiment(1.0, &format!("seed = {seed}\n{text}"));
        assert_eq!(results.query_column("SELECT count(*) FROM faults GROUP BY name"), "8 4 1");
        results.query_column("SELECT name FROM faults ORDER BY id")
    };
    assert!(order(1) == order(1) && order(1) != order(2));
    assert_contains_all(&env.attempt(0.12, &text).0.assert_exit_code(2).stderr, &["line 2", "13 slots"]);
}

#[test]
fn a_repair_follows_each_fault_after_its_detection_time_and_counts_towards_its_recovery() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let faults =
        "[[faults]]\nkind = 'kill'\nname = 'crash'\ntarget = { group = 'web', pick = 1 }\nat = '0.4s'\nevery = '1.5s'
        [[faults]]\nkind = 'restart'\ncorrective = true\non_fault = 'crash'\nwait = '500ms'";
    let results = env.experiment(3.3, &format!("{}{HTTP}{faults}", web(2)));
    assert_eq!(results.query_column("SELECT kind FROM faults ORDER BY id"), "kill restart kill restart");
    results.assert_each("faults", "iif(corrective, recovery_s ISNULL, recovery_s BETWEEN 0.48 AND 0.9)");
    results.assert_each("summary", "faults = 2 AND recovery_s NOTNULL");
}

#[test]
fn a_command_that_fails_halfway_is_undone_and_does_not_count() {
    let env = TestEnvironment::new();
    let fault = "[[faults]]\ntarget = 'a'\nkind = 'command'\ncommand = 'touch half; false'\nundo = 'rm -v half'";
    let (run, results) = env.attempt(0.5, &(idle("a", 1) + fault));
    run.assert_exit_code(1);
    results.assert_each("faults", "NOT applied AND evidence LIKE 'could not be applied%removed _half_'");
}

#[test]
fn flipped_bits_are_restored_without_reverting_what_was_written_since() {
    let env = TestEnvironment::new();
    let node = "[nodes.a]\nsetup = 'seq 999 > log; cp log state'\nready.log = '^up'
        command = '''echo up; until ! seq 999 | cmp -s - state; do sleep 0.02; done; sleep 0.2; echo 1000 >> log; yes | head -c 4000 > state
            until seq 1000 | cmp -s - log; do sleep 0.02; done; sleep 0.1; sort -u state; sleep 99'''";
    let fault = "[[faults]]\ntarget = 'a'\nkind = 'corrupt-file'\npath = '*'\nbits = 3\nfor = '1s'";
    let results = env.experiment(2.0, &format!("{node}\n{fault}"));
    assert_eq!(results.log_of("a-1"), "up y");
    results.assert_each("faults", "evidence LIKE '%put back, but for _ places%'");
}
