//! Reads the sensors of every node, the built-in ones and the user's.

use crate::director::{Act, Shared, Stage};
use crate::file::types::Sensor;
use crate::file::values::or_millis;
use crate::host::protocol::{Answer, Job, Request, Usage};
use anyhow::{Context, Result, anyhow};
use futures_util::future::{LocalBoxFuture, join_all};
use regex::Regex;
use results::service::{BUILT_IN_SENSORS, Record};
use std::cell::Cell;
use std::time::Duration;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

fn record<'a>(stage: &Stage, node: usize, values: impl IntoIterator<Item = (&'a str, Option<f64>)>) {
    let (time_s, name) = (stage.age(), &stage.nodes[node].name);
    let sample =
        |(sensor, value): (&str, _)| Record::Sample { time_s, node: name.clone(), sensor: sensor.into(), value };
    stage.recorder.record_all(values.into_iter().map(sample).collect());
}

/// The user's, each with the nodes on this machine that have it.
fn all(stage: &Stage) -> impl Iterator<Item = (&str, &Sensor, Vec<usize>)> {
    let sensors = stage.variant.experiment.sensors.iter();
    let layout = &stage.variant.layout;
    let nodes =
        |sensor: &Sensor| layout.named_or_nodes(&sensor.nodes).into_iter().filter(|&it| layout.is_here(it)).collect();
    sensors.map(move |(name, sensor)| (name.as_str(), sensor, nodes(sensor)))
}

/// To be called when a node has started or ended, which cannot wait for the next sample.
pub fn note_state(stage: &Stage, node: usize) {
    let is_running = stage.nodes[node].now().is_running;
    let own = all(stage).filter(|(.., nodes)| nodes.contains(&node));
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
    record(stage, node, [("up", Some(u8::from(is_running).into()))].into_iter().chain(others));
}

fn counts_lines(pattern: &str) -> bool {
    Regex::new(pattern).is_ok_and(|pattern| pattern.captures_len() == 1)
}

fn number(text: &str) -> Option<f64> {
    match text.trim().to_lowercase().as_str() {
        "true" => Some(1.0),
        "false" => Some(0.0),
        other => other.parse().ok().filter(|number: &f64| number.is_finite()),
    }
}

/// The sum of the series that have the name and the labels of `wanted`, such as `requests{code="500"}`.
fn metric(page: &str, wanted: &str) -> Option<f64> {
    let (name, labels) = wanted.trim_end_matches('}').split_once('{').unwrap_or((wanted, ""));
    let value = |line: &str| {
        let rest = line.strip_prefix(name.trim())?;
        let (own, rest) = if let Some(rest) = rest.strip_prefix('{') {
            rest.rsplit_once('}')?
        } else {
            ("", rest.strip_prefix([' ', '\t'])?)
        };
        let has = |label: &str| format!(",{own},").contains(&format!(",{},", label.trim()));
        number(rest.split_whitespace().next()?)
            .filter(|_| labels.split(',').filter(|label| !label.trim().is_empty()).all(has))
    };
    page.lines().filter_map(value).reduce(|sum, value| sum + value)
}

pub fn watch_logs(stage: Shared) -> Result<()> {
    for (name, sensor, nodes) in all(stage) {
        let Some(pattern) = sensor.log.as_deref().map(Regex::new).transpose()? else { continue };
        // For each node, in which of its lives, and how many.
        let mut counts = vec![(0, 0.0); stage.nodes.len()];
        stage.watch_logs(move |node, line| {
            let state = stage.nodes[node].now();
            if let Some(found) = pattern.captures(line).filter(|_| state.is_running && nodes.contains(&node)) {
                counts[node] = (state.life, if counts[node].0 == state.life { counts[node].1 + 1.0 } else { 1.0 });
                let value = if pattern.captures_len() == 1 {
                    Some(counts[node].1)
                } else {
                    found.get(1).and_then(|text| number(text.as_str()))
                };
                record(stage, node, [(name, value)]);
            }
            true
        });
    }
    Ok(())
}

async fn read(stage: &Stage, node: usize, sensor: &Sensor, pattern: Option<&Regex>) -> Result<f64> {
    let job = match (&sensor.command, sensor.port) {
        (Some(command), _) => Job::Shell(command.clone()),
        (None, port) => Job::Fetch {
            address: (stage.variant.layout.hosts[node].address, port.unwrap_or_default()).into(),
            path: sensor.path.clone().unwrap_or(if sensor.metric.is_some() { "/metrics" } else { "/" }.into()),
        },
    };
    let limit = or_millis(sensor.timeout, 2000);
    let text = timeout(limit, stage.nodes[node].host.begin(job).finish())
        .await
        .map_err(|_| anyhow!("no answer within {limit:?}"))??;
    let value = match (&sensor.metric, pattern) {
        (Some(wanted), _) => return metric(&text, wanted).with_context(|| format!("there is no series {wanted}")),
        (None, Some(pattern)) => {
            pattern.captures(&text).and_then(|found| number(found.get(1).or(found.get(0))?.as_str()))
        }
        (None, None) => number(&text),
    };
    value.with_context(|| format!("there is no number in {:?}", text.chars().take(80).collect::<String>()))
}

/// Takes a first sample now, and then one at each interval for as long as time is measured.
async fn repeat(stage: Shared, every: Duration, mut sample: impl AsyncFnMut() + 'static) {
    sample().await;
    stage.spawn(async move {
        let mut ticks = interval_at(Instant::now() + every, every);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            if *stage.act.borrow() > Act::Measuring {
                return Ok(());
            }
            sample().await;
        }
    });
}

/// The value, unless the node has been down at any time since it was asked for.
async fn while_up<T>(stage: &Stage, node: usize, reading: impl Future<Output = T>) -> Option<T> {
    let before = Some(stage.nodes[node].now()).filter(|state| state.is_running)?;
    let (value, after) = (reading.await, stage.nodes[node].now());
    (after.is_running && after.life == before.life).then_some(value)
}

async fn follow_usage(stage: Shared, node: usize) {
    // In which life and when it was last measured, and its processor time then.
    let mut last = (0, 0.0, 0.0);
    let sample = async move || {
        let Some(Ok(Answer::Usage(usage))) = while_up(stage, node, stage.nodes[node].host.ask(Request::Measure)).await
        else {
            return note_state_if_down(stage, node);
        };
        let (Usage { cpu_seconds, memory, bytes_in, bytes_out }, life, now) =
            (usage, stage.nodes[node].now().life, stage.age());
        let (last_life, then, used) = std::mem::replace(&mut last, (life, now, cpu_seconds));
        let cpu = (last_life == life).then(|| (cpu_seconds - used).max(0.0) / (now - then));
        let values = [Some(1.0), cpu, Some(memory as f64), Some(bytes_in as f64), Some(bytes_out as f64)];
        record(stage, node, BUILT_IN_SENSORS.into_iter().zip(values).filter(|(_, value)| value.is_some()));
    };
    repeat(stage, or_millis(stage.variant.experiment.sample_every, 500), sample).await
}

fn note_state_if_down(stage: &Stage, node: usize) {
    if !stage.nodes[node].now().is_running {
        note_state(stage, node);
    }
}

/// Returns when each has been read once, so that the first triggers have values to go by.
pub async fn start(stage: Shared) -> Result<()> {
    let mut first: Vec<LocalBoxFuture<()>> = Vec::new();
    first.extend(stage.variant.layout.nodes_here().map(|node| Box::pin(follow_usage(stage, node)) as _));
    for (name, sensor, nodes) in all(stage).filter(|(_, sensor, _)| sensor.log.is_none()) {
        let has_complained: &Cell<bool> = Box::leak(Box::default());
        for node in nodes {
            let pattern = sensor.pattern.as_deref().map(Regex::new).transpose()?;
            let sample = async move || {
                let Some(value) = while_up(stage, node, read(stage, node, sensor, pattern.as_ref())).await else {
                    return;
                };
                // Before any fault, a failure is likelier the sensor's than the node's.
                if let Some(error) =
                    value.as_ref().err().filter(|_| stage.firings.get() == 0 && !has_complained.replace(true))
                {
                    stage.recorder.note(format!(
                        "The sensor {name} failed on {} before any fault: {error}.",
                        stage.nodes[node].name
                    ));
                }
                record(stage, node, [(name, value.ok())]);
            };
            first.push(Box::pin(repeat(stage, or_millis(sensor.every, 1000), sample)));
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
        let values =
            ["calls", "calls{code=\"500\"}", "up", "calls{code=\"50\"}", "call"].map(|wanted| metric(page, wanted));
        assert_eq!(values, [Some(25.0), Some(20.0), Some(1.0), None, None]);
    }

    proptest::proptest! {
        #[test]
        fn any_page_gives_a_number_or_none(page in r#"(a|é|\{|\}|b="1"|,| |\n|1|e9|nan){0,20}"#, wanted in r#"(a|é|\{|\}|b="1"|,){0,5}"#) {
            assert!(metric(&page, &wanted).is_none_or(|sum| !sum.is_nan()));
        }
    }
}
