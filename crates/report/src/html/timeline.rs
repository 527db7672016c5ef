//! One picture of a service experiment: all that happened, against one axis of time.

use super::charts::{self, AxisScale, css_percent, css_span, legend, plot, stacked_columns, step_line, stripes};
use super::page::scrollable;
use super::sensors;
use crate::digest::NamedRow;
use crate::digest::timeline::{ExperimentTimeline, FAILURE_KINDS, TimelineBucket, round_up_to_nice};
use crate::humanize::{format_compact, format_count, format_number, sanitize_line};
use crate::service::format_milliseconds;
use maud::{Markup, html};
use std::ops::Range;

const HELP: &str = "Point or use the arrow keys to read values. A click or Enter shows the log at that time.";
/// More nodes get thin lanes, and more faults no labels.
const MAX_NAMED_NODES: usize = 24;
const MAX_LABELS: usize = 60;

/// A timeline cut into steps, and laid along an axis.
pub struct TimelineLayout<'a> {
    pub timeline: &'a ExperimentTimeline,
    pub buckets: Vec<TimelineBucket>,
    pub duration_s: f64,
}

impl<'a> TimelineLayout<'a> {
    pub fn new(timeline: &'a ExperimentTimeline) -> Self {
        Self { timeline, buckets: timeline.buckets(), duration_s: timeline.duration_s }
    }

    pub fn x_range(&self, seconds: &Range<f64>) -> Range<f64> {
        seconds.start / self.duration_s..seconds.end / self.duration_s
    }

    pub fn bucket_ranges(&self) -> impl Iterator<Item = Range<f64>> {
        self.buckets.iter().map(|step| self.x_range(&step.seconds))
    }

    fn applied_faults(&self) -> impl Iterator<Item = &NamedRow> + Clone {
        self.timeline.faults.iter().filter(|hit| hit.is_true("applied"))
    }

    fn fault_window(&self, hit: &NamedRow) -> Range<f64> {
        self.x_range(&self.timeline.fault_window(hit))
    }

    pub fn fault_windows(&self) -> impl Iterator<Item = Range<f64>> {
        self.applied_faults().filter(|hit| !hit.is_true("corrective")).map(|hit| self.fault_window(hit))
    }

    pub fn axis(&self) -> Markup {
        let gap_s = round_up_to_nice(self.duration_s / 10.0);
        let times = (0..=(self.duration_s / gap_s + 1e-9) as usize).map(|tick| tick as f64 * gap_s);
        charts::axis(times.map(|time| (time / self.duration_s, format_compact(time) + " s")))
    }
}

/// The line above a plot. The script shows the reading of the step that is pointed at.
pub fn caption(title: &str, legend: Markup, readings: impl Iterator<Item = String>) -> Markup {
    html! { .caption { b { (title) } (legend) output data-readings=(serde_json::Value::from_iter(readings)) {} } }
}

pub fn throughput(layout: &TimelineLayout, scale: &AxisScale) -> Markup {
    let heights = || layout.buckets.iter().map(|step| scale.height(step.per_second(step.ok)));
    let columns: Vec<_> = layout.bucket_ranges().zip(heights().map(|height| [height])).collect();
    html! { (stacked_columns(["ok wash"], &columns)) (step_line("ok", layout.bucket_ranges().zip(heights().map(Some)))) }
}

fn workload_charts(layout: &TimelineLayout) -> Markup {
    let steps = || layout.buckets.iter();
    let rates = AxisScale::covering(steps().map(|step| step.per_second(step.ok)));
    let latencies = AxisScale::logarithmic(steps().flat_map(|step| [step.p50_ms, step.p99_ms]).flatten());
    let latency = |class, of: fn(&TimelineBucket) -> Option<f64>| {
        step_line(class, layout.bucket_ranges().zip(steps().map(|step| of(step).map(|time| latencies.height(time)))))
    };
    let errors = AxisScale::covering(steps().map(|step| step.per_second(step.failures.iter().sum())));
    let columns: Vec<_> = layout
        .bucket_ranges()
        .zip(steps().map(|step| step.failures.map(|count| errors.height(step.per_second(count)))))
        .collect();
    let seen: Vec<_> =
        (0..FAILURE_KINDS.len()).filter(|&index| steps().any(|step| step.failures[index] > 0.0)).collect();
    let read_errors = |step: &TimelineBucket| {
        let each = seen.iter().map(|&index| {
            format!("{} {}", format_compact(step.per_second(step.failures[index])), FAILURE_KINDS[index])
        });
        each.collect::<Vec<_>>().join(", ")
    };
    let read_latency = |step: &TimelineBucket| {
        format!("p50 {}, p99 {}", format_milliseconds(step.p50_ms), format_milliseconds(step.p99_ms))
    };
    html! {
        .throughput {
            (caption("Throughput", html! { span { "ok a second" } }, steps().map(|step| format!("{} ok a second", format_number(step.per_second(step.ok))))))
            .track { (rates.grid(format_compact)) (plot(throughput(layout, &rates))) }
        }
        (caption("Latency", legend("dash", [("s1", "p50"), ("s2", "p99")]), steps().map(read_latency)))
        .track {
            (latencies.grid(|time| if time < 1e3 { format_compact(time) + " ms" } else { format_compact(time / 1e3) + " s" }))
            (plot(html! { (latency("s1", |step| step.p50_ms)) (latency("s2", |step| step.p99_ms)) }))
        }
        @if seen.is_empty() {
            .caption { b { "Errors" } span { "none" } }
        } @else {
            @let keys = legend("swatch", seen.iter().map(|&index| (FAILURE_KINDS[index], FAILURE_KINDS[index])));
            (caption("Errors", html! { span { "a second" } (keys) }, steps().map(read_errors)))
            .track.low { (errors.grid(format_compact)) (plot(stacked_columns(FAILURE_KINDS, &columns))) }
        }
    }
}

fn node_lanes(layout: &TimelineLayout) -> Markup {
    let (timeline, failures) = (layout.timeline, layout.timeline.failure_times_by_node());
    // A fault can also hit the workload, which is no node.
    let names: indexmap::IndexSet<_> =
        timeline.nodes.keys().map(String::as_str).chain(layout.applied_faults().map(|hit| hit.text("node"))).collect();
    let is_crowded = names.len() > MAX_NAMED_NODES;
    let has_labels = !is_crowded && layout.applied_faults().count() <= MAX_LABELS;
    let lane = |(index, node): (usize, &&str)| {
        let hits = layout.applied_faults().filter(|hit| hit.text("node") == *node);
        let samples = timeline.sensors.get("up").and_then(|nodes| nodes.get(*node));
        let up = samples.map(|samples| timeline.intervals_with_value(samples, 1.0)).unwrap_or_default();
        let errors = failures.get(index).into_iter().flatten().map(|&time| layout.x_range(&(time..time)));
        html! {
            .lane title=(sanitize_line(node, 200)) {
                .name { @if !is_crowded || index % 5 == 0 { (sanitize_line(node, 60)) } }
                .track {
                    (plot(html! {
                        (stripes("up", up.iter().map(|seconds| layout.x_range(seconds)), 0.0..1.0))
                        @if !has_labels { (stripes("fault", hits.clone().map(|hit| layout.fault_window(hit)), 0.3..1.0)) }
                        (stripes("failed", errors, 0.0..0.26))
                    }))
                    @for hit in hits.filter(|_| has_labels) {
                        @let words = sanitize_line(hit.text("kind"), 60);
                        span.hit.repair[hit.is_true("corrective")] style=(css_span(layout.fault_window(hit))) title={"Fault " (hit.number_or_zero("id")) ", " (words) ": " (sanitize_line(hit.text("evidence"), 200))} { (words) }
                    }
                }
            }
        }
    };
    let keys = [("up", "up"), ("down", "down"), ("fault", "fault"), ("failed", "an operation went wrong")];
    html! {
        .caption { b { "Nodes" } (legend("swatch", keys)) }
        .lanes.crowded[is_crowded] style={"--known:" (css_percent(timeline.recorded_s / layout.duration_s))} {
            @for entry in names.iter().enumerate() { (lane(entry)) }
        }
    }
}

pub fn chart(timeline: &ExperimentTimeline) -> Markup {
    let (layout, step_s) = (TimelineLayout::new(timeline), timeline.bucket_s());
    let times = layout.buckets.iter().map(|step| format!("{:.2} s to {:.2} s", step.seconds.start, step.seconds.end));
    let moments = timeline.log_times.iter().map(|&time| layout.x_range(&(time..time)));
    html! {
        figure.chart.timeline tabindex="0" aria-label="Timeline; the arrow keys read values"
            data-steps=(layout.buckets.len()) data-width=(step_s / layout.duration_s) data-seconds=(step_s) {
            (caption("Faults are shaded.", html! { span { (HELP) } }, times))
            (layout.axis())
            .layers {
                .backdrop { (plot(stripes("window", layout.fault_windows(), 0.0..1.0))) }
                @if timeline.has_operations() { (workload_charts(&layout)) }
                (node_lanes(&layout))
                (sensors::plots(&layout))
                @if !timeline.logs.is_empty() {
                    .caption { b { "Log" } span { "when lines were written" } }
                    .lane.thin { .name {} .track { (plot(stripes("said", moments, 0.0..1.0))) } }
                }
            }
            (layout.axis())
        }
    }
}

pub fn logs(timeline: &ExperimentTimeline) -> Markup {
    let (shown, all) = (timeline.logs.len(), timeline.log_times.len());
    let windows: Vec<_> =
        timeline.faults.iter().filter(|hit| hit.is_true("applied")).map(|hit| timeline.fault_window(hit)).collect();
    let lines = html! {
        ol { @for entry in &timeline.logs {
            @let time_s = entry.number_or_zero("time_s");
            li.during[windows.iter().any(|window| window.contains(&time_s))] {
                time { (format!("{time_s:.3}")) } " " b { (sanitize_line(entry.text("node"), 60)) } " " span { (sanitize_line(entry.text("line"), 400)) }
            }
        } }
    };
    html! {
        @if shown > 0 {
            .log {
                .caption {
                    label { b { "Log lines" } " " input type="search" placeholder="Filter by node or text" data-filter; }
                    span { @if shown < all { "the " (format_count(shown as f64)) " of " (format_count(all as f64)) " nearest to a fault or the end" } @else { (format_count(all as f64)) " in all" } }
                }
                (scrollable("Log lines", lines))
            }
        }
    }
}

pub fn chart_with_logs(timeline: &ExperimentTimeline) -> Markup {
    html! { @if timeline.recorded_s > 0.0 { (chart(timeline)) } (logs(timeline)) }
}
