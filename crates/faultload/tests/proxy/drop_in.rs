//! The proxy in Toxiproxy's place: its command lines, its container image, and what is added to its toxics.

use crate::harness::{Api, IO_TIMEOUT, Proxy, connect, echo_server, exchange, free_address};
use crate::support::{TestEnvironment, assert_contains_all, skip_without_docker, wait_until};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

/// How long a test waits for a `connect` that must not succeed.
const BRIEF: Duration = Duration::from_millis(100);

fn connect_from(source: &str, address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.bind(&SocketAddr::new(source.parse().unwrap(), 0).into())?;
    socket.connect_timeout(&address.into(), timeout).map(|()| socket.into())
}

fn listen_address(proxy: &Value) -> SocketAddr {
    proxy["listen"].as_str().unwrap().parse().unwrap()
}

#[test]
fn toxiproxys_command_lines_work() {
    let env = TestEnvironment::new();
    env.write("-port", r#"[{"name":"a","upstream":"b:1"}]"#);
    let api = Api::start(&env, "-host=127.0.0.1 -port 0 -config=-port -seed -5 -proxy-metrics -runtime-metrics=false");
    assert_eq!(api.get("/proxies/a")["upstream"], "b:1");
    let version = env.run("ln -s ../bin/faultload toxiproxy-server && ./toxiproxy-server -version").assert_success();
    assert_eq!(version.stdout, "toxiproxy-server version 2.12.0\n");
    env.assert_rejected("faultload proxy -port=x", &["--port"]);
}

#[test]
fn a_proxy_is_made_with_all_its_faults_or_not_at_all() {
    let (env, upstream) = (TestEnvironment::new(), echo_server());
    let api = Api::start(&env, "");
    let limit = |bytes| json!({ "type": "limit_data", "attributes": { "bytes": bytes } });
    let mut proxy = json!({ "name": "a", "listen": free_address(), "upstream": upstream, "toxics": [limit(2)] });
    let address = listen_address(&api.call("POST /proxies", proxy.clone()));
    assert_eq!(exchange(connect(address), b"hello").unwrap(), b"he");
    proxy["toxics"] = json!([limit(3)]);
    api.call("POST /populate", json!([proxy]));
    assert_eq!(exchange(connect(address), b"hello").unwrap(), b"hel");

    let rules = json!([{ "action": "drop", "nth": 1 }]);
    let with_rule = json!([{ "name": "b", "upstream": upstream, "protocol": "redis", "rules": rules }]);
    let address = listen_address(&api.call("POST /populate", with_rule)["proxies"][0]);
    assert_eq!(exchange(connect(address), b"A\nB\n").unwrap(), b"B\n");

    let twice = json!({ "name": "c", "upstream": upstream, "toxics": [limit(1), limit(2)] }).to_string();
    assert_eq!([api.send("POST /proxies", "", &twice).0, api.send("GET /proxies/c", "", "").0], [409, 404]);
}

#[test]
fn a_toxic_is_kept_to_its_peers_and_packet_loss_drops_bytes() {
    let env = TestEnvironment::new();
    let proxy = Proxy::start(&env, "tcp", echo_server());
    let echo = |source| exchange(connect_from(source, proxy.address, IO_TIMEOUT).unwrap(), b"a").unwrap().len();
    let toxic = json!({ "name": "t", "type": "packet_loss", "attributes": { "loss_rate": 1 }, "peers": ["127.0.0.2"] });
    proxy.api.call("POST /proxies/p/toxics", toxic);
    assert_eq!(["127.0.0.2", "127.0.0.3"].map(echo), [0, 1]);
    let change = json!({ "peers": ["127.0.0.3"], "attributes": { "correlation": 0.25 } });
    let changed = proxy.api.call("PATCH /proxies/p/toxics/t", change);
    assert_eq!(changed["attributes"], json!({ "loss_rate": 1, "correlation": 0.25 }));
    assert_eq!(["127.0.0.2", "127.0.0.3"].map(echo), [1, 0]);
}

#[test]
fn connect_timeout_leaves_new_connections_of_its_peers_unanswered() {
    let env = TestEnvironment::new();
    let proxy = Proxy::start(&env, "tcp", echo_server());
    let times_out =
        |source| connect_from(source, proxy.address, BRIEF).is_err_and(|error| error.kind() == ErrorKind::TimedOut);
    let works = |source| exchange(connect_from(source, proxy.address, IO_TIMEOUT).unwrap(), b"a").unwrap() == b"a";
    let change = |body| proxy.api.call("PATCH /proxies/p/toxics/connect_timeout", body);
    let earlier = connect(proxy.address);
    proxy.add_toxic("connect_timeout", json!({}));
    assert!(times_out("127.0.0.1") && exchange(earlier, b"a").unwrap() == b"a");
    change(json!({ "peers": ["::1", "127.0.1.0/24"] }));
    assert!(times_out("127.0.1.7") && works("127.0.2.7"));
    for enabled in [false, true] {
        proxy.api.call("PATCH /proxies/p", json!({ "enabled": enabled }));
    }
    assert!(times_out("127.0.1.7"));
    change(json!({ "toxicity": 0.5 }));
    wait_until("some connections get through", || !times_out("127.0.1.7"));
    wait_until("others do not", || times_out("127.0.1.7"));
    change(json!({ "toxicity": 1 }));
    proxy.api.call("POST /reset", Value::Null);
    assert!(works("127.0.1.7"));
}

#[test]
fn whatever_is_ignored_gets_a_warning_and_with_strict_a_refusal() {
    let (env, listen) = (TestEnvironment::new(), free_address());
    let proxy =
        json!({ "name": "p", "listen": listen, "upstream": "b:1", "toxics": [{ "name": "t", "type": "latency" }] });
    for options in ["--strict", ""] {
        let api = Api::start(&env, options);
        // Client libraries send back what they were given.
        let echoed = api.call("POST /proxies/p", api.call("POST /proxies", proxy.clone()));
        assert_eq!(api.call("PATCH /proxies/p/toxics/t", echoed["toxics"][0].clone()), echoed["toxics"][0]);
        let disabled = json!([{ "name": "p", "listen": listen, "upstream": "b:1", "enabled": false }]);
        for (request, body, piece) in [
            ("POST /proxies", json!({ "name": "q", "upstream": "b:1", "protcol": "http" }), "protcol"),
            ("POST /populate", json!([{ "name": "r", "upstream": "b:1", "toxic": [] }]), "toxics"),
            ("POST /populate", disabled, "enabled"),
            ("PATCH /proxies/p", json!({ "name": "z" }), "keeps its name"),
            ("PATCH /proxies/p", json!({ "toxics": [{ "type": "timeout" }] }), "keeps its toxics"),
            ("POST /proxies/p/toxics", json!({ "type": "noop", "peer": "127.0.0.2" }), "peers"),
            ("PATCH /proxies/p/toxics/t", json!({ "attributes": { "latancy": 1 } }), "latency, jitter"),
            ("PATCH /proxies/p/toxics/t", json!({ "stream": "upstream" }), "keeps its stream"),
            ("PATCH /proxies/p/toxics/t", json!({ "toxicity": 50 }), "from 0 to 1"),
        ] {
            let (status, answer) = api.send(request, "", &body.to_string());
            let answer: Value = serde_json::from_str(&answer).unwrap();
            let said = if options.is_empty() { &answer["warnings"][0] } else { &answer["error"] };
            assert_eq!(status == 400, !options.is_empty(), "{body}: {answer}");
            assert_contains_all(&said.to_string(), &[piece]);
        }
        let stderr = api.process.signal_and_wait("TERM").stderr;
        assert_eq!(stderr.contains("latancy"), options.is_empty());
    }
}

/// The image and the container of a test, which are removed when it ends.
struct ProxyContainer<'a> {
    env: &'a TestEnvironment,
    name: String,
}

impl Drop for ProxyContainer<'_> {
    fn drop(&mut self) {
        self.env.run(&format!("docker rm -f {0}; docker rmi {0}", self.name));
    }
}

#[test]
fn the_container_image_starts_as_testcontainers_starts_toxiproxys() {
    if skip_without_docker() {
        return;
    }
    let env = TestEnvironment::new();
    let container = ProxyContainer { env: &env, name: format!("faultload-test-proxy-{}", std::process::id()) };
    let (name, script) = (&container.name, concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/proxy-image"));
    env.run(&format!("{script} {name} ../bin/faultload")).assert_success();
    env.run(&format!("docker run -d --name {name} -p 127.0.0.1::8474 -p 127.0.0.1::8666 {name}")).assert_success();
    let [api, proxied] =
        [8474, 8666].map(|port| env.run(&format!("docker port {name} {port}")).stdout.trim().to_owned());
    wait_until("the API answers", || env.run(&format!("curl -sf {api}/version")).status == Some(0));
    // The upstream is a name, so that the image's resolver is used.
    let proxy = r#"{"name":"a","listen":"0.0.0.0:8666","upstream":"localhost:8474"}"#;
    let answers =
        env.run(&format!("curl -sf {api}/proxies -d '{proxy}' && curl -sf {proxied}/version")).assert_success();
    assert_contains_all(&answers.stdout, &["2.12.0"]);
    assert_eq!(env.run(&format!("docker stop -t 60 {name} >&2 && docker wait {name}")).stdout, "0\n");
}
