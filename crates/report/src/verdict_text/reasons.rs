//! The reasons for the verdict on one run of a service experiment, as sentences.

use super::violations::ViolationText;
use digest::run::RunReport;
use humanize::{join_with_and, sanitize_line, sanitize_text};
use indexmap::IndexSet;
use results::service::{SafetyAllowanceSource, SafetyMeasure};
use results::{InconclusiveReason, ServiceVerdict};

/// The most reasons of one kind that are listed. A fault that fires often may leave a note each time.
const MAX_REASONS_OF_A_KIND: usize = 20;
const MAX_REASON_CHARS: usize = 4000;

/// What one reason means for the verdict. The gravest sorts first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum VerdictReasonKind {
    /// A safety violation that the user has not accepted.
    Violation,
    /// Anything else that fails the run.
    Failure,
    /// Something that keeps the run from passing without failing it.
    Inconclusive,
    /// A safety violation that the user has accepted, or a measure that the user would have accepted one of.
    Allowed,
    /// What a run that passes has shown.
    Checked,
}

impl VerdictReasonKind {
    /// The word that goes before a reason of this kind.
    pub fn label(self) -> &'static str {
        match self {
            Self::Violation => "Violation",
            Self::Failure => "Failure",
            Self::Inconclusive => "Inconclusive",
            Self::Allowed => "Allowed",
            Self::Checked => "Checked",
        }
    }
}

/// One reason for the verdict on a run of a service experiment.
pub struct VerdictReason {
    pub kind: VerdictReasonKind,
    /// The reason as text that is safe to print. It may have several lines.
    pub text: String,
    /// The parts of the text, if the reason is a safety violation.
    pub violation: Option<ViolationText>,
}

/// Lists the reasons for the verdict on a run of a service experiment, the gravest first. There is at least one.
pub fn verdict_reasons(run: &RunReport) -> Vec<VerdictReason> {
    use VerdictReasonKind::{Allowed, Checked, Failure, Inconclusive, Violation};
    let verdict = &run.verdict;
    let mut reasons = Vec::new();
    for violation in &verdict.service.violations {
        let words = ViolationText::new(violation);
        let is_refuted = || verdict.failed_expectations().any(|failed| mentions(failed, violation.measure));
        let kind = match verdict.service.allowances.get(&violation.measure) {
            None => Violation,
            Some(SafetyAllowanceSource::Expect) if is_refuted() => Violation,
            Some(_) => Allowed,
        };
        reasons.push(VerdictReason { kind, text: words.sentence(), violation: Some(words) });
    }
    let mut add = |kind, texts: Vec<String>| {
        let texts = texts.iter().map(|text| sanitize_text(text.trim_end(), MAX_REASON_CHARS));
        reasons.extend(IndexSet::<String>::from_iter(texts).into_iter().map(|text| VerdictReason {
            kind,
            text,
            violation: None,
        }));
    };
    if verdict.is_finished() {
        add(Failure, verdict.failure_messages());
    } else {
        let opening = if run.could_not_start() { "The run could not start." } else { "The run is unfinished." };
        add(Inconclusive, [vec![opening.into()], verdict.failure_messages()].concat());
    }
    let unmet = |condition| format!("{condition} does not hold{}.", run.referenced_values(condition));
    add(Failure, verdict.failed_expectations().map(unmet).collect());
    // That a run which never began had nothing to check goes without saying.
    if !run.could_not_start() {
        add(Inconclusive, verdict.service.inconclusive_reasons.iter().map(describe_inconclusive).collect());
    }
    add(Allowed, Vec::from_iter(unused_allowances(run)));
    if verdict.service_verdict() == ServiceVerdict::Pass {
        add(Checked, vec![describe_checks(run)]);
    }
    reasons.sort_by_key(|reason| reason.kind);
    abridge(reasons)
}

/// Whether a failed expectation is about a measure. This only chooses the emphasis, since the run fails either way.
fn mentions(condition: &str, measure: SafetyMeasure) -> bool {
    condition.to_lowercase().contains(measure.name())
}

/// Cuts each kind of reason off at the limit, and says how many more there are.
fn abridge(reasons: Vec<VerdictReason>) -> Vec<VerdictReason> {
    let mut kept = Vec::new();
    let mut remaining = reasons.into_iter().peekable();
    while let Some(kind) = remaining.peek().map(|reason| reason.kind) {
        let mut of_kind = std::iter::from_fn(|| remaining.next_if(|reason| reason.kind == kind));
        kept.extend(of_kind.by_ref().take(MAX_REASONS_OF_A_KIND));
        if let omitted @ 1.. = of_kind.count() {
            let text = format!("{omitted} more are in the views safety_violations, notes and expectations.");
            kept.push(VerdictReason { kind, text, violation: None });
        }
    }
    kept
}

fn describe_inconclusive(reason: &InconclusiveReason) -> String {
    match reason {
        InconclusiveReason::NoFaultApplied => "None of the required faults was applied, so nothing was tested.".into(),
        InconclusiveReason::Note(note) => note.clone(),
        InconclusiveReason::NoCheckResult => "The workload's consistency check gave no result.".into(),
        InconclusiveReason::UndecidedExpectation { condition, null_columns } => {
            let condition = sanitize_line(condition, 1000);
            match null_columns.len() {
                0 => format!("{condition} could not be checked, as it is NULL."),
                1 => format!("{condition} could not be checked, as {} was not observed.", null_columns[0]),
                _ => format!("{condition} could not be checked, as {} were not observed.", join_with_and(null_columns)),
            }
        }
    }
}

/// Names the measures in the `allow` list that the run did not violate.
fn unused_allowances(run: &RunReport) -> Option<String> {
    let details = &run.verdict.service;
    let is_unused = |measure: &SafetyMeasure| {
        details.allowances.get(measure) == Some(&SafetyAllowanceSource::Allow)
            && details.violations.iter().all(|violation| violation.measure != *measure)
    };
    let names: Vec<_> = SafetyMeasure::ALL.into_iter().filter(is_unused).map(|measure| measure.name().into()).collect();
    (!names.is_empty()).then(|| format!("{}, of which no violation was seen.", join_with_and(&names)))
}

/// Says what a run that passes has shown, so that a pass with little behind it does not look like more.
fn describe_checks(run: &RunReport) -> String {
    let mut clauses = Vec::new();
    let is_kept = |measure: &SafetyMeasure| {
        run.has_checked(*measure) && run.verdict.service.violations.iter().all(|found| found.measure != *measure)
    };
    let kept: Vec<_> = SafetyMeasure::ALL.into_iter().filter(is_kept).map(SafetyMeasure::name).collect();
    if !kept.is_empty() {
        clauses.push(format!("safety holds for {}", kept.join(", ")));
    } else if run.verdict.service.violations.is_empty() {
        clauses.push("the file asks for no safety check".into());
    }
    clauses.push(match run.service().map_or(0.0, |service| service.summary.faults) {
        0.0 => "no fault applied".into(),
        1.0 => "1 fault applied".into(),
        faults => format!("{faults} faults applied"),
    });
    match run.verdict.expectations.len() {
        0 => {}
        1 => clauses.push("1 expectation holds".into()),
        count => clauses.push(format!("{count} expectations hold")),
    }
    clauses.join("; ") + "."
}
