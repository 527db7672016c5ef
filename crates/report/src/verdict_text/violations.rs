//! The words for safety violations.

use digest::run::RunReport;
use humanize::{format_count, format_seconds, pluralize, sanitize_line, sanitize_text};
use results::service::{MeasuredTimeWindow, SafetyMeasure, SafetyViolation};

const MAX_VALUE_CHARS: usize = 200;
const MAX_DETAIL_CHARS: usize = 2000;

/// Says what a service did, as a clause without a subject, such as `lost 17 acknowledged writes`.
fn counted_clause(measure: SafetyMeasure, count: f64) -> String {
    let counted = |noun| pluralize(count, noun);
    match measure {
        SafetyMeasure::LostWrites => format!("lost {}", counted("acknowledged write")),
        SafetyMeasure::UnexpectedValues => format!("held {} that nobody wrote", counted("unexpected value")),
        SafetyMeasure::DuplicatedValues => format!("held {}", counted("duplicated value")),
        SafetyMeasure::FailedWritesPresent => format!("kept {} that it had reported as failed", counted("write")),
        SafetyMeasure::Wrong => format!("gave {}", counted("wrong answer")),
        SafetyMeasure::Violations => format!("had {} of its data's rules", counted("violation")),
        SafetyMeasure::Anomalies if count == 1.0 => "showed 1 anomaly".into(),
        SafetyMeasure::Anomalies => format!("showed {} anomalies", format_count(count)),
        SafetyMeasure::ReorderedMessages => format!("delivered {} out of order", counted("message")),
        SafetyMeasure::Linearizable
        | SafetyMeasure::DivergedReplicas
        | SafetyMeasure::Verified
        | SafetyMeasure::UnresponsiveNodes => plain_clause(measure, false).into(),
    }
}

/// Says what one run or several did, as a clause with neither a subject nor a count, such as `lost writes`.
pub fn plain_clause(measure: SafetyMeasure, is_plural: bool) -> &'static str {
    match measure {
        SafetyMeasure::LostWrites => "lost writes",
        SafetyMeasure::UnexpectedValues => "held unexpected values",
        SafetyMeasure::DuplicatedValues => "held duplicated values",
        SafetyMeasure::FailedWritesPresent => "kept writes that had failed",
        SafetyMeasure::Wrong => "gave wrong answers",
        SafetyMeasure::Linearizable if is_plural => "were not linearizable",
        SafetyMeasure::Linearizable => "was not linearizable",
        SafetyMeasure::Anomalies => "showed anomalies",
        SafetyMeasure::ReorderedMessages => "delivered messages out of order",
        SafetyMeasure::Violations => "broke an invariant",
        SafetyMeasure::DivergedReplicas => "had replicas that diverged",
        SafetyMeasure::Verified => "failed the verify command",
        SafetyMeasure::UnresponsiveNodes => "did not answer after the faults were lifted",
    }
}

/// Describes each safety measure that a run violated, as a clause without a subject.
pub fn violation_clauses(run: &RunReport) -> Vec<String> {
    let clause = |violations: &[SafetyViolation]| {
        let SafetyViolation { measure, count, .. } = violations[0];
        // The counts of several nodes may overlap, and only the summary has the total.
        let total = run.summary_columns.get(measure.name()).and_then(|total| total.as_f64());
        counted_clause(measure, total.filter(|&total| total > 0.0).unwrap_or(count as f64))
    };
    run.verdict.service.violations.chunk_by(|one, next| one.measure == next.measure).map(clause).collect()
}

/// The phrases with which every format describes one safety violation. They are safe to print.
pub struct ViolationText {
    pub measure: SafetyMeasure,
    /// What happened, as in `db-1 lost 17 acknowledged writes`.
    pub claim: String,
    /// When it happened, as in `from 0.00 s to 0.99 s`.
    pub window: Option<String>,
    /// Examples of the affected values, separated by commas.
    pub values: Option<String>,
    /// Further text, which may have several lines.
    pub detail: Option<String>,
}

impl ViolationText {
    pub(super) fn new(violation: &SafetyViolation) -> Self {
        let SafetyViolation { measure, node, workload, count, sample, window, detail } = violation;
        let mut clause = counted_clause(*measure, *count as f64);
        clause.extend(workload.iter().map(|name| format!(" under the workload {}", sanitize_line(name, 60))));
        let claim = match node.as_ref().map(|node| sanitize_line(node, 60)) {
            Some(node) if *measure == SafetyMeasure::DivergedReplicas => {
                format!("{node} diverged from the other replicas")
            }
            Some(node) => format!("{node} {clause}"),
            None => format!("The service {clause}"),
        };
        let values: Vec<_> = sample.iter().map(|value| sanitize_line(value, MAX_VALUE_CHARS)).collect();
        Self {
            measure: *measure,
            claim,
            window: window.map(format_window),
            values: (!values.is_empty()).then(|| values.join(", ")),
            detail: detail.as_ref().map(|detail| sanitize_text(detail.trim_end(), MAX_DETAIL_CHARS)),
        }
    }

    /// The whole description as plain text, which ends with the measure's name.
    pub(super) fn sentence(&self) -> String {
        let mut text = self.claim.clone();
        text.extend(self.window.iter().map(|window| format!(", {window}")));
        text += &format!(" ({}).", self.measure.name());
        text.extend(self.values.iter().map(|values| format!("\nFor example: {values}")));
        text.extend(self.detail.iter().map(|detail| format!("\n{detail}")));
        text
    }
}

fn format_window(window: MeasuredTimeWindow) -> String {
    let [first, last] = [window.first_s, window.last_s].map(format_seconds);
    if first == last { format!("at {first}") } else { format!("from {first} to {last}") }
}
