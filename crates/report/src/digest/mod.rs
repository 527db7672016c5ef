//! All that a report says, read once from results files. The formats only lay it out.

pub mod campaign;
mod fault_description;
mod headline;
mod invocation;
mod named_row;
pub mod outcome_counts;
pub mod outcome_maps;
pub mod service;
pub mod sources;
pub mod timeline;

pub use named_row::NamedRow;

use crate::RunComparison;
use anyhow::{Context, Result, ensure};
use campaign::CampaignDigest;
use results::{DEFAULT_VARIANT, ResultsFile};
use service::ServiceDigest;

/// The other runs are in the tables that set all side by side.
const MAX_DETAILED_RUNS: usize = 24;
/// A fault that fires again and again may leave the same note said time.
const NOTES_SQL: &str = "SELECT note || iif(count(*) > 1, ' (' || count(*) || ' times)', '') AS note, fails
    FROM (SELECT *, row_number() OVER () AS place FROM notes) AS said
    GROUP BY said.note, fails ORDER BY fails DESC, min(place) LIMIT 100";

#[derive(Default)]
pub struct ReportOptions {
    /// What the other runs are compared with; by default the first.
    pub baseline: Option<String>,
    /// Leaves the text of source files out.
    pub hides_source: bool,
}

pub struct ResultsReport {
    /// At least one.
    pub(crate) runs: Vec<RunReport>,
    pub(crate) comparison: Option<RunComparison>,
}

/// One run of one variant.
pub(crate) struct RunReport {
    /// What tells it from the report's other runs.
    pub label: String,
    pub path: String,
    pub is_service: bool,
    /// Its rows of `summary` and `about`.
    pub summary: NamedRow,
    pub facts: Vec<(String, String)>,
    pub expectations: Vec<(String, bool)>,
    /// Each with whether it fails the run.
    pub notes: Vec<(String, bool)>,
    /// A service's faults, a row for each firing.
    pub firings: Vec<NamedRow>,
    /// The other machines that had its nodes.
    pub hosts: Vec<NamedRow>,
    /// A campaign's, if it cut resources short. Its levels were chosen and not drawn, so shares would mean nothing.
    pub borderlines: Vec<Vec<String>>,
    pub detail: Option<RunReportDetail>,
}

pub(crate) enum RunReportDetail {
    Campaign(CampaignDigest),
    Service(ServiceDigest),
}

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReportStatus {
    Failed,
    Unfinished,
    Passed,
    /// Nothing was expected of it.
    Measured,
}

impl ReportStatus {
    pub fn name(self) -> &'static str {
        ["failed", "unfinished", "passed", "measured"][self as usize]
    }
}

impl RunReport {
    fn read(file: &ResultsFile, summary: NamedRow, is_alone: bool) -> Result<Self> {
        let (path, variant) = (file.path().display().to_string(), summary.text("variant").to_owned());
        let is_service = summary.has_column("operations");
        let label = match &*variant {
            DEFAULT_VARIANT => path.clone(),
            _ if is_alone => variant.clone(),
            _ => format!("{path}:{variant}"),
        };
        let (notes, firings, borderlines) = if is_service {
            let note = |row: &NamedRow| (row.text("note").to_owned(), row.is_true("fails"));
            let notes = NamedRow::query_all(file, NOTES_SQL)?;
            (notes.iter().map(note).collect(), NamedRow::query_all(file, crate::service::FIRINGS_SQL)?, Vec::new())
        } else {
            let notes = summary.text("notes").lines().map(|note| (note.to_owned(), false)).collect();
            let is_cut = summary.number_or_zero("faults") <= crate::borderlines::MAX_RUNS;
            (notes, Vec::new(), if is_cut { crate::borderlines::rows(file)? } else { Vec::new() })
        };
        let (facts, expectations) = (file.facts(&variant)?, file.expectations(&variant)?);
        let hosts = if is_service { NamedRow::query_all(file, "SELECT * FROM hosts")? } else { Vec::new() };
        let detail = None;
        Ok(Self { label, path, is_service, summary, facts, expectations, notes, firings, hosts, borderlines, detail })
    }

    /// The experiment's name, or the program's.
    pub fn target_name(&self) -> String {
        let path = shlex::Shlex::new(self.summary.text("command")).next().unwrap_or_default();
        let name = match (crate::humanize::file_name(&path), self.fact("name")) {
            _ if self.is_service => self.summary.text("name"),
            // QEMU only holds the subject, as this program holds those of the standard benchmarks.
            (program, Some(name)) if self.is_machine() || program == "faultload" => name,
            (program, _) => program,
        };
        crate::humanize::sanitize_line(name, 80)
    }

    pub fn is_machine(&self) -> bool {
        self.fact("target") == Some("machine")
    }

    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    pub fn injected(&self) -> f64 {
        self.summary.number_or_zero("faults") - self.summary.number_or_zero("not_injected")
    }

    pub fn is_finished(&self) -> bool {
        let summary = &self.summary;
        if self.is_service {
            summary.is_true("finished") && self.fact("error").is_none()
        } else {
            summary.number_or_zero("faults") >= summary.number_or_zero("planned")
        }
    }

    /// Why the run fails whatever was expected of it.
    pub fn failure_reasons(&self) -> Vec<&str> {
        let is_idle = !self.is_service && self.is_finished() && self.injected() == 0.0;
        let noted = self.notes.iter().filter(|(_, fails)| *fails).map(|(note, _)| &**note);
        // A note may have told of it already.
        let error = self.fact("error").filter(|error| !noted.clone().any(|note| note.starts_with(error)));
        error.into_iter().chain(noted).chain(is_idle.then_some("No fault was injected.")).collect()
    }

    pub fn verdict(&self) -> ReportStatus {
        match () {
            () if !self.is_finished() => ReportStatus::Unfinished,
            () if self.expectations.iter().any(|(_, held)| !held) || !self.failure_reasons().is_empty() => {
                ReportStatus::Failed
            }
            () if self.expectations.is_empty() => ReportStatus::Measured,
            () => ReportStatus::Passed,
        }
    }

    pub fn replay_command(&self, finding: &NamedRow) -> String {
        let path = if self.path.starts_with('-') { format!("./{}", self.path) } else { self.path.clone() };
        format!("faultload replay {} {}", shlex::try_quote(&path).unwrap_or_default(), finding.number_or_zero("id"))
    }
}

fn read_error_message(file: &ResultsFile) -> String {
    format!("cannot read {}", file.path().display())
}

/// Each with its file's index.
fn load_runs(files: &mut [ResultsFile]) -> Result<Vec<(usize, RunReport)>> {
    let (is_alone, mut runs) = (files.len() == 1, Vec::new());
    for (index, file) in files.iter_mut().enumerate() {
        let before = runs.len();
        let mut read = || -> Result<()> {
            for summary in NamedRow::summaries(file)? {
                file.select_variant_with_current_views(summary.text("variant"))?;
                runs.push((index, RunReport::read(file, summary, is_alone)?));
            }
            Ok(())
        };
        read().with_context(|| read_error_message(file))?;
        ensure!(runs.len() > before, "{} has no run in it, as it was stopped before one began", file.path().display());
    }
    ensure!(!runs.is_empty(), "there is no results file to report on");
    Ok(runs)
}

impl ResultsReport {
    /// Just the summaries and verdicts, which are quick to read.
    pub fn summaries_only(files: &mut [ResultsFile]) -> Result<Self> {
        Ok(Self { runs: load_runs(files)?.into_iter().map(|(_, run)| run).collect(), comparison: None })
    }

    pub fn from_files(files: &mut [ResultsFile], options: &ReportOptions) -> Result<Self> {
        let mut runs = load_runs(files)?;
        let of_file =
            |index| runs.iter().filter(|(own, _)| *own == index).map(|(_, run)| run.summary.clone()).collect();
        let summaries = (0..files.len()).map(of_file).collect();
        let comparison = (runs.len() > 1 || options.baseline.is_some())
            .then(|| RunComparison::from_summaries(files, summaries, &[], options.baseline.as_deref()))
            .transpose()?;
        let is_brief = runs.len() > 3;
        let mut failures_first: Vec<_> = runs.iter_mut().collect();
        failures_first.sort_by_key(|(_, run)| run.verdict() != ReportStatus::Failed);
        for (index, run) in failures_first.into_iter().take(MAX_DETAILED_RUNS) {
            let file = &mut files[*index];
            let detail = file.select_variant_with_current_views(run.summary.text("variant")).and_then(|()| {
                match run.is_service {
                    true => ServiceDigest::read(file, is_brief).map(RunReportDetail::Service),
                    false => CampaignDigest::read(file, run, options, is_brief).map(RunReportDetail::Campaign),
                }
            });
            run.detail = Some(detail.with_context(|| read_error_message(file))?);
        }
        Ok(Self { runs: runs.into_iter().map(|(_, run)| run).collect(), comparison })
    }

    pub fn title(&self) -> String {
        let subjects: indexmap::IndexSet<_> = self.runs.iter().map(RunReport::target_name).collect();
        crate::humanize::sanitize_line(&Vec::from_iter(subjects).join(", "), 80)
    }

    pub fn is_service(&self) -> bool {
        self.runs[0].is_service
    }

    pub fn verdict(&self) -> ReportStatus {
        self.runs.iter().map(RunReport::verdict).min().unwrap_or(ReportStatus::Measured)
    }
}
