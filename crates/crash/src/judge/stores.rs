//! Judges SQLite databases and git repositories by their content, as the next program to open them would find it.

use super::history::{PlaceInHistory, StoreHistory};
use super::{CrashHarm, CrashProblem, digest_of};
use crate::recorded_run::changed_file;
use crate::states::{RecordedRunStates, absolute_path, tree_path};
use anyhow::Result;
use disk::{DiskOperation, DiskTree, TreeEntry};
use outcome::{ContentJudgedStores, DataStoreAssessment, DataStoreCondition, DataStoreReading};
use rustc_hash::FxHashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// One database or repository that the run writes to.
struct CrashedStore {
    path: PathBuf,
    /// The fingerprints of a database's content at its commits. A repository has none, as git's own rules judge it.
    commits: Option<StoreHistory<u64>>,
}

/// The judge of the databases and repositories of one recorded run.
pub struct CrashedStoreJudge {
    pub known: ContentJudgedStores,
    stores: Vec<CrashedStore>,
    /// The reader, if there are stores.
    reader: Option<CrashedStoreReader>,
}

/// The verdict on the stores in one crash state.
#[derive(Default)]
pub struct CrashedStoresVerdict {
    pub problems: Vec<CrashProblem>,
    /// The stores that the run changes, and that still have their old content.
    pub unchanged: Vec<PathBuf>,
}

/// Whether a file in a store can bear on its content. Many states differ only in the others.
fn bears_on_content(entry: &TreeEntry) -> bool {
    let name = entry.path.file_name().unwrap_or_default().to_string_lossy();
    !(name.starts_with("tmp_") || name.ends_with(".lock") || name.ends_with("-shm") || name == "COMMIT_EDITMSG")
}

/// Lists the points at which a database may have committed. With a journal or a log, SQLite recovers from a kill at any
/// point, and commits by changing that file. Without either, only a sync shows a commit.
fn commit_points<'a>(states: &'a RecordedRunStates, shown_path: &'a str) -> impl Iterator<Item = (usize, bool)> + 'a {
    let is_commit = move |&index: &usize| {
        let operation = states.run.operation(index);
        match states.run.calls[index].path().strip_prefix(shown_path) {
            Some("") => matches!(operation, DiskOperation::Sync(_)),
            Some("-wal") => changed_file(operation).is_some(),
            Some("-journal") => {
                matches!(
                    operation,
                    DiskOperation::Remove { .. }
                        | DiskOperation::Truncate { .. }
                        | DiskOperation::Write { offset: 0, .. }
                )
            }
            _ => false,
        }
    };
    (0..states.run.end()).filter(is_commit).map(|index| (index + 1, false))
}

/// Reads stores in crash states.
struct CrashedStoreReader {
    /// What has been read, by the digest of the store's files.
    readings: FxHashMap<(PathBuf, u128), Rc<DataStoreReading>>,
    /// A sandbox in which each database is laid out in turn, since making one for each state would take most of the time.
    scratch: SandboxedRunFiles,
}

impl CrashedStoreReader {
    /// Reads a store in a state, unless it has been read in a state with the same files.
    fn read(
        &mut self,
        known: &ContentJudgedStores,
        store: (&Path, bool),
        states: &RecordedRunStates,
        launcher: &ProgramLauncher,
        tree: &DiskTree,
    ) -> Result<Rc<DataStoreReading>> {
        let (path, is_database) = store;
        let start = tree_path(path).as_os_str().as_encoded_bytes();
        let is_own = |entry: &&TreeEntry| {
            entry.path.as_os_str().as_encoded_bytes().starts_with(start)
                && bears_on_content(entry)
                && known.store_of(&absolute_path(entry)) == Some(path)
        };
        let own: Vec<_> = tree.entries.iter().filter(is_own).collect();
        let key = (path.to_owned(), digest_of(own.iter().copied()));
        if let Some(reading) = self.readings.get(&key) {
            return Ok(reading.clone());
        }
        let reading = Rc::new(if is_database {
            let names = outcome::database_files(path);
            states.replace_files(&self.scratch.tree, &names, &own)?;
            known.read_store(launcher, &self.scratch, path)?
        } else {
            known.read_store(launcher, &states.sandbox_with(launcher, tree, 0)?, path)?
        });
        self.readings.insert(key, reading.clone());
        Ok(reading)
    }
}

impl CrashedStoreJudge {
    /// `scratch` has the files that the run leaves.
    pub fn new(
        states: &RecordedRunStates,
        known: ContentJudgedStores,
        scratch: SandboxedRunFiles,
        name: &dyn Fn(&Path) -> String,
    ) -> Self {
        let store = |(path, is_database): (&Path, bool)| CrashedStore {
            path: path.into(),
            commits: is_database
                .then(|| StoreHistory::new(commit_points(states, &name(tree_path(path))), states.run.end())),
        };
        let reader = (!known.is_empty()).then(|| CrashedStoreReader { readings: FxHashMap::default(), scratch });
        Self { stores: known.paths().map(store).collect(), known, reader }
    }

    pub fn judge(
        &mut self,
        states: &mut RecordedRunStates,
        launcher: &ProgramLauncher,
        tree: &DiskTree,
        crash_point: usize,
        name: &dyn Fn(&Path) -> String,
    ) -> Result<CrashedStoresVerdict> {
        let mut verdict = CrashedStoresVerdict::default();
        let has_exited = crash_point == states.run.end();
        let Some(reader) = &mut self.reader else { return Ok(verdict) };
        for CrashedStore { path, commits } in &mut self.stores {
            let store = (&**path, commits.is_some());
            let reading = reader.read(&self.known, store, states, launcher, tree)?;
            let DataStoreAssessment { condition, description } = &reading.assessment;
            let subject = tree_path(path).to_owned();
            let place = match (commits, reading.fingerprint) {
                (Some(commits), Some(fingerprint)) if *condition > DataStoreCondition::Recoverable => commits.place(
                    crash_point,
                    |&committed| committed == fingerprint,
                    |point| {
                        let tree = states.model.tree_after(point)?;
                        Ok(reader.read(&self.known, store, states, launcher, &tree)?.fingerprint)
                    },
                )?,
                _ => PlaceInHistory::Unknown,
            };
            let (harm, description) = match (condition, place) {
                (DataStoreCondition::Expected, _) | (_, PlaceInHistory::Current) => continue,
                (_, PlaceInHistory::OlderThan(_)) => (CrashHarm::NotDurable, "lacks its last commits"),
                (DataStoreCondition::Recoverable, _) => {
                    verdict.unchanged.push(subject.clone());
                    if !has_exited {
                        continue;
                    }
                    (CrashHarm::NotDurable, description.as_str())
                }
                (DataStoreCondition::Incomplete, _) => (CrashHarm::Partial, description.as_str()),
                (DataStoreCondition::Destroyed, _) => (CrashHarm::Lost, description.as_str()),
            };
            verdict.problems.push(CrashProblem {
                harm,
                description: format!("{} {description}", name(&subject)),
                subject,
            });
        }
        Ok(verdict)
    }
}
