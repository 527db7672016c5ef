//! The `faultload run` processes of a search.

use super::machine_load::{LoadMeter, LoadReading};
use super::pacing::{RunCost, RunPacer};
use super::reading::read_outcome;
use super::template::{ExperimentTemplate, RenderOptions};
use crate::planning::{RunOutcome, RunVerdict, Trial};
use crate::schedule::SearchSpace;
use anyhow::{Context, Result};
use linux::process::{self, Pid};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use tempfile::TempDir;

const EXPERIMENT_FILE: &str = "experiment.toml";
const RESULTS_FILE: &str = "results.db";
const ERRORS_FILE: &str = "stderr";
/// How often the processor time and the memory of a run are measured.
const MEASURE_INTERVAL: Duration = Duration::from_millis(400);
/// A run hangs if it takes this long, and this many times as long as the first run, on top of its own waits.
const MIN_PATIENCE: Duration = Duration::from_secs(300);
const PATIENCE_PER_FIRST_RUN: u32 = 10;
/// A run counts as overloaded if more than this share of the machine was busy during it.
const OVERLOADED_SHARE: f64 = 0.9;

/// A run that is under way.
struct ActiveRun {
    trial: Trial,
    child: Child,
    directory: TempDir,
    cost: RunCost,
    measured_at: Instant,
    load_at_start: LoadReading,
    started_at: Instant,
    /// Whether the run has been told to end, because it has taken too long.
    is_overdue: bool,
}

/// A run that has ended. Its files are removed when this is dropped.
pub struct FinishedRun {
    pub trial: Trial,
    pub outcome: RunOutcome,
    directory: TempDir,
}

/// Starts runs as fast as the machine allows, and collects them. Dropping it ends those that are still under way.
pub struct RunPool<'a> {
    template: &'a ExperimentTemplate,
    space: SearchSpace,
    /// The `settle` of the user's file, in milliseconds.
    full_settle_ms: u32,
    executable: PathBuf,
    /// The directory in which each run gets one of its own.
    scratch: PathBuf,
    pacer: RunPacer,
    last_start: Instant,
    /// How long a run may take on top of its measured time. There is no limit until one run has ended.
    patience: Option<Duration>,
    load_meter: LoadMeter,
    /// The latest reading of the machine's load.
    load_reading: LoadReading,
    /// The moving average of the share of the machine that is busy.
    busy_share: f64,
    active: Vec<ActiveRun>,
}

impl FinishedRun {
    pub fn results_path(&self) -> PathBuf {
        self.directory.path().join(RESULTS_FILE)
    }
}

impl ActiveRun {
    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    /// The kernel does not add the time of processes that end with their namespace to their parent's, so the whole
    /// tree is measured while it lives.
    fn measure(&mut self) -> Result<()> {
        let usage = node::measure_process_tree(self.pid())?;
        self.cost.cpu_seconds = self.cost.cpu_seconds.max(usage.cpu_seconds);
        self.cost.peak_memory = self.cost.peak_memory.max(usage.memory as f64);
        self.measured_at = Instant::now();
        Ok(())
    }

    /// Reads the outcome of a run whose process has ended.
    fn outcome(&self, space: &SearchSpace, full_settle_ms: u32) -> RunOutcome {
        read_outcome(&self.directory.path().join(RESULTS_FILE), &self.trial, space, full_settle_ms).unwrap_or_else(
            |error| {
                // A run that has left no results has said why.
                let printed = fs::read_to_string(self.directory.path().join(ERRORS_FILE)).unwrap_or_default();
                let reason = Some(printed.trim().to_owned()).filter(|text| !text.is_empty());
                RunOutcome::bare(RunVerdict::CouldNotRun(reason.unwrap_or(format!("{error:#}"))))
            },
        )
    }
}

impl<'a> RunPool<'a> {
    pub fn new(
        template: &'a ExperimentTemplate,
        space: SearchSpace,
        full_settle: Duration,
        scratch: &Path,
        pacer: RunPacer,
    ) -> Result<Self> {
        let load_meter = LoadMeter::new()?;
        Ok(Self {
            template,
            space,
            full_settle_ms: full_settle.as_millis() as u32,
            executable: std::env::current_exe().context("cannot find this program's own file")?,
            scratch: scratch.into(),
            pacer,
            last_start: Instant::now(),
            load_reading: load_meter.read()?,
            load_meter,
            busy_share: 0.0,
            patience: None,
            active: Vec::new(),
        })
    }

    pub fn running(&self) -> Vec<&Trial> {
        self.active.iter().map(|run| &run.trial).collect()
    }

    pub fn has_room(&self) -> bool {
        self.pacer.may_start(self.active.len(), self.last_start.elapsed(), self.busy_share)
    }

    pub fn start(&mut self, trial: Trial) -> Result<()> {
        let directory = TempDir::with_prefix_in("run-", &self.scratch)?;
        let settle_ms = trial.settle_ms.filter(|&time| time < self.full_settle_ms);
        let text = self.template.render(
            &self.space,
            &trial.schedule,
            RenderOptions { seed: trial.seed, duration_ms: Some(trial.duration_ms), settle_ms, heading: None },
        );
        let path = |name| directory.path().join(name);
        fs::write(path(EXPERIMENT_FILE), text)?;
        let mut command = Command::new(&self.executable);
        command.args(["run", "--json", "--out"]).arg(path(RESULTS_FILE)).arg("--").arg(path(EXPERIMENT_FILE));
        command.envs(self.template.environment.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(path(ERRORS_FILE))?);
        let child = process::spawn_dependent(&mut command).context("cannot start faultload run")?;
        self.last_start = Instant::now();
        self.active.push(ActiveRun {
            trial,
            child,
            directory,
            cost: RunCost::default(),
            measured_at: self.last_start,
            load_at_start: self.load_meter.read()?,
            started_at: self.last_start,
            is_overdue: false,
        });
        Ok(())
    }

    /// Returns a run that has ended, if there is one. It interrupts runs that hang, and all runs if `is_overdue`.
    pub fn poll(&mut self, is_overdue: bool) -> Result<Option<FinishedRun>> {
        if self.load_reading.time.elapsed() >= MEASURE_INTERVAL {
            let earlier = std::mem::replace(&mut self.load_reading, self.load_meter.read()?);
            self.busy_share = self.busy_share.midpoint(self.load_reading.busy_share_since(&earlier));
        }
        for index in 0..self.active.len() {
            let run = &mut self.active[index];
            if run.child.try_wait()?.is_some() {
                let run = self.active.remove(index);
                self.patience.get_or_insert(
                    MIN_PATIENCE
                        + PATIENCE_PER_FIRST_RUN * run.started_at.elapsed()
                        + 2 * Duration::from_millis(self.full_settle_ms.into()),
                );
                let mut outcome = run.outcome(&self.space, self.full_settle_ms);
                outcome.was_overloaded |=
                    self.load_meter.read()?.busy_share_since(&run.load_at_start) > OVERLOADED_SHARE;
                self.pacer.record(run.cost, outcome.was_overloaded);
                return Ok(Some(FinishedRun { trial: run.trial, outcome, directory: run.directory }));
            }
            let limit = self.patience.map(|patience| patience + Duration::from_millis(run.trial.duration_ms.into()));
            if !run.is_overdue && (is_overdue || limit.is_some_and(|limit| run.started_at.elapsed() > limit)) {
                run.is_overdue = true;
                process::send_signal(run.pid(), libc::SIGTERM)?;
            }
            if run.measured_at.elapsed() >= MEASURE_INTERVAL {
                run.measure()?;
            }
        }
        Ok(None)
    }
}

impl Drop for RunPool<'_> {
    fn drop(&mut self) {
        // SIGTERM lets a run undo its faults on external nodes. A run that has just ended needs neither step.
        for run in &self.active {
            let _ = process::send_signal(run.pid(), libc::SIGTERM);
        }
        for run in &mut self.active {
            let _ = run.child.wait();
        }
    }
}
