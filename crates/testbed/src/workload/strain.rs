//! Tells a backlog that is the generator's own from one that the service causes.
//!
//! A generator that waits for the service sleeps, or makes short turns. One that is too slow has much to do at every
//! turn and gets answers all the while, and its backlog still grows.

/// In seconds.
const WINDOW: f64 = 0.05;
const LONG_TURN: f64 = 40e-6;
/// Of a window.
const BUSY: f64 = 0.75;

/// Running totals, but for the backlog: the operations that wait for a connection.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub time: f64,
    pub sent: u64,
    pub answers: u64,
    pub backlog: u64,
}

#[derive(Default)]
pub struct Strain {
    first: Reading,
    last_turn: f64,
    busy: f64,
}

impl Strain {
    /// After each turn. If that ends a window in which the generator was swamped, gives how many operations it had.
    pub fn note(&mut self, now: Reading, has_slept: bool) -> Option<u64> {
        let turn = now.time - std::mem::replace(&mut self.last_turn, now.time);
        self.busy += if has_slept || turn < LONG_TURN { 0.0 } else { turn };
        if now.time < self.first.time + WINDOW {
            return None;
        }
        let (first, busy) = (std::mem::replace(&mut self.first, now), std::mem::take(&mut self.busy));
        let (sent, answers) = (now.sent - first.sent, now.answers - first.answers);
        (busy > BUSY * (now.time - first.time) && 8 * answers > sent && now.backlog > first.backlog).then_some(sent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Over turns of this length, each with so many operations and answers.
    fn is_swamped(length: f64, has_slept: bool, backlog: u64, [sent, answers]: [u64; 2]) -> bool {
        let mut strain = Strain { first: Reading { backlog, ..Default::default() }, ..Default::default() };
        let reading = |turn: u64| Reading {
            time: turn as f64 * length,
            sent: turn * sent,
            answers: turn * answers,
            backlog: backlog + turn * sent - turn * answers,
        };
        (1..=10_000).any(|turn| strain.note(reading(turn), has_slept).is_some())
    }

    #[test]
    fn only_a_backlog_that_grows_while_it_is_busy_with_answers_is_the_generators() {
        assert!(is_swamped(2e-4, false, 0, [30, 20]));
        assert!(!is_swamped(2e-4, false, 0, [30, 0]), "the service is paused");
        assert!(!is_swamped(1e-5, false, 0, [2, 1]) && !is_swamped(1e-3, true, 0, [2, 1]), "it is slow");
        assert!(!is_swamped(2e-4, false, 500_000, [10, 40]), "it has come back");
    }
}
