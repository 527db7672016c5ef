//! All that a report says, read once from results files. The formats only lay it out.

pub mod campaign;
mod fields;
mod invocation;
pub mod maps;
mod sentence;
pub mod service;
pub mod sources;
mod strike;
pub mod tally;
pub mod timeline;

pub use fields::Fields;

use crate::Comparison;
use anyhow::{Context, Result, ensure};
use campaign::Campaign;
use results::{DEFAULT_VARIANT, ResultsFile};
use service::Service;

/// The other runs are in the tables that set all side by side.
const MOST_DETAILED: usize = 24;
/// A fault that fires again and again may leave the same note said time.
const NOTES: &str = "SELECT note || iif(count(*) > 1, ' (' || count(*) || ' times)', '') AS note, fails
    FROM (SELECT *, row_number() OVER () AS place FROM notes) AS said
    GROUP BY said.note, fails ORDER BY fails DESC, min(place) LIMIT 100";

#[derive(Default)]
pub struct Options {
    /// What the other runs are compared with; by default the first.
    pub baseline: Option<String>,
    /// Leaves the text of source files out.
    pub hides_source: bool,
}

pub struct Report {
    /// At least one.
    pub(crate) runs: Vec<Run>,
    pub(crate) comparison: Option<Comparison>,
}

/// One run of one variant.
pub(crate) struct Run {
    /// What tells it from the report's other runs.
    pub label: String,
    pub path: String,
    pub is_service: bool,
    /// Its rows of `summary` and `about`.
    pub summary: Fields,
    pub facts: Vec<(String, String)>,
    pub expectations: Vec<(String, bool)>,
    /// Each with whether it fails the run.
    pub notes: Vec<(String, bool)>,
    /// A service's faults, a row for each firing.
    pub firings: Vec<Fields>,
    /// The other machines that had its nodes.
    pub hosts: Vec<Fields>,
    /// A campaign's, if it cut resources short. Its levels were chosen and not drawn, so shares would mean nothing.
    pub borderlines: Vec<Vec<String>>,
    pub detail: Option<Detail>,
}

pub(crate) enum Detail {
    Campaign(Campaign),
    Service(Service),
}

/// The worst comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    Failed,
    Unfinished,
    Passed,
    /// Nothing was expected of it.
    Measured,
}

impl Verdict {
    pub fn name(self) -> &'static str {
        ["failed", "unfinished", "passed", "measured"][self as usize]
    }
}

impl Run {
    fn read(file: &ResultsFile, summary: Fields, is_alone: bool) -> Result<Self> {
        let (path, variant) = (file.path().display().to_string(), summary.text("variant").to_owned());
        let is_service = summary.has("operations");
        let label = match &*variant {
            DEFAULT_VARIANT => path.clone(),
            _ if is_alone => variant.clone(),
            _ => format!("{path}:{variant}"),
        };
        let (notes, firings, borderlines) = if is_service {
            let note = |row: &Fields| (row.text("note").to_owned(), row.is("fails"));
            let notes = Fields::all(file, NOTES)?;
            (notes.iter().map(note).collect(), Fields::all(file, crate::service::FIRINGS)?, Vec::new())
        } else {
            let notes = summary.text("notes").lines().map(|note| (note.to_owned(), false)).collect();
            let is_cut = summary.total("faults") <= crate::borderlines::MOST_RUNS;
            (notes, Vec::new(), if is_cut { crate::borderlines::rows(file)? } else { Vec::new() })
        };
        let (facts, expectations) = (file.facts(&variant)?, file.expectations(&variant)?);
        let hosts = if is_service { Fields::all(file, "SELECT * FROM hosts")? } else { Vec::new() };
        let detail = None;
        Ok(Self { label, path, is_service, summary, facts, expectations, notes, firings, hosts, borderlines, detail })
    }

    /// The experiment's name, or the program's.
    pub fn subject(&self) -> String {
        let path = shlex::Shlex::new(self.summary.text("command")).next().unwrap_or_default();
        let name = match (crate::words::file_name(&path), self.fact("name")) {
            _ if self.is_service => self.summary.text("name"),
            // QEMU only holds the subject, as this program holds those of the standard benchmarks.
            (program, Some(name)) if self.is_machine() || program == "faultload" => name,
            (program, _) => program,
        };
        crate::words::line(name, 80)
    }

    pub fn is_machine(&self) -> bool {
        self.fact("target") == Some("machine")
    }

    pub fn fact(&self, name: &str) -> Option<&str> {
        self.facts.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }

    pub fn injected(&self) -> f64 {
        self.summary.total("faults") - self.summary.total("not_injected")
    }

    pub fn is_finished(&self) -> bool {
        let summary = &self.summary;
        if self.is_service {
            summary.is("finished") && self.fact("error").is_none()
        } else {
            summary.total("faults") >= summary.total("planned")
        }
    }

    /// Why the run fails whatever was expected of it.
    pub fn objections(&self) -> Vec<&str> {
        let is_idle = !self.is_service && self.is_finished() && self.injected() == 0.0;
        let noted = self.notes.iter().filter(|(_, fails)| *fails).map(|(note, _)| &**note);
        // A note may have told of it already.
        let error = self.fact("error").filter(|error| !noted.clone().any(|note| note.starts_with(error)));
        error.into_iter().chain(noted).chain(is_idle.then_some("No fault was injected.")).collect()
    }

    pub fn verdict(&self) -> Verdict {
        match () {
            () if !self.is_finished() => Verdict::Unfinished,
            () if self.expectations.iter().any(|(_, held)| !held) || !self.objections().is_empty() => Verdict::Failed,
            () if self.expectations.is_empty() => Verdict::Measured,
            () => Verdict::Passed,
        }
    }

    pub fn replay_command(&self, finding: &Fields) -> String {
        let path = if self.path.starts_with('-') { format!("./{}", self.path) } else { self.path.clone() };
        format!("faultload replay {} {}", shlex::try_quote(&path).unwrap_or_default(), finding.total("id"))
    }
}

fn unreadable(file: &ResultsFile) -> String {
    format!("cannot read {}", file.path().display())
}

/// Each with its file's index.
fn runs_in(files: &mut [ResultsFile]) -> Result<Vec<(usize, Run)>> {
    let (is_alone, mut runs) = (files.len() == 1, Vec::new());
    for (index, file) in files.iter_mut().enumerate() {
        let before = runs.len();
        let mut read = || -> Result<()> {
            for summary in Fields::summaries(file)? {
                file.focus_as_current(summary.text("variant"))?;
                runs.push((index, Run::read(file, summary, is_alone)?));
            }
            Ok(())
        };
        read().with_context(|| unreadable(file))?;
        ensure!(runs.len() > before, "{} has no run in it, as it was stopped before one began", file.path().display());
    }
    ensure!(!runs.is_empty(), "there is no results file to report on");
    Ok(runs)
}

impl Report {
    /// Just the summaries and verdicts, which are quick to read.
    pub fn outline(files: &mut [ResultsFile]) -> Result<Self> {
        Ok(Self { runs: runs_in(files)?.into_iter().map(|(_, run)| run).collect(), comparison: None })
    }

    pub fn of(files: &mut [ResultsFile], options: &Options) -> Result<Self> {
        let mut runs = runs_in(files)?;
        let of_file =
            |index| runs.iter().filter(|(own, _)| *own == index).map(|(_, run)| run.summary.clone()).collect();
        let summaries = (0..files.len()).map(of_file).collect();
        let comparison = (runs.len() > 1 || options.baseline.is_some())
            .then(|| Comparison::of_summaries(files, summaries, &[], options.baseline.as_deref()))
            .transpose()?;
        let is_brief = runs.len() > 3;
        let mut failures_first: Vec<_> = runs.iter_mut().collect();
        failures_first.sort_by_key(|(_, run)| run.verdict() != Verdict::Failed);
        for (index, run) in failures_first.into_iter().take(MOST_DETAILED) {
            let file = &mut files[*index];
            let detail = file.focus_as_current(run.summary.text("variant")).and_then(|()| match run.is_service {
                true => Service::read(file, is_brief).map(Detail::Service),
                false => Campaign::read(file, run, options, is_brief).map(Detail::Campaign),
            });
            run.detail = Some(detail.with_context(|| unreadable(file))?);
        }
        Ok(Self { runs: runs.into_iter().map(|(_, run)| run).collect(), comparison })
    }

    pub fn title(&self) -> String {
        let subjects: indexmap::IndexSet<_> = self.runs.iter().map(Run::subject).collect();
        crate::words::line(&Vec::from_iter(subjects).join(", "), 80)
    }

    pub fn is_of_service(&self) -> bool {
        self.runs[0].is_service
    }

    pub fn verdict(&self) -> Verdict {
        self.runs.iter().map(Run::verdict).min().unwrap_or(Verdict::Measured)
    }
}
