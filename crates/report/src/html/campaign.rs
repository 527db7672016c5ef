//! The pictures of a campaign.

use super::charts::{
    AxisScale, axis, interval_bar, legend, outcome_bar, outcome_legend, plot, scatter, stacked_columns, step_line,
};
use super::findings::{findings, source_listing};
use super::page::{section, table, table_with_charts};
use super::sensors::SERIES_CLASSES;
use crate::digest::RunReport;
use crate::digest::campaign::{BUCKETS_PER_DECADE, CampaignDigest};
use crate::digest::outcome_counts::{OUTCOMES, SILENT};
use crate::digest::outcome_maps::{OutcomeMapBand, OutcomeMaps, fraction_along};
use crate::humanize::{format_compact, format_count, format_number, format_percent, sanitize_line};
use crate::report_tables;
use maud::{Markup, html};

fn percent_label(share: f64) -> String {
    format_compact(100.0 * share) + "%"
}

pub fn outcomes(run: &RunReport) -> Markup {
    let sheet = report_tables::outcomes(run);
    let picture =
        |row: usize| interval_bar(&sheet.rows[row][0], report_tables::estimate(&run.summary, &sheet.rows[row][0]), 1.0);
    table_with_charts("Outcomes", &sheet, Some(&picture))
}

fn groups(campaign: &CampaignDigest) -> Markup {
    html! {
        @for (column, counts_by_key) in campaign.groups.iter().filter(|(_, counts_by_key)| counts_by_key.len() > 1) {
            @let sheet = report_tables::outcomes_by_group(column, counts_by_key);
            h3 { "By " (sheet.header[0]) }
            (table_with_charts(&sheet.header[0], &sheet, Some(&|row| outcome_bar(counts_by_key[row]))))
        }
    }
}

/// So far along the maps. Ends that are close together need all their digits.
fn time_label(maps: &OutcomeMaps, share: f64) -> String {
    let (start, end) = (maps.time_range.start, maps.time_range.end);
    match start + share * (end - start) {
        microseconds if maps.is_timed => format_number(microseconds / 1e3) + " ms",
        instructions if end - start < end / 20.0 => format_count(instructions),
        instructions => format_compact(instructions.round()),
    }
}

fn run_axis(maps: &OutcomeMaps) -> Markup {
    html! {
        (axis([0.0, 0.25, 0.5, 0.75, 1.0].map(|share| (share, time_label(maps, share)))))
        p.unit { (if maps.is_timed { "time" } else { "instructions" }) " before the fault" }
    }
}

fn outcomes_over_time(maps: &OutcomeMaps) -> Markup {
    let width = 1.0 / maps.over_time.len() as f64;
    let (mut columns, mut readings) = (Vec::new(), Vec::new());
    for (index, outcome_counts) in maps.over_time.iter().enumerate() {
        let (start, shares) = (index as f64 * width, std::array::from_fn(|outcome| outcome_counts.rate(outcome)));
        columns.push((start + 0.05 * width..start + 0.95 * width, shares));
        let named = OUTCOMES.iter().zip(shares).filter(|(_, share)| *share > 0.0);
        let named: String = named.map(|(name, share)| format!(", {name} {}", format_percent(share))).collect();
        let from = time_label(maps, start);
        readings.push(format!("from {from}: {} faults{named}", format_count(outcome_counts.total())));
    }
    html! {
        @if !columns.is_empty() {
            figure.chart tabindex="0" aria-label="Outcomes over the run; the arrow keys read values" data-steps=(columns.len()) data-width=(width) {
                figcaption { (outcome_legend()) output data-readings=(serde_json::json!(readings)) {} }
                .track.tall role="img" aria-label="The share of each outcome over the run" {
                    (AxisScale::Linear(0.0..1.0).grid(percent_label))
                    (plot(stacked_columns(OUTCOMES, &columns)))
                }
                (run_axis(maps))
            }
        }
    }
}

/// A row for each band: its faults over time, and the shares of all of them.
fn band_map(maps: &OutcomeMaps, bands: &[OutcomeMapBand]) -> Markup {
    let has_time = bands.iter().any(|band| !band.points.is_empty());
    let layer = |band: &OutcomeMapBand, outcome: usize| {
        let own = band.points.iter().filter(|dot| dot.outcome == outcome);
        // The first byte or bit is at the top, as the first band is.
        scatter(
            OUTCOMES[outcome],
            own.map(|dot| (fraction_along(&maps.time_range, dot.time), 0.9 - 0.8 * f64::from(dot.height))),
        )
    };
    html! {
        @if !bands.is_empty() {
            figure.bands {
                figcaption { (outcome_legend()) }
                @for band in bands {
                    .band.whole[!has_time] {
                        .name { (sanitize_line(&band.name, 60)) " " small { (band.range_label) } }
                        @if has_time { .field { (plot(html! { @for outcome in (0..OUTCOMES.len()).rev() { (layer(band, outcome)) } })) } }
                        .share { (outcome_bar(band.counts)) small { (format_percent(band.counts.rate(SILENT))) " silent of " (format_count(band.counts.total())) } }
                    }
                }
                @if has_time { .band.foot { span {} div { (run_axis(maps)) } } }
            }
        }
    }
}

fn functions(campaign: &CampaignDigest) -> Markup {
    let estimates: Vec<_> =
        campaign.functions.iter().map(|(_, outcome_counts)| outcome_counts.estimate(SILENT)).collect();
    let most = estimates.iter().map(|[.., high]| *high).fold(0.0, f64::max);
    table_with_charts(
        "Functions",
        &report_tables::functions(campaign),
        Some(&|row| interval_bar("silent", estimates[row], most)),
    )
}

fn coverage(run: &RunReport, campaign: &CampaignDigest) -> Markup {
    let (decades, injected) = (campaign.latency_decades(), run.injected());
    let (last, drawn) = (decades * BUCKETS_PER_DECADE, campaign.mechanisms.iter().zip(SERIES_CLASSES));
    let scale =
        AxisScale::covering(drawn.clone().map(|((_, mechanism), _)| mechanism.detected_within(last) / injected));
    let names: Vec<_> = drawn.clone().map(|((name, _), class)| (class, sanitize_line(name, 60))).collect();
    let place = |step: usize| step as f64 / last as f64;
    html! {
        @if decades > 0 {
            figure.chart {
                figcaption { (legend("dash", names.iter().map(|(class, name)| (*class, &**name)))) }
                .track.tall role="img" aria-label="The share of all faults that each mechanism caught, against latency" {
                    (scale.grid(percent_label))
                    (plot(html! { @for ((_, mechanism), class) in drawn {
                        @let level = |step| (place(step)..place(step + 1), Some(scale.height(mechanism.detected_within(step) / injected)));
                        (step_line(class, (0..=last).map(level)))
                    } }))
                }
                (axis((0..=decades).map(|decade| (decade as f64 / decades as f64, format_compact(10f64.powi(decade as i32))))))
                p.unit { "instructions from the fault to its detection" }
            }
        }
        (table("Detections", &report_tables::coverage(campaign, injected)))
    }
}

pub fn sections(run: &RunReport, campaign: &CampaignDigest) -> Markup {
    let maps = &campaign.maps;
    let dots = match (maps.over_time.is_empty(), maps.is_sampled) {
        (true, _) => "",
        (_, true) => "The dots are an even sample of the faults, and the bars count them all.",
        (_, false) => "Each dot is a fault.",
    };
    let lines = html! { (functions(campaign)) @for file in &campaign.sources { (source_listing(file)) } };
    html! {
        @if !run.borderlines.is_empty() {
            (section("Borderlines", "Where the program begins to fail as each resource runs short.", table("Borderlines", &report_tables::borderlines(run))))
        } @else if run.injected() > 0.0 {
            @let models = campaign.groups[0].1.keys().map(|model| sanitize_line(model, 20)).collect::<Vec<_>>().join(", ");
            (section("Outcomes", &format!("Shares of the injected faults ({models}), with their 95% intervals."), html! { (outcomes(run)) (groups(campaign)) }))
            (section("Over the run", "Outcomes by when the fault struck.", outcomes_over_time(maps)))
            (section("Over memory", &format!("The bytes that faults could hit, with the gaps between them left out. {dots}"), band_map(maps, &maps.memory)))
            (section("Over registers", &format!("Those that were hit most, each with its lowest bit at the top. {dots}"), band_map(maps, &maps.registers)))
            (section("Where faults are silent", "The code that was running when a fault went on to give wrong results unnoticed.", lines))
            @if campaign.latency_decades() > 0 {
                (section("Coverage and latency", "The share of all faults that each mechanism has caught within so many instructions.", coverage(run, campaign)))
            } @else {
                (section("Coverage", "The share of all faults that each mechanism has caught.", coverage(run, campaign)))
            }
        }
        (findings(run, campaign))
    }
}
