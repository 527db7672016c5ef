//! The verdict on a service experiment, with which the terminal's output ends.

use crate::text_table::titled_table;
use crate::verdict_text::{VariantTally, VerdictReasonKind, tally_variants, verdict_reasons};
use anyhow::Result;
use digest::run::RunReport;
use humanize::escape_control;
use results::{ResultsFile, ServiceVerdict};

/// The width of the column of labels, which is that of the longest.
const LABEL_WIDTH: usize = "Inconclusive".len();

/// The verdict on one run of a service experiment, in the words that a terminal shows.
pub struct ServiceVerdictText {
    /// The verdict on its first line, and its reasons below that.
    pub block: String,
    /// Each safety violation and each reason for being inconclusive alone, for a command that reports them as errors.
    pub complaints: Vec<String>,
}

/// Describes the verdict on the selected variant of a service experiment.
pub fn service_verdict_text(file: &ResultsFile) -> Result<ServiceVerdictText> {
    let run = RunReport::read_selected(file)?;
    let mut block = format!("Verdict: {}\n", run.verdict.service_verdict().name());
    let mut complaints = Vec::new();
    for reason in verdict_reasons(&run) {
        let labels = [reason.kind.label()].into_iter().chain(std::iter::repeat(""));
        block.extend(labels.zip(reason.text.lines()).map(|(label, line)| format!("  {label:LABEL_WIDTH$}  {line}\n")));
        let is_doubt = reason.kind == VerdictReasonKind::Inconclusive && run.verdict.is_finished();
        if is_doubt || reason.kind == VerdictReasonKind::Violation {
            complaints.push(Vec::from_iter(reason.text.lines().map(str::trim_start)).join("\n    "));
        }
    }
    Ok(ServiceVerdictText { block, complaints })
}

/// Describes the joint verdict on all runs in a service experiment's file, with a line for each variant.
pub fn joint_verdict_text(file: &mut ResultsFile) -> Result<String> {
    let tallies = tally_variants(&RunReport::read_all_summaries(file)?);
    let verdict = tallies.iter().map(|tally| tally.verdict).min().unwrap_or(ServiceVerdict::Inconclusive);
    let title = format!("Verdict: {}", verdict.name());
    if let [only] = &tallies[..] {
        return Ok(format!("{title}\n  {}\n", only.text));
    }
    let row = |VariantTally { name, verdict, text }| vec![escape_control(&name), verdict.name().into(), text];
    Ok(titled_table(&title, tallies.into_iter().map(row).collect(), |_| false))
}
