//! The directory that the web page serves, with its results files and experiments.
//!
//! A file's name is its path relative to that directory. No name may lead outside it.

use anyhow::{Context, Result, ensure};
use report::ResultsReport;
use results::{ResultsFile, VerdictStatus};
use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::fs::{self, Metadata};
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

const MAX_DEPTH: usize = 3;
const MAX_ENTRIES: usize = 20_000;
const SKIPPED_DIRECTORIES: [&str; 2] = ["target", "node_modules"];

/// The top-level keys of which an experiment file has at least one.
const TARGET_KEYS: [&str; 4] = ["nodes", "program", "machine", "compose"];
/// The text by which an experiment file is recognised if it does not parse as TOML.
const TARGET_SPELLINGS: [&str; 4] = ["[nodes", "[program", "[machine", "compose ="];

/// The directory whose experiments and results files the web page serves.
pub struct WebUiWorkspace {
    pub root: PathBuf,
    /// The preview of each results file that has been read, by the file's name.
    previews: Mutex<HashMap<String, CachedReportPreview>>,
}

/// A file's modification time and size, which together show whether it has changed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileStamp {
    pub modified: SystemTime,
    size: u64,
}

/// A results file's preview, or the reason why it has none, valid for as long as the file keeps its stamp.
struct CachedReportPreview {
    stamp: FileStamp,
    preview: Result<ReportPreview, String>,
}

/// The title, headline and verdict of a results file, as the list of runs shows them.
#[derive(Clone)]
pub struct ReportPreview {
    pub title: String,
    pub headline: String,
    pub verdict: VerdictStatus,
    pub is_service: bool,
}

/// A results file that was found in the served directory.
pub struct ListedResultsFile {
    pub name: String,
    pub stamp: FileStamp,
}

/// The results files and experiment files that were found in the served directory.
#[derive(Default)]
pub struct WorkspaceFileListing {
    /// The results files, the most recently changed first.
    pub results: Vec<ListedResultsFile>,
    pub experiments: Vec<String>,
}

fn is_experiment(name: &str) -> bool {
    let has_target = |text: String| match text.parse::<toml::Table>() {
        Ok(keys) => TARGET_KEYS.iter().any(|key| keys.contains_key(*key)),
        // An experiment with a syntax error is listed too, since that is the one that needs editing.
        Err(_) => TARGET_SPELLINGS.iter().any(|spelling| text.contains(spelling)),
    };
    name.ends_with(".toml") && input::read_text(name.as_ref(), experiment::MAX_FILE_MIB).is_ok_and(has_target)
}

impl WebUiWorkspace {
    /// Makes `directory` the working directory of the process, and serves it.
    pub fn enter(directory: &Path) -> Result<Self> {
        std::env::set_current_dir(directory).with_context(|| format!("cannot enter {}", directory.display()))?;
        Ok(Self { root: std::env::current_dir()?, previews: Mutex::default() })
    }

    /// Turns a file's name into a path. A name that leads out of the served directory is refused, whether or not the
    /// file exists.
    pub fn checked_path<'a>(&self, name: &'a str) -> Result<&'a Path> {
        let path = Path::new(name);
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let existing = path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok());
        let is_inside =
            existing.is_none_or(|ancestor| ancestor.canonicalize().is_ok_and(|real| real.starts_with(&self.root)));
        ensure!(is_plain && is_inside, "{name} is not inside {}; give a path from there", self.root.display());
        Ok(path)
    }

    /// Turns an experiment's name into a path, which must end in `.toml` and stay inside the served directory.
    pub fn experiment_path<'a>(&self, name: &'a str) -> Result<&'a Path> {
        ensure!(name.ends_with(".toml"), "the name of an experiment ends in .toml");
        self.checked_path(name)
    }

    /// Returns the text of an experiment file, or `None` if there is no such file.
    pub fn read_experiment(&self, name: &str) -> Result<Option<String>> {
        let path = self.experiment_path(name)?;
        let Ok(metadata) = fs::metadata(path) else { return Ok(None) };
        ensure!(metadata.is_file(), "{name} is no file");
        input::read_text(path, experiment::MAX_FILE_MIB).map(Some).with_context(|| format!("cannot read {name}"))
    }

    pub fn open(&self, name: &str) -> Result<ResultsFile> {
        ResultsFile::open(self.checked_path(name)?)
    }

    fn previews(&self) -> MutexGuard<'_, HashMap<String, CachedReportPreview>> {
        self.previews.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Searches the directory breadth first. Hidden files, symbolic links and unreadable entries are skipped.
    pub fn list(&self) -> WorkspaceFileListing {
        let mut listing = WorkspaceFileListing::default();
        let mut pending = VecDeque::from([(String::new(), 0)]);
        let mut entries_seen = 0;
        while entries_seen < MAX_ENTRIES
            && let Some((directory, depth)) = pending.pop_front()
        {
            let Ok(entries) = fs::read_dir(self.root.join(&directory)) else { continue };
            for entry in entries.flatten() {
                let (Ok(file_name), Ok(metadata)) = (entry.file_name().into_string(), entry.metadata()) else {
                    continue;
                };
                entries_seen += 1;
                if file_name.starts_with('.') {
                    continue;
                }
                let name = format!("{directory}{file_name}");
                if metadata.is_file() {
                    self.add_to_listing(&mut listing, name, &metadata);
                } else if metadata.is_dir() && depth < MAX_DEPTH && !SKIPPED_DIRECTORIES.contains(&&*file_name) {
                    pending.push_back((name + "/", depth + 1));
                }
            }
        }
        listing.results.sort_by_key(|file| Reverse(file.stamp));
        listing.experiments.sort();
        listing
    }

    fn add_to_listing(&self, listing: &mut WorkspaceFileListing, name: String, metadata: &Metadata) {
        if is_experiment(&name) {
            listing.experiments.push(name);
        } else if self.previews().contains_key(&name) || ResultsFile::is_results_file(name.as_ref()) {
            let modified = metadata.modified().unwrap_or(SystemTime::UNIX_EPOCH);
            listing.results.push(ListedResultsFile { name, stamp: FileStamp { modified, size: metadata.len() } });
        }
    }

    /// Returns the preview of a results file, or the reason why the file cannot be read. The answer is cached until
    /// the file changes.
    pub fn preview(&self, file: &ListedResultsFile) -> Result<ReportPreview, String> {
        if let Some(cached) = self.previews().get(&file.name).filter(|cached| cached.stamp == file.stamp) {
            return cached.preview.clone();
        }
        let preview = self.read_preview(&file.name).map_err(|error| format!("{error:#}"));
        self.previews().insert(file.name.clone(), CachedReportPreview { stamp: file.stamp, preview: preview.clone() });
        preview
    }

    fn read_preview(&self, name: &str) -> Result<ReportPreview> {
        let report = ResultsReport::summaries_only(&mut [self.open(name)?])?;
        Ok(ReportPreview {
            title: report.title(),
            headline: report.headline(),
            verdict: report.verdict(),
            is_service: report.is_service(),
        })
    }
}
