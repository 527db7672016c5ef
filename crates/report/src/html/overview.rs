//! Runs side by side.

use super::charts::{Scale, bar, outcome_legend, plot, stripes};
use super::page::{section, table};
use super::timeline::{Frame, throughput};
use crate::Comparison;
use crate::digest::tally::Tally;
use crate::digest::{Detail, Run};
use crate::words::{figure, line, percent};
use maud::{Markup, html};

fn link(index: usize, run: &Run) -> Markup {
    html! { a href={"#run-" (index + 1)} { (line(&run.label, 200)) } }
}

fn campaigns(runs: &[Run]) -> Markup {
    html! {
        figure.bands {
            figcaption { (outcome_legend()) }
            @for (index, run) in runs.iter().enumerate() {
                .band.whole { .name { (link(index, run)) } (bar(Tally::of_summary(&run.summary))) }
            }
        }
    }
}

/// All on the same two scales.
fn services(runs: &[Run]) -> Markup {
    let mut drawn = Vec::new();
    for (index, run) in runs.iter().enumerate() {
        if let Some(Detail::Service(service)) = &run.detail {
            drawn.extend(service.timeline.has_operations().then(|| (index, run, Frame::of(&service.timeline))));
        }
    }
    let longest = drawn.iter().map(|(.., frame)| frame.duration_s).fold(0.0, f64::max);
    drawn.iter_mut().for_each(|(.., frame)| frame.duration_s = longest);
    let scale = Scale::covering(drawn.iter().flat_map(|(.., frame)| &frame.steps).map(|step| step.per_second(step.ok)));
    html! {
        @if !drawn.is_empty() {
            .multiples { @for (index, run, frame) in &drawn {
                figure.chart {
                    figcaption { b { (link(*index, run)) } span { (percent(run.summary.total("availability"))) " available" } }
                    .track role="img" aria-label="Operations that succeeded, over time" {
                        (scale.grid(figure))
                        (plot(html! { (stripes("window", frame.windows(), 0.0..1.0)) (throughput(frame, &scale)) }))
                    }
                    (frame.axis())
                }
            } }
        }
    }
}

pub fn sections(runs: &[Run], comparison: &Comparison) -> Markup {
    let content = html! {
        @if runs[0].is_service { (services(runs)) } @else { (campaigns(runs)) }
        @for (title, sheet) in comparison.sheets() {
            @if title.ends_with('.') { p.remark.apart { (title) } } @else { h3 { (title) } }
            (table(&title, &sheet))
        }
        @for note in comparison.notes() { p.remark.apart { (line(note, 1000)) } }
    };
    let has_load = runs.iter().any(|run| run.summary.is("operations"));
    section(
        "Side by side",
        if has_load { "Operations that succeeded each second. Faults are shaded." } else { "" },
        content,
    )
}
