//! `message` faults, which a transparent proxy in front of a node applies.

use crate::experiments::{HTTP, NGINX, SHORT_SETTLE, postgres, redis, web};
use crate::support::{TestEnvironment, TestResultsFile, assert_contains_all, skip_without};

const REDIS: &str = "\n[workload]\nkind = 'redis'\ntarget = 'redis'\nrate = 100\n";

/// Returns the number of messages that a fault hit, from its evidence.
fn hits(results: &TestResultsFile, id: u32) -> f64 {
    let evidence = results.query_column(&format!("SELECT evidence FROM faults WHERE id = {id} AND applied"));
    evidence.split(' ').nth(2).and_then(|count| count.parse().ok()).unwrap_or_else(|| panic!("{evidence}"))
}

#[test]
fn errors_hit_open_connections_for_just_as_long_as_the_fault_lasts() {
    if skip_without(NGINX) {
        return;
    }
    for is_unprivileged in [false, true] {
        let mut env = TestEnvironment::new();
        if is_unprivileged {
            env.drop_root();
        }
        let fault = "[[faults]]\nkind = 'message'\ntarget = 'web-1'\naction = 'error'\nat = '0.5s'\nfor = '1s'";
        let results = env.experiment(2.5, &format!("{}{HTTP}timeout = '10s'\n{fault}\nshare = '50%'", web(2)));
        let failed = "operations WHERE outcome != 'ok'";
        assert!(hits(&results, 1) > 10.0);
        assert_eq!(results.query_number(&format!("SELECT count(*) FROM {failed}")), hits(&results, 1));
        assert_eq!(results.query_column(&format!("SELECT DISTINCT node FROM {failed}")), "web-1");
        assert!(results.query_number(&format!("SELECT max(start_s) - (SELECT end_s FROM faults) FROM {failed}")) < 0.0);
    }
}

#[test]
fn a_write_whose_reply_is_lost_is_unknown_and_one_that_is_corrupted_is_lost() {
    if skip_without("redis-server") {
        return;
    }
    let env = TestEnvironment::new();
    let fault = "[[faults]]\nkind = 'message'\ntarget = 'redis'\nfirst = 5\nmatch = { command = '$WRITE' }";
    let run = |allowed, keys| {
        let top = format!("allow = [{allowed}]\nvars = {{ WRITE = 'S*' }}");
        env.experiment(1.0, &format!("{top}\n{}{REDIS}{SHORT_SETTLE}timeout = '10s'\n{fault}\n{keys}", redis("")))
    };
    run("", "action = 'lose-reply'\nclose = true")
        .assert_each("summary", "unknown = 5 AND failed = 0 AND lost_writes = 0");
    run("'lost_writes', 'unexpected_values'", "action = 'corrupt'")
        .assert_each("summary", "availability = 1 AND lost_writes BETWEEN 1 AND 5");
}

#[test]
fn postgres_fails_the_statements_that_match_over_an_emulated_network() {
    let (env, Some(db)) = (TestEnvironment::new(), postgres("")) else { return };
    let rest = "[network]\ndelay = '1ms'\nloss = '0.1%'\n[workload]\nkind = 'postgres'\ntarget = 'db'\ntimeout = '10s'
        [[faults]]\nkind = 'message'\ntarget = 'db'\naction = 'error'\nmatch = { statement = 'INSERT *' }\nfirst = 7";
    env.experiment(1.5, &format!("{db}{rest}")).assert_each("summary", "operations - ok = 7 AND lost_writes = 0");
}

#[test]
fn messages_between_nodes_are_hit_by_peer_and_the_server_sees_its_clients_own_addresses() {
    if skip_without("redis-server") {
        return;
    }
    let mut env = TestEnvironment::new();
    env.drop_root();
    // Each client has one connection, which it opens before the measured time.
    let rest = "[nodes.client]\ncount = 2\nafter = 'redis'\nready = { log = 'addr' }
        command = 'while sleep 0.05; do echo CLIENT INFO; done | stdbuf -oL redis-cli -h redis'
        [[faults]]\nkind = 'message'\ntarget = 'redis'\nport = 6379\nprotocol = 'redis'\npeers = 'client-2'
        action = 'error'\ncode = 'BUSY'\nfirst = 2\nfor = '2s'";
    let served_again = "logs WHERE node = 'client-2' AND line LIKE '%addr=%' AND time_s > (SELECT end_s FROM faults)";
    let results = env.experiment_until(0.0, &format!("{}{rest}", redis("")), &[served_again]);
    let [first, second] = ["client-1", "client-2"].map(|node| results.log_of(node));
    assert_eq!([&first, &second].map(|log| log.matches("BUSY injected by faultload").count()), [0, 2]);
    assert_contains_all(&first, &[" addr=10.77.0.2:", " laddr=10.77.0.1:6379 "]);
    assert_contains_all(second.rsplit("BUSY").next().unwrap(), &[" addr=10.77.0.3:"]);
}

#[test]
fn a_node_that_is_down_still_refuses_connections() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    let rest = "[nodes.client]\nafter = 'web'\ncommand = 'while sleep 0.1; do curl -s web; echo exit $?; done'
        [[faults]]\nkind = 'kill'\nname = 'kill'\ntarget = 'web'\nfor = '2s'
        [[faults]]\nkind = 'message'\ntarget = 'web'\nport = 80\nprotocol = 'http'\nafter = 'kill'\naction = 'error'";
    let results = env.experiment_until(0.0, &format!("{}{rest}", web(1)), &["logs WHERE line LIKE '%injected by%'"]);
    assert_contains_all(&results.log_of("client-1"), &["exit 7", "injected by faultload"]);
}

#[test]
fn a_fault_that_hits_no_message_fails_the_run_and_says_why() {
    if skip_without(NGINX) {
        return;
    }
    let env = TestEnvironment::new();
    for (keys, reason) in [
        ("match = { path = '/absent' }", "drop hit 0 of 0 matching messages, among "),
        ("protocol = 'giop'", "were not understood"),
        ("port = 81\nprotocol = 'http'", "no other host has connected"),
    ] {
        let fault = format!("[[faults]]\nkind = 'message'\ntarget = 'web'\naction = 'drop'\n{keys}");
        let (run, results) = env.attempt(0.5, &format!("{}{HTTP}timeout = '10s'\n{fault}", web(1)));
        assert_contains_all(&run.assert_exit_code(3).stderr, &["showed no evidence on web-1", reason]);
        results.assert_each("faults", "NOT applied");
        results.assert_each("summary", "availability = 1");
    }
}

#[test]
fn a_message_fault_that_could_not_work_is_refused_before_anything_starts() {
    let env = TestEnvironment::new();
    for (keys, reason) in [
        ("", "needs the key action"),
        ("action = 'eror'", "error"),
        ("action = 'drop'\nport = 81", "port 81 of web-1 needs its protocol"),
        ("action = 'drop'\nprotocol = 'udp'", "TCP ports"),
        ("action = 'drop'\ndirection = 'both'", "\"in\" for requests"),
        ("action = 'drop'\nmatch = { command = 'GET' }", "it has method and path"),
        ("action = 'drop'\npeers = 'wbe'", "no node, group or site wbe"),
        ("action = 'error'\ncode = 99", "HTTP status"),
    ] {
        let fault = format!("[[faults]]\nkind = 'message'\ntarget = 'web'\n{keys}");
        env.write("experiment.toml", format!("duration = '1s'\n{}{HTTP}{fault}", web(1)));
        env.assert_rejected("faultload run experiment.toml", &["line ", reason]);
    }
}
