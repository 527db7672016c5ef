//! `clock` faults in the containers of a Compose project.

use crate::harness::{DockerEnvironment, fault, has_empty_journal, start_run};
use crate::support::{env_number, skip_without, wait_until};
use std::fs;

/// How far the wall clock in each line of a timekeeper is from that of the service `spared`.
const SKEWS: &str = "(SELECT node, time_s, line ->> 2 AS agree, (line ->> 0) - time_s
    - (SELECT max((line ->> 0) - time_s) FROM logs WHERE node = 'spared-1') AS skew FROM logs)";

/// Writes a project whose services each have these keys, and the test's directory at `/lent`.
fn write_project(docker: &DockerEnvironment, services: &[(&str, &str)]) {
    let service = |(name, keys): &(&str, &str)| {
        format!("  {name}: {{ image: $IMAGE, network_mode: none, volumes: ['.:/lent'], init: true, {keys} }}\n")
    };
    docker.write("compose.yml", format!("services:\n{}", String::from_iter(services.iter().map(service))));
}

#[test]
fn a_clock_fault_reaches_a_service_through_a_restart_and_leaves_the_others_alone() {
    let Some(docker) = DockerEnvironment::new() else { return };
    docker.compile("timekeeper.c", "-static");
    let mut services = vec![
        ("c", "user: '1000', cap_drop: [ALL], command: /lent/timekeeper"),
        ("spared", "command: /lent/timekeeper"),
    ];
    let mut targets = vec!["c"];
    if env_number("EFFORT") > 1 && !skip_without("go") {
        docker.copy_program("timekeeper.go");
        docker.run("CGO_ENABLED=0 go build -o go timekeeper.go").assert_success();
        services.push(("go", "command: /lent/go"));
        targets.push("go");
    }
    docker.run("chmod a+rx . timekeeper").assert_success();
    write_project(&docker, &services);
    let text = format!(
        "compose = 'compose.yml'\n[[faults]]\nkind = 'clock'\ntarget = {targets:?}\njump = '+1day'\nclock = 'both'{}{}",
        fault("clock", "c", "offset = '1s'"),
        fault("kill", "c", "at = '1s'; for = '0.1s'")
    );
    let restarted_s = "(SELECT end_s FROM faults WHERE kind = 'kill')";
    // The timekeeper would sleep for a day if its deadlines were not converted.
    let goes_on = format!("logs WHERE node = 'c-1' AND time_s > {restarted_s} HAVING count(*) > 8");
    let results = docker.experiment_until(0.0, &text, &[&goes_on]);
    results.assert_each("faults", "applied AND evidence NOT LIKE '%lapsed%'");
    results.assert_each(&format!("{SKEWS} WHERE node = 'spared-1'"), "abs(skew) < 60");
    results.assert_each(
        &format!("{SKEWS} WHERE node = 'c-1' AND time_s > {restarted_s}"),
        "abs(skew - 86400) < 60 AND agree",
    );
    for target in targets {
        let extremes = format!("(SELECT min(skew) AS least, max(skew) AS most FROM {SKEWS} WHERE node = '{target}-1')");
        results.assert_each(&extremes, "abs(least) < 60 AND abs(most - 86400) < 60");
    }
}

#[test]
fn docker_exec_sees_the_clock_and_a_killed_run_lets_the_service_shut_down() {
    if env_number("EFFORT") < 2 {
        return;
    }
    let Some(docker) = DockerEnvironment::new() else { return };
    let script =
        "trap \"busybox grep NoNewPrivs /proc/self/status > /lent/ended; exit\" TERM; echo up; sleep 999 & wait";
    write_project(&docker, &[("a", &format!("user: '1000', command: [sh, -c, '{script}']"))]);
    docker.run("chmod a+rx . && install -m 666 /dev/null ended").assert_success();
    let text = format!(
        "duration = '1h'\ncompose = 'compose.yml'\nnodes.a.ready.log = 'up'{}",
        fault("clock", "a", "offset = '-1year'")
    );
    let run = start_run(&docker, &text, 1);
    let date = |line: &str| docker.run(line).assert_success().stdout.trim().parse::<i64>().unwrap();
    let behind = date("date +%s") - date(&format!("docker exec {} busybox date +%s", docker.containers()[0]));
    assert!((behind - 31_557_600).abs() < 60, "{behind}");

    // While the tracer is stopped, a program starts without it.
    docker.compile("timekeeper.c", "-static");
    let container = docker.containers().remove(0);
    let status = format!("/proc/{}/status", docker.inspect(&container, ".State.Pid"));
    let signal_tracer =
        |signal| docker.run(&format!("kill -{signal} $(sed -n 's/^TracerPid:.\\([1-9]\\)/\\1/p' {status})"));
    signal_tracer("STOP").assert_success();
    let _late = docker.spawn(&format!("docker exec -u 0 {container} /lent/timekeeper > times"));
    let count_lines = |seconds_behind: i64| {
        let (now, times) = (date("date +%s"), fs::read_to_string(docker.path("times")).unwrap_or_default());
        let seconds = times.lines().filter_map(|line| line.get(1..)?.split('.').next()?.parse::<i64>().ok());
        seconds.filter(|seconds| (now - seconds - seconds_behind).abs() < 600).count()
    };
    wait_until("it has read the real time", || count_lines(0) > 0);
    signal_tracer("CONT").assert_success();
    wait_until("it has been given the clock, and sleeps by it", || count_lines(31_557_600) > 3);

    run.signal_and_wait("KILL");
    wait_until("all is undone", || has_empty_journal(&docker));
    assert_eq!(fs::read_to_string(docker.path("ended")).unwrap(), "NoNewPrivs:\t0\n");
    assert!(docker.containers().is_empty());
}
