//! Branches that the golden run seldom passes. A run that has strayed can tell by them where it is.

use crate::run::{Progress, Run};
use anyhow::Result;
use clock::{Clock, Instruction, Until};
use linux::tracee::Registers;
use rustc_hash::FxHashMap;

/// Each pass costs a stop, so a landmark has at most so many in any stretch.
const MOST_PASSES: u64 = 16;

/// The address of each branch of one stretch, and how often it was passed.
pub type Branches = Vec<(u64, u64)>;

/// For each, the golden run's passes in order, with the instructions before them.
#[derive(Default)]
pub struct Landmarks(FxHashMap<u64, Vec<(u64, Registers)>>);

/// The rarest branches that leave no stretch without one, where it has one that is rare enough.
pub fn choose(stretches: &[Branches]) -> Vec<u64> {
    let mut passes = FxHashMap::<u64, (u64, u64)>::default();
    for &(branch, count) in stretches.iter().flatten() {
        let (total, most) = passes.entry(branch).or_default();
        (*total, *most) = (*total + count, count.max(*most));
    }
    let mut chosen = Vec::new();
    for branches in stretches {
        let rare = branches.iter().map(|&(branch, _)| branch).filter(|branch| passes[branch].1 <= MOST_PASSES);
        if !rare.clone().any(|branch| chosen.contains(&branch)) {
            chosen.extend(rare.min_by_key(|branch| passes[branch].0));
        }
    }
    chosen
}

impl Landmarks {
    /// Follows a golden run to its end.
    pub fn record(run: &mut Run, clock: &mut Clock, addresses: Vec<u64>) -> Result<Self> {
        let mut landmarks = Self::default();
        clock.set_landmarks(addresses);
        while run.advance(clock, Until { next_call: true, next_landmark: true, ..Until::END })? == Progress::BeforeCall
        {
            if !Instruction::next_of(&run.tracee)?.is_system_call() {
                let registers = run.tracee.registers;
                landmarks.0.entry(registers.rip).or_default().push((run.instructions(), registers));
            }
            if run.pass(clock)? != Progress::Reached {
                break;
            }
        }
        Ok(landmarks)
    }

    /// The golden pass that is most like one with these registers, within `reach` of the instruction `expected`.
    pub fn place(&self, mut registers: Registers, expected: u64, reach: u64) -> Option<u64> {
        let near = self.0.get(&registers.rip)?.iter().copied().filter(|(at, _)| at.abs_diff(expected) <= reach);
        let unlikeness = |&(at, mut golden): &(u64, Registers)| {
            (
                (0..16).filter(|&number| golden.general(number) != registers.general(number)).count(),
                at.abs_diff(expected),
            )
        };
        near.min_by_key(unlikeness).map(|(at, _)| at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_that_is_common_anywhere_is_no_landmark() {
        let stretches =
            [vec![(1, 900), (2, 3), (3, 2)], vec![(1, 1), (2, 3), (3, 5)], vec![(1, 1)], vec![(1, 1), (4, 9)]];
        assert_eq!(choose(&stretches), [2, 4]);
    }
}
