//! A node's clocks are off, for every kind of program, and its timers still run on time.

use crate::support::{TestEnvironment, TestResultsFile, skip_without};

/// How far each line's wall and monotonic clocks have moved from the node's first, beyond the time that has passed.
const ERRORS: &str = "(SELECT node, time_s, line ->> 2 AS agree,
    wall - first_value(wall) OVER node AS wall, steady - first_value(steady) OVER node AS steady
    FROM (SELECT *, (line ->> 0) - time_s AS wall, (line ->> 1) - time_s AS steady FROM logs)
    WINDOW node AS (PARTITION BY node ORDER BY id))";

fn timekeepers<'a>(env: &'a TestEnvironment, seconds: f64, fault: &str) -> TestResultsFile<'a> {
    let node = |name| format!("[nodes.{name}]\ncommand = '$EXPERIMENT_DIR/{name}'\nready.log = '.'\n");
    let nodes =
        ["dynamic", "static", "go"].map(node).concat() + &node("dynamic").replace("nodes.dynamic", "nodes.spared");
    let sensor = "[sensors.date]\nevery = '200ms'\ncommand = 'date +%s'";
    let fault = format!("[[faults]]\nkind = 'clock'\ntarget = ['dynamic', 'static', 'go']\nat = '0.35s'\n{fault}");
    env.experiment(seconds, &format!("{nodes}{sensor}\n{fault}"))
}

#[test]
fn offsets_jumps_and_drift_reach_dynamic_static_and_go_programs() {
    if skip_without("go") {
        return;
    }
    let mut env = TestEnvironment::new();
    for (flags, name) in [("", "dynamic"), ("-static", "static")] {
        env.compile("timekeeper.c", flags);
        env.run(&format!("mv timekeeper {name}")).assert_success();
    }
    env.run(&format!("go build -o go {}", TestEnvironment::program_source("timekeeper.go").display())).assert_success();
    let hit = |times: &str| format!("{ERRORS} WHERE node != 'spared-1' AND {times}");

    let results = timekeepers(&env, 2.2, "offset = '-1h'\nfor = '1s'");
    results.assert_each(&hit("time_s BETWEEN 0.6 AND 1.3"), "abs(wall + 3600) < 0.2 AND abs(steady) < 0.2 AND agree");
    results.assert_each(&hit("time_s > 1.6"), "abs(wall) < 0.2");
    results.assert_each(&format!("{ERRORS} WHERE node = 'spared-1'"), "abs(wall) < 0.2");
    results.assert_each(
        "(SELECT max(value) - min(value) AS span, node FROM samples WHERE sensor = 'date' GROUP BY node)",
        "(span > 3500) = (node != 'spared-1')",
    );

    env.drop_root();
    let results = timekeepers(&env, 2.0, "jump = '+1day'\nclock = 'both'");
    results.assert_each(&hit("time_s > 0.6"), "abs(wall - 86400) < 0.2 AND abs(steady - 86400) < 0.2");
    let pace = "(SELECT count(*) AS lines FROM logs WHERE time_s BETWEEN 0.8 AND 1.8 GROUP BY node)";
    results.assert_each(pace, "lines BETWEEN 6 AND 11");

    let results = timekeepers(&env, 2.0, "drift = '100%'\nclock = 'both'");
    results.assert_each(&hit("time_s > 0.6"), "abs(wall - (time_s - 0.35)) < 0.2 AND abs(steady - wall) < 0.01");
}

#[test]
fn a_node_with_a_false_clock_can_still_be_paused_and_killed() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let rest = "[workload]\nkind = 'redis'\ntarget = 'redis'
        [[faults]]\nkind = 'clock'\ntarget = 'redis'\noffset = '+1year'
        [[faults]]\nkind = 'pause'\ntarget = 'redis'\nat = '0.2s'\nfor = '0.3s'
        [[faults]]\nkind = 'kill'\ntarget = 'redis'\nat = '0.8s'\nfor = '0.1s'
        [sensors.ahead]\nevery = '100ms'\ncommand = 'echo $(($(redis-cli time | head -n 1) - $(stat -c %Y /run/hosts)))'";
    let results = env.experiment(1.8, &(crate::experiments::redis("--appendonly yes") + rest));
    results.assert_each("summary", "lost_writes = 0 AND max_ms > 250");
    results.assert_each("nodes", "abs(ahead - 31557600) < 60");
}
