//! The journal of a search: one line of JSON for each run, from which its whole state can be built again.

use crate::planning::{Planner, RunRecord, Strategy};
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
    },
    Ran(RunRecord),
    /// A task has ended by itself; holds the seconds that it was given.
    Finished(f64),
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
            (JournalEvent::Begun { identity, seed, strategy, space }, None) => {
                ensure!(
                    *identity == self.identity,
                    "it holds a search of another file, or with another seed, other faults or another version of \
                     faultload; choose another --out, or add --overwrite"
                );
                let planner = Planner::new(space.clone(), *strategy, *seed);
                self.streams.insert(*stream, SearchStream { planner, finished_s: None, recorded_runs: HashSet::new() });
            }
            (JournalEvent::Ran(record), Some(state)) if !state.recorded_runs.contains(&record.trial.number) => {
                ensure!(
                    state.planner.space.permits(&record.trial.schedule),
                    "its journal is damaged; add --overwrite to begin again"
                );
                state.recorded_runs.insert(record.trial.number);
                state.planner.record(record);
            }
            (JournalEvent::Finished(seconds), Some(state)) if state.finished_s.is_none() => {
                state.finished_s = Some(*seconds)
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}
