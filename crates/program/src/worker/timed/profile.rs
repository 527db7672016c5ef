//! Profiles the golden run in timed mode. The program runs several times, to confirm that its results repeat.

use super::injector::{TimedModeInjector, date_mode};
use super::schedule::TIME_SLOTS;
use crate::plan::{CampaignPlan, FaultPopulation};
use crate::worker::context::ProgramWorkerContext;
use crate::worker::engine::PreparedEngine;
use crate::worker::first_run;
use crate::worker::first_run::FirstGoldenRun;
use crate::worker::protocol::{GoldenProfile, GoldenRunConditions, TimedModeSettings, WorkerSetup};
use ::timed::{TimedModeHangLimits, TimedModeRun, TimedRunResourceUsage};
use anyhow::{Result, bail};
use models::{
    FaultModelContext, FaultModelName, FaultPersistence, OutputComparisonOptions, ProgramCampaignSpec,
    ProgramFaultModel, SyscallRecorder,
};
use sandbox::SandboxFileViewFactory;
use std::rc::Rc;
use std::time::Duration;
use tracer::hook::InjectionHook;
use tracer::kernel::GoldenSandboxAccessLog;
use tracer::run::ProgramLauncher;

/// The number of golden runs that are timed, in addition to the first run and to those that list faults.
const GOLDEN_REPEATS: usize = 3;

/// Rejects the options that need exact mode. `reason` says why the campaign is in timed mode.
fn validate_options(spec: &ProgramCampaignSpec, reason: &str) -> Result<()> {
    use FaultModelName::*;
    let has_bits = [Reg, Mem, Code, Skip].into_iter().any(|model| spec.has_model(model));
    let option = match [Bus, Call, Mutate, List, Schedule].into_iter().find(|&model| spec.has_model(model)) {
        Some(List) => "--faults".into(),
        Some(model) => format!("--model {}", model.name()),
        None if spec.full_latency => "--full-latency".into(),
        None if has_bits && spec.bits.per_run > 1 => "--per-run".into(),
        None if has_bits && spec.persistence.is_some_and(|persistence| persistence != FaultPersistence::Transient) => {
            "--persistence".into()
        }
        None => return Ok(()),
    };
    if let Some(obstacle) = crate::worker::probe::exact_mode_obstacle() {
        bail!("{option} needs the instruction clock, but {obstacle}; {}", sandbox::suggested_fix());
    }
    bail!(
        "{option} needs the instruction clock, but {reason}; in timed mode, use single reg, mem, code, skip, syscall \
         or param faults"
    )
}

/// Runs the program natively without a fault, and returns its results and its resource usage.
fn run_golden(
    launcher: &ProgramLauncher,
    date_moves: bool,
    time: Duration,
    hook: &mut dyn InjectionHook,
) -> Result<(FirstGoldenRun, TimedRunResourceUsage)> {
    let allowance = TimedModeHangLimits::without_golden(time)?;
    let mut timed_run =
        TimedModeRun::start(launcher, date_mode(date_moves), Some(GoldenSandboxAccessLog::default()), hook)?;
    let termination = timed_run.finish(&allowance, hook)?;
    Ok((FirstGoldenRun::of_timed_run(&mut timed_run, termination), timed_run.usage))
}

/// Returns how long the program takes under the real kernel's scheduler.
pub fn native_time(launcher: &ProgramLauncher, limit: Duration) -> Result<Duration> {
    Ok(run_golden(launcher, true, limit, &mut ())?.1.wall_time)
}

/// Makes the golden runs and builds the timed-mode engine. `known` is the golden profile if another worker has made it,
/// and `reason` says why the campaign is in timed mode.
pub fn prepare(
    sandbox: SandboxFileViewFactory,
    cgroup: Option<sandbox::cgroup::Cgroup>,
    setup: &WorkerSetup,
    known: Option<GoldenProfile>,
    reason: String,
) -> Result<PreparedEngine> {
    validate_options(&setup.spec, &reason)?;
    let mut launcher = first_run::build_launcher(sandbox, setup)?;
    let mut writable = Vec::new();
    let time_limit = setup.golden_timeout;
    let known_date_moves =
        setup.conditions.as_ref().and_then(|known| known.timed.as_ref()).map(|timed| timed.date_moves);
    let mut date_moves = known_date_moves.unwrap_or(true);
    let (mut first_run, mut usage) =
        first_run::discover_writable_paths(&mut launcher, &mut writable, setup, |launcher| {
            run_golden(launcher, date_moves, time_limit, &mut ())
        })?;
    if known_date_moves.is_none() {
        // A frozen date gives the most repeatable output, but a program may wait for time to pass, or divide by the
        // elapsed time.
        let time = TimedModeHangLimits::from_golden(&usage, Duration::ZERO).charged_time;
        let (frozen_run, frozen_usage) = run_golden(&launcher, false, time, &mut ())?;
        date_moves = frozen_run.termination != first_run.termination;
        if !date_moves {
            first_run = frozen_run;
            usage = frozen_usage;
        }
    }
    let limits = first_run.derive_limits(usage.peak_file_bytes + usage.peak_resident, usage.peak_address_space)?;
    let timed = Some(TimedModeSettings { reason: reason.clone(), date_moves });
    let conditions = GoldenRunConditions {
        cpuid: Default::default(),
        limits,
        writable,
        policy: Default::default(),
        schedule_seed: None,
        timed,
    };
    let created_names =
        Rc::new(first_run.journal.modified.iter().filter_map(|path| Some(path.file_name()?.into())).collect());
    let model_context =
        FaultModelContext { spec: setup.spec.clone().into(), objects: Default::default(), timed: true, created_names };
    let context = ProgramWorkerContext::new(model_context, launcher, setup, &first_run, conditions)?;
    let mut injector = TimedModeInjector {
        context,
        golden_usage: usage,
        traced_usage: usage,
        date_moves,
        cgroup,
        hanging_sites: Default::default(),
        controls: Default::default(),
    };
    let (golden, plan) = match known {
        Some(golden) => (injector.context.adopt_profile(golden)?, CampaignPlan::default()),
        None => injector.profile_golden_run(&first_run.journal, &reason)?,
    };
    injector.golden_usage.wall_time = golden.time_samples.first().copied().unwrap_or(usage.wall_time);
    injector.traced_usage.wall_time = golden.time_samples.last().copied().unwrap_or(usage.wall_time);
    Ok((Box::new(injector), golden, plan))
}

impl TimedModeInjector {
    /// Makes another run without a fault, and returns it with the time that it took.
    pub(super) fn repeat_golden_run(&self, hook: &mut dyn InjectionHook) -> Result<(FirstGoldenRun, Duration)> {
        let (again, usage) =
            run_golden(&self.context.launcher, self.date_moves, 2 * self.context.golden_timeout, hook)?;
        again.ensure_server_started()?;
        Ok((again, usage.wall_time))
    }

    fn profile_golden_run(
        &self,
        journal: &GoldenSandboxAccessLog,
        reason: &str,
    ) -> Result<(GoldenProfile, CampaignPlan)> {
        let context = &self.context;
        let mut golden = context.begin_profile(journal)?;
        let mut populations = Vec::new();
        let mut traced_time = Duration::ZERO;
        let repeat = |golden: &mut GoldenProfile, hook: &mut dyn InjectionHook| {
            let (again, time) = self.repeat_golden_run(hook)?;
            context.confirm_repeatable(golden, again.termination, &again.files).map(|()| time)
        };
        for model in &context.models {
            populations.push(match model {
                ProgramFaultModel::SystemCalls(model) => {
                    let mut syscall_profile = SyscallRecorder::new(&context.model_context)?;
                    traced_time = traced_time.max(repeat(&mut golden, &mut syscall_profile)?);
                    golden.add_listing(syscall_profile.list_faults(model))
                }
                ProgramFaultModel::Schedule => bail!("a schedule needs exact mode"),
                ProgramFaultModel::ResourceLimits => {
                    // The golden run must be known to repeat, or any level would seem to fail.
                    repeat(&mut golden, &mut ())?;
                    FaultPopulation::List(self.list_resource_limits()?)
                }
                _ => FaultPopulation::Sites(TIME_SLOTS),
            });
        }
        let plan = context.build_plan(populations)?;
        golden.notes.extend(plan.sampling_notes(&context.model_context.spec));
        let mut times = (0..GOLDEN_REPEATS).map(|_| repeat(&mut golden, &mut ())).collect::<Result<Vec<_>>>()?;
        times.sort();
        let median = times[GOLDEN_REPEATS / 2];
        golden.cost.time = times[0];
        golden.cost.memory = self.golden_usage.peak_resident;
        golden.time_samples = vec![median, traced_time.max(median)];
        golden.is_deterministic = false;
        // Output that the user has excluded from the comparison may differ next time, even if it has not so far.
        golden.digest =
            golden.digest.filter(|_| context.model_context.spec.comparison == OutputComparisonOptions::default());
        let date_note =
            if self.date_moves { " The date moves on from the same start, as the program needs it to." } else { "" };
        let note = format!("Timed mode, because {reason}: the same seed does not give the same rows.{date_note}");
        golden.notes.insert(0, note);
        let comparison = &context.model_context.spec.comparison;
        if context.launcher.server.is_some() && comparison.state.is_none() && comparison.check.is_none() {
            golden.notes.push("What the server stores is no part of the results; --state can make it one.".into());
        }
        Ok((golden, plan))
    }
}
