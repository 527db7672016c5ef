//! Ends a run: prints its summary, has it judged, and turns the verdict into messages and an exit status.
//!
//! Nothing here decides whether a run passed. That is [`ResultsFile::verdict`], which the reports and the web page use
//! too.

use super::output::{print, print_error};
use anyhow::Result;
use results::{CheckedExpectation, DEFAULT_VARIANT, ResultsFile, Verdict, VerdictStatus};
use serde_json::{Value as Json, json};

const MAX_PRINTED_NOTES: usize = 20;

/// The exit status of a `faultload` command. Of several runs' statuses, the command exits with the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CliExitStatus {
    Success = 0,
    /// The run finished and failed: an expectation does not hold, or a fault was not applied.
    ExpectationFailed = 1,
    /// The command could not do its work, or a campaign injected no fault.
    CouldNotRun = 2,
    /// The checker of `faultload judge` reached no verdict on a history.
    NoVerdict = 3,
    /// The user interrupted the run. This is the status that a shell gives a command that Ctrl-C ended.
    Interrupted = 130,
}

impl CliExitStatus {
    /// Whether a campaign that ends with this status has injected all of its faults.
    pub fn has_all_results(self) -> bool {
        matches!(self, Self::Success | Self::ExpectationFailed)
    }
}

impl From<&Verdict> for CliExitStatus {
    fn from(verdict: &Verdict) -> Self {
        match verdict.status {
            VerdictStatus::Unfinished => Self::Interrupted,
            VerdictStatus::Failed if verdict.nothing_injected() => Self::CouldNotRun,
            VerdictStatus::Failed => Self::ExpectationFailed,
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

/// Prints every reason against the selected variant's run to stderr, and returns the exit status for its verdict.
fn announce_verdict(file: &ResultsFile, verdict: &Verdict) -> CliExitStatus {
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
        print_error(&format!("expected {condition}, which does not hold{in_variant}"));
    }
    verdict.into()
}

/// Judges the file's selected campaign against the user's `conditions`, and returns the exit status and the summary as
/// JSON. `checked` are further expectations, such as a baseline's. With `should_print` it first prints the summary for a
/// person.
pub fn conclude_campaign(
    file: &ResultsFile,
    conditions: &[String],
    checked: &[CheckedExpectation],
    should_print: bool,
) -> Result<(CliExitStatus, Json)> {
    let mut summary = report::summary_json(file)?;
    if should_print {
        print(report::summary_text(file)?)?;
    }
    let verdict = file.judge_with(conditions, checked)?;
    if verdict.is_finished() && !verdict.nothing_injected() {
        summary["expectations"] = json!(verdict.expectations);
    }
    Ok((announce_verdict(file, &verdict), summary))
}

/// Judges the file's selected run of a service experiment against the user's `conditions`, and returns the exit status
/// and the summary as JSON. With `should_print` it first prints the summary for a person.
pub fn conclude_service_run(
    file: &ResultsFile,
    conditions: &[String],
    should_print: bool,
) -> Result<(CliExitStatus, Json)> {
    let mut summary = report::summary_json(file)?;
    if should_print {
        print(report::summary_text(file)? + "\n")?;
    }
    let verdict = file.judge(conditions)?;
    summary["expectations"] = json!(verdict.expectations);
    Ok((announce_verdict(file, &verdict), summary))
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
            (VerdictStatus::Unfinished, vec![], 130),
            (VerdictStatus::Unfinished, vec![FailingNote("The fault never fired.".into())], 130),
        ] {
            let verdict = Verdict { status, reasons, expectations: Vec::new() };
            assert_eq!(CliExitStatus::from(&verdict) as u8, expected, "{verdict:?}");
        }
    }
}
