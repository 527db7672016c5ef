//! Sync points: branches at which a faulted run that has taken another path finds its position in the golden run again.
//!
//! Such a run has executed more or fewer instructions than the golden run, so its count does not say when to compare it
//! with a checkpoint. At a sync point it stops, and its registers are matched with the golden run's visits of that
//! branch. A rare branch stops a run on every pass. A common branch stops it only on the few passes that a hash of the
//! registers selects, which are the same passes in any run whose registers are golden again.
//!
//! A match only decides where runs are compared, so a wrong one costs time and never changes an outcome.

use anyhow::Result;
use linux::tracee::GeneralPurposeRegisters;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use tracer::run::{ExactModeRun, ExactRunStopReason};
use translator::{DecodedX86Instruction, GoldenComparisonPoint, Translator, TranslatorStopCondition};

/// The most passes in any segment with which a branch counts as rare, and so can stop a run on every pass.
const MAX_STOPS_PER_SEGMENT: u64 = 16;
/// The number of stops below which a segment gets another sync point, which may be a common branch.
const MIN_STOPS_PER_SEGMENT: u64 = 2;
/// The number of stops after which a sync point is dropped. If the registers seldom change, the hash can select every
/// pass.
const MAX_VISITS: usize = 2048;

/// The address of each branch that one segment executes, with the number of its passes.
pub type BranchCounts = Vec<(u64, u64)>;

/// The golden run's visits of each sync point, by the address of its branch.
#[derive(Default)]
pub struct GoldenComparisonVisitMap(FxHashMap<u64, GoldenComparisonPointVisits>);

/// The passes of one branch at which the golden run stopped.
struct GoldenComparisonPointVisits {
    /// Whether only a sample of the branch's passes stops a run.
    is_common: bool,
    /// The instruction count and the registers at each stop, in order.
    visits: Vec<(u64, GeneralPurposeRegisters)>,
}

/// How often the golden run executes one branch.
#[derive(Default)]
struct BranchExecutionCount {
    total: u64,
    max_per_segment: u64,
}

/// Chooses the rarest branches that give every segment its stops: first a rare branch for each segment that has one,
/// and then a further branch for each segment with too few stops.
pub fn choose(segments: &[BranchCounts]) -> Vec<GoldenComparisonPoint> {
    let mut passes = FxHashMap::<u64, BranchExecutionCount>::default();
    for &(branch, count) in segments.iter().flatten() {
        let branch_passes = passes.entry(branch).or_default();
        branch_passes.total += count;
        branch_passes.max_per_segment = branch_passes.max_per_segment.max(count);
    }
    // A common branch stops a run on one pass in 2^bits, which makes 4 to 8 stops in its busiest segment.
    let sampling_bits = |branch| match passes[&branch].max_per_segment {
        ..=MAX_STOPS_PER_SEGMENT => 0,
        max => max.ilog2() as u8 - 2,
    };
    let mut chosen = Vec::new();
    for branches in segments {
        let rare = branches.iter().map(|&(branch, _)| branch).filter(|&branch| sampling_bits(branch) == 0);
        if !rare.clone().any(|branch| chosen.contains(&branch)) {
            chosen.extend(rare.min_by_key(|branch| passes[branch].total));
        }
    }
    for branches in segments {
        let stops = |&(branch, count): &(u64, u64)| count >> sampling_bits(branch);
        let (taken, unchosen): (Vec<_>, Vec<_>) =
            branches.iter().copied().partition(|(branch, _)| chosen.contains(branch));
        if taken.iter().map(stops).sum::<u64>() < MIN_STOPS_PER_SEGMENT {
            let best = unchosen.into_iter().max_by_key(|entry @ (branch, _)| {
                (stops(entry).min(MIN_STOPS_PER_SEGMENT), Reverse(passes[branch].total))
            });
            chosen.extend(best.filter(|entry| stops(entry) > 0).map(|(branch, _)| branch));
        }
    }
    chosen
        .into_iter()
        .map(|branch| GoldenComparisonPoint { branch, sampling_bits: sampling_bits(branch).min(32) })
        .collect()
}

impl GoldenComparisonVisitMap {
    /// Installs the chosen sync points in the translator, and records their visits while a golden run runs to its end.
    pub fn record(
        run: &mut ExactModeRun,
        translator: &mut Translator,
        mut chosen: Vec<GoldenComparisonPoint>,
    ) -> Result<Self> {
        let unvisited = |point: &GoldenComparisonPoint| {
            (point.branch, GoldenComparisonPointVisits { is_common: point.sampling_bits > 0, visits: Vec::new() })
        };
        let mut sync_points = Self(chosen.iter().map(unvisited).collect());
        translator.set_sync_points(chosen.clone());
        while run.advance(
            translator,
            TranslatorStopCondition { before_syscall: true, before_sync_point: true, ..TranslatorStopCondition::END },
        )? == ExactRunStopReason::BeforeSyscall
        {
            let registers = run.tracee.registers;
            if !DecodedX86Instruction::decode_next(&run.tracee)?.is_system_call()
                && let Some(passes) = sync_points.0.get_mut(&registers.rip)
            {
                passes.visits.push((run.instructions(), registers));
                if passes.visits.len() > MAX_VISITS {
                    sync_points.0.remove(&registers.rip);
                    chosen.retain(|sync_point| sync_point.branch != registers.rip);
                    translator.set_sync_points(chosen.clone());
                }
            }
            if run.step_over(translator)? != ExactRunStopReason::Reached {
                break;
            }
        }
        Ok(sync_points)
    }

    /// Returns the instruction count of the golden visit whose registers are most like `registers`, among those within
    /// `reach` instructions of `expected`.
    pub fn locate(&self, mut registers: GeneralPurposeRegisters, expected: u64, reach: u64) -> Option<u64> {
        let passes = self.0.get(&registers.rip)?;
        let near = passes.visits.iter().copied().filter(|(at, _)| at.abs_diff(expected) <= reach);
        let rank = |(at, mut golden): (u64, GeneralPurposeRegisters)| {
            let differing =
                (0..16).filter(|&number| golden.general_mut(number) != registers.general_mut(number)).count();
            (differing, at.abs_diff(expected), at)
        };
        // At a common branch, other registers most likely mean a pass at which the golden run did not stop.
        near.map(rank).min().filter(|&(differing, ..)| differing == 0 || !passes.is_common).map(|(.., at)| at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_common_branch_is_a_sync_point_only_where_rare_ones_make_too_few_stops() {
        let chosen = |segments: &[BranchCounts]| {
            Vec::from_iter(choose(segments).iter().map(|point| (point.branch, point.sampling_bits)))
        };
        let mut segments = vec![vec![(1, 900), (2, 3), (3, 2)], vec![(1, 1), (2, 3), (3, 5)], vec![(1, 1), (4, 9)]];
        assert_eq!(chosen(&segments), [(2, 0), (4, 0)]);
        segments.push(vec![(1, 800), (5, 90_000)]);
        assert_eq!(chosen(&segments), [(2, 0), (4, 0), (1, 7)]);
    }
}
