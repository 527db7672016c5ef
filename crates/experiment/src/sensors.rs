//! Reads the sensors of the nodes on this machine, both the built-in ones and the user's.

use crate::file::SensorConfig;
use crate::nodes::samples::{self, SensorWithLocalNodes, local_sensors, record_samples};
use crate::nodes::{NodeHandle, RunNodeHandles};
use crate::run::{ExperimentRunContext, ServiceRunPhase};
use anyhow::{Context, Result, anyhow};
use futures_util::future::{LocalBoxFuture, join_all};
use node::protocol::{NodeAgentJob, NodeResourceUsage};
use regex::Regex;
use results::service::BUILT_IN_SENSORS;
use spec::values::duration_or_millis;
use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

/// The most characters of an answer that an error message quotes.
const MAX_QUOTED_CHARS: usize = 80;

/// Reads a finite number, or `true` or `false` as 1 or 0.
fn parse_number(text: &str) -> Option<f64> {
    match text.trim().to_lowercase().as_str() {
        "true" => Some(1.0),
        "false" => Some(0.0),
        other => other.parse().ok().filter(|number: &f64| number.is_finite()),
    }
}

/// Sums the series on a Prometheus page that have the name and the labels of `wanted`, such as `requests{code="500"}`.
fn sum_prometheus_metric(page: &str, wanted: &str) -> Option<f64> {
    let (name, wanted_labels) = wanted.trim_end_matches('}').split_once('{').unwrap_or((wanted, ""));
    let wanted_labels = wanted_labels.split(',').map(str::trim).filter(|label| !label.is_empty());
    let value_of = |line: &str| {
        let rest = line.strip_prefix(name.trim())?;
        let (labels, rest) = match rest.strip_prefix('{') {
            Some(rest) => rest.rsplit_once('}')?,
            None => ("", rest.strip_prefix([' ', '\t'])?),
        };
        let has_label = |label: &str| format!(",{labels},").contains(&format!(",{label},"));
        parse_number(rest.split_whitespace().next()?).filter(|_| wanted_labels.clone().all(has_label))
    };
    page.lines().filter_map(value_of).reduce(|sum, value| sum + value)
}

/// How many matching lines get a sample each. After that, lines that arrive together share one, with the exact count.
const MAX_SAMPLED_LOG_LINES: u64 = 10_000;

/// How many lines have matched a log sensor in one generation of a node.
#[derive(Clone, Copy, Default)]
struct LogSensorMatchCount {
    generation: u64,
    lines: u64,
}

/// Makes the sensors that have a `log` pattern record a sample for each matching line.
pub fn watch_logs(nodes: &RunNodeHandles) -> Result<()> {
    for SensorWithLocalNodes { name, config, nodes: watched } in local_sensors(&nodes.run) {
        let Some(pattern) = config.log.as_deref().map(Regex::new).transpose()? else { continue };
        let run = nodes.run.clone();
        let name = name.to_owned();
        let mut counts = vec![LogSensorMatchCount::default(); nodes.len()];
        nodes.watch_logs(move |node, line| {
            let state = node.current_state();
            if !state.is_running || !watched.contains(&node.index) {
                return true;
            }
            let Some(found) = pattern.captures(line) else { return true };
            let value = if samples::counts_lines(&pattern) {
                let count = &mut counts[node.index];
                if count.generation != state.generation {
                    *count = LogSensorMatchCount { generation: state.generation, lines: 0 };
                }
                count.lines += 1;
                if count.lines > MAX_SAMPLED_LOG_LINES {
                    node.deferred_log_counts.borrow_mut().insert(name.clone(), count.lines as f64);
                    return true;
                }
                Some(count.lines as f64)
            } else {
                found.get(1).and_then(|text| parse_number(text.as_str()))
            };
            record_samples(&run, node, [(&*name, value)]);
            true
        });
    }
    Ok(())
}

/// Starts to sample the sensors that are polled. It returns once each has been read, so that the first triggers have
/// values to go by.
pub async fn start(nodes: &Rc<RunNodeHandles>) -> Result<()> {
    let run = &nodes.run;
    let mut first_samples: Vec<LocalBoxFuture<()>> = Vec::new();
    for index in run.layout().local_nodes() {
        let nodes = nodes.clone();
        let mut previous = None;
        let sample = async move || sample_usage(&nodes.run, &nodes[index], &mut previous).await;
        let every = duration_or_millis(run.variant.experiment.sample_every, 500);
        first_samples.push(Box::pin(sample_periodically(run, every, sample)));
    }
    for SensorWithLocalNodes { name, config, nodes: measured } in
        local_sensors(run).filter(|sensor| sensor.config.log.is_none())
    {
        let sensor = Rc::new(PolledExperimentSensor {
            name: name.into(),
            config: config.clone(),
            pattern: config.pattern.as_deref().map(Regex::new).transpose()?,
            has_noted_failure: Cell::new(false),
        });
        for index in measured {
            let nodes = nodes.clone();
            let sensor = sensor.clone();
            let sample = async move || sensor.sample(&nodes.run, &nodes[index]).await;
            first_samples.push(Box::pin(sample_periodically(run, duration_or_millis(config.every, 1000), sample)));
        }
    }
    join_all(first_samples).await;
    Ok(())
}

/// Takes one sample now, and then one at each interval in the background until the measured time is over.
async fn sample_periodically(run: &Rc<ExperimentRunContext>, every: Duration, mut sample: impl AsyncFnMut() + 'static) {
    sample().await;
    let run = run.clone();
    tokio::task::spawn_local(async move {
        let mut ticks = interval_at(Instant::now() + every, every);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            if run.clock.phase() > ServiceRunPhase::Measuring {
                return;
            }
            sample().await;
        }
    });
}

/// Awaits a reading of a node, and returns it unless the node has been down at any time meanwhile.
async fn if_node_stays_up<T>(node: &NodeHandle, reading: impl Future<Output = T>) -> Option<T> {
    let before = node.current_state();
    if !before.is_running {
        return None;
    }
    let value = reading.await;
    let after = node.current_state();
    (after.is_running && after.generation == before.generation).then_some(value)
}

/// A reading of a node's processor time, from which the next reading gives its load.
struct NodeCpuTimeReading {
    generation: u64,
    uptime_s: f64,
    cpu_seconds: f64,
}

/// Records the built-in sensors of a node.
async fn sample_usage(run: &ExperimentRunContext, node: &NodeHandle, previous: &mut Option<NodeCpuTimeReading>) {
    let Some(Ok(usage)) = if_node_stays_up(node, node.agent.measure_usage()).await else {
        if !node.current_state().is_running {
            samples::record_up_or_down(run, node);
        }
        return;
    };
    let NodeResourceUsage { cpu_seconds, memory, bytes_in, bytes_out } = usage;
    let generation = node.current_state().generation;
    let uptime_s = run.clock.uptime_s();
    let earlier = previous.replace(NodeCpuTimeReading { generation, uptime_s, cpu_seconds });
    let load = earlier
        .filter(|earlier| earlier.generation == generation)
        .map(|earlier| (cpu_seconds - earlier.cpu_seconds).max(0.0) / (uptime_s - earlier.uptime_s));
    let values = [Some(1.0), load, Some(memory as f64), Some(bytes_in as f64), Some(bytes_out as f64)];
    record_samples(run, node, BUILT_IN_SENSORS.into_iter().zip(values).filter(|(_, value)| value.is_some()));
}

/// One of the user's sensors that is read by running a command or by an HTTP request.
struct PolledExperimentSensor {
    name: String,
    config: SensorConfig,
    pattern: Option<Regex>,
    /// Whether the results have a note that the sensor failed. One is enough for all nodes.
    has_noted_failure: Cell<bool>,
}

impl PolledExperimentSensor {
    /// Reads the sensor on one node, and records the value, which is unknown if the reading fails.
    async fn sample(&self, run: &ExperimentRunContext, node: &NodeHandle) {
        let Some(value) = if_node_stays_up(node, self.read(run, node)).await else { return };
        // Before any fault, the sensor is more likely to be at fault than the node.
        if let Err(error) = &value
            && !run.firings.has_any_fired()
            && !self.has_noted_failure.replace(true)
        {
            run.recorder.note(format!("The sensor {} failed on {} before any fault: {error}.", self.name, node.name));
        }
        record_samples(run, node, [(&*self.name, value.ok())]);
    }

    async fn read(&self, run: &ExperimentRunContext, node: &NodeHandle) -> Result<f64> {
        let config = &self.config;
        let job = match &config.command {
            Some(command) => NodeAgentJob::Shell(command.clone()),
            None => NodeAgentJob::Fetch {
                address: (run.layout().hosts[node.index].address, config.port.context("it has no port")?).into(),
                path: config.path.as_deref().unwrap_or(if config.metric.is_some() { "/metrics" } else { "/" }).into(),
            },
        };
        let limit = duration_or_millis(config.timeout, 2000);
        let answer = timeout(limit, node.agent.spawn_job(job).wait()).await;
        let text = answer.map_err(|_| anyhow!("no answer within {limit:?}"))??;
        if let Some(wanted) = &config.metric {
            return sum_prometheus_metric(&text, wanted).with_context(|| format!("there is no series {wanted}"));
        }
        let value = match &self.pattern {
            Some(pattern) => {
                pattern.captures(&text).and_then(|found| parse_number(found.get(1).or(found.get(0))?.as_str()))
            }
            None => parse_number(&text),
        };
        value.with_context(|| {
            format!("there is no number in {:?}", text.chars().take(MAX_QUOTED_CHARS).collect::<String>())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_is_the_sum_of_the_series_that_match_and_of_no_others() {
        let page = "# HELP calls All\ncalls{code=\"200\",path=\"/a b}\"} 5\ncalls{code=\"500\"} 2e1 1700000000\ncalls_total 99\nup 1\n";
        let values = ["calls", "calls{code=\"500\"}", "up", "calls{code=\"50\"}", "call"]
            .map(|wanted| sum_prometheus_metric(page, wanted));
        assert_eq!(values, [Some(25.0), Some(20.0), Some(1.0), None, None]);
    }

    proptest::proptest! {
        #[test]
        fn any_page_gives_a_number_or_none(page in r#"(a|é|\{|\}|b="1"|,| |\n|1|e9|nan){0,20}"#, wanted in r#"(a|é|\{|\}|b="1"|,){0,5}"#) {
            assert!(sum_prometheus_metric(&page, &wanted).is_none_or(|sum| !sum.is_nan()));
        }
    }
}
