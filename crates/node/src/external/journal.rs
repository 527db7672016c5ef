//! The undo journal: a directory for each run, with a file for each change that has not been undone yet.
//!
//! An entry is synced to disk before its change is made. The directory is locked for as long as any process of the run
//! lives, so an unlocked one belongs to a run that was killed.

use super::undo::{ExternalNodeUndoAction, UndoOrder};
use anyhow::{Context, Result, ensure};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const EXTENSION: &str = "json";

/// One run's record on disk of the actions that undo its changes to external nodes.
#[derive(Clone)]
pub struct ExternalNodeUndoJournal {
    directory: PathBuf,
    /// The name of the node whose entries this handle reads and writes.
    node: String,
}

/// An entry of an undo journal in words, with the error if carrying it out failed.
pub struct UndoJournalEntryResult {
    pub description: String,
    pub error: Option<String>,
}

fn journal_root() -> PathBuf {
    PathBuf::from(std::env::var_os("FAULTLOAD_STATE_DIR").unwrap_or("/var/lib/faultload".into())).join("undo")
}

/// Locks the directory of all journals, so that no run is between making its journal and locking that. Returns `None`
/// if the directory does not exist.
fn lock_journal_root() -> Result<Option<File>> {
    let root = match File::open(journal_root()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened.with_context(|| format!("cannot read {}; use sudo", journal_root().display()))?,
    };
    // Journal entries are run as commands, so nobody else may be able to write them.
    let metadata = root.metadata()?;
    let user = nix::unistd::geteuid().as_raw();
    ensure!(
        metadata.uid() == user && metadata.mode() & 0o022 == 0,
        "others could write to {}",
        journal_root().display()
    );
    Ok(root.lock().map(|()| Some(root))?)
}

/// Locks and returns the journals whose runs have ended.
fn abandoned_journals() -> Result<Vec<(ExternalNodeUndoJournal, File)>> {
    let Some(_root_lock) = lock_journal_root()? else { return Ok(Vec::new()) };
    let take = |directory: PathBuf| {
        let lock = File::open(&directory).ok().filter(|lock| directory.is_dir() && lock.try_lock().is_ok())?;
        Some((ExternalNodeUndoJournal { directory, node: String::new() }, lock))
    };
    Ok(fs::read_dir(journal_root())?.flatten().filter_map(|entry| take(entry.path())).collect())
}

/// Whether a run that was killed has left changes that are not undone.
pub fn has_abandoned() -> Result<bool> {
    Ok(abandoned_journals()?.iter().any(|(journal, _)| !journal.files().is_empty()))
}

/// Lists the changes that killed runs have left, and undoes them if `should_apply` is set. `should_discard` drops the
/// entries that remain after that.
pub fn clean(should_apply: bool, should_discard: bool) -> Result<Vec<UndoJournalEntryResult>> {
    let mut all = Vec::new();
    for (journal, _lock) in abandoned_journals()? {
        all.extend(journal.replay(should_apply));
        if should_discard && journal.directory.exists() {
            fs::remove_dir_all(&journal.directory)?;
        }
    }
    Ok(all)
}

fn read_entry(path: &Path) -> Result<ExternalNodeUndoAction> {
    serde_json::from_slice(&fs::read(path)?).with_context(|| format!("cannot read {}", path.display()))
}

impl ExternalNodeUndoJournal {
    /// Makes the journal of a new run. The returned file holds the journal's lock.
    pub fn create() -> Result<(Self, File)> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(journal_root())?;
            let root_lock = lock_journal_root()?.context("it has gone")?;
            let directory =
                tempfile::Builder::new().prefix("run-").tempdir_in(std::path::absolute(journal_root())?)?.keep();
            let lock = File::open(&directory)?;
            lock.lock().and_then(|()| root_lock.sync_all())?;
            Ok::<_, anyhow::Error>((Self { directory, node: String::new() }, lock))
        };
        create().with_context(|| {
            format!("cannot keep an undo journal in {}; set FAULTLOAD_STATE_DIR", journal_root().display())
        })
    }

    /// Returns a handle to the same journal whose keys belong to `node`.
    pub fn for_node(&self, node: &str) -> Self {
        Self { node: node.into(), ..self.clone() }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.directory.join(format!("{}.{key}.{EXTENSION}", self.node))
    }

    pub fn contains(&self, key: &str) -> bool {
        self.path(key).exists()
    }

    /// Stores an action under `key`, atomically and durably, in place of any earlier one.
    pub fn write(&self, key: &str, undo: &ExternalNodeUndoAction) -> Result<()> {
        let write = || {
            let mut temporary = tempfile::NamedTempFile::new_in(&self.directory)?;
            temporary.write_all(&serde_json::to_vec(undo)?)?;
            temporary.as_file().sync_all()?;
            temporary.persist(self.path(key))?;
            File::open(&self.directory)?.sync_all()
        };
        write().context("cannot write the undo journal")
    }

    /// Drops the entry under `key`, if there is one, without carrying it out.
    pub fn remove(&self, key: &str) -> Result<()> {
        if self.contains(key) { Ok(fs::remove_file(self.path(key))?) } else { Ok(()) }
    }

    /// Carries out and removes the entry under `key`, if there is one.
    pub fn undo_entry(&self, key: &str) -> Result<()> {
        if self.contains(key) { read_entry(&self.path(key))?.apply().and_then(|()| self.remove(key)) } else { Ok(()) }
    }

    /// Lists the entries of all nodes. There are none if the watchdog has removed the directory.
    fn files(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        all.filter(|path| path.extension().is_some_and(|extension| extension == EXTENSION)).collect()
    }

    /// Lists the entries of all nodes, most urgent first, and carries them out if `should_apply` is set. An entry that
    /// fails stays in the journal, and does not hold up the others.
    pub fn replay(&self, should_apply: bool) -> Vec<UndoJournalEntryResult> {
        let mut entries: Vec<_> = self.files().into_iter().map(|path| (read_entry(&path), path)).collect();
        entries.sort_by_key(|(undo, path)| {
            let written = path.metadata().and_then(|metadata| metadata.modified()).ok();
            (undo.as_ref().ok().map(UndoOrder::from), std::cmp::Reverse(written))
        });
        let replay_entry = |(undo, path): (Result<ExternalNodeUndoAction>, PathBuf)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let node = name.split('.').next().unwrap_or_default();
            let what = format!(
                "{node}: {}",
                undo.as_ref().map_or("an unknown change".into(), ExternalNodeUndoAction::describe)
            );
            let done = undo.and_then(|undo| {
                if should_apply { undo.apply().and_then(|()| Ok(fs::remove_file(&path)?)) } else { Ok(()) }
            });
            UndoJournalEntryResult { description: what, error: done.err().map(|error| format!("{error:#}")) }
        };
        let all = entries.into_iter().map(replay_entry).collect();
        if should_apply && self.files().is_empty() {
            // An empty journal that cannot be removed does no harm.
            let _ = fs::remove_dir_all(&self.directory);
        }
        all
    }
}
