//! The reasons for the verdict on a service experiment, with which its HTML report begins.

use crate::verdict_text::{VerdictReason, VerdictReasonKind, ViolationText, verdict_reasons};
use digest::run::RunReport;
use humanize::sanitize_line;
use maud::{Markup, html};

/// The most runs whose violations a report on several runs begins with.
const MAX_LEADING_RUNS: usize = 3;

/// Renders one safety violation. `place` is added to the panel's title.
fn violation_panel(violation: &ViolationText, is_allowed: bool, place: Markup) -> Markup {
    let ViolationText { measure, claim, window, values, detail } = violation;
    html! {
        .violation.allowed[is_allowed] {
            p { (if is_allowed { "Allowed safety violation" } else { "Safety violation" }) " · " code { (measure.name()) } (place) }
            strong { (claim) }
            @if window.is_some() || values.is_some() || detail.is_some() {
                dl {
                    @if let Some(window) = window { dt { "When" } dd { (window) } }
                    @if let Some(values) = values { dt { "For example" } dd { code { (values) } } }
                    @if let Some(detail) = detail { dt { "Detail" } dd { (detail) } }
                }
            }
        }
    }
}

fn reason_item(reason: &VerdictReason) -> Markup {
    let class = match reason.kind {
        VerdictReasonKind::Violation | VerdictReasonKind::Failure => "is-failed",
        VerdictReasonKind::Inconclusive => "is-inconclusive",
        VerdictReasonKind::Allowed => "is-measured",
        VerdictReasonKind::Checked => "is-passed",
    };
    html! { li class=(class) { b { (reason.kind.label()) } span { (reason.text) } } }
}

/// Renders the first safety violation of the first few runs that have one, for the top of a report on several runs.
pub fn violations_of_runs(runs: &[RunReport]) -> Markup {
    let panel = |(index, run): (usize, &RunReport)| {
        let first = verdict_reasons(run).into_iter().find(|reason| reason.kind == VerdictReasonKind::Violation)?;
        let link = html! { " · " a href={"#run-" (index + 1)} { (sanitize_line(&run.label, 200)) } };
        Some(violation_panel(&first.violation?, false, link))
    };
    let violators = runs.iter().enumerate().filter(|(_, run)| !run.verdict.service.violations.is_empty());
    html! { @for panel in violators.filter_map(panel).take(MAX_LEADING_RUNS) { (panel) } }
}

/// Renders a panel for each safety violation of a run, and a list of the other reasons for its verdict.
pub fn reasons(run: &RunReport) -> Markup {
    let reasons = verdict_reasons(run);
    let others: Vec<_> = reasons.iter().filter(|reason| reason.violation.is_none()).collect();
    html! {
        .verdict {
            @for reason in &reasons {
                @if let Some(violation) = &reason.violation {
                    (violation_panel(violation, reason.kind == VerdictReasonKind::Allowed, html! {}))
                }
            }
            @if !others.is_empty() { ul.checks { @for reason in others { (reason_item(reason)) } } }
        }
    }
}
