//! `dns` faults in containers.

use crate::harness::{DockerEnvironment, SERVER, fault, has_empty_journal, start_run};
use crate::support::{env_number, skip_without, wait_until};

/// The options of `docker run` that lend this machine's programs and the test's directory to a container.
fn lent_directories(docker: &DockerEnvironment) -> String {
    let java = docker.run("ls -d /etc/java* /etc/alternatives").stdout;
    let paths = ["/usr", "/lib", "/lib64"].into_iter().chain(java.lines());
    String::from_iter(paths.map(|path| format!("-v {path}:{path}:ro "))) + "-v $PWD:/lent:ro"
}

#[test]
fn a_dns_fault_hits_a_containers_lookups_and_a_killed_run_leaves_them_working() {
    let Some(docker) = DockerEnvironment::new() else { return };
    let network = docker.network("");
    docker.container("server", &format!("--network {network} --network-alias web --network-alias other"), SERVER);
    let script = "while :; do for name in web other; do echo $name $(wget -qO- $name 2>&1); done; sleep 0.1; done";
    let client = docker.container("client", &format!("--network {network}"), script);
    let latest = || docker.run(&format!("docker logs --tail 4 {client}")).stdout;
    let text = format!("duration = '1h'\n[nodes.a]\ncontainer = '{client}'");
    let run = start_run(&docker, &(text + &fault("dns", "a", "problem = 'no-such-name'; names = 'web'")), 1);
    wait_until("only that name is unknown", || {
        let lines = latest();
        lines.matches("web wget: bad address").count() == 2 && lines.contains("other hello")
    });
    run.signal_and_wait("KILL");
    wait_until("all is undone", || has_empty_journal(&docker) && latest().matches("web hello").count() == 2);
}

#[test]
fn each_resolver_in_a_container_sees_every_fault_as_its_own_error_and_resolves_again_afterwards() {
    if env_number("EFFORT") < 2 || ["musl-gcc", "go", "java"].into_iter().any(skip_without) {
        return;
    }
    let Some(docker) = DockerEnvironment::new() else { return };
    ["lookup.c", "lookup.go", "Lookup.java"].into_iter().for_each(|name| docker.copy_program(name));
    docker
        .run("cc -o glibc lookup.c && musl-gcc -static -o musl lookup.c && CGO_ENABLED=0 go build -o go lookup.go")
        .assert_success();
    let network = docker.network("");
    let aliases = String::from_iter((1..=6).map(|number| format!(" --network-alias n-{number}")));
    let server = docker.container("server", &format!("--network {network}{aliases}"), SERVER);
    let address = docker.inspect(&server, &format!("(index .NetworkSettings.Networks \"{network}\").IPAddress"));
    let each_name = |program| format!("for n in 1 2 3 4 5 6; do /lent/{program} n-$n & done; wait");
    let clients = [
        ("glibc", each_name("glibc"), ["EAI_NONAME", "EAI_AGAIN", "EAI_AGAIN late"]),
        ("musl", each_name("musl"), ["EAI_NONAME", "EAI_AGAIN", "EAI_AGAIN late"]),
        ("go", each_name("go"), ["IsNotFound", "IsTemporary", "IsTimeout late"]),
        (
            "java",
            "java /lent/Lookup.java n-1 n-2 n-3 n-4 n-5 n-6".into(),
            ["UnknownHost", "Temporary", "Temporary late"],
        ),
    ];
    let options =
        format!("--network {network} --dns-option timeout:2 --dns-option attempts:1 {}", lent_directories(&docker));
    let (mut text, mut events) = (String::new(), Vec::new());
    for (group, command, errors) in &clients {
        let container = docker.container(group, &options, command);
        text += &format!(
            "[nodes.{group}]\ncontainer = '{container}'\nready = {{ log = 'n-6 {address}', timeout = '2m' }}\n"
        );
        for (number, result) in (1..).zip(errors.iter().chain(&[&*format!("{address} late"), "192.0.2.1"])) {
            let line = format!("logs WHERE node = '{group}-1' AND line LIKE 'n-{number}");
            events.push(format!("{line} {result}%' AND time_s > 0"));
            events.push(format!("{line} {address} soon' AND time_s > (SELECT max(end_s) FROM faults)"));
        }
    }
    let faults = [
        "problem = 'no-such-name'",
        "problem = 'server-failure'",
        "problem = 'no-answer'",
        "delay = '500ms'",
        "address = '192.0.2.1'",
    ];
    for (number, keys) in (1..).zip(faults) {
        text += &format!(
            "[[faults]]\nkind = 'dns'\ntarget = ['glibc', 'musl', 'go', 'java']\nnames = 'n-{number}'\nfor = '10s'\n{keys}\n"
        );
    }
    events.insert(0, "faults HAVING count(end_s) = 20".into());
    let results = docker.experiment_until(0.0, &text, &Vec::from_iter(events.iter().map(String::as_str)));
    results.assert_each("faults", "applied AND evidence GLOB 'it hit [1-9]*'");
    // On a busy machine, a lookup that no fault hits can still time out.
    results.assert_each("logs WHERE line LIKE 'n-6 %'", &format!("line LIKE 'n-6 {address} %' OR line LIKE '% late%'"));
}

#[test]
fn a_socket_that_stays_open_is_hit_at_each_server_and_served_again_after_the_run() {
    let Some(docker) = DockerEnvironment::new() else { return };
    docker.compile("dns_pair.c", "-static");
    docker.write("resolv.conf", "nameserver 127.0.0.2\nnameserver 127.0.0.11\nnameserver ::1\n");
    // Docker's own NAT rules make the kernel track the flows from before the run, and keep them after it.
    let options = format!(
        "--network {} --sysctl net.ipv6.conf.lo.disable_ipv6=0 -v $PWD/resolv.conf:/etc/resolv.conf:ro -v $PWD:/lent:ro",
        docker.network("")
    );
    let client = docker.container(
        "client",
        &format!("{options} --network-alias web"),
        "/lent/dns_pair 127.0.0.2 127.0.0.11 ::1",
    );
    let shows = |answers: &str| docker.run(&format!("docker logs --tail 1 {client}")).stdout.trim() == answers;
    wait_until("two servers answer", || shows("refused 0 0"));
    let text = format!(
        "duration = '1h'\n[nodes.a]\ncontainer = '{client}'{}",
        fault("dns", "a", "problem = 'no-such-name'; on_log = '^2 0 0$'")
    );
    let run = start_run(&docker, &text, 1);
    wait_until("no server knows the name", || shows("3 3 3"));
    run.signal_and_wait("KILL");
    wait_until("all is undone", || has_empty_journal(&docker) && shows("refused 0 0"));
}
