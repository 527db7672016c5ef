//! The directory that is served: its results files and its experiments. Their names are paths from it.

use anyhow::{Context, Result, ensure};
use report::{ReportStatus, ResultsReport};
use results::ResultsFile;
use std::collections::{HashMap, VecDeque};
use std::fs::{self, Metadata};
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

const MAX_DEPTH: usize = 3;
const MAX_ENTRIES: usize = 20_000;
const SKIPPED_DIRECTORIES: [&str; 2] = ["target", "node_modules"];

pub struct ServedDirectory {
    pub root: PathBuf,
    /// With the time and size that each file had then.
    previews: Mutex<ReportPreviewCache>,
}

pub type FileMtimeAndSize = (SystemTime, u64);
type ReportPreviewCache = HashMap<String, (FileMtimeAndSize, Result<ReportPreview, String>)>;

#[derive(Clone)]
pub struct ReportPreview {
    pub title: String,
    pub headline: String,
    pub verdict: ReportStatus,
}

#[derive(Default)]
pub struct WorkspaceFileListing {
    /// The latest first.
    pub results: Vec<(String, FileMtimeAndSize)>,
    pub experiments: Vec<String>,
}

fn is_experiment(name: &str, found: &Metadata) -> bool {
    let has_target = |text: String| {
        text.parse::<toml::Table>().map_or_else(
            // One with a mistake in it is just the one to be edited.
            |_| ["[nodes", "[program", "[machine", "compose ="].iter().any(|table| text.contains(table)),
            |keys| ["nodes", "program", "machine", "compose"].iter().any(|key| keys.contains_key(*key)),
        )
    };
    name.ends_with(".toml")
        && found.is_file()
        && input::read_text(name.as_ref(), experiment::MAX_FILE_MIB).is_ok_and(has_target)
}

impl ServedDirectory {
    pub fn enter(directory: &Path) -> Result<Self> {
        std::env::set_current_dir(directory).with_context(|| format!("cannot enter {}", directory.display()))?;
        Ok(Self { root: std::env::current_dir()?, previews: Mutex::default() })
    }

    /// Refuses a name that leads out of the directory, whether or not there is such a file.
    pub fn checked_path<'a>(&self, name: &'a str) -> Result<&'a Path> {
        let path = Path::new(name);
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let nearest = path.ancestors().find(|above| above.symlink_metadata().is_ok());
        let is_inside = nearest.is_none_or(|above| above.canonicalize().is_ok_and(|real| real.starts_with(&self.root)));
        ensure!(is_plain && is_inside, "{name} is not inside {}; give a path from there", self.root.display());
        Ok(path)
    }

    pub fn experiment_path<'a>(&self, name: &'a str) -> Result<&'a Path> {
        ensure!(name.ends_with(".toml"), "the name of an experiment ends in .toml");
        self.checked_path(name)
    }

    /// `None` if there is no such file.
    pub fn read_experiment(&self, name: &str) -> Result<Option<String>> {
        let path = self.experiment_path(name)?;
        let Ok(found) = fs::metadata(path) else { return Ok(None) };
        ensure!(found.is_file(), "{name} is no file");
        input::read_text(path, experiment::MAX_FILE_MIB).map(Some).with_context(|| format!("cannot read {name}"))
    }

    pub fn open(&self, name: &str) -> Result<ResultsFile> {
        ResultsFile::open(self.checked_path(name)?)
    }

    fn previews(&self) -> std::sync::MutexGuard<'_, ReportPreviewCache> {
        self.previews.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nearest first, without hidden files and links.
    pub fn list(&self) -> WorkspaceFileListing {
        let (mut listing, mut waiting, mut seen) =
            (WorkspaceFileListing::default(), VecDeque::from([(String::new(), 0)]), 0);
        while let Some((directory, depth)) = waiting.pop_front().filter(|_| seen < MAX_ENTRIES) {
            for entry in fs::read_dir(self.root.join(&directory)).into_iter().flatten().flatten() {
                let (Ok(own), Ok(found)) = (entry.file_name().into_string(), entry.metadata()) else { continue };
                let name = format!("{directory}{own}");
                seen += 1;
                if own.starts_with('.') {
                } else if found.is_dir() {
                    waiting.extend(
                        (depth < MAX_DEPTH && !SKIPPED_DIRECTORIES.contains(&&*own)).then(|| (name + "/", depth + 1)),
                    );
                } else if found.is_file() && is_experiment(&name, &found) {
                    listing.experiments.push(name);
                } else if found.is_file()
                    && (self.previews().contains_key(&name) || ResultsFile::is_results_file(name.as_ref()))
                {
                    listing.results.push((name, (found.modified().unwrap_or(SystemTime::UNIX_EPOCH), found.len())));
                }
            }
        }
        listing.results.sort_by_key(|result| std::cmp::Reverse(result.1));
        listing.experiments.sort();
        listing
    }

    /// Or why there is none.
    pub fn preview(&self, name: &str, stamp: FileMtimeAndSize) -> Result<ReportPreview, String> {
        if let Some((_, known)) = self.previews().get(name).filter(|(then, _)| *then == stamp) {
            return known.clone();
        }
        let report = self
            .open(name)
            .and_then(|file| ResultsReport::summaries_only(&mut [file]))
            .map_err(|error| format!("{error:#}"));
        let preview =
            report.map(|it| ReportPreview { title: it.title(), headline: it.headline(), verdict: it.verdict() });
        self.previews().insert(name.into(), (stamp, preview.clone()));
        preview
    }
}
