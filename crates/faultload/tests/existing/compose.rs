//! Experiments on the services of a Compose project.

use crate::harness::{DockerEnvironment, SERVER, fault, has_empty_journal, process_state};
use crate::support::{assert_contains_all, wait_until};

/// Returns a Compose file with three services. `front` forwards each request to `api`. `store` holds 30 MB of memory;
/// it fails on its first start, and Docker restarts it.
fn project() -> String {
    format!(
        r#"
services:
  front:
    image: $IMAGE
    command: [sh, -c, "trap exit TERM; httpd -f -h /front & wait"]
    expose: [80]
    depends_on: [api]
  api:
    image: $IMAGE
    command: [sh, -c, "{SERVER}"]
  store:
    image: $IMAGE
    command: [sh, -c, "mkdir /tried 2>&- && exit 1; trap exit TERM; (head -c 30000000 /dev/zero; echo full >&2; sleep 999) | sort & wait $$!"]
    restart: on-failure
networks:
  default:
    internal: true
"#
    )
}

#[test]
fn each_fault_has_its_effect_on_a_running_project_and_none_on_a_container_that_is_not_named() {
    let Some(docker) = DockerEnvironment::new() else { return };
    docker.write("compose.yml", project());
    docker.compose("up -d");
    let poll_api = "until wget -qO- api; do sleep 0.1; done; while :; do wget -qO- api || echo missed; sleep 0.1; done";
    let bystander = docker.container("bystander", &format!("--network {}_default", docker.name), poll_api);
    let state = |container: &String| process_state(&docker, &docker.inspect(container, ".State.Pid"));
    wait_until("the store is up", || {
        docker.containers().iter().any(|id| docker.run(&format!("docker logs {id}")).stderr.contains("full"))
    });
    let before: Vec<_> = docker.containers().iter().map(state).collect();
    let bystander_pid = docker.inspect(&bystander, ".State.Pid");

    let workload = "compose = 'compose.yml'\n[nodes.store]\nready.log = 'full'
        [workload]\nkind = 'http'\ntarget = 'front'\nrate = 20\ntimeout = '2s'";
    let link_faults = [
        fault("delay", "api", "name = 'slow'; delay = '100ms'; at = '0.5s'; for = '1.5s'"),
        fault("partition", "api", "after = 'slow'; wait = '1s'; for = '3.5s'"),
    ];
    let results = docker.experiment(9.0, &format!("{workload}{}", link_faults.concat()));
    results.assert_each("faults", "applied AND evidence GLOB '*; [1-9]* frames met it'");
    let during = |kind: &str, margin: f64| {
        format!(
            "operations WHERE start_s > (SELECT start_s + 0.1 FROM faults WHERE kind = '{kind}')
            AND start_s < (SELECT end_s - {margin} FROM faults WHERE kind = '{kind}')"
        )
    };
    // A connection and a request each make a round trip.
    results.assert_each(&during("delay", 0.6), "latency_ms >= 400");
    results.assert_each(&during("partition", 2.1), "outcome != 'ok'");
    results.assert_each("operations WHERE start_s > (SELECT max(end_s) FROM faults)", "outcome = 'ok'");
    let bystander_log = docker.run(&format!("docker logs {bystander}")).stdout;
    assert!(bystander_log.contains("hello") && !bystander_log.contains("missed"), "{bystander_log}");
    assert_eq!(docker.containers().iter().map(state).collect::<Vec<_>>(), before);

    let node_faults = [
        fault("kill", "api", "name = 'kill'; at = '0.3s'; for = '1s'"),
        fault("memory", "store", "limit = '8MiB'; at = '0.3s'; for = '0.5s'"),
        // This must still apply after `api` has restarted, with a new network interface.
        fault("delay", "api", "delay = '50ms'"),
    ];
    let run = crate::harness::start_run(&docker, &format!("duration = '1h'\n{workload}{}", node_faults.concat()), 3);
    let is_over = "SELECT (SELECT count(end_s) = 2 FROM faults) AND (SELECT min(up) FROM nodes)
        AND (SELECT count(*) > 5 FROM operations WHERE outcome = 'ok' AND start_s > (SELECT max(end_s) FROM faults))";
    wait_until("all is back", || results.query_number(&format!("SELECT ifnull(({is_over}), 0)")) == 1.0);
    run.signal_and_wait("INT");
    // The processes are the shell, the server, and a child for each request that is under way.
    results.assert_each("faults WHERE kind = 'kill'", "evidence GLOB '[2-9] processes killed; started'");
    results.assert_each("faults WHERE kind = 'memory'", "evidence LIKE '%oom_kill rose by%'");
    results.assert_each("faults", "applied AND evidence NOT LIKE '%rose by 0%'");
    results.assert_each("faults WHERE kind = 'kill'", "downtime_s >= 1");
    results.assert_each(
        "operations WHERE outcome = 'ok' AND start_s > (SELECT max(end_s) FROM faults)",
        "latency_ms >= 200",
    );
    assert!(
        results.query_number("SELECT count(*) FROM samples WHERE node = 'store-1' AND sensor = 'up' AND value = 0")
            > 0.0
    );
    assert_eq!(results.log_of("api-1"), "up");
    assert_eq!(docker.containers().iter().map(state).collect::<Vec<_>>(), before);
    assert_eq!(docker.inspect(&bystander, ".State.Pid"), bystander_pid);
    assert!(has_empty_journal(&docker));

    docker.run("mkdir other && cp .env compose.yml experiment.toml other").assert_success();
    assert_contains_all(
        &docker.run("faultload run other/experiment.toml").assert_exit_code(2).stderr,
        &["was started from"],
    );
}

#[test]
fn init_writes_an_experiment_that_brings_the_project_up_and_takes_it_down() {
    let Some(docker) = DockerEnvironment::new() else { return };
    docker.write("my prøject.yml", project());
    docker.run("faultload init --compose 'my prøject.yml'").assert_success();
    docker.assert_rejected("faultload init --compose 'my prøject.yml'", &["there already"]);
    assert_contains_all(&docker.run("faultload validate experiment.toml").assert_success().stdout, &["3 nodes"]);
    assert!(docker.containers().is_empty());
    let written = std::fs::read_to_string(docker.path("experiment.toml")).unwrap();
    assert_contains_all(
        &written,
        &["target = \"front\"\nport = 80", "\"partition\"\ntarget = \"api-1\"", "\"store-1\""],
    );

    // To save time, keep only the first fault and bring it forward.
    let start = written.split("[[faults]]").take(2).collect::<Vec<_>>().join("[[faults]]");
    docker
        .write("experiment.toml", start.replace("65s", "3s").replace("\"5s", "\"0.5s").replace("r = \"3s", "r = \"1s"));
    docker.run("faultload run experiment.toml --out run.db").assert_success();
    docker.results("run.db").assert_each("summary", "operations = 150 AND p99_ms > 400");
    assert!(docker.containers().is_empty() && has_empty_journal(&docker));
    assert_eq!(docker.run(&format!("docker network ls -q --filter name={}", docker.name)).stdout, "");
}
