//! The charts and tables of a fault injection campaign.

use super::charts::{
    AxisScale, SERIES_CLASSES, axis, interval_bar, legend, outcome_bar, outcome_legend, plot, scatter, stacked_columns,
    step_line,
};
use super::findings::{findings, source_listing};
use super::page::{section, table, table_with_charts};
use crate::report_tables::campaign as tables;
use crate::report_tables::crash;
use digest::campaign::CampaignReportContent;
use digest::mechanisms::{BUCKETS_PER_DECADE, DetectionMechanismStats, decade_latency};
use digest::outcome_counts::OUTCOMES;
use digest::outcome_maps::{CampaignOutcomeCharts, OutcomeMapBand, fraction_along};
use digest::run::{CampaignRunReport, RunReport};
use digest::statistics::OutcomeGroupingColumn;
use digest::summary::CampaignSummary;
use humanize::{format_compact, format_count, format_number, format_percent, sanitize_line};
use maud::{Markup, html};
use results::InjectionOutcome::{self, Silent};

fn percent_label(share: f64) -> String {
    format_compact(100.0 * share) + "%"
}

/// Renders the table of outcomes, with a bar for each share and its confidence interval.
pub fn outcomes(summary: &CampaignSummary, is_machine: bool) -> Markup {
    let rows = tables::outcome_rows(is_machine);
    let bar = |row: usize| {
        let (which, _) = rows[row];
        interval_bar(which.name(), summary.share(summary.count(which)).unwrap_or_default(), 1.0)
    };
    table_with_charts("Outcomes", &tables::outcomes(summary, is_machine), Some(&bar))
}

fn breakdowns(campaign: &CampaignReportContent) -> Markup {
    html! {
        @for (column, groups) in campaign.statistics.breakdowns() {
            @let table = tables::outcomes_by_group(column, groups);
            h3 { "By " (table.header[0]) }
            (table_with_charts(&table.header[0], &table, Some(&|row| outcome_bar(groups[row]))))
        }
    }
}

/// Labels the point that lies this `share` of the way along the time axis. On an axis whose ends are close together,
/// counts of instructions keep all their digits.
fn time_label(maps: &CampaignOutcomeCharts, share: f64) -> String {
    let range = &maps.time_range;
    let length = range.end - range.start;
    match range.start + share * length {
        microseconds if maps.is_timed => format_number(microseconds / 1e3) + " ms",
        instructions if length < range.end / 20.0 => format_count(instructions),
        instructions => format_compact(instructions.round()),
    }
}

fn time_axis(maps: &CampaignOutcomeCharts) -> Markup {
    html! {
        (axis([0.0, 0.25, 0.5, 0.75, 1.0].map(|share| (share, time_label(maps, share)))))
        p.unit { (if maps.is_timed { "time" } else { "instructions" }) " before the fault" }
    }
}

fn outcomes_over_time(maps: &CampaignOutcomeCharts) -> Markup {
    let width = 1.0 / maps.over_time.len() as f64;
    let mut columns = Vec::new();
    let mut readings = Vec::new();
    for (index, counts) in maps.over_time.iter().enumerate() {
        let start = index as f64 * width;
        columns.push((start + 0.05 * width..start + 0.95 * width, OUTCOMES.map(|outcome| counts.rate(outcome))));
        let mut reading = format!("from {}: {} faults", time_label(maps, start), format_count(counts.total()));
        for outcome in OUTCOMES.into_iter().filter(|&outcome| counts.count(outcome) > 0.0) {
            reading += &format!(", {} {}", outcome.name(), format_percent(counts.rate(outcome)));
        }
        readings.push(reading);
    }
    html! {
        @if !columns.is_empty() {
            figure.chart tabindex="0" aria-label="Outcomes over the run; the arrow keys read values"
                data-steps=(columns.len()) data-width=(width) {
                figcaption { (outcome_legend()) output data-readings=(serde_json::json!(readings)) {} }
                .track.tall role="img" aria-label="The share of each outcome over the run" {
                    (AxisScale::Linear(0.0..1.0).grid(percent_label))
                    (plot(stacked_columns(OUTCOMES.map(InjectionOutcome::name), &columns)))
                }
                (time_axis(maps))
            }
        }
    }
}

/// Draws a band's faults as dots over time. The worst outcomes are drawn last, so that no others cover them.
fn band_dots(maps: &CampaignOutcomeCharts, band: &OutcomeMapBand) -> Markup {
    let layer = |outcome: InjectionOutcome| {
        let points = band.points.iter().filter(|point| point.outcome == outcome);
        // The first byte or bit is at the top, as the first band is.
        let dots =
            points.map(|point| (fraction_along(&maps.time_range, point.time), 0.9 - 0.8 * f64::from(point.height)));
        scatter(outcome.name(), dots)
    };
    plot(html! { @for outcome in OUTCOMES.into_iter().rev() { (layer(outcome)) } })
}

/// Renders the memory map or the register map. Each band has its faults over time, and a bar of their outcomes.
fn band_map(maps: &CampaignOutcomeCharts, bands: &[OutcomeMapBand]) -> Markup {
    let has_time = bands.iter().any(|band| !band.points.is_empty());
    html! {
        @if !bands.is_empty() {
            figure.bands {
                figcaption { (outcome_legend()) }
                @for band in bands {
                    .band.whole[!has_time] {
                        .name { (sanitize_line(&band.name, 60)) " " small { (band.range_label) } }
                        @if has_time { .field { (band_dots(maps, band)) } }
                        .share {
                            (outcome_bar(band.counts))
                            small { (format_percent(band.counts.rate(Silent))) " silent of " (format_count(band.counts.total())) }
                        }
                    }
                }
                @if has_time { .band.foot { span {} div { (time_axis(maps)) } } }
            }
        }
    }
}

fn functions(campaign: &CampaignReportContent) -> Markup {
    let estimates: Vec<_> = campaign.functions.values().map(|function| function.counts.estimate(Silent)).collect();
    let scale_end = estimates.iter().map(|estimate| estimate.high).fold(0.0, f64::max);
    let bar = |row: usize| interval_bar(Silent.name(), estimates[row], scale_end);
    table_with_charts("Functions", &tables::functions(campaign), Some(&bar))
}

/// Charts the share of all faults that each of the main mechanisms detected, against a logarithmic latency.
fn coverage_chart(campaign: &CampaignReportContent, injected: f64) -> Markup {
    let decades = campaign.latency_decades();
    let last_bucket = decades * BUCKETS_PER_DECADE;
    let series = campaign.mechanisms().zip(SERIES_CLASSES);
    let scale = AxisScale::covering(series.clone().map(|((_, stats), _)| stats.detected_within(decades) / injected));
    let names: Vec<_> = series.clone().map(|((name, _), class)| (class, sanitize_line(name, 60))).collect();
    let x = |bucket: usize| bucket as f64 / last_bucket as f64;
    let line = |class, stats: &DetectionMechanismStats| {
        let level =
            |bucket| (x(bucket)..x(bucket + 1), Some(scale.height(stats.detected_by_bucket(bucket) / injected)));
        step_line(class, (0..=last_bucket).map(level))
    };
    html! {
        figure.chart {
            figcaption { (legend("dash", names.iter().map(|(class, name)| (*class, &**name)))) }
            .track.tall role="img" aria-label="The share of all faults that each mechanism caught, against latency" {
                (scale.grid(percent_label))
                (plot(html! { @for ((_, stats), class) in series { (line(class, stats)) } }))
            }
            (axis((0..=decades).map(|decade| (decade as f64 / decades as f64, format_compact(decade_latency(decade))))))
            p.unit { "instructions from the fault to its detection" }
        }
    }
}

fn coverage_section(campaign: &CampaignReportContent, injected: f64) -> Markup {
    let detections = table("Detections", &tables::coverage(campaign, injected));
    if campaign.latency_decades() == 0 {
        return section("Coverage", "The share of all faults that each mechanism has caught.", detections);
    }
    section(
        "Coverage and latency",
        "The share of all faults that each mechanism has caught within so many instructions.",
        html! { (coverage_chart(campaign, injected)) (detections) },
    )
}

/// Renders the sections about a campaign whose faults were drawn at random, so that shares of them are meaningful.
fn statistical_sections(run: &RunReport, summary: &CampaignSummary, campaign: &CampaignReportContent) -> Markup {
    let maps = &campaign.maps;
    let dots = if maps.over_time.is_empty() {
        ""
    } else if maps.is_sampled {
        "The dots are an even sample of the faults, and the bars count them all."
    } else {
        "Each dot is a fault."
    };
    let models = campaign.statistics.grouped_by(OutcomeGroupingColumn::Model).keys();
    let models = models.map(String::as_str).collect::<Vec<_>>().join(", ");
    let outcomes_remark = format!("Shares of the injected faults ({models}), with their 95% intervals.");
    let memory_remark = format!("The bytes that faults could hit, with the gaps between them left out. {dots}");
    let registers_remark = format!("Those that were hit most, each with its lowest bit at the top. {dots}");
    let code_remark = "The code that was running when a fault went on to give wrong results unnoticed.";
    let code = html! { (functions(campaign)) @for file in &campaign.sources { (source_listing(file)) } };
    html! {
        (section("Outcomes", &outcomes_remark, html! { (outcomes(summary, run.is_machine())) (breakdowns(campaign)) }))
        (section("Over the run", "Outcomes by when the fault was injected.", outcomes_over_time(maps)))
        (section("Over memory", &memory_remark, band_map(maps, &maps.memory)))
        (section("Over registers", &registers_remark, band_map(maps, &maps.registers)))
        (section("Where faults are silent", code_remark, code))
        (coverage_section(campaign, summary.injected()))
    }
}

pub fn sections(run: &RunReport, campaign: &CampaignRunReport, detail: &CampaignReportContent) -> Markup {
    // The findings in calls are what a programmer acts on, whereas bit faults are read as statistics.
    let leads_with_findings = detail.statistics.has_calls;
    html! {
        @if leads_with_findings { (findings(run, &detail.findings)) }
        @if let Some(states) = &campaign.crash_states {
            @let remark = format!("The distinct states that {} can leave. Their shares are no probabilities.", states.event());
            (section("States", &remark, table("States", &crash::states(states))))
        } @else if !campaign.borderlines.is_empty() {
            @let borderlines = table("Borderlines", &tables::borderlines(&campaign.borderlines));
            (section("Borderlines", "Where the program begins to fail as each resource runs short.", borderlines))
        } @else if campaign.summary.injected() > 0.0 {
            (statistical_sections(run, &campaign.summary, detail))
        }
        @if !leads_with_findings { (findings(run, &detail.findings)) }
    }
}
