//! The section that sets the runs of a report side by side.

use super::charts::{AxisScale, outcome_bar, outcome_legend, plot, stripes};
use super::page::{section, table};
use super::timeline::throughput;
use super::timeline_layout::TimelineLayout;
use crate::compare::{ComparisonTableCaption, RunComparison};
use digest::run::RunReport;
use humanize::{format_number, format_percent, sanitize_line};
use maud::{Markup, html};

/// One run's small chart of throughput in the side-by-side section.
struct ThroughputChart<'a> {
    link: Markup,
    availability: f64,
    layout: TimelineLayout<'a>,
}

/// Renders a link to the section of the run with this index.
fn link(index: usize, run: &RunReport) -> Markup {
    html! { a href={"#run-" (index + 1)} { (sanitize_line(&run.label, 200)) } }
}

fn campaign_bars(runs: &[RunReport]) -> Markup {
    html! {
        figure.bands {
            figcaption { (outcome_legend()) }
            @for (index, run) in runs.iter().enumerate() {
                @if let Some(campaign) = run.campaign() {
                    .band.whole { .name { (link(index, run)) } (outcome_bar(campaign.summary.outcomes())) }
                }
            }
        }
    }
}

/// Charts the throughput of each run that had a workload. All of the charts share both of their scales.
fn service_charts(runs: &[RunReport]) -> Markup {
    let mut charts = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        if let Some((service, detail)) = run.service_with_detail()
            && detail.timeline.has_operations()
        {
            charts.push(ThroughputChart {
                link: link(index, run),
                availability: service.summary.availability().unwrap_or_default().value,
                layout: TimelineLayout::new(&detail.timeline),
            });
        }
    }
    let longest_s = charts.iter().map(|chart| chart.layout.duration_s).fold(0.0, f64::max);
    for chart in &mut charts {
        chart.layout.duration_s = longest_s;
    }
    let buckets = charts.iter().flat_map(|chart| &chart.layout.buckets);
    let scale = AxisScale::covering(buckets.map(|bucket| bucket.per_second(bucket.ok)));
    html! {
        @if !charts.is_empty() {
            .multiples { @for ThroughputChart { link, availability, layout } in &charts {
                figure.chart {
                    figcaption { b { (link) } span { (format_percent(*availability)) " available" } }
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
        @if runs[0].service().is_some() { (service_charts(runs)) } @else { (campaign_bars(runs)) }
        @for (caption, figures) in comparison.report_tables() {
            @let title = caption.on_one_line();
            @match caption {
                ComparisonTableCaption::Heading(_) => h3 { (title) },
                ComparisonTableCaption::Explanation(_) => p.remark.apart { (title) },
            }
            (table(&title, &figures))
        }
        @for note in &comparison.notes { p.remark.apart { (sanitize_line(note, 1000)) } }
    };
    let has_workload = runs.iter().filter_map(RunReport::service).any(|service| service.summary.operations > 0.0);
    let remark = if has_workload { "Operations that succeeded each second. Faults are shaded." } else { "" };
    section("Side by side", remark, content)
}
