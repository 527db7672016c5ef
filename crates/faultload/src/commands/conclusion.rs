//! Ends a run: prints its summary, has it judged, and turns the verdict into messages and an exit status.
//!
//! Nothing here decides whether a run passed. That is [`ResultsFile::verdict`], which the reports and the web page use
//! too.

use super::output::{print, print_error, stderr_is_stdout};
use anyhow::Result;
use results::{CheckedExpectation, DEFAULT_VARIANT, ResultsFile, ServiceVerdict, Verdict, VerdictStatus};
use serde_json::{Value as Json, json};

const MAX_PRINTED_NOTES: usize = 20;

/// The exit status of a `faultload` command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CliExitStatus {
    Success = 0,
    /// The run finished and failed: it violated safety, an expectation does not hold, or a fault was not applied.
    ExpectationFailed = 1,
    /// The command could not do its work, or a campaign injected no fault.
    CouldNotRun = 2,
    /// A service experiment is inconclusive, or the checker of `faultload judge` reached no verdict on a history.
    NoVerdict = 3,
    /// The user interrupted the run. This is the status that a shell gives a command that Ctrl-C ended.
    Interrupted = 130,
}

impl CliExitStatus {
    /// Whether a campaign that ends with this status has injected all of its faults.
    pub fn has_all_results(self) -> bool {
        matches!(self, Self::Success | Self::ExpectationFailed)
    }

    /// The status of a command that had both results. A failure outweighs an inconclusive run.
    pub fn worst(self, other: Self) -> Self {
        let by_gravity = [Self::Interrupted, Self::CouldNotRun, Self::ExpectationFailed, Self::NoVerdict];
        by_gravity.into_iter().find(|status| [self, other].contains(status)).unwrap_or(Self::Success)
    }
}

impl From<ServiceVerdict> for CliExitStatus {
    fn from(verdict: ServiceVerdict) -> Self {
        match verdict {
            ServiceVerdict::Pass => Self::Success,
            ServiceVerdict::Fail => Self::ExpectationFailed,
            ServiceVerdict::Inconclusive => Self::NoVerdict,
        }
    }
}

impl From<&Verdict> for CliExitStatus {
    fn from(verdict: &Verdict) -> Self {
        match verdict.status {
            VerdictStatus::Unfinished => Self::Interrupted,
            VerdictStatus::Failed if verdict.nothing_injected() => Self::CouldNotRun,
            VerdictStatus::Failed => Self::ExpectationFailed,
            VerdictStatus::Inconclusive => Self::NoVerdict,
            VerdictStatus::Passed | VerdictStatus::Measured => Self::Success,
        }
    }
}

/// Tells the user that a run was interrupted, and what became of its results.
pub fn print_interruption(file: &ResultsFile) {
    print_error(if file.is_service() {
        "interrupted; the results so far are kept"
    } else {
        "interrupted; the same command resumes the campaign"
    });
}

/// An expectation that is no SQL condition, and that a command has checked itself.
pub struct CommandExpectation {
    pub condition: String,
    /// What to tell the user, or `None` if the expectation holds.
    pub failure: Option<String>,
}

/// Prints every reason against the selected variant's run to stderr, and returns the exit status for its verdict.
fn announce_verdict(file: &ResultsFile, verdict: &Verdict, checked: &[CommandExpectation]) -> CliExitStatus {
    for note in verdict.failing_notes().take(MAX_PRINTED_NOTES) {
        print_error(note);
    }
    if !verdict.is_finished() {
        print_interruption(file);
    } else if verdict.nothing_injected() {
        print_error(
            "no fault was injected, as none met anything that it could change; try another --region, --in or --stuck-at",
        );
    }
    let in_variant = if file.variant() == DEFAULT_VARIANT { String::new() } else { format!(" in {}", file.variant()) };
    for condition in verdict.failed_expectations() {
        match checked.iter().find(|known| known.condition == condition).and_then(|known| known.failure.as_ref()) {
            Some(failure) => print_error(failure),
            None => print_error(&format!("expected {condition}, which does not hold{in_variant}")),
        }
    }
    verdict.into()
}

/// Judges the file's selected campaign against the user's `conditions`, and returns the exit status and the summary as
/// JSON. `checked` are further expectations, such as a baseline's. With `should_print` it first prints the summary for a
/// person.
pub fn conclude_campaign(
    file: &ResultsFile,
    conditions: &[String],
    checked: &[CommandExpectation],
    should_print: bool,
) -> Result<(CliExitStatus, Json)> {
    let mut summary = report::summary_json(file)?;
    if should_print {
        print(report::summary_text(file)?)?;
    }
    let recorded = |known: &CommandExpectation| CheckedExpectation {
        condition: known.condition.clone(),
        held: known.failure.is_none(),
    };
    let verdict = file.judge_with(conditions, &checked.iter().map(recorded).collect::<Vec<_>>())?;
    if verdict.is_finished() && !verdict.nothing_injected() {
        summary["expectations"] = json!(verdict.expectations);
    }
    Ok((announce_verdict(file, &verdict, checked), summary))
}

/// Prints the summary of the file's selected run of a service experiment, and then `footer` and the verdict.
pub fn print_service_run(file: &ResultsFile, verdict: &Verdict, footer: &str) -> Result<()> {
    print(report::summary_text(file)? + "\n")?;
    // The reasons go to stderr too, unless they would then stand twice in one place.
    if !stderr_is_stdout() || !verdict.is_finished() {
        announce_service_verdict(file, verdict)?;
    }
    print(format!("{footer}{}", report::service_verdict_text(file)?.block))
}

/// Prints every reason against the file's selected run of a service experiment to stderr. An error with which the run
/// stopped is left to the caller.
pub fn announce_service_verdict(file: &ResultsFile, verdict: &Verdict) -> Result<()> {
    if verdict.error().is_none() {
        for complaint in report::service_verdict_text(file)?.complaints {
            print_error(&complaint);
        }
        announce_verdict(file, verdict, &[]);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use results::RunFailureReason::{ExpectationFailed, FailingNote, NothingInjected};

    #[test]
    fn only_a_finished_run_with_nothing_against_it_exits_with_0() {
        for (status, reasons, expected) in [
            (VerdictStatus::Passed, vec![], 0),
            (VerdictStatus::Measured, vec![], 0),
            (VerdictStatus::Failed, vec![ExpectationFailed("silent = 0".into())], 1),
            (VerdictStatus::Failed, vec![FailingNote("The fault never fired.".into())], 1),
            (VerdictStatus::Failed, vec![NothingInjected], 2),
            (VerdictStatus::Inconclusive, vec![], 3),
            (VerdictStatus::Unfinished, vec![], 130),
            (VerdictStatus::Unfinished, vec![FailingNote("The fault never fired.".into())], 130),
        ] {
            let verdict = Verdict { status, reasons, expectations: Vec::new(), service: Default::default() };
            assert_eq!(CliExitStatus::from(&verdict) as u8, expected, "{verdict:?}");
        }
    }
}
