//! Error detection coverage: which mechanism caught each fault of a campaign, and how soon.

use super::injection_row::InjectionRow;
use super::name_map::{OrderedNameMap, get_or_insert_default};
use results::InjectionOutcome;

/// The most detection mechanisms that a summary or a report lists.
pub const MAX_MECHANISMS: usize = 20;
/// How many buckets of a latency histogram make up a factor of ten.
pub const BUCKETS_PER_DECADE: usize = 10;

/// How many faults one error detection mechanism caught, and with what latencies.
#[derive(Default)]
pub struct DetectionMechanismStats {
    pub faults: f64,
    /// How many of the caught faults the program recovered from, so that its results were correct.
    pub masked: f64,
    /// How many of the caught faults led to wrong output before the program stopped.
    pub leaked: f64,
    /// The detection latencies in logarithmic buckets. Each bucket includes its upper end.
    latency_histogram: Vec<f64>,
}

impl DetectionMechanismStats {
    fn add_latency(&mut self, latency: f64) {
        let bucket = (BUCKETS_PER_DECADE as f64 * latency.max(1.0).log10()).ceil() as usize;
        self.latency_histogram.resize(self.latency_histogram.len().max(bucket + 1), 0.0);
        self.latency_histogram[bucket] += 1.0;
    }

    /// Returns how many faults were caught with a latency in this bucket of the histogram or an earlier one.
    pub fn detected_by_bucket(&self, bucket: usize) -> f64 {
        // `sum` would give -0.0 for an empty histogram.
        self.latency_histogram.iter().take(bucket + 1).fold(0.0, |sum, faults| sum + faults)
    }

    /// Returns how many faults were caught within 10 to the power of `decade` instructions.
    pub fn detected_within(&self, decade: usize) -> f64 {
        self.detected_by_bucket(decade * BUCKETS_PER_DECADE)
    }

    /// Returns the exponent, at least 1, of the lowest power of ten that no latency exceeds, or 0 without latencies.
    pub fn latency_decades(&self) -> usize {
        match self.latency_histogram.len() {
            0 => 0,
            buckets => (buckets - 1).div_ceil(BUCKETS_PER_DECADE).max(1),
        }
    }
}

/// Returns the latency, in instructions, that is 10 to the power of `decade`.
pub fn decade_latency(decade: usize) -> f64 {
    10f64.powi(decade as i32)
}

/// Counts a fault for the mechanism that caught it: a check of the guard library, the hardware, or an error exit.
pub fn count_detection(mechanisms: &mut OrderedNameMap<DetectionMechanismStats>, row: &InjectionRow) {
    let name = match (row.mechanism, row.outcome) {
        (Some(check), _) => check,
        (None, InjectionOutcome::Crash) => "hardware",
        (None, InjectionOutcome::Detected) => "other exit",
        (None, _) => return,
    };
    let mechanism = get_or_insert_default(mechanisms, name);
    mechanism.faults += 1.0;
    mechanism.masked += f64::from(row.outcome == InjectionOutcome::Correct);
    mechanism.leaked += f64::from(row.leaked);
    if let Some(latency) = row.latency {
        mechanism.add_latency(latency);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_of_just_a_power_of_ten_is_within_it() {
        let mut mechanism = DetectionMechanismStats::default();
        for latency in [0.0, 1.0, 10.0, 11.0, 1000.0, 1001.0, 1e5] {
            mechanism.add_latency(latency);
        }
        assert_eq!([0, 1, 2, 3, 4, 5].map(|decade| mechanism.detected_within(decade)), [2., 3., 4., 5., 6., 7.]);
        assert_eq!(mechanism.latency_decades(), 5);
    }
}
