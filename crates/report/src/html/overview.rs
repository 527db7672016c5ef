//! Runs side by side.

use super::charts::{AxisScale, outcome_bar, outcome_legend, plot, stripes};
use super::page::{section, table};
use super::timeline::{TimelineLayout, throughput};
use crate::RunComparison;
use crate::digest::outcome_counts::OutcomeCounts;
use crate::digest::{RunReport, RunReportDetail};
use crate::humanize::{format_number, format_percent, sanitize_line};
use maud::{Markup, html};

fn link(index: usize, run: &RunReport) -> Markup {
    html! { a href={"#run-" (index + 1)} { (sanitize_line(&run.label, 200)) } }
}

fn campaign_bars(runs: &[RunReport]) -> Markup {
    html! {
        figure.bands {
            figcaption { (outcome_legend()) }
            @for (index, run) in runs.iter().enumerate() {
                .band.whole { .name { (link(index, run)) } (outcome_bar(OutcomeCounts::from_summary(&run.summary))) }
            }
        }
    }
}

/// All on the same two scales.
fn service_charts(runs: &[RunReport]) -> Markup {
    let mut drawn = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        if let Some(RunReportDetail::Service(service)) = &run.detail {
            drawn.extend(
                service.timeline.has_operations().then(|| (index, run, TimelineLayout::new(&service.timeline))),
            );
        }
    }
    let longest = drawn.iter().map(|(.., layout)| layout.duration_s).fold(0.0, f64::max);
    drawn.iter_mut().for_each(|(.., layout)| layout.duration_s = longest);
    let scale =
        AxisScale::covering(drawn.iter().flat_map(|(.., layout)| &layout.buckets).map(|step| step.per_second(step.ok)));
    html! {
        @if !drawn.is_empty() {
            .multiples { @for (index, run, layout) in &drawn {
                figure.chart {
                    figcaption { b { (link(*index, run)) } span { (format_percent(run.summary.number_or_zero("availability"))) " available" } }
                    .track role="img" aria-label="Operations that succeeded, over time" {
                        (scale.grid(format_number))
                        (plot(html! { (stripes("window", layout.fault_windows(), 0.0..1.0)) (throughput(layout, &scale)) }))
                    }
                    (layout.axis())
                }
            } }
        }
    }
}

pub fn sections(runs: &[RunReport], comparison: &RunComparison) -> Markup {
    let content = html! {
        @if runs[0].is_service { (service_charts(runs)) } @else { (campaign_bars(runs)) }
        @for (title, sheet) in comparison.report_tables() {
            @if title.ends_with('.') { p.remark.apart { (title) } } @else { h3 { (title) } }
            (table(&title, &sheet))
        }
        @for note in comparison.notes() { p.remark.apart { (sanitize_line(note, 1000)) } }
    };
    let has_load = runs.iter().any(|run| run.summary.is_true("operations"));
    section(
        "Side by side",
        if has_load { "Operations that succeeded each second. Faults are shaded." } else { "" },
        content,
    )
}
