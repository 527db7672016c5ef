//! The report on one or more results files, which each format then renders.

use crate::compare::RunComparison;
use anyhow::{Context, Result, ensure};
use digest::run::{RunReport, read_error_message};
use humanize::sanitize_line;
use results::{ResultsFile, VerdictStatus};

/// How many runs get charts and findings. The others appear only with their summaries and in the comparison.
const MAX_DETAILED_RUNS: usize = 24;
/// In a report on more runs than this, each run gets fewer findings, dots and log lines.
const MAX_RUNS_IN_FULL: usize = 3;

/// The user's choices for a report.
#[derive(Default)]
pub struct ReportOptions {
    /// The name of the run that the others are compared with. By default it is the first.
    pub baseline: Option<String>,
    /// Whether to leave out the text of the program's source files.
    pub hides_source: bool,
}

/// The content of a report on one or more results files, ready to be rendered in any format.
pub struct ResultsReport {
    /// The runs in the order of their files. There is at least one.
    pub(crate) runs: Vec<RunReport>,
    pub(crate) comparison: Option<RunComparison>,
}

/// Reads the runs of each file.
fn read_runs(files: &mut [ResultsFile]) -> Result<Vec<Vec<RunReport>>> {
    ensure!(!files.is_empty(), "there is no results file to report on");
    let is_only_file = files.len() == 1;
    let mut runs_by_file = Vec::new();
    for file in files {
        let runs = RunReport::read_all(file, is_only_file).with_context(|| read_error_message(file))?;
        ensure!(!runs.is_empty(), "{} has no run in it, as it was stopped before one began", file.path().display());
        runs_by_file.push(runs);
    }
    Ok(runs_by_file)
}

impl ResultsReport {
    /// Reads only the summaries and verdicts, which is much quicker than reading a full report.
    pub fn summaries_only(files: &mut [ResultsFile]) -> Result<Self> {
        Ok(Self { runs: read_runs(files)?.into_iter().flatten().collect(), comparison: None })
    }

    /// Reads a full report, which includes a comparison if the files hold more than one run.
    pub fn from_files(files: &mut [ResultsFile], options: &ReportOptions) -> Result<Self> {
        let mut runs_by_file = read_runs(files)?;
        let run_count: usize = runs_by_file.iter().map(Vec::len).sum();
        let mut comparison = None;
        if run_count > 1 || options.baseline.is_some() {
            comparison = Some(RunComparison::from_runs(files, &runs_by_file, &[], options.baseline.as_deref())?);
        }
        let mut failures_first = Vec::new();
        for (file_index, runs) in runs_by_file.iter_mut().enumerate() {
            failures_first.extend(runs.iter_mut().map(|run| (file_index, run)));
        }
        failures_first.sort_by_key(|(_, run)| !run.has_failed());
        for (file_index, run) in failures_first.into_iter().take(MAX_DETAILED_RUNS) {
            let file = &mut files[file_index];
            run.read_detail(file, run_count > MAX_RUNS_IN_FULL, options.hides_source)
                .with_context(|| read_error_message(file))?;
        }
        Ok(Self { runs: runs_by_file.into_iter().flatten().collect(), comparison })
    }

    /// Returns the names of the programs or experiments that the report is about.
    pub fn title(&self) -> String {
        let targets: indexmap::IndexSet<_> = self.runs.iter().map(RunReport::target_name).collect();
        sanitize_line(&Vec::from_iter(targets).join(", "), 80)
    }

    /// Returns whether the runs are service experiments. A report never mixes those with campaigns.
    pub fn is_service(&self) -> bool {
        self.runs[0].service().is_some()
    }

    /// Returns the worst verdict of any of the report's runs.
    pub fn verdict(&self) -> VerdictStatus {
        self.runs.iter().map(|run| run.verdict.status).min().expect("a report has at least one run")
    }
}
