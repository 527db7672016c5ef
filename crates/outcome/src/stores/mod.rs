//! Data that is judged by its content and not by its bytes: SQLite databases, git repositories, and whatever the
//! command of `--state` prints.
//!
//! Such a store can hold the same data in many ways, and recovers from a half-finished change when it is next opened.
//! Its content is read from a copy of the run's files, so that the recovery changes nothing else.

mod condition;
mod git;
mod sqlite;
mod state_command;

pub use condition::{DataStoreAssessment, DataStoreCondition};
pub use sqlite::database_files;
pub use state_command::{DataStateCommand, ensure_state_is_usable, state_difference};

use super::comparison::OutputComparator;
use anyhow::Result;
use git::GitRepositoryContent;
use sandbox::{ComparableFileState, FileChanges};
use sqlite::SqliteDatabaseContent;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

pub const BLIND_STATE_NOTE: &str =
    "The output of --state is the same before and after the golden run, so it cannot show a lost change.";

/// What a database or a repository holds in one set of files.
pub struct DataStoreReading {
    pub assessment: DataStoreAssessment,
    /// For a sound database, a number that only the same content has.
    pub fingerprint: Option<u64>,
}

/// The content of a database or a repository before and after the golden run.
enum GoldenStoreContent {
    Sqlite { old: SqliteDatabaseContent, new: SqliteDatabaseContent },
    Git { old: GitRepositoryContent, new: GitRepositoryContent },
}

/// A database or a repository that the golden run writes to.
struct RecognizedDataStore {
    content: GoldenStoreContent,
    /// Whether the store was there before the run. If it was not, a run that fails has destroyed nothing in it.
    existed: bool,
}

/// The data stores that a program writes to, with their content before and after the golden run.
#[derive(Default)]
pub struct ContentJudgedStores {
    /// The databases and repositories by their paths. There are none if `state` stands for all files.
    stores: BTreeMap<PathBuf, RecognizedDataStore>,
    state: Option<DataStateCommand>,
    timeout: Duration,
    /// Caveats for the user, such as that a store cannot be read and is compared byte for byte.
    pub notes: Vec<String>,
}

impl ContentJudgedStores {
    /// Lets the command of `--state` stand for all files.
    pub fn from_state_command(state: DataStateCommand, comparator: &OutputComparator) -> Result<Self> {
        let notes = Vec::from_iter((!state.sees_golden_change(comparator)?).then(|| BLIND_STATE_NOTE.into()));
        Ok(Self { state: Some(state), notes, ..Self::default() })
    }

    /// Finds the databases and repositories among the paths that the golden run wrote to, and reads their content.
    pub fn discover(
        launcher: &ProgramLauncher,
        golden: &SandboxedRunFiles,
        written: &BTreeSet<&Path>,
        timeout: Duration,
    ) -> Result<Self> {
        let mut found = Self { timeout, ..Self::default() };
        let after_golden = |path: &Path| golden.tree.outer_path(path);
        let mut databases: BTreeSet<_> = written.iter().map(|path| sqlite::database_of(path)).collect();
        databases.retain(|path| sqlite::is_database(&after_golden(path)));
        let mut repositories: BTreeSet<_> = written.iter().flat_map(|path| path.ancestors()).collect();
        repositories.retain(|path| git::is_repository(&after_golden(path)));
        if databases.is_empty() && repositories.is_empty() {
            return Ok(found);
        }
        let (before, after) = (SandboxedRunFiles::new(launcher.new_tree()?)?, golden.copy(true)?);
        for path in databases {
            let existed = sqlite::is_database(&before.tree.outer_path(path));
            let read = |files: &SandboxedRunFiles| SqliteDatabaseContent::read(&files.tree.outer_path(path));
            let content = read(&before).and_then(|old| Ok(GoldenStoreContent::Sqlite { old, new: read(&after)? }));
            found.add(path, existed, content.map_err(|error| format!("SQLite cannot read it: {error}")));
        }
        for path in repositories {
            let existed = git::is_repository(&before.tree.outer_path(path));
            let read = |files| GitRepositoryContent::read(launcher, files, path, timeout);
            let old = if existed { read(&before)? } else { Ok(GitRepositoryContent::default()) };
            let new = read(&after)?;
            found.add(path, existed, old.and_then(|old| Ok(GoldenStoreContent::Git { old, new: new? })));
        }
        Ok(found)
    }

    fn add(&mut self, path: &Path, existed: bool, content: Result<GoldenStoreContent, String>) {
        match content {
            Ok(content) => drop(self.stores.insert(path.into(), RecognizedDataStore { content, existed })),
            Err(reason) => self.notes.push(format!("{} is compared byte for byte, as {reason}.", path.display())),
        }
    }

    /// Returns the path of the database or the repository that a file is a part of.
    pub fn store_of<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let content_at = |store: &Path| self.stores.get(store).map(|store| &store.content);
        let database = sqlite::database_of(path);
        if let Some(GoldenStoreContent::Sqlite { .. }) = content_at(database) {
            return Some(database);
        }
        let repository = path.ancestors().find(|up| matches!(content_at(up), Some(GoldenStoreContent::Git { .. })))?;
        git::is_managed_file(path.strip_prefix(repository).ok()?).then_some(repository)
    }

    /// Lists the paths of the stores, each with whether it is a database.
    pub fn paths(&self) -> impl Iterator<Item = (&Path, bool)> {
        self.stores.iter().map(|(path, store)| (&**path, matches!(store.content, GoldenStoreContent::Sqlite { .. })))
    }

    pub fn is_empty(&self) -> bool {
        self.state.is_none() && self.stores.is_empty()
    }

    /// Whether the file at `path` is judged as a part of a store, so that its bytes do not matter.
    pub fn covers(&self, path: &Path) -> bool {
        self.state.is_some() || (!self.stores.is_empty() && self.store_of(path).is_some())
    }

    /// Whether the permissions of a file that is judged as a part of a store still matter. Those of a journal and of a
    /// repository's files are the store's own affair.
    pub fn does_mode_matter(&self, path: &Path) -> bool {
        let content = self.stores.get(path).map(|store| &store.content);
        self.state.is_some() || matches!(content, Some(GoldenStoreContent::Sqlite { .. }))
    }

    /// Whether a file's state before the run is one that a repository has a copy of. `is_complete` says that the
    /// repository has its new content.
    pub fn can_restore(&self, path: &Path, before: &ComparableFileState, is_complete: bool) -> bool {
        let is_kept_in = |working_tree: &Path| {
            let GoldenStoreContent::Git { old, new, .. } = &self.stores.get(&working_tree.join(".git"))?.content else {
                return None;
            };
            let (relative, content) = (path.strip_prefix(working_tree).ok()?, fs::read(before.content()?).ok()?);
            Some(old.can_restore(relative, &content) || (is_complete && new.can_restore(relative, &content)))
        };
        !self.stores.is_empty() && path.ancestors().find_map(is_kept_in).unwrap_or(false)
    }

    /// The path at which the repository around a real file would store that file's content as a loose object.
    pub fn loose_object_path(&self, path: &Path) -> Option<PathBuf> {
        let repository =
            path.ancestors().map(|directory| directory.join(".git")).find(|it| self.stores.contains_key(it))?;
        let name = git::blob_name(&fs::read(path).ok()?);
        Some(repository.join("objects").join(&name[..2]).join(&name[2..]))
    }

    /// Judges each store that has a file among `differing`, the paths at which a run's files differ from the golden
    /// run's. Those that hold the expected content are left out, and each description begins with the store's name.
    pub fn assess(
        &self,
        launcher: &ProgramLauncher,
        files: &SandboxedRunFiles,
        differing: &[&Path],
        comparator: &OutputComparator,
    ) -> Result<Vec<DataStoreAssessment>> {
        let mut assessments = Vec::new();
        let mut add = |name: &Path, DataStoreAssessment { condition, description }| {
            if condition != DataStoreCondition::Expected {
                assessments.push(DataStoreAssessment::new(condition, format!("{} {description}", name.display())));
            }
        };
        if let Some(state) = self.state.as_ref().filter(|_| !differing.is_empty() || launcher.server.is_some()) {
            add(Path::new("--state"), state.assess(launcher, files, comparator)?);
        }
        let paths: BTreeSet<_> = differing.iter().filter_map(|path| self.store_of(path)).collect();
        if !paths.is_empty() {
            let scratch = files.copy(true)?;
            for path in paths {
                add(comparator.ignored.relative(path), self.read_store(launcher, &scratch, path)?.assessment);
            }
        }
        Ok(assessments)
    }

    /// Reads and judges the store at `path` in files that its recovery may change.
    pub fn read_store(
        &self,
        launcher: &ProgramLauncher,
        scratch: &SandboxedRunFiles,
        path: &Path,
    ) -> Result<DataStoreReading> {
        let (store, mut fingerprint) = (&self.stores[path], None);
        let outer_path = scratch.tree.outer_path(path);
        let assessment = match &store.content {
            // A link in the run's files would lead out of its tree.
            _ if !scratch.tree.resolve(path).is_ok_and(|resolved| resolved == path) => Err("is missing".into()),
            GoldenStoreContent::Sqlite { old, new } => SqliteDatabaseContent::read(&outer_path)
                .inspect(|actual| fingerprint = actual.fingerprint(old, new))
                .map(|actual| actual.assess(old, new))
                .map_err(|error| format!("is corrupt: {error}")),
            GoldenStoreContent::Git { old, new } => GitRepositoryContent::read(launcher, scratch, path, self.timeout)?
                .map(|actual| actual.assess(old, new))
                .map_err(|reason| format!("is corrupt, as {reason}")),
        };
        let mut assessment =
            assessment.unwrap_or_else(|problem| DataStoreAssessment::new(DataStoreCondition::Destroyed, problem));
        if !store.existed {
            assessment.condition = assessment.condition.min(DataStoreCondition::Recoverable);
        }
        Ok(DataStoreReading { assessment, fingerprint })
    }

    /// Whether the golden run changes the content of a git repository.
    pub fn has_changed_repository(&self) -> bool {
        self.stores.values().any(|store| matches!(&store.content, GoldenStoreContent::Git { old, new } if old != new))
    }

    /// Whether the golden run changes any store.
    pub fn is_changed_by(&self, golden: &FileChanges) -> bool {
        golden.keys().any(|path| self.covers(path))
    }
}
