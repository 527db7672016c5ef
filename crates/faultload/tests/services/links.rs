//! Links and their faults, as ping and iperf3 see them.

use crate::experiments::{LAST_FAULT_S, idle, redis};
use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, skip_without};
use serde_json::Value;

/// Returns the group `probe`: a node that runs `command` once, before the measured time, and then logs `done`.
fn probe_node(command: &str) -> String {
    format!(
        "\n[nodes.probe]\nafter = 'b'\ncommand = '''{command}; echo done; sleep 99'''\nready = {{ log = '^done' }}\n"
    )
}

/// Sends 400 pings to `b-1`, with these keys in `[network]`, and returns ping's output.
fn ping(network: &str) -> String {
    let nodes = idle("b", 1) + &probe_node("ping -c 400 -i 0.002 -l 3 -W 0.3 b-1");
    TestEnvironment::new().experiment(0.1, &format!("{nodes}[network]\n{network}")).log_of("probe-1")
}

/// Parses the number that precedes the first occurrence of `word`.
fn number_before(text: &str, word: &str) -> f64 {
    text.split(word).next().unwrap().rsplit([' ', '+']).next().unwrap().parse().unwrap_or_else(|_| panic!("{text}"))
}

/// Returns the round-trip times in ping's output, in milliseconds and in ascending order.
fn round_trips(log: &str) -> Vec<f64> {
    let mut times: Vec<f64> = log.split("time=").skip(1).map(|rest| number_before(rest, " ms")).collect();
    times.sort_by(f64::total_cmp);
    times
}

#[test]
fn each_link_condition_has_its_effect_in_both_directions() {
    if skip_without("ping") {
        return;
    }
    let delayed = round_trips(&ping("delay = '2ms'"));
    assert!(delayed.len() >= 395 && delayed[0] >= 4.0 && delayed[0] < 5.0, "{delayed:?}");
    let jittered = round_trips(&ping("delay = '2ms'\njitter = '1.5ms'"));
    assert!(jittered[0] >= 1.0 && jittered[5] < 3.5 && jittered[380] > 5.0, "{jittered:?}");
    // Nine in ten packets survive each direction, so 324 of 400 round trips are expected to.
    assert!((295.0..353.0).contains(&number_before(&ping("loss = '10%'"), " received")));
    assert!((50.0..120.0).contains(&number_before(&ping("duplication = '10%'"), " duplicates")));
    let corrupted = ping("corruption = '10%'");
    assert!((295.0..353.0).contains(&number_before(&corrupted, " received")), "{corrupted}");
    let log = ping("reordering = '20%'");
    let order = log.split("icmp_seq=").skip(1).map(|rest| number_before(rest, " ttl"));
    assert!(order.clone().count() >= 395 && !order.is_sorted());
}

/// Runs iperf3 with these keys in `[network]`, and returns the totals that the receiver measured.
fn iperf(options: &str, network: &str) -> Value {
    let env = TestEnvironment::new();
    let server = "[nodes.b]\ncommand = 'iperf3 -s --forceflush'\nready = { log = 'listening' }";
    let client = probe_node(&format!("iperf3 -c b-1 -J {options} | jq -c .end.sum_received"));
    let log = env.experiment(0.1, &format!("{server}{client}[network]\n{network}")).log_of("probe-1");
    serde_json::from_str(log.trim_end_matches("done")).unwrap()
}

#[test]
fn tcp_and_udp_are_held_to_the_bandwidth_and_tcp_survives_every_impairment() {
    if skip_without("iperf3") {
        return;
    }
    for options in ["-t 2", "-t 2 -u -b 40M"] {
        // A busy machine can only lower the rate, so the lower bound is on the best of three tries.
        let mut rates = Vec::new();
        while rates.len() < 3 && rates.iter().all(|&rate| rate < 15e6) {
            rates.push(iperf(options, "bandwidth = '20Mbit'\ndelay = '1ms'")["bits_per_second"].as_f64().unwrap());
        }
        assert!((15e6..20e6).contains(rates.last().unwrap()), "{options}: {rates:?}");
    }
    let all = "loss = '1%'\nduplication = '1%'\nreordering = '1%'\ncorruption = '1%'\ndelay = '1ms'\njitter = '1ms'";
    assert!(iperf("-t 1", all)["bytes"].as_f64().unwrap() > 1e5);
}

#[test]
fn corruption_never_gets_past_tcp() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let server = "[nodes.b]\ncommand = 'redis-server --protected-mode no'\nready = { port = 6379 }";
    let copy = "seq 99999 > sent; redis-cli -h b -x set k < sent; redis-cli -h b get k | head -n -1 | cmp - sent 2>&1";
    let results = env.experiment(0.1, &format!("{server}{}[network]\ncorruption = '3%'", probe_node(copy)));
    assert_eq!(results.log_of("probe-1"), "OK done");
}

/// Shell code that prints the shortest round-trip time to each of `b-1`, `b-2` and `b-3`, in milliseconds.
const SHORTEST_TRIPS: &str = "for i in 1 2 3; do ping -q -c 60 -i 0.01 b-$i | grep -o '= [0-9.]*' | cut -c 3-; done";

#[test]
fn sites_and_exceptions_give_each_pair_its_delay() {
    if skip_without("ping") {
        return;
    }
    let (env, probe) = (TestEnvironment::new(), probe_node(SHORTEST_TRIPS));
    let network = "[network]\ndelay = '1ms'\nlatency = { eu = { us = '20ms' } }
        [[network.links]]\nfrom = 'b-3'\nto = 'eu'\none_way = true\ndelay = '9ms'";
    let results = env.experiment(0.1, &format!("{}site = ['eu', 'us']{probe}site = 'eu'\n{network}", idle("b", 3)));
    assert_eq!(
        results.query_column("SELECT CAST(line AS INT) / 2 FROM logs WHERE line != 'done' ORDER BY id"),
        "1 20 5"
    );
}

#[test]
fn a_generated_topology_is_near_within_a_stub_and_far_across_the_backbone() {
    if skip_without("ping") {
        return;
    }
    let (env, probe) = (TestEnvironment::new(), probe_node(SHORTEST_TRIPS));
    let network = "[network]\ntransit_stub = { transits = 2, stubs = 2, transit_delay = '60ms' }";
    let results = env.experiment(0.1, &format!("{}{probe}{network}", idle("b", 4)));
    let bands = "SELECT (line + 0 > 9) + (line + 0 > 60) FROM logs WHERE line != 'done' ORDER BY id";
    assert_eq!(results.query_column(bands), "0 1 2");
}

/// Partitions five nodes for a time, and waits until they all reach each other again. Their sensor `reach` has a
/// digit for each node, which is 1 if that answers a ping.
fn partition_five_nodes<'a>(env: &'a TestEnvironment, fault: &str) -> TestResultsFile<'a> {
    let sensor = r#"[sensors.reach]
        every = "200ms"
        timeout = "30s"
        command = """for i in 1 2 3 4 5; do ping -c 1 -W 0.8 n-$i >/dev/null && echo $i & done |
            awk '{ all += 10 ^ (5 - $1) } END { print all }'"""
        "#;
    let healed = format!(
        "samples WHERE sensor = 'reach' AND value = 11111 AND time_s > {LAST_FAULT_S} HAVING count(DISTINCT node) = 5"
    );
    let text = format!("{}{sensor}[[faults]]\nfor = '3s'\n{fault}", idle("n", 5));
    env.experiment_until(0.0, &text, &["faults WHERE end_s NOTNULL", &healed])
}

/// Returns each node's last value of `reach` from before the partition began to heal.
fn reach_during(results: &TestResultsFile) -> Vec<String> {
    let sql = "SELECT printf('%05d', value), max(time_s) FROM samples
        WHERE sensor = 'reach' AND time_s < (SELECT min(start_s) + 3 FROM faults) GROUP BY node";
    results.query_column(sql).split(' ').map(String::from).collect()
}

#[test]
fn partitions_have_their_shapes_and_heal() {
    if skip_without("ping") {
        return;
    }
    let env = TestEnvironment::new();
    let isolated = partition_five_nodes(&env, "kind = 'partition'\ntarget = ['n-1', 'n-2']");
    assert_eq!(reach_during(&isolated), ["11000", "11000", "00111", "00111", "00111"]);
    assert_contains_all(
        &isolated.query_column("SELECT evidence FROM faults"),
        &["cut off from n-3, n-4, n-5", "frames"],
    );
    for (shape, sizes) in [("halves", [2, 2, 3, 3, 3]), ("bridge", [3, 3, 3, 3, 5])] {
        let reach = reach_during(&partition_five_nodes(&env, &format!("kind = 'partition'\nshape = '{shape}'")));
        let mut reached: Vec<_> = reach.iter().map(|digits| digits.matches('1').count()).collect();
        reached.sort();
        assert_eq!(reached, sizes, "{reach:?}");
    }
}

#[test]
fn the_target_of_a_one_way_partition_receives_but_cannot_send() {
    if skip_without("ping") {
        return;
    }
    let env = TestEnvironment::new();
    let nodes = "[nodes.n]\ncount = 2\ncommand = 'until [ -e go ]; do sleep 0.02; done; exec ping -q -i 0.05 n-$((3 - NODE_INDEX))'
        [sensors.heard]\nevery = '100ms'\ncommand = \"awk '/^Icmp: [0-9]/ { print $2 }' /proc/net/snmp\"";
    let faults = "[[faults]]\nkind = 'partition'\nname = 'cut'\nshape = 'one-way'\ntarget = 'n-1'
        [[faults]]\nkind = 'command'\ntarget = 'n'\ncommand = 'touch go'\nafter = 'cut'";
    let results =
        env.experiment_until(0.0, &format!("{nodes}\n{faults}"), &["nodes WHERE node = 'n-1' AND heard >= 20"]);
    results.assert_each("nodes WHERE node = 'n-2'", "heard = 0");
}

#[test]
fn link_faults_hit_the_workload_while_they_last() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let faults = "[workload]\nkind = 'redis'\ntarget = 'redis'\ntimeout = '2s'
        [[faults]]\nkind = 'delay'\ntarget = 'redis'\ndelay = '40ms'\ndirection = 'out'\nat = '0.5s'\nfor = '1s'
        [[faults]]\nkind = 'congestion'\nbandwidth = '1Mbit'\ntraffic = '90%'\nat = '2s'\nfor = '1s'
        [[faults]]\nkind = 'loss'\ntarget = 'redis'\nloss = '20%'\nat = '3.5s'\nfor = '1s'";
    let results = env.experiment(5.0, &(redis("") + faults));
    results.assert_each("phases WHERE fault = 1", "iif(phase = 'during', p50_ms BETWEEN 40 AND 60, p50_ms < 20)");
    results.assert_each("phases WHERE fault = 2 AND phase = 'during'", "p50_ms > 15");
    results.assert_each("phases WHERE fault = 3 AND phase = 'during'", "p99_ms > 200");
    results.assert_each("summary", "lost_writes = 0");
}

#[test]
fn a_link_fault_is_kept_to_its_ports_and_its_protocol_and_a_partition_can_refuse() {
    if skip_without("/usr/bin/python3") {
        return;
    }
    let env = TestEnvironment::new();
    env.copy_program("port_probe.py");
    let mut text = "vars.PORT = 7001\n[nodes.b]\ncommand = 'exec $PROBE serve'\nready.log = 'serving'\n".to_owned();
    // Each line has the results of TCP on the two ports, and then those of UDP.
    let cases = [
        ("kind = 'partition'\nport = '$PORT'", "silent ok silent ok"),
        ("kind = 'delay'\ndelay = '5s'\nport = [80, '7002-7009']\nprotocol = 'tcp'", "ok silent ok ok"),
        ("kind = 'loss'\nloss = 1\nprotocol = 'udp'", "ok ok silent silent"),
        ("kind = 'partition'\nreject = true", "refused refused refused refused"),
        ("kind = 'partition'\nreject = true\nport = 7002\nprotocol = 'udp'", "ok ok ok refused"),
    ];
    let mut events = Vec::new();
    for (index, (keys, line)) in cases.iter().enumerate() {
        text += &format!("[nodes.c{index}]\nafter = 'b'\ncommand = 'exec $PROBE'\nready.log = 'ok ok ok ok'\n");
        text += &format!("[[faults]]\ntarget = 'c{index}'\npeers = 'b'\n{keys}\n");
        events.push(format!("(SELECT 1 FROM logs WHERE node = 'c{index}-1' AND line = '{line}' LIMIT 1 OFFSET 1)"));
    }
    let text = text.replace("$PROBE", "/usr/bin/python3 -S $EXPERIMENT_DIR/port_probe.py");
    let results = env.experiment_until(0.0, &text, &Vec::from_iter(events.iter().map(String::as_str)));
    assert_contains_all(&results.query_column("SELECT evidence FROM faults"), &["only tcp on port 80, 7002-7009"]);

    for (keys, reason) in
        [("port = 0", "neither a port"), ("port = []", "no port"), ("port = 1\nprotocol = 'icmp'", "no ports")]
    {
        env.write("bad.toml", format!("duration = '1s'{}[[faults]]\nkind = 'loss'\nloss = 1\n{keys}", idle("a", 2)));
        env.assert_rejected("faultload validate bad.toml", &[reason]);
    }
}
