//! Reads what a search needs from the results file of one run.

use super::log_patterns::log_pattern;
use super::template::step_name;
use crate::planning::{Observation, Purpose, RunOutcome, RunVerdict, Symptom, Trial};
use crate::schedule::{Moment, NodeEvent, SearchSpace};
use anyhow::Result;
use results::service::{DiskOperationKind, NoteEffect};
use results::{DEFAULT_VARIANT, ResultsFile, RunFailureReason, Verdict, VerdictStatus};
use std::collections::BTreeMap;
use std::path::Path;

/// The most log lines of a run that are searched for new behaviour.
const MAX_LOG_LINES: usize = 20_000;
/// A kind of line that a run logs more often than this marks no particular moment.
const MAX_LINES_OF_A_KIND: u32 = 40;
/// What a node logs this soon before it ends, such as a stack trace, is no moment for another fault. On a busy machine
/// such lines can also be read just after the exit.
const FINAL_OUTPUT_S: f64 = 0.1;
const MAX_OBSERVATIONS: usize = 300;
/// A service has settled late if that took more than this share of the time allowed.
const LATE_SETTLE_SHARE: f64 = 0.25;

fn to_ms(seconds: f64) -> u32 {
    (seconds * 1000.0) as u32
}

fn run_verdict(file: &ResultsFile, verdict: &Verdict, lacks_faults: bool) -> Result<RunVerdict> {
    let violations = verdict.reasons.iter().filter_map(|reason| match reason {
        RunFailureReason::SafetyViolation(measure) => Some(Symptom::Violation(*measure)),
        _ => None,
    });
    let sql = format!("SELECT count(*) > 0 FROM notes WHERE effect = '{}'", NoteEffect::CannotRestart.name());
    let symptoms: Vec<_> = violations.chain(file.row::<bool>(&sql)?.then_some(Symptom::CannotRestart)).collect();
    Ok(if !symptoms.is_empty() {
        RunVerdict::Fail(symptoms)
    } else if let Some(error) = verdict.error() {
        RunVerdict::CouldNotRun(error.into())
    } else if verdict.status != VerdictStatus::Passed {
        // A run can also fail because faultload could not carry a fault through, which says nothing of the service.
        let reasons = report::service_verdict_text(file)?.complaints.into_iter().chain(verdict.failure_messages());
        RunVerdict::Inconclusive(reasons.into_iter().next().unwrap_or("The run did not finish.".into()))
    } else if lacks_faults {
        RunVerdict::Inconclusive("None of the run's faults was applied.".into())
    } else {
        RunVerdict::Pass
    })
}

/// Finds the first time of each kind of file operation in the measured time, and of log line from `from_ms` on.
fn observations(file: &ResultsFile, space: &SearchSpace, from_ms: u32) -> Result<Vec<Observation>> {
    let mut seen = BTreeMap::<Moment, (f64, u32)>::new();
    let mut add = |node: &str, event, time_s: f64| {
        if let Some(group) = space.group_of(node) {
            let (first_s, count) = seen.entry(Moment { group, event }).or_insert((time_s, 0));
            (*first_s, *count) = (first_s.min(time_s), *count + 1);
        }
    };
    let sql = format!(
        "SELECT node, substr(line, 1, 400), time_s FROM logs WHERE 1000 * time_s >= {from_ms} ORDER BY id LIMIT {MAX_LOG_LINES}"
    );
    let exits: Vec<(String, f64)> = file.rows("SELECT node, time_s FROM samples WHERE sensor = 'up' AND value = 0")?;
    for (node, line, time_s) in file.rows::<(String, String, f64)>(&sql)? {
        let precedes_exit =
            |(ended, exit_s): &(String, f64)| *ended == node && (exit_s - time_s).abs() < FINAL_OUTPUT_S;
        if let Some(pattern) = log_pattern(&line).filter(|_| !exits.iter().any(precedes_exit)) {
            add(&node, NodeEvent::Log(pattern), time_s);
        }
    }
    let sql = "SELECT node, operation, path, first_s FROM disk_operations WHERE path != '.'";
    for (node, operation, path, first_s) in file.rows::<(String, DiskOperationKind, String, f64)>(sql)? {
        add(&node, NodeEvent::Disk(operation, Some(path)), first_s);
    }
    let mut found: Vec<_> = seen.into_iter().filter(|(_, (_, count))| *count <= MAX_LINES_OF_A_KIND).collect();
    found.sort_by_key(|(_, (_, count))| *count);
    found.truncate(MAX_OBSERVATIONS);
    Ok(found.into_iter().map(|(moment, (first_s, _))| Observation { moment, time_ms: to_ms(first_s) }).collect())
}

/// Reads the outcome of a trial from its results file. `full_settle_ms` is the `settle` of the user's file.
pub fn read_outcome(path: &Path, trial: &Trial, space: &SearchSpace, full_settle_ms: u32) -> Result<RunOutcome> {
    let mut file = ResultsFile::open(path)?;
    file.select_variant(DEFAULT_VARIANT)?;
    let verdict = file.verdict(DEFAULT_VARIANT)?;
    let applied_names: Vec<String> = file.rows("SELECT DISTINCT name FROM faults WHERE applied AND name NOTNULL")?;
    let steps = 0..trial.schedule.0.len();
    let applied: Vec<_> = steps.clone().filter(|&index| applied_names.contains(&step_name(index))).collect();
    let violated = verdict.service.violations.iter().map(|violation| violation.measure);
    let mut allowed_violations: Vec<_> =
        violated.filter(|measure| verdict.service.allowances.contains_key(measure)).collect();
    allowed_violations.dedup();
    let is_exploring = matches!(trial.purpose, Purpose::Baseline | Purpose::Explore);
    let settle_sql = "SELECT ifnull(max(read_s) - (SELECT max(duration_s) FROM about), 0.0) FROM final_nodes";
    let settle_ms = to_ms(file.row(settle_sql)?);
    let first_success_ms = to_ms(file.row("SELECT ifnull(min(start_s), 0.0) FROM operations WHERE outcome = 'ok'")?);
    // A line from the service's first start, such as that of an election, would hide its return after a fault.
    let started_ms = steps.clone().map(|index| trial.schedule.earliest_ms(index)).fold(first_success_ms, u32::min);
    Ok(RunOutcome {
        verdict: run_verdict(&file, &verdict, applied.is_empty() && !steps.is_empty())?,
        applied,
        allowed_violations,
        observations: if is_exploring { observations(&file, space, started_ms)? } else { Vec::new() },
        first_success_ms,
        settle_ms,
        settled_late: f64::from(settle_ms) > LATE_SETTLE_SHARE * f64::from(full_settle_ms),
        was_overloaded: file.row("SELECT kept_up IS 0 FROM summary")?,
    })
}
