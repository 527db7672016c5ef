//! TCP connections and their toxics.

use crate::harness::{Api, Proxy, connect, echo_server, exchange, free_address, serve};
use crate::support::{TestEnvironment, wait_until};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{Rng, SeedableRng};
use serde_json::json;
use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{fs, thread};

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    ChaCha8Rng::seed_from_u64(1).fill_bytes(&mut bytes);
    bytes
}

/// Sends one byte, and returns the result of reading the answer.
fn echo(mut stream: &TcpStream) -> Result<usize, ErrorKind> {
    stream.write_all(b"x").and_then(|()| stream.read(&mut [0])).map_err(|error| error.kind())
}

/// Writes until the other end stops taking more, and returns the number of bytes written.
fn flood(mut stream: &TcpStream, block: &[u8]) -> usize {
    stream.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    let blocks = (0..(1 << 30) / block.len()).take_while(|_| stream.write_all(block).is_ok());
    blocks.count() * block.len()
}

#[test]
fn a_stream_stays_whole_while_toxics_come_and_go() {
    let (env, bytes) = (TestEnvironment::new(), random_bytes(48 << 20));
    let proxy = Proxy::start(&env, "tcp", echo_server());
    let toxics = [
        ("latency", json!({ "latency": 3, "jitter": 2 })),
        ("slicer", json!({ "average_size": 3000, "size_variation": 2999 })),
        ("bandwidth", json!({ "rate": 0 })),
    ];
    thread::scope(|scope| {
        let copies = [(); 2].map(|()| scope.spawn(|| exchange(connect(proxy.address), &bytes).unwrap() == bytes));
        while !copies.iter().all(|copy| copy.is_finished()) {
            for (kind, attributes) in &toxics {
                proxy.add_toxic(kind, attributes.clone());
            }
            for (kind, _) in &toxics {
                proxy.remove_toxic(kind);
            }
            // This waits for no event: it lets some data through without toxics.
            thread::sleep(Duration::from_millis(3));
        }
        assert!(copies.into_iter().all(|copy| copy.join().unwrap()));
    });
}

#[test]
fn a_reply_still_comes_after_the_client_has_closed_its_half() {
    let env = TestEnvironment::new();
    let counter = serve(|mut stream| io::read_to_string(&stream).and_then(|text| write!(stream, "{}", text.len())));
    let proxy = Proxy::start(&env, "tcp", counter);
    assert_eq!(exchange(connect(proxy.address), b"four").unwrap(), b"4");
    proxy.add_toxic("latency", json!({ "latency": 100 }));
    let start = Instant::now();
    assert_eq!(exchange(connect(proxy.address), b"four").unwrap(), b"4");
    assert!(start.elapsed() >= Duration::from_millis(100));
}

#[test]
fn toxics_and_disabling_reach_connections_that_are_open() {
    let env = TestEnvironment::new();
    let proxy = Proxy::start(&env, "tcp", echo_server());
    let after = |change: &dyn Fn()| {
        proxy.api.call("POST /reset", json!({}));
        let stream = connect(proxy.address);
        assert_eq!(echo(&stream), Ok(1));
        change();
        echo(&stream)
    };
    assert_eq!(after(&|| proxy.add_toxic("reset_peer", json!({}))), Err(ErrorKind::ConnectionReset));
    assert_eq!(after(&|| proxy.add_toxic("timeout", json!({ "timeout": 200 }))), Ok(0));
    assert_eq!(after(&|| proxy.add_toxic("limit_data", json!({}))), Ok(0));
    assert_eq!(after(&|| proxy.add_toxic("slicer", json!({}))), Ok(1));
    assert_ne!(after(&|| drop(proxy.api.call("PATCH /proxies/p", json!({ "enabled": false })))), Ok(1));
    let harmless = |kind| {
        proxy.api.call("POST /proxies/p/toxics", json!({ "name": kind, "type": kind, "toxicity": 0 }));
        proxy.remove_toxic(kind);
    };
    assert_eq!(after(&|| ["timeout", "reset_peer"].into_iter().for_each(harmless)), Ok(1));
}

#[test]
fn the_seed_decides_which_connections_get_a_toxic() {
    let (env, upstream) = (TestEnvironment::new(), echo_server());
    let [first, again, other] = [1, 1, 2].map(|seed| {
        let proxy = Api::start(&env, &format!("--seed {seed}")).proxy("tcp", upstream);
        proxy.api.call("POST /proxies/p/toxics", json!({ "type": "reset_peer", "toxicity": 0.3 }));
        (0..200).filter(|_| echo(&connect(proxy.address)).is_err()).collect::<Vec<_>>()
    });
    assert!(first == again && first != other && (40..80).contains(&first.len()), "{first:?}\n{again:?}\n{other:?}");
}

#[test]
fn a_reset_by_the_server_is_passed_on_and_an_unreachable_server_closes_the_client() {
    let env = TestEnvironment::new();
    // Closing a socket that has an unread byte resets the connection.
    let proxy = Proxy::start(&env, "tcp", serve(|stream| stream.peek(&mut [0]).map(drop)));
    assert_eq!(echo(&connect(proxy.address)), Err(ErrorKind::ConnectionReset));
    proxy.api.call("PATCH /proxies/p", json!({ "upstream": free_address() }));
    assert_eq!(connect(proxy.address).read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_stalled_reader_stops_the_sender_while_memory_stays_bounded_and_the_api_answers() {
    let env = TestEnvironment::new();
    let proxy = Proxy::start(&env, "tcp", echo_server());
    for kind in ["noop", "latency", "bandwidth", "slicer"] {
        let stream = connect(proxy.address);
        proxy.add_toxic(kind, if kind == "latency" { json!({ "latency": 100 }) } else { json!({}) });
        assert!(flood(&stream, &[0; 1 << 16]) < 100 << 20, "{kind}");
        proxy.remove_toxic(kind);
        assert_eq!(echo(&connect(proxy.address)), Ok(1));
    }
    assert!(proxy.peak_memory_kb() < 60_000, "{} kB", proxy.peak_memory_kb());
}

#[test]
fn neither_delayed_messages_nor_unread_errors_grow_without_bound() {
    let (env, requests) = (TestEnvironment::new(), "GET / HTTP/1.1\r\n\r\n".repeat(1000));
    let proxy = Proxy::start(&env, "http", echo_server());
    for rule in [json!({ "action": "delay", "delay": "1h" }), json!({ "action": "error", "text": "x".repeat(200) })] {
        proxy.set_rule(rule);
        assert!(flood(&connect(proxy.address), requests.as_bytes()) < 100 << 20);
    }
    assert!(proxy.peak_memory_kb() < 150_000, "{} kB", proxy.peak_memory_kb());
}

#[test]
fn connections_that_have_ended_leave_no_descriptors() {
    let env = TestEnvironment::new();
    let proxy = Proxy::start(&env, "redis", echo_server());
    let descriptors = || fs::read_dir(format!("/proc/{}/fd", proxy.api.process.id())).unwrap().count();
    let before = descriptors();
    proxy.add_toxic("latency", json!({ "latency": 5 }));
    for sent in ["", "PING\n", "*2\r\n$3", "\0"].repeat(50) {
        connect(proxy.address).write_all(sent.as_bytes()).unwrap();
    }
    wait_until("all are closed", || proxy.traffic("connections") == 200 && descriptors() <= before);
}
