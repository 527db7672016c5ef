//! Follows a value that was steady before the run and has changed since, to tell a slow counter from a wrong answer.

use crate::difference::{BodyDifference, BodySection, quote};
use crate::tokens::parse_number;
use crate::volatility::is_generated_identifier;
use std::ops::Range;
use std::time::Duration;
use tokio::time::Instant;

/// A change that is seen within this time after a fault has started or ended is put down to the fault.
const FAULT_EFFECT_DELAY: Duration = Duration::from_millis(250);
/// The most changes of one value that are remembered.
const MAX_CHANGES: usize = 1000;

/// The moments at which the faults of a run started or ended.
pub struct FaultTimes(pub Vec<Instant>);

impl FaultTimes {
    fn could_cause(&self, change: &ValueChange) -> bool {
        self.0.iter().any(|&time| time <= change.period.end && change.period.start <= time + FAULT_EFFECT_DELAY)
    }
}

/// One change of a value from one answer to the next.
struct ValueChange {
    /// From the sending of the last request that got the old value, to the first answer with the new one.
    period: Range<Instant>,
    /// By how much the value rose, if it was a number before and after.
    step: Option<f64>,
    value: String,
    is_before_faults: bool,
}

/// One answer, as far as the history of a value needs it.
#[derive(Clone)]
pub struct AnswerTiming {
    /// The number of the request, as the `operations` view has it.
    pub request: u64,
    /// When the request before this one was sent.
    pub previous_sent: Instant,
    /// From the sending of the request to the arrival of its answer.
    pub period: Range<Instant>,
    pub is_before_faults: bool,
}

/// What the changes of a value turn out to be, once the run is over.
#[derive(Debug, PartialEq)]
pub enum ValueChangeVerdict {
    /// The value moves by itself.
    Varies,
    /// The value changed before any fault, in a way that could be a bug or could be right.
    Unexplained,
    /// The answers with another value than the first were wrong.
    Wrong,
}

/// The changes of one value in the answers of one node.
pub struct ValueHistory {
    /// How the value first differed.
    pub first_difference: BodyDifference,
    /// The requests whose answers had another value than the one from before the run.
    pub differing_requests: Vec<u64>,
    changes: Vec<ValueChange>,
    /// How many answers had the first value before it changed.
    steady_answers: u64,
    /// How many answers there were from the first change to the last one that is remembered.
    changing_answers: u64,
    answers_since_first_change: u64,
}

/// By how much a number has risen. It is `None` unless both values are numbers.
pub fn step_between(old: &str, new: &str) -> Option<f64> {
    Some(parse_number(new)? - parse_number(old)?)
}

impl ValueHistory {
    pub fn new(first_difference: BodyDifference, steady_answers: u64) -> Self {
        Self {
            first_difference,
            differing_requests: Vec::new(),
            changes: Vec::new(),
            steady_answers,
            changing_answers: 0,
            answers_since_first_change: 0,
        }
    }

    pub fn section(&self) -> &BodySection {
        &self.first_difference.section
    }

    /// Whether a difference is at the place of this value.
    pub fn is_about(&self, difference: &BodyDifference) -> bool {
        *self.section() == difference.section && self.first_difference.tokens == difference.tokens
    }

    /// Adds an answer, in which the value is `found`, or is the one from before the run if that is `None`.
    pub fn observe(&mut self, found: Option<&str>, answer: &AnswerTiming) {
        let original = &self.first_difference.expected;
        if found.is_some() {
            self.differing_requests.push(answer.request);
        }
        self.answers_since_first_change += 1;
        let value = found.unwrap_or(original);
        let previous = self.changes.last().map_or(original, |change| &change.value);
        // A request that was under way at the last change can still bring the older value.
        let was_overtaken = self.changes.last().is_some_and(|change| answer.period.start < change.period.end);
        if value != previous && !was_overtaken && self.changes.len() < MAX_CHANGES {
            let (period, step) = (answer.previous_sent..answer.period.end, step_between(previous, value));
            self.changes.push(ValueChange {
                period,
                step,
                value: value.into(),
                is_before_faults: answer.is_before_faults,
            });
            self.changing_answers = self.answers_since_first_change;
        }
    }

    /// Whether the value first changed before any fault.
    pub fn began_before_faults(&self) -> bool {
        self.changes.first().is_some_and(|change| change.is_before_faults)
    }

    /// Describes the first change, for a message.
    pub fn describe(&self) -> String {
        let BodyDifference { section, expected, found, .. } = &self.first_difference;
        format!("{section} went from {} to {}", quote(expected), quote(found))
    }

    /// Decides what the changes were. A counter rises at moments that have nothing to do with faults, and falls only
    /// when a fault resets it.
    pub fn verdict(&self, faults: &FaultTimes) -> ValueChangeVerdict {
        let rises = |change: &ValueChange| change.step.is_some_and(|step| step > 0.0);
        let spontaneous: Vec<_> =
            self.changes.iter().filter(|change| change.is_before_faults || !faults.could_cause(change)).collect();
        let counts_up = !spontaneous.is_empty() && spontaneous.iter().all(|change| rises(change));
        let early: Vec<_> = self.changes.iter().take_while(|change| change.is_before_faults).collect();
        if let Some(first) = early.first() {
            let returns = self
                .changes
                .iter()
                .any(|change| change.is_before_faults && change.value == self.first_difference.expected);
            let keeps_moving = !returns && (early.len() > 1 || is_generated_identifier(&first.value));
            return if counts_up || keeps_moving {
                ValueChangeVerdict::Varies
            } else {
                ValueChangeVerdict::Unexplained
            };
        }
        let change_count = self.changes.len() as u64;
        let is_repeated_or_small = change_count > 1 || spontaneous.iter().all(|change| change.step == Some(1.0));
        // A value that was steady for long, and then changes with nearly every answer, is no slow counter.
        let has_sped_up = change_count > 2 && self.steady_answers * (change_count - 1) > 4 * self.changing_answers;
        if counts_up && is_repeated_or_small && !has_sped_up {
            ValueChangeVerdict::Varies
        } else {
            ValueChangeVerdict::Wrong
        }
    }
}
