//! Chooses what to try when a trace has more crash states than the limit allows.

use crate::trace::DiskOperation;
use rng::SeededRng;

/// Chooses up to `count` crash points, and returns them in order. The end of the run is always among them. Points in
/// the middle of a series of writes to one file are much alike, so they get at most half of the sample if there are
/// enough others.
pub fn sample_crash_points(operations: &[DiskOperation], count: usize, rng: &mut SeededRng) -> Vec<usize> {
    let is_within_writes = |&point: &usize| {
        matches!(operations.get(point.wrapping_sub(1)..point + 1),
            Some([DiskOperation::Write { file, .. }, DiskOperation::Write { file: next, .. }]) if file == next)
    };
    let (alike, distinct): (Vec<_>, Vec<_>) = (0..operations.len()).partition(is_within_writes);
    let count = count.saturating_sub(1);
    let mut points = rng.sample(distinct, count - alike.len().min(count / 2));
    points.extend(rng.sample(alike, count - points.len()));
    points.push(operations.len());
    points.sort_unstable();
    points
}

/// Chooses up to `count` of the losses at a crash point, which are in the order of the trace. Half are the latest,
/// since a call most often relies on those just before it, and the rest are drawn at random.
pub fn sample_losses<T>(mut losses: Vec<T>, count: usize, rng: &mut SeededRng) -> Vec<T> {
    if losses.len() <= count {
        return losses;
    }
    let latest = losses.split_off(losses.len() - count.div_ceil(2));
    rng.sample(losses, count / 2).into_iter().chain(latest).collect()
}

/// Returns the largest share such that giving each demand that much, or less if it asks for less, fits the budget.
pub fn fair_share(mut demands: Vec<u64>, mut budget: u64) -> u64 {
    demands.sort_unstable();
    for (served, &demand) in demands.iter().enumerate() {
        let share = budget / (demands.len() - served) as u64;
        if demand > share {
            return share;
        }
        budget -= demand;
    }
    u64::MAX
}
