//! Built-in and user-defined sensors, which give a number while their node is up and NULL otherwise.

use crate::experiments::{HTTP, NGINX, idle, web};
use crate::support::{TestEnvironment, assert_contains_all, skip_without};

#[test]
fn built_in_sensors_cover_all_the_processes_of_a_node() {
    let env = TestEnvironment::new();
    let nodes = "[nodes.busy]\ncommand = \"sh -c 'while :; do :; done'; true\"
        [nodes.large]\ncommand = '''perl -e '$| = 1; $x = 1; $x x= 5e7; print qq(full\\n); sleep 99'; true'''\nready = { log = 'full' }";
    // On a busy machine the spinning node may get little processor time, so the test waits for one good sample.
    let is_busy = "samples WHERE node = 'busy-1' AND sensor = 'cpu' AND value > 0.2";
    let results = env.experiment_until(1.2, &(idle("calm", 1) + nodes), &[is_busy]);
    results.assert_each("nodes", "iif(node_group = 'busy', cpu < 1.1, cpu < 0.05)");
    results.assert_each("nodes", "iif(node_group = 'large', memory BETWEEN 50e6 AND 70e6, memory < 10e6)");
}

#[test]
fn commands_endpoints_and_logs_give_values_until_the_node_is_down() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let sensors = r#"
        [sensors]
        rank = { command = "echo $NODE_INDEX", every = "100ms" }
        plain = { port = 80, path = "/plain", pattern = 'depth=(\d+)', every = "100ms" }
        series = { port = 80, metric = 'calls{code="500"}', every = "100ms" }
        errors = { log = "No such file" }
        broken = { command = "echo 1; exit 1" }
        [[faults]]
        kind = "command"
        target = "web"
        when = "SELECT errors >= 2 FROM nodes WHERE node = 'web-1'"
        command = """echo depth=7 > plain; printf 'calls{code="200"} 1\\ncalls{code="500"} 2.5\\n' > metrics"""
        [[faults]]
        kind = "kill"
        target = { where = "rank = 2" }
        when = "SELECT count(rank + plain + series) = 2 FROM nodes""#;
    let values = "rank = 1 AND plain = 7 AND series = 2.5 AND errors >= 2 AND broken ISNULL";
    let has_values = format!("nodes WHERE node = 'web-1' AND {values} AND bytes_out > bytes_in AND bytes_in > 5000");
    let events =
        [&*has_values, "nodes WHERE node = 'web-2' AND up = 0 AND coalesce(rank, plain, series, errors, cpu) ISNULL"];
    let results = env.experiment_until(1.2, &format!("{}{HTTP}{sensors}", web(2)), &events);
    results.assert_each(
        "nodes",
        &format!("iif(node = 'web-1', {values}, up = 0 AND coalesce(rank, plain, series, errors, cpu) ISNULL)"),
    );
    assert_contains_all(&results.notes(), &["The sensor broken failed", "exit 1"]);
}
