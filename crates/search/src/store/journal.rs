//! The journal of a search: one line of JSON for each run, from which its whole state can be built again.

use crate::planning::{Planner, RunRecord, Strategy, UnfinishedFailure};
use crate::schedule::SearchSpace;
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashSet};
use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader};
use std::path::Path;

/// Identifies one of the independent searches that make up a search on a cluster. A local search has only the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct StreamId {
    pub shard: u64,
    /// The number of earlier tasks of the shard.
    pub attempt: u64,
}

/// Something that has happened in one stream.
#[derive(Clone, Serialize, Deserialize)]
pub enum JournalEvent {
    Begun {
        identity: String,
        seed: u64,
        strategy: Strategy,
        space: SearchSpace,
        /// The failures that earlier tasks of the shard have not finished shrinking.
        #[serde(default)]
        inherited: Vec<UnfinishedFailure>,
    },
    Ran(RunRecord),
    /// A task has ended by itself, after this many runs in the seconds that it was given.
    Finished {
        runs: u64,
        seconds: f64,
    },
}

/// One line of a journal.
#[derive(Clone, Serialize, Deserialize)]
pub struct JournalEntry {
    pub stream: StreamId,
    pub event: JournalEvent,
}

/// The state of one stream.
pub struct SearchStream {
    pub planner: Planner,
    /// The seconds that the stream's task was given, once it has ended by itself.
    pub finished_s: Option<f64>,
    /// The number of runs that the task has made, and whose entries have not arrived.
    pub lost_runs: u64,
    recorded_runs: HashSet<u64>,
}

/// An open journal, which no other search can open, and the state that its entries give.
pub struct Journal {
    file: File,
    identity: String,
    pub streams: BTreeMap<StreamId, SearchStream>,
}

impl Journal {
    /// Opens or creates a journal, and replays it unless it is to be emptied. Fails if it is of another search.
    pub fn open(path: &Path, identity: String, is_to_be_emptied: bool) -> Result<Self> {
        let file = File::options().read(true).append(true).create(true).open(path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another search is using it; wait for that one, or choose another --out")
            }
            locked => locked?,
        }
        let mut reader = BufReader::new(file.try_clone()?);
        let mut journal = Self { file, identity, streams: BTreeMap::new() };
        let (mut line, mut whole_bytes) = (Vec::new(), 0);
        // A last line without its line break was cut short by a crash, and is dropped.
        while !is_to_be_emptied && reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
            let entry = serde_json::from_slice(&line)
                .context("its journal is damaged or of another version; add --overwrite to begin again")?;
            journal.apply(&entry)?;
            whole_bytes += line.len() as u64;
            line.clear();
        }
        let is_foreign =
            whole_bytes == 0 && !is_to_be_emptied && !line.is_empty() && !line.starts_with(br#"{"stream""#);
        ensure!(!is_foreign, "its search.jsonl is no journal of a search; choose another --out, or add --overwrite");
        journal.file.set_len(whole_bytes)?;
        Ok(journal)
    }

    /// Adds an entry, unless the journal has it already or lacks the beginning of its stream.
    pub fn append(&mut self, entry: &JournalEntry) -> Result<()> {
        if self.apply(entry)? {
            channel::send(&self.file, entry).context("cannot write the search's journal")?;
        }
        Ok(())
    }

    /// Brings the state up to date with an entry, and returns whether that was news.
    fn apply(&mut self, JournalEntry { stream, event }: &JournalEntry) -> Result<bool> {
        match (event, self.streams.get_mut(stream)) {
            (JournalEvent::Begun { identity, seed, strategy, space, inherited }, None) => {
                ensure!(
                    *identity == self.identity,
                    "it holds a search of another file, or with another seed, other faults or another version of \
                     faultload; choose another --out, or add --overwrite"
                );
                let mut planner = Planner::new(space.clone(), *strategy, *seed);
                planner.inherited.clone_from(inherited);
                self.streams.insert(
                    *stream,
                    SearchStream { planner, finished_s: None, lost_runs: 0, recorded_runs: HashSet::new() },
                );
            }
            (JournalEvent::Ran(record), Some(state)) if !state.recorded_runs.contains(&record.trial.number) => {
                ensure!(
                    state.planner.space.permits(&record.trial.schedule),
                    "its journal is damaged; add --overwrite to begin again"
                );
                state.recorded_runs.insert(record.trial.number);
                state.planner.record(record);
            }
            (JournalEvent::Finished { runs, seconds }, Some(state)) if state.finished_s.is_none() => {
                state.finished_s = Some(*seconds);
                state.lost_runs = runs.saturating_sub(state.planner.run_count);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}
