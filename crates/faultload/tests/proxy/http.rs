//! Rules on HTTP/1 and HTTP/2, between nginx and the clients curl, Java and nghttp.

use crate::harness::{Proxy, Transport, connect, free_address, serve, start_server};
use crate::support::{BackgroundCommand, TestEnvironment, assert_contains_all, skip_without, wait_until};
use serde_json::json;
use std::fs;
use std::io::{self, Read, Write};
use std::net::SocketAddr;

pub const NGINX: &str = "/usr/sbin/nginx";

/// Starts nginx. It serves the files `a`, `b` and `c`, which hold their names, and `large`, and it
/// stores what is sent with PUT. `options` are appended to its `listen` directive.
pub fn start_nginx(env: &TestEnvironment, transport: Transport, options: &str) -> (BackgroundCommand, SocketAddr) {
    let address = free_address();
    transport.create_certificates(env);
    let tls = transport.if_tls("ssl; ssl_certificate server.pem; ssl_certificate_key server.key");
    let temporary =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr; events {{}}
        http {{ {} log_format short '$request_method $uri'; access_log access.log short;
            server {{ listen {address} {options} {tls}; root .; client_max_body_size 0; dav_methods PUT; }} }}",
        temporary.concat()
    );
    env.write("nginx.conf", config);
    for name in ["a", "b", "c"] {
        env.write(name, format!("{name}\n"));
    }
    env.write("large", "0123456789".repeat(300_000));
    (start_server(env, &format!("{NGINX} -e stderr -p . -c nginx.conf"), address), address)
}

/// Starts nginx behind a proxy.
pub fn start(env: &TestEnvironment, transport: Transport, options: &str) -> (BackgroundCommand, Proxy) {
    let (server, address) = start_nginx(env, transport, options);
    (server, Proxy::start_over(transport, env, "http", address))
}

/// Asserts that nginx has logged exactly these requests, and empties the log. It has to wait, since nginx logs a
/// request after replying to it.
#[track_caller]
fn assert_served(env: &TestEnvironment, expected: &[&str]) {
    let log = || fs::read_to_string(env.path("access.log")).unwrap();
    wait_until("the log is whole", || log().lines().count() >= expected.len());
    assert_eq!(log().lines().collect::<Vec<_>>(), expected);
    env.write("access.log", "");
}

#[test]
fn curl_sees_each_action_on_one_connection() {
    check_curl(Transport::Plain);
}

#[test]
fn curl_sees_each_action_over_tls() {
    check_curl(Transport::Tls);
}

fn check_curl(transport: Transport) {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let (_server, proxy) = start(&env, transport, "");
    let origin = format!("http{}://{}", transport.if_tls("s"), proxy.address);
    let curl = |options: &str, paths: &str| {
        env.run(&format!("curl -sS --cacert authority.pem -w '%{{http_code}} ' {options} '{origin}/{paths}'"))
    };
    let (all, error) = (["GET /a", "GET /b", "GET /c"], "a\n200 injected by faultload\n503 c\n200 ");
    let untouched = "a\n200 b\n200 c\n200 ";
    for (mut rule, seen, served) in [
        (json!({ "action": "error" }), error, &["GET /a", "GET /c"][..]),
        (json!({ "action": "error", "direction": "out" }), error, &all),
        (json!({ "action": "delay", "delay": "50ms" }), untouched, &all),
        (json!({ "action": "duplicate" }), untouched, &["GET /a", "GET /b", "GET /b", "GET /c"]),
        (json!({ "action": "bogus", "text": "/z" }), untouched, &["GET /a", "GET /z", "GET /b", "GET /c"]),
    ] {
        rule["match"] = json!({ "method": "get", "path": "/b" });
        assert_eq!(proxy.run_with_rule(rule, 1, || curl("", "{a,b,c}").assert_success().stdout), seen);
        assert_served(&env, served);
    }

    for options in ["-T large", "-T large -H Expect:", "-T large -H 'Transfer-Encoding: chunked'"] {
        let rule = json!({ "action": "error", "code": 507, "text": "full", "first": 1 });
        let next = format!("{options} {origin}/refused -T large");
        assert_eq!(proxy.run_with_rule(rule, 1, || curl(&next, "stored").assert_success().stdout), "full\n507 201 ");
        env.run("cmp large stored && rm stored && test ! -e refused").assert_success();
    }

    proxy.run_with_rule(json!({ "action": "corrupt", "direction": "out" }), 1, || {
        curl("-o got", "large").assert_success()
    });
    assert_eq!(env.run("cmp -l large got | wc -l").stdout, "1\n");
    let lost = proxy.run_with_rule(json!({ "action": "lose-reply", "close": true }), 1, || curl("-T a", "kept"));
    assert_contains_all(&lost.stderr, &["Empty reply"]);
    proxy.run_with_rule(json!({ "action": "drop" }), 1, || curl("-m 3 -T a", "dropped").assert_exit_code(28));
    env.run("cmp a kept && test ! -e dropped").assert_success();
    let bogus = json!({ "action": "bogus", "direction": "out", "text": "surprise" });
    assert_eq!(proxy.run_with_rule(bogus, 1, || curl("", "a").stdout), "surprise\n200 ");
}

#[test]
fn java_sees_an_error_and_keeps_its_connection() {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("java") {
        return;
    }
    let (_server, proxy) = start(&env, Transport::Plain, "");
    let line = format!(
        "java {:?} http://{1}/a http://{1}/b http://{1}/c",
        TestEnvironment::program_source("Fetch.java"),
        proxy.address
    );
    let rule = json!({ "action": "error", "nth": 2, "code": 429, "text": "slow down" });
    assert_eq!(
        proxy.run_with_rule(rule, 1, || env.run(&line).assert_success().stdout),
        "200 a\n429 slow down\n200 c\n"
    );
}

#[test]
fn rules_apply_to_single_http2_streams() {
    check_http2(Transport::Plain);
}

#[test]
fn rules_apply_to_single_http2_streams_over_tls() {
    check_http2(Transport::Tls);
}

fn check_http2(transport: Transport) {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("nghttp") || skip_without("curl") {
        return;
    }
    let (_server, proxy) = start(&env, transport, "http2");
    let origin = format!("http{}://{}", transport.if_tls("s"), proxy.address);
    // Returns the status and path of each stream, in the order in which they ended.
    let nghttp = |options: &str, paths: [&str; 3]| {
        let addresses = paths.map(|path| format!("{origin}/{path}")).join(" ");
        let table = env.run(&format!("nghttp -ns -t 60 {options} {addresses}")).assert_success().stdout;
        let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
        rows.filter(|row| row.len() == 7 && row[6].starts_with('/'))
            .map(|row| format!("{}{}", row[4], row[6]))
            .collect()
    };
    let (abc, all) = (["a", "b", "c"], ["GET /a", "GET /b", "GET /c"]);
    for (mut rule, status, served) in [
        (json!({ "action": "error" }), "503/a", &all[1..]),
        (json!({ "action": "reorder", "delay": "1m" }), "200/a", &["GET /b", "GET /a", "GET /c"]),
        (json!({ "action": "delay", "delay": "2s" }), "200/a", &["GET /b", "GET /c", "GET /a"]),
        (json!({ "action": "duplicate" }), "200/a", &["GET /a", "GET /a", "GET /b", "GET /c"]),
        (json!({ "action": "bogus", "text": "/z" }), "200/a", &["GET /z", "GET /a", "GET /b", "GET /c"]),
        (json!({ "action": "error", "direction": "out", "code": 500 }), "500/a", &all),
        (json!({ "action": "reorder", "direction": "out" }), "200/a", &all),
    ] {
        rule["match"] = json!({ "path": "/a" });
        let mut seen: Vec<_> = proxy.run_with_rule(rule.clone(), 1, || nghttp("", abc));
        seen.sort_by_key(|row| row[3..].to_owned());
        assert_eq!(seen, [status, "200/b", "200/c"], "{rule}");
        assert_served(&env, served);
    }

    // The bodies are larger than the windows, so the last gets through only if the others' credit is given back.
    let rule = json!({ "action": "error", "first": 2 });
    let seen: Vec<_> = proxy.run_with_rule(rule, 2, || nghttp("-d large -H ':method: PUT'", ["x", "y", "z"]));
    assert_contains_all(&seen.concat(), &["503/x", "503/y", "201/z"]);
    env.run("cmp large z").assert_success();
    let rule = json!({ "action": "error", "direction": "out", "first": 2 });
    let seen: Vec<_> = proxy.run_with_rule(rule, 2, || nghttp("-b 9 -c 0", ["large?1", "large?2", "large?3"]));
    assert_eq!(seen, ["503/large?1", "503/large?2", "200/large?3"]);

    let line = format!(
        "curl -s --cacert authority.pem --http2-prior-knowledge -w '%{{http_version}} %{{http_code}}' {origin}/a"
    );
    assert_eq!(proxy.run_with_rule(json!({ "action": "error" }), 1, || env.run(&line).stdout), "2 503");
}

#[test]
fn a_duplicate_that_a_closing_server_never_reads_counts_as_a_miss() {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let (_server, proxy) = start(&env, Transport::Plain, "; keepalive_timeout 0");
    proxy.run_with_rule(json!({ "action": "duplicate" }), 0, || {
        env.run(&format!("curl -s {}/a", proxy.address)).assert_success()
    });
    wait_until("it is counted", || proxy.rule_counter("missed") == 1);
    assert_served(&env, &["GET /a"]);
}

#[test]
fn the_connection_is_closed_when_the_reply_or_the_rule_says_so() {
    let env = TestEnvironment::new();
    let endless = serve(|mut stream| {
        stream.read_exact(&mut [0])?;
        stream.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")?;
        io::copy(&mut stream, &mut io::sink()).map(drop)
    });
    let proxy = Proxy::start(&env, "http", endless);
    let to_the_end = || {
        let mut stream = connect(proxy.address);
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| io::read_to_string(stream)).unwrap()
    };
    assert_contains_all(
        &proxy.run_with_rule(json!({ "action": "error" }), 1, to_the_end),
        &["503", "Connection: close"],
    );
    assert_eq!(proxy.run_with_rule(json!({ "action": "drop", "direction": "out", "close": true }), 1, to_the_end), "");
}
