//! What happened when in a service experiment. It can follow a run that is still going on.

use super::NamedRow;
use super::outcome_counts::{OrderedNameMap, get_or_insert_default};
use anyhow::Result;
use results::ResultsFile;
use std::ops::Range;

/// What can go wrong with an operation. A `lost` one was acknowledged.
pub const FAILURE_KINDS: [&str; 4] = ["failed", "unknown", "wrong", "lost"];
const MAX_BUCKETS: f64 = 240.0;
/// With fewer, the throughput would jump about as one more or one less fell into a step.
const MIN_OPERATIONS_PER_BUCKET: f64 = 15.0;
const MAX_ERROR_MESSAGES: usize = 1000;
/// The latest operations of a run that is going on are not in the file yet, and their lack would look like a dip.
const COMMIT_LAG_S: f64 = 0.4;

#[derive(Default)]
pub struct ExperimentTimeline {
    pub planned_s: f64,
    /// How far the record goes, and the axis, which grows with it in round steps.
    pub recorded_s: f64,
    pub duration_s: f64,
    /// Each with its group.
    pub nodes: OrderedNameMap<String>,
    /// Rows of the view `faults`.
    pub faults: Vec<NamedRow>,
    /// For each sensor and node, its samples in order.
    pub sensors: OrderedNameMap<OrderedNameMap<Vec<SensorSample>>>,
    /// Those nearest to a fault's start or end, in order; and the times of all.
    pub logs: Vec<NamedRow>,
    pub log_times: Vec<f64>,
    /// How often operations ended with each `detail`.
    pub error_counts: OrderedNameMap<f64>,
    operations: Vec<TimelineOperation>,
    last_operation_id: f64,
}

#[derive(Clone, Copy)]
pub struct SensorSample {
    pub time_s: f64,
    pub value: Option<f64>,
}

struct TimelineOperation {
    start_s: f64,
    /// An error has none, as in `summary`.
    latency_ms: Option<f32>,
    node: Option<u16>,
    is_ok: bool,
    failure_kind: Option<u8>,
}

/// The operations that were due in a stretch of time.
#[derive(Clone, Default)]
pub struct TimelineBucket {
    pub seconds: Range<f64>,
    pub ok: f64,
    pub failures: [f64; FAILURE_KINDS.len()],
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl TimelineBucket {
    pub fn per_second(&self, count: f64) -> f64 {
        count / (self.seconds.end - self.seconds.start)
    }
}

/// The least of 1, 2 and 5 times a power of ten that is no smaller.
pub fn round_up_to_nice(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 5.0]
        .map(|times| times * power)
        .into_iter()
        .find(|&round| round >= value * (1.0 - 1e-9))
        .unwrap_or(10.0 * power)
}

impl ExperimentTimeline {
    /// Reads the variant in focus. Of its operations, only those that are new since the last time.
    pub fn update(&mut self, file: &ResultsFile, max_logs: usize) -> Result<()> {
        let about =
            NamedRow::query_all(file, "SELECT duration_s, seconds, finished FROM about")?.pop().unwrap_or_default();
        self.planned_s = about.number_or_zero("duration_s").max(1e-3);
        let unsettled_s = if about.is_true("finished") { 0.0 } else { COMMIT_LAG_S };
        self.recorded_s = (about.number_or_zero("seconds") - unsettled_s).clamp(0.0, self.planned_s);
        self.duration_s = round_up_to_nice(self.recorded_s.max(10.0)).clamp(self.recorded_s, self.planned_s);
        let node = |row: &NamedRow| (row.text("node").into(), row.text("node_group").into());
        self.nodes = NamedRow::query_all(file, "SELECT node, node_group FROM nodes")?.iter().map(node).collect();
        // So that web-10 comes after web-9.
        self.nodes.sort_by_cached_key(|name, group| (group.clone(), name.len(), name.clone()));
        self.faults = NamedRow::query_all(file, "SELECT * FROM faults ORDER BY start_s, id")?;
        self.read_operations(file)?;
        self.read_samples(file)?;
        self.read_logs(file, max_logs)
    }

    fn read_operations(&mut self, file: &ResultsFile) -> Result<()> {
        let columns = "id, start_s, latency_ms, node, outcome, mode, detail";
        file.scan(&format!("SELECT {columns} FROM operations WHERE id > {}", self.last_operation_id), |row| {
            let (outcome, mode) = (row.text(4), row.text(5));
            let failure = FAILURE_KINDS.iter().rposition(|&name| [outcome, mode].contains(&Some(name)));
            self.last_operation_id = self.last_operation_id.max(row.number(0).unwrap_or(0.0));
            self.operations.push(TimelineOperation {
                start_s: row.number(1).unwrap_or(0.0),
                latency_ms: row.number(2).filter(|_| mode != Some("error")).map(|time| time as f32),
                node: row.text(3).and_then(|node| self.nodes.get_index_of(node)).map(|index| index as u16),
                is_ok: outcome == Some("ok"),
                failure_kind: failure.map(|index| index as u8),
            });
            let has_room =
                |detail: &&str| self.error_counts.len() < MAX_ERROR_MESSAGES || self.error_counts.contains_key(*detail);
            if let Some(detail) = row.text(6).filter(has_room) {
                *get_or_insert_default(&mut self.error_counts, detail).1 += 1.0;
            }
        })?;
        self.error_counts.sort_by(|_, one, _, other| other.total_cmp(one));
        Ok(())
    }

    fn read_samples(&mut self, file: &ResultsFile) -> Result<()> {
        self.sensors.clear();
        file.scan("SELECT sensor, node, time_s, value FROM samples", |row| {
            let [sensor, node] = [0, 1].map(|column| row.text(column).unwrap_or_default());
            let value = row.number(3).filter(|value| value.is_finite());
            get_or_insert_default(get_or_insert_default(&mut self.sensors, sensor).1, node)
                .1
                .push(SensorSample { time_s: row.number(2).unwrap_or(0.0), value });
        })?;
        for nodes in self.sensors.values_mut() {
            nodes.sort_by_cached_key(|node, _| self.nodes.get_index_of(node));
            nodes.values_mut().for_each(|samples| samples.sort_by(|one, other| one.time_s.total_cmp(&other.time_s)));
        }
        Ok(())
    }

    fn read_logs(&mut self, file: &ResultsFile, most: usize) -> Result<()> {
        let mut edges: Vec<_> =
            self.faults.iter().flat_map(|hit| [hit.number("start_s"), hit.number("end_s")]).flatten().collect();
        // Without faults, and in a run that is going on, the latest lines tell most.
        edges.extend((edges.is_empty() || self.recorded_s < self.planned_s).then_some(self.recorded_s));
        edges.sort_by(f64::total_cmp);
        let mut ranked = Vec::new();
        self.log_times.clear();
        file.scan("SELECT id, time_s FROM logs", |row| {
            let [id, time_s] = [0, 1].map(|column| row.number(column).unwrap_or(0.0));
            let next = edges.partition_point(|&edge| edge < time_s);
            let near = edges[next.saturating_sub(1)..].iter().take(2);
            ranked.push((near.map(|edge| (edge - time_s).abs()).fold(f64::MAX, f64::min), id));
            self.log_times.push(time_s);
        })?;
        ranked.sort_by(|one, other| one.0.total_cmp(&other.0));
        let ids = ranked.iter().take(most).map(|(_, id)| id.to_string()).collect::<Vec<_>>().join(", ");
        self.logs = NamedRow::query_all(file, &format!("SELECT * FROM logs WHERE id IN ({ids}) ORDER BY time_s, id"))?;
        Ok(())
    }

    pub fn has_operations(&self) -> bool {
        !self.operations.is_empty()
    }

    pub fn bucket_s(&self) -> f64 {
        let rate = self.operations.len() as f64 / self.recorded_s.max(0.1);
        let for_enough = if rate > 0.0 { (MIN_OPERATIONS_PER_BUCKET / rate).min(self.duration_s / 20.0) } else { 0.0 };
        round_up_to_nice(for_enough.max(self.duration_s / MAX_BUCKETS))
    }

    pub fn buckets(&self) -> Vec<TimelineBucket> {
        let step_s = self.bucket_s();
        // A scrap of a step at the end would have a rate that means little, so the last whole one takes it in.
        let count = (self.recorded_s / step_s + 0.5) as usize;
        let edge = |index: usize| if index == count { self.recorded_s } else { index as f64 * step_s };
        let mut steps: Vec<_> = (0..count)
            .map(|index| {
                (TimelineBucket { seconds: edge(index)..edge(index + 1), ..TimelineBucket::default() }, vec![])
            })
            .collect();
        for operation in self.operations.iter().filter(|operation| count > 0 && operation.start_s < self.recorded_s) {
            let (step, latencies) = &mut steps[((operation.start_s / step_s + 1e-6) as usize).min(count - 1)];
            step.ok += f64::from(operation.is_ok);
            operation.failure_kind.into_iter().for_each(|failure| step.failures[usize::from(failure)] += 1.0);
            latencies.extend(operation.latency_ms);
        }
        let with_percentiles = |(step, mut latencies): (TimelineBucket, Vec<f32>)| {
            let [p50_ms, p99_ms] = [0.5, 0.99].map(|share| {
                let rank = ((share * latencies.len() as f64).ceil() as usize).checked_sub(1)?;
                Some(f64::from(*latencies.select_nth_unstable_by(rank, f32::total_cmp).1))
            });
            TimelineBucket { p50_ms, p99_ms, ..step }
        };
        steps.into_iter().map(with_percentiles).collect()
    }

    /// For each node, when the operations that went wrong on it were due.
    pub fn failure_times_by_node(&self) -> Vec<Vec<f64>> {
        let mut times = vec![Vec::new(); self.nodes.len()];
        for operation in self.operations.iter().filter(|operation| operation.failure_kind.is_some()) {
            operation.node.into_iter().for_each(|node| times[usize::from(node)].push(operation.start_s));
        }
        times
    }

    /// A fault that was never taken back lasts to the end.
    pub fn fault_window(&self, hit: &NamedRow) -> Range<f64> {
        hit.number_or_zero("start_s")..hit.number("end_s").unwrap_or(self.recorded_s).max(hit.number_or_zero("start_s"))
    }

    /// The stretches in which a sensor had this value.
    pub fn intervals_with_value(&self, samples: &[SensorSample], value: f64) -> Vec<Range<f64>> {
        let ends = samples.iter().skip(1).map(|next| next.time_s).chain([self.recorded_s]);
        let all = samples.iter().zip(ends).filter(|(sample, _)| sample.value == Some(value));
        all.map(|(sample, end)| sample.time_s..end.min(self.recorded_s)).filter(|seconds| !seconds.is_empty()).collect()
    }
}

/// For each step the most that a sensor read in it, or else what it last read.
pub fn resampled(samples: &[SensorSample], steps: &[TimelineBucket]) -> Vec<Option<f64>> {
    let value = |step: &TimelineBucket| {
        let [start, end] =
            [step.seconds.start, step.seconds.end].map(|time| samples.partition_point(|it| it.time_s < time));
        let within = &samples[start.min(end.saturating_sub(1))..end];
        within.iter().filter_map(|sample| sample.value).reduce(f64::max)
    };
    steps.iter().map(value).collect()
}

/// How fast a counter rose from each sample to the next.
pub fn counter_rates(samples: &[SensorSample]) -> Vec<SensorSample> {
    let rate = |pair: &[SensorSample]| {
        let rise = pair[1].value.zip(pair[0].value).map(|(now, then)| (now - then) / (pair[1].time_s - pair[0].time_s));
        SensorSample { time_s: pair[0].time_s, value: rise.filter(|rise| rise.is_finite() && *rise >= 0.0) }
    };
    samples.windows(2).map(rate).collect()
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
                failure_kind: (!is_ok).then_some(0),
            }
        };
        let operations = (0..(rate as f64 * duration_s) as usize).map(operation).collect();
        ExperimentTimeline { duration_s, recorded_s: duration_s, operations, ..ExperimentTimeline::default() }
    }

    #[test]
    fn an_outage_is_a_dip_to_nothing_with_no_latency() {
        let steps = steady(200, 10.0, 2.0..3.0).buckets();
        for (index, step) in steps.iter().enumerate() {
            let expected = if (20..30).contains(&index) { (0.0, 20.0, false) } else { (20.0, 0.0, true) };
            assert_eq!((step.ok, step.failures[0], step.p99_ms.is_some()), expected, "step {index}");
        }
        assert_eq!((steps.len(), steps[1].p50_ms, steps[1].p99_ms), (100, Some(29.0), Some(39.0)));
    }

    #[test]
    fn a_sensor_keeps_its_value_until_the_next_and_has_none_while_its_node_is_down() {
        let samples = [(0.5, Some(1.0)), (1.2, Some(7.0)), (1.4, Some(2.0)), (3.5, None)];
        let samples = samples.map(|(time_s, value)| SensorSample { time_s, value });
        let steps: Vec<_> = (-1..5)
            .map(|at| TimelineBucket { seconds: at.into()..f64::from(at + 1), ..TimelineBucket::default() })
            .collect();
        assert_eq!(resampled(&samples, &steps), [None, Some(1.0), Some(7.0), Some(2.0), None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_steps_cover_the_run_and_count_each_operation_once(rate in 1usize..300, duration_s in 0.5..40.0) {
            let timeline = steady(rate, duration_s, 0.3..0.4);
            let steps = timeline.buckets();
            prop_assert!(steps.len() <= 240 && steps[steps.len() - 1].seconds.end == duration_s);
            let counted: f64 = steps.iter().map(|step| step.ok + step.failures[0]).sum();
            prop_assert_eq!(counted as usize, timeline.operations.len());
        }
    }
}
