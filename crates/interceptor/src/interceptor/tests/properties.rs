//! Property tests that hold for all traffic, and fuzzing of the codecs. Set `PROPTEST_CASES` to run more cases.

use super::InterceptorTestHarness;
use super::samples::{EXCHANGES, TRAFFIC_GENERATORS, TrafficTranscript};
use crate::codecs::CodecOutputBuffers;
use crate::direction::{PerDirection, ProxyStreamDirection};
use crate::protocol::ProxyProtocol;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rng::SeededRng;
use serde_json::{Value, json};

const ACTIONS: [&str; 8] = ["delay", "drop", "duplicate", "reorder", "corrupt", "error", "bogus", "lose-reply"];

fn proptest_config(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |given| given.parse().unwrap());
    ProptestConfig { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Default::default() }
}

fn random_traffic(rng: &mut SeededRng) -> (ProxyProtocol, TrafficTranscript) {
    let (protocol, generator) = TRAFFIC_GENERATORS[rng.below(TRAFFIC_GENERATORS.len() as u64) as usize];
    (protocol, generator(rng))
}

fn random_rule(rng: &mut SeededRng) -> Value {
    let action = ACTIONS[rng.below(ACTIONS.len() as u64) as usize];
    let direction = if action == "lose-reply" || rng.below(2) == 0 { "in" } else { "out" };
    let delay = (action == "delay" || rng.below(4) == 0).then_some("5ms");
    json!({ "name": rng.below(1000).to_string(), "action": action, "direction": direction, "delay": delay, "share": 0.5 })
}

/// Feeds a transcript to the interceptor in random pieces of up to `max_length` bytes.
fn feed_in_pieces(
    harness: &mut InterceptorTestHarness,
    transcript: &TrafficTranscript,
    max_length: u64,
    rng: &mut SeededRng,
) {
    for (direction, bytes) in transcript {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(1 + rng.below(max_length) as usize));
            harness.feed(*direction, piece);
        }
        harness.advance_millis(3);
    }
}

fn sent_bytes(transcript: &TrafficTranscript) -> CodecOutputBuffers {
    PerDirection(ProxyStreamDirection::BOTH.map(|direction| {
        transcript.iter().filter(|(sent_in, _)| *sent_in == direction).flat_map(|(_, bytes)| bytes.clone()).collect()
    }))
}

/// Damages a transcript in one to four random places.
fn mutate(transcript: &mut TrafficTranscript, rng: &mut SeededRng) {
    for _ in 0..1 + rng.below(4) {
        let [one, other] = [(); 2].map(|()| rng.below(transcript.len() as u64) as usize);
        let (donor, bytes) = (transcript[other].1.clone(), &mut transcript[one].1);
        let at = rng.below(bytes.len() as u64) as usize;
        match rng.below(8) {
            _ if bytes.is_empty() => {}
            0 => bytes[at] ^= 1 << rng.below(8),
            1 => bytes[at] = rng.below(256) as u8,
            2 => bytes[at] = rng.below(10) as u8,
            3 => bytes.truncate(at),
            4 => drop(bytes.splice(at..at, donor)),
            5 => drop(bytes.splice(at..=at, [&b"\xff\xff\xff\x7f"[..], b"99999999999", b"-", b""][other % 4].to_vec())),
            6 => *bytes = (0..rng.below(64)).map(|_| rng.below(256) as u8).collect(),
            _ => transcript.swap(one, other),
        }
    }
}

proptest! {
    #![proptest_config(proptest_config(600))]

    #[test]
    fn with_no_rule_matching_the_bytes_out_are_the_bytes_in_however_they_are_split(seed: u64, power in 0..10u64) {
        let mut rng = SeededRng::new(seed, 0);
        let (protocol, transcript) = random_traffic(&mut rng);
        let rule = json!({ "action": "drop", "match": { protocol.match_field_names()[0]: "no such thing" } });
        let mut harness = InterceptorTestHarness::new(protocol, &[rule]);
        feed_in_pieces(&mut harness, &transcript, 1 << power, &mut rng);
        prop_assert_eq!(&harness.output, &sent_bytes(&transcript));
        prop_assert_eq!((harness.traffic.messages, harness.traffic.unparsed_bytes), (2 * EXCHANGES, 0));
    }

    #[test]
    fn what_a_rule_does_is_the_same_however_the_bytes_are_split(seed: u64, power in 0..6u64) {
        let mut rng = SeededRng::new(seed, 0);
        let ((protocol, transcript), mut rule) = (random_traffic(&mut rng), random_rule(&mut rng));
        // The sample's server answers as if it had got each request once.
        if !["delay", "corrupt", "lose-reply"].contains(&rule["action"].as_str().unwrap()) {
            rule["direction"] = "out".into();
        }
        rule["delay"] = (rule["action"] == "delay").then_some("2ms").into();
        let [whole, split] = [1 << 30, 1 << power].map(|max_length| {
            let mut harness = InterceptorTestHarness::new(protocol, std::slice::from_ref(&rule));
            feed_in_pieces(&mut harness, &transcript, max_length, &mut rng);
            harness.end();
            (harness.counts(), harness.output)
        });
        prop_assert_eq!(whole, split, "{}", rule);
    }
}

proptest! {
    #![proptest_config(proptest_config(5000))]

    #[test]
    fn damaged_traffic_passes_untouched(seed: u64, power in 2..10u64) {
        let mut rng = SeededRng::new(seed, 0);
        let (protocol, mut transcript) = random_traffic(&mut rng);
        mutate(&mut transcript, &mut rng);
        let mut harness = InterceptorTestHarness::new(protocol, &[]);
        feed_in_pieces(&mut harness, &transcript, 1 << power, &mut rng);
        harness.end();
        prop_assert_eq!(harness.output, sent_bytes(&transcript));
    }

    #[test]
    fn any_rules_on_damaged_traffic_leave_nothing_held_and_account_for_each_message(seed: u64, power in 2..10u64) {
        let mut rng = SeededRng::new(seed, 0);
        let (protocol, mut transcript) = random_traffic(&mut rng);
        mutate(&mut transcript, &mut rng);
        let mut rules: Vec<_> = (0..rng.below(4)).map(|_| random_rule(&mut rng)).collect();
        rules.push(random_rule(&mut rng));
        rules.last_mut().unwrap()["share"] = 1.into();
        let mut harness = InterceptorTestHarness::new(protocol, &rules);
        feed_in_pieces(&mut harness, &transcript, 1 << power, &mut rng);
        harness.end();
        prop_assert!(ProxyStreamDirection::BOTH.iter().all(|&direction| harness.interceptor.is_drained(direction)));
        drop(harness.interceptor);
        let counts = harness.rules.last().unwrap().counts.get();
        prop_assert_eq!(counts.matched, counts.hits + counts.missed);
    }
}
