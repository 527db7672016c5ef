//! Triggers and targets: when faults fire, and which nodes they hit.

use crate::experiments::{NGINX, idle, web};
use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, median, skip_without};

/// The start of a fault that does nothing but leave a row in the `faults` view.
const NO_OP_FAULT: &str = "\n[[faults]]\nkind = 'command'\ncommand = 'true'\n";

#[test]
fn faults_fire_at_a_time_at_intervals_and_after_one_another() {
    let env = TestEnvironment::new();
    let faults = format!(
        "{NO_OP_FAULT}target = 'n'\nname = 'beat'\nat = '0.2s'\nevery = '0.4s'\ntimes = 3
        [[faults]]\nkind = 'pause'\ntarget = 'n'\nname = 'nap'\nafter = 'beat'\nwait = '0.2s'\nfor = '0.4s'
        [[faults]]\nkind = 'kill'\ntarget = 'n'\nafter = 'nap'"
    );
    // No fault may ever be early. A busy machine can make any of them late, so that bound is on its best of three runs.
    let mut least_delays = [f64::INFINITY; 5];
    for _ in 0..3 {
        let results = env.experiment_until(0.0, &(idle("n", 1) + &faults), &["faults WHERE kind = 'kill'"]);
        assert_eq!(results.query_column("SELECT kind FROM faults ORDER BY id"), "command command command pause kill");
        let starts = results.query_numbers("SELECT start_s FROM faults ORDER BY id");
        let ends = results.query_numbers("SELECT end_s FROM faults WHERE id < 5 ORDER BY id");
        assert!(ends[3] - starts[3] >= 0.4 && starts[4] >= ends[3], "{starts:?} {ends:?}");
        let due = [0.2, 0.6, 1.0, ends[2] + 0.2, starts[3] + 0.4];
        for (index, least_delay) in least_delays.iter_mut().enumerate() {
            assert!(starts[index] >= due[index], "{starts:?} against {due:?}");
            *least_delay = least_delay.min(starts[index] - due[index]);
        }
        if least_delays.iter().all(|&delay| delay < 0.3) {
            return;
        }
    }
    panic!("the faults were late by at least {least_delays:?} s");
}

#[test]
fn random_times_and_picks_come_from_the_seed() {
    let env = TestEnvironment::new();
    let fault = "target = { group = 'n', pick = 1 }\nrandom = '100ms'\ntimes = 6";
    env.write("experiment.toml", format!("duration = '3s'{}{NO_OP_FAULT}{fault}", idle("n", 9)));
    for run in ["--seed 5 --out a.db", "--seed 4 --repeat 2 --out b.db"]
        .map(|options| env.spawn(&format!("faultload run . {options}")))
    {
        run.wait().assert_success();
    }
    let [five, four, five_again] = [("a.db", "default"), ("b.db", "default#1"), ("b.db", "default#2")]
        .map(|(file, variant)| (env.results(file), format!("FROM faults WHERE variant = '{variant}' ORDER BY id")));
    let picks = |(results, rows): &(TestResultsFile, String)| results.query_column(&format!("SELECT node {rows}"));
    let times = |(results, rows): &(TestResultsFile, String)| results.query_numbers(&format!("SELECT start_s {rows}"));
    assert_eq!(picks(&five), picks(&five_again));
    assert_ne!(picks(&five), picks(&four));
    let differences: Vec<_> =
        times(&five).iter().zip(times(&five_again)).map(|(one, other)| (one - other).abs()).collect();
    assert!(median(differences.clone()) < 0.1, "{differences:?}");
}

#[test]
fn a_log_line_fires_a_fault_on_the_node_that_wrote_it() {
    let env = TestEnvironment::new();
    let nodes =
        "[nodes.n]\ncount = 3\ncommand = 'until [ -e go ]; do sleep 0.02; done; echo term $NODE_INDEX; sleep 99'";
    let faults = "[[faults]]\nkind = 'kill'\non_log = 'term [2]'\n[[faults]]\nkind = 'command'\ntarget = 'n'\ncommand = 'touch go'";
    let results =
        env.experiment_until(1.0, &format!("{nodes}\n{faults}"), &["logs HAVING count(*) = 3", "nodes WHERE NOT up"]);
    assert_eq!(results.query_column("SELECT node FROM nodes WHERE NOT up"), "n-2");
}

#[test]
fn a_fault_that_never_takes_effect_keeps_the_run_from_passing_unless_it_is_optional() {
    let env = TestEnvironment::new();
    // Only the last fault is ever applied, so the other runs have tested nothing.
    for (keys, piece, status) in [
        ("target = 'n'\nwhen = 'SELECT max(cpu) > 99 FROM nodes'", "its when was never true", 3),
        ("on_log = 'absent'", "no log line matched", 3),
        ("target = { where = 'memory < 0' }", "matched no node", 3),
        ("target = 'n'\nevery = '100ms'\nuntil = 'SELECT 0'", "never met its until", 1),
    ] {
        let text = format!("{}{NO_OP_FAULT}{keys}", idle("n", 1));
        assert_contains_all(&env.attempt(0.3, &text).0.assert_exit_code(status).stderr, &[piece]);
        assert_contains_all(&env.experiment(0.3, &format!("{text}\noptional = true")).notes(), &[piece]);
    }
}

/// The example of the ACME paper.
#[test]
fn the_rate_rises_until_the_mean_load_has_doubled_and_then_half_the_nodes_die() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let rule = r#"
        [workload]
        kind = "http"
        target = "web"
        rate = 100
        [[faults]]
        kind = "rate"
        name = "ramp"
        factor = 1.5
        at = "1.6s"
        every = "600ms"
        times = 12
        until = """SELECT avg(cpu) >= 2 * (SELECT avg(value) FROM samples WHERE sensor = 'cpu' AND time_s < 1.6) FROM nodes"""
        [[faults]]
        kind = "kill"
        after = "ramp"
        target = { group = "web", pick = "50%" }"#;
    let after_the_kill = "operations WHERE start_s > (SELECT min(start_s) + 2 FROM faults WHERE kind = 'kill')";
    let results = env.experiment_until(0.0, &(web(4) + rule), &[after_the_kill]);
    assert_eq!(results.query_number("SELECT sum(up) FROM nodes"), 2.0);
    let kill = results.query_number("SELECT min(start_s) FROM faults WHERE kind = 'kill'");
    let steps = results.query_number("SELECT count(*) FROM faults WHERE kind = 'rate'");
    results.assert_each("faults WHERE kind = 'rate'", &format!("start_s < {kill}"));
    let before = results.query_number("SELECT avg(value) FROM samples WHERE sensor = 'cpu' AND time_s < 1.6");
    let last = format!("SELECT value, max(time_s) FROM samples WHERE sensor = 'cpu' AND time_s < {kill} GROUP BY node");
    assert!(results.query_number(&format!("SELECT avg(value) FROM ({last})")) >= 2.0 * before);
    let rate = results
        .query_number(&format!("SELECT count(*) / 0.5 FROM operations WHERE start_s - {kill} BETWEEN 0.2 AND 0.7"));
    assert!((rate / (100.0 * 1.5f64.powf(steps)) - 1.0).abs() < 0.02, "{rate} after {steps} steps");
}
