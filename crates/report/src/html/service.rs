//! The charts and tables of a service experiment.

use super::anomalies::anomalies_section;
use super::charts::css_span;
use super::page::{scrollable, section, table};
use super::timeline;
use crate::report_tables::service::{self as tables, CounterexampleOperationText, describe_operation};
use digest::rows::TypedRowWithJson;
use digest::run::ServiceRunResults;
use digest::service::ServiceRunReport;
use digest::service_rows::{CounterexampleOperation, HistoryOperationKind, ServiceReportTables};
use humanize::sanitize_line;
use maud::{Markup, html};

/// A counterexample with more operations than this is shown as a table and not as a diagram.
const MAX_DRAWN_OPERATIONS: usize = 40;
/// The widths between two events in the diagram. An operation's bar needs room for its label, and a gap does not.
const BUSY_WIDTH: f64 = 3.0;
const IDLE_WIDTH: f64 = 1.0;

/// Draws each operation of a counterexample as a bar from its request to its answer. The events are evenly spaced,
/// since only their order matters to the proof and the bars would be specks if drawn to scale.
fn counterexample_diagram(operations: &[TypedRowWithJson<CounterexampleOperation>]) -> Markup {
    let end_s = |operation: &CounterexampleOperation| operation.answered_s.unwrap_or(f64::MAX);
    let mut events: Vec<_> =
        operations.iter().flat_map(|operation| [Some(operation.sent_s), operation.answered_s]).flatten().collect();
    events.sort_by(f64::total_cmp);
    if operations.iter().any(|operation| operation.answered_s.is_none()) {
        events.push(f64::MAX);
    }
    let width_after = |time: f64| {
        let is_busy = operations.iter().any(|operation| (operation.sent_s..end_s(operation)).contains(&time));
        if is_busy { BUSY_WIDTH } else { IDLE_WIDTH }
    };
    let width_before =
        |time: f64| events.iter().take_while(|&&event| event < time).map(|&event| width_after(event)).sum::<f64>();
    let total_width = width_before(events.last().copied().unwrap_or(0.0)).max(1.0);
    let x = |time: f64| width_before(time) / total_width;
    let rows = html! {
        .proof style={"--units:" (total_width)} {
            @for operation in operations {
                @let CounterexampleOperationText { node, action, sent, answered } = describe_operation(operation);
                .lane {
                    .name { (sanitize_line(&node, 60)) }
                    .track {
                        .operation.read[operation.action == HistoryOperationKind::Read].open[operation.answered_s.is_none()]
                            style=(css_span(x(operation.sent_s)..x(end_s(operation)))) {
                            b { (action) } small { (sent) " to " (answered) }
                        }
                    }
                }
            }
        }
    };
    scrollable("The operations that prove it", rows)
}

fn counterexample_section(service: &ServiceReportTables) -> Markup {
    let operations = &service.counterexample;
    let Some(first) = operations.first() else { return html! {} };
    let remark = format!(
        "Each of these operations on register {} took effect at one moment inside its bar. No choice of moments lets every \
         read give the latest write. Time runs to the right, in order but not to scale.",
        first.key
    );
    let proof = if operations.len() > MAX_DRAWN_OPERATIONS {
        table("Operations", &tables::counterexample(service))
    } else {
        counterexample_diagram(operations)
    };
    section("Why it is not linearizable", &remark, proof)
}

pub fn sections(service: &ServiceRunResults, detail: &ServiceRunReport) -> Markup {
    let faults = html! {
        (table("Faults", &tables::faults(service)))
        @if let Some(note) = tables::omitted_faults_note(service) { p.remark.apart { (note) } }
    };
    let failures = html! {
        (table("Errors", &tables::client_errors(&detail.tables)))
        (table("Spread", &tables::spread(&detail.tables)))
        (table("Detections", &tables::detections(&detail.tables)))
    };
    html! {
        (section("Workloads", "", table("Workloads", &tables::workloads(&detail.tables))))
        (counterexample_section(&detail.tables))
        (anomalies_section(&detail.tables))
        (section("Timeline", "", timeline::chart_with_logs(&detail.timeline)))
        (section("Faults", "", faults))
        (section("Before, during and after", "", table("Phases", &tables::phases(service, &detail.tables))))
        (section("What went wrong", "", failures))
    }
}
