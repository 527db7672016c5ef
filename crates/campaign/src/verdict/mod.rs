//! From how a run ended and what it left, to its outcome.

mod check;
mod comparison;
mod marks;
mod outputs;
mod reports;

pub use check::Check;
pub use comparison::Comparison;
pub use outputs::Outputs;

use crate::Judging;
use crate::run::{Ending, Files, Launcher};
use anyhow::Result;
use results::Outcome;
use rustc_hash::FxHashMap;
use std::ops::RangeInclusive;
use std::path::PathBuf;

pub struct Judge {
    pub golden: Outputs,
    pub golden_ending: Ending,
    pub comparison: Comparison,
    pub check: Option<Check>,
    /// What a guard reports without any fault, which is no credit to it.
    usual_reports: Vec<String>,
    /// When the golden run first and last made, changed or removed each name, as places in the order of such calls.
    touches: FxHashMap<PathBuf, RangeInclusive<usize>>,
}

pub struct Verdict {
    pub outcome: Outcome,
    pub leaked: bool,
    pub damaged: bool,
    pub differences: Vec<String>,
    pub mechanism: Option<String>,
}

impl Judge {
    pub fn new(
        judging: &Judging,
        launcher: &Launcher,
        golden: &Files,
        golden_ending: Ending,
        touched: &[PathBuf],
        check: Option<Check>,
    ) -> Result<Self> {
        // Beside a check it is exact, and only spares the check the runs whose results are the golden ones.
        let comparison = Comparison::new(judging, &launcher.directory)?;
        let mut touches = FxHashMap::<_, RangeInclusive<usize>>::default();
        for (index, name) in touched.iter().enumerate() {
            touches.entry(name.clone()).and_modify(|span| *span = *span.start()..=index).or_insert(index..=index);
        }
        let usual_reports = reports::mechanisms(&golden.stderr)?;
        Ok(Self { golden: Outputs::of(golden, &comparison), golden_ending, comparison, check, usual_reports, touches })
    }

    /// What is wrong with a run's results, a line each.
    pub fn objections(&self, launcher: &Launcher, actual: &Outputs) -> Result<Vec<String>> {
        let mut differences = actual.differences(&self.golden, &self.comparison)?;
        if let Some(check) = self.check.as_ref().filter(|_| !differences.is_empty()) {
            match check.objection(launcher, &actual.files, &self.golden.files)? {
                Some(said) => differences.insert(0, format!("--check finds the results wrong{said}")),
                None => differences.clear(),
            }
        }
        Ok(differences)
    }

    pub fn judge(&self, launcher: &Launcher, ending: Ending, files: &Files, at_fault: &Files) -> Result<Verdict> {
        let actual = Outputs::of(files, &self.comparison);
        let mechanism = reports::first_unusual(reports::mechanisms(&files.stderr)?, &self.usual_reports);
        let outcome = match ending {
            _ if ending == self.golden_ending => {
                let differences = self.objections(launcher, &actual)?;
                if differences.is_empty() || mechanism.is_none() {
                    let outcome = if differences.is_empty() { Outcome::Correct } else { Outcome::Silent };
                    return Ok(Verdict { outcome, leaked: false, damaged: false, differences, mechanism });
                }
                Outcome::Detected
            }
            Ending::Exit(_) | Ending::Signal { number: libc::SIGABRT, .. } => Outcome::Detected,
            Ending::Signal { .. } | Ending::Unsupported(_) => Outcome::Crash,
            Ending::Hang(_) => Outcome::Hang,
        };
        let differences = actual.differences(&self.golden, &self.comparison)?;
        let mut marks = [self.leaked(&actual, &Outputs::of(at_fault, &self.comparison))?, self.damaged(&actual)?];
        if marks.contains(&true) && self.check.is_some() && self.objections(launcher, &actual)?.is_empty() {
            marks = [false; 2];
        }
        Ok(Verdict { outcome, leaked: marks[0], damaged: marks[1], differences, mechanism })
    }
}
