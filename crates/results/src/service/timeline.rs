//! Measures the quality of service over a period of a run, from the workload's operations.

use crate::record::service::OperationFailureMode;
use serde::Deserialize;
use std::ops::Range;

/// The least length of the buckets in which the success rate is judged.
const MIN_BUCKET_SECONDS: f64 = 0.25;
/// The fewest operations in a bucket in which the success rate is judged.
const MIN_BUCKET_OPERATIONS: usize = 10;
/// By how many standard deviations a bucket's failures may exceed the usual number and still be put down to chance.
const ALLOWED_DEVIATIONS: f64 = 4.0;

/// The timing and result of one operation of the workload, which is all that the measures need of it.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct OperationSample {
    pub start_s: f64,
    pub latency_ms: f64,
    pub is_ok: bool,
    pub mode: Option<OperationFailureMode>,
}

/// Consecutive operations of the workload, in the order in which they were due.
#[derive(Clone, Copy)]
pub struct OperationSampleSlice<'a>(pub &'a [OperationSample]);

impl OperationSampleSlice<'_> {
    /// Narrows the series to the operations that were due within a period.
    pub fn within(self, seconds: &Range<f64>) -> Self {
        let [start, end] =
            [seconds.start, seconds.end].map(|time| self.0.partition_point(|sample| sample.start_s < time));
        Self(&self.0[start..end.max(start)])
    }

    /// Cuts the series at the first operation that was still in flight at `time_s`, when another fault may have hit it.
    pub fn ended_by(self, time_s: f64) -> Self {
        let is_under_way = |sample: &OperationSample| sample.start_s + sample.latency_ms / 1000.0 > time_s;
        Self(&self.0[..self.0.iter().position(is_under_way).unwrap_or(self.0.len())])
    }

    pub fn ok_count(self) -> usize {
        self.0.iter().filter(|sample| sample.is_ok).count()
    }

    pub fn failure_count(self, mode: OperationFailureMode) -> usize {
        self.0.iter().filter(|sample| sample.mode == Some(mode)).count()
    }

    /// Computes latency percentiles by nearest rank. Errors are left out, since quick refusals would make a dead
    /// service look fast.
    pub fn percentiles<const N: usize>(self, shares: [f64; N]) -> [Option<f64>; N] {
        let mut all: Vec<_> = self
            .0
            .iter()
            .filter(|sample| sample.mode != Some(OperationFailureMode::Error))
            .map(|sample| sample.latency_ms)
            .collect();
        all.sort_unstable_by(f64::total_cmp);
        shares.map(|share| all.get(((share * all.len() as f64).ceil() as usize).max(1) - 1).copied())
    }

    /// The longest time from an operation that did not succeed to the next that did, or to `end_s`.
    pub fn downtime(self, end_s: f64) -> Option<f64> {
        let mut longest = 0f64;
        let mut since = None;
        for sample in self.0 {
            if !sample.is_ok {
                since.get_or_insert(sample.start_s);
            } else if let Some(since) = since.take() {
                longest = longest.max(sample.start_s - since);
            }
        }
        (!self.0.is_empty()).then(|| longest.max(since.map_or(0.0, |since| end_s - since)))
    }

    /// The time from `start_s` until failures stay no more frequent than in `baseline`, allowing for chance. It is
    /// `None` if that never happens, or if the series is empty.
    pub fn recovery_time(self, start_s: f64, baseline: Self) -> Option<f64> {
        let usual_failure_rate =
            if baseline.0.is_empty() { 0.0 } else { 1.0 - baseline.ok_count() as f64 / baseline.0.len() as f64 };
        let mut end = self.0.len();
        // Going back from the end, the first bucket that is worse than usual has the fault's last failure.
        while let Some(last) = self.0[..end].last() {
            let by_time = self.0.partition_point(|sample| sample.start_s <= last.start_s - MIN_BUCKET_SECONDS);
            let bucket = Self(&self.0[by_time.min(end.saturating_sub(MIN_BUCKET_OPERATIONS))..end]);
            let expected = usual_failure_rate * bucket.0.len() as f64;
            let deviation = (expected * (1.0 - usual_failure_rate)).sqrt();
            let allowed = if usual_failure_rate > 0.0 { expected + 1.0 + ALLOWED_DEVIATIONS * deviation } else { 0.0 };
            if (bucket.0.len() - bucket.ok_count()) as f64 > allowed || bucket.ok_count() == 0 {
                let first_good = end - bucket.0.iter().rev().take_while(|sample| sample.is_ok).count();
                return (end < self.0.len()).then(|| self.0[first_good].start_s - start_s);
            }
            end -= bucket.0.len();
        }
        (!self.0.is_empty()).then_some(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Makes ten seconds of operations at a hundred a second.
    fn samples(fails: impl Fn(usize) -> bool) -> Vec<OperationSample> {
        let sample = |index| OperationSample {
            start_s: index as f64 / 100.0,
            latency_ms: (index + 1) as f64,
            is_ok: !fails(index),
            mode: fails(index).then_some(OperationFailureMode::Error),
        };
        (0..1000).map(sample).collect()
    }

    /// Returns the downtime and recovery time of a fault at two seconds, in hundredths of a second.
    fn measures(fails: impl Fn(usize) -> bool) -> [Option<i64>; 2] {
        let samples = samples(fails);
        let (before, after) =
            (OperationSampleSlice(&samples).within(&(0.0..2.0)), OperationSampleSlice(&samples).within(&(2.0..10.0)));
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
            OperationSampleSlice(&samples(|index| index >= 100)).percentiles([0.5, 0.99, 1.0]),
            [50.0, 99.0, 100.0].map(Some)
        );
        assert_eq!(OperationSampleSlice(&[]).percentiles([0.5]), [None]);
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
