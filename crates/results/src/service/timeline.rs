//! Quality of service over a stretch of a run, from its operations.

use super::FailureMode;
use std::ops::Range;

/// The success rate is looked at in steps of at least so many seconds and operations.
const MIN_BUCKET_SECONDS: f64 = 0.25;
const MIN_BUCKET_OPERATIONS: usize = 10;

#[derive(Clone, Copy, Debug)]
pub struct OperationSample {
    pub start_s: f64,
    pub latency_ms: f64,
    pub is_ok: bool,
    pub mode: Option<FailureMode>,
}

/// In the order in which they were due.
#[derive(Clone, Copy)]
pub struct OperationSeries<'a>(pub &'a [OperationSample]);

impl OperationSeries<'_> {
    pub fn within(self, seconds: &Range<f64>) -> Self {
        let [start, end] =
            [seconds.start, seconds.end].map(|time| self.0.partition_point(|point| point.start_s < time));
        Self(&self.0[start..end.max(start)])
    }

    /// Up to the first that was still under way at that time, when another fault may have hit it.
    pub fn ended_by(self, time_s: f64) -> Self {
        let is_under_way = |point: &OperationSample| point.start_s + point.latency_ms / 1000.0 > time_s;
        Self(&self.0[..self.0.iter().position(is_under_way).unwrap_or(self.0.len())])
    }

    pub fn ok_count(self) -> usize {
        self.0.iter().filter(|point| point.is_ok).count()
    }

    pub fn failure_count(self, mode: FailureMode) -> usize {
        self.0.iter().filter(|point| point.mode == Some(mode)).count()
    }

    /// By nearest rank. An error is left out, since a quick refusal would make a dead service look fast.
    pub fn percentiles<const N: usize>(self, shares: [f64; N]) -> [Option<f64>; N] {
        let mut all: Vec<_> = self
            .0
            .iter()
            .filter(|point| point.mode != Some(FailureMode::Error))
            .map(|point| point.latency_ms)
            .collect();
        all.sort_unstable_by(f64::total_cmp);
        shares.map(|share| all.get(((share * all.len() as f64).ceil() as usize).max(1) - 1).copied())
    }

    /// The longest time from an operation that did not succeed to the next that did, or to `end_s`.
    pub fn downtime(self, end_s: f64) -> Option<f64> {
        let (mut longest, mut since) = (0f64, None);
        for point in self.0 {
            if !point.is_ok {
                since.get_or_insert(point.start_s);
            } else if let Some(since) = since.take() {
                longest = longest.max(point.start_s - since);
            }
        }
        (!self.0.is_empty()).then(|| longest.max(since.map_or(0.0, |since| end_s - since)))
    }

    /// How long after `start_s` there are for good no more failures than `before` had, give or take chance.
    pub fn recovery_time(self, start_s: f64, before: Self) -> Option<f64> {
        let usual = 1.0 - if before.0.is_empty() { 1.0 } else { before.ok_count() as f64 / before.0.len() as f64 };
        let mut end = self.0.len();
        // Going back from the end, the first step that is worse has the last failure that the fault is to blame for.
        while let Some(last) = self.0[..end].last() {
            let by_time = self.0.partition_point(|point| point.start_s <= last.start_s - MIN_BUCKET_SECONDS);
            let step = Self(&self.0[by_time.min(end.saturating_sub(MIN_BUCKET_OPERATIONS))..end]);
            let expected = usual * step.0.len() as f64;
            let allowed = if usual > 0.0 { expected + 1.0 + 4.0 * (expected * (1.0 - usual)).sqrt() } else { 0.0 };
            if (step.0.len() - step.ok_count()) as f64 > allowed || step.ok_count() == 0 {
                let first_good = end - step.0.iter().rev().take_while(|point| point.is_ok).count();
                return (end < self.0.len()).then(|| self.0[first_good].start_s - start_s);
            }
            end -= step.0.len();
        }
        (!self.0.is_empty()).then_some(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Ten seconds at a hundred operations a second.
    fn points(fails: impl Fn(usize) -> bool) -> Vec<OperationSample> {
        let point = |index| OperationSample {
            start_s: index as f64 / 100.0,
            latency_ms: (index + 1) as f64,
            is_ok: !fails(index),
            mode: fails(index).then_some(FailureMode::Error),
        };
        (0..1000).map(point).collect()
    }

    /// For a fault at two seconds, in hundredths.
    fn measures(fails: impl Fn(usize) -> bool) -> [Option<i64>; 2] {
        let points = points(fails);
        let (before, after) =
            (OperationSeries(&points).within(&(0.0..2.0)), OperationSeries(&points).within(&(2.0..10.0)));
        [after.downtime(10.0), after.recovery_time(2.0, before)].map(|seconds| Some((seconds? * 100.0).round() as i64))
    }

    #[test]
    fn a_fault_that_nobody_notices_has_no_downtime_and_needs_no_recovery() {
        assert_eq!(measures(|_| false), [Some(0), Some(0)]);
    }

    #[test]
    fn losing_every_other_operation_is_little_downtime_but_needs_recovery() {
        assert_eq!(measures(|index| (200..500).contains(&index) && index % 2 == 1), [Some(1), Some(300)]);
    }

    #[test]
    fn a_service_that_stays_worse_never_recovers() {
        assert_eq!(measures(|index| index >= 200), [Some(800), None]);
        assert_eq!(measures(|index| index >= 200 && index % 3 == 0)[1], None);
    }

    #[test]
    fn failures_that_came_before_the_fault_too_do_not_put_off_recovery() {
        let recovery = measures(|index| index % 20 == 7 || (200..400).contains(&index))[1].unwrap();
        assert!((190..=225).contains(&recovery), "{recovery}");
    }

    #[test]
    fn percentiles_go_by_rank_and_leave_out_errors() {
        assert_eq!(
            OperationSeries(&points(|index| index >= 100)).percentiles([0.5, 0.99, 1.0]),
            [50.0, 99.0, 100.0].map(Some)
        );
        assert_eq!(OperationSeries(&[]).percentiles([0.5]), [None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn one_outage_is_measured_exactly(start in 200usize..600, length in 1usize..300) {
            let expected = [length, start + length - 200].map(|hundredths| Some(hundredths as i64));
            prop_assert_eq!(measures(|index| (start..start + length).contains(&index)), expected);
        }
    }
}
