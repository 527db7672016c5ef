//! Tests of how Redis's published messages are told from its replies.

use super::InterceptorTestHarness;
use crate::direction::ProxyStreamDirection::{In, Out};
use crate::protocol::ProxyProtocol::Redis;
use serde_json::json;

/// Encodes an array, or with `kind` set to `>` a push. A word that is a number becomes an integer.
fn array(kind: char, words: &str) -> String {
    let encode = |word: &str| match word.parse::<u32>() {
        Ok(number) => format!(":{number}\r\n"),
        Err(_) => format!("${}\r\n{word}\r\n", word.len()),
    };
    format!("{kind}{}\r\n{}", words.split(' ').count(), words.split(' ').map(encode).collect::<String>())
}

#[test]
fn a_reply_that_looks_like_a_published_message_is_paired_with_its_command() {
    let arrays = |kind, all: &[&str]| all.iter().map(|words| array(kind, words)).collect::<String>();
    for (commands, replies) in [
        ("SUBSCRIBE a\nUNSUBSCRIBE\n", arrays('*', &["subscribe a 1", "message a x", "unsubscribe a 0"])),
        ("SUBSCRIBE a\nUNSUBSCRIBE a b\n", arrays('*', &["subscribe a 1", "unsubscribe a 0", "unsubscribe b 0"])),
        (
            "SUBSCRIBE a b\nPSUBSCRIBE c\nUNSUBSCRIBE\nPUNSUBSCRIBE\n",
            arrays('*', &["subscribe a 1", "subscribe b 2", "psubscribe c 3", "unsubscribe a 2", "unsubscribe b 1"])
                + &arrays('*', &["pmessage c c x", "punsubscribe c 0"]),
        ),
        ("SSUBSCRIBE a\n", arrays('*', &["ssubscribe a 1", "smessage a x", "sunsubscribe a 0"])),
        ("UNSUBSCRIBE\n", "*3\r\n$11\r\nunsubscribe\r\n$-1\r\n:0\r\n".into()),
        ("SUBSCRIBE a\nRESET\n", array('*', "subscribe a 1") + "+RESET\r\n"),
        ("SUBSCRIBE a\n", "-NOPERM no\r\n".into()),
        ("HELLO 3\nSUBSCRIBE a\n", "%0\r\n".to_owned() + &arrays('>', &["subscribe a 1", "message a x"])),
    ] {
        for lookalike in ["message a x", "subscribe a 1"] {
            let rule = json!({ "action": "lose-reply", "match": { "command": "SET" } });
            let mut harness = InterceptorTestHarness::new(Redis, &[rule]);
            harness.feed(In, format!("{commands}LRANGE l 0 -1\nSET k v\nINCR n\n"));
            let before = replies.clone() + &array('*', lookalike);
            for byte in format!("{before}+OK\r\n:1\r\n").bytes() {
                harness.feed(Out, [byte]);
            }
            assert_eq!(harness.take_text(Out), before + ":1\r\n", "{commands}");
        }
    }
}

#[test]
fn a_rule_on_a_channel_corrupts_the_content_for_every_kind_of_subscriber() {
    for kind in ['*', '>'] {
        for (command, message) in [("subscribe", "message"), ("ssubscribe", "smessage"), ("psubscribe", "pmessage n*")]
        {
            let matching = json!({ "command": "message", "key": "news" });
            let rule = json!({ "action": "corrupt", "direction": "out", "match": matching });
            let mut harness = InterceptorTestHarness::new(Redis, &[rule]);
            let traffic = |content: &str| {
                [format!("{command} a 1"), format!("{message} nothing b"), format!("{message} news {content}")]
                    .map(|words| array(kind, &words))
                    .concat()
            };
            harness.feed(In, format!("{command} a\n"));
            harness.feed(Out, traffic("b"));
            assert_eq!(harness.take_text(Out), traffic("c"));
        }
    }
}

#[test]
fn all_confirmations_of_a_duplicated_subscription_are_hidden() {
    let mut harness = InterceptorTestHarness::new(Redis, &[json!({ "action": "duplicate" })]);
    harness.feed(In, array('*', "SUBSCRIBE a b"));
    let confirmations = array('*', "subscribe a 1") + &array('*', "subscribe b 2");
    harness.feed(Out, confirmations.repeat(2));
    assert_eq!(harness.take_text(Out), confirmations);
}
