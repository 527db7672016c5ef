//! The API, the config file and the metrics.

use crate::harness::{Api, Proxy, connect, echo_server, exchange, free_address};
use crate::support::{TestEnvironment, assert_contains_all};
use serde_json::{Value, json};
use std::net::TcpStream;

#[test]
fn proxies_and_toxics_are_made_changed_and_refused_as_in_toxiproxy() {
    let (env, listen) = (TestEnvironment::new(), free_address());
    let api = Api::start(&env, "");
    let proxy = json!({ "name": "a", "listen": listen, "upstream": "b:1", "enabled": true, "toxics": [] }).to_string();
    let toxic = r#"{"attributes":{"latency":5,"jitter":0},"name":"latency_downstream","type":"latency","stream":"downstream","toxicity":1}"#;
    let taken = format!(r#"{{"name":"b","upstream":"b:1","listen":"{listen}"}}"#);
    let (toxics, latency) = ("POST /proxies/a/toxics", "/proxies/a/toxics/latency_downstream");
    for (request, body, status, piece) in [
        ("GET /proxies", "", 200, "{}"),
        ("POST /proxies", "", 400, "bad request body: "),
        ("POST /proxies", "{}", 400, "{\"error\":\"missing required field: name\",\"status\":400}\n"),
        ("POST /proxies", r#"{"NAME":"a","listen":null}"#, 400, "missing required field: upstream"),
        ("POST /proxies", &proxy, 201, &proxy),
        ("POST /proxies", &proxy, 409, "proxy already exists"),
        ("POST /proxies", &taken, 500, "bind: address already in use"),
        ("POST /proxies", r#"{"name":"b","upstream":"b:1","rules":[{}]}"#, 400, "missing field `action`"),
        ("POST /proxies/a", r#"{"rules":[{}]}"#, 400, "one by one"),
        ("GET /proxies/b", "", 404, "proxy not found"),
        ("PATCH /proxies/b", "", 404, "proxy not found"),
        ("GET /proxies/", "", 404, "404 page not found"),
        ("PUT /proxies/a", "", 405, ""),
        (toxics, r#"{"type":"x","stream":"x"}"#, 400, "stream was invalid, can be either upstream or downstream"),
        (toxics, r#"{"type":"x"}"#, 400, "invalid toxic type"),
        (toxics, r#"{"type":"latency","attributes":{"latency":0.5}}"#, 400, "bad request body: "),
        (toxics, r#"{"type":"latency","attributes":{"Latency":5}}"#, 200, toxic),
        (toxics, r#"{"type":"latency","attributes":{"latency":"x"}}"#, 409, "toxic already exists"),
        (toxics, r#"{"type":"noop","stream":"UpStream","toxicity":0.3}"#, 200, r#""UpStream","toxicity":0.3"#),
        ("GET /proxies/a/toxics", "", 200, r#"[{"attributes":{},"name":"noop_UpStream""#),
        (&format!("PATCH {latency}"), r#"{"name":"z","attributes":{"jitter":2}}"#, 200, r#"{"latency":5,"jitter":2}"#),
        ("POST /proxies/a", r#"{"enabled":false,"upstream":"c:2"}"#, 200, r#""c:2","enabled":false,"toxics":[{"#),
        (&format!("DELETE {latency}"), "", 204, ""),
        (&format!("GET {latency}"), "", 404, "toxic not found"),
        ("POST /reset", "", 204, ""),
        ("GET /proxies/a", "", 200, r#""enabled":true,"toxics":[]"#),
        ("DELETE /proxies/a", "", 204, ""),
        ("POST /proxies", r#"{"name":"b","upstream":"b:1"}"#, 201, r#""listen":"127.0.0.1:"#),
        ("GET /version", "", 200, "{\"version\": \"2.12.0\"}\n"),
    ] {
        let answer = api.send(request, "", body);
        assert!(answer.0 == status && answer.1.contains(piece), "{request} {body}: {answer:?}");
    }
    assert!(TcpStream::connect(listen).is_err());
    api.process.signal_and_wait("TERM").assert_success();
}

#[test]
fn populate_keeps_a_proxy_that_is_the_same_and_replaces_one_that_is_not() {
    let (env, listen) = (TestEnvironment::new(), free_address());
    let api = Api::start(&env, "");
    let entry = |name, upstream| json!({ "name": name, "listen": listen, "upstream": upstream });
    let toxics_after =
        |upstream| api.call("POST /populate", json!([entry("a", upstream)]))["proxies"][0]["toxics"].take();
    assert_eq!(api.send("POST /populate", "", "[]"), (201, r#"{"proxies":null}"#.into()));
    toxics_after("b:1");
    let toxic = api.call("POST /proxies/a/toxics", json!({ "type": "noop" }));
    assert_eq!([toxics_after("b:1"), toxics_after("b:2")], [json!([toxic]), json!([])]);

    let refusal = |entries: Value| api.send("POST /populate", "", &entries.to_string()).1;
    assert_contains_all(&refusal(json!([entry("c", "b:1"), entry("d", "")])), &["upstream at proxy 2", "null"]);
    assert_contains_all(&refusal(json!([entry("a", "b:2"), entry("c", "b:1")])), &["500", r#""proxies":[{"name":"a""#]);
}

#[test]
fn requests_from_web_pages_are_refused() {
    let env = TestEnvironment::new();
    let api = Api::start(&env, "");
    let status = |header| api.send("POST /proxies", &format!("{header}\r\n"), r#"{"name":"a","upstream":"b:1"}"#).0;
    for header in ["User-Agent: Mozilla/5.0", "Origin: null", "Sec-Fetch-Site: cross-site", "Host: page.example:8474"] {
        assert_eq!(status(header), 403, "{header}");
    }
    assert_eq!([status("Host: localhost:8474"), status("Host: [::1]:8474")], [201, 409]);
}

#[test]
fn a_rule_that_could_not_work_is_refused_with_the_reason() {
    let env = TestEnvironment::new();
    let proxy = Proxy::start(&env, "postgres", free_address());
    for (rule, reason) in [
        (json!({ "action": "explode" }), "expected one of `delay`"),
        (json!({ "action": "drop", "mach": {} }), "unknown field `mach`"),
        (json!({ "action": "drop", "match": { "path": "/" } }), "postgres has no path to match; it has statement"),
        (json!({ "action": "delay" }), "needs its length"),
        (json!({ "action": "delay", "delay": 100 }), "write it with its unit"),
        (json!({ "action": "drop", "share": 10 }), "from 0 to 1"),
        (json!({ "action": "drop", "nth": 0 }), "count from 1"),
        (json!({ "action": "drop", "peers": ["web"] }), "no address"),
        (json!({ "action": "drop", "code": "40001" }), "code is for error"),
        (json!({ "action": "error", "code": 503 }), "SQLSTATE"),
        (json!({ "action": "error", "text": "a\r\nb" }), "one line"),
        (json!({ "action": "lose-reply", "direction": "out" }), "picks requests"),
    ] {
        let answer = proxy.api.send("POST /proxies/p/rules", "", &rule.to_string());
        assert!(answer.0 == 400 && answer.1.contains(reason), "{rule}: {answer:?}");
    }
    proxy.api.call("POST /proxies", json!({ "name": "plain", "upstream": "b:1" }));
    assert_contains_all(
        &proxy.api.send("POST /proxies/plain/rules", "", r#"{"action":"drop"}"#).1,
        &["with a protocol"],
    );
}

#[test]
fn a_config_file_saved_on_windows_gives_proxies_toxics_and_rules_whose_hits_are_metrics() {
    let (env, listen, upstream) = (TestEnvironment::new(), free_address(), echo_server());
    let config = json!([{
        "name": "an \"echo\"", "listen": listen, "upstream": format!("localhost:{}", upstream.port()), "protocol": "redis",
        "toxics": [{ "type": "limit_data", "attributes": { "bytes": 4 } }],
        "rules": [{ "action": "drop", "nth": 1 }],
    }]);
    env.write("proxies.json", format!("\u{feff}{config:#}\n").replace('\n', "\r\n"));
    let api = Api::start(&env, "--config proxies.json");
    assert_eq!(exchange(connect(listen), b"FIRST\nSECOND\n").unwrap(), b"SECO");
    let (metrics, proxy) = (api.send("GET /metrics", "", "").1, r#"proxy="an \"echo\"""#);
    assert_contains_all(
        &metrics,
        &[
            &format!("faultload_rule_hits_total{{{proxy},rule=\"drop_in\",action=\"drop\"}} 1\n"),
            &format!("faultload_rule_matched_total{{{proxy},rule=\"drop_in\",action=\"drop\"}} 2\n"),
            &format!("faultload_proxy_unparsed_bytes_total{{{proxy}}} 7\n"),
            &format!("toxiproxy_proxy_sent_bytes_total{{direction=\"downstream\",listener=\"{listen}\",{proxy}"),
        ],
    );
}

#[test]
fn a_bad_config_file_or_a_taken_port_stops_the_proxy() {
    let env = TestEnvironment::new();
    for (config, pieces) in [
        ("", &["JSON array", "line 1"][..]),
        (r#"{"name":"a"}"#, &["JSON array"]),
        (r#"[{"name":"a"}]"#, &["upstream at proxy 1"]),
        (r#"[{"name":"a","upstream":"db"}]"#, &["proxy a", "has no port"]),
        (r#"[{"name":"a","upstream":"b:1","protocol":"kafka"}]"#, &["no protocol kafka", "postgres"]),
        (r#"[{"name":"a","upstream":"b:1","rules":[{"action":"drop"}]}]"#, &["proxy a", "with a protocol"]),
    ] {
        env.write("bad.json", config);
        env.assert_rejected("faultload proxy --port 0 --config bad.json", &[&["bad.json"], pieces].concat());
    }
    env.assert_rejected("faultload proxy --port 0 --config absent.json", &["absent.json", "No such file"]);
    env.assert_rejected(&format!("faultload proxy --port {}", echo_server().port()), &["--port", "in use"]);
}
