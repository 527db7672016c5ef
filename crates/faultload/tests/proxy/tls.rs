//! The faults of TLS itself, and the proxy's certificates. Rules over TLS are tested with each protocol.

use crate::harness::{Api, Proxy, Transport, connect, echo_server, exchange};
use crate::http::{NGINX, start, start_nginx};
use crate::support::{FinishedCommand, TestEnvironment, assert_contains_all, skip_without, wait_until};
use serde_json::{Value, json};

/// The exit status with which curl refuses a certificate.
const PEER_FAILED_VERIFICATION: i32 = 60;

fn curl(env: &TestEnvironment, proxy: &Proxy, options: &str) -> FinishedCommand {
    env.run(&format!("curl -sS {options} https://localhost:{}/a", proxy.port()))
}

fn hits(proxy: &Proxy) -> Value {
    proxy.api.get("/proxies/p/toxics")[0]["hits"].take()
}

#[test]
fn each_fault_of_tls_gives_curls_own_error() {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let (_server, address) = start_nginx(&env, Transport::Tls, "");
    let upstream = json!({ "authority": "ca.pem", "server_name": "localhost" });
    let own_files = json!({
        "certificate": "server.pem", "key": "server.key", "issuer": "ca.pem", "issuer_key": "ca.key",
        "upstream": { "server_name": "localhost" },
    });
    for (tls, trust) in [(json!({ "upstream": upstream }), "--cacert authority.pem"), (own_files, "--cacert ca.pem")] {
        let proxy = Api::start(&env, "").proxy_with_tls("tcp", address, tls);
        env.write("authority.pem", proxy.api.send("GET /authority.pem", "", "").1);
        for (toxic, errors) in [
            ("tls_expired", &["certificate has expired"][..]),
            ("tls_wrong_name", &["no alternative certificate subject name matches"]),
            ("tls_unknown_authority", &["unable to get local issuer certificate"]),
        ] {
            proxy.add_toxic(toxic, json!({}));
            assert_contains_all(&curl(&env, &proxy, trust).assert_exit_code(PEER_FAILED_VERIFICATION).stderr, errors);
            assert_eq!((&*curl(&env, &proxy, "--insecure").stdout, hits(&proxy)), ("a\n", json!(2)));
            proxy.remove_toxic(toxic);
            assert_eq!(curl(&env, &proxy, trust).assert_success().stdout, "a\n");
        }
        assert_eq!(curl(&env, &proxy, &format!("{trust} --tls-max 1.2")).stdout, "a\n");

        proxy.add_toxic("tls_stall", json!({}));
        curl(&env, &proxy, &format!("{trust} --connect-timeout 0.2")).assert_exit_code(28);
        let before = hits(&proxy);
        let mut waiting = env.spawn(&format!("curl -sS {trust} https://localhost:{}/a", proxy.port()));
        wait_until("its handshake is stalled", || hits(&proxy) != before);
        assert!(waiting.is_alive());
        proxy.api.call("PATCH /proxies/p/toxics/tls_stall", json!({ "attributes": { "delay": 200 } }));
        assert_eq!(waiting.wait().stdout, "a\n");
        let seconds = curl(&env, &proxy, &format!("{trust} -o /dev/null -w %{{time_appconnect}}")).stdout;
        assert!(seconds.parse::<f64>().unwrap() >= 0.2);
    }
}

#[test]
fn the_server_is_verified_unless_the_settings_say_otherwise() {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let (_server, address) = start_nginx(&env, Transport::Tls, "");
    for (tls, advice) in [
        (json!(true), Some("tls.upstream.authority")),
        (json!({ "upstream": { "authority": "ca.pem" } }), Some("tls.upstream.server_name")),
        (json!({ "upstream": { "verify": false } }), None),
    ] {
        let proxy = Api::start(&env, "").proxy_with_tls("http", address, tls);
        let is_served = curl(&env, &proxy, "--insecure").stdout == "a\n";
        assert_eq!((is_served, proxy.traffic("tls_failures")), (advice.is_none(), u64::from(advice.is_some())));
        assert_contains_all(&proxy.api.get("/proxies/p")["tls_error"].to_string(), advice.as_slice());
        assert_contains_all(&proxy.api.process.signal_and_wait("TERM").stderr, advice.as_slice());
    }
}

#[test]
fn toxics_act_on_the_decrypted_bytes_and_a_slow_reader_gets_them_all() {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let (_server, proxy) = start(&env, Transport::Tls, "");
    let fetch =
        |options: &str| env.run(&format!("curl -sS --cacert authority.pem https://{}/{options}", proxy.address));
    // The reader starts late, so that the sockets fill up.
    env.run("head -c 20000000 /dev/urandom > huge").assert_success();
    fetch("huge | (sleep 0.3; cmp - huge)").assert_success();
    proxy.add_toxic("limit_data", json!({ "bytes": 1000 }));
    assert_contains_all(&fetch("large").assert_exit_code(18).stderr, &["bytes remaining"]);

    curl(&env, &proxy, "").assert_exit_code(PEER_FAILED_VERIFICATION);
    wait_until("the refusal is counted", || proxy.traffic("tls_failures") == 1);
    assert_contains_all(&proxy.api.get("/proxies/p")["tls_error"].to_string(), &["does the client trust"]);
}

#[test]
fn a_server_without_tls_can_stand_behind_it_and_a_client_without_tls_passes() {
    let env = TestEnvironment::new();
    if skip_without(NGINX) || skip_without("curl") {
        return;
    }
    let (_server, address) = start_nginx(&env, Transport::Plain, "");
    let proxy = Api::start(&env, "").proxy_with_tls("http", address, json!({ "upstream": false }));
    assert_eq!(curl(&env, &proxy, "--insecure").stdout, "a\n");
    let proxy = Api::start(&env, "").proxy_with_tls("tcp", echo_server(), json!(true));
    for bytes in [&b"hello"[..], b"\x16", b""] {
        assert_eq!(exchange(connect(proxy.address), bytes).unwrap(), bytes);
    }
}

#[test]
fn settings_that_could_not_work_are_refused_with_the_reason() {
    let env = TestEnvironment::new();
    Transport::Tls.create_certificates(&env);
    let api = Api::start(&env, "");
    let own = json!({ "certificate": "server.pem", "key": "server.key" });
    for (mut proxy, reason) in [
        (json!({ "tls": { "certificat": "a" } }), "unknown field `certificat`"),
        (json!({ "tls": { "certificate": "server.pem" } }), "given together"),
        (json!({ "tls": { "certificate": "server.pem", "key": "ca.key" } }), "cannot be used"),
        (json!({ "tls": { "issuer": "ca.key", "issuer_key": "ca.key" } }), "tls.issuer: the file has no certificate"),
        (json!({ "tls": { "upstream": { "authority": "absent.pem" } } }), "tls.upstream.authority: cannot read"),
        (json!({ "tls": { "names": ["a b"] } }), "tls.names"),
        (json!({ "tls": true, "protocol": "udp" }), "is for TCP"),
        (json!({ "tls": { "upstream": false }, "protocol": "mysql" }), "offer TLS itself"),
        (json!({ "toxics": [{ "type": "tls_stall" }] }), "made with tls"),
        (json!({ "tls": own, "toxics": [{ "type": "tls_expired" }] }), "give tls.issuer"),
    ] {
        (proxy["name"], proxy["upstream"]) = ("p".into(), "b:1".into());
        let answer = api.send("POST /proxies", "", &proxy.to_string());
        assert!(answer.0 == 400 && answer.1.contains(reason), "{proxy}: {answer:?}");
    }
}
