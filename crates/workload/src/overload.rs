//! Tells a backlog that is the generator's own from one that the service causes.
//!
//! A generator that waits for the service sleeps, or makes short turns. One that is too slow has much to do at every
//! turn and gets answers all the while, and its backlog still grows.

/// In seconds.
const WINDOW: f64 = 0.05;
const LONG_ITERATION: f64 = 40e-6;
/// Of a window.
const BUSY_FRACTION: f64 = 0.75;

/// Running totals, but for the backlog: the operations that wait for a connection.
#[derive(Clone, Copy, Default)]
pub struct GeneratorSample {
    pub time: f64,
    pub sent: u64,
    pub responses: u64,
    pub backlog: u64,
}

#[derive(Default)]
pub struct OverloadDetector {
    window_start: GeneratorSample,
    last_iteration: f64,
    busy: f64,
}

impl OverloadDetector {
    /// After each turn. If that ends a window in which the generator was swamped, gives how many operations it had.
    pub fn update(&mut self, now: GeneratorSample, has_slept: bool) -> Option<u64> {
        let iteration = now.time - std::mem::replace(&mut self.last_iteration, now.time);
        self.busy += if has_slept || iteration < LONG_ITERATION { 0.0 } else { iteration };
        if now.time < self.window_start.time + WINDOW {
            return None;
        }
        let (first, busy) = (std::mem::replace(&mut self.window_start, now), std::mem::take(&mut self.busy));
        let (sent, responses) = (now.sent - first.sent, now.responses - first.responses);
        (busy > BUSY_FRACTION * (now.time - first.time) && 8 * responses > sent && now.backlog > first.backlog)
            .then_some(sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Over turns of this length, each with so many operations and answers.
    fn is_overloaded(length: f64, has_slept: bool, backlog: u64, [sent, responses]: [u64; 2]) -> bool {
        let mut detector =
            OverloadDetector { window_start: GeneratorSample { backlog, ..Default::default() }, ..Default::default() };
        let sample = |iteration: u64| GeneratorSample {
            time: iteration as f64 * length,
            sent: iteration * sent,
            responses: iteration * responses,
            backlog: backlog + iteration * sent - iteration * responses,
        };
        (1..=10_000).any(|iteration| detector.update(sample(iteration), has_slept).is_some())
    }

    #[test]
    fn only_a_backlog_that_grows_while_it_is_busy_with_answers_is_the_generators() {
        assert!(is_overloaded(2e-4, false, 0, [30, 20]));
        assert!(!is_overloaded(2e-4, false, 0, [30, 0]), "the service is paused");
        assert!(!is_overloaded(1e-5, false, 0, [2, 1]) && !is_overloaded(1e-3, true, 0, [2, 1]), "it is slow");
        assert!(!is_overloaded(2e-4, false, 500_000, [10, 40]), "it has come back");
    }
}
