//! The timeline chart of a service experiment, which stacks its workload, nodes, sensors and log on one time axis.

use super::charts::{AxisScale, css_percent, css_span, legend, plot, stacked_columns, step_line, stripes};
use super::page::scrollable;
use super::sensors;
use super::timeline_layout::{TimelineLayout, caption};
use digest::service_rows::FaultsViewRow;
use digest::timeline::{ExperimentTimeline, LogLine, OperationFailureKind, TimelineBucket};
use humanize::{format_compact, format_count, format_milliseconds, format_number, sanitize_line};
use indexmap::IndexSet;
use maud::{Markup, html};

const HELP: &str = "Point or use the arrow keys to read values. A click or Enter shows the log at that time.";
/// With more nodes than this, the lanes are thin and only some of them are named.
const MAX_NAMED_NODES: usize = 24;
/// Among thin lanes, one in this many is named.
const THIN_LANES_PER_NAME: usize = 5;
/// With more faults than this, the faults are drawn without labels.
const MAX_LABELS: usize = 60;

/// Draws the rate of successful operations as a line over a shaded area.
pub fn throughput(layout: &TimelineLayout, scale: &AxisScale) -> Markup {
    let heights = || layout.buckets.iter().map(|bucket| scale.height(bucket.per_second(bucket.ok)));
    let columns: Vec<_> = layout.bucket_ranges().zip(heights().map(|height| [height])).collect();
    html! { (stacked_columns(["ok wash"], &columns)) (step_line("ok", layout.bucket_ranges().zip(heights().map(Some)))) }
}

fn throughput_plot(layout: &TimelineLayout) -> Markup {
    let rates = || layout.buckets.iter().map(|bucket| bucket.per_second(bucket.ok));
    let scale = AxisScale::covering(rates());
    let readings = rates().map(|rate| format!("{} ok a second", format_number(rate)));
    html! {
        .throughput {
            (caption("Throughput", html! { span { "ok a second" } }, readings))
            .track { (scale.grid(format_compact)) (plot(throughput(layout, &scale))) }
        }
    }
}

fn latency_plot(layout: &TimelineLayout) -> Markup {
    let buckets = || layout.buckets.iter();
    let scale = AxisScale::logarithmic(buckets().flat_map(|bucket| [bucket.p50_ms, bucket.p99_ms]).flatten());
    let line = |class, percentile: fn(&TimelineBucket) -> Option<f64>| {
        let heights = buckets().map(|bucket| percentile(bucket).map(|time| scale.height(time)));
        step_line(class, layout.bucket_ranges().zip(heights))
    };
    let readings = buckets().map(|bucket| {
        format!("p50 {}, p99 {}", format_milliseconds(bucket.p50_ms), format_milliseconds(bucket.p99_ms))
    });
    let label = |ms: f64| if ms < 1e3 { format_compact(ms) + " ms" } else { format_compact(ms / 1e3) + " s" };
    html! {
        (caption("Latency", legend("dash", [("s1", "p50"), ("s2", "p99")]), readings))
        .track {
            (scale.grid(label))
            (plot(html! { (line("s1", |bucket| bucket.p50_ms)) (line("s2", |bucket| bucket.p99_ms)) }))
        }
    }
}

fn error_plot(layout: &TimelineLayout) -> Markup {
    let buckets = || layout.buckets.iter();
    let mut seen_kinds = OperationFailureKind::ALL.to_vec();
    seen_kinds.retain(|&kind| buckets().any(|bucket| bucket.failures(kind) > 0.0));
    if seen_kinds.is_empty() {
        return html! { .caption { b { "Errors" } span { "none" } } };
    }
    let counts = |bucket: &TimelineBucket| OperationFailureKind::ALL.map(|kind| bucket.failures(kind));
    let scale = AxisScale::covering(buckets().map(|bucket| bucket.per_second(counts(bucket).iter().sum())));
    let heights = buckets().map(|bucket| counts(bucket).map(|count| scale.height(bucket.per_second(count))));
    let columns: Vec<_> = layout.bucket_ranges().zip(heights).collect();
    let reading = |bucket: &TimelineBucket| {
        let rate = |&kind: &OperationFailureKind| {
            format!("{} {}", format_compact(bucket.per_second(bucket.failures(kind))), kind.name())
        };
        seen_kinds.iter().map(rate).collect::<Vec<_>>().join(", ")
    };
    let keys = legend("swatch", seen_kinds.iter().map(|kind| (kind.name(), kind.name())));
    html! {
        (caption("Errors", html! { span { "a second" } (keys) }, buckets().map(reading)))
        .track.low { (scale.grid(format_compact)) (plot(stacked_columns(OperationFailureKind::ALL.map(OperationFailureKind::name), &columns))) }
    }
}

fn fault_label(layout: &TimelineLayout, fault: &FaultsViewRow) -> Markup {
    let kind = sanitize_line(&fault.kind, 60);
    html! {
        span.hit.repair[fault.corrective] style=(css_span(layout.fault_window(fault)))
            title={"Fault " (fault.id) ", " (kind) ": " (sanitize_line(&fault.evidence, 200))} { (kind) }
    }
}

/// Draws a lane for each node, which shows when it was up, its faults, and the operations that went wrong on it.
fn node_lanes(layout: &TimelineLayout) -> Markup {
    let timeline = layout.timeline;
    let failure_times = timeline.failure_times_by_node();
    // A fault can also hit the workload, which is not a node but gets a lane too.
    let faulted = timeline.applied_faults().map(|fault| &fault.node);
    let names: IndexSet<_> = timeline.nodes.keys().chain(faulted).collect();
    let is_crowded = names.len() > MAX_NAMED_NODES;
    let has_labels = !is_crowded && timeline.applied_faults().count() <= MAX_LABELS;
    let lane = |index: usize, node: &str| {
        let faults = timeline.applied_faults().filter(|fault| fault.node == node);
        let up_samples = timeline.sensors.get("up").and_then(|nodes| nodes.get(node));
        let up = up_samples.map(|samples| timeline.intervals_with_value(samples, 1.0)).unwrap_or_default();
        let failures = failure_times.get(index).into_iter().flatten().map(|&time| layout.x_range(&(time..time)));
        html! {
            .lane title=(sanitize_line(node, 200)) {
                .name { @if !is_crowded || index.is_multiple_of(THIN_LANES_PER_NAME) { (sanitize_line(node, 60)) } }
                .track {
                    (plot(html! {
                        (stripes("up", up.iter().map(|seconds| layout.x_range(seconds)), 0.0..1.0))
                        @if !has_labels { (stripes("fault", faults.clone().map(|fault| layout.fault_window(fault)), 0.3..1.0)) }
                        (stripes("failed", failures, 0.0..0.26))
                    }))
                    @if has_labels { @for fault in faults { (fault_label(layout, fault)) } }
                }
            }
        }
    };
    let keys = [("up", "up"), ("down", "down"), ("fault", "fault"), ("failed", "an operation went wrong")];
    html! {
        .caption { b { "Nodes" } (legend("swatch", keys)) }
        .lanes.crowded[is_crowded] style={"--known:" (css_percent(timeline.recorded_s / layout.duration_s))} {
            @for (index, node) in names.iter().enumerate() { (lane(index, node)) }
        }
    }
}

pub fn chart(timeline: &ExperimentTimeline) -> Markup {
    let layout = TimelineLayout::new(timeline);
    let bucket_s = timeline.bucket_s();
    let bucket_times =
        layout.buckets.iter().map(|bucket| format!("{:.2} s to {:.2} s", bucket.seconds.start, bucket.seconds.end));
    let log_marks = timeline.log_times.iter().map(|&time| layout.x_range(&(time..time)));
    html! {
        figure.chart.timeline tabindex="0" aria-label="Timeline; the arrow keys read values"
            data-steps=(layout.buckets.len()) data-width=(bucket_s / layout.duration_s) data-seconds=(bucket_s) {
            (caption("Faults are shaded.", html! { span { (HELP) } }, bucket_times))
            (layout.axis())
            .layers {
                .backdrop { (plot(stripes("window", layout.fault_windows(), 0.0..1.0))) }
                @if timeline.has_operations() { (throughput_plot(&layout)) (latency_plot(&layout)) (error_plot(&layout)) }
                (node_lanes(&layout))
                (sensors::plots(&layout))
                @if !timeline.logs.is_empty() {
                    .caption { b { "Log" } span { "when lines were written" } }
                    .lane.thin { .name {} .track { (plot(stripes("said", log_marks, 0.0..1.0))) } }
                }
            }
            (layout.axis())
        }
    }
}

/// Renders the nodes' log lines with a filter field. Lines that were written during a fault are shaded.
pub fn logs(timeline: &ExperimentTimeline) -> Markup {
    if timeline.logs.is_empty() {
        return html! {};
    }
    let windows: Vec<_> = timeline.applied_faults().map(|fault| timeline.fault_window(fault)).collect();
    let lines = html! {
        ol { @for LogLine { time_s, node, line } in &timeline.logs {
            li.during[windows.iter().any(|window| window.contains(time_s))] {
                time { (format!("{time_s:.3}")) } " " b { (sanitize_line(node, 60)) } " " span { (sanitize_line(line, 400)) }
            }
        } }
    };
    let total = format_count(timeline.log_times.len() as f64);
    let extent = if timeline.logs.len() < timeline.log_times.len() {
        format!("the {} of {total} nearest to a fault or the end", format_count(timeline.logs.len() as f64))
    } else {
        format!("{total} in all")
    };
    html! {
        .log {
            .caption {
                label { b { "Log lines" } " " input type="search" placeholder="Filter by node or text" data-filter; }
                span { (extent) }
            }
            (scrollable("Log lines", lines))
        }
    }
}

pub fn chart_with_logs(timeline: &ExperimentTimeline) -> Markup {
    html! { @if timeline.recorded_s > 0.0 { (chart(timeline)) } (logs(timeline)) }
}
