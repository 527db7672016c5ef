//! The time axis that all plots of a service experiment's timeline share.

use super::charts;
use digest::service_rows::FaultsViewRow;
use digest::timeline::{ExperimentTimeline, TimelineBucket, round_up_to_nice};
use humanize::format_compact;
use maud::{Markup, html};
use std::ops::Range;

const MAX_TICK_INTERVALS: f64 = 10.0;

/// A service experiment's timeline, cut into buckets and mapped onto a horizontal axis for drawing.
pub struct TimelineLayout<'a> {
    pub timeline: &'a ExperimentTimeline,
    pub buckets: Vec<TimelineBucket>,
    /// The time at the right end of the axis.
    pub duration_s: f64,
}

impl<'a> TimelineLayout<'a> {
    pub fn new(timeline: &'a ExperimentTimeline) -> Self {
        Self { timeline, buckets: timeline.buckets(), duration_s: timeline.duration_s }
    }

    /// Converts an interval of time into shares of the axis's width.
    pub fn x_range(&self, seconds: &Range<f64>) -> Range<f64> {
        seconds.start / self.duration_s..seconds.end / self.duration_s
    }

    /// Returns each bucket's place on the axis.
    pub fn bucket_ranges(&self) -> impl Iterator<Item = Range<f64>> {
        self.buckets.iter().map(|bucket| self.x_range(&bucket.seconds))
    }

    /// Returns the part of the axis in which a fault was active.
    pub fn fault_window(&self, fault: &FaultsViewRow) -> Range<f64> {
        self.x_range(&self.timeline.fault_window(fault))
    }

    /// Returns the parts of the axis in which any fault was active, not counting repairs.
    pub fn fault_windows(&self) -> impl Iterator<Item = Range<f64>> {
        self.timeline.applied_faults().filter(|fault| !fault.corrective).map(|fault| self.fault_window(fault))
    }

    pub fn axis(&self) -> Markup {
        let tick_s = round_up_to_nice(self.duration_s / MAX_TICK_INTERVALS);
        let times = (0..=(self.duration_s / tick_s + 1e-9) as usize).map(|tick| tick as f64 * tick_s);
        charts::axis(times.map(|time| (time / self.duration_s, format_compact(time) + " s")))
    }
}

/// Renders the line above a plot. `readings` has a text for each bucket, and the page's script shows the one that the
/// reader points at.
pub fn caption(title: &str, legend: Markup, readings: impl Iterator<Item = String>) -> Markup {
    html! { .caption { b { (title) } (legend) output data-readings=(serde_json::Value::from_iter(readings)) {} } }
}
