//! Rules on Redis's protocol, between a real server and redis-cli.

use crate::harness::{Proxy, Transport, connect, exchange, free_address, start_server};
use crate::support::{BackgroundCommand, TestEnvironment, assert_contains_all, skip_without};
use serde_json::json;

fn start(env: &TestEnvironment, transport: Transport) -> Option<(BackgroundCommand, Proxy)> {
    let address = free_address();
    transport.create_certificates(env);
    let port = match transport {
        Transport::Plain => "--port",
        Transport::Tls => {
            "--port 0 --tls-cert-file server.pem --tls-key-file server.key --tls-auth-clients no --tls-port"
        }
    };
    let line = format!("redis-server --save '' --protected-mode no --bind {} {port} {}", address.ip(), address.port());
    (!skip_without("redis-server"))
        .then(|| (start_server(env, &line, address), Proxy::start_over(transport, env, "redis", address)))
}

#[test]
fn redis_cli_sees_each_action_on_one_connection() {
    check_redis_cli(Transport::Plain);
}

#[test]
fn redis_cli_sees_each_action_over_tls() {
    check_redis_cli(Transport::Tls);
}

fn check_redis_cli(transport: Transport) {
    let env = TestEnvironment::new();
    let Some((_server, proxy)) = start(&env, transport) else { return };
    let (error, aborted) = ("(error) ERR injected by faultload", "(error) EXECABORT Transaction discarded");
    let on = |command| json!({ "command": command });
    for (rule, commands, expected) in [
        (json!({ "action": "error", "match": on("incr") }), "INCR n;GET n", &[error, "(nil)"][..]),
        (json!({ "action": "error", "direction": "out", "match": on("incr") }), "INCR n;GET n", &[error, "\"1\""]),
        (json!({ "action": "error", "match": on("incr") }), "MULTI;INCR n;EXEC", &["OK", error, aborted]),
        (
            json!({ "action": "error", "match": on("exec") }),
            "MULTI;INCR n;EXEC;GET n",
            &["OK", "QUEUED", error, "(nil)"],
        ),
        (json!({ "action": "duplicate", "match": on("incr") }), "INCR n;GET n", &["(integer) 1", "\"2\""]),
        (json!({ "action": "corrupt", "match": on("set") }), "SET n 6;GET n", &["OK", "\"7\""]),
        (json!({ "action": "corrupt", "direction": "out", "match": on("get") }), "SET n 6;GET n", &["OK", "\"7\""]),
        (json!({ "action": "bogus", "text": "SET n 9", "match": on("get") }), "GET n;PING", &["\"9\"", "PONG"]),
        (json!({ "action": "bogus", "direction": "out", "text": "HI", "match": on("get") }), "GET n", &["HI"]),
    ] {
        for version in ["-2", "-3"] {
            env.write("commands", format!("FLUSHALL;{commands};").replace(';', "\n"));
            let tls = transport.if_tls("--tls --cacert authority.pem");
            let line = format!("redis-cli {version} {tls} --no-raw -p {} < commands", proxy.port());
            let seen = proxy.run_with_rule(rule.clone(), 1, || env.run(&line).assert_success().stdout);
            let seen: Vec<_> = seen.lines().skip(1).map(|line| line.split(" because").next().unwrap()).collect();
            assert_eq!(seen, expected, "{rule}");
        }
    }
}

#[test]
fn a_pipeline_gets_exactly_the_errors_that_were_injected() {
    let env = TestEnvironment::new();
    let Some((_server, proxy)) = start(&env, Transport::Plain) else { return };
    let cli = |words: &str| env.run(&format!("redis-cli -p {} {words}", proxy.port()));
    env.write("commands", "*2\r\n$4\r\nINCR\r\n$1\r\nn\r\n".repeat(20_000));
    proxy.set_rule(json!({ "action": "error", "code": "LOADING", "match": { "command": "INCR" }, "share": "10%" }));
    let (piped, hits) = (cli("--pipe < commands"), proxy.rule_counter("hits"));
    assert!((1800..2200).contains(&hits));
    assert_contains_all(&piped.stdout, &[&format!("errors: {hits}, replies: 20000")]);
    assert_eq!(piped.stderr, "LOADING injected by faultload\n".repeat(hits as usize));
    assert_eq!(cli("GET n").stdout, format!("{}\n", 20_000 - hits));

    env.write("commands", "RPUSH l a\r\nRPUSH l b\r\nRPUSH l c\r\n");
    proxy.run_with_rule(json!({ "action": "reorder", "nth": 1 }), 1, || cli("--pipe < commands").assert_success());
    let lose = json!({ "action": "lose-reply", "close": true, "nth": 1 });
    assert_contains_all(&proxy.run_with_rule(lose, 1, || cli("RPUSH l d")).stderr, &["closed the connection"]);
    assert_eq!(cli("LRANGE l 0 -1").stdout, "b\na\nc\nd\n");
}

#[test]
fn no_command_is_added_to_a_transaction_or_moved_in_it() {
    let env = TestEnvironment::new();
    let Some((_server, proxy)) = start(&env, Transport::Plain) else { return };
    for (action, command) in [("duplicate", "incr"), ("bogus", "exec"), ("reorder", "incr"), ("reorder", "del")] {
        let rule = json!({ "action": action, "match": { "command": command } });
        let commands = b"DEL n\r\nMULTI\r\nINCR n\r\nPING\r\nEXEC\r\nDEL n\r\n";
        let seen = proxy.run_with_rule(rule, 0, || exchange(connect(proxy.address), commands).unwrap());
        assert_eq!(seen, b":0\r\n+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n:1\r\n+PONG\r\n:1\r\n", "{action} {command}");
        assert!(proxy.rule_counter("missed") > 0);
    }
}
