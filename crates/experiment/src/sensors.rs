//! Reads the sensors of every node, the built-in ones and the user's.

use crate::file::types::SensorConfig;
use crate::runner::{RunContext, RunContextRef, RunPhase};
use anyhow::{Context, Result, anyhow};
use futures_util::future::{LocalBoxFuture, join_all};
use node::protocol::{NodeAgentRequest, NodeAgentResponse, NodeJob, NodeResourceUsage};
use regex::Regex;
use results::service::{BUILT_IN_SENSORS, ExperimentRecord};
use spec::values::duration_or_millis;
use std::cell::Cell;
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

fn record_samples<'a>(context: &RunContext, node: usize, values: impl IntoIterator<Item = (&'a str, Option<f64>)>) {
    let (time_s, name) = (context.uptime_s(), &context.nodes[node].name);
    let sample = |(sensor, value): (&str, _)| ExperimentRecord::Sample {
        time_s,
        node: name.clone(),
        sensor: sensor.into(),
        value,
    };
    context.recorder.record_all(values.into_iter().map(sample).collect());
}

/// The user's, each with the nodes on this machine that have it.
fn local_sensors(context: &RunContext) -> impl Iterator<Item = (&str, &SensorConfig, Vec<usize>)> {
    let sensors = context.variant.experiment.sensors.iter();
    let layout = &context.variant.layout;
    let nodes = |sensor: &SensorConfig| {
        layout.resolve_or_all_nodes(&sensor.nodes).into_iter().filter(|&it| layout.is_local(it)).collect()
    };
    sensors.map(move |(name, sensor)| (name.as_str(), sensor, nodes(sensor)))
}

/// To be called when a node has started or ended, which cannot wait for the next sample.
pub fn record_node_state(context: &RunContext, node: usize) {
    let is_running = context.nodes[node].current_state().is_running;
    let own = local_sensors(context).filter(|(.., nodes)| nodes.contains(&node));
    let others: Vec<_> = match is_running {
        // A count of log lines starts afresh with each life of the node.
        true => own
            .filter(|(_, sensor, _)| sensor.log.as_ref().is_some_and(|log| counts_lines(log)))
            .map(|(name, ..)| (name, Some(0.0)))
            .collect(),
        false => {
            own.map(|(name, ..)| name).chain(BUILT_IN_SENSORS[1..].iter().copied()).map(|name| (name, None)).collect()
        }
    };
    record_samples(context, node, [("up", Some(u8::from(is_running).into()))].into_iter().chain(others));
}

fn counts_lines(pattern: &str) -> bool {
    Regex::new(pattern).is_ok_and(|pattern| pattern.captures_len() == 1)
}

fn parse_number(text: &str) -> Option<f64> {
    match text.trim().to_lowercase().as_str() {
        "true" => Some(1.0),
        "false" => Some(0.0),
        other => other.parse().ok().filter(|number: &f64| number.is_finite()),
    }
}

/// The sum of the series that have the name and the labels of `wanted`, such as `requests{code="500"}`.
fn sum_prometheus_metric(page: &str, wanted: &str) -> Option<f64> {
    let (name, labels) = wanted.trim_end_matches('}').split_once('{').unwrap_or((wanted, ""));
    let value = |line: &str| {
        let rest = line.strip_prefix(name.trim())?;
        let (own, rest) = if let Some(rest) = rest.strip_prefix('{') {
            rest.rsplit_once('}')?
        } else {
            ("", rest.strip_prefix([' ', '\t'])?)
        };
        let has = |label: &str| format!(",{own},").contains(&format!(",{},", label.trim()));
        parse_number(rest.split_whitespace().next()?)
            .filter(|_| labels.split(',').filter(|label| !label.trim().is_empty()).all(has))
    };
    page.lines().filter_map(value).reduce(|sum, value| sum + value)
}

pub fn watch_logs(context: RunContextRef) -> Result<()> {
    for (name, sensor, nodes) in local_sensors(context) {
        let Some(pattern) = sensor.log.as_deref().map(Regex::new).transpose()? else { continue };
        // For each node, in which of its lives, and how many.
        let mut counts = vec![(0, 0.0); context.nodes.len()];
        context.watch_logs(move |node, line| {
            let state = context.nodes[node].current_state();
            if let Some(found) = pattern.captures(line).filter(|_| state.is_running && nodes.contains(&node)) {
                counts[node] =
                    (state.generation, if counts[node].0 == state.generation { counts[node].1 + 1.0 } else { 1.0 });
                let value = if pattern.captures_len() == 1 {
                    Some(counts[node].1)
                } else {
                    found.get(1).and_then(|text| parse_number(text.as_str()))
                };
                record_samples(context, node, [(name, value)]);
            }
            true
        });
    }
    Ok(())
}

async fn read_sensor(context: &RunContext, node: usize, sensor: &SensorConfig, pattern: Option<&Regex>) -> Result<f64> {
    let job = match (&sensor.command, sensor.port) {
        (Some(command), _) => NodeJob::Shell(command.clone()),
        (None, port) => NodeJob::Fetch {
            address: (context.variant.layout.hosts[node].address, port.unwrap_or_default()).into(),
            path: sensor.path.clone().unwrap_or(if sensor.metric.is_some() { "/metrics" } else { "/" }.into()),
        },
    };
    let limit = duration_or_millis(sensor.timeout, 2000);
    let text = timeout(limit, context.nodes[node].host.spawn_job(job).wait())
        .await
        .map_err(|_| anyhow!("no answer within {limit:?}"))??;
    let value = match (&sensor.metric, pattern) {
        (Some(wanted), _) => {
            return sum_prometheus_metric(&text, wanted).with_context(|| format!("there is no series {wanted}"));
        }
        (None, Some(pattern)) => {
            pattern.captures(&text).and_then(|found| parse_number(found.get(1).or(found.get(0))?.as_str()))
        }
        (None, None) => parse_number(&text),
    };
    value.with_context(|| format!("there is no number in {:?}", text.chars().take(80).collect::<String>()))
}

/// Takes a first sample now, and then one at each interval for as long as time is measured.
async fn sample_periodically(context: RunContextRef, every: Duration, mut sample: impl AsyncFnMut() + 'static) {
    sample().await;
    context.spawn(async move {
        let mut ticks = interval_at(Instant::now() + every, every);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            if *context.phase.borrow() > RunPhase::Measuring {
                return Ok(());
            }
            sample().await;
        }
    });
}

/// The value, unless the node has been down at any time since it was asked for.
async fn if_node_stays_up<T>(context: &RunContext, node: usize, reading: impl Future<Output = T>) -> Option<T> {
    let before = Some(context.nodes[node].current_state()).filter(|state| state.is_running)?;
    let (value, after) = (reading.await, context.nodes[node].current_state());
    (after.is_running && after.generation == before.generation).then_some(value)
}

async fn sample_usage(context: RunContextRef, node: usize) {
    // In which life and when it was last measured, and its processor time then.
    let mut last = (0, 0.0, 0.0);
    let sample = async move || {
        let Some(Ok(NodeAgentResponse::Usage(usage))) =
            if_node_stays_up(context, node, context.nodes[node].host.request(NodeAgentRequest::MeasureUsage)).await
        else {
            return record_state_if_down(context, node);
        };
        let (NodeResourceUsage { cpu_seconds, memory, bytes_in, bytes_out }, generation, now) =
            (usage, context.nodes[node].current_state().generation, context.uptime_s());
        let (last_generation, then, used) = std::mem::replace(&mut last, (generation, now, cpu_seconds));
        let cpu = (last_generation == generation).then(|| (cpu_seconds - used).max(0.0) / (now - then));
        let values = [Some(1.0), cpu, Some(memory as f64), Some(bytes_in as f64), Some(bytes_out as f64)];
        record_samples(context, node, BUILT_IN_SENSORS.into_iter().zip(values).filter(|(_, value)| value.is_some()));
    };
    sample_periodically(context, duration_or_millis(context.variant.experiment.sample_every, 500), sample).await
}

fn record_state_if_down(context: &RunContext, node: usize) {
    if !context.nodes[node].current_state().is_running {
        record_node_state(context, node);
    }
}

/// Returns when each has been read once, so that the first triggers have values to go by.
pub async fn start(context: RunContextRef) -> Result<()> {
    let mut first: Vec<LocalBoxFuture<()>> = Vec::new();
    first.extend(context.variant.layout.local_nodes().map(|node| Box::pin(sample_usage(context, node)) as _));
    for (name, sensor, nodes) in local_sensors(context).filter(|(_, sensor, _)| sensor.log.is_none()) {
        let has_complained: &Cell<bool> = Box::leak(Box::default());
        for node in nodes {
            let pattern = sensor.pattern.as_deref().map(Regex::new).transpose()?;
            let sample = async move || {
                let Some(value) =
                    if_node_stays_up(context, node, read_sensor(context, node, sensor, pattern.as_ref())).await
                else {
                    return;
                };
                // Before any fault, a failure is likelier the sensor's than the node's.
                if let Some(error) =
                    value.as_ref().err().filter(|_| context.firing_count.get() == 0 && !has_complained.replace(true))
                {
                    context.recorder.note(format!(
                        "The sensor {name} failed on {} before any fault: {error}.",
                        context.nodes[node].name
                    ));
                }
                record_samples(context, node, [(name, value.ok())]);
            };
            first.push(Box::pin(sample_periodically(context, duration_or_millis(sensor.every, 1000), sample)));
        }
    }
    join_all(first).await;
    Ok(())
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
