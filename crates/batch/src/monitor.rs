//! Supervises a campaign's batch jobs until every fault has its row.
//!
//! Each round reads the tasks' logs, and submits a task for every shard that still lacks rows and has none. A shard is
//! retried for as long as its tasks make progress.

use crate::job::BatchJob;
use crate::scheduler::{BatchJobStatus, ClusterScheduler, format_shards};
use anyhow::{Context, Result, bail};
use campaign::{BatchTaskLogLineKind, FaultsDoneAndPlanned};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// The campaign fails when this many tasks of one shard in a row have produced no row.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: u32 = 3;
/// How long a scheduler that has answered before may be unreachable before the campaign fails.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(300);
/// The pause between polls is the campaign's age divided by this, since other users share the scheduler.
const AGE_PER_POLL_INTERVAL: u32 = 30;
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(15);
/// The most characters of a log line that a message quotes.
const MAX_QUOTED_CHARS: usize = 1000;

/// An update for the user on a campaign that runs as a batch job.
pub enum BatchProgress {
    /// The current state, for a progress bar.
    Status {
        /// The numbers of finished and planned faults, which are unknown before the first golden run.
        faults: Option<FaultsDoneAndPlanned>,
        /// The number of tasks that are running.
        running: usize,
        /// The number of tasks that are waiting in the scheduler's queue.
        waiting: usize,
    },
    /// A line that reports an event, such as a submitted job or a lost task.
    Announcement(String),
}

/// The history of one shard's tasks, from which the monitor decides whether to submit another.
#[derive(Default)]
struct ShardRetryState {
    was_submitted: bool,
    /// The number of faults that the shard lacked when its latest task was submitted, if that was known.
    remaining_at_submit: Option<u64>,
    attempts_without_progress: u32,
    /// The last line of text in the shard's logs, which usually says why its task failed.
    last_log_line: Option<String>,
}

/// Runs a job on a cluster until all its work is done or the user interrupts, and then cancels any remaining tasks.
pub fn run(
    job: &mut impl BatchJob,
    scheduler: &mut dyn ClusterScheduler,
    on_progress: &mut dyn FnMut(BatchProgress),
) -> Result<()> {
    let interrupted = linux::process::catch_interrupts()?;
    let tasks = scheduler.poll()?;
    let result = monitor_shards(job, scheduler, tasks, interrupted, on_progress);
    if let Err(error) = scheduler.cancel() {
        on_progress(BatchProgress::Announcement(format!("tasks may be left on the cluster: {error:#}")));
    }
    // Ctrl-C also reaches the scheduler's client, whose failure is then no error.
    if !interrupted.load(Ordering::Relaxed) {
        result?;
    }
    job.commit()
}

fn monitor_shards<Job: BatchJob>(
    job: &mut Job,
    scheduler: &mut dyn ClusterScheduler,
    mut tasks: BatchJobStatus,
    interrupted: &AtomicBool,
    on_progress: &mut dyn FnMut(BatchProgress),
) -> Result<()> {
    let start = Instant::now();
    let mut retry_states = BTreeMap::<u64, ShardRetryState>::new();
    if !tasks.active_shards.is_empty() {
        let shards = format_shards(&Vec::from_iter(tasks.active_shards.clone()));
        on_progress(BatchProgress::Announcement(format!("{shards} of an earlier job still at work")));
    }
    loop {
        scheduler.read_logs(&mut |shard, line| {
            if job.handle_log_line(line)? == BatchTaskLogLineKind::Text && !line.trim().is_empty() {
                retry_states.entry(shard).or_default().last_log_line =
                    Some(line.chars().take(MAX_QUOTED_CHARS).collect());
            }
            Ok(())
        })?;
        job.commit()?;
        let faults = job.progress();
        let waiting = tasks.active_shards.len().saturating_sub(tasks.running);
        on_progress(BatchProgress::Status { faults, running: tasks.running, waiting });
        if faults.is_some_and(|faults| faults.done == faults.total) || interrupted.load(Ordering::Relaxed) {
            return Ok(());
        } else if let Some(fatal_error) = tasks.fatal_error {
            bail!(fatal_error);
        }
        let needs_task = |shard: &u64| job.missing_count(*shard) != Some(0) && !tasks.active_shards.contains(shard);
        let idle_shards: Vec<_> = (1..=job.shard_count()).filter(needs_task).collect();
        for &shard in &idle_shards {
            let retry_state = retry_states.entry(shard).or_default();
            if let Some(loss) = retry_state.record_attempt(shard, job.missing_count(shard), Job::UNIT)? {
                on_progress(BatchProgress::Announcement(loss));
            }
        }
        if !idle_shards.is_empty() {
            let confirmation = scheduler.submit(&idle_shards, &|shards| job.assignment(shards))?;
            on_progress(BatchProgress::Announcement(confirmation));
        }
        let pause = (start.elapsed() / AGE_PER_POLL_INTERVAL).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL);
        tasks = poll_with_retry(scheduler, pause, interrupted)?;
    }
}

impl ShardRetryState {
    /// Records that a task is about to be submitted for a shard with `remaining` faults, and fails if the shard is to
    /// be given up. If the shard had an earlier task, returns a line that reports its loss.
    fn record_attempt(&mut self, shard: u64, remaining: Option<u64>, unit: &str) -> Result<Option<String>> {
        let last_line = self.last_log_line.take().map(|line| line.trim_start_matches("faultload: ").to_owned());
        let remaining_before = std::mem::replace(&mut self.remaining_at_submit, remaining);
        if !std::mem::replace(&mut self.was_submitted, true) {
            return Ok(None);
        }
        self.attempts_without_progress =
            if remaining_before == remaining { self.attempts_without_progress + 1 } else { 0 };
        if self.attempts_without_progress == MAX_ATTEMPTS_WITHOUT_PROGRESS {
            let reason = last_line.unwrap_or("its log is empty; do the hosts have faultload and the files?".into());
            bail!("shard {shard} failed {MAX_ATTEMPTS_WITHOUT_PROGRESS} times in a row: {reason}");
        }
        let mut line = format!("shard {shard} was lost");
        if let Some(remaining) = remaining {
            line += &format!(" with {remaining} {unit} to go");
        }
        if let Some(reason) = last_line {
            line += &format!(": {reason}");
        }
        Ok(Some(line))
    }
}

/// Waits for `pause` and polls the scheduler, and repeats that for a while if the scheduler is unreachable.
fn poll_with_retry(
    scheduler: &mut dyn ClusterScheduler,
    pause: Duration,
    interrupted: &AtomicBool,
) -> Result<BatchJobStatus> {
    let start = Instant::now();
    loop {
        let pause_end = Instant::now() + pause;
        while Instant::now() < pause_end && !interrupted.load(Ordering::Relaxed) {
            thread::sleep(MIN_POLL_INTERVAL / 2);
        }
        match scheduler.poll() {
            Err(_) if start.elapsed() < UNREACHABLE_TIMEOUT && !interrupted.load(Ordering::Relaxed) => {}
            result => {
                return result.context("the scheduler is out of reach; the same command takes the campaign up again");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_is_given_up_only_after_tasks_that_bring_nothing() {
        let mut retry_state = ShardRetryState::default();
        for remaining in [None, None, None, Some(9), Some(9), Some(9), Some(8), Some(8), Some(8)] {
            assert!(retry_state.record_attempt(2, remaining, "faults").is_ok());
        }
        retry_state.last_log_line = Some("faultload: no room".into());
        assert_eq!(
            retry_state.record_attempt(2, Some(8), "faults").unwrap_err().to_string(),
            "shard 2 failed 3 times in a row: no room"
        );
    }
}
