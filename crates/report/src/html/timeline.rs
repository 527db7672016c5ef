//! One picture of a service experiment: all that happened, against one axis of time.

use super::charts::{self, Scale, legend, offset, plot, span, stacks, stairs, stripes};
use super::page::scroller;
use super::sensors;
use crate::digest::Fields;
use crate::digest::timeline::{Step, TROUBLES, Timeline, round_up};
use crate::service::milliseconds;
use crate::words::{abridged, count, figure, line};
use maud::{Markup, html};
use std::ops::Range;

const HELP: &str = "Point or use the arrow keys to read values. A click or Enter shows the log at that time.";
/// More nodes get thin lanes, and more faults no labels.
const MOST_NAMED: usize = 24;
const MOST_LABELS: usize = 60;

/// A timeline cut into steps, and laid along an axis.
pub struct Frame<'a> {
    pub timeline: &'a Timeline,
    pub steps: Vec<Step>,
    pub duration_s: f64,
}

impl<'a> Frame<'a> {
    pub fn of(timeline: &'a Timeline) -> Self {
        Self { timeline, steps: timeline.steps(), duration_s: timeline.duration_s }
    }

    pub fn place(&self, seconds: &Range<f64>) -> Range<f64> {
        seconds.start / self.duration_s..seconds.end / self.duration_s
    }

    pub fn places(&self) -> impl Iterator<Item = Range<f64>> {
        self.steps.iter().map(|step| self.place(&step.seconds))
    }

    fn applied(&self) -> impl Iterator<Item = &Fields> + Clone {
        self.timeline.hits.iter().filter(|hit| hit.is("applied"))
    }

    fn window(&self, hit: &Fields) -> Range<f64> {
        self.place(&self.timeline.window(hit))
    }

    pub fn windows(&self) -> impl Iterator<Item = Range<f64>> {
        self.applied().filter(|hit| !hit.is("corrective")).map(|hit| self.window(hit))
    }

    pub fn axis(&self) -> Markup {
        let gap_s = round_up(self.duration_s / 10.0);
        let times = (0..=(self.duration_s / gap_s + 1e-9) as usize).map(|tick| tick as f64 * gap_s);
        charts::axis(times.map(|time| (time / self.duration_s, abridged(time) + " s")))
    }
}

/// The line above a plot. The script shows the reading of the step that is pointed at.
pub fn caption(title: &str, legend: Markup, readings: impl Iterator<Item = String>) -> Markup {
    html! { .caption { b { (title) } (legend) output data-readings=(serde_json::Value::from_iter(readings)) {} } }
}

pub fn throughput(frame: &Frame, scale: &Scale) -> Markup {
    let heights = || frame.steps.iter().map(|step| scale.height(step.per_second(step.ok)));
    let columns: Vec<_> = frame.places().zip(heights().map(|height| [height])).collect();
    html! { (stacks(["ok wash"], &columns)) (stairs("ok", frame.places().zip(heights().map(Some)))) }
}

fn load(frame: &Frame) -> Markup {
    let steps = || frame.steps.iter();
    let rates = Scale::covering(steps().map(|step| step.per_second(step.ok)));
    let latencies = Scale::logarithmic(steps().flat_map(|step| [step.p50_ms, step.p99_ms]).flatten());
    let latency = |class, of: fn(&Step) -> Option<f64>| {
        stairs(class, frame.places().zip(steps().map(|step| of(step).map(|time| latencies.height(time)))))
    };
    let errors = Scale::covering(steps().map(|step| step.per_second(step.troubles.iter().sum())));
    let columns: Vec<_> = frame
        .places()
        .zip(steps().map(|step| step.troubles.map(|count| errors.height(step.per_second(count)))))
        .collect();
    let seen: Vec<_> = (0..TROUBLES.len()).filter(|&index| steps().any(|step| step.troubles[index] > 0.0)).collect();
    let read_errors = |step: &Step| {
        let each = seen
            .iter()
            .map(|&index| format!("{} {}", abridged(step.per_second(step.troubles[index])), TROUBLES[index]));
        each.collect::<Vec<_>>().join(", ")
    };
    let read_latency = |step: &Step| format!("p50 {}, p99 {}", milliseconds(step.p50_ms), milliseconds(step.p99_ms));
    html! {
        .throughput {
            (caption("Throughput", html! { span { "ok a second" } }, steps().map(|step| format!("{} ok a second", figure(step.per_second(step.ok))))))
            .track { (rates.grid(abridged)) (plot(throughput(frame, &rates))) }
        }
        (caption("Latency", legend("dash", [("s1", "p50"), ("s2", "p99")]), steps().map(read_latency)))
        .track {
            (latencies.grid(|time| if time < 1e3 { abridged(time) + " ms" } else { abridged(time / 1e3) + " s" }))
            (plot(html! { (latency("s1", |step| step.p50_ms)) (latency("s2", |step| step.p99_ms)) }))
        }
        @if seen.is_empty() {
            .caption { b { "Errors" } span { "none" } }
        } @else {
            @let keys = legend("swatch", seen.iter().map(|&index| (TROUBLES[index], TROUBLES[index])));
            (caption("Errors", html! { span { "a second" } (keys) }, steps().map(read_errors)))
            .track.low { (errors.grid(abridged)) (plot(stacks(TROUBLES, &columns))) }
        }
    }
}

fn lanes(frame: &Frame) -> Markup {
    let (timeline, troubles) = (frame.timeline, frame.timeline.troubles_by_node());
    // A fault can also hit the workload, which is no node.
    let names: indexmap::IndexSet<_> =
        timeline.nodes.keys().map(String::as_str).chain(frame.applied().map(|hit| hit.text("node"))).collect();
    let is_crowded = names.len() > MOST_NAMED;
    let has_labels = !is_crowded && frame.applied().count() <= MOST_LABELS;
    let lane = |(index, node): (usize, &&str)| {
        let hits = frame.applied().filter(|hit| hit.text("node") == *node);
        let samples = timeline.sensors.get("up").and_then(|nodes| nodes.get(*node));
        let up = samples.map(|samples| timeline.stretches(samples, 1.0)).unwrap_or_default();
        let errors = troubles.get(index).into_iter().flatten().map(|&time| frame.place(&(time..time)));
        html! {
            .lane title=(line(node, 200)) {
                .name { @if !is_crowded || index % 5 == 0 { (line(node, 60)) } }
                .track {
                    (plot(html! {
                        (stripes("up", up.iter().map(|seconds| frame.place(seconds)), 0.0..1.0))
                        @if !has_labels { (stripes("fault", hits.clone().map(|hit| frame.window(hit)), 0.3..1.0)) }
                        (stripes("failed", errors, 0.0..0.26))
                    }))
                    @for hit in hits.filter(|_| has_labels) {
                        @let words = line(hit.text("kind"), 60);
                        span.hit.repair[hit.is("corrective")] style=(span(frame.window(hit))) title={"Fault " (hit.total("id")) ", " (words) ": " (line(hit.text("evidence"), 200))} { (words) }
                    }
                }
            }
        }
    };
    let keys = [("up", "up"), ("down", "down"), ("fault", "fault"), ("failed", "an operation went wrong")];
    html! {
        .caption { b { "Nodes" } (legend("swatch", keys)) }
        .lanes.crowded[is_crowded] style={"--known:" (offset(timeline.known_s / frame.duration_s))} {
            @for entry in names.iter().enumerate() { (lane(entry)) }
        }
    }
}

pub fn picture(timeline: &Timeline) -> Markup {
    let (frame, step_s) = (Frame::of(timeline), timeline.step_s());
    let times = frame.steps.iter().map(|step| format!("{:.2} s to {:.2} s", step.seconds.start, step.seconds.end));
    let moments = timeline.log_times.iter().map(|&time| frame.place(&(time..time)));
    html! {
        figure.chart.timeline tabindex="0" aria-label="Timeline; the arrow keys read values"
            data-steps=(frame.steps.len()) data-width=(step_s / frame.duration_s) data-seconds=(step_s) {
            (caption("Faults are shaded.", html! { span { (HELP) } }, times))
            (frame.axis())
            .layers {
                .backdrop { (plot(stripes("window", frame.windows(), 0.0..1.0))) }
                @if timeline.has_operations() { (load(&frame)) }
                (lanes(&frame))
                (sensors::plots(&frame))
                @if !timeline.logs.is_empty() {
                    .caption { b { "Log" } span { "when lines were written" } }
                    .lane.thin { .name {} .track { (plot(stripes("said", moments, 0.0..1.0))) } }
                }
            }
            (frame.axis())
        }
    }
}

pub fn logs(timeline: &Timeline) -> Markup {
    let (shown, all) = (timeline.logs.len(), timeline.log_times.len());
    let windows: Vec<_> =
        timeline.hits.iter().filter(|hit| hit.is("applied")).map(|hit| timeline.window(hit)).collect();
    let lines = html! {
        ol { @for entry in &timeline.logs {
            @let time_s = entry.total("time_s");
            li.during[windows.iter().any(|window| window.contains(&time_s))] {
                time { (format!("{time_s:.3}")) } " " b { (line(entry.text("node"), 60)) } " " span { (line(entry.text("line"), 400)) }
            }
        } }
    };
    html! {
        @if shown > 0 {
            .log {
                .caption {
                    label { b { "Log lines" } " " input type="search" placeholder="Filter by node or text" data-filter; }
                    span { @if shown < all { "the " (count(shown as f64)) " of " (count(all as f64)) " nearest to a fault or the end" } @else { (count(all as f64)) " in all" } }
                }
                (scroller("Log lines", lines))
            }
        }
    }
}

pub fn with_logs(timeline: &Timeline) -> Markup {
    html! { @if timeline.known_s > 0.0 { (picture(timeline)) } (logs(timeline)) }
}
