//! Experiments on containers that are named individually, and their state after faultload or the container dies.

use crate::harness::{DockerEnvironment, SERVER, fault, has_empty_journal, process_state, start_run};
use crate::support::{TestEnvironment, assert_contains_all, print_uncaptured, wait_until};
use std::time::Instant;

const HTTP: &str = "\n[workload]\nkind = 'http'\ntarget = 'web-1'\nrate = 20\n";

/// Starts two web servers in containers that have resource limits of their own. Returns the containers' names, and the
/// table of an experiment file that makes them the nodes `web-1` and `web-2`.
fn start_two_servers(docker: &DockerEnvironment, network: &str) -> ([String; 2], String) {
    let options = format!("--network {} --memory 200m --cpus 1.5 --pids-limit 500", docker.network(network));
    let names = ["a", "b"].map(|role| docker.container(role, &options, SERVER));
    let nodes = format!("[nodes.web]\ncontainer = {names:?}\nready.port = 80\n");
    (names, nodes)
}

fn container_states(docker: &DockerEnvironment, names: &[String]) -> Vec<String> {
    names.iter().map(|name| process_state(docker, &docker.inspect(name, ".State.Pid"))).collect()
}

/// A trigger that fires once all of [`lasting_faults`] are in force.
const WHEN_ALL_ARE_APPLIED: &str = "when = 'SELECT sum(applied) = 9 FROM faults'";

/// Returns faults of many kinds that last until the run ends. They make nine rows in the `faults` view.
fn lasting_faults() -> String {
    [
        fault("partition", "web-1", ""),
        fault("memory", "web", "limit = '100MiB'"),
        fault("cpu", "web-1", "limit = '10%'"),
        fault("processes", "web-1", "limit = 50"),
        fault("open-files", "web-1", "limit = 50"),
        fault("pause", "web-1", ""),
        fault("command", "web-1", "command = 'touch made'; undo = 'rm made'"),
        fault("delay", "web-2", "delay = '5ms'"),
    ]
    .concat()
}

/// Returns the process id of the undo watchdog of the faultload process `tool`.
fn watchdog_of(env: &TestEnvironment, tool: u32) -> String {
    let found = env.run(&format!(
        "cd /proc; for pid in $(cat {tool}/task/{tool}/children); do grep -lx undo-watchdog $pid/comm; done"
    ));
    found.stdout.trim().trim_end_matches("/comm").into()
}

#[test]
fn the_watchdog_undoes_the_faults_after_sigkill_and_clean_does_if_the_watchdog_is_killed_too() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let (names, nodes) = start_two_servers(&docker, "");
    let (before, text) =
        (container_states(&docker, &names), format!("duration = '1h'\n{nodes}{HTTP}{}", lasting_faults()));

    let run = start_run(&docker, &text, 9);
    assert_contains_all(&container_states(&docker, &names)[0], &["faultload0", "104857600", "\n50\n"]);
    assert!(docker.path("made").exists());
    assert_contains_all(&docker.run("faultload clean").assert_success().stdout, &["nothing to undo"]);
    assert_contains_all(
        &docker.run("faultload run experiment.toml").assert_exit_code(2).stderr,
        &["web-1 is a node of another run"],
    );
    let start = Instant::now();
    // This waits for the watchdog too, which holds faultload's stdout open.
    run.signal_and_wait("KILL");
    print_uncaptured(&format!("all was undone {:.2?} after SIGKILL", start.elapsed()));
    assert_eq!(container_states(&docker, &names), before);
    assert!(!docker.path("made").exists() && has_empty_journal(&docker));

    let run = start_run(&docker, &(text + &fault("kill", "web-2", WHEN_ALL_ARE_APPLIED)), 10);
    docker.run(&format!("kill -9 {}", watchdog_of(&docker, run.id()))).assert_success();
    run.signal_and_wait("KILL");
    assert_ne!(container_states(&docker, &names[..1]), before[..1]);
    wait_until("the run's last process is gone", || docker.run("faultload clean --dry-run").stdout.contains("to do"));
    assert_contains_all(&docker.run("faultload run experiment.toml").assert_exit_code(2).stderr, &["faultload clean"]);
    assert_contains_all(
        &docker.run("faultload clean").assert_success().stdout,
        &["web-1: set its cgroup's limits back", "web-2: start it"],
    );
    assert_eq!(container_states(&docker, &names), before);
    assert!(!docker.path("made").exists() && has_empty_journal(&docker));
}

#[test]
fn a_container_that_is_removed_during_its_faults_ends_neither_the_run_nor_the_undo() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let (names, nodes) = start_two_servers(&docker, "");
    let before = container_states(&docker, &names[1..]);
    let removal =
        fault("command", "web-1", &format!("command = 'docker rm -f $NODE_CONTAINER'; {WHEN_ALL_ARE_APPLIED}"));
    let run = start_run(&docker, &format!("duration = '1h'\n{nodes}{HTTP}{}{removal}", lasting_faults()), 10);
    let results = docker.results("../results/run.db");
    let down = "FROM samples WHERE node = 'web-1' AND sensor = 'up' AND value = 0";
    wait_until("it has gone on for a second", || {
        results.query_number(&format!("SELECT ifnull(max(time_s) - min(time_s), 0) {down}")) > 1.0
    });
    assert!(!run.signal_and_wait("INT").stderr.contains("could not be"));
    assert_eq!(container_states(&docker, &names[1..]), before);
    assert!(docker.containers().len() == 1 && has_empty_journal(&docker));
}

#[test]
fn messages_and_calls_fail_in_a_container_and_a_partition_covers_ipv6() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let subnet = format!("fd77:{:x}::/64", std::process::id() % 0x10000);
    let (names, nodes) = start_two_servers(&docker, &format!("--ipv6 --subnet {subnet}"));
    let before = container_states(&docker, &names);
    let address = docker.inspect(&names[0], "range .NetworkSettings.Networks}}{{.GlobalIPv6Address}}{{end");
    let sensor = format!(
        "[sensors.reaches]\nnodes = 'web-2'\nevery = '100ms'\ntimeout = '1s'\ncommand = 'busybox wget -qO- [{address}]:80 | wc -l'"
    );
    let faults = [
        fault("message", "web-1", "action = 'error'; code = 503; name = 'errors'; at = '0.5s'; for = '1s'"),
        fault(
            "syscall",
            "web-1",
            "calls = 'open'; path = '*.html'; errors = 'EACCES'; name = 'calls'; after = 'errors'; for = '1.5s'",
        ),
        fault("partition", "web-1", "after = 'calls'; wait = '1s'"),
    ];
    let results = docker.experiment(8.0, &format!("{nodes}{sensor}{HTTP}{}", faults.concat()));
    let details = results.query_column("SELECT DISTINCT detail FROM operations WHERE outcome != 'ok' ORDER BY 1");
    assert_contains_all(&details, &["status 404", "status 503"]);
    let reached = |when: &str| {
        results.query_number(&format!("SELECT count(*) FROM samples WHERE sensor = 'reaches' AND value = 1 AND {when}"))
    };
    let cut_s = results.query_number("SELECT start_s FROM faults WHERE kind = 'partition'");
    assert!(cut_s < 6.0, "the partition came too late to be seen");
    assert!(
        reached(&format!("time_s < {cut_s}")) > 0.0 && reached(&format!("time_s BETWEEN {cut_s} + 0.9 AND 8")) == 0.0
    );
    results.assert_each("faults WHERE kind = 'partition'", "evidence GLOB '*; [1-9]* frames met it'");
    assert_eq!(container_states(&docker, &names), before);
}
