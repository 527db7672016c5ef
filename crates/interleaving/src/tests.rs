//! Runs the strategies and the shrinker on simulated programs, whose threads are lists of steps.

use crate::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rng::SeededRng;
use std::convert::Infallible;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// Loads the shared counter.
    Read,
    /// Stores what was loaded, plus one.
    Write,
    /// Spins until the counter is not zero.
    AwaitWrite,
}

/// Runs the threads to their ends, and returns the counter and the turns.
fn simulate(threads: &[Vec<Step>], mut interleaver: Interleaver) -> (u32, Vec<ThreadTurn>) {
    let (mut counter, mut current) = (0, 0);
    let (mut done, mut loaded) = (vec![0; threads.len()], vec![0; threads.len()]);
    let mut is_at_event = vec![false; threads.len()];
    for _ in 0..100_000 {
        let end = match threads[current].get(done[current]) {
            None => TurnEnd::Blocked,
            Some(&step) if !is_at_event[current] && !interleaver.is_exhausted() => {
                is_at_event[current] = true;
                TurnEnd::Event(SwitchEvent {
                    site: step as u64,
                    state_hash: done[current] as u64,
                    ..Default::default()
                })
            }
            Some(&step) => {
                is_at_event[current] = false;
                match step {
                    Step::Read => loaded[current] = counter,
                    Step::Write => counter = loaded[current] + 1,
                    Step::AwaitWrite => {}
                }
                let must_wait = matches!(step, Step::AwaitWrite) && counter == 0;
                done[current] += usize::from(!must_wait);
                if !must_wait || !interleaver.is_exhausted() {
                    continue;
                }
                TurnEnd::SliceUsedUp
            }
        };
        let unfinished = (0..threads.len()).filter(|&thread| done[thread] < threads[thread].len());
        let runnable: Vec<_> = unfinished.map(|thread| thread as u32 + 1).collect();
        let point = DecisionPoint { thread: current as u32 + 1, end, runnable: &runnable, now: 0, next_deadline: None };
        match interleaver.decide(point) {
            SchedulingDecision::Run(next) => current = next as usize - 1,
            SchedulingDecision::Wait => return (counter, interleaver.turns().into()),
        }
    }
    panic!("a thread has starved");
}

fn increments(count: usize) -> Vec<Step> {
    [Step::Read, Step::Write].repeat(count)
}

fn explore(threads: &[Vec<Step>], strategy: ScheduleStrategy, seed: u64) -> (u32, Vec<ThreadTurn>) {
    let expected: Vec<_> = threads.iter().map(|steps| steps.len() as u32).collect();
    simulate(threads, Interleaver::exploring(strategy, &expected, SeededRng::new(seed, 0)))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

    #[test]
    fn a_schedule_is_fair_repeats_from_its_turns_and_shrinks_to_one_switch(
        seed: u64,
        strategy in prop::sample::select(&ScheduleStrategy::ALL[..]),
        counts in prop::collection::vec(1usize..8, 2..6),
    ) {
        let mut threads: Vec<_> = counts.iter().map(|&count| increments(count)).collect();
        threads.push(vec![Step::AwaitWrite]);
        let (counter, turns) = explore(&threads, strategy, seed);
        prop_assert_eq!(&simulate(&threads, Interleaver::replaying(0, &turns)), &(counter, turns.clone()));

        let replay = |script: &[ThreadTurn]| {
            let (counter, turns) = simulate(&threads, Interleaver::replaying(0, script));
            Ok::<_, Infallible>((counter as usize != counts.iter().sum::<usize>()).then_some(turns))
        };
        if let Ok(Some(_)) = replay(&turns) {
            let Ok(script) = shrink(&turns, 2000, replay);
            prop_assert_eq!(replay(&script).unwrap().map(|turns| forced_switches(&turns)), Some(1));
        }
    }
}

#[test]
fn every_strategy_finds_a_lost_update_and_also_the_right_result() {
    for strategy in ScheduleStrategy::ALL {
        let counters = (0..100).map(|seed| explore(&[increments(1), increments(1)], strategy, seed).0);
        assert_eq!(std::collections::BTreeSet::from_iter(counters), [1, 2].into(), "{strategy:?}");
    }
}

#[test]
fn only_a_word_that_two_threads_use_and_one_writes_is_shared() {
    let mut profile = SharingProfile::default();
    profile.begin_run();
    // Each line has the address, and for each of two accesses the thread, whether it writes, and whether it is in a frame.
    let pairs = [
        (0x08, [(1, true, false), (2, false, false)]),
        (0x10, [(1, false, false), (2, false, false)]),
        (0x18, [(1, true, false), (1, true, false)]),
        (0x20, [(1, true, true), (2, true, true)]),
        (0x28, [(1, false, true), (2, true, false)]),
    ];
    let accesses = pairs.into_iter().flat_map(|(address, pair)| pair.map(|access| (address, access)));
    for (site, (address, (thread, writes, is_in_frame))) in (0..).zip(accesses) {
        profile.record_access(ProfiledAccess { thread, site, space: 0, offset: address, address, writes, is_in_frame });
    }
    let catalogue = FocusCatalogue::new(profile, |_| SiteRole::Synchronisation);
    assert_eq!(catalogue.sites(), [0, 1, 8, 9]);
    let words = (0..200).filter_map(|id| catalogue.draw(&mut SeededRng::new(1, id)).word);
    assert_eq!(std::collections::BTreeSet::from_iter(words), [0x08, 0x28].into());
}
