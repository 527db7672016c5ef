//! The submitting side of a search on a cluster, which collects what the tasks print.

use super::{MESSAGE_PREFIX, SearchAssignment, TASK_COMMAND, TaskAssignment, TaskMessage};
use crate::local::SearchObserver;
use crate::setup::SearchSetup;
use crate::store::{SearchDirectory, StreamId};
use crate::summary::{SearchStatus, SearchSummary};
use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use batch::{BatchJob, BatchTaskLogLineKind, FaultsDoneAndPlanned};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A search whose tasks run on a cluster, as the submitting command sees it.
pub struct ClusterSearch<'a> {
    setup: &'a SearchSetup,
    directory: SearchDirectory,
    /// The absolute path of that directory.
    out: PathBuf,
    shard_count: u64,
    observer: &'a mut dyn SearchObserver,
    /// The parts that have arrived of each results file that is not yet whole.
    arriving: BTreeMap<(StreamId, u64), Vec<u8>>,
}

impl<'a> ClusterSearch<'a> {
    /// Creates or resumes the search in the directory `out`. `is_public` tells whether others can read the assignment.
    pub fn open(
        setup: &'a SearchSetup,
        out: &Path,
        overwrite: bool,
        shard_count: u64,
        is_public: bool,
        observer: &'a mut dyn SearchObserver,
    ) -> Result<Self> {
        let SearchSetup { file, options, .. } = setup;
        ensure!(
            !file.variants[0].outline().is_exclusive,
            "--on: the tasks would share this file's external nodes, hosts or devices"
        );
        let is_secret = |(name, value): &(String, String)| file.redactor.redact_variable(name, value) != *value;
        ensure!(
            !is_public || !setup.has_written_secrets() && !options.settings.iter().any(is_secret),
            "--on: the Job would show a password or token of this file; refer to it as $NAME, and set that with --job-patch"
        );
        let directory = SearchDirectory::open(out, setup, overwrite)?;
        Ok(Self { setup, directory, out: std::path::absolute(out)?, shard_count, observer, arriving: BTreeMap::new() })
    }

    fn streams_of(&self, shard: u64) -> impl Iterator<Item = (u64, f64)> {
        let streams = self.directory.journal.streams.iter().filter(move |(id, _)| id.shard == shard);
        streams.map(|(id, stream)| (id.attempt, stream.finished_s.unwrap_or(stream.planner.elapsed_s)))
    }

    /// The time that a shard's tasks have not used.
    fn time_left(&self, shard: u64) -> Duration {
        self.setup
            .options
            .time
            .saturating_sub(Duration::from_secs_f64(self.streams_of(shard).fold(0.0, |sum, (_, used_s)| sum + used_s)))
    }

    /// Saves the search once its job is over, and returns its summary.
    pub fn finish(mut self) -> Result<SearchSummary> {
        let is_done = self.progress().is_some_and(|progress| progress.done == progress.total);
        self.directory.save(self.setup, if is_done { SearchStatus::Finished } else { SearchStatus::Interrupted })
    }
}

impl BatchJob for ClusterSearch<'_> {
    const TASK_COMMAND: &'static str = TASK_COMMAND;
    const UNIT: &'static str = "seconds";

    fn id(&self, image: &str) -> String {
        let parts = serde_json::json!([self.setup.identity(), self.out.to_string_lossy(), self.shard_count, image]);
        blake3::hash(parts.to_string().as_bytes()).to_hex()[..12].to_owned()
    }

    fn shard_count(&self) -> u64 {
        self.shard_count
    }

    fn assignment(&self, shards: &[u64]) -> Result<String> {
        let SearchSetup { file, options, .. } = self.setup;
        let task = |&shard: &u64| {
            let attempt = self.streams_of(shard).map(|(attempt, _)| attempt + 1).max().unwrap_or(0);
            let inherited = self.directory.unfinished_failures(shard);
            TaskAssignment { stream: StreamId { shard, attempt }, time: self.time_left(shard), inherited }
        };
        Ok(serde_json::to_string(&SearchAssignment {
            identity: self.setup.identity(),
            path: std::path::absolute(&file.source.path)?,
            text: file.text().into(),
            variant: file.variants[0].name.clone(),
            options: options.clone(),
            tasks: shards.iter().map(task).collect(),
        })?)
    }

    fn handle_log_line(&mut self, line: &str) -> Result<BatchTaskLogLineKind> {
        let Some(json) = line.strip_prefix(MESSAGE_PREFIX) else { return Ok(BatchTaskLogLineKind::Text) };
        match serde_json::from_str(json) {
            Ok(TaskMessage::Entry(entry)) => self.directory.journal.append(&entry)?,
            Ok(TaskMessage::Results { stream, run, offset, size, bytes }) => {
                let content = self.arriving.entry((stream, run)).or_default();
                if offset == content.len() {
                    content.extend(BASE64_STANDARD.decode(bytes).unwrap_or_default());
                }
                if content.len() == size {
                    report::write_atomically(&self.directory.results_path(stream, run), content)?;
                    self.arriving.remove(&(stream, run));
                }
            }
            // A task that is killed can leave half a line, which costs one run.
            Err(_) => {}
        }
        Ok(BatchTaskLogLineKind::Message)
    }

    fn commit(&mut self) -> Result<()> {
        let shards = 1..=self.shard_count;
        let least_left = shards.clone().map(|shard| self.time_left(shard)).min().unwrap_or_default();
        let under_way = shards.filter(|&shard| self.missing_count(shard).is_some_and(|seconds| seconds > 0)).count();
        let now_s = self.setup.options.time.saturating_sub(least_left).as_secs_f64();
        self.observer.show(&self.directory.save(self.setup, SearchStatus::Running { under_way, now_s })?)
    }

    fn missing_count(&self, shard: u64) -> Option<u64> {
        let latest = self.directory.journal.streams.iter().rfind(|(id, _)| id.shard == shard);
        // A task that has used its time is not done before it says so, as its last runs are still to come.
        let least = u64::from(latest.is_none_or(|(_, stream)| stream.finished_s.is_none()));
        Some(self.time_left(shard).as_secs().max(least))
    }

    fn progress(&self) -> Option<FaultsDoneAndPlanned> {
        let total = self.shard_count * self.setup.options.time.as_secs().max(1);
        let missing: u64 = (1..=self.shard_count).filter_map(|shard| self.missing_count(shard)).sum();
        Some(FaultsDoneAndPlanned { done: total.saturating_sub(missing), total })
    }
}
