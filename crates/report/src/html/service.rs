//! The pictures and tables of a service experiment.

use super::charts::css_span;
use super::page::{scrollable, section, table};
use super::timeline;
use crate::digest::service::ServiceDigest;
use crate::digest::{NamedRow, RunReport};
use crate::humanize::sanitize_line;
use crate::report_tables;
use crate::service::counterexample_cells;
use maud::{Markup, html};

const MAX_DRAWN_OPERATIONS: usize = 40;

/// Only the order of the ends matters to the proof, and to scale they would be specks, so they are evenly spaced.
fn counterexample_diagram(operations: &[NamedRow]) -> Markup {
    let mut ends: Vec<_> =
        operations.iter().flat_map(|it| [it.number("sent_s"), it.number("answered_s")]).flatten().collect();
    ends.sort_by(f64::total_cmp);
    let is_open = |operation: &NamedRow| operation.number("answered_s").is_none();
    ends.extend(operations.iter().any(is_open).then_some(f64::MAX));
    let is_busy = |time: f64| {
        operations
            .iter()
            .any(|it| (it.number_or_zero("sent_s")..it.number("answered_s").unwrap_or(f64::MAX)).contains(&time))
    };
    // A bar needs room for its words, and a gap does not.
    let units_before = |time: f64| {
        ends.iter().take_while(|&&end| end < time).map(|&end| if is_busy(end) { 3.0 } else { 1.0 }).sum::<f64>()
    };
    let units = units_before(ends.last().copied().unwrap_or(0.0)).max(1.0);
    let place = |time: Option<f64>| time.map_or(1.0, |time| units_before(time) / units);
    let rows = html! {
        .proof style={"--units:" (units)} {
            @for operation in operations {
                @let [node, what, sent, answered] = counterexample_cells(operation);
                .lane {
                    .name { (sanitize_line(&node, 60)) }
                    .track {
                        .operation.read[operation.text("action") == "read"].open[is_open(operation)]
                            style=(css_span(place(operation.number("sent_s"))..place(operation.number("answered_s")))) {
                            b { (what) } small { (sent) " to " (answered) }
                        }
                    }
                }
            }
        }
    };
    scrollable("The operations that prove it", rows)
}

fn violation_section(service: &ServiceDigest) -> Markup {
    let operations = &service.counterexample;
    let Some(first) = operations.first() else { return html! {} };
    let remark = format!(
        "Each of these operations on register {} took effect at one moment inside its bar. No choice of moments lets every \
         read give the latest write. Time runs to the right, in order but not to scale.",
        first.number_or_zero("key")
    );
    let picture = if operations.len() > MAX_DRAWN_OPERATIONS {
        table("Operations", &report_tables::counterexample(service))
    } else {
        counterexample_diagram(operations)
    };
    section("Why it is not linearizable", &remark, picture)
}

pub fn sections(run: &RunReport, service: &ServiceDigest) -> Markup {
    let faults = html! {
        (table("Faults", &report_tables::faults(run)))
        @if let Some(more) = report_tables::omitted_faults_note(run) { p.remark.apart { (more) } }
    };
    let failure = html! {
        (table("Errors", &report_tables::client_errors(service)))
        (table("Spread", &report_tables::spread(service)))
        (table("Detections", &report_tables::detections(service)))
    };
    html! {
        (violation_section(service))
        (section("Timeline", "", timeline::chart_with_logs(&service.timeline)))
        (section("Faults", "", faults))
        (section("Before, during and after", "", table("Phases", &report_tables::phases(run, service))))
        (section("What went wrong", "", failure))
    }
}
