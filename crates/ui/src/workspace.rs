//! The directory that is served: its results files and its experiments. Their names are paths from it.

use anyhow::{Context, Result, ensure};
use report::{Report, Verdict};
use results::ResultsFile;
use std::collections::{HashMap, VecDeque};
use std::fs::{self, Metadata};
use std::path::{Component, Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

const DEEPEST: usize = 3;
const MOST_ENTRIES: usize = 20_000;
const NOT_SEARCHED: [&str; 2] = ["target", "node_modules"];

pub struct Workspace {
    pub root: PathBuf,
    /// With the time and size that each file had then.
    outlines: Mutex<Outlines>,
}

pub type Stamp = (SystemTime, u64);
type Outlines = HashMap<String, (Stamp, Result<Outline, String>)>;

#[derive(Clone)]
pub struct Outline {
    pub title: String,
    pub finding: String,
    pub verdict: Verdict,
}

#[derive(Default)]
pub struct Listing {
    /// The latest first.
    pub results: Vec<(String, Stamp)>,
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
        && input::read_text(name.as_ref(), testbed::MOST_MIB).is_ok_and(has_target)
}

impl Workspace {
    pub fn enter(directory: &Path) -> Result<Self> {
        std::env::set_current_dir(directory).with_context(|| format!("cannot enter {}", directory.display()))?;
        Ok(Self { root: std::env::current_dir()?, outlines: Mutex::default() })
    }

    /// Refuses a name that leads out of the directory, whether or not there is such a file.
    pub fn path<'a>(&self, name: &'a str) -> Result<&'a Path> {
        let path = Path::new(name);
        let is_plain = path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
        let nearest = path.ancestors().find(|above| above.symlink_metadata().is_ok());
        let is_inside = nearest.is_none_or(|above| above.canonicalize().is_ok_and(|real| real.starts_with(&self.root)));
        ensure!(is_plain && is_inside, "{name} is not inside {}; give a path from there", self.root.display());
        Ok(path)
    }

    pub fn experiment<'a>(&self, name: &'a str) -> Result<&'a Path> {
        ensure!(name.ends_with(".toml"), "the name of an experiment ends in .toml");
        self.path(name)
    }

    /// `None` if there is no such file.
    pub fn text_of(&self, name: &str) -> Result<Option<String>> {
        let path = self.experiment(name)?;
        let Ok(found) = fs::metadata(path) else { return Ok(None) };
        ensure!(found.is_file(), "{name} is no file");
        input::read_text(path, testbed::MOST_MIB).map(Some).with_context(|| format!("cannot read {name}"))
    }

    pub fn open(&self, name: &str) -> Result<ResultsFile> {
        ResultsFile::open(self.path(name)?)
    }

    fn outlines(&self) -> std::sync::MutexGuard<'_, Outlines> {
        self.outlines.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Nearest first, without hidden files and links.
    pub fn list(&self) -> Listing {
        let (mut listing, mut waiting, mut seen) = (Listing::default(), VecDeque::from([(String::new(), 0)]), 0);
        while let Some((directory, depth)) = waiting.pop_front().filter(|_| seen < MOST_ENTRIES) {
            for entry in fs::read_dir(self.root.join(&directory)).into_iter().flatten().flatten() {
                let (Ok(own), Ok(found)) = (entry.file_name().into_string(), entry.metadata()) else { continue };
                let name = format!("{directory}{own}");
                seen += 1;
                if own.starts_with('.') {
                } else if found.is_dir() {
                    waiting
                        .extend((depth < DEEPEST && !NOT_SEARCHED.contains(&&*own)).then(|| (name + "/", depth + 1)));
                } else if found.is_file() && is_experiment(&name, &found) {
                    listing.experiments.push(name);
                } else if found.is_file()
                    && (self.outlines().contains_key(&name) || ResultsFile::is_marked(name.as_ref()))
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
    pub fn outline(&self, name: &str, stamp: Stamp) -> Result<Outline, String> {
        if let Some((_, known)) = self.outlines().get(name).filter(|(then, _)| *then == stamp) {
            return known.clone();
        }
        let report =
            self.open(name).and_then(|file| Report::outline(&mut [file])).map_err(|error| format!("{error:#}"));
        let outline = report.map(|it| Outline { title: it.title(), finding: it.finding(), verdict: it.verdict() });
        self.outlines().insert(name.into(), (stamp, outline.clone()));
        outline
    }
}
