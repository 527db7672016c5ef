//! Decides whether a run passed, from its results file alone.
//!
//! The terminal, the exit status, the reports and the web page all take their verdict from [`ResultsFile::verdict`].
//! A run that did not finish never passes. A finished run fails if there is any [`RunFailureReason`]. Otherwise a
//! service experiment is inconclusive if there is any [`InconclusiveReason`], and passes if there is none. A campaign
//! passes if the user expected something of it, and is merely measured if not.

use crate::file::ResultsFile;
use crate::provenance::ERROR_FACT;
use crate::service::{NoteEffect, SafetyAllowances, SafetyMeasure, SafetyViolation, ServiceRunFindings};
use anyhow::{Context, Result};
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
    /// A service experiment finished with no reason against it, but could not show that the service is sound.
    Inconclusive,
    /// The run finished, and all of its checks and expectations hold.
    Passed,
    /// A campaign finished with no reason against it, but nothing was expected of it.
    Measured,
}

impl VerdictStatus {
    /// The status as reports spell it.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The verdict on a run of a service experiment in one word: a value of `summary.verdict`. The worst sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ServiceVerdict {
    Fail,
    Inconclusive,
    Pass,
}

impl ServiceVerdict {
    /// The verdict's value in the `summary` view.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// One reason why a run of a service experiment cannot pass, though it shows nothing wrong with the service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum InconclusiveReason {
    /// The run had required faults, and none of them was applied.
    NoFaultApplied,
    /// A note says why, for example that a check could not finish.
    Note(String),
    /// The workload asked for a consistency check that gave no result, and no note says why.
    NoCheckResult,
    /// An expectation is neither true nor false, because of the columns of `summary` that are NULL.
    UndecidedExpectation { condition: String, null_columns: Vec<String> },
}

/// One reason why a run does not pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RunFailureReason {
    /// A service experiment stopped early; holds the error message.
    Error(String),
    /// A service experiment recorded a note that fails it, for example about a fault that was not applied.
    FailingNote(String),
    /// A service violated a safety measure that the user has not taken over.
    SafetyViolation(SafetyMeasure),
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
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub status: VerdictStatus,
    /// Everything that counts against the run. An unfinished run may have reasons too.
    pub reasons: Vec<RunFailureReason>,
    /// Every expectation that was checked, including those that held.
    pub expectations: Vec<CheckedExpectation>,
    /// What else the verdict on a service experiment rests on. It is empty for a campaign.
    pub service: ServiceVerdictDetails,
}

/// The parts of a verdict that only a service experiment has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ServiceVerdictDetails {
    /// Every safety violation that the run showed, including those that the user has taken over.
    pub violations: Vec<SafetyViolation>,
    pub allowances: SafetyAllowances,
    /// Everything that keeps the run from passing without failing it. A failed run may have such reasons too.
    pub inconclusive_reasons: Vec<InconclusiveReason>,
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
        Self { status, reasons, expectations, service: ServiceVerdictDetails::default() }
    }

    /// Decides the verdict on a run of a service experiment. `error` is the message with which it stopped, if it did.
    fn for_service(findings: ServiceRunFindings, error: Option<String>, expectations: Vec<CheckedExpectation>) -> Self {
        let ServiceRunFindings { violations, allowances, undecided_expectations, .. } = findings;
        let is_finished = findings.reached_end && error.is_none();
        let tested_nothing = is_finished && findings.missed_every_fault;
        let mut reasons = Vec::from_iter(error.map(RunFailureReason::Error));
        let mut inconclusive_reasons = Vec::from_iter(tested_nothing.then_some(InconclusiveReason::NoFaultApplied));

        let forbidden = violations.iter().filter(|violation| !allowances.contains_key(&violation.measure));
        reasons.extend(forbidden.map(|violation| RunFailureReason::SafetyViolation(violation.measure)));
        reasons.dedup();
        for (note, effect) in findings.notes {
            match effect {
                NoteEffect::FaultFailed if tested_nothing => inconclusive_reasons.push(InconclusiveReason::Note(note)),
                NoteEffect::Fails | NoteEffect::CannotRestart | NoteEffect::FaultFailed => {
                    reasons.push(RunFailureReason::FailingNote(note))
                }
                NoteEffect::Inconclusive => inconclusive_reasons.push(InconclusiveReason::Note(note)),
                NoteEffect::None => {}
            }
        }
        if is_finished && findings.lacks_check_result && inconclusive_reasons.is_empty() {
            inconclusive_reasons.push(InconclusiveReason::NoCheckResult);
        }
        for CheckedExpectation { condition, .. } in expectations.iter().filter(|expectation| !expectation.held) {
            match undecided_expectations.iter().find(|(undecided, _)| undecided == condition).cloned() {
                Some((condition, null_columns)) => {
                    inconclusive_reasons.push(InconclusiveReason::UndecidedExpectation { condition, null_columns })
                }
                None => reasons.push(RunFailureReason::ExpectationFailed(condition.clone())),
            }
        }

        let status = if !is_finished {
            VerdictStatus::Unfinished
        } else if !reasons.is_empty() {
            VerdictStatus::Failed
        } else if !inconclusive_reasons.is_empty() {
            VerdictStatus::Inconclusive
        } else {
            VerdictStatus::Passed
        };
        let service = ServiceVerdictDetails { violations, allowances, inconclusive_reasons };
        Self { status, reasons, expectations, service }
    }

    /// The verdict on a service experiment in one word. A run that did not finish is inconclusive, unless it had
    /// already violated a safety measure.
    pub fn service_verdict(&self) -> ServiceVerdict {
        let is_unsafe = || self.reasons.iter().any(|reason| matches!(reason, RunFailureReason::SafetyViolation(_)));
        match self.status {
            VerdictStatus::Failed => ServiceVerdict::Fail,
            VerdictStatus::Unfinished if is_unsafe() => ServiceVerdict::Fail,
            VerdictStatus::Unfinished | VerdictStatus::Inconclusive => ServiceVerdict::Inconclusive,
            VerdictStatus::Passed | VerdictStatus::Measured => ServiceVerdict::Pass,
        }
    }

    /// Whether an expectation of a service experiment is neither true nor false.
    pub fn is_undecided(&self, expectation: &str) -> bool {
        self.service.inconclusive_reasons.iter().any(|reason| {
            matches!(reason, InconclusiveReason::UndecidedExpectation { condition, .. } if condition == expectation)
        })
    }

    /// The message with which a service experiment stopped, if it did.
    pub fn error(&self) -> Option<&str> {
        self.reasons.iter().find_map(|reason| match reason {
            RunFailureReason::Error(error) => Some(error.as_str()),
            _ => None,
        })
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
        if self.is_service() {
            let expectations = self.expectations(variant)?.into_iter();
            let expectations = expectations.map(|(condition, held)| CheckedExpectation { condition, held }).collect();
            return Ok(Verdict::for_service(self.service_findings(variant)?, error, expectations));
        }
        let mut reasons = Vec::from_iter(error.map(RunFailureReason::Error));
        let progress = self.campaign_progress(variant)?;
        let is_finished = progress.recorded >= progress.planned;
        // A shard may happen to inject none of its few faults, and the merged campaign is judged for that.
        if is_finished && !progress.has_injected && !self.is_shard(variant)? {
            reasons.push(RunFailureReason::NothingInjected);
        }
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
        if self.is_service() {
            return self.judge_service(conditions);
        }
        self.judge_with(conditions, &[])
    }

    /// Does for a campaign what [`judge`](Self::judge) does, with further expectations that the caller has `checked` itself.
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

    fn judge_service(&self, conditions: &[String]) -> Result<Verdict> {
        self.record_expected_measures(conditions)?;
        self.record_expectations(&[])?;
        // A condition that reads `summary.verdict` sees the verdict that the run has without its expectations.
        let unchecked = self.store_service_verdict()?;
        if !unchecked.is_finished() || conditions.is_empty() {
            return Ok(unchecked);
        }
        self.check_service_expectations(conditions)?;
        self.store_service_verdict()
    }

    /// Gives the verdict on the selected variant of a service experiment, and copies it to `summary.verdict`.
    pub(crate) fn store_service_verdict(&self) -> Result<Verdict> {
        let verdict = self.verdict(self.variant())?;
        let sql = "UPDATE service SET verdict = ?1 WHERE variant = ?2 AND verdict != ?1";
        let updated = self.connection.execute(sql, [verdict.service_verdict().name(), self.variant()]);
        updated.with_context(|| self.write_error_message())?;
        Ok(verdict)
    }
}
