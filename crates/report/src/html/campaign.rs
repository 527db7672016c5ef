//! The pictures of a campaign.

use super::charts::{Scale, axis, bar, dots, legend, outcome_legend, plot, stacks, stairs, whisker};
use super::findings::{findings, source};
use super::page::{illustrated, section, table};
use super::sensors::SERIES;
use crate::digest::Run;
use crate::digest::campaign::{Campaign, STEPS_PER_DECADE};
use crate::digest::maps::{Band, Maps, share_of};
use crate::digest::tally::{OUTCOMES, SILENT};
use crate::sheets;
use crate::words::{abridged, count, figure, line, percent};
use maud::{Markup, html};

fn hundredths(share: f64) -> String {
    abridged(100.0 * share) + "%"
}

pub fn outcomes(run: &Run) -> Markup {
    let sheet = sheets::outcomes(run);
    let picture = |row: usize| whisker(&sheet.rows[row][0], sheets::estimate(&run.summary, &sheet.rows[row][0]), 1.0);
    illustrated("Outcomes", &sheet, Some(&picture))
}

fn groups(campaign: &Campaign) -> Markup {
    html! {
        @for (column, tallies) in campaign.groups.iter().filter(|(_, tallies)| tallies.len() > 1) {
            @let sheet = sheets::group(column, tallies);
            h3 { "By " (sheet.header[0]) }
            (illustrated(&sheet.header[0], &sheet, Some(&|row| bar(tallies[row]))))
        }
    }
}

/// So far along the maps. Ends that are close together need all their digits.
fn moment(maps: &Maps, share: f64) -> String {
    let (start, end) = (maps.moments.start, maps.moments.end);
    match start + share * (end - start) {
        microseconds if maps.is_timed => figure(microseconds / 1e3) + " ms",
        instructions if end - start < end / 20.0 => count(instructions),
        instructions => abridged(instructions.round()),
    }
}

fn run_axis(maps: &Maps) -> Markup {
    html! {
        (axis([0.0, 0.25, 0.5, 0.75, 1.0].map(|share| (share, moment(maps, share)))))
        p.unit { (if maps.is_timed { "time" } else { "instructions" }) " before the fault" }
    }
}

fn over_time(maps: &Maps) -> Markup {
    let width = 1.0 / maps.over_time.len() as f64;
    let (mut columns, mut readings) = (Vec::new(), Vec::new());
    for (index, tally) in maps.over_time.iter().enumerate() {
        let (start, shares) = (index as f64 * width, std::array::from_fn(|outcome| tally.rate(outcome)));
        columns.push((start + 0.05 * width..start + 0.95 * width, shares));
        let named = OUTCOMES.iter().zip(shares).filter(|(_, share)| *share > 0.0);
        let named: String = named.map(|(name, share)| format!(", {name} {}", percent(share))).collect();
        let from = moment(maps, start);
        readings.push(format!("from {from}: {} faults{named}", count(tally.total())));
    }
    html! {
        @if !columns.is_empty() {
            figure.chart tabindex="0" aria-label="Outcomes over the run; the arrow keys read values" data-steps=(columns.len()) data-width=(width) {
                figcaption { (outcome_legend()) output data-readings=(serde_json::json!(readings)) {} }
                .track.tall role="img" aria-label="The share of each outcome over the run" {
                    (Scale::Linear(0.0..1.0).grid(hundredths))
                    (plot(stacks(OUTCOMES, &columns)))
                }
                (run_axis(maps))
            }
        }
    }
}

/// A row for each band: its faults over time, and the shares of all of them.
fn map(maps: &Maps, bands: &[Band]) -> Markup {
    let has_time = bands.iter().any(|band| !band.dots.is_empty());
    let layer = |band: &Band, outcome: usize| {
        let own = band.dots.iter().filter(|dot| dot.outcome == outcome);
        // The first byte or bit is at the top, as the first band is.
        dots(OUTCOMES[outcome], own.map(|dot| (share_of(&maps.moments, dot.moment), 0.9 - 0.8 * f64::from(dot.height))))
    };
    html! {
        @if !bands.is_empty() {
            figure.bands {
                figcaption { (outcome_legend()) }
                @for band in bands {
                    .band.whole[!has_time] {
                        .name { (line(&band.name, 60)) " " small { (band.place) } }
                        @if has_time { .field { (plot(html! { @for outcome in (0..OUTCOMES.len()).rev() { (layer(band, outcome)) } })) } }
                        .share { (bar(band.tally)) small { (percent(band.tally.rate(SILENT))) " silent of " (count(band.tally.total())) } }
                    }
                }
                @if has_time { .band.foot { span {} div { (run_axis(maps)) } } }
            }
        }
    }
}

fn functions(campaign: &Campaign) -> Markup {
    let estimates: Vec<_> = campaign.functions.iter().map(|(_, tally)| tally.estimate(SILENT)).collect();
    let most = estimates.iter().map(|[.., high]| *high).fold(0.0, f64::max);
    illustrated("Functions", &sheets::functions(campaign), Some(&|row| whisker("silent", estimates[row], most)))
}

fn coverage(run: &Run, campaign: &Campaign) -> Markup {
    let (decades, injected) = (campaign.decades(), run.injected());
    let (last, drawn) = (decades * STEPS_PER_DECADE, campaign.mechanisms.iter().zip(SERIES));
    let scale = Scale::covering(drawn.clone().map(|((_, mechanism), _)| mechanism.within(last) / injected));
    let names: Vec<_> = drawn.clone().map(|((name, _), class)| (class, line(name, 60))).collect();
    let place = |step: usize| step as f64 / last as f64;
    html! {
        @if decades > 0 {
            figure.chart {
                figcaption { (legend("dash", names.iter().map(|(class, name)| (*class, &**name)))) }
                .track.tall role="img" aria-label="The share of all faults that each mechanism caught, against latency" {
                    (scale.grid(hundredths))
                    (plot(html! { @for ((_, mechanism), class) in drawn {
                        @let level = |step| (place(step)..place(step + 1), Some(scale.height(mechanism.within(step) / injected)));
                        (stairs(class, (0..=last).map(level)))
                    } }))
                }
                (axis((0..=decades).map(|decade| (decade as f64 / decades as f64, abridged(10f64.powi(decade as i32))))))
                p.unit { "instructions from the fault to its detection" }
            }
        }
        (table("Detections", &sheets::coverage(campaign, injected)))
    }
}

pub fn sections(run: &Run, campaign: &Campaign) -> Markup {
    let maps = &campaign.maps;
    let dots = match (maps.over_time.is_empty(), maps.is_sampled) {
        (true, _) => "",
        (_, true) => "The dots are an even sample of the faults, and the bars count them all.",
        (_, false) => "Each dot is a fault.",
    };
    let lines = html! { (functions(campaign)) @for file in &campaign.sources { (source(file)) } };
    html! {
        @if !run.borderlines.is_empty() {
            (section("Borderlines", "Where the program begins to fail as each resource runs short.", table("Borderlines", &sheets::borderlines(run))))
        } @else if run.injected() > 0.0 {
            @let models = campaign.groups[0].1.keys().map(|model| line(model, 20)).collect::<Vec<_>>().join(", ");
            (section("Outcomes", &format!("Shares of the injected faults ({models}), with their 95% intervals."), html! { (outcomes(run)) (groups(campaign)) }))
            (section("Over the run", "Outcomes by when the fault struck.", over_time(maps)))
            (section("Over memory", &format!("The bytes that faults could hit, with the gaps between them left out. {dots}"), map(maps, &maps.memory)))
            (section("Over registers", &format!("Those that were hit most, each with its lowest bit at the top. {dots}"), map(maps, &maps.registers)))
            (section("Where faults are silent", "The code that was running when a fault went on to give wrong results unnoticed.", lines))
            @if campaign.decades() > 0 {
                (section("Coverage and latency", "The share of all faults that each mechanism has caught within so many instructions.", coverage(run, campaign)))
            } @else {
                (section("Coverage", "The share of all faults that each mechanism has caught.", coverage(run, campaign)))
            }
        }
        (findings(run, campaign))
    }
}
