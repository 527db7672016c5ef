//! Decides whether a run passed, from its results file alone.
//!
//! The terminal, the exit status, the reports and the web page all take their verdict from [`ResultsFile::verdict`].
//! A run that did not finish is never judged. A finished run fails if there is any [`RunFailureReason`]. Otherwise it
//! passes if the user expected something of it, and is merely measured if not.

use crate::file::ResultsFile;
use crate::provenance::ERROR_FACT;
use crate::rows::SqliteTypedQueryExt;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

/// The most distinct failing notes that [`Verdict::failure_messages`] lists.
const MAX_LISTED_NOTES: usize = 100;

/// The overall result of a run. The worst sorts first, so the minimum over several runs is their joint result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum VerdictStatus {
    /// The run finished, and there is at least one reason against it.
    Failed,
    /// The run was interrupted, stopped with an error, or is still going on.
    Unfinished,
    /// The run finished, and all of its expectations hold.
    Passed,
    /// The run finished with no reason against it, but nothing was expected of it.
    Measured,
}

impl VerdictStatus {
    /// The status as reports spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// One reason why a run does not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunFailureReason {
    /// A service experiment stopped early; holds the error message.
    Error(String),
    /// A service experiment recorded a note that fails it, for example about a fault that was not applied.
    FailingNote(String),
    /// A whole campaign, as opposed to one shard, finished without injecting any of its faults.
    NothingInjected,
    /// One of the user's expectations does not hold; holds its SQL condition.
    ExpectationFailed(String),
}

/// A condition that the user expects the `summary` view to meet, and whether it did.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckedExpectation {
    pub condition: String,
    pub held: bool,
}

/// Whether one variant of a run passed, with every reason against it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub status: VerdictStatus,
    /// Everything that counts against the run. An unfinished run may have reasons too.
    pub reasons: Vec<RunFailureReason>,
    /// Every expectation that was checked, including those that held.
    pub expectations: Vec<CheckedExpectation>,
}

impl Verdict {
    fn new(is_finished: bool, reasons: Vec<RunFailureReason>, expectations: Vec<CheckedExpectation>) -> Self {
        let status = if !is_finished {
            VerdictStatus::Unfinished
        } else if !reasons.is_empty() {
            VerdictStatus::Failed
        } else if expectations.is_empty() {
            VerdictStatus::Measured
        } else {
            VerdictStatus::Passed
        };
        Self { status, reasons, expectations }
    }

    /// Whether the run reached its planned end.
    pub fn is_finished(&self) -> bool {
        self.status != VerdictStatus::Unfinished
    }

    /// Whether the run fails because it is a whole, finished campaign that injected none of its faults.
    pub fn nothing_injected(&self) -> bool {
        self.reasons.contains(&RunFailureReason::NothingInjected)
    }

    /// The text of each note that fails the run, in the order in which they were recorded.
    pub fn failing_notes(&self) -> impl Iterator<Item = &str> + Clone {
        self.reasons.iter().filter_map(|reason| match reason {
            RunFailureReason::FailingNote(note) => Some(note.as_str()),
            _ => None,
        })
    }

    /// The condition of each expectation that does not hold.
    pub fn failed_expectations(&self) -> impl Iterator<Item = &str> + Clone {
        self.reasons.iter().filter_map(|reason| match reason {
            RunFailureReason::ExpectationFailed(condition) => Some(condition.as_str()),
            _ => None,
        })
    }

    /// Describes each reason that fails the run whatever was expected of it. A repeated note is listed once, with a
    /// count.
    pub fn failure_messages(&self) -> Vec<String> {
        let mut messages = Vec::new();
        for reason in &self.reasons {
            // An error that a note already quotes is not shown twice.
            if let RunFailureReason::Error(error) = reason
                && !self.failing_notes().any(|note| note.starts_with(error))
            {
                messages.push(error.clone());
            }
        }
        let mut counted_notes: Vec<(&str, usize)> = Vec::new();
        for note in self.failing_notes() {
            match counted_notes.iter().position(|(known, _)| *known == note) {
                Some(index) => counted_notes[index].1 += 1,
                None if counted_notes.len() < MAX_LISTED_NOTES => counted_notes.push((note, 1)),
                None => {}
            }
        }
        for (note, count) in counted_notes {
            messages.push(if count > 1 { format!("{note} ({count} times)") } else { note.into() });
        }
        if self.nothing_injected() {
            messages.push("No fault was injected.".into());
        }
        messages
    }
}

impl ResultsFile {
    /// Gives the verdict on one variant from what the file records. It writes nothing.
    pub fn verdict(&self, variant: &str) -> Result<Verdict> {
        let error = self.facts(variant)?.into_iter().find(|(name, _)| name == ERROR_FACT).map(|(_, error)| error);
        let mut reasons = Vec::from_iter(error.clone().map(RunFailureReason::Error));
        let is_finished = if self.is_service() {
            let sql = "SELECT note FROM note WHERE variant = ? AND fails ORDER BY rowid";
            reasons.extend(self.connection.rows(sql, [variant])?.into_iter().map(RunFailureReason::FailingNote));
            let sql = "SELECT finished FROM service WHERE variant = ?";
            let reached_end: bool = self.connection.row(sql, [variant])?;
            reached_end && error.is_none()
        } else {
            let progress = self.campaign_progress(variant)?;
            let is_finished = progress.recorded >= progress.planned;
            // A shard may happen to inject none of its few faults, and the merged campaign is judged for that.
            if is_finished && !progress.has_injected && !self.is_shard(variant)? {
                reasons.push(RunFailureReason::NothingInjected);
            }
            is_finished
        };
        let mut expectations = Vec::new();
        for (condition, held) in self.expectations(variant)? {
            if !held {
                reasons.push(RunFailureReason::ExpectationFailed(condition.clone()));
            }
            expectations.push(CheckedExpectation { condition, held });
        }
        Ok(Verdict::new(is_finished, reasons, expectations))
    }

    /// Checks the user's expectations on the selected variant, records them in the file, and gives its verdict.
    /// Expectations are not checked on a run that is unfinished or fails for injecting nothing, as its figures mean
    /// little.
    pub fn judge(&self, conditions: &[String]) -> Result<Verdict> {
        self.judge_with(conditions, &[])
    }

    /// Does what [`judge`](Self::judge) does, with further expectations that the caller has `checked` itself.
    pub fn judge_with(&self, conditions: &[String], checked: &[CheckedExpectation]) -> Result<Verdict> {
        let unchecked = self.verdict(self.variant())?;
        if !unchecked.is_finished() || unchecked.nothing_injected() {
            return Ok(unchecked);
        }
        let check = |condition: &String| Ok((condition.clone(), self.expectation_holds(condition)?));
        let others = checked.iter().map(|other| Ok((other.condition.clone(), other.held)));
        self.record_expectations(&conditions.iter().map(check).chain(others).collect::<Result<Vec<_>>>()?)?;
        self.verdict(self.variant())
    }
}
