//! Makes a run inconclusive if something that bears on its verdict reads a log that has been capped.

use super::log_cap::LogOmissions;
use crate::file::ExperimentVariant;
use crate::trigger_placement::may_read_view;

/// Names the first of the file's queries that may read one of these views.
fn first_reader(variant: &ExperimentVariant, views: &[&str]) -> Option<String> {
    variant.queries().find(|(_, sql)| may_read_view(sql, views)).map(|(description, _)| description)
}

/// Names the first sensor or fault that matches a pattern against the lines of the logs.
fn first_pattern_user(variant: &ExperimentVariant) -> Option<String> {
    let experiment = &variant.experiment;
    let sensor = experiment.sensors.iter().find(|(_, sensor)| sensor.log.is_some());
    let fault = || experiment.faults.iter().find(|fault| fault.schedule.trigger.log_pattern().is_some());
    sensor.map(|(name, _)| format!("the sensor {name}")).or_else(|| Some(fault()?.display_name()))
}

/// Gives the reasons why the run can no longer pass, now that a node's omissions have gone from `before` to `after`.
pub fn reasons_for_doubt(
    variant: &ExperimentVariant,
    node: &str,
    before: LogOmissions,
    after: LogOmissions,
) -> Vec<String> {
    let advice = "Count lines with a log sensor, which sees them all, or have the node log less.";
    let capped = |reader| format!("The log of {node} is too large to be kept whole, and {reader} reads it. {advice}");
    let mut reasons = Vec::new();
    if after.affects_logs && !before.affects_logs {
        reasons.extend(first_reader(variant, &["logs", "log"]).map(capped));
    }
    if after.affects_events && !before.affects_events {
        reasons.extend(first_reader(variant, &["events"]).map(capped));
    }
    if after.affects_patterns && !before.affects_patterns {
        reasons.extend(first_pattern_user(variant).map(|user| {
            format!("{node} logged a line of over 1 MiB, which {user} saw in pieces and may have miscounted. Have it log shorter lines.")
        }));
    }
    reasons
}
