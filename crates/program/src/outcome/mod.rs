//! From how a run ended and what it left, to its outcome.

mod check;
mod comparison;
mod damage;
mod guard_reports;
mod outputs;

pub use check::OutputCheckCommand;
pub use comparison::OutputComparator;
pub use outputs::RunOutputs;

use anyhow::Result;
use models::OutputComparisonOptions;
use results::InjectionOutcome;
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use tracer::run::{ProgramLauncher, RunFiles, Termination};

pub struct OutcomeJudge {
    pub golden: RunOutputs,
    pub golden_termination: Termination,
    pub comparator: OutputComparator,
    pub check: Option<OutputCheckCommand>,
    /// What a guard reports without any fault, which is no credit to it.
    golden_reports: Vec<String>,
    /// When the golden run first and last made, changed or removed each name, as places in the order of such calls.
    modification_spans: FxHashMap<PathBuf, RangeInclusive<usize>>,
}

pub struct JudgedOutcome {
    pub outcome: InjectionOutcome,
    pub leaked: bool,
    pub damaged: bool,
    pub differences: Vec<String>,
    pub mechanism: Option<String>,
}

impl OutcomeJudge {
    pub fn new(
        options: &OutputComparisonOptions,
        launcher: &ProgramLauncher,
        golden: &RunFiles,
        golden_termination: Termination,
        touched: &[PathBuf],
        check: Option<OutputCheckCommand>,
    ) -> Result<Self> {
        // Beside a check it is exact, and only spares the check the runs whose results are the golden ones.
        let comparator = OutputComparator::new(options, &launcher.directory)?;
        let mut touches = FxHashMap::<_, RangeInclusive<usize>>::default();
        for (index, name) in touched.iter().enumerate() {
            touches.entry(name.clone()).and_modify(|span| *span = *span.start()..=index).or_insert(index..=index);
        }
        let usual_reports = guard_reports::read_mechanisms(&golden.stderr)?;
        Ok(Self {
            golden: RunOutputs::collect(golden, &comparator),
            golden_termination,
            comparator,
            check,
            golden_reports: usual_reports,
            modification_spans: touches,
        })
    }

    /// What is wrong with a run's results, a line each.
    pub fn output_errors(&self, launcher: &ProgramLauncher, actual: &RunOutputs) -> Result<Vec<String>> {
        let mut differences = actual.differences(&self.golden, &self.comparator)?;
        if let Some(check) = self.check.as_ref().filter(|_| !differences.is_empty()) {
            match check.run(launcher, &actual.files, &self.golden.files)? {
                Some(message) => differences.insert(0, format!("--check finds the results wrong{message}")),
                None => differences.clear(),
            }
        }
        Ok(differences)
    }

    pub fn judge(
        &self,
        launcher: &ProgramLauncher,
        termination: Termination,
        files: &RunFiles,
        at_fault: &RunFiles,
    ) -> Result<JudgedOutcome> {
        let actual = RunOutputs::collect(files, &self.comparator);
        let mechanism =
            guard_reports::first_not_in_golden(guard_reports::read_mechanisms(&files.stderr)?, &self.golden_reports);
        let outcome = match termination {
            _ if termination == self.golden_termination => {
                let differences = self.output_errors(launcher, &actual)?;
                if differences.is_empty() || mechanism.is_none() {
                    let outcome =
                        if differences.is_empty() { InjectionOutcome::Correct } else { InjectionOutcome::Silent };
                    return Ok(JudgedOutcome { outcome, leaked: false, damaged: false, differences, mechanism });
                }
                InjectionOutcome::Detected
            }
            Termination::Exit(_) | Termination::Signal { number: libc::SIGABRT, .. } => InjectionOutcome::Detected,
            Termination::Signal { .. } | Termination::Unsupported(_) => InjectionOutcome::Crash,
            Termination::Hang(_) => InjectionOutcome::Hang,
        };
        let differences = actual.differences(&self.golden, &self.comparator)?;
        let mut marks =
            [self.has_leaked(&actual, &RunOutputs::collect(at_fault, &self.comparator))?, self.has_damaged(&actual)?];
        if marks.contains(&true) && self.check.is_some() && self.output_errors(launcher, &actual)?.is_empty() {
            marks = [false; 2];
        }
        Ok(JudgedOutcome { outcome, leaked: marks[0], damaged: marks[1], differences, mechanism })
    }
}

/// Finds every mistake in a campaign's options that can be found without running the program.
pub fn validate_spec(spec: &models::CampaignSpec) -> Result<()> {
    spec.validate()?;
    OutputComparator::new(&spec.comparison, spec.directory.path()).map(drop)
}
