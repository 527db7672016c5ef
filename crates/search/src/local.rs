//! Drives a search on this machine.

use crate::planning::{Planner, Purpose, RunRecord, RunVerdict, UnfinishedFailure};
use crate::schedule::SearchSpace;
use crate::setup::SearchSetup;
use crate::store::{JournalEntry, JournalEvent, SearchDirectory, StreamId};
use crate::summary::{SearchStatus, SearchSummary};
use crate::trial::{FinishedRun, RunPacer, RunPool};
use anyhow::{Context, Result, bail};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// The wait after the planner has had no run to offer, since it tries thousands of schedules before it says so.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// How long after the search's time the runs that are under way are waited for.
const MAX_OVERRUN: Duration = Duration::from_secs(180);

/// Is told of a search's progress.
pub trait SearchObserver {
    /// Gets the summary, about once a second.
    fn show(&mut self, summary: &SearchSummary) -> Result<()>;

    /// Gets a line for the user about something other than the runs.
    fn announce(&mut self, line: &str);
}

/// A callback for each new entry of the journal, with the directory that has it.
pub(crate) type EntryHandler<'a> = &'a mut dyn FnMut(&JournalEntry, &SearchDirectory) -> Result<()>;

/// One stream of a search, while it runs on this machine.
pub(crate) struct LocalSearch<'a> {
    pub setup: &'a SearchSetup,
    pub directory: SearchDirectory,
    pub stream: StreamId,
    pub observer: &'a mut dyn SearchObserver,
    pub on_entry: EntryHandler<'a>,
}

/// Runs or resumes a search in the directory `out` until its time is up or the user interrupts it.
pub fn run_locally(
    setup: &SearchSetup,
    out: &Path,
    overwrite: bool,
    observer: &mut dyn SearchObserver,
) -> Result<SearchSummary> {
    // This may execute faultload again, so nothing has been written before it.
    let space = setup.probe_space()?;
    let directory = SearchDirectory::open(out, setup, overwrite)?;
    LocalSearch { setup, directory, stream: StreamId::default(), observer, on_entry: &mut |_, _| Ok(()) }
        .run(space, Vec::new())
}

impl LocalSearch<'_> {
    fn append(&mut self, event: JournalEvent) -> Result<()> {
        let entry = JournalEntry { stream: self.stream, event };
        self.directory.journal.append(&entry)?;
        (self.on_entry)(&entry, &self.directory)
    }

    fn planner(&mut self) -> Result<&mut Planner> {
        Ok(&mut self.directory.journal.streams.get_mut(&self.stream).context("the search has not begun")?.planner)
    }

    /// Runs the stream. A stream that has begun already keeps its own space and inherited failures.
    pub fn run(mut self, space: SearchSpace, inherited: Vec<UnfinishedFailure>) -> Result<SearchSummary> {
        let options = &self.setup.options;
        let seed = rng::derive_seed(options.seed, &format!("{} {}", self.stream.shard, self.stream.attempt));
        self.append(JournalEvent::Begun {
            identity: self.setup.identity(),
            seed,
            strategy: options.strategy,
            space,
            inherited,
        })?;
        let (runs_before, spent_s) = self.planner().map(|planner| (planner.run_count, planner.elapsed_s))?;
        if runs_before > 0 {
            self.observer
                .announce(&format!("resuming after {runs_before} runs and {spent_s:.0} s; --overwrite begins again"));
        }
        let status = self.run_trials(Duration::from_secs_f64(spent_s));
        let summary = self.directory.save(self.setup, *status.as_ref().unwrap_or(&SearchStatus::Interrupted));
        status.and(summary)
    }

    fn run_trials(&mut self, spent: Duration) -> Result<SearchStatus> {
        let SearchSetup { file, options, template } = self.setup;
        let interrupted = linux::process::catch_interrupts()?;
        let (space, scratch) = (self.planner()?.space.clone(), self.directory.runs_directory());
        let cores = std::thread::available_parallelism()?.get().min(options.task_cores.unwrap_or(usize::MAX));
        let memory = linux::process::total_memory()?.min(sandbox::cgroup::own_memory_limit().unwrap_or(u64::MAX));
        let pacer = RunPacer::new(cores, memory, options.jobs);
        let mut pool = RunPool::new(template, space, file.variants[0].outline().settle, &scratch, pacer)?;
        self.planner()?.max_failures = options.max_failures;
        let start = Instant::now();
        let mut saved_at: Option<Instant> = None;
        let mut idle_since: Option<Instant> = None;
        loop {
            let elapsed = spent + start.elapsed();
            if interrupted.load(Ordering::Relaxed) {
                return Ok(SearchStatus::Interrupted);
            }
            while let Some(run) = pool.poll(elapsed > options.time + MAX_OVERRUN)? {
                self.record(run, elapsed)?;
            }
            let planner = self.planner()?;
            let shrunk = planner.failures.distinct().filter(|failure| failure.shrinker.is_done()).count();
            if options.max_failures.is_some_and(|enough| shrunk >= enough) {
                return Ok(SearchStatus::Finished);
            }
            if pool.has_room() && idle_since.is_none_or(|time| time.elapsed() >= IDLE_INTERVAL) {
                match planner.next_trial(&pool.running(), options.time.saturating_sub(elapsed)) {
                    Some(trial) => pool.start(trial)?,
                    None if pool.running().is_empty() => return Ok(SearchStatus::Finished),
                    None => idle_since = Some(Instant::now()),
                }
            }
            if saved_at.is_none_or(|time| time.elapsed() >= SAVE_INTERVAL) {
                let status = SearchStatus::Running { under_way: pool.running().len(), now_s: elapsed.as_secs_f64() };
                self.observer.show(&self.directory.save(self.setup, status)?)?;
                saved_at = Some(Instant::now());
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    fn record(&mut self, run: FinishedRun, elapsed: Duration) -> Result<()> {
        let results = run.results_path();
        let (trial, mut outcome) = (run.trial.clone(), run.outcome.clone());
        if let (Purpose::Baseline, RunVerdict::CouldNotRun(reason)) = (trial.purpose, &outcome.verdict) {
            bail!("{} cannot run even without faults: {reason}", self.setup.name());
        }
        if !outcome.symptoms().is_empty() {
            std::fs::rename(results, self.directory.results_path(self.stream, trial.number))?;
        }
        let explorer = &self.planner()?.explorer;
        outcome.observations.retain(|observation| explorer.is_of_interest(&observation.moment));
        self.append(JournalEvent::Ran(RunRecord { trial, outcome, elapsed_s: elapsed.as_secs_f64() }))
    }
}
