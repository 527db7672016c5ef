//! Tests of the parts of MySQL's protocol that its command-line client does not use.

use super::InterceptorTestHarness;
use super::samples::{MYSQL_OK, mysql_login, mysql_packets};
use crate::direction::ProxyStreamDirection::{In, Out};
use crate::protocol::ProxyProtocol::Mysql;
use serde_json::{Value, json};

const EOF: &[u8] = b"\xfe\0\0\x02\0";
const INTEGER_COLUMN: &[u8] = b"\x03def\0\0\0\x01a\0\x0c\x3f\0\x04\0\0\0\x01\0\0\0\0\0";

/// Logs in, and prepares statement 5, which has one parameter and one column.
fn start(capabilities: u64, rule: Value) -> InterceptorTestHarness {
    let mut harness = InterceptorTestHarness::new(Mysql, &[rule]);
    for (direction, bytes) in mysql_login(capabilities) {
        harness.feed(direction, bytes);
    }
    harness.feed(In, mysql_packets(0, &[b"\x16/* a */ SELECT ?"]));
    harness.feed(Out, mysql_packets(1, &[b"\0\x05\0\0\0\x01\0\x01\0\0\0\0", INTEGER_COLUMN, EOF, INTEGER_COLUMN, EOF]));
    harness.output = Default::default();
    harness
}

fn execution(parameters: &[u8]) -> Vec<u8> {
    mysql_packets(0, &[&[b"\x17\x05\0\0\0\0\x01\0\0\0\0", parameters].concat()])
}

#[test]
fn the_types_of_a_failed_execution_reach_the_server_with_the_next() {
    let rule = json!({ "action": "error", "code": 1205, "nth": 1, "match": { "statement": "SELECT ?" } });
    let mut harness = start(0, rule);
    harness.feed(In, execution(b"\x01\x01\0\x07"));
    assert_eq!(harness.take_output(In), mysql_packets(0, &[b"\x0e"]));
    harness.feed(Out, mysql_packets(1, &[MYSQL_OK]));
    assert_eq!(harness.take_output(Out), mysql_packets(1, &[b"\xff\xb5\x04#HY000injected by faultload"]));
    harness.feed(In, [execution(b"\0\x08"), execution(b"\0\x09")].concat());
    assert_eq!(harness.take_output(In), [execution(b"\x01\x01\0\x08"), execution(b"\0\x09")].concat());
}

#[test]
fn a_binary_value_is_corrupted_by_the_types_that_were_declared_earlier() {
    let mut harness = start(0, json!({ "action": "corrupt" }));
    harness.feed(In, [execution(b"\x01\x01\0\x06"), execution(b"\0\x08")].concat());
    assert_eq!(harness.take_output(In), [execution(b"\x01\x01\0\x07"), execution(b"\0\x09")].concat());

    let mut harness = start(1 << 36, json!({ "action": "corrupt", "direction": "out" }));
    let without_metadata = |value| mysql_packets(1, &[b"\x01\0", EOF, &[0, 0, value], EOF]);
    harness.feed(In, execution(b"\x01\x01\0\x06"));
    harness.feed(Out, without_metadata(6));
    assert_eq!(harness.take_output(Out), without_metadata(7));
}

#[test]
fn data_that_is_sent_ahead_of_an_execution_is_neither_kept_after_an_error_nor_missed_by_a_duplicate() {
    let data = mysql_packets(0, &[b"\x18\x05\0\0\0\0\0abc"]);
    let request = [data.clone(), execution(b"\x01\xfc\0")].concat();
    let mut harness = start(0, json!({ "action": "duplicate" }));
    harness.feed(In, &request);
    assert_eq!((harness.take_output(In), harness.counts()), (request.clone(), [1, 0, 1]));

    let mut harness = start(0, json!({ "action": "error" }));
    harness.feed(In, &request);
    let instead = [data, mysql_packets(0, &[b"\x1a\x05\0\0\0"]), mysql_packets(0, &[b"\x03ROLLBACK"])];
    assert_eq!(harness.take_output(In), instead.concat());
}

#[test]
fn replies_stay_paired_across_a_cursor_and_a_long_file() {
    let mut harness = start(0, json!({ "action": "lose-reply", "match": { "statement": "DO 1" } }));
    let file = [vec![&b"\x03DO 1"[..]; 300], vec![b""]].concat();
    for (request, reply) in [
        (execution(b"\x01\x01\0\x06"), mysql_packets(1, &[b"\x01", INTEGER_COLUMN, b"\xfe\0\0\x42\0"])),
        (mysql_packets(0, &[b"\x1c\x05\0\0\0\x01\0\0\0"]), mysql_packets(1, &[b"\0\0\x06", EOF])),
        (mysql_packets(0, &[b"\x03LOAD DATA LOCAL INFILE 'f'"]), mysql_packets(1, &[b"\xfbf"])),
        (mysql_packets(2, &file), mysql_packets(47, &[MYSQL_OK])),
    ] {
        harness.feed(In, request);
        harness.feed(Out, &reply);
        assert_eq!(harness.take_output(Out), reply);
    }
    harness.feed(In, mysql_packets(0, &[b"\x03DO 1"]));
    harness.feed(Out, mysql_packets(1, &[MYSQL_OK]));
    assert_eq!((harness.take_output(Out), harness.counts()), (vec![], [1, 1, 0]));
}
