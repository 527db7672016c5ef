//! Tests of the exact bytes and timing of each action. Tests with real clients and servers are in the `faultload`
//! crate.

use super::InterceptorTestHarness;
use super::samples::{PG_STARTUP, http2_frame, postgres_message};
use crate::direction::ProxyStreamDirection::{In, Out};
use crate::protocol::ProxyProtocol::{Http, Postgres, Redis};
use serde_json::json;

#[test]
fn a_delay_holds_a_message_and_those_behind_it_for_just_that_long() {
    let mut harness =
        InterceptorTestHarness::new(Redis, &[json!({ "action": "delay", "delay": "50ms", "match": { "key": "b*" } })]);
    harness.feed(In, "GET a\nGET bb\nGET c\n");
    harness.advance_millis(49);
    assert_eq!(harness.take_text(In), "GET a\n");
    harness.advance_millis(1);
    assert_eq!((harness.take_text(In), harness.counts()), ("GET bb\nGET c\n".into(), [1, 1, 0]));
}

#[test]
fn removing_a_rule_lets_go_of_what_it_holds() {
    for action in ["delay", "reorder"] {
        let mut harness = InterceptorTestHarness::new(Redis, &[json!({ "action": action, "delay": "1h" })]);
        harness.feed(In, "GET a\n");
        harness.advance_millis(1000);
        assert_eq!(harness.take_text(In), "");
        harness.rules[0].is_removed.set(true);
        harness.advance_millis(0);
        assert_eq!(harness.take_text(In), "GET a\n");
    }
}

#[test]
fn rules_choose_by_count_share_and_peer() {
    let dropped = |mut rule: serde_json::Value| {
        rule["action"] = "drop".into();
        let mut harness = InterceptorTestHarness::new(Redis, &[rule]);
        let is_dropped = |_: &u32| {
            harness.feed(In, "PING\n");
            harness.take_output(In).is_empty()
        };
        (1..=1000).filter(is_dropped).collect::<Vec<_>>()
    };
    assert_eq!(dropped(json!({ "nth": 3 })), [3]);
    assert_eq!(dropped(json!({ "first": 2, "peers": ["127.0.0.0/8"] })), [1, 2]);
    assert_eq!(dropped(json!({ "peers": ["127.0.0.2"] })), [0; 0]);
    assert_eq!(dropped(json!({ "match": { "command": "pin" } })), [0; 0]);
    assert!((200..300).contains(&dropped(json!({ "share": "25%", "match": { "command": "ping" } })).len()));
}

#[test]
fn reordered_requests_get_their_own_replies_and_one_that_nothing_overtakes_is_a_miss() {
    let mut harness = InterceptorTestHarness::new(Redis, &[json!({ "action": "reorder" })]);
    harness.feed(In, "GET a\nGET b\nGET c\n");
    assert_eq!(harness.take_text(In), "GET b\nGET a\n");
    harness.feed(Out, "+b\r\n+a\r\n");
    assert_eq!(harness.take_text(Out), "+a\r\n+b\r\n");
    harness.advance_millis(1000);
    assert_eq!((harness.take_text(In), harness.counts()), ("GET c\n".into(), [3, 2, 1]));
}

#[test]
fn a_message_with_nothing_to_corrupt_is_a_miss() {
    let mut harness = InterceptorTestHarness::new(Redis, &[json!({ "action": "corrupt", "direction": "out" })]);
    harness.feed(In, "GET a\nINCR b\n");
    harness.feed(Out, "$-1\r\n:40\r\n");
    assert_eq!((harness.take_text(Out), harness.counts()), ("$-1\r\n:41\r\n".into(), [2, 1, 1]));
}

#[test]
fn a_duplicate_that_the_server_would_never_read_is_a_miss() {
    let mut harness = InterceptorTestHarness::new(Http, &[json!({ "action": "duplicate" })]);
    let request = "GET / HTTP/1.0\r\n\r\n";
    harness.feed(In, request);
    assert_eq!((harness.take_text(In), harness.counts()), (request.into(), [1, 0, 1]));
}

#[test]
fn published_messages_can_be_matched_and_do_not_upset_the_pairing() {
    let rule = json!({ "action": "drop", "direction": "out", "match": { "command": "message", "key": "b" } });
    let mut harness =
        InterceptorTestHarness::new(Redis, &[rule, json!({ "action": "lose-reply", "match": { "command": "PING" } })]);
    let push = |kind: &str, channel| format!("*3\r\n${}\r\n{kind}\r\n$1\r\n{channel}\r\n:1\r\n", kind.len());
    let kept = push("subscribe", "a") + &push("subscribe", "b") + &push("message", "a");
    harness.feed(In, "SUBSCRIBE a b\nPING\n");
    harness.feed(Out, format!("{kept}{}*2\r\n$4\r\npong\r\n$0\r\n\r\n", push("message", "b")));
    assert_eq!(harness.take_text(Out), kept);
}

#[test]
fn an_http_error_waits_its_turn_among_pipelined_replies() {
    let mut harness =
        InterceptorTestHarness::new(Http, &[json!({ "action": "error", "code": 429, "match": { "path": "/b" } })]);
    harness.feed(In, "GET /a HTTP/1.1\r\n\r\nHEAD /b?x HTTP/1.1\r\n\r\nGET /c HTTP/1.1\r\n\r\n");
    assert_eq!(harness.take_text(In), "GET /a HTTP/1.1\r\n\r\nGET /c HTTP/1.1\r\n\r\n");
    assert_eq!(harness.take_text(Out), "");
    harness.feed(Out, "HTTP/1.1 204 A\r\n\r\nHTTP/1.1 204 C\r\n\r\n");
    let error = "HTTP/1.1 429 Too Many Requests\r\nContent-Type: text/plain\r\nContent-Length: 22\r\n\r\n";
    assert_eq!(harness.take_text(Out), format!("HTTP/1.1 204 A\r\n\r\n{error}HTTP/1.1 204 C\r\n\r\n"));
}

#[test]
fn a_tunnel_and_a_start_that_never_becomes_a_message_pass_and_are_counted() {
    let mut harness = InterceptorTestHarness::new(Http, &[json!({ "action": "drop", "nth": 2 })]);
    harness.feed(In, "GET / HTTP/1.1\r\nUpgrade: websocket\r\n\r\n");
    harness.feed(Out, "HTTP/1.1 101 Go\r\n\r\n");
    harness.take_output(In);
    harness.feed(In, "GET / HTTP/1.1\r\n\r\n");
    assert_eq!((harness.take_text(In), harness.traffic.unparsed_bytes), ("GET / HTTP/1.1\r\n\r\n".into(), 18));

    let mut harness = InterceptorTestHarness::new(Http, &[]);
    harness.feed(In, "hello");
    harness.advance_millis(1000);
    assert_eq!((harness.take_text(In), harness.traffic.unparsed_connections), ("hello".into(), 1));
}

#[test]
fn an_http2_error_comes_after_the_settings_and_gives_the_window_back() {
    let mut harness = InterceptorTestHarness::new(Http, &[json!({ "action": "error" })]);
    harness.feed(In, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    harness.take_output(In);
    harness.feed(
        In,
        [http2_frame(1, 4, 1, &[0x83, 0x84]), http2_frame(0, 1, 1, b"abc"), http2_frame(3, 0, 1, &[0; 4])].concat(),
    );
    assert_eq!(harness.output, Default::default());
    harness.feed(Out, http2_frame(4, 0, 0, &[]));
    let error = http2_frame(1, 5, 1, b"\x20\0\x07:status\x03503");
    assert_eq!(
        harness.take_output(Out),
        [http2_frame(4, 0, 0, &[]), error, http2_frame(8, 0, 0, &[0, 0, 0, 3])].concat()
    );
}

#[test]
fn the_credit_for_a_duplicated_http2_body_is_kept_from_the_client() {
    let mut harness = InterceptorTestHarness::new(Http, &[json!({ "action": "duplicate" })]);
    harness.feed(In, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n");
    harness.feed(In, [http2_frame(1, 4, 1, &[0x83, 0x84]), http2_frame(0, 1, 1, b"abc")].concat());
    assert!(harness.take_output(In).ends_with(&http2_frame(0, 1, 3, b"abc")));
    harness.feed(Out, http2_frame(8, 0, 0, &[0, 0, 0, 6]));
    assert_eq!(harness.take_output(Out), http2_frame(8, 0, 0, &[0, 0, 0, 3]));
}

#[test]
fn postgres_replies_stay_paired_when_the_server_skips_part_of_a_pipeline() {
    let mut harness = InterceptorTestHarness::new(
        Postgres,
        &[json!({ "action": "lose-reply", "match": { "statement": "select 3" } })],
    );
    let run = |n| {
        [
            postgres_message(b'P', format!("\0SELECT {n}\0\0\0").as_bytes()),
            postgres_message(b'B', &[0; 8]),
            postgres_message(b'E', &[0; 5]),
        ]
        .concat()
    };
    let (sync, ready) = (postgres_message(b'S', b""), postgres_message(b'Z', b"I"));
    harness.feed(In, [PG_STARTUP, &run(1), &run(2), &sync, &run(3), &sync].concat());
    let kept = [&*ready, &postgres_message(b'E', b"\0"), &ready].concat();
    harness.feed(Out, [&*kept, &postgres_message(b'C', b"\0"), &ready].concat());
    assert_eq!((harness.take_output(Out), harness.counts()), (kept, [1, 1, 0]));
}
