//! Experiments with `[hosts]`. Each host is a network namespace with a real sshd.

use crate::isolated_servers::IsolatedServers;
use crate::support::{
    BackgroundCommand, FinishedCommand, TestEnvironment, TestResultsFile, assert_contains_all, skip_without,
    skip_without_root, wait_until,
};

/// The `[hosts]` table for three hosts. Its timeout is generous, as they share this machine's cores with other tests.
const HOSTS: &str = "[hosts]\nssh = 'h1 h2 h3'\nssh_options = ['-F', '../servers/config']\ntimeout = '60s'\n";
const WEB: &str = "[nodes.web]\ncount = 3\nready.port = 80\n\
    command = 'echo $NODE > index.html; echo started; exec busybox httpd -f'\n";

fn skip_without_hosts() -> bool {
    skip_without_root()
        || skip_without("/usr/sbin/sshd")
        || skip_without("/usr/sbin/nats-server")
        || skip_without("busybox")
}

/// Simulated hosts `h1`, `h2` and so on, on a private network with the controller that runs the experiment.
struct HostNetwork<'a> {
    env: &'a TestEnvironment,
    servers: IsolatedServers<'a>,
}

impl<'a> HostNetwork<'a> {
    /// Creates the hosts. `before` holds variable assignments for `hosts.sh`, and `after` is shell code to run after
    /// it.
    fn new(env: &'a TestEnvironment, hosts: usize, before: &str, after: &str) -> Self {
        let script =
            format!("{before} sh '{}' {hosts}\n{after}", TestEnvironment::program_source("hosts.sh").display());
        Self { env, servers: IsolatedServers::start(env, &script) }
    }

    /// Writes the experiment file. It names the local faultload as the hosts' `program`, which saves copying it.
    fn write(&self, experiment: &str, hosts: &str) {
        let program = self.env.root().join("bin/faultload");
        self.env.write("e.toml", format!("{experiment}\n{hosts}program = '{}'\n", program.display()));
    }

    fn run(&self, options: &str) -> FinishedCommand {
        self.servers.run(&format!("faultload run e.toml --out e.db --overwrite {options}"))
    }

    /// Starts the experiment in the background, and returns when its first fault has been applied.
    fn start(&self) -> BackgroundCommand {
        self.env.run("rm -f e.db").assert_success();
        let running =
            self.env.spawn(&self.servers.inside("sh -c 'echo $$ > ../pid; exec faultload run e.toml --out e.db'"));
        wait_until("a fault is applied", || {
            self.env.run("faultload query e.db 'SELECT 776 + 1 FROM faults WHERE applied' | grep 777").status == Some(0)
        });
        running
    }

    /// Sends a signal to the controller that [`Self::start`] started.
    fn signal(&self, name: &str) {
        self.servers.run(&format!("sh -c 'kill -{name} $(cat ../pid)'")).assert_success();
    }

    fn results(&self) -> TestResultsFile<'a> {
        self.env.results("e.db")
    }

    /// Counts the live processes, on all hosts and the controller, whose command line contains `words`.
    fn count_processes(&self, words: &str) -> usize {
        self.servers
            .run("ps -e -o args=")
            .assert_success()
            .stdout
            .lines()
            .filter(|line| line.contains(words) && !line.ends_with("<defunct>"))
            .count()
    }
}

#[test]
fn etcd_on_three_hosts_gives_the_verdicts_that_it_gives_on_one() {
    if skip_without_hosts() || skip_without("etcd") {
        return;
    }
    let env = TestEnvironment::new();
    let network = HostNetwork::new(&env, 3, "", "");
    env.run("faultload init etcd").assert_success();
    // The leader is waited for, however slowly it is elected.
    let standard = std::fs::read_to_string(env.path("etcd/experiment.toml")).unwrap();
    let trigger = "when = 'SELECT sum(leader) = 1 FROM nodes'\nat =";
    env.write("e.toml", standard.replace("\nat =", &format!("\n{trigger}")) + HOSTS);
    network.run("").assert_success();
    let results = network.results();
    assert_eq!(
        results.query_column("SELECT variant || '=' || linearizable FROM summary ORDER BY 1"),
        "linearizable=1 serializable=0"
    );
    assert_eq!(
        results
            .query_column("SELECT host || '=' || nodes FROM hosts WHERE variant = 'serializable'")
            .matches("=etcd-")
            .count(),
        3
    );
    results.assert_each("faults", "applied AND evidence LIKE '%frames met it' AND evidence NOT LIKE '% 0 frames%'");
    results.assert_each("hosts", "abs(clock_offset_ms) <= clock_error_ms + 0.1 AND lost_s ISNULL");
    assert_eq!(
        results.query_number("SELECT count(DISTINCT node) FROM samples WHERE sensor = 'memory' AND time_s > 5"),
        3.0
    );
    assert_eq!(env.run("ls ../servers/.cache/faultload/*").stdout, "faultload\n");
    wait_until("all has ended", || {
        network.count_processes("faultload agent")
            + network.count_processes("nats-server")
            + network.count_processes("etcd")
            == 0
    });
}

#[test]
fn faults_of_all_kinds_reach_their_nodes_and_only_data_that_a_trigger_reads_is_sent_during_the_run() {
    if skip_without_hosts() {
        return;
    }
    let env = TestEnvironment::new();
    let network = HostNetwork::new(&env, 3, "", "");
    let experiment = format!(
        "duration = '8s'\n{WEB}[workload]\nkind = 'http'\ntarget = 'web'\nrate = 30\ntimeout = '5s'
        [nodes.talker]\nhost = 'h3'\nafter = 'web'\nbefore_run = 'touch go'\ncommand = '''until [ -e go ]; do sleep 0.1; done
            until [ -e talk ]; do sleep 0.1; done; seq -f 'line %0100g' 5000; echo level 7; busybox wget -qO- web-1; exec sleep 99'''
        before_workload = 'echo prepared $NODE > schema'\nverify = 'cat schema'
        [sensors.level]\nnodes = 'talker'\nlog = 'level (\\d+)'
        [[faults]]\nname = 'cue'\nkind = 'command'\ntarget = 'talker'\ncommand = 'touch talk'\nat = '1s'\nafter = 'proxied'
        [[faults]]\nname = 'own'\nkind = 'pause'\ntarget = 'talker'\nwait = '500ms'\nfor = '100ms'
        when = \"SELECT level = 7 FROM nodes WHERE node = 'talker-1'\"
        [[faults]]\nname = 'global'\nkind = 'kill'\ntarget = 'web-2'\nfor = '100ms'\nwhen = 'SELECT max(level) = 7 FROM nodes'
        [[faults]]\nname = 'heard'\nkind = 'command'\ntarget = 'web-1'\ncommand = 'echo on $NODE'\non_log = '^level'
        [[faults]]\nname = 'proxied'\nkind = 'message'\ntarget = 'web-3'\naction = 'error'
        [[faults]]\nname = 'replaced'\nkind = 'churn'\ntarget = 'web-2'\nafter = 'global'\nwait = '500ms'"
    );
    network.write(&experiment, HOSTS);
    network.run("").assert_success();
    let results = network.results();
    assert_eq!(
        results.query_column("SELECT DISTINCT name FROM faults WHERE applied ORDER BY 1"),
        "cue global heard own proxied replaced"
    );
    results.assert_each("verifications", "outcome = 'passed' AND output = 'prepared talker-1'");
    // The proxy's fault has no `for`, so web-3 answers only if its machine has lifted that fault.
    assert_eq!(results.query_column("SELECT node FROM final_nodes WHERE status = 'answered'"), "web-1 web-2 web-3");
    assert_eq!(
        results.query_column(
            "SELECT name FROM faults WHERE evidence LIKE '%fired on h3' AND name NOT IN ('cue', 'proxied')"
        ),
        "own"
    );
    assert_eq!(results.query_number("SELECT count(DISTINCT id) FROM faults"), 6.0);
    results.assert_each(
        "faults WHERE name = 'global'",
        "start_s >= (SELECT time_s - 0.02 FROM samples WHERE value = 7 AND sensor = 'level')",
    );
    results.assert_each(
        "operations WHERE node = 'web-3' AND start_s > (SELECT start_s FROM faults WHERE name = 'cue')",
        "outcome != 'ok'",
    );
    results.assert_each("operations WHERE node = 'web-1' AND start_s < 2", "outcome = 'ok'");
    assert_eq!(results.query_column("SELECT count(*) FROM logs WHERE node = 'web-2' AND line = 'started'"), "3");
    // One node has reached another, and half a megabyte of log has come only at the end.
    assert_eq!(
        results.query_column("SELECT count(*) || ' ' || max(line) FROM logs WHERE node = 'talker-1'"),
        "5002 web-1"
    );
    results.assert_each("hosts WHERE host = 'h3'", "control_bytes < 20000 AND total_bytes > 500000");
}

#[test]
fn a_lost_host_is_the_testbeds_fault_and_an_agent_that_is_left_alone_cleans_up() {
    if skip_without_hosts() {
        return;
    }
    let env = TestEnvironment::new();
    let network = HostNetwork::new(&env, 3, "", "");
    let experiment = format!(
        "duration = '10m'\nexpect = 'availability = 1'\n{WEB}[workload]\nkind = 'http'\ntarget = ['web-1', 'web-2']\nrate = 20
        timeout = '5s'\n[[faults]]\nkind = 'pause'\ntarget = 'web-3'\nat = '1s'\n[[faults]]\nkind = 'cpu'\ntarget = 'web'\nlimit = '90%'\nat = '1s'
        [[faults]]\nkind = 'kill'\ntarget = 'web-1'\nat = '9m'"
    );
    let cgroups = || network.servers.run("sh -c 'cat $(pgrep -x busybox | sed \"s|.*|/proc/&/cgroup|\")'").stdout;
    let is_clean = |groups: &str| {
        let mut tool_groups = groups.split(['/', '\n']).filter(|name| name.starts_with("faultload-"));
        network.count_processes("httpd")
            + network.count_processes("faultload agent")
            + network.count_processes("nats-server")
            == 0
            && tool_groups.all(|name| env.run(&format!("find /sys/fs/cgroup -name '{name}'")).stdout.is_empty())
            && env.run("ls ../servers/tmp").stdout.is_empty()
    };
    network.write(&experiment, HOSTS);
    for (signal, status) in [("INT", Some(130)), ("KILL", None)] {
        let running = network.start();
        wait_until("the nodes have cgroups", || cgroups().contains("faultload-"));
        let groups = cgroups();
        network.signal(signal);
        assert_eq!(running.wait().status, status);
        wait_until("the agents have cleaned up", || is_clean(&groups));
        let logs = network.results().query_number("SELECT count(*) FROM logs WHERE line = 'started'");
        assert_eq!(logs, if signal == "INT" { 3.0 } else { 0.0 });
        assert_eq!(network.results().query_number("SELECT count(*) FROM notes WHERE fails"), 0.0);
    }

    // h2 is cut off from the switch, so neither end sees its connection close.
    network.write(&experiment, &HOSTS.replace("60s", "8s"));
    let running = network.start();
    let groups = cgroups();
    network.servers.run("ip link set h2 nomaster").assert_success();
    assert_contains_all(
        &running.wait().assert_exit_code(2).stderr,
        &["host h2 was lost", "a fault of the testbed, not of the service"],
    );
    let results = network.results();
    assert_eq!(results.query_column("SELECT host FROM hosts WHERE lost_s NOTNULL"), "h2");
    assert_eq!(results.query_column("SELECT node FROM logs WHERE line = 'started' ORDER BY 1"), "web-1 web-3");
    assert_eq!(
        results.query_column(
            "SELECT DISTINCT node FROM samples WHERE time_s > (SELECT max(lost_s) + 3 FROM hosts) ORDER BY 1"
        ),
        "web-1 web-3"
    );
    assert_eq!(results.query_number("SELECT count(*) FROM operations WHERE outcome != 'ok'"), 0.0);
    assert_eq!(results.query_number("SELECT finished + (SELECT count(*) FROM notes WHERE fails) FROM about"), 0.0);
    wait_until("the agent that was cut off has cleaned up", || is_clean(&groups));
}

#[test]
fn a_fault_on_one_host_is_known_on_the_others_before_they_judge_an_exit_or_pick_a_target() {
    if skip_without_hosts() {
        return;
    }
    let env = TestEnvironment::new();
    let network = HostNetwork::new(&env, 3, "", "");
    // b ends with its connection to a, which is sooner than its agent hears of the fault that a's agent has fired.
    let pair = "duration = '3s'\n[nodes.a]\nhost = 'h1'\ncommand = 'exec busybox nc -l -p 80 -e sleep 99'
        [nodes.b]\nhost = 'h2'\nready.command = 'busybox netstat -tn | grep ESTABLISHED'
        command = 'until busybox nc a 80 -e cat; do sleep 0.1; done; exit 3'\n[[faults]]\nkind = 'kill'\ntarget = 'a'";
    let picks = "[[faults]]\nkind = 'kill'\ntarget = { group = 'web', pick = 1 }\nat = '500ms'\n".repeat(3);
    network.write(&format!("{pair}\n{WEB}{picks}"), HOSTS);
    network.run("").assert_success();
    assert_eq!(
        network.results().query_column("SELECT node FROM faults WHERE applied ORDER BY 1"),
        "a-1 web-1 web-2 web-3"
    );

    let early = "duration = '1m'\n[nodes.a]\ncommand = 'until [ -e go ]; do sleep 0.1; done; sleep 1; exit 3'
        before_run = 'touch go'\n[[faults]]\nkind = 'kill'\ntarget = 'a'\nat = '50s'";
    network.write(early, HOSTS);
    assert_contains_all(&network.run("").assert_exit_code(2).stderr, &["a-1 ended with", "before any fault"]);
    assert_eq!(network.results().query_number("SELECT count(*) FROM notes WHERE fails"), 0.0);
}

#[test]
fn the_service_is_not_blamed_when_the_real_network_stops_passing_frames() {
    if skip_without_hosts() {
        return;
    }
    let env = TestEnvironment::new();
    let network = HostNetwork::new(&env, 3, "", "");
    let pingers = "duration = '10m'\n[nodes.a]\ncount = 3\ncommand = 'exec busybox ping -q -i 0.05 a-2'
        [[faults]]\nkind = 'command'\ntarget = 'a-1'\ncommand = 'true'";
    network.write(pingers, HOSTS);
    let running = network.start();
    // Only datagrams are stopped, so h2's control connection still works.
    network.servers.run("ip -n h2 rule add ipproto udp blackhole").assert_success();
    // The other two nodes send 40 pings a second, to which h2 cannot reply.
    let received = || {
        let counters = network.servers.run("ip netns exec h2 awk '/^Udp: [0-9]/ { print $2 }' /proc/net/snmp");
        counters.assert_success().stdout.trim().parse::<u64>().unwrap()
    };
    let before = received();
    wait_until("h2 has failed to answer many pings", || received() > before + 80);
    network.signal("INT");
    assert_contains_all(
        &running.wait().assert_exit_code(2).stderr,
        &["host h2 was lost", "no UDP", "a fault of the testbed"],
    );
    assert_eq!(network.results().query_column("SELECT host FROM hosts WHERE lost_s NOTNULL"), "h2");
}

#[test]
fn hosts_are_chosen_by_what_is_measured_and_only_the_remaining_delay_is_added() {
    if skip_without_hosts() {
        return;
    }
    let env = TestEnvironment::new();
    let delayed_link = format!(
        "/usr/bin/python3 '{}' 0.04 & await ip link show far; ip link delete h1; ip link set near master switch up
        ip link set far netns h1; ip -n h1 address add 10.90.0.1/24 dev far; ip -n h1 link set far up
        nats-server --addr 10.90.0.254 --user me --pass secret & await busybox nc 10.90.0.254 4222 -e true",
        TestEnvironment::program_source("delayed_link.py").display()
    );
    let one_core = "HOST_2=\"taskset -c $(taskset -cp $$ | grep -o '[0-9]*$')\"";
    let network = HostNetwork::new(&env, 3, one_core, &delayed_link);
    let run = |node: &str, delay: &str, more: &str| {
        let nodes = WEB.replace("count = 3", node);
        let workload = "[workload]\nkind = 'http'\ntarget = 'web'\nrate = 20\ntimeout = '10s'";
        let hosts = HOSTS.replace("h1", "10.90.0.254 h1") + "use = 1\n" + more;
        network.write(&format!("duration = '2s'\n{nodes}{workload}\n[network]\ndelay = '{delay}'"), &hosts);
        network.servers.run("env NATS_USER=me NATS_PASSWORD=secret faultload run e.toml --out e.db --overwrite")
    };
    // There is no sshd on the first, h1 is 40 ms away, and h2 has one core.
    assert_contains_all(
        &run("cpu = 1.5", "5ms", "").assert_success().stdout,
        &["left out", "10.90.0.254", "h3 has web-1"],
    );
    run("host = 'h1'", "100ms", "nats = 'nats://10.90.0.254'\n").assert_success();
    network.results().assert_each("hosts", "host = 'h1' AND delay_ms >= 40");
    // A new connection and a request are two round trips, which would take 560 ms if the real delay came on top.
    let quickest = network.results().query_number("SELECT min(latency_ms) FROM operations WHERE outcome = 'ok'");
    assert!((360.0..550.0).contains(&quickest), "{quickest} ms");
    assert_contains_all(&run("memory = '900TiB'", "5ms", "").assert_exit_code(2).stderr, &["do not fit the hosts"]);
    assert_contains_all(
        &run("setup = 'echo no disk; false'", "5ms", "").assert_exit_code(2).stderr,
        &["on h", "could not be set up", "no disk"],
    );
    env.write(
        "e.toml",
        format!(
            "duration = '1s'\n{WEB}{HOSTS}nats = '10.90.0.254'\nprogram = '{}/bin/faultload'",
            env.root().display()
        ),
    );
    assert_contains_all(&network.run("").assert_exit_code(2).stderr, &["Authorization Violation"]);
}

#[test]
fn mistakes_about_hosts_are_found_before_anything_starts() {
    let env = TestEnvironment::new();
    for (node, hosts, pieces) in [
        ("host = 'c'", "[hosts]\nssh = ['a', 'b']", "there is no host c"),
        ("", "[hosts]\nssh = 'a a'", "a is there twice"),
        ("", "[hosts]\nssh = '-oProxyCommand=x'", "options go in ssh_options"),
        ("", "[hosts]\nssh = '$HOSTS'", "$HOSTS is not set"),
        ("", "[hosts]\nssh = 'a'\nuse = 2", "use is from 1"),
        ("memory = 'much'", "[hosts]\nssh = 'a'", "line 4: much is not a size"),
        ("cpu = 2", "", "only helps to choose among [hosts]"),
    ] {
        env.write("e.toml", format!("duration = '1s'\n[nodes.a]\ncommand = 'true'\n{node}\n{hosts}"));
        env.assert_rejected("faultload validate e.toml", &[pieces]);
    }
}
