//! The timeline of a service experiment: its operations, faults, sensor samples and log lines against time.
//!
//! A timeline can be updated again and again, to follow a run that is still going on.

use super::name_map::{OrderedNameMap, get_or_insert_default};
use super::rows::TypedRowWithJson;
use super::service_rows::FaultsViewRow;
use anyhow::Result;
use results::ResultsFile;
use results::service::{OperationFailureMode, OperationOutcome};
use serde::Deserialize;
use std::ops::Range;

const MAX_BUCKETS: f64 = 240.0;
/// How many operations a bucket should hold. With fewer, one operation more or less would make the throughput jump.
const MIN_OPERATIONS_PER_BUCKET: f64 = 15.0;
/// The number of buckets that a slow workload still gets, however few operations each of them then holds.
const MIN_BUCKETS: f64 = 20.0;
const MIN_AXIS_S: f64 = 10.0;
/// How much is cut from the end of a run that is going on. Its latest operations are not in the file yet, and their
/// absence would look like a dip in throughput.
const COMMIT_LAG_S: f64 = 0.4;

/// A way in which an operation can go wrong, as the timeline's error chart tells them apart.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum OperationFailureKind {
    Failed,
    Unknown,
    Wrong,
    /// The operation was acknowledged, but its write was missing at the end.
    Lost,
}

impl OperationFailureKind {
    pub const ALL: [Self; 4] = [Self::Failed, Self::Unknown, Self::Wrong, Self::Lost];

    pub fn name(self) -> &'static str {
        self.into()
    }

    fn of_operation(outcome: OperationOutcome, mode: Option<OperationFailureMode>) -> Option<Self> {
        match (outcome, mode) {
            (_, Some(OperationFailureMode::Lost)) => Some(Self::Lost),
            (OperationOutcome::Wrong, _) | (_, Some(OperationFailureMode::Wrong)) => Some(Self::Wrong),
            (OperationOutcome::Unknown, _) => Some(Self::Unknown),
            (OperationOutcome::Failed, _) => Some(Self::Failed),
            (OperationOutcome::Ok, _) => None,
        }
    }
}

/// Everything that happened in one run of a service experiment, against the measured time.
#[derive(Default)]
pub struct ExperimentTimeline {
    /// The planned length of the measured time.
    pub planned_s: f64,
    /// How much of the measured time the results file covers so far.
    pub recorded_s: f64,
    /// The length of the time axis, which grows with `recorded_s` in round steps.
    pub duration_s: f64,
    /// The group of each node, by the node's name.
    pub nodes: OrderedNameMap<String>,
    pub faults: Vec<TypedRowWithJson<FaultsViewRow>>,
    /// The samples in order of time, by sensor and then by node.
    pub sensors: OrderedNameMap<OrderedNameMap<Vec<SensorSample>>>,
    /// The log lines that are nearest to the start or the end of a fault, in order of time.
    pub logs: Vec<LogLine>,
    /// The time of every log line, including those that are not in `logs`.
    pub log_times: Vec<f64>,
    operations: Vec<TimelineOperation>,
    last_operation_id: u64,
}

/// One reading of one sensor on one node. It has no value if the sensor gave none, as when the node was down.
#[derive(Clone, Copy)]
pub struct SensorSample {
    pub time_s: f64,
    pub value: Option<f64>,
}

/// One line that a node wrote to its log.
#[derive(Deserialize)]
pub struct LogLine {
    pub time_s: f64,
    pub node: String,
    pub line: String,
}

/// The columns of the `operations` view that the timeline needs.
#[derive(Deserialize)]
struct OperationRow<'a> {
    id: u64,
    start_s: f64,
    latency_ms: f64,
    node: Option<&'a str>,
    outcome: OperationOutcome,
    mode: Option<OperationFailureMode>,
}

/// One operation of the workload, in a compact form since a run may have millions.
struct TimelineOperation {
    start_s: f64,
    /// The latency, unless the answer was an error. The `summary` view leaves those out too.
    latency_ms: Option<f32>,
    /// The index of the node in the timeline's list of nodes.
    node: Option<u16>,
    is_ok: bool,
    failure_kind: Option<OperationFailureKind>,
}

/// The counts and latency percentiles of the operations that were due in one interval of a timeline.
#[derive(Clone, Default)]
pub struct TimelineBucket {
    pub seconds: Range<f64>,
    pub ok: f64,
    failed: f64,
    unknown: f64,
    wrong: f64,
    lost: f64,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl TimelineBucket {
    /// Converts a count of the bucket's operations into a rate.
    pub fn per_second(&self, count: f64) -> f64 {
        count / (self.seconds.end - self.seconds.start)
    }

    /// Returns how many of the bucket's operations went wrong in this way.
    pub fn failures(&self, kind: OperationFailureKind) -> f64 {
        match kind {
            OperationFailureKind::Failed => self.failed,
            OperationFailureKind::Unknown => self.unknown,
            OperationFailureKind::Wrong => self.wrong,
            OperationFailureKind::Lost => self.lost,
        }
    }

    fn add(&mut self, operation: &TimelineOperation) {
        self.ok += f64::from(operation.is_ok);
        match operation.failure_kind {
            Some(OperationFailureKind::Failed) => self.failed += 1.0,
            Some(OperationFailureKind::Unknown) => self.unknown += 1.0,
            Some(OperationFailureKind::Wrong) => self.wrong += 1.0,
            Some(OperationFailureKind::Lost) => self.lost += 1.0,
            None => {}
        }
    }
}

/// Rounds up to 1, 2 or 5 times a power of ten.
pub fn round_up_to_nice(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    let candidates = [1.0, 2.0, 5.0].map(|factor| factor * power);
    candidates.into_iter().find(|&round| round >= value * (1.0 - 1e-9)).unwrap_or(10.0 * power)
}

/// Returns the nearest-rank percentile for a `share` from 0 to 1, and reorders the latencies.
fn percentile(latencies: &mut [f32], share: f64) -> Option<f64> {
    let rank = ((share * latencies.len() as f64).ceil() as usize).checked_sub(1)?;
    Some(f64::from(*latencies.select_nth_unstable_by(rank, f32::total_cmp).1))
}

impl ExperimentTimeline {
    /// Reads the selected variant from the file. Operations that an earlier call has read are not read again.
    pub fn update(&mut self, file: &ResultsFile, max_logs: usize) -> Result<()> {
        let (planned_s, measured_s, is_finished): (f64, f64, bool) =
            file.row("SELECT duration_s, seconds, finished FROM about")?;
        self.planned_s = planned_s.max(1e-3);
        let uncommitted_s = if is_finished { 0.0 } else { COMMIT_LAG_S };
        self.recorded_s = (measured_s - uncommitted_s).clamp(0.0, self.planned_s);
        self.duration_s = round_up_to_nice(self.recorded_s.max(MIN_AXIS_S)).clamp(self.recorded_s, self.planned_s);
        self.nodes = file.rows("SELECT node, node_group FROM nodes")?.into_iter().collect();
        // Sorting by length first puts web-10 after web-9.
        self.nodes.sort_by_cached_key(|name, group| (group.clone(), name.len(), name.clone()));
        self.faults = TypedRowWithJson::read_all(file, "SELECT * FROM faults ORDER BY start_s, id")?;
        self.read_operations(file)?;
        self.read_samples(file)?;
        self.read_logs(file, max_logs)
    }

    fn read_operations(&mut self, file: &ResultsFile) -> Result<()> {
        let columns = "id, start_s, latency_ms, node, outcome, mode";
        file.for_each_row(&format!("SELECT {columns} FROM operations WHERE id > {}", self.last_operation_id), |row| {
            let OperationRow { id, start_s, latency_ms, node, outcome, mode } = row.read()?;
            self.last_operation_id = self.last_operation_id.max(id);
            self.operations.push(TimelineOperation {
                start_s,
                latency_ms: (mode != Some(OperationFailureMode::Error)).then_some(latency_ms as f32),
                node: node.and_then(|node| self.nodes.get_index_of(node)).map(|index| index as u16),
                is_ok: outcome == OperationOutcome::Ok,
                failure_kind: OperationFailureKind::of_operation(outcome, mode),
            });
            Ok(())
        })
    }

    fn read_samples(&mut self, file: &ResultsFile) -> Result<()> {
        self.sensors.clear();
        file.for_each_row("SELECT sensor, node, time_s, value FROM samples", |row| {
            let (sensor, node, time_s, value): (&str, &str, f64, Option<f64>) = row.read()?;
            let samples = get_or_insert_default(get_or_insert_default(&mut self.sensors, sensor), node);
            samples.push(SensorSample { time_s, value: value.filter(|value| value.is_finite()) });
            Ok(())
        })?;
        for nodes in self.sensors.values_mut() {
            nodes.sort_by_cached_key(|node, _| self.nodes.get_index_of(node));
            for samples in nodes.values_mut() {
                samples.sort_by(|one, other| one.time_s.total_cmp(&other.time_s));
            }
        }
        Ok(())
    }

    /// Reads the times of all log lines, and the text of the `max_logs` lines nearest to a moment of interest.
    fn read_logs(&mut self, file: &ResultsFile, max_logs: usize) -> Result<()> {
        let mut moments: Vec<_> =
            self.faults.iter().flat_map(|fault| [Some(fault.start_s), fault.end_s]).flatten().collect();
        // Without faults, and in a run that is going on, the latest lines are of interest.
        if moments.is_empty() || self.recorded_s < self.planned_s {
            moments.push(self.recorded_s);
        }
        moments.sort_by(f64::total_cmp);
        let mut distances_and_ids = Vec::new();
        self.log_times.clear();
        file.for_each_row("SELECT id, time_s FROM logs", |row| {
            let (id, time_s): (u64, f64) = row.read()?;
            let next = moments.partition_point(|&moment| moment < time_s);
            let neighbours = moments[next.saturating_sub(1)..].iter().take(2);
            distances_and_ids.push((neighbours.map(|moment| (moment - time_s).abs()).fold(f64::MAX, f64::min), id));
            self.log_times.push(time_s);
            Ok(())
        })?;
        distances_and_ids.sort_by(|(one, _), (other, _)| one.total_cmp(other));
        let ids: Vec<_> = distances_and_ids.iter().take(max_logs).map(|(_, id)| id.to_string()).collect();
        self.logs = file.rows(&format!("SELECT * FROM logs WHERE id IN ({}) ORDER BY time_s, id", ids.join(", ")))?;
        Ok(())
    }

    pub fn has_operations(&self) -> bool {
        !self.operations.is_empty()
    }

    /// Returns the length of a bucket: a round time that holds enough operations for a steady rate.
    pub fn bucket_s(&self) -> f64 {
        let rate = self.operations.len() as f64 / self.recorded_s.max(0.1);
        let steady_s =
            if rate > 0.0 { (MIN_OPERATIONS_PER_BUCKET / rate).min(self.duration_s / MIN_BUCKETS) } else { 0.0 };
        round_up_to_nice(steady_s.max(self.duration_s / MAX_BUCKETS))
    }

    /// Cuts the recorded time into buckets, and sums up the operations in each.
    pub fn buckets(&self) -> Vec<TimelineBucket> {
        let bucket_s = self.bucket_s();
        // A remainder of less than half a bucket would have a noisy rate, so it joins the bucket before it.
        let count = (self.recorded_s / bucket_s + 0.5) as usize;
        if count == 0 {
            return Vec::new();
        }
        let edge = |index: usize| if index == count { self.recorded_s } else { index as f64 * bucket_s };
        let empty_bucket =
            |index| TimelineBucket { seconds: edge(index)..edge(index + 1), ..TimelineBucket::default() };
        let mut buckets: Vec<_> = (0..count).map(empty_bucket).collect();
        let mut latencies = vec![Vec::new(); count];
        for operation in self.operations.iter().filter(|operation| operation.start_s < self.recorded_s) {
            // The small margin keeps rounding from moving an operation that is on an edge to the earlier bucket.
            let index = ((operation.start_s / bucket_s + 1e-6) as usize).min(count - 1);
            buckets[index].add(operation);
            latencies[index].extend(operation.latency_ms);
        }
        for (bucket, latencies) in buckets.iter_mut().zip(&mut latencies) {
            bucket.p50_ms = percentile(latencies, 0.5);
            bucket.p99_ms = percentile(latencies, 0.99);
        }
        buckets
    }

    /// Returns, for each node in order, the times at which the operations that went wrong on it were due.
    pub fn failure_times_by_node(&self) -> Vec<Vec<f64>> {
        let mut times = vec![Vec::new(); self.nodes.len()];
        for operation in self.operations.iter().filter(|operation| operation.failure_kind.is_some()) {
            if let Some(node) = operation.node {
                times[usize::from(node)].push(operation.start_s);
            }
        }
        times
    }

    pub fn applied_faults(&self) -> impl Iterator<Item = &FaultsViewRow> + Clone {
        self.faults.iter().map(|fault| &**fault).filter(|fault| fault.applied)
    }

    /// Returns the time during which a fault was active. One that was never undone lasts to the end of the record.
    pub fn fault_window(&self, fault: &FaultsViewRow) -> Range<f64> {
        fault.start_s..fault.end_s.unwrap_or(self.recorded_s).max(fault.start_s)
    }

    /// Returns the intervals of time in which a sensor had this value.
    pub fn intervals_with_value(&self, samples: &[SensorSample], value: f64) -> Vec<Range<f64>> {
        let ends = samples.iter().skip(1).map(|next| next.time_s).chain([self.recorded_s]);
        let matching = samples.iter().zip(ends).filter(|(sample, _)| sample.value == Some(value));
        let intervals = matching.map(|(sample, end)| sample.time_s..end.min(self.recorded_s));
        intervals.filter(|seconds| !seconds.is_empty()).collect()
    }
}

/// Returns a sensor's highest value in each bucket. A bucket without a sample gets the value of the sample before it.
pub fn resampled(samples: &[SensorSample], buckets: &[TimelineBucket]) -> Vec<Option<f64>> {
    let first_from = |time_s: f64| samples.partition_point(|sample| sample.time_s < time_s);
    let highest = |bucket: &TimelineBucket| {
        let end = first_from(bucket.seconds.end);
        let start = first_from(bucket.seconds.start).min(end.saturating_sub(1));
        samples[start..end].iter().filter_map(|sample| sample.value).reduce(f64::max)
    };
    buckets.iter().map(highest).collect()
}

/// Turns the samples of a counter into its rate per second between each sample and the next. A reset leaves a gap.
pub fn counter_rates(samples: &[SensorSample]) -> Vec<SensorSample> {
    let rate = |(earlier, later): (&SensorSample, &SensorSample)| {
        let rate = later.value.zip(earlier.value).map(|(to, from)| (to - from) / (later.time_s - earlier.time_s));
        SensorSample { time_s: earlier.time_s, value: rate.filter(|rate| rate.is_finite() && *rate >= 0.0) }
    };
    samples.iter().zip(samples.iter().skip(1)).map(rate).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn steady(rate: usize, duration_s: f64, fails: Range<f64>) -> ExperimentTimeline {
        let operation = |number: usize| {
            let start_s = number as f64 / rate as f64;
            let is_ok = !fails.contains(&start_s);
            TimelineOperation {
                start_s,
                latency_ms: is_ok.then_some(number as f32),
                node: None,
                is_ok,
                failure_kind: (!is_ok).then_some(OperationFailureKind::Failed),
            }
        };
        let operations = (0..(rate as f64 * duration_s) as usize).map(operation).collect();
        ExperimentTimeline { duration_s, recorded_s: duration_s, operations, ..ExperimentTimeline::default() }
    }

    #[test]
    fn an_outage_is_a_dip_to_nothing_with_no_latency() {
        let buckets = steady(200, 10.0, 2.0..3.0).buckets();
        for (index, bucket) in buckets.iter().enumerate() {
            let expected = if (20..30).contains(&index) { (0.0, 20.0, false) } else { (20.0, 0.0, true) };
            assert_eq!((bucket.ok, bucket.failed, bucket.p99_ms.is_some()), expected, "bucket {index}");
        }
        assert_eq!((buckets.len(), buckets[1].p50_ms, buckets[1].p99_ms), (100, Some(29.0), Some(39.0)));
    }

    #[test]
    fn a_sensor_keeps_its_value_until_the_next_and_has_none_while_its_node_is_down() {
        let samples = [(0.5, Some(1.0)), (1.2, Some(7.0)), (1.4, Some(2.0)), (3.5, None)];
        let samples = samples.map(|(time_s, value)| SensorSample { time_s, value });
        let buckets: Vec<_> = (-1..5)
            .map(|at| TimelineBucket { seconds: at.into()..f64::from(at + 1), ..TimelineBucket::default() })
            .collect();
        assert_eq!(resampled(&samples, &buckets), [None, Some(1.0), Some(7.0), Some(2.0), None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_buckets_cover_the_run_and_count_each_operation_once(rate in 1usize..300, duration_s in 0.5..40.0) {
            let timeline = steady(rate, duration_s, 0.3..0.4);
            let buckets = timeline.buckets();
            prop_assert!(buckets.len() <= 240 && buckets[buckets.len() - 1].seconds.end == duration_s);
            let counted: f64 = buckets.iter().map(|bucket| bucket.ok + bucket.failed).sum();
            prop_assert_eq!(counted as usize, timeline.operations.len());
        }
    }
}
