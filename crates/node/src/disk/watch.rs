//! Counts a disk's file operations, and finds those that a trigger waits for.

use anyhow::Result;
use models::PathGlobs;
use results::service::{DiskOperationCount, DiskOperationKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// The most pairs of an operation and a glob that are counted on one disk.
const MAX_COUNTS: usize = 200;
/// The number of characters that `mkstemp` makes up.
const RANDOM_SUFFIX_LENGTH: usize = 6;

/// The file operation that a trigger waits for.
#[derive(Clone, Serialize, Deserialize)]
pub struct DiskWatchSpec {
    pub operation: DiskOperationKind,
    /// Glob patterns for the files. An empty list means all files.
    pub paths: Vec<String>,
    /// How many operations of any kind after the matching one is the one that is held.
    pub operations_later: u32,
    /// The longest time for which the operation is held, if nothing releases it sooner.
    pub max_hold: Duration,
}

struct DiskWatch {
    spec: DiskWatchSpec,
    paths: PathGlobs,
    /// The number of operations since the one that has matched, once one has.
    since_match: Option<u32>,
}

/// The watches and the counts of one disk.
pub struct DiskWatches {
    directory: PathBuf,
    /// The watches that have not matched yet, by their id.
    waiting: BTreeMap<u64, DiskWatch>,
    /// The ids of the watches that hold an operation now.
    holding: Vec<u64>,
    /// Whether the held operation is to be given up, because its process has been killed.
    is_aborted: bool,
    /// The socket on which the node agent is sent the id of each watch that has matched.
    matches: UnixStream,
    /// When the counting began, if it has.
    counting_since: Option<Instant>,
    counts: BTreeMap<(DiskOperationKind, String), DiskOperationCount>,
}

/// Makes a glob that matches a path and its like. Each run of letters and digits that has a digit becomes `*`, as do a
/// random suffix from `mkstemp` and any character that is special in a glob or in an experiment file.
fn glob_for_like_paths(path: &Path) -> String {
    let mut glob = String::new();
    let letters: Vec<_> = path.to_string_lossy().chars().collect();
    let mut end = 0;
    for run in letters.chunk_by(|one, next| one.is_ascii_alphanumeric() && next.is_ascii_alphanumeric()) {
        end += run.len();
        let has_mixed_case = run.iter().any(char::is_ascii_lowercase) && run.iter().any(char::is_ascii_uppercase);
        let follows_name = letters[..end - run.len()].last().is_some_and(|&before| before != '/');
        let is_random_suffix =
            end == letters.len() && run.len() == RANDOM_SUFFIX_LENGTH && has_mixed_case && follows_name;
        if !is_random_suffix && run.iter().all(|&letter| letter.is_ascii_alphabetic() || "/._-".contains(letter)) {
            glob.extend(run);
        } else if !glob.ends_with('*') {
            glob.push('*');
        }
    }
    glob
}

impl DiskWatches {
    pub fn new(directory: &Path, matches: UnixStream) -> Self {
        Self {
            directory: directory.into(),
            waiting: BTreeMap::new(),
            holding: Vec::new(),
            is_aborted: false,
            matches,
            counting_since: None,
            counts: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, id: u64, spec: DiskWatchSpec) -> Result<()> {
        let paths = PathGlobs::new("disk_path", &spec.paths, &self.directory)?;
        self.waiting.insert(id, DiskWatch { spec, paths, since_match: None });
        Ok(())
    }

    /// Ends a watch, which lets the operation that it holds go on.
    pub fn remove(&mut self, id: u64) {
        self.waiting.remove(&id);
        self.holding.retain(|&holder| holder != id);
    }

    /// Gives up the operation that is held now, if any.
    pub fn abort_held(&mut self) {
        self.is_aborted |= self.is_holding();
        self.holding.clear();
    }

    pub fn is_holding(&self) -> bool {
        !self.holding.is_empty()
    }

    /// Ends the hold of an operation, and returns whether the operation has been aborted.
    pub fn finish_hold(&mut self) -> bool {
        self.holding.clear();
        std::mem::take(&mut self.is_aborted)
    }

    pub fn start_counting(&mut self) {
        self.counting_since = Some(Instant::now());
    }

    /// The counts so far. Their times are from the start of the counting.
    pub fn counts(&self) -> Vec<DiskOperationCount> {
        self.counts.values().cloned().collect()
    }

    /// Takes note of an operation, and returns the longest time to hold it if a watch matches. `path` gives the file's
    /// path within the disk. Writes are too many to count.
    pub fn observe(&mut self, operation: DiskOperationKind, path: impl FnOnce() -> PathBuf) -> Option<Duration> {
        let counting_since = self.counting_since.filter(|_| operation != DiskOperationKind::Write);
        if counting_since.is_none() && self.waiting.is_empty() {
            return None;
        }
        let path = path();
        if let Some(since) = counting_since {
            self.count(operation, glob_for_like_paths(&path), since);
        }
        let path = self.directory.join(path);
        let is_due = |_: &u64, watch: &mut DiskWatch| {
            let is_match =
                || watch.spec.operation == operation && (watch.paths.is_empty() || watch.paths.matches(&path));
            watch.since_match = watch.since_match.map(|count| count + 1).or_else(|| is_match().then_some(0));
            watch.since_match == Some(watch.spec.operations_later)
        };
        let mut max_hold = None;
        for (id, watch) in self.waiting.extract_if(.., is_due) {
            // Sending fails only if the agent has ended, and its host with it.
            let _ = channel::send(&self.matches, &id);
            self.holding.push(id);
            max_hold = max_hold.max(Some(watch.spec.max_hold));
        }
        max_hold
    }

    fn count(&mut self, operation: DiskOperationKind, glob: String, since: Instant) {
        let path = if glob.is_empty() { ".".into() } else { glob };
        let key = (operation, path.clone());
        if self.counts.len() < MAX_COUNTS || self.counts.contains_key(&key) {
            let first = || DiskOperationCount { operation, path, count: 0, first_s: since.elapsed().as_secs_f64() };
            self.counts.entry(key).or_insert_with(first).count += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_stands_for_the_numbers_in_a_path_and_still_matches_it() {
        for (path, glob) in [
            ("wal/0000000000000000-00000000000000ab.wal", "wal/*-*.wal"),
            ("base/5/16384_fsm", "base/*/*_fsm"),
            ("temp-417.rdb", "temp-*.rdb"),
            ("js/$G/a [1]", "js/*G/a*"),
            ("log", "log"),
            ("redis.conf.XPYKDj", "redis.conf.*"),
            ("db/Status", "db/Status"),
        ] {
            assert_eq!(glob_for_like_paths(path.as_ref()), glob);
            let globs = PathGlobs::new("path", &[glob.into()], "/node".as_ref()).unwrap();
            assert!(globs.matches(&Path::new("/node").join(path)), "{glob}");
        }
    }
}
