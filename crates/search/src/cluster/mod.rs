//! Spreads a search over the tasks of a batch job.
//!
//! Each task is a whole search with a seed of its own, so the tasks need no coordination. A task prints its journal,
//! and the results of one failing run for each failure. The submitting command replays those journals.

mod collector;
mod task;

pub use collector::ClusterSearch;
pub use task::serve_task;

use crate::planning::UnfinishedFailure;
use crate::setup::SearchOptions;
use crate::store::{JournalEntry, StreamId};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::time::Duration;

/// The hidden subcommand with which a scheduler starts faultload as a task of a search.
pub const TASK_COMMAND: &str = "search-task";
/// The start of each line of a task's log that is a message.
const MESSAGE_PREFIX: &str = "faultload-search: ";

/// What all tasks of a job are told.
#[derive(Serialize, Deserialize)]
struct SearchAssignment {
    identity: String,
    /// The experiment file's path, text and chosen variant.
    path: PathBuf,
    text: String,
    variant: String,
    options: SearchOptions,
    tasks: Vec<TaskAssignment>,
}

/// What one task is told.
#[derive(Serialize, Deserialize)]
struct TaskAssignment {
    stream: StreamId,
    time: Duration,
    /// The failures that earlier tasks of the shard have not finished shrinking.
    inherited: Vec<UnfinishedFailure>,
}

/// A line of a task's log.
#[derive(Serialize, Deserialize)]
enum TaskMessage {
    Entry(JournalEntry),
    /// A part of the results file of a failing run, in base64. `size` is that of the whole file.
    Results {
        stream: StreamId,
        run: u64,
        offset: usize,
        size: usize,
        bytes: String,
    },
}
