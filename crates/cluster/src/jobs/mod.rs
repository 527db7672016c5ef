//! The shards of a campaign as the tasks of a scheduler. Rows come back in the tasks' logs.
//!
//! Jobs are named after their campaign, and nothing else is remembered of them. So a command that is run again finds
//! the tasks that are still at work, and the logs of those that have ended.

mod client;
mod kubernetes;
mod slurm;

pub use kubernetes::Kubernetes;
pub use slurm::Slurm;

use anyhow::{Context, Result, bail};
use campaign::{Collector, spans};
use results::ResultsFile;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

/// The argument with which a scheduler starts the program as a task.
pub const TASK_COMMAND: &str = "task";
/// A shard is given up when so many of its tasks in a row have brought no row.
const MOST_FRUITLESS: u32 = 3;
/// How long a scheduler that has answered before may be out of reach.
const PATIENCE: Duration = Duration::from_secs(300);
/// A long campaign asks seldom, as others use the scheduler too.
const PAUSES: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(15)];

/// Shards are known by their numbers.
pub trait Scheduler {
    /// Starts a task for each of the shards, and says so in a line.
    fn submit(&mut self, campaign: &Collector, shards: &[u64]) -> Result<String>;
    fn look(&mut self) -> Result<Tasks>;
    /// Hands over each line that is new in any task's log. Those of tasks that had ended at the last look are whole.
    fn read_logs(&mut self, take: &mut dyn FnMut(u64, &str) -> Result<()>) -> Result<()>;
    /// Ends all the campaign's tasks, and removes what they leave.
    fn withdraw(&mut self) -> Result<()>;
}

#[derive(Default)]
pub struct Tasks {
    /// The shards that have one waiting or running.
    alive: BTreeSet<u64>,
    running: usize,
    /// Why none will ever run.
    obstacle: Option<String>,
}

pub enum Progress {
    Standing {
        /// How many have their rows, and how many there are. That is unknown before the first golden run.
        faults: Option<(u64, u64)>,
        running: usize,
        waiting: usize,
    },
    News(String),
}

#[derive(Default)]
struct History {
    /// How many faults it lacked when its latest task was submitted, if one was.
    submitted: Option<Option<u64>>,
    fruitless: u32,
    last_words: Option<String>,
}

/// Until every fault has its row, or the user interrupts. There is no file if that was before the first golden run.
pub fn run(
    mut campaign: Collector,
    scheduler: &mut dyn Scheduler,
    show: &mut dyn FnMut(Progress),
) -> Result<Option<ResultsFile>> {
    let interrupted = linux::process::catch_interrupts()?;
    let first = scheduler.look()?;
    let ended = oversee(&mut campaign, scheduler, first, interrupted, show);
    if let Err(error) = scheduler.withdraw() {
        show(Progress::News(format!("tasks may be left on the cluster: {error:#}")));
    }
    // Ctrl-C also reaches the scheduler's client, which then fails.
    ended.or_else(|error| if interrupted.load(Ordering::Relaxed) { Ok(()) } else { Err(error) })?;
    campaign.commit().map(|()| campaign.into_file())
}

fn oversee(
    campaign: &mut Collector,
    scheduler: &mut dyn Scheduler,
    mut tasks: Tasks,
    interrupted: &AtomicBool,
    show: &mut dyn FnMut(Progress),
) -> Result<()> {
    let (start, mut histories) = (Instant::now(), BTreeMap::<u64, History>::new());
    if !tasks.alive.is_empty() {
        show(Progress::News(format!(
            "{} of an earlier job still at work",
            named(&Vec::from_iter(tasks.alive.clone()))
        )));
    }
    loop {
        scheduler.read_logs(&mut |shard, line| {
            if !campaign.take(line)? && !line.trim().is_empty() {
                histories.entry(shard).or_default().last_words = Some(line.chars().take(1000).collect());
            }
            Ok(())
        })?;
        campaign.commit()?;
        let (faults, waiting) = (campaign.progress(), tasks.alive.len().saturating_sub(tasks.running));
        show(Progress::Standing { faults, running: tasks.running, waiting });
        if faults.is_some_and(|(done, all)| done == all) || interrupted.load(Ordering::Relaxed) {
            return Ok(());
        } else if let Some(obstacle) = tasks.obstacle {
            bail!(obstacle);
        }
        let is_idle = |shard: &u64| campaign.lacking(*shard) != Some(0) && !tasks.alive.contains(shard);
        let idle: Vec<_> = (1..=campaign.shards()).filter(is_idle).collect();
        for &shard in &idle {
            let lost = histories.entry(shard).or_default().begin_again(shard, campaign.lacking(shard))?;
            lost.into_iter().for_each(|line| show(Progress::News(line)));
        }
        if !idle.is_empty() {
            show(Progress::News(scheduler.submit(campaign, &idle)?));
        }
        let pause = (start.elapsed() / 30).clamp(PAUSES[0], PAUSES[1]);
        tasks = look_patiently(scheduler, pause, interrupted)?;
    }
}

impl History {
    /// Says what became of the task before, if there was one.
    fn begin_again(&mut self, shard: u64, lacking: Option<u64>) -> Result<Option<String>> {
        let words = self.last_words.take().map(|words| words.trim_start_matches("faultload: ").to_owned());
        let Some(before) = self.submitted.replace(lacking) else { return Ok(None) };
        self.fruitless = if before == lacking { self.fruitless + 1 } else { 0 };
        if self.fruitless == MOST_FRUITLESS {
            let words = words.unwrap_or("its log is empty; do the hosts have faultload and the files?".into());
            bail!("shard {shard} failed {MOST_FRUITLESS} times in a row: {words}");
        }
        let left = lacking.map(|lacking| format!(" with {lacking} faults to go")).unwrap_or_default();
        Ok(Some(format!("shard {shard} was lost{left}{}", words.map(|words| format!(": {words}")).unwrap_or_default())))
    }
}

fn look_patiently(scheduler: &mut dyn Scheduler, pause: Duration, interrupted: &AtomicBool) -> Result<Tasks> {
    let start = Instant::now();
    loop {
        let until = Instant::now() + pause;
        while Instant::now() < until && !interrupted.load(Ordering::Relaxed) {
            thread::sleep(PAUSES[0] / 2);
        }
        match scheduler.look() {
            Err(_) if start.elapsed() < PATIENCE && !interrupted.load(Ordering::Relaxed) => {}
            seen => return seen.context("the scheduler is out of reach; the same command takes the campaign up again"),
        }
    }
}

fn named(shards: &[u64]) -> String {
    format!("shard{} {}", if shards.len() == 1 { "" } else { "s" }, spans(shards))
}

fn job_name(campaign: &Collector, image: &str) -> String {
    format!("faultload-{}", campaign.identity(image))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shard_is_given_up_only_after_tasks_that_bring_nothing() {
        let mut history = History::default();
        for lacking in [None, None, None, Some(9), Some(9), Some(9), Some(8), Some(8), Some(8)] {
            assert!(history.begin_again(2, lacking).is_ok());
        }
        history.last_words = Some("faultload: no room".into());
        assert_eq!(
            history.begin_again(2, Some(8)).unwrap_err().to_string(),
            "shard 2 failed 3 times in a row: no room"
        );
    }
}
