//! Tells a backlog that the load generator causes by being too slow from one that the service causes.
//!
//! A generator that is waiting for the service sleeps, or goes round its loop quickly. An overloaded generator spends
//! long on each iteration and keeps receiving answers, and yet its backlog grows.

/// The length, in seconds, of the windows over which the generator's load is judged.
const WINDOW: f64 = 0.05;
/// An iteration of the generator's loop counts as busy time if it takes this many seconds without sleeping.
const LONG_ITERATION: f64 = 40e-6;
/// The generator is overloaded only if it is busy for more than this fraction of a window.
const BUSY_FRACTION: f64 = 0.75;

/// The load generator's counters at one moment.
#[derive(Clone, Copy, Default)]
pub struct LoadGeneratorSample {
    /// Seconds from the start of the measured time.
    pub time: f64,
    /// How many operations have been started so far.
    pub sent: u64,
    /// How many operations have been answered so far.
    pub responses: u64,
    /// How many operations are waiting for a free connection.
    pub backlog: u64,
}

/// Detects that the load generator, and not the service, is the bottleneck.
#[derive(Default)]
pub struct GeneratorOverloadDetector {
    window_start: LoadGeneratorSample,
    /// The time of the previous sample.
    last_iteration: f64,
    /// The busy seconds in the current window.
    busy: f64,
}

impl GeneratorOverloadDetector {
    /// Takes the sample of one iteration of the generator's loop. If that ends a window in which the generator was
    /// overloaded, returns how many operations it started in that window.
    pub fn update(&mut self, now: LoadGeneratorSample, has_slept: bool) -> Option<u64> {
        let iteration = now.time - std::mem::replace(&mut self.last_iteration, now.time);
        if !has_slept && iteration >= LONG_ITERATION {
            self.busy += iteration;
        }
        if now.time < self.window_start.time + WINDOW {
            return None;
        }
        let start = std::mem::replace(&mut self.window_start, now);
        let sent = now.sent - start.sent;
        let was_busy = std::mem::take(&mut self.busy) > BUSY_FRACTION * (now.time - start.time);
        let service_was_answering = 8 * (now.responses - start.responses) > sent;
        (was_busy && service_was_answering && now.backlog > start.backlog).then_some(sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether overload is detected over iterations of `length` seconds, each with the given operations and answers.
    fn is_overloaded(length: f64, has_slept: bool, backlog: u64, [sent, responses]: [u64; 2]) -> bool {
        let mut detector = GeneratorOverloadDetector {
            window_start: LoadGeneratorSample { backlog, ..Default::default() },
            ..Default::default()
        };
        let sample = |iteration: u64| LoadGeneratorSample {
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
