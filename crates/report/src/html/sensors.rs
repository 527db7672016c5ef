//! The sensors' part of a timeline.

use super::charts::{AxisScale, legend, plot, step_line, stripes};
use super::timeline::{TimelineLayout, caption};
use crate::digest::outcome_counts::OrderedNameMap;
use crate::digest::timeline::{SensorSample, counter_rates, resampled};
use crate::humanize::{format_compact, sanitize_line};
use maud::{Markup, html};
use results::service::BUILT_IN_SENSORS;

/// The classes of lines, which differ in colour and in dashes.
pub const SERIES_CLASSES: [&str; 6] = ["s1", "s2", "s3", "s4", "s5", "s6"];
const MAX_SENSORS: usize = 12;
const MAX_BOOLEAN_LANES: usize = 12;
/// Each with its title and unit.
const BUILT_IN_PLOTS: [(&str, &str, &str); 4] = [
    ("cpu", "Processor", "cores"),
    ("memory", "Memory", "bytes"),
    ("bytes_in", "Network in", "bytes a second"),
    ("bytes_out", "Network out", "bytes a second"),
];

type NamedChartSeries = (String, Vec<Option<f64>>);

/// Too many lines cannot be told apart, so their mean and their ends stand for them.
fn aggregate_if_many(all: Vec<NamedChartSeries>, steps: usize) -> Vec<NamedChartSeries> {
    if all.len() <= SERIES_CLASSES.len() {
        return all;
    }
    let across = |name: &str, of: fn(&[f64]) -> f64| {
        let at = |step: usize| {
            let values: Vec<_> = all.iter().filter_map(|(_, values)| values[step]).collect();
            (!values.is_empty()).then(|| of(&values))
        };
        (name.into(), (0..steps).map(at).collect())
    };
    vec![
        across("mean", |values| values.iter().sum::<f64>() / values.len() as f64),
        across("most", |values| values.iter().copied().fold(f64::MIN, f64::max)),
        across("least", |values| values.iter().copied().fold(f64::MAX, f64::min)),
    ]
}

fn sensor_plot(layout: &TimelineLayout, title: &str, unit: &str, nodes: &OrderedNameMap<Vec<SensorSample>>) -> Markup {
    let all = nodes.iter().map(|(node, samples)| (sanitize_line(node, 40), resampled(samples, &layout.buckets)));
    let all: Vec<NamedChartSeries> = all.collect();
    let mut values = nodes.values().flatten().filter_map(|sample| sample.value).peekable();
    if values.peek().is_none() {
        return html! { @if unit.is_empty() { .caption { b { (title) } span { "gave no value" } } } };
    }
    // Lines of 0 and 1 would lie on top of each other.
    let is_flag =
        unit.is_empty() && nodes.len() <= MAX_BOOLEAN_LANES && values.all(|value| value == 0.0 || value == 1.0);
    let all = if is_flag { all } else { aggregate_if_many(all, layout.buckets.len()) };
    let readings = (0..layout.buckets.len()).map(|step| {
        let each =
            all.iter().map(|(name, values)| format!("{name}: {}", values[step].map_or("-".into(), format_compact)));
        each.collect::<Vec<_>>().join(", ")
    });
    let scale = AxisScale::covering(all.iter().flat_map(|(_, values)| values).flatten().copied());
    let stretches = |samples, value| {
        layout.timeline.intervals_with_value(samples, value).into_iter().map(|seconds| layout.x_range(&seconds))
    };
    html! {
        @if is_flag {
            (caption(title, legend("swatch", [("ok", "1"), ("up", "0")]), readings))
            @for (node, samples) in nodes {
                .lane.thin { .name { (sanitize_line(node, 60)) } .track { (plot(html! {
                    (stripes("up", stretches(samples, 0.0), 0.3..0.7)) (stripes("ok", stretches(samples, 1.0), 0.0..1.0))
                })) } }
            }
        } @else {
            @let keys = legend("dash", SERIES_CLASSES.into_iter().zip(all.iter().map(|(name, _)| &**name)));
            (caption(title, html! { @if !unit.is_empty() { span { (unit) } } (keys) }, readings))
            .track.low {
                (scale.grid(format_compact))
                (plot(html! { @for (class, (_, values)) in SERIES_CLASSES.iter().zip(&all) {
                    (step_line(class, layout.bucket_ranges().zip(values.iter().map(|value| value.map(|value| scale.height(value))))))
                } }))
            }
        }
    }
}

/// The user's own come first.
pub fn plots(layout: &TimelineLayout) -> Markup {
    let sensors = &layout.timeline.sensors;
    let own = sensors.iter().filter(|(name, _)| !BUILT_IN_SENSORS.contains(&name.as_str()));
    let built_in = BUILT_IN_PLOTS.iter().filter_map(|&(name, title, unit)| Some((title, unit, sensors.get(name)?)));
    html! {
        @for (name, nodes) in own.clone().take(MAX_SENSORS) { (sensor_plot(layout, &sanitize_line(name, 60), "", nodes)) }
        @if let more @ 1.. = own.count().saturating_sub(MAX_SENSORS) {
            .caption { span { (more) " more sensors are in the view samples." } }
        }
        @for (title, unit, nodes) in built_in {
            @if unit.ends_with("a second") {
                (sensor_plot(layout, title, unit, &nodes.iter().map(|(node, counts)| (node.clone(), counter_rates(counts))).collect()))
            } @else {
                (sensor_plot(layout, title, unit, nodes))
            }
        }
    }
}
