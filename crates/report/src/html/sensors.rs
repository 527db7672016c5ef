//! The plots of the sensors in a service experiment's timeline.

use super::charts::{AxisScale, SERIES_CLASSES, legend, plot, step_line, stripes};
use super::timeline_layout::{TimelineLayout, caption};
use digest::name_map::OrderedNameMap;
use digest::timeline::{SensorSample, counter_rates, resampled};
use humanize::{format_compact, sanitize_line};
use maud::{Markup, html};
use results::service::BUILT_IN_SENSORS;

const MAX_SENSORS: usize = 12;
const MAX_BOOLEAN_LANES: usize = 12;

/// One sensor's samples, by the name of the node.
type SamplesByNode = OrderedNameMap<Vec<SensorSample>>;

/// How one of the sensors that every node has is plotted.
struct BuiltInSensorPlot {
    sensor: &'static str,
    title: &'static str,
    unit: &'static str,
    /// Whether the sensor is a running total, which is plotted as a rate.
    is_counter: bool,
}

const BUILT_IN_PLOTS: [BuiltInSensorPlot; 4] = [
    BuiltInSensorPlot { sensor: "cpu", title: "Processor", unit: "cores", is_counter: false },
    BuiltInSensorPlot { sensor: "memory", title: "Memory", unit: "bytes", is_counter: false },
    BuiltInSensorPlot { sensor: "bytes_in", title: "Network in", unit: "bytes a second", is_counter: true },
    BuiltInSensorPlot { sensor: "bytes_out", title: "Network out", unit: "bytes a second", is_counter: true },
];

/// One line in the plot of a sensor, with a value for each bucket of the timeline.
struct SensorPlotSeries {
    name: String,
    values: Vec<Option<f64>>,
}

fn series_by_node(layout: &TimelineLayout, nodes: &SamplesByNode) -> Vec<SensorPlotSeries> {
    let series = |(node, samples): (&String, &Vec<SensorSample>)| SensorPlotSeries {
        name: sanitize_line(node, 40),
        values: resampled(samples, &layout.buckets),
    };
    nodes.iter().map(series).collect()
}

/// Replaces more lines than can be told apart with their mean, maximum and minimum.
fn aggregate_if_many(all: Vec<SensorPlotSeries>, bucket_count: usize) -> Vec<SensorPlotSeries> {
    if all.len() <= SERIES_CLASSES.len() {
        return all;
    }
    let aggregate = |name: &str, combine: fn(&[f64]) -> f64| {
        let in_bucket = |bucket: usize| {
            let values: Vec<_> = all.iter().filter_map(|series| series.values[bucket]).collect();
            (!values.is_empty()).then(|| combine(&values))
        };
        SensorPlotSeries { name: name.into(), values: (0..bucket_count).map(in_bucket).collect() }
    };
    vec![
        aggregate("mean", |values| values.iter().sum::<f64>() / values.len() as f64),
        aggregate("most", |values| values.iter().copied().fold(f64::MIN, f64::max)),
        aggregate("least", |values| values.iter().copied().fold(f64::MAX, f64::min)),
    ]
}

/// Returns, for each bucket, the text that gives the value of every series there.
fn readings(all: &[SensorPlotSeries], bucket_count: usize) -> impl Iterator<Item = String> {
    (0..bucket_count).map(|bucket| {
        let reading = |series: &SensorPlotSeries| {
            format!("{}: {}", series.name, series.values[bucket].map_or("-".into(), format_compact))
        };
        all.iter().map(reading).collect::<Vec<_>>().join(", ")
    })
}

fn sampled_values(nodes: &SamplesByNode) -> impl Iterator<Item = f64> {
    nodes.values().flatten().filter_map(|sample| sample.value)
}

fn line_plot(layout: &TimelineLayout, title: &str, unit: Option<&str>, nodes: &SamplesByNode) -> Markup {
    let all = aggregate_if_many(series_by_node(layout, nodes), layout.buckets.len());
    let scale = AxisScale::covering(all.iter().flat_map(|series| &series.values).flatten().copied());
    let keys = legend("dash", SERIES_CLASSES.into_iter().zip(all.iter().map(|series| &*series.name)));
    let line = |class: &str, series: &SensorPlotSeries| {
        let heights = series.values.iter().map(|value| value.map(|value| scale.height(value)));
        step_line(class, layout.bucket_ranges().zip(heights))
    };
    html! {
        (caption(title, html! { @if let Some(unit) = unit { span { (unit) } } (keys) }, readings(&all, layout.buckets.len())))
        .track.low {
            (scale.grid(format_compact))
            (plot(html! { @for (class, series) in SERIES_CLASSES.iter().zip(&all) { (line(class, series)) } }))
        }
    }
}

/// Draws a sensor whose values are all 0 or 1 as a lane for each node, since lines would lie on top of each other.
fn boolean_lanes(layout: &TimelineLayout, title: &str, nodes: &SamplesByNode) -> Markup {
    let all = series_by_node(layout, nodes);
    let intervals = |samples, value| {
        layout.timeline.intervals_with_value(samples, value).into_iter().map(|seconds| layout.x_range(&seconds))
    };
    html! {
        (caption(title, legend("swatch", [("ok", "1"), ("up", "0")]), readings(&all, layout.buckets.len())))
        @for (node, samples) in nodes {
            .lane.thin { .name { (sanitize_line(node, 60)) } .track { (plot(html! {
                (stripes("up", intervals(samples, 0.0), 0.3..0.7)) (stripes("ok", intervals(samples, 1.0), 0.0..1.0))
            })) } }
        }
    }
}

fn user_sensor_plot(layout: &TimelineLayout, title: &str, nodes: &SamplesByNode) -> Markup {
    if sampled_values(nodes).next().is_none() {
        html! { .caption { b { (title) } span { "gave no value" } } }
    } else if nodes.len() <= MAX_BOOLEAN_LANES && sampled_values(nodes).all(|value| value == 0.0 || value == 1.0) {
        boolean_lanes(layout, title, nodes)
    } else {
        line_plot(layout, title, None, nodes)
    }
}

fn built_in_plot(layout: &TimelineLayout, plot: &BuiltInSensorPlot) -> Markup {
    let Some(mut nodes) = layout.timeline.sensors.get(plot.sensor) else { return html! {} };
    let rates: SamplesByNode;
    if plot.is_counter {
        rates = nodes.iter().map(|(node, totals)| (node.clone(), counter_rates(totals))).collect();
        nodes = &rates;
    }
    html! { @if sampled_values(nodes).next().is_some() { (line_plot(layout, plot.title, Some(plot.unit), nodes)) } }
}

/// Plots the sensors that the experiment file defines, and then the built-in ones.
pub fn plots(layout: &TimelineLayout) -> Markup {
    let user_sensors = layout.timeline.sensors.iter().filter(|(name, _)| !BUILT_IN_SENSORS.contains(&name.as_str()));
    html! {
        @for (name, nodes) in user_sensors.clone().take(MAX_SENSORS) {
            (user_sensor_plot(layout, &sanitize_line(name, 60), nodes))
        }
        @if let omitted @ 1.. = user_sensors.count().saturating_sub(MAX_SENSORS) {
            .caption { span { (omitted) " more sensors are in the view samples." } }
        }
        @for plot in &BUILT_IN_PLOTS { (built_in_plot(layout, plot)) }
    }
}
