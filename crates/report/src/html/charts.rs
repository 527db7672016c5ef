//! The parts of pictures. Shapes are SVG that stretches to any width, and words are HTML, which keeps its size.
//!
//! Every position is a share from 0 to 1, from the left and from the bottom.

use crate::digest::outcome_counts::{OUTCOMES, OutcomeCounts};
use crate::digest::timeline::round_up_to_nice;
use crate::humanize::format_percent;
use maud::{Markup, html};
use std::fmt::Write;
use std::ops::Range;

const WIDTH: usize = 1000;

fn point(x: f64, y: f64) -> String {
    let tenths = |share: f64, whole: f64| (share.clamp(0.0, 1.0) * whole * 10.0).round() / 10.0;
    format!("{} {}", tenths(x, WIDTH as f64), tenths(1.0 - y, 100.0))
}

/// For a `style`.
pub fn css_percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share.clamp(0.0, 1.0))
}

pub fn css_span(Range { start, end }: Range<f64>) -> String {
    format!("left:{};width:{}", css_percent(start), css_percent(end.min(1.0) - start.max(0.0)))
}

pub fn plot(shapes: Markup) -> Markup {
    html! { svg viewBox={"0 0 " (WIDTH) " 100"} preserveAspectRatio="none" aria-hidden="true" { (shapes) } }
}

fn path(class: &str, outline: String) -> Markup {
    html! { @if !outline.is_empty() { path class=(class) d=(outline) {} } }
}

fn rectangles(class: &str, all: impl Iterator<Item = (Range<f64>, Range<f64>)>) -> Markup {
    let block = |(x, y): (Range<f64>, Range<f64>)| {
        let corners = [(x.start, y.start), (x.start, y.end), (x.end, y.end), (x.end, y.start)];
        format!("M{}z", corners.map(|(x, y)| point(x, y)).join(" "))
    };
    path(&format!("solid {class}"), all.filter(|(_, y)| !y.is_empty()).map(block).collect())
}

/// However many the stretches are, they take a bounded room, and however short, they show.
pub fn stripes(class: &str, stretches: impl IntoIterator<Item = Range<f64>>, height: Range<f64>) -> Markup {
    const CELLS: usize = WIDTH / 2;
    let mut is_covered = [false; CELLS];
    for stretch in stretches.into_iter().filter(|stretch| stretch.end >= 0.0 && stretch.start <= 1.0) {
        let [start, end] = [stretch.start, stretch.end].map(|share| (share * CELLS as f64).round() as usize);
        let start = start.min(CELLS - 1);
        is_covered[start..end.clamp(start + 1, CELLS)].fill(true);
    }
    let (mut outline, mut start) = (String::new(), 0);
    let (top, depth) = ((100.0 * (1.0 - height.end)).round(), (100.0 * (height.end - height.start)).round());
    for alike in is_covered.chunk_by(|one, other| one == other) {
        if alike[0] {
            let _ = write!(outline, "M{} {top}h{1}v{depth}h-{1}z", 2 * start, 2 * alike.len());
        }
        start += alike.len();
    }
    path(&format!("solid {class}"), outline)
}

/// Each column has a place, and a height for each class from the bottom up.
pub fn stacked_columns<const N: usize>(classes: [&str; N], columns: &[(Range<f64>, [f64; N])]) -> Markup {
    let layer = |index: usize| {
        columns.iter().map(move |(x, heights)| {
            let below: f64 = heights[..index].iter().sum();
            (x.clone(), below..below + heights[index])
        })
    };
    html! { @for (index, class) in classes.iter().enumerate() { (rectangles(class, layer(index))) } }
}

/// Level over each stretch, with a gap where there is no value.
pub fn step_line(class: &str, levels: impl Iterator<Item = (Range<f64>, Option<f64>)>) -> Markup {
    let (mut outline, levels, mut is_joined) = (String::new(), Vec::from_iter(levels), false);
    for alike in levels.chunk_by(|one, other| one.1 == other.1) {
        let ((first, level), (last, _)) = (&alike[0], &alike[alike.len() - 1]);
        if let Some(y) = *level {
            let _ = write!(
                outline,
                "{}{} {}",
                if is_joined { ' ' } else { 'M' },
                point(first.start, y),
                point(last.end, y)
            );
        }
        is_joined = level.is_some();
    }
    path(&format!("stroke {class}"), outline)
}

pub fn scatter(class: &str, all: impl Iterator<Item = (f64, f64)>) -> Markup {
    path(&format!("dots {class}"), all.map(|(x, y)| format!("M{}h0", point(x, y))).collect())
}

/// From values to heights.
pub enum AxisScale {
    Linear(Range<f64>),
    /// In powers of ten.
    Logarithmic(Range<f64>),
}

impl AxisScale {
    /// From 0, or below if it must, to a round figure.
    pub fn covering(values: impl Iterator<Item = f64>) -> Self {
        let (least, most) = values.fold((0f64, 0f64), |(least, most), value| (least.min(value), most.max(value)));
        let round = |size: f64| {
            let step = round_up_to_nice(size / 10.0);
            if size > 0.0 { (size / step / 2.0).ceil() * step * 2.0 } else { 0.0 }
        };
        Self::Linear(if least == most { 0.0..1.0 } else { 0.0 - round(-least)..round(most) })
    }

    pub fn logarithmic(values: impl Iterator<Item = f64>) -> Self {
        let powers: Vec<_> = values.filter(|&value| value > 0.0).map(f64::log10).collect();
        let least = powers.iter().copied().reduce(f64::min).unwrap_or(0.0).floor();
        Self::Logarithmic(least..powers.into_iter().fold(least + 1.0, f64::max).ceil())
    }

    pub fn height(&self, value: f64) -> f64 {
        let (ends, place) = match self {
            Self::Linear(ends) => (ends, value),
            Self::Logarithmic(ends) => (ends, value.max(f64::MIN_POSITIVE).log10()),
        };
        (place - ends.start) / (ends.end - ends.start)
    }

    /// Lines across a track, with their values to its left.
    pub fn grid(&self, show: impl Fn(f64) -> String) -> Markup {
        let values: Vec<_> = match self {
            Self::Linear(ends) => vec![ends.start, (ends.start + ends.end) / 2.0, ends.end],
            Self::Logarithmic(ends) => {
                let stride = ((ends.end - ends.start) as usize).div_ceil(4);
                (ends.start as i32..=ends.end as i32).step_by(stride).map(|power| 10f64.powi(power)).collect()
            }
        };
        html! { @for value in values { .rule style={"bottom:" (css_percent(self.height(value)))} { span { (show(value)) } } } }
    }
}

/// On a narrow screen every other tick goes.
pub fn axis(ticks: impl IntoIterator<Item = (f64, String)>) -> Markup {
    html! { .axis aria-hidden="true" { @for (place, text) in ticks { span style={"left:" (css_percent(place))} { (text) } } } }
}

/// `shape` is `swatch` or `dash`. Each key has a class and a name.
pub fn legend<'a>(shape: &str, keys: impl IntoIterator<Item = (&'a str, &'a str)>) -> Markup {
    html! { span.legend { @for (class, name) in keys { span { i class={(shape) " " (class)} {} (name) } } } }
}

pub fn outcome_legend() -> Markup {
    legend("swatch", OUTCOMES.map(|name| (name, name)))
}

/// The shares of the outcomes, always in the same order, so that their places tell them apart as well as their colours.
pub fn outcome_bar(outcome_counts: OutcomeCounts) -> Markup {
    let parts = OUTCOMES.iter().enumerate().filter(|(index, _)| outcome_counts.0[*index] > 0.0);
    let words: Vec<_> =
        parts.clone().map(|(index, name)| format!("{name} {}", format_percent(outcome_counts.rate(index)))).collect();
    html! {
        span.bar role="img" aria-label=(words.join(", ")) title=(words.join(", ")) {
            @for (index, name) in parts { i class=(name) style={"flex-grow:" (outcome_counts.0[index])} {} }
        }
    }
}

/// A share and its interval, on a scale that ends at `most`.
pub fn interval_bar(class: &str, estimate: [f64; 3], most: f64) -> Markup {
    let [share, low, high] = estimate.map(|share| share / most);
    html! { span.whisker aria-hidden="true" { i class=(class) style=(css_span(0.0..share)) {} b style=(css_span(low..high)) {} } }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn stripes_that_touch_are_one_and_a_moment_shows() {
        let drawn = stripes("a", [0.1..0.2, 0.2..0.3, 0.5..0.5, -2.0..-1.0, 0.9..7.0], 0.0..1.0).into_string();
        assert!(drawn.contains(r#""M100 0h200v100h-200zM500 0h2v100h-2zM900 0h100v100h-100z""#), "{drawn}");
    }

    #[test]
    fn stairs_break_where_there_is_no_value() {
        let levels = [(0.0..0.1, Some(0.5)), (0.1..0.2, Some(0.5)), (0.2..0.3, None), (0.3..0.4, Some(1.0))];
        assert!(step_line("a", levels.into_iter()).into_string().contains(r#""M0 50 200 50M300 0 400 0""#));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_scale_has_room_for_every_value(values in prop::collection::vec(-1e6..1e9, 1..5), shrink in 0..12) {
            let values = values.iter().map(|value: &f64| value / 10f64.powi(shrink));
            let (linear, logarithmic) = (AxisScale::covering(values.clone()), AxisScale::logarithmic(values.clone()));
            for value in values {
                prop_assert!((0.0..=1.0).contains(&linear.height(value)));
                prop_assert!(value <= 0.0 || (0.0..=1.0).contains(&logarithmic.height(value)));
            }
        }
    }
}
