//! Plays whole runs of correct and broken servers through the check of bodies.

use crate::difference::ParsedBody;
use crate::{BodyBaseline, BodyCheckConclusion, BodyObservation, FaultTimes};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::time::{Duration, UNIX_EPOCH};
use tokio::time::Instant;

/// The number of the first answer during the run, and of the first after its fault. An answer takes 50 ms.
const RUN_START: u64 = 24;
const FAULT: u64 = 60;
const RUN_END: u64 = 200;

#[derive(Debug, PartialEq)]
enum Outcome {
    Pass,
    Inconclusive,
    Fail,
}

/// Judges a server whose answer is a function of its number and of whether the fault has happened.
fn judge(server: impl Fn(u64, bool) -> String) -> Outcome {
    let samples = (0..RUN_START).map(|number| server(number, false).into()).collect();
    let mut baseline = BodyBaseline::learn(samples, ["web1".into(), "web2".into()].into());
    let origin = Instant::now();
    let at = |number: u64, offset_ms: u64| origin + Duration::from_millis(50 * number + offset_ms);
    let mut is_wrong = false;
    for request in RUN_START..RUN_END {
        let (body, is_before_faults) = (server(request, request >= FAULT), request < FAULT);
        let period = at(request, 10)..at(request, 20);
        is_wrong |=
            baseline.check(&BodyObservation { body: body.as_bytes(), request, period, is_before_faults }).is_err();
    }
    let conclusion = BodyCheckConclusion::new(&[(0, &baseline)], &FaultTimes(vec![at(FAULT, 0)]));
    if is_wrong || !conclusion.wrong_answers.is_empty() {
        Outcome::Fail
    } else if conclusion.note_on_unchecked_parts("/").is_some() {
        Outcome::Inconclusive
    } else {
        Outcome::Pass
    }
}

fn random(number: u64) -> u64 {
    rng::SeededRng::new(7, number).below(u64::MAX)
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap().as_secs()
}

/// Parts of a body that vary on a correct server, each with a name.
fn harmless_parts(number: u64, is_hurt: bool) -> Vec<(&'static str, String)> {
    let either = |before: &str, after: &str| if is_hurt { after } else { before }.to_owned();
    let year = 1970 + now() / 31_556_952;
    vec![
        ("a", number.to_string()),
        ("b", format!("\"{:08x}-{:04x}\"", random(number) as u32, random(number) >> 48)),
        ("c", (now() / 4 + u64::from(is_hurt)).to_string()),
        ("d", (number / 90).to_string()),
        ("e", (if is_hurt { 0 } else { number / 30 }).to_string()),
        ("f", either("\"12:59\"", "\"13:00\"")),
        ("g", either(&format!("\"{year}-06-30\""), &format!("\"{year}-07-01\""))),
        ("h", either("\"Sat, 31 May 23:59:59 GMT\"", "\"Sun, 1 Jun 00:00:00 GMT\"")),
        ("i", either("\"59 seconds\"", "\"1 minute, 2 seconds\"")),
        ("j", format!("\"web{}\"", 1 + number % 2)),
        ("k", format!("\"{}\"", vec![format!("{:x}", random(number)); 1 + number as usize % 3].join(" "))),
        ("uptime_seconds", either("3", "0")),
        ("pid", either("17", "31")),
        ("took_ms", (number % 2).to_string()),
    ]
}

#[test]
fn a_part_that_varies_raises_no_alarm_and_the_rest_is_still_checked() {
    let layouts =
        ["{\"balance\": BALANCE, \"NAME\": VALUE}", "<p>Balance: <b>BALANCE</b></p><p>NAME: <b>VALUE</b></p>\n"];
    for layout in layouts {
        for part in 0..harmless_parts(0, false).len() {
            for (later_balance, expected) in [("100", Outcome::Pass), ("0", Outcome::Fail), ("101", Outcome::Fail)] {
                let server = |number, is_hurt| {
                    let (name, value) = &harmless_parts(number, is_hurt)[part];
                    let balance = if is_hurt { later_balance } else { "100" };
                    layout.replace("BALANCE", balance).replace("NAME", name).replace("VALUE", value)
                };
                assert_eq!(judge(server), expected, "{}", server(RUN_END, true));
            }
        }
    }
}

#[test]
fn a_body_that_loses_its_form_or_its_data_is_wrong() {
    let healthy =
        |number: u64| format!("{{\"n\": {number}, \"born\": \"1990-01-02\", \"items\": [1, 2], \"count\": 2}}");
    let breakages = [
        ("\"n\": ", "\"m\": "),
        ("1990", "1991"),
        ("[1, 2]", "[1]"),
        ("[1, 2]", "[2, 1]"),
        ("t\": 2", "t\": 0"),
        ("}", ""),
    ];
    for (from, to) in breakages {
        let server = |number, is_hurt| if is_hurt { healthy(number).replace(from, to) } else { healthy(number) };
        assert_eq!(judge(server), Outcome::Fail, "{from} to {to}");
    }
    let padded =
        |number: u64, is_hurt| if is_hurt { String::new() } else { "ok".to_owned() + &" ".repeat(number as usize % 5) };
    assert_eq!(judge(padded), Outcome::Fail);
    assert_eq!(
        judge(|number, is_hurt| format!("hits {}", if is_hurt { "NaN".into() } else { number.to_string() })),
        Outcome::Fail
    );
    assert_eq!(judge(|_, is_hurt| if is_hurt { "a  b" } else { "a b" }.into()), Outcome::Fail);
}

#[test]
fn a_value_that_goes_up_is_not_always_a_counter() {
    let balance = |value: fn(u64) -> u64| {
        judge(|number, is_hurt| format!("balance {}", if is_hurt { value(number) } else { 100 }))
    };
    assert_eq!(balance(|number| 100 + u64::from(number % 20 == 15)), Outcome::Fail, "it comes back down");
    assert_eq!(balance(|number| 100 + number), Outcome::Fail, "it was steady until the fault");
    assert_eq!(balance(|number| if number > 150 { 7000 } else { 100 }), Outcome::Fail, "it jumps once");
}

#[test]
fn a_body_that_cannot_be_learnt_never_passes() {
    let balance = |is_wrong: fn(u64) -> bool| {
        judge(|number, _| format!("{{\"user\": \"ann\", \"balance\": {}}}", if is_wrong(number) { 0 } else { 100 }))
    };
    assert_eq!(balance(|number| number % 2 == 0), Outcome::Inconclusive);
    assert_eq!(balance(|number| number % 40 == 30), Outcome::Inconclusive);
    assert_eq!(judge(|number, _| format!("{:x}", random(number))), Outcome::Inconclusive);
    assert_eq!(judge(|number, _| if number % 3 == 0 { "" } else { "hello" }.into()), Outcome::Inconclusive);
    assert_eq!(judge(|number, _| format!("{:?}", vec![1; number as usize % 3])), Outcome::Inconclusive);
    let flaky_and_broken = |number: u64, is_hurt: bool| format!("{{\"a\": {}, \"ok\": {}}}", number % 2, !is_hurt);
    assert_eq!(judge(flaky_and_broken), Outcome::Fail);
}

#[test]
fn the_order_of_fields_never_matters_and_that_of_elements_only_if_it_was_steady() {
    assert_eq!(
        judge(|_, is_hurt| if is_hurt { "{\"b\":2,\"a\":1}" } else { "{\"a\":1,\"b\":2}" }.into()),
        Outcome::Pass
    );
    assert_eq!(judge(|number, _| if number % 2 == 0 { "[1,2]" } else { "[2,1]" }.into()), Outcome::Pass);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_bodies_can_be_compared_and_each_equals_itself(
        bodies in prop::collection::vec(r#"([0-9:., <>"\[\]{}\né]|s|min|May|time){0,14}"#, 2..6)
    ) {
        let parsed = ParsedBody::parse(bodies[0].as_bytes());
        prop_assert!(parsed.differences(&parsed, &[]).is_empty());
        judge(|number, _| bodies[number as usize % bodies.len()].clone());
    }
}
