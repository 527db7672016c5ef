//! Records the values of a node's sensors.

use super::handle::NodeHandle;
use crate::file::SensorConfig;
use crate::run::ExperimentRunContext;
use regex::Regex;
use results::service::{BUILT_IN_SENSORS, ServiceEventRecord};

/// The built-in sensor that is 1 while a node is running, and otherwise 0.
const UP_SENSOR: &str = "up";

/// One of the user's sensors, with the nodes on this machine that it measures.
pub struct SensorWithLocalNodes<'a> {
    pub name: &'a str,
    pub config: &'a SensorConfig,
    pub nodes: Vec<usize>,
}

/// Lists the user's sensors, each with its nodes on this machine.
pub fn local_sensors(run: &ExperimentRunContext) -> impl Iterator<Item = SensorWithLocalNodes<'_>> {
    let layout = run.layout();
    run.variant.experiment.sensors.iter().map(|(name, config)| {
        let mut nodes = layout.resolve_or_all_nodes(&config.nodes);
        nodes.retain(|&node| layout.is_local(node));
        SensorWithLocalNodes { name, config, nodes }
    })
}

/// Records the current values of some of a node's sensors. `None` is a value that is unknown.
pub fn record_samples<'a>(
    run: &ExperimentRunContext,
    node: &NodeHandle,
    values: impl IntoIterator<Item = (&'a str, Option<f64>)>,
) {
    let time_s = run.clock.uptime_s();
    let sample = |(sensor, value): (&str, _)| ServiceEventRecord::Sample {
        time_s,
        node: node.name.clone(),
        sensor: sensor.into(),
        value,
    };
    run.recorder.record_all(values.into_iter().map(sample).collect());
}

/// Whether a log sensor with this pattern counts lines. Otherwise it reads a number from the pattern's first group.
pub fn counts_lines(pattern: &Regex) -> bool {
    pattern.captures_len() == 1
}

/// Records that a node has started or ended, which cannot wait for the next sample. A start resets the counts of log
/// lines, and an exit makes all other values unknown.
pub fn record_up_or_down(run: &ExperimentRunContext, node: &NodeHandle) {
    let sensors = local_sensors(run).filter(|sensor| sensor.nodes.contains(&node.index));
    if node.current_state().is_running {
        let is_counter = |sensor: &SensorWithLocalNodes| {
            sensor.config.log.as_ref().is_some_and(|log| Regex::new(log).is_ok_and(|pattern| counts_lines(&pattern)))
        };
        let resets = sensors.filter(is_counter).map(|sensor| (sensor.name, Some(0.0)));
        record_samples(run, node, [(UP_SENSOR, Some(1.0))].into_iter().chain(resets));
    } else {
        let built_in = BUILT_IN_SENSORS.into_iter().filter(|&name| name != UP_SENSOR);
        let unknown = sensors.map(|sensor| sensor.name).chain(built_in).map(|name| (name, None));
        record_samples(run, node, [(UP_SENSOR, Some(0.0))].into_iter().chain(unknown));
    }
}
