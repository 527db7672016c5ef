//! Toxics and rules on UDP datagrams.

use crate::harness::{IO_TIMEOUT, Proxy};
use crate::support::{TestEnvironment, assert_contains_all};
use serde_json::json;
use std::net::UdpSocket;
use std::thread;

/// Starts a UDP echo server behind a proxy.
fn start(env: &TestEnvironment) -> Proxy {
    let (server, mut buffer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), vec![0; 1 << 16]);
    let address = server.local_addr().unwrap();
    thread::spawn(move || {
        while let Ok((length, client)) = server.recv_from(&mut buffer) {
            server.send_to(&buffer[..length], client).unwrap();
        }
    });
    Proxy::start(env, "udp", address)
}

/// Sends the datagrams from a new client, followed by `end`, and returns the echoes that come before that of `end`.
fn echoes(proxy: &Proxy, datagrams: &[&str]) -> Vec<String> {
    let (client, mut buffer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), vec![0; 1 << 16]);
    client.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
    for datagram in datagrams.iter().chain(&["end"]) {
        client.send_to(datagram.as_bytes(), proxy.address).unwrap();
    }
    let next = || {
        let length = client.recv(&mut buffer).unwrap();
        String::from_utf8_lossy(&buffer[..length]).into_owned()
    };
    std::iter::repeat_with(next).take_while(|echo| echo != "end").collect()
}

#[test]
fn datagrams_keep_their_boundaries_and_order_through_toxics() {
    let (env, large) = (TestEnvironment::new(), "x".repeat(65_000));
    let (proxy, datagrams) = (start(&env), ["a", "", &large, "b"]);
    assert_eq!(echoes(&proxy, &datagrams), datagrams);
    proxy.add_toxic("latency", json!({ "latency": 10, "jitter": 9 }));
    proxy.add_toxic("bandwidth", json!({ "rate": 400 }));
    assert_eq!(echoes(&proxy, &datagrams), datagrams);
    assert_contains_all(&proxy.api.send("POST /proxies/p/toxics", "", r#"{"type":"slicer"}"#).1, &["is for TCP"]);
}

#[test]
fn rules_apply_to_single_datagrams() {
    let env = TestEnvironment::new();
    let proxy = start(&env);
    for (action, expected) in [
        ("drop", &["a", "d"][..]),
        ("duplicate", &["a", "b", "b", "d"]),
        ("reorder", &["a", "d", "b"]),
        ("corrupt", &["a", "c", "d"]),
        ("bogus", &["a", "injected by faultload", "b", "d"]),
    ] {
        for direction in ["in", "out"] {
            let mut rule = json!({ "action": action, "direction": direction, "match": { "payload": "b" } });
            if action == "reorder" {
                // The datagram waits for the next one, however late that comes.
                rule["delay"] = "1m".into();
            }
            assert_eq!(
                proxy.run_with_rule(rule, 1, || echoes(&proxy, &["a", "b", "d"])),
                expected,
                "{action} {direction}"
            );
        }
    }
}
