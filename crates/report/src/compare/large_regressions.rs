//! Finds the regressions of a service that are too large to be chance, however few runs there are to test.
//!
//! Two runs of one service differ: a busy machine delays operations, and a restart takes longer one time than another.
//! So a figure counts as a regression only if it is more than twice as bad as the baseline's, and worse than that by a
//! margin which such noise does not reach.

/// How many times as bad as the baseline's a figure may be, before the margin is added.
const FACTOR: f64 = 2.0;
/// The margins of the median latency, the 90th percentile and the 99th. One stall of the machine fills the tail.
const LATENCY_MARGINS_MS: [f64; 3] = [25.0, 250.0, 750.0];
/// The margin of the downtime and of the recovery time.
const OUTAGE_MARGIN_S: f64 = 1.0;
/// The share of the operations that may fail in addition, in a run of any length.
const AVAILABILITY_MARGIN: f64 = 0.01;
/// For how long operations may fail in addition, once in a run and once for each fault.
const STALL_MARGIN_S: f64 = 0.25;
const RESTART_MARGIN_S: f64 = 0.5;
/// The share of the baseline's 90th percentile that is added to the margin of the median. If about half of the
/// operations meet a fault, the median lies on a steep slope between fast and slow ones.
const MEDIAN_SLOPE_SHARE: f64 = 0.1;

/// The figures of a typical run of one variant.
#[derive(Clone, Copy, Default)]
pub struct TypicalRunFigures {
    pub seconds: f64,
    pub faults: f64,
    /// For how long any fault was in force.
    pub faulty_s: f64,
    pub availability: Option<f64>,
    pub throughput: Option<f64>,
    /// The median latency, the 90th percentile and the 99th.
    pub latencies_ms: [Option<f64>; 3],
    pub downtime_s: Option<f64>,
    /// The slowest recovery, or the time that it is known to have exceeded.
    pub recovery_s: Option<f64>,
}

/// A figure in which a run is much worse than the baseline.
pub struct LargeRegression {
    /// The figure's column in the `summary` view.
    pub measure: &'static str,
    pub value: f64,
    pub baseline: f64,
}

/// Lists the figures in which `run` is much worse than `baseline`. Without `has_same_faults`, as with random faults and
/// another seed, whatever the time under faults could explain is not held against the run.
pub fn find_large_regressions(
    run: &TypicalRunFigures,
    baseline: &TypicalRunFigures,
    has_same_faults: bool,
) -> Vec<LargeRegression> {
    let mut found = Vec::new();
    let mut check = |measure, figures: [Option<f64>; 2], is_regression: &dyn Fn(f64, f64) -> bool| {
        if let [Some(value), Some(baseline)] = figures
            && is_regression(value, baseline)
        {
            found.push(LargeRegression { measure, value, baseline });
        }
    };
    let excused_s = if has_same_faults { 0.0 } else { run.faulty_s + run.faults * RESTART_MARGIN_S };
    let share_of_run = |seconds: f64| seconds / run.seconds.max(f64::MIN_POSITIVE);

    let margin = AVAILABILITY_MARGIN + share_of_run(STALL_MARGIN_S + run.faults * RESTART_MARGIN_S + excused_s);
    check("availability", [run.availability, baseline.availability], &|value, baseline| {
        1.0 - value > FACTOR * (1.0 - baseline) + margin || value < baseline / FACTOR - margin
    });
    check("throughput", [run.throughput, baseline.throughput], &|value, baseline| {
        value < baseline * (1.0 / FACTOR - margin)
    });

    let percentiles = [("p50_ms", 0.5), ("p90_ms", 0.1), ("p99_ms", 0.01)];
    for (index, (measure, slower_share)) in percentiles.into_iter().enumerate() {
        if share_of_run(excused_s) < slower_share {
            let slope_ms = if index == 0 { MEDIAN_SLOPE_SHARE * baseline.latencies_ms[1].unwrap_or(0.0) } else { 0.0 };
            check(measure, [run.latencies_ms[index], baseline.latencies_ms[index]], &|value, baseline| {
                value > FACTOR * baseline + LATENCY_MARGINS_MS[index] + slope_ms
            });
        }
    }

    let is_much_longer = |value: f64, baseline: f64| value > FACTOR * baseline + OUTAGE_MARGIN_S + excused_s;
    check("downtime_s", [run.downtime_s, baseline.downtime_s], &is_much_longer);
    check("recovery_s", [run.recovery_s, baseline.recovery_s], &is_much_longer);
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A run of ten seconds at a hundred operations a second, with one fault of half a second.
    fn run(outage_s: f64, latencies_ms: [f64; 3]) -> TypicalRunFigures {
        TypicalRunFigures {
            seconds: 10.0,
            faults: 1.0,
            faulty_s: 0.5,
            availability: Some(1.0 - outage_s / 10.0),
            throughput: Some(100.0 - 10.0 * outage_s),
            latencies_ms: latencies_ms.map(Some),
            downtime_s: Some(outage_s),
            recovery_s: Some(outage_s),
        }
    }

    fn regressions(candidate: TypicalRunFigures, has_same_faults: bool) -> Vec<&'static str> {
        let found = find_large_regressions(&candidate, &run(0.6, [1.0, 2.0, 5.0]), has_same_faults);
        found.iter().map(|regression| regression.measure).collect()
    }

    #[test]
    fn the_noise_of_a_busy_machine_and_an_improvement_are_no_regressions() {
        assert_eq!(regressions(run(1.4, [12.0, 90.0, 600.0]), true), [""; 0]);
        assert_eq!(regressions(run(0.0, [0.1, 0.2, 0.3]), true), [""; 0]);
        assert_eq!(regressions(TypicalRunFigures::default(), true), [""; 0]);
    }

    #[test]
    fn each_figure_that_is_much_worse_is_named() {
        assert_eq!(regressions(run(0.6, [40.0, 41.0, 45.0]), true), ["p50_ms"]);
        assert_eq!(regressions(run(0.6, [1.0, 400.0, 900.0]), true), ["p90_ms", "p99_ms"]);
        assert_eq!(regressions(run(3.0, [1.0, 2.0, 5.0]), true), ["availability", "downtime_s", "recovery_s"]);
        assert_eq!(
            regressions(TypicalRunFigures { throughput: Some(20.0), ..run(0.6, [1.0; 3]) }, true),
            ["throughput"]
        );
    }

    #[test]
    fn other_faults_excuse_only_what_they_can_explain() {
        let unlucky = |outage_s, latencies_ms| TypicalRunFigures { faulty_s: 3.0, ..run(outage_s, latencies_ms) };
        assert_eq!(regressions(unlucky(3.2, [1.0, 900.0, 1000.0]), false), [""; 0]);
        assert_eq!(regressions(unlucky(3.2, [400.0, 900.0, 1000.0]), false), ["p50_ms"]);
        assert_eq!(regressions(unlucky(7.0, [1.0, 2.0, 5.0]), false), ["availability", "downtime_s", "recovery_s"]);
    }
}
