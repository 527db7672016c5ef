//! The shards of a campaign as the tasks of a scheduler. Rows come back in the tasks' logs.
//!
//! Jobs are named after their campaign, and nothing else is remembered of them. So a command that is run again finds
//! the tasks that are still at work, and the logs of those that have ended.

#![forbid(unsafe_code)]

mod client;
mod kubernetes;
mod slurm;

pub use kubernetes::KubernetesScheduler;
pub use slurm::SlurmScheduler;

use anyhow::{Context, Result, bail};
use campaign::format_ranges;
use program::ShardCollector;
use results::ResultsFile;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// The argument with which a scheduler starts the program as a task.
pub const TASK_COMMAND: &str = "task";
/// A shard is given up when so many of its tasks in a row have brought no row.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: u32 = 3;
/// How long a scheduler that has answered before may be out of reach.
const UNREACHABLE_TIMEOUT: Duration = Duration::from_secs(300);
/// A long campaign asks seldom, as others use the scheduler too.
const POLL_INTERVAL_BOUNDS: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(15)];

/// Shards are known by their numbers.
pub trait BatchScheduler {
    /// Starts a task for each of the shards, and says so in a line.
    fn submit(&mut self, campaign: &ShardCollector, shards: &[u64]) -> Result<String>;
    fn poll(&mut self) -> Result<BatchTaskStatus>;
    /// Hands over each line that is new in any task's log. Those of tasks that had ended at the last look are whole.
    fn read_logs(&mut self, take: &mut dyn FnMut(u64, &str) -> Result<()>) -> Result<()>;
    /// Ends all the campaign's tasks, and removes what they leave.
    fn cancel(&mut self) -> Result<()>;
}

#[derive(Default)]
pub struct BatchTaskStatus {
    /// The shards that have one waiting or running.
    active_shards: BTreeSet<u64>,
    running: usize,
    /// Why none will ever run.
    fatal_error: Option<String>,
}

pub enum BatchProgress {
    Status {
        /// How many have their rows, and how many there are. That is unknown before the first golden run.
        faults: Option<(u64, u64)>,
        running: usize,
        waiting: usize,
    },
    Announcement(String),
}

#[derive(Default)]
struct ShardRetryState {
    /// How many faults it lacked when its latest task was submitted, if one was.
    remaining_at_submit: Option<Option<u64>>,
    attempts_without_progress: u32,
    last_log_line: Option<String>,
}

/// Until every fault has its row, or the user interrupts. There is no file if that was before the first golden run.
pub fn run(
    mut campaign: ShardCollector,
    scheduler: &mut dyn BatchScheduler,
    on_progress: &mut dyn FnMut(BatchProgress),
) -> Result<Option<ResultsFile>> {
    let interrupted = linux::process::catch_interrupts()?;
    let first = scheduler.poll()?;
    let ended = monitor_shards(&mut campaign, scheduler, first, interrupted, on_progress);
    if let Err(error) = scheduler.cancel() {
        on_progress(BatchProgress::Announcement(format!("tasks may be left on the cluster: {error:#}")));
    }
    // Ctrl-C also reaches the scheduler's client, which then fails.
    ended.or_else(|error| if interrupted.load(Ordering::Relaxed) { Ok(()) } else { Err(error) })?;
    campaign.commit().map(|()| campaign.into_file())
}

fn monitor_shards(
    campaign: &mut ShardCollector,
    scheduler: &mut dyn BatchScheduler,
    mut tasks: BatchTaskStatus,
    interrupted: &AtomicBool,
    on_progress: &mut dyn FnMut(BatchProgress),
) -> Result<()> {
    let (start, mut retry_states) = (Instant::now(), BTreeMap::<u64, ShardRetryState>::new());
    if !tasks.active_shards.is_empty() {
        on_progress(BatchProgress::Announcement(format!(
            "{} of an earlier job still at work",
            format_shards(&Vec::from_iter(tasks.active_shards.clone()))
        )));
    }
    loop {
        scheduler.read_logs(&mut |shard, line| {
            if !campaign.handle_log_line(line)? && !line.trim().is_empty() {
                retry_states.entry(shard).or_default().last_log_line = Some(line.chars().take(1000).collect());
            }
            Ok(())
        })?;
        campaign.commit()?;
        let (faults, waiting) = (campaign.progress(), tasks.active_shards.len().saturating_sub(tasks.running));
        on_progress(BatchProgress::Status { faults, running: tasks.running, waiting });
        if faults.is_some_and(|(done, all)| done == all) || interrupted.load(Ordering::Relaxed) {
            return Ok(());
        } else if let Some(fatal_error) = tasks.fatal_error {
            bail!(fatal_error);
        }
        let is_idle = |shard: &u64| campaign.missing_count(*shard) != Some(0) && !tasks.active_shards.contains(shard);
        let idle: Vec<_> = (1..=campaign.shard_count()).filter(is_idle).collect();
        for &shard in &idle {
            let lost = retry_states.entry(shard).or_default().record_attempt(shard, campaign.missing_count(shard))?;
            lost.into_iter().for_each(|line| on_progress(BatchProgress::Announcement(line)));
        }
        if !idle.is_empty() {
            on_progress(BatchProgress::Announcement(scheduler.submit(campaign, &idle)?));
        }
        let pause = (start.elapsed() / 30).clamp(POLL_INTERVAL_BOUNDS[0], POLL_INTERVAL_BOUNDS[1]);
        tasks = poll_with_retry(scheduler, pause, interrupted)?;
    }
}

impl ShardRetryState {
    /// Says what became of the task before, if there was one.
    fn record_attempt(&mut self, shard: u64, remaining: Option<u64>) -> Result<Option<String>> {
        let words = self.last_log_line.take().map(|words| words.trim_start_matches("faultload: ").to_owned());
        let Some(before) = self.remaining_at_submit.replace(remaining) else { return Ok(None) };
        self.attempts_without_progress = if before == remaining { self.attempts_without_progress + 1 } else { 0 };
        if self.attempts_without_progress == MAX_ATTEMPTS_WITHOUT_PROGRESS {
            let words = words.unwrap_or("its log is empty; do the hosts have faultload and the files?".into());
            bail!("shard {shard} failed {MAX_ATTEMPTS_WITHOUT_PROGRESS} times in a row: {words}");
        }
        let left = remaining.map(|remaining| format!(" with {remaining} faults to go")).unwrap_or_default();
        Ok(Some(format!("shard {shard} was lost{left}{}", words.map(|words| format!(": {words}")).unwrap_or_default())))
    }
}

fn poll_with_retry(
    scheduler: &mut dyn BatchScheduler,
    pause: Duration,
    interrupted: &AtomicBool,
) -> Result<BatchTaskStatus> {
    let start = Instant::now();
    loop {
        let until = Instant::now() + pause;
        while Instant::now() < until && !interrupted.load(Ordering::Relaxed) {
            thread::sleep(POLL_INTERVAL_BOUNDS[0] / 2);
        }
        match scheduler.poll() {
            Err(_) if start.elapsed() < UNREACHABLE_TIMEOUT && !interrupted.load(Ordering::Relaxed) => {}
            seen => return seen.context("the scheduler is out of reach; the same command takes the campaign up again"),
        }
    }
}

fn format_shards(shards: &[u64]) -> String {
    format!("shard{} {}", if shards.len() == 1 { "" } else { "s" }, format_ranges(shards))
}

fn job_name(campaign: &ShardCollector, image: &str) -> String {
    format!("faultload-{}", campaign.campaign_id(image))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_is_given_up_only_after_tasks_that_bring_nothing() {
        let mut retry_state = ShardRetryState::default();
        for remaining in [None, None, None, Some(9), Some(9), Some(9), Some(8), Some(8), Some(8)] {
            assert!(retry_state.record_attempt(2, remaining).is_ok());
        }
        retry_state.last_log_line = Some("faultload: no room".into());
        assert_eq!(
            retry_state.record_attempt(2, Some(8)).unwrap_err().to_string(),
            "shard 2 failed 3 times in a row: no room"
        );
    }
}
