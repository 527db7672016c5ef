//! Injects several faults of calls into one run in exact mode.

use super::SyscallRecorder;
use crate::{CallFaultSequence, FaultModelContext, LaterCallFault, ProgramFaultAction};
use anyhow::Result;
use rustc_hash::FxHashMap;
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};
use translator::TranslatorStopCondition;

/// The hook that applies the faults of a [`CallFaultSequence`]. It keeps the run under the translator, and stops it
/// before each call, until the last fault is over.
pub struct CallSequenceHook {
    context: FaultModelContext,
    /// The hook of the fault that is being applied, with the fault's description unless it is the run's first.
    current: Option<(Box<dyn InjectionHook>, Option<String>)>,
    /// The faults whose calls have not come yet.
    waiting: Vec<LaterCallFault>,
    counter: CallCounter,
    /// Whether the run is executing a system call that the hook has let pass.
    is_passing_call: bool,
    changes_files_by_path: bool,
}

/// A count of the calls since a run's first fault, by their match keys.
enum CallCounter {
    SystemCalls(Box<SyscallRecorder>),
    /// The number of calls of the function at each address.
    Functions(FxHashMap<u64, u64>),
}

impl CallSequenceHook {
    pub fn new(context: &FaultModelContext, sequence: &CallFaultSequence) -> Result<Self> {
        // These faults are transient, so they do not need the golden run's length.
        let first = sequence.first.instantiate(&context.spec, 0)?;
        let mut changes_files_by_path = first.changes_files_by_path();
        for later in &sequence.later {
            changes_files_by_path |= later.fault.action.instantiate(&context.spec, 0)?.changes_files_by_path();
        }
        let counter = match *sequence.first {
            ProgramFaultAction::SystemCall(_) => CallCounter::SystemCalls(SyscallRecorder::new(context)?.into()),
            _ => CallCounter::Functions(FxHashMap::default()),
        };
        Ok(Self {
            context: context.clone(),
            current: Some((first, None)),
            waiting: sequence.later.clone(),
            counter,
            is_passing_call: false,
            changes_files_by_path,
        })
    }

    /// Counts the call that the run is about to make, and returns the fault that is meant for it, if there is one.
    fn take_due_fault(&mut self, run: &ExactRunInjectionContext) -> Result<Option<LaterCallFault>> {
        let (match_key, earlier_matches) = match &mut self.counter {
            CallCounter::SystemCalls(recorder) => {
                let number = i64::from(run.tracee.registers.rax as i32);
                let Some(call) = recorder.identify(run.tracee, run.caller, number)? else { return Ok(None) };
                (call.match_key, call.earlier_matches)
            }
            CallCounter::Functions(counts) => {
                let address = run.tracee.registers.rip;
                (address, *counts.entry(address).and_modify(|count| *count += 1).or_insert(0))
            }
        };
        let is_due = |later: &LaterCallFault| {
            later.earlier_matches == earlier_matches && later.fault.action.call_match_key() == Some(match_key)
        };
        Ok(self.waiting.iter().position(is_due).map(|index| self.waiting.remove(index)))
    }

    /// Asks to be triggered before the next call, if any fault is left.
    fn wait_for_next_call(&self, run: &ExactRunInjectionContext) -> FaultHookNextAction {
        FaultHookNextAction::TriggerAgain(match self.counter {
            _ if self.waiting.is_empty() => return FaultHookNextAction::Done,
            CallCounter::SystemCalls(_) => {
                TranslatorStopCondition { before_syscall: true, ..TranslatorStopCondition::END }
            }
            CallCounter::Functions(_) => TranslatorStopCondition::site(run.translator_state.count.sites),
        })
    }
}

impl InjectionHook for CallSequenceHook {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        if std::mem::take(&mut self.is_passing_call) {
            return Ok(self.wait_for_next_call(run));
        }
        if self.current.is_none()
            && let Some(LaterCallFault { fault, .. }) = self.take_due_fault(run)?
        {
            self.current = Some((fault.action.instantiate(&self.context.spec, 0)?, Some(fault.label.fault)));
        }
        let Some((hook, description)) = &mut self.current else {
            self.is_passing_call = true;
            return Ok(FaultHookNextAction::TriggerAgain(TranslatorStopCondition::instructions(
                run.instructions() + 1,
            )));
        };
        // The hook says whether its own fault took effect, which must not erase what the earlier ones did.
        let was_applied = std::mem::take(&mut run.effects.applied);
        let next = hook.on_trigger(run)?;
        if let Some(description) = description.take_if(|_| run.effects.applied) {
            run.effects.description_suffix += &format!("; {description}");
        }
        run.effects.applied |= was_applied;
        if !matches!(next, FaultHookNextAction::Done) {
            return Ok(next);
        }
        self.current = None;
        Ok(self.wait_for_next_call(run))
    }

    fn uses_open_files(&self) -> bool {
        matches!(self.counter, CallCounter::SystemCalls(_))
    }

    fn changes_files_by_path(&self) -> bool {
        self.changes_files_by_path
    }

    fn may_raise_signals(&self) -> bool {
        self.current.as_ref().is_some_and(|(hook, _)| hook.may_raise_signals())
    }
}
