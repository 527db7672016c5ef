//! Starts, finishes and judges the runs of the `schedule` model.

use super::call_faults::ScheduledCallFault;
use super::events::InterleavingHook;
use super::failure;
use super::steps::{ObservedStep, StepRecorder};
use crate::worker::context::ProgramWorkerContext;
use crate::worker::exact::budget::HangBudget;
use crate::worker::exact::injector::ExactModeInjector;
use crate::worker::protocol::WorkerInjectionResult;
use anyhow::{Result, ensure};
use interleaving::{FocusedCalls, Interleaver, ScheduleFocus};
use linux::maps;
use models::{ObservableCall, ProgramFaultModel};
use results::FaultedRunStrategy;
use std::cell::RefCell;
use std::rc::Rc;
use tracer::run::{ExactModeRun, ExactRunStopReason, SandboxedRunFiles, UnforkableError};
use translator::{SwitchPointFilter, Translator, TranslatorStopCondition};

/// A ptrace stop takes about as long as this many instructions.
const INSTRUCTIONS_PER_STOP: u64 = 50_000;
pub const TASK_CREATING_CALLS: [i64; 4] = [libc::SYS_clone, libc::SYS_clone3, libc::SYS_fork, libc::SYS_vfork];

/// All that makes a run of the `schedule` model what it is, apart from the order of its threads.
#[derive(Clone)]
pub struct ScheduleConditions {
    pub focus: ScheduleFocus,
    pub call_fault: Option<ScheduledCallFault>,
    pub blank_report: WorkerInjectionResult,
}

/// A run of the `schedule` model that has ended and has been judged.
pub struct EndedScheduleRun {
    pub report: WorkerInjectionResult,
    /// The interleaver that has made and recorded its decisions.
    pub interleaver: Interleaver,
    /// The number of instructions that would have taken about as long.
    pub cost: u64,
    /// What the threads did, if that was asked for.
    pub steps: Vec<ObservedStep>,
}

/// Makes runs that are all the same up to the program's first thread or child process.
pub struct ScheduleRunner {
    pub translator: Translator,
    pub budget: HangBudget,
    /// The number of instructions before the call that creates that thread or process.
    pub start: u64,
    /// A run that is stopped before that call, and is forked for each schedule.
    template: Option<ExactModeRun>,
    /// Whether forks may be used, and none has been found to lack something.
    may_fork: bool,
}

impl ScheduleRunner {
    pub fn new(injector: &ExactModeInjector) -> Result<Self> {
        let context = &injector.context;
        let mut translator = Translator::new(ProgramFaultModel::Schedule.sites(&context.model_context))?;
        let mut run = context.launcher.start(&mut translator, None)?;
        loop {
            let before_syscall = TranslatorStopCondition { before_syscall: true, ..TranslatorStopCondition::END };
            let progress = run.advance(&mut translator, before_syscall)?;
            ensure!(progress == ExactRunStopReason::BeforeSyscall, "the golden run has not started its threads again");
            if TASK_CREATING_CALLS.contains(&(run.tracee.registers.rax as i64)) {
                break;
            }
            run.step_over(&mut translator)?;
        }
        let (budget, may_fork) = (injector.budget.clone(), context.model_context.spec.shortcuts);
        Ok(Self { translator, budget, start: run.instructions(), template: None, may_fork })
    }

    /// Ends the template, which may hold a port that another run needs.
    pub fn drop_template(&mut self) {
        self.template = None;
    }

    /// Starts the program, and takes it up to its first thread or child process.
    pub fn start_fresh(&mut self, context: &ProgramWorkerContext) -> Result<ExactModeRun> {
        let mut run = context.launcher.start(&mut self.translator, None)?;
        let progress = run.advance(&mut self.translator, TranslatorStopCondition::instructions(self.start))?;
        ensure!(progress == ExactRunStopReason::Reached, "the golden run has not started its threads again");
        run.prepare_for_threads(&mut self.translator)?;
        Ok(run)
    }

    /// Calls `finish` with a run that is stopped before its first thread or child process, and with the files at that
    /// point. The run is a fork if that is possible.
    pub fn with_run<T>(
        &mut self,
        context: &ProgramWorkerContext,
        mut finish: impl FnMut(&mut Self, ExactModeRun, &SandboxedRunFiles) -> Result<T>,
    ) -> Result<T> {
        if self.may_fork && self.template.is_none() {
            let mut template = self.start_fresh(context)?;
            self.may_fork = template.prepare_fork(&maps::read(template.tracee.pid())?)?;
            self.template = Some(template);
        }
        if let Some(template) = self.template.as_mut().filter(|_| self.may_fork) {
            let at_start = template.files.clone();
            match template.fork().and_then(|run| finish(self, run, &at_start)) {
                Err(error) if error.is::<UnforkableError>() => self.may_fork = false,
                result => return result,
            }
        }
        self.template = None;
        let run = self.start_fresh(context)?;
        let at_start = run.files.copy(true)?;
        finish(self, run, &at_start)
    }

    /// Sets a run's switch points, and has an interleaver choose its threads.
    pub fn order_threads(
        &mut self,
        run: &mut ExactModeRun,
        injector: &ExactModeInjector,
        ScheduleConditions { focus, call_fault, .. }: &ScheduleConditions,
        interleaver: Interleaver,
        records_steps: bool,
    ) -> Result<Rc<RefCell<InterleavingHook>>> {
        let context = &injector.context.model_context;
        let mut calls = if focus.calls == FocusedCalls::None { Vec::new() } else { ObservableCall::numbers() };
        calls.push(libc::SYS_exit_group);
        let mut hook = InterleavingHook::new(interleaver, focus.calls, calls.clone());
        if let Some(fault) = call_fault {
            calls.extend(fault.call_numbers()?);
            hook.call_fault = Some(fault.await_call(context)?);
        }
        hook.steps = records_steps.then(|| StepRecorder::new(context));
        let (sites, has_unlogged_sites) = (focus.sites.clone(), focus.has_unprofiled_sites);
        self.translator.set_switch_points(&SwitchPointFilter { sites, has_unlogged_sites, word: focus.word, calls });
        let hook = Rc::new(RefCell::new(hook));
        run.order_threads_by(hook.clone(), focus.events_to_pass);
        Ok(hook)
    }

    /// Makes one run, and judges it.
    pub fn run(
        &mut self,
        injector: &ExactModeInjector,
        conditions: &ScheduleConditions,
        interleaver: Interleaver,
        records_steps: bool,
    ) -> Result<EndedScheduleRun> {
        self.with_run(&injector.context, |runner, mut run, at_start| {
            let hook = runner.order_threads(&mut run, injector, conditions, interleaver.clone(), records_steps)?;
            let mut report = conditions.blank_report.clone();
            let mut faulted_row = report.row.clone();
            conditions.call_fault.iter().for_each(|fault| fault.describe_in(&mut faulted_row));
            runner.budget.apply_to(&mut run, &faulted_row);
            let termination =
                run.finish_translated(&mut runner.translator, runner.budget.instruction_limit(&faulted_row))?;
            if run.effects.applied {
                report.row = faulted_row;
            }
            report.row.route = if runner.may_fork { FaultedRunStrategy::Early } else { FaultedRunStrategy::Plain };
            report.instructions = Some(run.instructions() - runner.start);
            let cost = run.instructions() + INSTRUCTIONS_PER_STOP * run.stops;
            let mut hook = hook.borrow_mut();
            let steps = hook.steps.take().map(|steps| steps.finish(&run, termination)).transpose()?;
            let place = failure::locate(&mut run, termination, &injector.context.model_context.objects)?;
            injector.judge_ended_run(&mut report, termination, run, at_start)?;
            failure::assign_site(&mut report, place);
            Ok(EndedScheduleRun {
                report,
                interleaver: hook.interleaver.clone(),
                cost,
                steps: steps.unwrap_or_default(),
            })
        })
    }
}
