//! Records what each thread of a run does, with its source lines, so that the run can be told to a person.

use anyhow::Result;
use interleaving::{SchedulingDecision, SwitchEvent, TurnEnd};
use linux::maps;
use linux::tracee::Tracee;
use models::{FaultModelContext, ObservableCall, VariableOffset};
use rustc_hash::FxHashMap;
use stacks::{StackReader, SymbolizedFrame, SymbolizedStack, Symbolizer};
use std::rc::Rc;
use std::time::Duration;
use tracer::run::{ExactModeRun, ProgramTermination, StoppedThreadContext, ThreadStopReason};
use translator::SwitchPoint;

/// What a thread does at an event.
#[derive(Clone, PartialEq)]
pub enum StepAction {
    /// An access by the program's own code, with the name of the variable if it is a global one.
    Access { writes: bool, variable: Option<String> },
    /// A system call, or a call of a library's function, as in `pthread_mutex_lock(accounts)`.
    Call(String),
    /// Something inside an interpreter, which means nothing to the user.
    Unnamed,
}

/// What happens in one step of a run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StepKind {
    /// The thread makes the step's action.
    Event,
    /// The thread is stopped before the action, although it could go on.
    ForcedSwitch,
    /// The action is a call that the run's fault makes fail.
    FailedCall,
    Blocked,
    SliceUsedUp,
    Ended,
    /// No thread runs for this long, although one could.
    TimePasses(Duration),
    /// The run ends in this thread.
    Termination(ProgramTermination),
}

/// One step of a run.
#[derive(Clone)]
pub struct ObservedStep {
    pub thread: u32,
    pub kind: StepKind,
    pub action: StepAction,
    pub event: Option<SwitchEvent>,
    /// The innermost frame of the user's own code, or else of a library that is no part of the runtime.
    pub frame: Option<SymbolizedFrame>,
    /// The number of instructions that the run had executed.
    pub instructions: u64,
}

/// Collects the steps of one run.
pub struct StepRecorder {
    context: FaultModelContext,
    symbolizer: Symbolizer,
    /// The stack reader of each address space.
    readers: FxHashMap<u64, StackReader>,
    /// The event that each thread is stopped before.
    pending: FxHashMap<u32, ObservedStep>,
    steps: Vec<ObservedStep>,
    /// Whether time has passed since a thread last ran.
    has_waited: bool,
}

impl StepRecorder {
    pub fn new(context: &FaultModelContext) -> Self {
        Self {
            context: context.clone(),
            symbolizer: Symbolizer::new(&context.objects),
            readers: FxHashMap::default(),
            pending: FxHashMap::default(),
            steps: Vec::new(),
            has_waited: false,
        }
    }

    fn read_stack(&mut self, tracee: &Tracee, image: u64) -> Result<Rc<SymbolizedStack>> {
        let reader = self.readers.entry(image).or_insert_with(|| StackReader::new(&self.context.objects));
        Ok(self.symbolizer.stack(&reader.read(tracee)?))
    }

    /// Describes where a thread has stopped, as a step of this kind.
    fn step_at(&mut self, stop: &StoppedThreadContext, kind: StepKind) -> Result<ObservedStep> {
        let stack = stop.caller.map(|caller| self.read_stack(stop.tracee, caller.image)).transpose()?;
        let action = match (stop.reason, &stack) {
            (ThreadStopReason::SwitchPoint(SwitchPoint::Access { site, address }), Some(stack)) => {
                let loaded = self.context.objects.all_loaded(&maps::read(stop.tracee.pid())?);
                let variable = VariableOffset::find(address, &loaded).map(|variable| variable.name);
                let site = stop.translator.access_site(site);
                // An interpreter's own accesses have a frame of the script too.
                let is_in_interpreter = site.is_some_and(|(_, mapping)| {
                    mapping.is_some() && stack.frames.first().is_some_and(|frame| frame.code.is_none())
                });
                let writes = site.is_some_and(|(site, _)| site.writes);
                match stack.called_function() {
                    _ if is_in_interpreter => StepAction::Unnamed,
                    _ if stack.starts_in_own_code() => StepAction::Access { writes, variable },
                    Some(function) => StepAction::Call(format!("{function}({})", variable.unwrap_or_default())),
                    None => StepAction::Unnamed,
                }
            }
            (ThreadStopReason::SwitchPoint(SwitchPoint::Syscall), _) => {
                let call = ObservableCall::at_next_instruction(stop.tracee);
                StepAction::Call(call.map_or("exit".into(), |call| call.describe(self.context.spec.directory.path())))
            }
            _ => StepAction::Unnamed,
        };
        let frame = stack.and_then(|stack| stack.leading_frame().filter(|frame| !frame.is_runtime()).cloned());
        Ok(ObservedStep { thread: stop.thread, kind, action, event: None, frame, instructions: stop.instructions })
    }

    pub fn record_failed_call(&mut self, stop: &StoppedThreadContext, description: &str) -> Result<()> {
        let step = self.step_at(stop, StepKind::FailedCall)?;
        self.steps.push(ObservedStep { action: StepAction::Call(description.into()), ..step });
        Ok(())
    }

    /// Records how a thread's turn has ended, and what has been decided then.
    pub fn record(&mut self, stop: &StoppedThreadContext, end: TurnEnd, decision: SchedulingDecision) -> Result<()> {
        let goes_on = decision == SchedulingDecision::Run(stop.thread);
        let has_waited = std::mem::replace(&mut self.has_waited, decision == SchedulingDecision::Wait);
        let kind = match end {
            TurnEnd::Event(event) => {
                let step = ObservedStep { event: Some(event), ..self.step_at(stop, StepKind::Event)? };
                self.steps.extend((!goes_on).then(|| ObservedStep { kind: StepKind::ForcedSwitch, ..step.clone() }));
                self.pending.insert(stop.thread, step);
                None
            }
            TurnEnd::Blocked if has_waited => None,
            TurnEnd::Blocked => Some(if stop.caller.is_some() { StepKind::Blocked } else { StepKind::Ended }),
            TurnEnd::SliceUsedUp if !goes_on => Some(StepKind::SliceUsedUp),
            TurnEnd::SliceUsedUp | TurnEnd::Yielded => None,
        };
        let stall = stop.next_deadline.filter(|_| self.has_waited && !stop.runnable.is_empty());
        let stall = stall.map(|deadline| StepKind::TimePasses(Duration::from_nanos(deadline - stop.now)));
        for kind in kind.into_iter().chain(stall) {
            let step = self.step_at(stop, kind)?;
            self.steps.push(step);
        }
        if let SchedulingDecision::Run(next) = decision {
            self.steps.extend(self.pending.remove(&next));
        }
        Ok(())
    }

    /// Returns the steps of a run that has ended.
    pub fn finish(mut self, run: &ExactModeRun, termination: ProgramTermination) -> Result<Vec<ObservedStep>> {
        if matches!(termination, ProgramTermination::Signal { .. }) && run.is_in_main_process() {
            let caller = run.calling_thread();
            let frame = self.read_stack(&run.tracee, caller.image)?.leading_frame().cloned();
            self.steps.push(ObservedStep {
                thread: caller.number,
                kind: StepKind::Termination(termination),
                action: StepAction::Unnamed,
                event: None,
                frame,
                instructions: run.instructions(),
            });
        }
        Ok(self.steps)
    }
}
