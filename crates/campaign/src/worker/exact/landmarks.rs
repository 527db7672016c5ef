//! Passes of branches by which a run that has strayed can tell where in the golden run it is.
//!
//! A rare branch stops a run each time. A common one stops it on the few passes that a hash of the registers picks, and
//! these are the same passes in any run that has found back to the golden registers.

use crate::run::{Progress, Run};
use anyhow::Result;
use clock::{Clock, Instruction, Landmark, Until};
use linux::tracee::Registers;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

/// Each stop takes time, so a landmark should make at most so many in any stretch.
const MOST_STOPS: u64 = 16;
/// A stretch with fewer gets a common branch too.
const FEWEST_STOPS: u64 = 2;
/// Registers that seldom change can be picked on every pass. A landmark is given up after so many.
const MOST_PASSES: usize = 2048;

/// The address of each branch of one stretch, and how often it was passed.
pub type Branches = Vec<(u64, u64)>;

#[derive(Default)]
pub struct Landmarks(FxHashMap<u64, Passes>);

struct Passes {
    is_common: bool,
    /// The golden run's, in order, with the instructions before each.
    all: Vec<(u64, Registers)>,
}

/// The rarest branches that leave no stretch without its stops.
pub fn choose(stretches: &[Branches]) -> Vec<Landmark> {
    let mut passes = FxHashMap::<u64, (u64, u64)>::default();
    for &(branch, count) in stretches.iter().flatten() {
        let (total, most) = passes.entry(branch).or_default();
        (*total, *most) = (*total + count, count.max(*most));
    }
    let rarity = |branch| match passes[&branch].1 {
        ..=MOST_STOPS => 0,
        most => most.ilog2() as u8 - 2,
    };
    let mut chosen = Vec::new();
    for branches in stretches {
        let rare = branches.iter().map(|&(branch, _)| branch).filter(|&branch| rarity(branch) == 0);
        if !rare.clone().any(|branch| chosen.contains(&branch)) {
            chosen.extend(rare.min_by_key(|branch| passes[branch].0));
        }
    }
    for branches in stretches {
        let stops = |&(branch, count): &(u64, u64)| count >> rarity(branch);
        let (taken, free): (Vec<_>, Vec<_>) = branches.iter().copied().partition(|(branch, _)| chosen.contains(branch));
        if taken.iter().map(stops).sum::<u64>() < FEWEST_STOPS {
            let best = free.into_iter().max_by_key(|it| (stops(it).min(FEWEST_STOPS), Reverse(passes[&it.0].0)));
            chosen.extend(best.filter(|it| stops(it) > 0).map(|(branch, _)| branch));
        }
    }
    chosen.into_iter().map(|branch| Landmark { branch, rarity: rarity(branch).min(32) }).collect()
}

impl Landmarks {
    /// Follows a golden run to its end.
    pub fn record(run: &mut Run, clock: &mut Clock, mut chosen: Vec<Landmark>) -> Result<Self> {
        let unpassed = |it: &Landmark| (it.branch, Passes { is_common: it.rarity > 0, all: Vec::new() });
        let mut landmarks = Self(chosen.iter().map(unpassed).collect());
        clock.set_landmarks(chosen.clone());
        while run.advance(clock, Until { next_call: true, next_landmark: true, ..Until::END })? == Progress::BeforeCall
        {
            let registers = run.tracee.registers;
            if !Instruction::next_of(&run.tracee)?.is_system_call()
                && let Some(passes) = landmarks.0.get_mut(&registers.rip)
            {
                passes.all.push((run.instructions(), registers));
                if passes.all.len() > MOST_PASSES {
                    landmarks.0.remove(&registers.rip);
                    chosen.retain(|landmark| landmark.branch != registers.rip);
                    clock.set_landmarks(chosen.clone());
                }
            }
            if run.pass(clock)? != Progress::Reached {
                break;
            }
        }
        Ok(landmarks)
    }

    /// The golden pass that is most like one with these registers, within `reach` of the instruction `expected`.
    pub fn place(&self, mut registers: Registers, expected: u64, reach: u64) -> Option<u64> {
        let passes = self.0.get(&registers.rip)?;
        let near = passes.all.iter().copied().filter(|(at, _)| at.abs_diff(expected) <= reach);
        let rank = |(at, mut golden): (u64, Registers)| {
            let unlike = (0..16).filter(|&number| golden.general(number) != registers.general(number)).count();
            (unlike, at.abs_diff(expected), at)
        };
        // With other registers, it is most likely a pass that did not stop the golden run.
        near.map(rank).min().filter(|&(unlike, ..)| unlike == 0 || !passes.is_common).map(|(.., at)| at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_common_branch_is_a_landmark_only_where_rare_ones_make_too_few_stops() {
        let chosen = |stretches: &[Branches]| Vec::from_iter(choose(stretches).iter().map(|it| (it.branch, it.rarity)));
        let mut stretches = vec![vec![(1, 900), (2, 3), (3, 2)], vec![(1, 1), (2, 3), (3, 5)], vec![(1, 1), (4, 9)]];
        assert_eq!(chosen(&stretches), [(2, 0), (4, 0)]);
        stretches.push(vec![(1, 800), (5, 90_000)]);
        assert_eq!(chosen(&stretches), [(2, 0), (4, 0), (1, 7)]);
    }
}
