//! The anomalies of a history, each with a drawing of its shortest cycle or with the operations that prove it.

use super::page::section;
use crate::report_tables::anomalies::anomaly_title;
use digest::service_rows::{HistoryAnomalyRow, ServiceReportTables};
use humanize::sanitize_line;
use maud::{Markup, html};
use results::service::{AnomalyExample, DependencyKind};

/// A longer cycle is drawn only up to here.
const MAX_DRAWN_TRANSACTIONS: usize = 12;
const MAX_TEXT_CHARS: usize = 400;

/// The class that gives an arrow its colour and its line.
fn arrow_class(kind: DependencyKind) -> &'static str {
    match kind {
        DependencyKind::WriteWrite | DependencyKind::WriteRead => "is-dependency",
        DependencyKind::ReadWrite => "is-missed",
        DependencyKind::Process | DependencyKind::RealTime => "is-order",
    }
}

/// Draws the operations as boxes from top to bottom. In a cycle an arrow with its reason leads from each box to the
/// next, and from the last one round to the first.
fn drawing(example: &AnomalyExample) -> Markup {
    let text = |text: &str| sanitize_line(text, MAX_TEXT_CHARS);
    let count = example.operations.len();
    let is_drawn = |index: &usize| *index < MAX_DRAWN_TRANSACTIONS - 1 || *index == count - 1;
    let closing_class = example.cycle.last().map_or("", |edge| arrow_class(edge.kind));
    html! {
        ol class={"transactions " (closing_class)} {
            @for index in (0..count).filter(is_drawn) {
                @let operation = &example.operations[index];
                li {
                    @if index >= MAX_DRAWN_TRANSACTIONS {
                        p.remark { "The cycle goes on through T" (MAX_DRAWN_TRANSACTIONS) " to T" (index) "." }
                    }
                    .transaction {
                        p { b { "T" (index + 1) } " " small { (text(&operation.origin)) } }
                        @for step in &operation.steps { code.evidence[step.is_evidence] { (text(&step.text)) } " " }
                    }
                    @if let Some(edge) = example.cycle.get(index) {
                        p class={"dependency " (arrow_class(edge.kind))} {
                            b { (edge.kind.name()) } " " (text(&edge.reason))
                        }
                    }
                }
            }
        }
        p { (text(&example.conclusion)) }
    }
}

pub fn anomalies_section(tables: &ServiceReportTables) -> Markup {
    let panel = |anomaly: &HistoryAnomalyRow| {
        html! {
            details.anomaly open[anomaly.forbidden] { summary { (anomaly_title(anomaly)) } (drawing(&anomaly.example)) }
        }
    };
    let has_cycle = tables.anomalies.iter().any(|anomaly| !anomaly.example.cycle.is_empty());
    let remark = if has_cycle {
        "Each kind is shown by one example. An arrow says that one transaction must come before the next, so no order \
         explains a cycle. The proof rests on the marked steps."
    } else {
        "Each kind is shown by one example."
    };
    section("Anomalies", remark, html! { @for anomaly in &tables.anomalies { (panel(anomaly)) } })
}
