//! The undo journal: a directory for each run, with a file for each change that has not been put back yet.
//!
//! An entry is on the disk before its change is made. The directory is locked for as long as a process of the run lives.

use super::undo::{Undo, Urgency};
use anyhow::{Context, Result, ensure};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

const ENDING: &str = "json";

#[derive(Clone)]
pub struct Journal {
    directory: PathBuf,
    /// Whose entries these are.
    node: String,
}

/// An entry, and what came of carrying it out.
pub struct Leftover {
    pub what: String,
    pub error: Option<String>,
}

fn home() -> PathBuf {
    PathBuf::from(std::env::var_os("FAULTLOAD_STATE_DIR").unwrap_or("/var/lib/faultload".into())).join("undo")
}

/// Locked, so that no run is just between making its directory and locking that. `None` if there is none.
fn open_home() -> Result<Option<File>> {
    let home = match File::open(home()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened.with_context(|| format!("cannot read {}; use sudo", home().display()))?,
    };
    // What is written there is run.
    let (found, user) = (home.metadata()?, nix::unistd::geteuid().as_raw());
    ensure!(found.uid() == user && found.mode() & 0o022 == 0, "others could write to {}", self::home().display());
    Ok(home.lock().map(|()| Some(home))?)
}

/// Those whose runs have ended, each with its lock.
fn abandoned() -> Result<Vec<(Journal, File)>> {
    let Some(_turn) = open_home()? else { return Ok(Vec::new()) };
    let take = |directory: PathBuf| {
        let lock = File::open(&directory).ok().filter(|it| directory.is_dir() && it.try_lock().is_ok())?;
        Some((Journal { directory, node: String::new() }, lock))
    };
    Ok(fs::read_dir(home())?.flatten().filter_map(|entry| take(entry.path())).collect())
}

pub fn has_abandoned() -> Result<bool> {
    Ok(abandoned()?.iter().any(|(journal, _)| !journal.files().is_empty()))
}

/// Goes through what killed runs have left. Without `acts` it only lists that. `forgets` drops what cannot be undone.
pub fn clean(acts: bool, forgets: bool) -> Result<Vec<Leftover>> {
    let mut all = Vec::new();
    for (journal, _lock) in abandoned()? {
        all.extend(journal.replay(acts));
        if forgets && journal.directory.exists() {
            fs::remove_dir_all(&journal.directory)?;
        }
    }
    Ok(all)
}

fn read(path: &Path) -> Result<Undo> {
    serde_json::from_slice(&fs::read(path)?).with_context(|| format!("cannot read {}", path.display()))
}

impl Journal {
    /// With its lock.
    pub fn create() -> Result<(Self, File)> {
        let create = || {
            DirBuilder::new().recursive(true).mode(0o700).create(home())?;
            let turn = open_home()?.context("it has gone")?;
            let directory = tempfile::Builder::new().prefix("run-").tempdir_in(std::path::absolute(home())?)?.keep();
            let lock = File::open(&directory)?;
            lock.lock().and_then(|()| turn.sync_all())?;
            Ok::<_, anyhow::Error>((Self { directory, node: String::new() }, lock))
        };
        create()
            .with_context(|| format!("cannot keep an undo journal in {}; set FAULTLOAD_STATE_DIR", home().display()))
    }

    pub fn of(&self, node: &str) -> Self {
        Self { node: node.into(), ..self.clone() }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.directory.join(format!("{}.{key}.{ENDING}", self.node))
    }

    pub fn has(&self, key: &str) -> bool {
        self.path(key).exists()
    }

    pub fn write(&self, key: &str, undo: &Undo) -> Result<()> {
        let write = || {
            let mut draft = tempfile::NamedTempFile::new_in(&self.directory)?;
            draft.write_all(&serde_json::to_vec(undo)?)?;
            draft.as_file().sync_all()?;
            draft.persist(self.path(key))?;
            File::open(&self.directory)?.sync_all()
        };
        write().context("cannot write the undo journal")
    }

    pub fn forget(&self, key: &str) -> Result<()> {
        if self.has(key) { Ok(fs::remove_file(self.path(key))?) } else { Ok(()) }
    }

    /// Carries the entry out, if there is one.
    pub fn settle(&self, key: &str) -> Result<()> {
        if self.has(key) { read(&self.path(key))?.carry_out().and_then(|()| self.forget(key)) } else { Ok(()) }
    }

    fn files(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|entry| entry.path());
        all.filter(|path| path.extension().is_some_and(|it| it == ENDING)).collect()
    }

    /// Goes through the entries of all nodes. One that fails stays, and holds up no other.
    pub fn replay(&self, acts: bool) -> Vec<Leftover> {
        let mut entries: Vec<_> = self.files().into_iter().map(|path| (read(&path), path)).collect();
        entries.sort_by_key(|(undo, path)| {
            let written = path.metadata().and_then(|it| it.modified()).ok();
            (undo.as_ref().ok().map(Urgency::from), std::cmp::Reverse(written))
        });
        let settle = |(undo, path): (Result<Undo>, PathBuf)| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let node = name.split('.').next().unwrap_or_default();
            let what = format!("{node}: {}", undo.as_ref().map_or("an unknown change".into(), Undo::describe));
            let done =
                undo.and_then(
                    |undo| if acts { undo.carry_out().and_then(|()| Ok(fs::remove_file(&path)?)) } else { Ok(()) },
                );
            Leftover { what, error: done.err().map(|error| format!("{error:#}")) }
        };
        let all = entries.into_iter().map(settle).collect();
        if acts && self.files().is_empty() {
            // An empty one does no harm.
            let _ = fs::remove_dir_all(&self.directory);
        }
        all
    }
}
