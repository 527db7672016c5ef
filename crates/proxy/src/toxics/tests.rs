//! Tests of when each toxic releases its bytes, on a simulated clock.

use super::ToxicKind::*;
use super::{ToxicChain, ToxicConfig, ToxicKind, ToxicSelectionKey, ToxicStreamEvent};
use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

const KEY: ToxicSelectionKey =
    ToxicSelectionKey { seed: 1, connection_number: 1, peer: IpAddr::V4(Ipv4Addr::LOCALHOST) };

fn toxic(kind: ToxicKind, attribute_values: [i64; 3]) -> ToxicConfig {
    ToxicConfig { attribute_values, ..ToxicConfig::new(kind.name().into(), kind) }
}

/// Runs a chain for a simulated second. Each input is a time in milliseconds and a size, where size 0 means EOF.
/// Returns the time and size of each output as text.
fn timeline(toxics: &[ToxicConfig], inputs: &[(u64, usize)]) -> Vec<String> {
    let start = Instant::now();
    let mut chain = ToxicChain::default();
    let mut seen = Vec::new();
    chain.set_toxics(toxics.iter(), KEY, start);
    for millis in 0..1000 {
        let now = start + Duration::from_millis(millis);
        for &(_, size) in inputs.iter().filter(|(time, _)| *time == millis) {
            chain.push(
                if size == 0 { ToxicStreamEvent::Eof } else { ToxicStreamEvent::Data(vec![0; size].into()) },
                now,
            );
        }
        assert!(chain.advance(now, true).is_none_or(|due| due > now));
        while let Some((item, _)) = chain.output.take(usize::MAX) {
            seen.push(match item {
                ToxicStreamEvent::Data(bytes) => format!("{millis}: {}", bytes.len()),
                other => format!("{millis}: {other:?}"),
            });
        }
    }
    seen
}

#[test]
fn each_toxic_keeps_its_times() {
    let through = |kind, first, inputs: &[_]| timeline(&[toxic(kind, [first, 0, 0])], inputs);
    assert_eq!(through(Latency, 100, &[(0, 1), (10, 2), (20, 0)]), ["100: 1", "110: 2", "110: Eof"]);
    assert_eq!(through(Bandwidth, 1, &[(0, 250), (500, 10)]), ["100: 100", "200: 100", "250: 50", "510: 10"]);
    assert_eq!(through(Bandwidth, 0, &[(0, 1)]), [""; 0]);
    assert_eq!(through(SlowClose, 100, &[(0, 1), (10, 0)]), ["0: 1", "110: Eof"]);
    assert_eq!(through(Timeout, 100, &[(50, 1)]), ["150: Close"]);
    assert_eq!(through(Timeout, 0, &[(50, 1)]), [""; 0]);
    assert_eq!(through(ResetPeer, 100, &[(50, 1), (60, 1)]), ["150: Reset"]);
    assert_eq!(through(LimitData, 5, &[(0, 3), (1, 3), (2, 3)]), ["0: 3", "1: 2", "1: Close"]);
    assert_eq!(through(LimitData, 0, &[(7, 3)]), ["7: Close"]);
    assert_eq!(through(Slicer, 0, &[(0, 9)]), ["0: 9"]);
    assert_eq!(timeline(&[toxic(Slicer, [4, 0, 2000])], &[(10, 9)]), ["10: 4", "12: 4", "14: 1"]);
    assert_eq!(timeline(&[toxic(Latency, [100, 0, 0]), toxic(Bandwidth, [1, 0, 0])], &[(0, 50)]), ["150: 50"]);
}

#[test]
fn jitter_stays_in_its_range_and_fills_it() {
    let inputs: Vec<_> = (0..100).map(|index| (9 * index, 1)).collect();
    let released = timeline(&[toxic(Latency, [10, 3, 0])], &inputs);
    let delay =
        |(line, (arrived, _)): (&String, (u64, _))| line.split(':').next().unwrap().parse::<u64>().unwrap() - arrived;
    let delays: std::collections::BTreeSet<_> = released.iter().zip(inputs).map(delay).collect();
    assert_eq!(delays, (7..13).collect());
}

#[test]
fn extreme_attributes_neither_panic_nor_add_bytes() {
    for kind in [Latency, Bandwidth, SlowClose, Timeout, ResetPeer, Slicer, LimitData] {
        for values in [[i64::MAX; 3], [i64::MIN; 3], [1, i64::MAX, -1], [-1, 1, i64::MAX]] {
            let released = timeline(&[toxic(kind, values)], &[(0, 10), (1, 10), (2, 0)]);
            assert!(
                released.iter().flat_map(|line| line.split_once(": ")?.1.parse::<usize>().ok()).sum::<usize>() <= 20
            );
        }
    }
}

#[test]
fn removed_toxics_give_up_their_bytes_in_order() {
    let (now, mut chain) = (Instant::now(), ToxicChain::default());
    chain.set_toxics([toxic(Latency, [10, 0, 0]), toxic(Bandwidth, [0; 3])].iter(), KEY, now);
    for (millis, byte) in [(0, b"a"), (20, b"b")] {
        chain.push(ToxicStreamEvent::Data(byte.to_vec().into()), now + Duration::from_millis(millis));
        chain.advance(now + Duration::from_millis(millis), true);
    }
    chain.set_toxics([].iter(), KEY, now);
    let released: Vec<_> = std::iter::from_fn(|| Some(chain.output.take(9)?.0)).collect();
    assert_eq!(released, [ToxicStreamEvent::Data("a".into()), ToxicStreamEvent::Data("b".into())]);
}

#[test]
fn packet_loss_drops_its_share_and_correlation_makes_bursts() {
    let inputs: Vec<_> = (0..1000).map(|millis| (millis, 1)).collect();
    let passed = |probabilities| timeline(&[ToxicConfig { probabilities, ..toxic(PacketLoss, [0; 3]) }], &inputs).len();
    assert_eq!([passed([0.0, 1.0]), passed([1.0, 0.0])], [1000, 0]);
    assert!((760..840).contains(&passed([0.2, 0.0])));
    // The chain of two states spends 0.2 / (1 - 0.6) of its time dropping.
    assert!((430..570).contains(&passed([0.2, 0.6])));
}
