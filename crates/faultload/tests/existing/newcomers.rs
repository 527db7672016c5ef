//! Faults reach the processes that enter a container later, and a run's start and end cost other traffic nothing.

use crate::harness::{DockerEnvironment, fault, start_run};
use crate::support::{assert_contains_all, skip_without, wait_until};

#[test]
fn faults_reach_docker_exec_and_come_back_when_docker_restarts_the_container() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let network = docker.network("");
    docker.write(
        "image/report",
        "while echo x >> /data || ! [ $(ulimit -n) = 64 ]; do sleep 0.05; done 2>&-; echo $1 is hit",
    );
    let options = format!("--network {network} --restart always -v {}:/report", docker.path("image/report").display());
    let name = docker.container("a", &options, "sh /report main; while :; do sleep 1; done");
    let faults = [
        fault("syscall", "a", "calls = 'write'; path = '/data'"),
        fault("open-files", "a", "limit = 64"),
        fault("cpu-load", "a", "workers = 1; limit = '50%'"),
        fault("kill", "a", "when = \"SELECT count(*) FROM logs WHERE line = 'main is hit'\""),
    ];
    let run = start_run(&docker, &format!("duration = '1h'\n[nodes.a]\ncontainer = '{name}'{}", faults.concat()), 4);
    let results = docker.results("../results/run.db");
    wait_until("the faults hit the restarted container", || results.log_of("a-1").matches("main is hit").count() == 2);
    docker.copy_program("own_cgroup.sh");
    let find_stressor = format!(
        ". ./own_cgroup.sh; cd $(cgroup_dir cpu {}) && sed 's|.*|/proc/&/comm|' cgroup.procs | xargs grep -sqx faultload",
        docker.inspect(&name, ".State.Pid")
    );
    wait_until("the stressor is back", || docker.run(&find_stressor).status == Some(0));
    assert_contains_all(
        &docker.run(&format!("timeout 100 docker exec {name} sh /report exec")).stdout,
        &["exec is hit"],
    );
    wait_until("the rows say when they lapsed", || {
        results.query_number("SELECT count(*) FROM faults WHERE evidence LIKE '%lapsed from the restart%'") == 2.0
    });
    run.signal_and_wait("INT");

    let run =
        start_run(&docker, &format!("duration = '1h'\n[nodes.a]\ncontainer = '{name}'{}", fault("pause", "a", "")), 1);
    let count_stopped = || {
        docker
            .run(&format!("timeout 100 docker top {name} -o pid,state | grep -c T$"))
            .stdout
            .trim()
            .parse::<u32>()
            .unwrap()
    };
    let stopped_before = count_stopped();
    let exec =
        docker.spawn(&format!("docker exec {name} sh -c 'until [ -e /www/go ]; do sleep 0.1; done; echo resumed'"));
    wait_until("the new process is paused too", || count_stopped() > stopped_before);
    run.signal_and_wait("INT");
    docker.run(&format!("docker exec {name} mkdir /www/go")).assert_success();
    assert_eq!(exec.wait().stdout, "resumed\n");
    assert_eq!(count_stopped(), 0);
}

/// A script that sends numbered datagrams to an address until the file `stop` exists. Without an address it receives
/// them, until the sender says how many there were, and prints how many are missing.
const COUNTER: &str = r#"
import os, socket, sys, time
link = socket.socket(type=socket.SOCK_DGRAM)
if len(sys.argv) > 1:
    sent = 0
    while not os.path.exists("stop"):
        sent += 1
        link.sendto(b"%d" % sent, (sys.argv[1], 9))
        time.sleep(0.001)
    link.sendto(b"%d" % -sent, (sys.argv[1], 9))
else:
    SO_RCVBUFFORCE = 33
    link.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    link.bind(("", 9))
    open("listening", "w").close()
    received = set()
    while (number := int(link.recv(99))) > 0:
        received.add(number)
    print(-number - len(received), "missing")
"#;

#[test]
fn no_packet_between_two_containers_is_lost_as_a_run_begins_ends_or_is_interrupted() {
    let Some(docker) = DockerEnvironment::new().filter(|_| !skip_without("/usr/bin/python3")) else { return };
    // Strict reverse path filters drop packets whose routes differ between the two directions.
    let options = format!("--network {} --sysctl net.ipv4.conf.all.rp_filter=1", docker.network(""));
    let names = ["a", "b"].map(|role| docker.container(role, &options, "sleep 999"));
    docker.write("counter.py", COUNTER);
    let in_network = |name: &str, line: &str| format!("nsenter -n -t {} {line}", docker.inspect(name, ".State.Pid"));
    let receiver = docker.spawn(&in_network(&names[1], "/usr/bin/python3 counter.py"));
    wait_until("the receiver listens", || docker.path("listening").exists());
    let address = docker.inspect(&names[1], "range .NetworkSettings.Networks}}{{.IPAddress}}{{end");
    let sender = docker.spawn(&in_network(&names[0], &format!("/usr/bin/python3 counter.py {address}")));

    let text = format!("[nodes.n]\ncontainer = {names:?}{}", fault("delay", "n-1", "delay = '50ms'"));
    docker.experiment(1.0, &text).assert_each("faults", "evidence GLOB '*; [1-9]* frames met it'");
    start_run(&docker, &format!("duration = '1h'\n{text}"), 1).signal_and_wait("INT");
    docker.write("stop", "");
    sender.wait().assert_success();
    assert_eq!(receiver.wait().stdout, "0 missing\n");
    assert_eq!(docker.run(&in_network(&names[1], "cat /proc/sys/net/ipv4/conf/all/rp_filter")).stdout, "1\n");
}
