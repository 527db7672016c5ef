//! The work that a batch job does: a campaign or a search, split into shards.

use anyhow::Result;
use campaign::{BatchBackend, BatchTaskLogLineKind, FaultsDoneAndPlanned, ShardCollector};

/// The hidden subcommand with which a scheduler starts faultload as a task of a campaign.
pub const TASK_COMMAND: &str = "task";

/// Work that is split into shards, each of which a task carries out and reports on in its log.
pub trait BatchJob {
    /// The hidden subcommand that runs one task. It takes the task's index, and the assignment.
    const TASK_COMMAND: &str;
    /// What the work is counted in, in the plural.
    const UNIT: &str;

    /// A short hash that is the same whenever the same work is done in the same container `image`.
    fn id(&self, image: &str) -> String;

    fn shard_count(&self) -> u64;

    /// Serialises the assignment of a job whose tasks, in order, run the shards with these numbers.
    fn assignment(&self, shards: &[u64]) -> Result<String>;

    /// Takes in one line of a task's log. The same line may come more than once.
    fn handle_log_line(&mut self, line: &str) -> Result<BatchTaskLogLineKind>;

    /// Saves what has arrived since the last call.
    fn commit(&mut self) -> Result<()>;

    /// How much a shard has still to do, if that is known.
    fn missing_count(&self, shard: u64) -> Option<u64>;

    /// How much of all the work is done, if that is known.
    fn progress(&self) -> Option<FaultsDoneAndPlanned>;
}

impl<Backend: BatchBackend> BatchJob for ShardCollector<Backend> {
    const TASK_COMMAND: &str = TASK_COMMAND;
    const UNIT: &str = "faults";

    fn id(&self, image: &str) -> String {
        self.campaign_id(image)
    }

    fn shard_count(&self) -> u64 {
        ShardCollector::shard_count(self)
    }

    fn assignment(&self, shards: &[u64]) -> Result<String> {
        ShardCollector::assignment(self, shards)
    }

    fn handle_log_line(&mut self, line: &str) -> Result<BatchTaskLogLineKind> {
        ShardCollector::handle_log_line(self, line)
    }

    fn commit(&mut self) -> Result<()> {
        ShardCollector::commit(self)
    }

    fn missing_count(&self, shard: u64) -> Option<u64> {
        ShardCollector::missing_count(self, shard)
    }

    fn progress(&self) -> Option<FaultsDoneAndPlanned> {
        ShardCollector::progress(self)
    }
}
