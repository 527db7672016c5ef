//! The first golden run in exact mode, which also finds out whether the program's threads need to be preempted.

use super::deadlock;
use crate::worker::first_run::{self, FirstGoldenRun};
use crate::worker::protocol::WorkerSetup;
use anyhow::Result;
use linux::process;
use models::FaultModelName;
use std::time::{Duration, Instant};
use tracer::SerializableOsString;
use tracer::kernel::GoldenSandboxAccessLog;
use tracer::objects::ElfCache;
use tracer::run::{ExactModeRun, HangReason, ProgramLauncher, ProgramTermination, SchedulingPolicy};
use translator::{FaultSiteFilter, Translator};

/// The CPU time after which a native run with several threads, or with a timer, is suspected of spinning. Only the
/// translator can tell, and so this time never decides the policy.
const NATIVE_TRIAL_TIME: Duration = Duration::from_millis(500);
/// How much longer than `--golden-timeout` a first run may take under the translator.
const TRANSLATED_TIMEOUT_FACTOR: u32 = 4;
/// How many other seeds a search for races tries for a golden run that passes.
const MAX_OTHER_SCHEDULE_SEEDS: u32 = 30;

/// A golden run that has ended, with the CPU time that it took without that of setting up the sandbox.
pub struct EndedGoldenRun {
    pub run: ExactModeRun,
    pub termination: ProgramTermination,
    pub cpu_time: Duration,
}

/// Makes the golden runs whose instructions are not needed. They run natively unless the policy is preemptive.
pub struct GoldenRunMaker {
    /// Starting a run takes a translator, even if the run goes native at once.
    translator: Translator,
    timeout: Duration,
    /// Whether it is known that the launcher's policy suits the program.
    is_policy_known: bool,
    has_shortcuts: bool,
}

impl GoldenRunMaker {
    pub fn new(setup: &WorkerSetup) -> Result<Self> {
        let translator = Translator::new(FaultSiteFilter::default())?;
        Ok(Self {
            translator,
            timeout: setup.golden_timeout,
            is_policy_known: setup.conditions.is_some(),
            has_shortcuts: setup.spec.shortcuts,
        })
    }

    fn run_once(&mut self, launcher: &ProgramLauncher, is_translated: bool) -> Result<EndedGoldenRun> {
        let mut run = launcher.start(&mut self.translator, Some(GoldenSandboxAccessLog::default()))?;
        let timeout = self.timeout.saturating_mul(if is_translated { TRANSLATED_TIMEOUT_FACTOR } else { 1 });
        run.tracee.watchdog.deadline = Instant::now().checked_add(timeout);
        run.tracee.watchdog.resident_limit = Some(process::total_memory()? / 2);
        run.cpu_time_once_scheduled = (!self.is_policy_known && !is_translated).then_some(NATIVE_TRIAL_TIME);
        run.may_delegate = self.has_shortcuts;
        let before = run.cpu_time();
        let termination = match is_translated {
            true => run.finish_translated(&mut self.translator, u64::MAX)?,
            false => run.finish_natively(&mut self.translator)?,
        };
        Ok(EndedGoldenRun { cpu_time: run.cpu_time().saturating_sub(before), run, termination })
    }

    /// Makes one golden run. It ends with [`ProgramTermination::Spins`] if the policy does not suit the program.
    pub fn run(&mut self, launcher: &ProgramLauncher) -> Result<EndedGoldenRun> {
        let ended = self.run_once(launcher, launcher.policy == SchedulingPolicy::Preemptive)?;
        let has_trial_expired = ended.run.tracee.watchdog.cpu_limit.is_some()
            && ended.termination == ProgramTermination::Hang(HangReason::Time);
        if !has_trial_expired {
            return Ok(ended);
        }
        drop(ended);
        let translated = self.run_once(launcher, true)?;
        if !matches!(translated.termination, ProgramTermination::Exit(_)) {
            return Ok(translated);
        }
        drop(translated);
        self.is_policy_known = true;
        self.run_once(launcher, false)
    }

    /// Makes a golden run with `schedule_seed`. A search for races expects some schedules to fail, so it goes on to other
    /// seeds until one passes, and leaves that in `schedule_seed`.
    fn run_until_passing(
        &mut self,
        launcher: &ProgramLauncher,
        schedule_seed: &mut u64,
        setup: &WorkerSetup,
    ) -> Result<EndedGoldenRun> {
        let is_search = setup.spec.has_model(FaultModelName::Schedule) && setup.conditions.is_none();
        let mut launcher = launcher.clone();
        let mut seeds_left = if is_search { MAX_OTHER_SCHEDULE_SEEDS } else { 0 };
        loop {
            launcher.shape.schedule_seed = *schedule_seed;
            let ended = self.run(&launcher)?;
            let has_failed = match ended.termination {
                ProgramTermination::Exit(status) => setup.golden_status.is_some_and(|expected| status != expected),
                ProgramTermination::Signal { .. } | ProgramTermination::Hang(HangReason::Deadlock) => true,
                _ => false,
            };
            if !has_failed || seeds_left == 0 || ended.run.kernel.tasks.threads_created() == 1 {
                return Ok(ended);
            }
            seeds_left -= 1;
            *schedule_seed = schedule_seed.wrapping_add(1);
        }
    }

    /// Makes the first golden run, again and again until the sandbox lets it write where it wants to.
    pub fn first_run(
        &mut self,
        launcher: &mut ProgramLauncher,
        writable: &mut Vec<SerializableOsString>,
        setup: &WorkerSetup,
    ) -> Result<(FirstGoldenRun, EndedGoldenRun)> {
        let mut blocked_threads = Vec::new();
        let mut schedule_seed = launcher.shape.schedule_seed;
        let found = first_run::discover_writable_paths(launcher, writable, setup, |launcher| {
            let mut ended = self.run_until_passing(launcher, &mut schedule_seed, setup)?;
            let EndedGoldenRun { run, termination, .. } = &mut ended;
            blocked_threads = deadlock::describe_threads(run, *termination, &ElfCache::default())?;
            // The usage is measured only while the run has its access log.
            run.resource_usage();
            let first_run = FirstGoldenRun {
                termination: *termination,
                files: run.files.clone(),
                memory_faults: run.memory_faults.clone(),
                journal: run.access_log.take().unwrap_or_default(),
            };
            Ok((first_run, ended))
        });
        launcher.shape.schedule_seed = schedule_seed;
        found.map_err(|error| match blocked_threads.is_empty() {
            true => error,
            false => anyhow::anyhow!("{error}\n    {}", blocked_threads.join("\n    ")),
        })
    }
}
