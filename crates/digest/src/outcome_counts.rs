//! Counts of injected faults by their outcome.

use super::estimate::EstimateWithInterval;
use results::InjectionOutcome::{self, Correct, Crash, Detected, Hang, NotInjected, Silent};
use results::significance::Proportion;

/// The outcomes that an injected fault can have, the worst first.
pub const OUTCOMES: [InjectionOutcome; 5] = [Silent, Hang, Crash, Detected, Correct];

/// How many injected faults had each outcome.
#[derive(Clone, Copy, Default)]
pub struct OutcomeCounts {
    pub silent: f64,
    pub hang: f64,
    pub crash: f64,
    pub detected: f64,
    pub correct: f64,
}

impl OutcomeCounts {
    /// Counts one more fault, unless it was not injected.
    pub fn add(&mut self, outcome: InjectionOutcome) {
        match outcome {
            Silent => self.silent += 1.0,
            Hang => self.hang += 1.0,
            Crash => self.crash += 1.0,
            Detected => self.detected += 1.0,
            Correct => self.correct += 1.0,
            NotInjected => {}
        }
    }

    pub fn count(self, outcome: InjectionOutcome) -> f64 {
        match outcome {
            Silent => self.silent,
            Hang => self.hang,
            Crash => self.crash,
            Detected => self.detected,
            Correct => self.correct,
            NotInjected => 0.0,
        }
    }

    pub fn total(self) -> f64 {
        self.silent + self.hang + self.crash + self.detected + self.correct
    }

    /// Returns the share of the faults that had this outcome, or 0 if there are no faults.
    pub fn rate(self, outcome: InjectionOutcome) -> f64 {
        self.count(outcome) / self.total().max(1.0)
    }

    /// Estimates the share of the faults that have this outcome. Without faults the interval runs from 0 to 1.
    pub fn estimate(self, outcome: InjectionOutcome) -> EstimateWithInterval {
        let proportion = Proportion { hits: self.count(outcome), total: self.total() };
        EstimateWithInterval::of_proportion(proportion).unwrap_or(EstimateWithInterval {
            value: 0.0,
            low: 0.0,
            high: 1.0,
        })
    }
}

impl std::ops::AddAssign for OutcomeCounts {
    fn add_assign(&mut self, other: Self) {
        self.silent += other.silent;
        self.hang += other.hang;
        self.crash += other.crash;
        self.detected += other.detected;
        self.correct += other.correct;
    }
}

/// One of the counts in a campaign's summary: an outcome, or a mark that a fault can have besides its outcome.
#[derive(Clone, Copy, PartialEq)]
pub enum OutcomeOrMark {
    Outcome(InjectionOutcome),
    /// The program wrote wrong output before it stopped.
    Leaked,
    /// The program lost a file that existed before it started.
    Damaged,
}

impl OutcomeOrMark {
    pub const MARKS: [Self; 2] = [Self::Leaked, Self::Damaged];

    /// Returns the name of the `summary` view's column with this count.
    pub fn name(self) -> &'static str {
        match self {
            Self::Outcome(outcome) => outcome.name(),
            Self::Leaked => "leaked",
            Self::Damaged => "damaged",
        }
    }

    /// Explains in a few words what this outcome or mark means for a program.
    pub fn meaning_for_program(self) -> &'static str {
        match self {
            Self::Outcome(Correct) => "same exit status and data",
            Self::Outcome(Silent) => "same exit status, wrong results",
            Self::Outcome(Detected) => "stopped itself",
            Self::Outcome(Crash) => "killed by a signal, or a memory error",
            Self::Outcome(Hang) => "passed its budget",
            Self::Outcome(NotInjected) => "never met; left out of every share",
            Self::Leaked => "put out wrong bytes before it stopped",
            Self::Damaged => "lost a file that was there before",
        }
    }

    /// Explains in a few words what this outcome or mark means for a whole machine, if reports show it for one.
    pub fn meaning_for_machine(self) -> Option<&'static str> {
        match self {
            Self::Outcome(Correct) => Some("came to its end with the same console"),
            Self::Outcome(Silent) => Some("came to its end with wrong results"),
            Self::Outcome(Detected) => Some("reported an error"),
            Self::Outcome(Crash) => Some("panicked, reset itself or locked up"),
            Self::Outcome(Hang) => Some("did not come to its end in time"),
            Self::Leaked => Some("printed wrong results before it stopped"),
            Self::Outcome(NotInjected) | Self::Damaged => None,
        }
    }
}

/// Names a fault's outcome followed by its marks, as in `crash, leaked`.
pub fn outcome_with_marks(outcome: InjectionOutcome, leaked: bool, damaged: bool) -> String {
    let leaked = if leaked { ", leaked" } else { "" };
    let damaged = if damaged { ", damaged" } else { "" };
    format!("{}{leaked}{damaged}", outcome.name())
}
