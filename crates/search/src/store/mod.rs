//! The directory of a search: its journal, its summary, and the files of each failure.

mod journal;

pub use journal::{Journal, JournalEntry, JournalEvent, StreamId};

use crate::planning::{Failure, Planner, Tally, UnfinishedFailure};
use crate::schedule::Schedule;
use crate::setup::SearchSetup;
use crate::summary::{
    FAILURE_PREFIX, FoundFailure, SUMMARY_FILE, SearchStatus, SearchSummary, distinct_failures, failure_file_name,
};
use crate::trial::RenderOptions;
use anyhow::{Context, Result, bail};
use report::{ReportOptions, ResultsReport, write_atomically};
use results::{NumberedResultsFiles, ResultsFile};
use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

const JOURNAL_FILE: &str = "search.jsonl";
const REPORT_FILE: &str = "report.html";
/// The subdirectory with the results of the failing runs that may be needed, and with the runs that are under way.
const RUNS_DIRECTORY: &str = ".runs";
const FAILURE_EXTENSIONS: [&str; 3] = ["toml", "db", "html"];

/// All on which the files of a failure depend.
#[derive(PartialEq)]
struct WrittenFailure {
    schedule: Schedule,
    /// The rate of reproduction, which is brought up to date only when it is final or the search ends.
    reproduction: Option<Tally>,
    has_results: bool,
}

/// The open directory of a search.
pub struct SearchDirectory {
    path: PathBuf,
    pub(crate) journal: Journal,
    /// For each failure, the state from which its files were written, if that is known.
    written: Vec<Option<WrittenFailure>>,
}

/// Returns a path in `faultload-results/` that no search has yet.
pub fn unused_directory(name: &str) -> PathBuf {
    let stem = NumberedResultsFiles::new(name.trim_start_matches('.'));
    let path = |number| Path::new(results::DEFAULT_DIRECTORY).join(format!("{}-search-{number}", stem.stem()));
    (1u32..).map(path).find(|path| !path.exists()).unwrap_or_default()
}

/// Whether a search would write a file of this name.
fn is_output(name: &str) -> bool {
    let of_failure = name.strip_prefix(FAILURE_PREFIX).and_then(|rest| rest.split_once('.'));
    [SUMMARY_FILE, REPORT_FILE, RUNS_DIRECTORY].contains(&name)
        || of_failure
            .is_some_and(|(number, extension)| number.parse::<u32>().is_ok() && FAILURE_EXTENSIONS.contains(&extension))
}

fn names_in(directory: &Path) -> Result<Vec<String>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// Removes a file or a directory, if it is there.
fn remove(path: &Path) -> Result<()> {
    match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Makes a file, which need not exist yet, readable only by its owner if it may get a password of the experiment.
fn restrict_if_secret(path: &Path, setup: &SearchSetup) -> Result<()> {
    if setup.has_written_secrets() {
        fs::File::options().append(true).create(true).open(path)?.set_permissions(fs::Permissions::from_mode(0o600))?;
    }
    Ok(())
}

impl SearchDirectory {
    /// Creates the directory, or takes up the search that it holds. With `overwrite`, that search is discarded.
    pub fn open(path: &Path, setup: &SearchSetup, overwrite: bool) -> Result<Self> {
        Self::open_unnamed(path, setup, overwrite).with_context(|| format!("cannot use {}", path.display()))
    }

    fn open_unnamed(path: &Path, setup: &SearchSetup, overwrite: bool) -> Result<Self> {
        fs::create_dir_all(path)?;
        let outputs: Vec<_> = names_in(path)?.into_iter().filter(|name| is_output(name)).collect();
        if let Some(name) = outputs.iter().find(|name| setup.file.is_same_file(&path.join(name))) {
            bail!("the search would replace {name}, which is its own experiment; choose another --out");
        }
        let has_journal = fs::metadata(path.join(JOURNAL_FILE)).is_ok_and(|journal| journal.len() > 0);
        if let Some(name) = outputs.first().filter(|_| !overwrite && !has_journal) {
            bail!("it has a {name} that the search would replace; choose another --out, or add --overwrite");
        }
        let journal = Journal::open(&path.join(JOURNAL_FILE), setup.identity(), overwrite)?;
        outputs.iter().filter(|_| overwrite).try_for_each(|name| remove(&path.join(name)))?;
        let mut directory = Self { path: path.into(), journal, written: Vec::new() };
        restrict_if_secret(&path.join(JOURNAL_FILE), setup)?;
        // The file of a failure that is fully shrunk is final, and the user may have edited it since.
        let planners = directory.planners();
        let written = distinct_failures(&planners).into_iter().zip(0..).map(|(found, index)| {
            let is_final = found.failure.shrinker.is_done() && directory.failure_path(index, "toml").exists();
            is_final.then(|| directory.state_of(&found, true))
        });
        directory.written = written.collect();
        fs::create_dir_all(directory.runs_directory())?;
        directory.remove_unneeded_results(true)?;
        Ok(directory)
    }

    pub(crate) fn runs_directory(&self) -> PathBuf {
        self.path.join(RUNS_DIRECTORY)
    }

    /// The place for the results file of a failing run.
    pub(crate) fn results_path(&self, StreamId { shard, attempt }: StreamId, run: u64) -> PathBuf {
        self.runs_directory().join(format!("{shard}-{attempt}-{run}.db"))
    }

    /// Removes the results that no failure needs. The directories of runs go too if no run can be under way.
    fn remove_unneeded_results(&self, is_idle: bool) -> Result<()> {
        let streams = self.journal.streams.iter();
        let needed: BTreeSet<_> = streams
            .flat_map(|(&id, stream)| stream.planner.failures.runs_to_keep().map(move |run| self.results_path(id, run)))
            .collect();
        let paths = names_in(&self.runs_directory())?.into_iter().map(|name| self.runs_directory().join(name));
        paths.filter(|path| !needed.contains(path) && (is_idle || path.is_file())).try_for_each(|path| remove(&path))
    }

    fn failure_path(&self, index: usize, extension: &str) -> PathBuf {
        self.path.join(failure_file_name(index + 1, extension))
    }

    fn planners(&self) -> Vec<(StreamId, &Planner)> {
        self.journal.streams.iter().map(|(&id, stream)| (id, &stream.planner)).collect()
    }

    /// The failures of a shard that no task has finished shrinking.
    pub(crate) fn unfinished_failures(&self, shard: u64) -> Vec<UnfinishedFailure> {
        let found = distinct_failures(&self.planners()).into_iter().filter(|found| found.origin.shard == shard);
        found.filter_map(|found| found.failure.unfinished()).collect()
    }

    /// The results of a run that shows a failure. A task that was lost has sent only those of the first, which also
    /// have to do for a task that has taken the failure over and has not seen it again.
    fn example_path(&self, found: &FoundFailure<StreamId>) -> Option<PathBuf> {
        let Failure { symptom, shrinker, .. } = found.failure;
        let of_shard = self.planners().into_iter().filter(|(id, _)| id.shard == found.origin.shard);
        let first_runs = of_shard.flat_map(|(id, planner)| {
            let is_same =
                |other: &&Failure| other.symptom == *symptom && other.shrinker.original() == shrinker.original();
            planner.failures.all.iter().filter(is_same).map(move |same| (id, same.shrinker.first_run()))
        });
        let runs = [(found.origin, shrinker.example().number)].into_iter().chain(first_runs);
        runs.map(|(stream, run)| self.results_path(stream, run)).find(|path| path.exists())
    }

    fn state_of(&self, found: &FoundFailure<StreamId>, has_ended: bool) -> WrittenFailure {
        let shrinker = &found.failure.shrinker;
        WrittenFailure {
            schedule: shrinker.best().clone(),
            reproduction: (has_ended || shrinker.is_done()).then(|| shrinker.reproduction()),
            has_results: self.results_path(found.origin, shrinker.example().number).exists(),
        }
    }

    /// Brings the summary and the failures' files up to date, and returns the summary.
    pub(crate) fn save(&mut self, setup: &SearchSetup, status: SearchStatus) -> Result<SearchSummary> {
        let has_ended = !matches!(status, SearchStatus::Running { .. });
        let planners = self.planners();
        let failures = distinct_failures(&planners);
        let lost_runs = self.journal.streams.values().map(|stream| stream.lost_runs).sum();
        let mut summary = SearchSummary::new(setup, &planners, &failures, status, lost_runs);
        let mut written = Vec::new();
        for (index, (found, described)) in failures.iter().zip(&mut summary.failures).enumerate() {
            let state = self.state_of(found, has_ended);
            if self.written.get(index).and_then(Option::as_ref) != Some(&state) {
                let heading = described.heading(state.reproduction.is_some());
                self.write_failure(index, setup, found, &heading, self.example_path(found))?;
            }
            described.has_report = self.failure_path(index, "html").exists();
            written.push(Some(state));
        }
        for index in written.len()..self.written.len() {
            FAILURE_EXTENSIONS.iter().try_for_each(|extension| remove(&self.failure_path(index, extension)))?;
        }
        self.written = written;
        write_atomically(&self.path.join(SUMMARY_FILE), &serde_json::to_vec_pretty(&summary)?)?;
        if has_ended {
            write_atomically(&self.path.join(REPORT_FILE), summary.html().as_bytes())?;
        }
        self.remove_unneeded_results(has_ended)?;
        Ok(summary)
    }

    fn write_failure(
        &self,
        index: usize,
        setup: &SearchSetup,
        found: &FoundFailure<StreamId>,
        heading: &str,
        results: Option<PathBuf>,
    ) -> Result<()> {
        let shrinker = &found.failure.shrinker;
        let options =
            RenderOptions { seed: shrinker.example().seed, heading: Some(heading), ..RenderOptions::default() };
        let text = setup.template.render(found.space, shrinker.best(), options);
        restrict_if_secret(&self.failure_path(index, "toml"), setup)?;
        write_atomically(&self.failure_path(index, "toml"), text.as_bytes())?;
        let Some(results) = results else {
            return ["db", "html"].iter().try_for_each(|extension| remove(&self.failure_path(index, extension)));
        };
        let copy = self.failure_path(index, "db");
        write_atomically(&copy, &fs::read(results)?)?;
        let report = ResultsReport::from_files(&mut [ResultsFile::open(&copy)?], &ReportOptions::default())?;
        write_atomically(&self.failure_path(index, "html"), report.html().as_bytes())
    }
}
