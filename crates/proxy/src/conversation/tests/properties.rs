//! What holds for all traffic, and the fuzzing of the codecs. `PROPTEST_CASES` lengthens it.

use super::Bench;
use super::samples::{EXCHANGES, SAMPLERS, Turns};
use crate::codecs::{Output, Protocol};
use crate::way::{Way, Ways};
use dice::Dice;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

const ACTIONS: [&str; 8] = ["delay", "drop", "duplicate", "reorder", "corrupt", "error", "bogus", "lose-reply"];

fn config(cases: u32) -> ProptestConfig {
    let cases = std::env::var("PROPTEST_CASES").map_or(cases, |given| given.parse().unwrap());
    ProptestConfig { rng_seed: RngSeed::Fixed(1), cases, failure_persistence: None, ..Default::default() }
}

fn sample(dice: &mut Dice) -> (Protocol, Turns) {
    let (protocol, sampler) = SAMPLERS[dice.below(SAMPLERS.len() as u64) as usize];
    (protocol, sampler(dice))
}

fn any_rule(dice: &mut Dice) -> Value {
    let action = ACTIONS[dice.below(ACTIONS.len() as u64) as usize];
    let direction = if action == "lose-reply" || dice.below(2) == 0 { "in" } else { "out" };
    let delay = (action == "delay" || dice.below(4) == 0).then_some("5ms");
    json!({ "name": dice.below(1000).to_string(), "action": action, "direction": direction, "delay": delay, "share": 0.5 })
}

/// In pieces of up to `longest` bytes.
fn play(bench: &mut Bench, turns: &Turns, longest: u64, dice: &mut Dice) {
    for (way, bytes) in turns {
        let mut rest = &bytes[..];
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(1 + dice.below(longest) as usize));
            bench.feed(*way, piece);
        }
        bench.wait(3);
    }
}

fn sent(turns: &Turns) -> Output {
    Ways(Way::BOTH.map(|way| turns.iter().filter(|(own, _)| *own == way).flat_map(|(_, it)| it.clone()).collect()))
}

fn mutate(turns: &mut Turns, dice: &mut Dice) {
    for _ in 0..1 + dice.below(4) {
        let [one, other] = [(); 2].map(|()| dice.below(turns.len() as u64) as usize);
        let (donor, bytes) = (turns[other].1.clone(), &mut turns[one].1);
        let at = dice.below(bytes.len() as u64) as usize;
        match dice.below(8) {
            _ if bytes.is_empty() => {}
            0 => bytes[at] ^= 1 << dice.below(8),
            1 => bytes[at] = dice.below(256) as u8,
            2 => bytes[at] = dice.below(10) as u8,
            3 => bytes.truncate(at),
            4 => drop(bytes.splice(at..at, donor)),
            5 => drop(bytes.splice(at..=at, [&b"\xff\xff\xff\x7f"[..], b"99999999999", b"-", b""][other % 4].to_vec())),
            6 => *bytes = (0..dice.below(64)).map(|_| dice.below(256) as u8).collect(),
            _ => turns.swap(one, other),
        }
    }
}

proptest! {
    #![proptest_config(config(600))]

    #[test]
    fn with_no_rule_matching_the_bytes_out_are_the_bytes_in_however_they_are_split(seed: u64, power in 0..10u64) {
        let mut dice = Dice::new(seed, 0);
        let (protocol, turns) = sample(&mut dice);
        let rule = json!({ "action": "drop", "match": { protocol.fields()[0]: "no such thing" } });
        let mut bench = Bench::new(protocol, &[rule]);
        play(&mut bench, &turns, 1 << power, &mut dice);
        prop_assert_eq!(&bench.output, &sent(&turns));
        prop_assert_eq!((bench.traffic.messages, bench.traffic.unparsed_bytes), (2 * EXCHANGES, 0));
    }

    #[test]
    fn what_a_rule_does_is_the_same_however_the_bytes_are_split(seed: u64, power in 0..6u64) {
        let mut dice = Dice::new(seed, 0);
        let ((protocol, turns), mut rule) = (sample(&mut dice), any_rule(&mut dice));
        // The sample's server answers as if it had got each request once.
        if !["delay", "corrupt", "lose-reply"].contains(&rule["action"].as_str().unwrap()) {
            rule["direction"] = "out".into();
        }
        rule["delay"] = (rule["action"] == "delay").then_some("2ms").into();
        let [whole, split] = [1 << 30, 1 << power].map(|longest| {
            let mut bench = Bench::new(protocol, std::slice::from_ref(&rule));
            play(&mut bench, &turns, longest, &mut dice);
            bench.end();
            (bench.counts(), bench.output)
        });
        prop_assert_eq!(whole, split, "{}", rule);
    }
}

proptest! {
    #![proptest_config(config(5000))]

    #[test]
    fn damaged_traffic_passes_untouched(seed: u64, power in 2..10u64) {
        let mut dice = Dice::new(seed, 0);
        let (protocol, mut turns) = sample(&mut dice);
        mutate(&mut turns, &mut dice);
        let mut bench = Bench::new(protocol, &[]);
        play(&mut bench, &turns, 1 << power, &mut dice);
        bench.end();
        prop_assert_eq!(bench.output, sent(&turns));
    }

    #[test]
    fn any_rules_on_damaged_traffic_leave_nothing_held_and_account_for_each_message(seed: u64, power in 2..10u64) {
        let mut dice = Dice::new(seed, 0);
        let (protocol, mut turns) = sample(&mut dice);
        mutate(&mut turns, &mut dice);
        let mut rules: Vec<_> = (0..dice.below(4)).map(|_| any_rule(&mut dice)).collect();
        rules.push(any_rule(&mut dice));
        rules.last_mut().unwrap()["share"] = 1.into();
        let mut bench = Bench::new(protocol, &rules);
        play(&mut bench, &turns, 1 << power, &mut dice);
        bench.end();
        prop_assert!(Way::BOTH.iter().all(|&way| bench.conversation.is_drained(way)));
        drop(bench.conversation);
        let counts = bench.rules.last().unwrap().counts.get();
        prop_assert_eq!(counts.matched, counts.hits + counts.missed);
    }
}
