//! The pictures and tables of a service experiment.

use super::charts::span;
use super::page::{scroller, section, table};
use super::timeline;
use crate::digest::service::Service;
use crate::digest::{Fields, Run};
use crate::service::told;
use crate::sheets;
use crate::words::line;
use maud::{Markup, html};

const MOST_DRAWN: usize = 40;

/// Only the order of the ends matters to the proof, and to scale they would be specks, so they are evenly spaced.
fn proof(operations: &[Fields]) -> Markup {
    let mut ends: Vec<_> =
        operations.iter().flat_map(|it| [it.number("sent_s"), it.number("answered_s")]).flatten().collect();
    ends.sort_by(f64::total_cmp);
    let is_open = |operation: &Fields| operation.number("answered_s").is_none();
    ends.extend(operations.iter().any(is_open).then_some(f64::MAX));
    let is_busy = |time: f64| {
        operations.iter().any(|it| (it.total("sent_s")..it.number("answered_s").unwrap_or(f64::MAX)).contains(&time))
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
                @let [node, what, sent, answered] = told(operation);
                .lane {
                    .name { (line(&node, 60)) }
                    .track {
                        .operation.read[operation.text("action") == "read"].open[is_open(operation)]
                            style=(span(place(operation.number("sent_s"))..place(operation.number("answered_s")))) {
                            b { (what) } small { (sent) " to " (answered) }
                        }
                    }
                }
            }
        }
    };
    scroller("The operations that prove it", rows)
}

fn violation(service: &Service) -> Markup {
    let operations = &service.counterexample;
    let Some(first) = operations.first() else { return html! {} };
    let remark = format!(
        "Each of these operations on register {} took effect at one moment inside its bar. No choice of moments lets every \
         read give the latest write. Time runs to the right, in order but not to scale.",
        first.total("key")
    );
    let picture = if operations.len() > MOST_DRAWN {
        table("Operations", &sheets::counterexample(service))
    } else {
        proof(operations)
    };
    section("Why it is not linearizable", &remark, picture)
}

pub fn sections(run: &Run, service: &Service) -> Markup {
    let faults = html! {
        (table("Faults", &sheets::faults(run)))
        @if let Some(more) = sheets::more_faults(run) { p.remark.apart { (more) } }
    };
    let trouble = html! {
        (table("Errors", &sheets::complaints(service)))
        (table("Spread", &sheets::spread(service)))
        (table("Detections", &sheets::detections(service)))
    };
    html! {
        (violation(service))
        (section("Timeline", "", timeline::with_logs(&service.timeline)))
        (section("Faults", "", faults))
        (section("Before, during and after", "", table("Phases", &sheets::phases(run, service))))
        (section("What went wrong", "", trouble))
    }
}
