//! Gathers the evidence about a faulted run, and judges it against the golden run.

use super::classification::InjectionOutcomeEvidence;
use super::damage::{FailedRunHarmFlags, FileModificationOrder, OutcomeMarkAssessor};
use super::{OutputCheckCommand, OutputComparator, RunStdoutAndFileChanges, guard_reports};
use anyhow::Result;
use models::OutputComparisonOptions;
use results::InjectionOutcome;
use std::path::PathBuf;
use tracer::run::{ProgramLauncher, ProgramTermination, SandboxedRunFiles};

/// Judges faulted runs by comparing their endings and results with those of the golden (fault-free) run.
pub struct OutcomeJudge {
    pub golden: RunStdoutAndFileChanges,
    pub golden_termination: ProgramTermination,
    pub comparator: OutputComparator,
    /// The user's own test of results that differ from the golden ones.
    pub check: Option<OutputCheckCommand>,
    /// The errors that the program's guard reports even without a fault, which do not count as detections.
    golden_reports: Vec<String>,
    modification_spans: FileModificationOrder,
}

/// The outcome of a faulted run, with its marks and the reasons for it.
pub struct JudgedOutcome {
    pub outcome: InjectionOutcome,
    /// Whether the run put out wrong bytes before it stopped.
    pub leaked: bool,
    /// Whether the run destroyed data that existed before it.
    pub damaged: bool,
    /// A line for each way in which the results differ from the golden ones.
    pub differences: Vec<String>,
    /// The first of the guard's checks that reported an error.
    pub mechanism: Option<String>,
}

impl OutcomeJudge {
    /// Creates a judge from the golden run's results. `modified` lists the paths that the golden run created, changed
    /// or removed, in the order of its calls.
    pub fn new(
        options: &OutputComparisonOptions,
        launcher: &ProgramLauncher,
        golden: &SandboxedRunFiles,
        golden_termination: ProgramTermination,
        modified: &[PathBuf],
        check: Option<OutputCheckCommand>,
    ) -> Result<Self> {
        // With a check command, the comparator only spares that command the runs whose results are the golden ones.
        let comparator = OutputComparator::new(options, &launcher.directory)?;
        Ok(Self {
            golden_reports: guard_reports::read_mechanisms(&golden.stderr)?,
            golden: RunStdoutAndFileChanges::collect(golden, &comparator),
            golden_termination,
            comparator,
            check,
            modification_spans: FileModificationOrder::new(modified),
        })
    }

    /// Lists what is wrong with a run's results, one line each. The list is empty if the check command accepts them.
    pub fn output_errors(&self, launcher: &ProgramLauncher, actual: &RunStdoutAndFileChanges) -> Result<Vec<String>> {
        let mut differences = actual.state.differences(&self.golden.state, &self.comparator)?;
        if let Some(check) = self.check.as_ref().filter(|_| !differences.is_empty()) {
            match check.run(launcher, &actual.files, &self.golden.files)? {
                Some(message) => differences.insert(0, format!("--check finds the results wrong{message}")),
                None => differences.clear(),
            }
        }
        Ok(differences)
    }

    /// Judges a run into which a fault was injected. `at_fault` holds what the run had written before the fault.
    pub fn judge(
        &self,
        launcher: &ProgramLauncher,
        termination: ProgramTermination,
        files: &SandboxedRunFiles,
        at_fault: &SandboxedRunFiles,
    ) -> Result<JudgedOutcome> {
        let actual = RunStdoutAndFileChanges::collect(files, &self.comparator);
        let reports = guard_reports::read_mechanisms(&files.stderr)?;
        let mechanism = guard_reports::first_not_in_golden(reports, &self.golden_reports);
        let errors =
            if termination == self.golden_termination { self.output_errors(launcher, &actual)? } else { Vec::new() };
        let evidence = InjectionOutcomeEvidence {
            termination,
            golden_termination: self.golden_termination,
            has_wrong_results: !errors.is_empty(),
            has_guard_report: mechanism.is_some(),
        };
        let outcome = evidence.outcome();
        if matches!(outcome, InjectionOutcome::Correct | InjectionOutcome::Silent) {
            return Ok(JudgedOutcome { outcome, leaked: false, damaged: false, differences: errors, mechanism });
        }
        let differences = actual.state.differences(&self.golden.state, &self.comparator)?;
        let FailedRunHarmFlags { leaked, damaged } = self.marks(launcher, &actual, at_fault)?;
        Ok(JudgedOutcome { outcome, leaked, damaged, differences, mechanism })
    }

    /// Finds the harm that a run did before it stopped. Results that the check command accepts have done none.
    fn marks(
        &self,
        launcher: &ProgramLauncher,
        actual: &RunStdoutAndFileChanges,
        at_fault: &SandboxedRunFiles,
    ) -> Result<FailedRunHarmFlags> {
        let assessor = OutcomeMarkAssessor {
            golden: &self.golden.state,
            comparator: &self.comparator,
            modification_spans: &self.modification_spans,
        };
        let marks =
            assessor.marks(&actual.state, &RunStdoutAndFileChanges::collect(at_fault, &self.comparator).state)?;
        let is_excused = marks != FailedRunHarmFlags::default()
            && self.check.is_some()
            && self.output_errors(launcher, actual)?.is_empty();
        Ok(if is_excused { FailedRunHarmFlags::default() } else { marks })
    }
}
