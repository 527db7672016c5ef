//! Takes a fault to its outcome in exact mode, by the cheapest route that gives the same row as the plain route.
//!
//! The plain route, which `--no-shortcuts` and `replay` take, starts the program for each fault and runs all of it
//! under the translator. Otherwise one fault-free template run advances from each injection point to the next, and is
//! forked at each. The fork gets the fault, and then goes through these steps until one decides its outcome:
//!
//! 1. It runs under the translator for [`TRANSLATED_WINDOW`] instructions, or up to its first system call.
//! 2. It is compared with a fault-free twin. If the two are equal, the fault was masked.
//! 3. It is fast-forwarded through the checkpoints, if they have been built.
//! 4. It runs natively to its end, once the window is over, unless it is caught in an [`endless_loop`].
//! 5. If that took so long that it may have exceeded the hang budget, another fork repeats it under the translator.
//!
//! Steps 1 and 2 are skipped for a fault in memory that the current segment does not access. Steps 2 and 3 are skipped
//! for a fault that stays armed, or whose run has already made a system call. A template that cannot be forked gets the
//! fault itself, and a new one is started for the next fault, as it is for an earlier injection point or another model.

use super::budget::{HangBudget, TRANSLATED_WINDOW};
use super::checkpoints::CheckpointIndex;
use super::endless_loop;
use super::fast_forward::{FastForwardCursor, FastForwardStats, FaultedRunFastForwardResult};
use super::memory_budget::CheckpointMemoryBudget;
use crate::plan::InjectionRequest;
use crate::worker::context::ProgramWorkerContext;
use crate::worker::protocol::WorkerInjectionResult;
use crate::worker::row;
use anyhow::Result;
use linux::maps::{self, MemoryMapping};
use models::{
    CallSequenceHook, FaultDescriptionColumns, FaultTargetThread, MultiFaultInjectionHook, PlannedProgramFault,
    ProgramFaultAction, ProgramFaultModel, SeededRng,
};
use outcome::RunStateAfterFault;
use results::{FaultedRunStrategy, InjectionOutcome};
use stacks::{StackFrame, StackReader};
use tracer::backtrace::CodeLocation;
use tracer::run::{
    ExactModeRun, ExactRunStopReason, HangReason, ProgramTermination, SandboxedRunFiles, SchedulingPolicy,
    UnforkableError,
};
use translator::{Translator, TranslatorStopCondition};

/// The cost of building a checkpoint index is about this many golden runs, plus [`INDEX_COST_INSTRUCTIONS`].
const INDEX_COST_GOLDEN_RUNS: u64 = 6;
/// The fixed cost of building a checkpoint index, as a number of instructions.
const INDEX_COST_INSTRUCTIONS: u64 = 200_000_000;

/// The number of faults from which a campaign is sure to recoup the golden runs that a checkpoint index costs.
const LARGE_CAMPAIGN_FAULTS: u64 = 500;

/// The engine that injects faults at exact instruction counts, and reuses a template run and checkpoints between
/// faults.
pub struct ExactModeInjector {
    pub context: ProgramWorkerContext,
    /// One translator for each model, since each model counts its own fault sites.
    pub translators: Vec<Translator>,
    pub budget: HangBudget,
    /// Whether the program binds a socket. Two of its runs then cannot execute side by side, as they share the worker's
    /// network.
    pub binds_address: bool,
    /// The virtual time at which the golden run ends, in nanoseconds.
    pub golden_end_time: Option<u64>,
    /// The children that signals kill in the golden run, as a row would describe them.
    pub golden_killed_children: Vec<String>,
    /// Whether the golden run ends processes that outlive its first one.
    pub does_golden_run_cut_off: bool,
    /// The template run, if the previous fault has left one.
    template: Option<ForkTemplateRun>,
    /// The checkpoint index of each model. An index is built once the runs have executed as many instructions without
    /// it as it costs, so a small campaign has none.
    checkpoint_indexes: Vec<CheckpointIndexState>,
    /// The memory that each model's checkpoints may use.
    checkpoint_budget: CheckpointMemoryBudget,
}

/// A fault-free run that is stopped at the latest injection point, and is forked for each fault.
struct ForkTemplateRun {
    run: ExactModeRun,
    /// The index of the model under whose translator the run executes.
    model: usize,
    /// The injection point at which the run is stopped, as [`InjectionRequest::moment`] counts it.
    moment: u64,
}

/// Whether a model's checkpoint index has been built, may be built later, or will never be.
enum CheckpointIndexState {
    /// The index has not been built yet. Holds the most instructions that it could have saved so far.
    Deferred(u64),
    Built(CheckpointIndex, Box<FastForwardStats>),
    /// The golden run is too short or not deterministic, has several processes, or its accesses cannot be tracked.
    Unavailable,
}

/// A fault whose action has been chosen in a run that is stopped at its injection point.
pub struct ReadyToInjectFault<'a> {
    request: &'a InjectionRequest,
    action: ProgramFaultAction,
    /// The generator that chooses the run's later faults, for `--per-run`.
    rng: SeededRng,
    mappings: Vec<MemoryMapping>,
    /// The part of the report that is known before the fault is injected.
    pub report: WorkerInjectionResult,
}

/// The way in which the execution of a faulted run finished, before its outputs are judged.
enum FaultedExecutionEnd {
    /// The fault changed nothing, or the run ended before the fault could act.
    NotInjected,
    /// The rest of the run would be the same as the golden run's, so it was not executed.
    Converged,
    /// The run terminated. Holds the number of instructions since the fault, if all of them were counted.
    Ended(ProgramTermination, Option<u64>),
    /// The run took so long natively that only the translator can tell whether it kept its hang budget.
    Undecided,
}

impl ExactModeInjector {
    pub fn new(
        context: ProgramWorkerContext,
        translators: Vec<Translator>,
        budget: HangBudget,
        can_checkpoint: bool,
        workers: usize,
    ) -> Result<Self> {
        let can_checkpoint = can_checkpoint && CheckpointIndex::is_worthwhile(budget.golden_instructions);
        let checkpoint_indexes = translators
            .iter()
            .map(|_| if can_checkpoint { CheckpointIndexState::Deferred(0) } else { CheckpointIndexState::Unavailable })
            .collect();
        let memory_budget = CheckpointMemoryBudget::new(workers as u64, translators.len() as u64)?;
        Ok(Self {
            context,
            translators,
            budget,
            binds_address: false,
            golden_end_time: None,
            golden_killed_children: Vec::new(),
            does_golden_run_cut_off: false,
            template: None,
            checkpoint_indexes,
            checkpoint_budget: memory_budget,
        })
    }

    /// Builds a model's checkpoint index if it could by now have saved more than it costs.
    fn build_checkpoints_if_due(&mut self, model: usize) -> Result<()> {
        let golden_instructions = self.budget.golden_instructions;
        let is_large = self.context.model_context.spec.faults.is_none_or(|faults| faults >= LARGE_CAMPAIGN_FAULTS);
        let golden_runs = if is_large { 0 } else { INDEX_COST_GOLDEN_RUNS };
        let cost = golden_runs * golden_instructions + INDEX_COST_INSTRUCTIONS;
        if matches!(self.checkpoint_indexes[model], CheckpointIndexState::Deferred(skippable) if skippable > cost) {
            // The template may hold a port that the index's runs need.
            self.template = None;
            let checkpoints = CheckpointIndex::build(
                &self.context.launcher,
                &mut self.translators[model],
                self.context.judge.golden_termination,
                golden_instructions,
                self.checkpoint_budget.clone(),
            )?;
            self.checkpoint_indexes[model] = checkpoints.map_or(CheckpointIndexState::Unavailable, |checkpoints| {
                let stats = FastForwardStats::new(&self.budget, checkpoints.calls.len());
                CheckpointIndexState::Built(checkpoints, stats.into())
            });
        }
        Ok(())
    }

    /// Injects a fault into a fork of the template run, with every shortcut.
    pub fn inject_by_fork(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        self.build_checkpoints_if_due(request.model)?;
        let (mut template, resolved) = match self.advance_to_fault(request)? {
            Ok(found) => found,
            Err(missed) => return Ok(*missed),
        };
        if template.prepare_fork(&resolved.mappings)? {
            match self.inject_into_fork(&mut template, &resolved) {
                Err(error) if error.is::<UnforkableError>() => {}
                report => {
                    self.template =
                        Some(ForkTemplateRun { run: template, model: request.model, moment: request.moment });
                    return report;
                }
            }
        }
        // The template cannot be forked, so it gets the fault itself. No other process then holds its ports or shares
        // its mappings.
        let at_fault = template.files.copy(true)?;
        match self.run_natively(&mut template, &resolved, None)? {
            FaultedExecutionEnd::Undecided => {
                drop(template);
                self.inject_in_fresh_run(request)
            }
            result => self.build_report(&resolved, result, template, &at_fault, FaultedRunStrategy::Plain),
        }
    }

    /// Injects a fault by the plain route: in a new run, all of which executes under the translator.
    pub fn inject_in_fresh_run(&mut self, request: &InjectionRequest) -> Result<WorkerInjectionResult> {
        self.template = None;
        let (mut run, resolved) = match self.advance_to_fault(request)? {
            Ok(found) => found,
            Err(missed) => return Ok(*missed),
        };
        let at_fault = run.files.copy(true)?;
        let result = self.run_translated(&mut run, &resolved, false)?;
        self.build_report(&resolved, result, run, &at_fault, FaultedRunStrategy::Plain)
    }

    /// Advances the template run, or a new run, to a fault's injection point, and chooses the fault's action there. If
    /// there is no fault to inject, the inner `Err` holds the finished report.
    pub fn advance_to_fault<'a>(
        &mut self,
        request: &'a InjectionRequest,
    ) -> Result<Result<(ExactModeRun, ReadyToInjectFault<'a>), Box<WorkerInjectionResult>>> {
        let context = &self.context;
        let translator = &mut self.translators[request.model];
        let reusable = self
            .template
            .take()
            .filter(|template| template.model == request.model && template.moment <= request.moment);
        let mut run = match reusable {
            Some(template) => template.run,
            None => context.launcher.start(translator, None)?,
        };
        let missed = |why: &str| {
            context.blank_report(
                request,
                FaultDescriptionColumns { fault: why.into(), ..FaultDescriptionColumns::default() },
            )
        };
        let until = if request.fault.is_some() {
            TranslatorStopCondition::instructions(request.moment)
        } else {
            TranslatorStopCondition::site(request.moment)
        };
        if run.advance(translator, until)? != ExactRunStopReason::Reached {
            return Ok(Err(missed("the run ended before the fault's moment").into()));
        }
        let mappings = maps::read(run.tracee.pid())?;
        let mut rng = SeededRng::for_location(context.model_context.spec.seed, request.id);
        let (thread, other_stack_pointers) = (run.calling_thread(), &run.other_stack_pointers());
        let target = FaultTargetThread {
            tracee: &run.tracee,
            mappings: &mappings,
            stack_base: thread.stack_base,
            other_stack_pointers,
        };
        let planned = match (&context.models[request.model], &request.fault) {
            (ProgramFaultModel::Random(model), _) => model.choose_fault(&target, &mut rng)?,
            (model, Some(listed)) => {
                let mut label = listed.row_label();
                if let ProgramFaultModel::Enumerated(model) = model {
                    label.details = model.details(listed, &target)?;
                }
                Some(PlannedProgramFault { label, action: listed.action.clone() })
            }
            (_, None) => None,
        };
        let (label, action) = planned.map(|planned| (planned.label, planned.action)).unzip();
        let mut report =
            label.map_or_else(|| missed("nothing to hit at this moment"), |label| context.blank_report(request, label));
        report.row.instruction = Some(run.instructions());
        row::set_task(&mut report.row, thread, run.program_name());
        report.frames = match report.row.call {
            Some(_) => StackReader::new(&context.model_context.objects).read(&run.tracee)?,
            None => vec![StackFrame::Native(CodeLocation::resolve(
                run.tracee.registers.rip,
                &mappings,
                &context.model_context.objects,
            ))],
        };
        let Some(action) = action else {
            self.template = Some(ForkTemplateRun { run, model: request.model, moment: request.moment });
            return Ok(Err(report.into()));
        };
        Ok(Ok((run, ReadyToInjectFault { request, action, rng, mappings, report })))
    }

    fn inject_into_fork(
        &mut self,
        template: &mut ExactModeRun,
        resolved: &ReadyToInjectFault,
    ) -> Result<WorkerInjectionResult> {
        let mut run = template.fork()?;
        let mut result = self.run_natively(&mut run, resolved, Some(template))?;
        let route = match result {
            FaultedExecutionEnd::Converged | FaultedExecutionEnd::Ended(..) if run.fast_forwarded => {
                FaultedRunStrategy::Leapt
            }
            FaultedExecutionEnd::Converged => FaultedRunStrategy::Converged,
            FaultedExecutionEnd::Ended(_, None) => FaultedRunStrategy::Native,
            FaultedExecutionEnd::Ended(..) | FaultedExecutionEnd::NotInjected => FaultedRunStrategy::Early,
            FaultedExecutionEnd::Undecided => {
                drop(run);
                run = template.fork()?;
                result = self.run_translated(&mut run, resolved, true)?;
                FaultedRunStrategy::Rerun
            }
        };
        self.build_report(resolved, result, run, &template.files, route)
    }

    /// Installs the fault's hook, which triggers as soon as the run continues.
    pub fn arm(
        &self,
        run: &mut ExactModeRun,
        ReadyToInjectFault { request, action, rng, .. }: &ReadyToInjectFault,
    ) -> Result<()> {
        let spec = self.context.model_context.spec.clone();
        if let ProgramFaultAction::Sequence(sequence) = action {
            run.arm(Box::new(CallSequenceHook::new(&self.context.model_context, sequence)?));
            return Ok(());
        }
        let first = action.instantiate(&spec, self.budget.golden_instructions)?;
        run.arm(match self.context.models[request.model].clone() {
            ProgramFaultModel::Random(model) if !request.later_moments.is_empty() => {
                Box::new(MultiFaultInjectionHook {
                    current: Some(first),
                    remaining_sites: request.later_moments.clone().into(),
                    model,
                    rng: rng.clone(),
                    spec,
                })
            }
            _ => first,
        });
        Ok(())
    }

    /// Arms the fault, starts the hang budget, and executes the run while the fault is active. Returns the run's result
    /// if that already decides it.
    fn apply_fault(
        &mut self,
        run: &mut ExactModeRun,
        resolved: &ReadyToInjectFault,
    ) -> Result<Option<FaultedExecutionEnd>> {
        self.arm(run, resolved)?;
        self.budget.apply_to(run, &resolved.report.row);
        let start = run.instructions();
        let budget = self.budget.instruction_limit(&resolved.report.row);
        let termination = run.run_while_fault_active(&mut self.translators[resolved.request.model], budget)?;
        Ok(match RunStateAfterFault::new(run.effects.applied, termination, run.instructions() >= budget) {
            RunStateAfterFault::NotInjected => Some(FaultedExecutionEnd::NotInjected),
            RunStateAfterFault::Ended(termination) => {
                Some(FaultedExecutionEnd::Ended(termination, Some(run.instructions() - start)))
            }
            RunStateAfterFault::Running => None,
        })
    }

    /// Applies the fault, and executes the run to its end under the translator.
    fn run_translated(
        &mut self,
        run: &mut ExactModeRun,
        resolved: &ReadyToInjectFault,
        may_delegate: bool,
    ) -> Result<FaultedExecutionEnd> {
        let start = run.instructions();
        if let Some(result) = self.apply_fault(run, resolved)? {
            return Ok(result);
        }
        let translator = &mut self.translators[resolved.request.model];
        let limit = self.budget.instruction_limit(&resolved.report.row);
        run.may_delegate = may_delegate;
        let termination = run.finish_translated(translator, limit)?;
        Ok(FaultedExecutionEnd::Ended(termination, Some(run.instructions() - start)))
    }

    /// Compares a faulted fork of `template` with the golden run, and fast-forwards it if there are checkpoints. The
    /// fault must be over, and the fork must not have made a system call.
    fn try_fast_forward(
        &mut self,
        run: &mut ExactModeRun,
        resolved: &ReadyToInjectFault,
        template: &mut ExactModeRun,
        window: TranslatorStopCondition,
    ) -> Result<FaultedRunFastForwardResult> {
        let translator = &mut self.translators[resolved.request.model];
        let index_state = &mut self.checkpoint_indexes[resolved.request.model];
        // The words that the fault wrote are the whole difference for as long as nothing accesses them.
        let mut diff = None;
        if let CheckpointIndexState::Built(checkpoints, _) = index_state {
            let now = checkpoints.segment_at(run.instructions());
            diff = run
                .poked_words(template, &resolved.mappings)?
                .filter(|words| checkpoints.first_segment_touching(now, words) != Some(now));
        }
        if diff.is_none() {
            if let ExactRunStopReason::Ended(termination) =
                run.advance(translator, TranslatorStopCondition { before_syscall: true, ..window })?
            {
                return Ok(FaultedRunFastForwardResult::Ended(termination));
            }
            // A fault-free twin is run to the same instruction, to see what the fault has changed by then.
            let mut twin = template.fork()?;
            let until = TranslatorStopCondition {
                before_syscall: true,
                ..TranslatorStopCondition::instructions(run.instructions())
            };
            if twin.advance(translator, until)? == ExactRunStopReason::Reached {
                diff = run.memory_diff(&twin, |_| false)?;
            }
        }
        if diff.as_ref().is_some_and(Vec::is_empty) {
            return Ok(FaultedRunFastForwardResult::Converged);
        }
        match index_state {
            CheckpointIndexState::Built(checkpoints, stats) => {
                return FastForwardCursor::new(checkpoints, stats, template.instructions()).run(run, translator, diff);
            }
            CheckpointIndexState::Deferred(skippable) => {
                *skippable += self.budget.golden_instructions.saturating_sub(run.instructions())
            }
            CheckpointIndexState::Unavailable => {}
        }
        Ok(FaultedRunFastForwardResult::Diverged)
    }

    /// Applies the fault, tries the shortcuts if the run is a fork of `template`, and executes what remains natively.
    /// All of the run is translated if its threads are preempted, if that is faster, or if `--full-latency` asks for its
    /// instructions.
    fn run_natively(
        &mut self,
        run: &mut ExactModeRun,
        resolved: &ReadyToInjectFault,
        template: Option<&mut ExactModeRun>,
    ) -> Result<FaultedExecutionEnd> {
        let start = run.instructions();
        if let Some(result) = self.apply_fault(run, resolved)? {
            return Ok(result);
        }
        // An instruction that traps is not counted, so measuring a latency of the whole window takes one more.
        let window = TranslatorStopCondition::instructions(start + TRANSLATED_WINDOW + 1);
        let fast_forward_result = match template {
            Some(template) if run.has_made_no_syscall() && !run.has_armed_fault() => {
                self.try_fast_forward(run, resolved, template, window)?
            }
            _ => FaultedRunFastForwardResult::Diverged,
        };
        let translator = &mut self.translators[resolved.request.model];
        let progress = match fast_forward_result {
            FaultedRunFastForwardResult::Converged => return Ok(FaultedExecutionEnd::Converged),
            FaultedRunFastForwardResult::Ended(termination) => ExactRunStopReason::Ended(termination),
            FaultedRunFastForwardResult::Diverged => run.advance(translator, window)?,
        };
        if let ExactRunStopReason::Ended(termination) = progress {
            return Ok(FaultedExecutionEnd::Ended(termination, Some(run.instructions() - start)));
        }
        let limit = self.budget.instruction_limit(&resolved.report.row);
        run.may_delegate = true;
        if let Some(end) = endless_loop::finish_if_caught(run, translator, limit)? {
            let counted = Some(run.instructions() - start);
            return Ok(end
                .termination
                .map_or(FaultedExecutionEnd::Undecided, |end| FaultedExecutionEnd::Ended(end, counted)));
        }
        if self.context.model_context.spec.full_latency
            || run.policy == SchedulingPolicy::Preemptive
            || self.budget.is_translator_faster && run.is_delegating()
        {
            let termination = run.finish_translated(translator, limit)?;
            return Ok(FaultedExecutionEnd::Ended(termination, Some(run.instructions() - start)));
        }
        let Some(allowance) = self.budget.native_allowance(run.instructions(), &resolved.report.row) else {
            return Ok(FaultedExecutionEnd::Ended(run.finish_natively(translator)?, None));
        };
        let before = run.cpu_time();
        run.limit_cpu_time(before + allowance.golden_termination);
        let termination = run.finish_natively(translator)?;
        let allowed = if termination == self.context.judge.golden_termination {
            allowance.golden_termination
        } else {
            allowance.any_termination
        };
        let in_time = termination != ProgramTermination::Hang(HangReason::Time)
            && run.cpu_time().saturating_sub(before) <= allowed;
        Ok(if in_time { FaultedExecutionEnd::Ended(termination, None) } else { FaultedExecutionEnd::Undecided })
    }

    /// Ends the template run, which may hold a port that another run needs.
    pub fn drop_template(&mut self) {
        self.template = None;
    }

    /// Ends the run and judges its result. `at_fault` holds the files as they were at the injection.
    fn build_report(
        &self,
        resolved: &ReadyToInjectFault,
        result: FaultedExecutionEnd,
        run: ExactModeRun,
        at_fault: &SandboxedRunFiles,
        route: FaultedRunStrategy,
    ) -> Result<WorkerInjectionResult> {
        let mut report = resolved.report.clone();
        report.row.fault += &run.effects.description_suffix;
        report.row.route = route;
        match result {
            FaultedExecutionEnd::NotInjected | FaultedExecutionEnd::Undecided => {
                report.row.no_effect = run.effects.reached
            }
            FaultedExecutionEnd::Converged => {
                row::set_outcome(&mut report.row, InjectionOutcome::Correct, self.context.judge.golden_termination);
            }
            FaultedExecutionEnd::Ended(termination, counted) => {
                self.judge_ended_run(&mut report, termination, run, at_fault)?;
                // A run that reports an error but ends as the golden run does has no latency, since the time of the
                // report is unknown.
                let has_stopped = matches!(report.row.outcome, InjectionOutcome::Crash | InjectionOutcome::Detected)
                    && termination != self.context.judge.golden_termination;
                let max_latency =
                    if self.context.model_context.spec.full_latency { u64::MAX } else { TRANSLATED_WINDOW };
                report.instructions = counted;
                report.row.latency = counted.filter(|&count| count <= max_latency && has_stopped);
            }
        }
        Ok(report)
    }
}
