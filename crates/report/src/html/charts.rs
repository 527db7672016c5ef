//! The building blocks of charts. Shapes are SVG, which stretches to any width, and labels are HTML, which keeps its
//! size.
//!
//! Every position is a share from 0 to 1, measured from the left and from the bottom. A `class` is the CSS class that
//! gives a shape its colour.

use digest::estimate::EstimateWithInterval;
use digest::outcome_counts::{OUTCOMES, OutcomeCounts};
use digest::timeline::round_up_to_nice;
use humanize::format_percent;
use maud::{Markup, html};
use std::ops::Range;

/// The size of every plot, in SVG units.
const WIDTH: usize = 1000;
const HEIGHT: f64 = 100.0;
/// The CSS classes for the lines of a plot, which differ both in colour and in their pattern of dashes.
pub const SERIES_CLASSES: [&str; 6] = ["s1", "s2", "s3", "s4", "s5", "s6"];

/// Converts a position into SVG coordinates, rounded to tenths.
fn point(x: f64, y: f64) -> String {
    let tenths = |share: f64, whole: f64| (share.clamp(0.0, 1.0) * whole * 10.0).round() / 10.0;
    format!("{} {}", tenths(x, WIDTH as f64), tenths(1.0 - y, HEIGHT))
}

/// Formats a share as a CSS percentage between 0% and 100%.
pub fn css_percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share.clamp(0.0, 1.0))
}

/// Returns the CSS that makes an element cover this part of its parent's width.
pub fn css_span(Range { start, end }: Range<f64>) -> String {
    format!("left:{};width:{}", css_percent(start), css_percent(end.min(1.0) - start.max(0.0)))
}

/// Wraps shapes in an SVG element that stretches to fill its parent.
pub fn plot(shapes: Markup) -> Markup {
    html! { svg viewBox={"0 0 " (WIDTH) " " (HEIGHT)} preserveAspectRatio="none" aria-hidden="true" { (shapes) } }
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

/// Fills horizontal ranges of a plot. The ranges are snapped to a grid, so that any number of them takes bounded
/// space in the file and the shortest is still visible.
pub fn stripes(class: &str, ranges: impl IntoIterator<Item = Range<f64>>, height: Range<f64>) -> Markup {
    const CELL_WIDTH: usize = 2;
    const CELLS: usize = WIDTH / CELL_WIDTH;
    let mut is_covered = [false; CELLS];
    for range in ranges.into_iter().filter(|range| range.end >= 0.0 && range.start <= 1.0) {
        let [start, end] = [range.start, range.end].map(|share| (share * CELLS as f64).round() as usize);
        let start = start.min(CELLS - 1);
        is_covered[start..end.clamp(start + 1, CELLS)].fill(true);
    }
    let top = (HEIGHT * (1.0 - height.end)).round();
    let depth = (HEIGHT * (height.end - height.start)).round();
    let mut outline = String::new();
    let mut left = 0;
    for cells in is_covered.chunk_by(|one, other| one == other) {
        let width = CELL_WIDTH * cells.len();
        if cells[0] {
            outline += &format!("M{left} {top}h{width}v{depth}h-{width}z");
        }
        left += width;
    }
    path(&format!("solid {class}"), outline)
}

/// Draws a stacked bar chart. Each column has a horizontal range, and a height for each class from the bottom up.
pub fn stacked_columns<const N: usize>(classes: [&str; N], columns: &[(Range<f64>, [f64; N])]) -> Markup {
    let layer = |index: usize| {
        columns.iter().map(move |(x, heights)| {
            let below: f64 = heights[..index].iter().sum();
            (x.clone(), below..below + heights[index])
        })
    };
    html! { @for (index, class) in classes.iter().enumerate() { (rectangles(class, layer(index))) } }
}

/// Draws a line that is level over each horizontal range, with a gap wherever a range has no value.
pub fn step_line(class: &str, levels: impl Iterator<Item = (Range<f64>, Option<f64>)>) -> Markup {
    let levels = Vec::from_iter(levels);
    let mut outline = String::new();
    let mut continues_line = false;
    for equal_levels in levels.chunk_by(|(_, one), (_, other)| one == other) {
        let (first, level) = &equal_levels[0];
        let (last, _) = &equal_levels[equal_levels.len() - 1];
        if let Some(y) = *level {
            let command = if continues_line { ' ' } else { 'M' };
            outline += &format!("{command}{} {}", point(first.start, y), point(last.end, y));
        }
        continues_line = level.is_some();
    }
    path(&format!("stroke {class}"), outline)
}

/// Draws a dot at each position.
pub fn scatter(class: &str, all: impl Iterator<Item = (f64, f64)>) -> Markup {
    path(&format!("dots {class}"), all.map(|(x, y)| format!("M{}h0", point(x, y))).collect())
}

/// The vertical scale of a plot, which maps values to heights from 0 to 1.
pub enum AxisScale {
    Linear(Range<f64>),
    /// A logarithmic scale; holds the powers of ten at its two ends.
    Logarithmic(Range<f64>),
}

impl AxisScale {
    /// Makes a linear scale with round ends that includes 0 and all of the values.
    pub fn covering(values: impl Iterator<Item = f64>) -> Self {
        let (least, most) = values.fold((0f64, 0f64), |(least, most), value| (least.min(value), most.max(value)));
        let round = |size: f64| {
            let step = round_up_to_nice(size / 10.0);
            if size > 0.0 { (size / step / 2.0).ceil() * step * 2.0 } else { 0.0 }
        };
        Self::Linear(if least == most { 0.0..1.0 } else { 0.0 - round(-least)..round(most) })
    }

    /// Makes a logarithmic scale between whole powers of ten that includes all of the positive values.
    pub fn logarithmic(values: impl Iterator<Item = f64>) -> Self {
        let powers: Vec<_> = values.filter(|&value| value > 0.0).map(f64::log10).collect();
        let least = powers.iter().copied().reduce(f64::min).unwrap_or(0.0).floor();
        Self::Logarithmic(least..powers.into_iter().fold(least + 1.0, f64::max).ceil())
    }

    pub fn height(&self, value: f64) -> f64 {
        let (ends, position) = match self {
            Self::Linear(ends) => (ends, value),
            Self::Logarithmic(ends) => (ends, value.max(f64::MIN_POSITIVE).log10()),
        };
        (position - ends.start) / (ends.end - ends.start)
    }

    /// Draws horizontal grid lines across a plot, each labelled with its value on the left.
    pub fn grid(&self, label: impl Fn(f64) -> String) -> Markup {
        let values: Vec<_> = match self {
            Self::Linear(ends) => vec![ends.start, (ends.start + ends.end) / 2.0, ends.end],
            Self::Logarithmic(ends) => {
                let stride = ((ends.end - ends.start) as usize).div_ceil(4);
                (ends.start as i32..=ends.end as i32).step_by(stride).map(|power| 10f64.powi(power)).collect()
            }
        };
        html! { @for value in values { .rule style={"bottom:" (css_percent(self.height(value)))} { span { (label(value)) } } } }
    }
}

/// Draws a horizontal axis from the position and the label of each tick. A narrow screen hides every other tick.
pub fn axis(ticks: impl IntoIterator<Item = (f64, String)>) -> Markup {
    html! { .axis aria-hidden="true" { @for (x, text) in ticks { span style={"left:" (css_percent(x))} { (text) } } } }
}

/// Draws a legend from the class and the name of each key. `shape` is `swatch` for areas or `dash` for lines.
pub fn legend<'a>(shape: &str, keys: impl IntoIterator<Item = (&'a str, &'a str)>) -> Markup {
    html! { span.legend { @for (class, name) in keys { span { i class={(shape) " " (class)} {} (name) } } } }
}

pub fn outcome_legend() -> Markup {
    legend("swatch", OUTCOMES.map(|outcome| (outcome.name(), outcome.name())))
}

/// Draws a bar that is divided among the outcomes. They are always in the same order, so that a reader can tell them
/// apart by position as well as by colour.
pub fn outcome_bar(counts: OutcomeCounts) -> Markup {
    let occurring = OUTCOMES.into_iter().filter(|&outcome| counts.count(outcome) > 0.0);
    let shares =
        occurring.clone().map(|outcome| format!("{} {}", outcome.name(), format_percent(counts.rate(outcome))));
    let description = shares.collect::<Vec<_>>().join(", ");
    html! {
        span.bar role="img" aria-label=(description) title=(description) {
            @for outcome in occurring { i class=(outcome.name()) style={"flex-grow:" (counts.count(outcome))} {} }
        }
    }
}

/// Draws a share as a bar with whiskers for its confidence interval, on a scale from 0 to `scale_end`.
pub fn interval_bar(class: &str, share: EstimateWithInterval, scale_end: f64) -> Markup {
    let EstimateWithInterval { value, low, high } = share.map(|share| share / scale_end);
    html! {
        span.whisker aria-hidden="true" { i class=(class) style=(css_span(0.0..value)) {} b style=(css_span(low..high)) {} }
    }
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
