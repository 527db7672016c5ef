//! Profiles the golden run in exact mode. The program runs natively for its results, and then under the translator to
//! count its instructions and to confirm that it is deterministic.

use super::budget::{HangBudget, NativeRunCost};
use super::first_run::{EndedGoldenRun, GoldenRunMaker};
use super::injector::ExactModeInjector;
use super::schedule::ScheduleEngine;
use super::thread_settings::unmet_thread_count;
use crate::plan::{CampaignPlan, FaultPopulation};
use crate::worker::context::ProgramWorkerContext;
use crate::worker::engine::PreparedEngine;
use crate::worker::first_run::{self, NeedsPreemption};
use crate::worker::protocol::{GoldenProfile, GoldenRunConditions, WorkerSetup};
use crate::worker::timed;
use anyhow::Result;
use models::{FaultModelContext, FaultModelName, ProgramFaultModel, SyscallRecorder};
use sandbox::SandboxFileViewFactory;
use std::time::Duration;
use tracer::kernel::GoldenSandboxAccessLog;
use tracer::objects::is_loader;
use tracer::run::{ExactModeRun, ExactRunStopReason, ProgramLauncher, SchedulingPolicy};
use translator::{Translator, TranslatorStopCondition};

/// The number of evenly spaced points at which the golden run's CPU time is sampled.
const TIME_SAMPLES: u64 = 16;
/// The CPU time that may be spent on timing a short golden run again.
const REPEATED_TIMING_BUDGET: Duration = Duration::from_millis(30);
const MAX_TIMING_REPEATS: u32 = 5;
const CUT_OFF_NOTE: &str = "A process was still running long after the first one had ended, and was ended too. What it \
    would have done later gets no faults; make the command wait for it if that matters.";

/// Makes the golden runs and builds the exact-mode engine. If another worker's profile is given, only the native run is
/// made.
pub fn prepare(
    sandbox: SandboxFileViewFactory,
    setup: &WorkerSetup,
    known_profile: Option<GoldenProfile>,
) -> Result<PreparedEngine> {
    let mut launcher = first_run::build_launcher(sandbox, setup)?;
    let mut golden_runs = GoldenRunMaker::new(setup)?;
    match prepare_with(launcher.clone(), &mut golden_runs, setup, known_profile) {
        Err(error) if error.is::<NeedsPreemption>() && setup.conditions.is_none() => {
            launcher.policy = SchedulingPolicy::Preemptive;
            prepare_with(launcher, &mut golden_runs, setup, None)
        }
        prepared => prepared,
    }
}

fn prepare_with(
    mut launcher: ProgramLauncher,
    golden_runs: &mut GoldenRunMaker,
    setup: &WorkerSetup,
    known_profile: Option<GoldenProfile>,
) -> Result<PreparedEngine> {
    let model_context = FaultModelContext {
        spec: setup.spec.clone().into(),
        objects: Default::default(),
        timed: false,
        created_names: Default::default(),
    };
    let mut writable = Vec::new();
    let (first_run, EndedGoldenRun { mut run, cpu_time, .. }) =
        golden_runs.first_run(&mut launcher, &mut writable, setup)?;
    let usage = run.resource_usage();
    let tasks = &run.kernel.tasks;
    let native = NativeRunCost { cpu_time: run.cpu_time(), stops: run.stops, peak_threads: usage.peak_threads };
    let is_one_process = tasks.processes_created() == 1 && !run.kernel.has_delayed_write;
    let golden_end_time = run.kernel.virtual_time();
    let golden_killed_children = std::mem::take(&mut run.killed_children);
    let has_cut_off_processes = run.has_cut_off_processes;
    drop(run);
    let limits = first_run.derive_limits(usage.written + usage.peak_resident, usage.peak_address_space)?;
    let conditions = GoldenRunConditions {
        cpuid: launcher.cpuid.clone(),
        limits,
        writable,
        policy: launcher.policy,
        schedule_seed: Some(launcher.shape.schedule_seed).filter(|&seed| seed != setup.spec.seed),
        timed: None,
    };
    let context = ProgramWorkerContext::new(model_context, launcher, setup, &first_run, conditions)?;
    let new_translator = if setup.spec.single_step { Translator::single_stepping } else { Translator::new };
    let mut translators = context
        .models
        .iter()
        .map(|model| new_translator(model.sites(&context.model_context)))
        .collect::<Result<Vec<_>>>()?;
    let (mut golden, plan) = match known_profile {
        Some(golden) => (context.adopt_profile(golden)?, CampaignPlan::default()),
        None => {
            let (mut golden, plan) =
                profile_golden_run(&context, &mut translators, &first_run.journal, native.cpu_time)?;
            golden.cost.time = min_native_time(&context.launcher, golden_runs, cpu_time)?;
            golden.cost.memory = usage.peak_private;
            let cores = setup.spec.cores.unwrap_or(1);
            // The command may set a variable too, as in `env OMP_NUM_THREADS=4 ./solver`.
            let assignments = [&*context.launcher.arguments, &context.launcher.environment].concat();
            golden.notes.extend(unmet_thread_count(&assignments, cores, usage.peak_threads));
            golden.notes.extend(has_cut_off_processes.then(|| CUT_OFF_NOTE.into()));
            (golden, plan)
        }
    };
    let budget = HangBudget::new(&golden, &native, setup.spec.timeout);
    let can_checkpoint = golden.is_deterministic && is_one_process;
    let mut injector = ExactModeInjector::new(context, translators, budget, can_checkpoint, setup.workers)?;
    injector.binds_address = first_run.journal.needs_network;
    injector.golden_end_time = Some(golden_end_time);
    injector.golden_killed_children = golden_killed_children;
    injector.does_golden_run_cut_off = has_cut_off_processes;
    if !setup.spec.has_model(FaultModelName::Schedule) {
        return Ok((Box::new(injector), golden, plan));
    }
    let (engine, notes) = ScheduleEngine::new(injector)?;
    golden.notes.extend(notes.into_iter().filter(|_| plan.total > 0));
    Ok((Box::new(engine), golden, plan))
}

/// Returns the least CPU time among `first` and a few more native runs. Only a short run is repeated, since one
/// disturbance would dominate its time.
fn min_native_time(launcher: &ProgramLauncher, golden_runs: &mut GoldenRunMaker, first: Duration) -> Result<Duration> {
    // A program that has to be preempted has not run natively yet. It may spin for far longer on the worker's one core.
    if launcher.policy == SchedulingPolicy::Preemptive {
        return Ok(timed::native_time(launcher, first)?.min(first));
    }
    let repeats = (REPEATED_TIMING_BUDGET.div_duration_f64(first) as u32).min(MAX_TIMING_REPEATS);
    let mut best = first;
    for _ in 0..repeats {
        best = best.min(golden_runs.run(launcher)?.cpu_time);
    }
    Ok(best)
}

/// Makes one translated run for each model, to count its sites or list its faults, and one more to sample the CPU time.
fn profile_golden_run(
    context: &ProgramWorkerContext,
    translators: &mut [Translator],
    journal: &GoldenSandboxAccessLog,
    native_time: Duration,
) -> Result<(GoldenProfile, CampaignPlan)> {
    let mut golden = context.begin_profile(journal)?;
    let mut populations = Vec::new();
    let start = |translator: &mut Translator| {
        let mut run = context.launcher.start(translator, Some(GoldenSandboxAccessLog::default()))?;
        run.limit_cpu_time(context.golden_timeout + 100 * native_time);
        Ok::<_, anyhow::Error>(run)
    };
    let confirm = |golden: &mut GoldenProfile, run: &ExactModeRun, termination| {
        golden.is_deterministic &=
            golden.instructions.replace(run.instructions()).is_none_or(|other| other == run.instructions());
        golden.cpu_queries = run.cpu_queries;
        context.confirm_repeatable(golden, termination, &run.files)
    };
    for (model, translator) in context.models.iter().zip(&mut *translators) {
        let mut run = start(translator)?;
        let (population, termination) = match model {
            ProgramFaultModel::Random(_) => {
                let termination = run.finish_translated(translator, u64::MAX)?;
                let spec = &context.model_context.spec;
                let spares_loader = spec.bits.avoids_loader && journal.objects.iter().any(|path| is_loader(path));
                if !spec.scope.is_empty() || spares_loader {
                    golden.cost.run_length = golden.cost.run_length.max(Some(run.translator_state.count.sites));
                }
                (FaultPopulation::Sites(run.translator_state.count.sites), termination)
            }
            ProgramFaultModel::SystemCalls(model) => {
                let mut syscall_profile = SyscallRecorder::new(&context.model_context)?;
                let termination = syscall_profile.record_run(&mut run, translator)?;
                (golden.add_listing(syscall_profile.list_faults(model)), termination)
            }
            ProgramFaultModel::Schedule => {
                let termination = run.finish_translated(translator, u64::MAX)?;
                (FaultPopulation::Sites((run.kernel.tasks.threads_created() > 1).into()), termination)
            }
            ProgramFaultModel::ResourceLimits => anyhow::bail!("a shortage needs timed mode"),
            ProgramFaultModel::Enumerated(model) => {
                let (listing, termination) = model.list_faults(&mut run, translator, &journal.objects)?;
                (golden.add_listing(listing), termination)
            }
        };
        confirm(&mut golden, &run, termination)?;
        populations.push(population);
    }
    let plan = context.build_plan(populations)?;
    golden.notes.extend(plan.sampling_notes(&context.model_context.spec));
    let mut run = start(&mut translators[0])?;
    run.may_delegate = context.model_context.spec.shortcuts;
    let step = golden.instructions.unwrap_or(0) / TIME_SAMPLES;
    let mut stops = (1..TIME_SAMPLES).map(|index| TranslatorStopCondition::instructions(step * index));
    let termination = loop {
        let progress = run.advance(&mut translators[0], stops.next().unwrap_or(TranslatorStopCondition::END))?;
        golden.time_samples.push(run.cpu_time());
        if let ExactRunStopReason::Ended(termination) = progress {
            break termination;
        }
    };
    confirm(&mut golden, &run, termination)?;
    golden.cost.run_length = golden.cost.run_length.or(golden.instructions);
    if !golden.is_deterministic {
        golden.notes.push("The golden run's instructions differ from one time to the next, so rows may too.".into());
    }
    Ok((golden, plan))
}
