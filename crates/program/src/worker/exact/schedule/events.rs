//! Turns the stops of a run's threads into the events that an [`Interleaver`] decides on.

use super::call_faults::AwaitedCallFault;
use super::steps::StepRecorder;
use anyhow::Result;
use interleaving::{DecisionPoint, FocusedCalls, Interleaver, SwitchEvent, TurnEnd};
use models::ObservableCall;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use tracer::run::{StoppedThreadContext, ThreadOrderChoice, ThreadOrderHook, ThreadStopReason};
use translator::SwitchPoint;

/// The hook through which an interleaver orders the threads of one run.
pub struct InterleavingHook {
    pub interleaver: Interleaver,
    focused_calls: FocusedCalls,
    /// The numbers of the calls that can be events. The run may stop at others for the sake of its fault.
    event_calls: Vec<i64>,
    pub call_fault: Option<AwaitedCallFault>,
    pub steps: Option<StepRecorder>,
}

impl InterleavingHook {
    pub fn new(interleaver: Interleaver, focused_calls: FocusedCalls, event_calls: Vec<i64>) -> Self {
        Self { interleaver, focused_calls, event_calls, call_fault: None, steps: None }
    }

    /// Describes the switch point that a thread has stopped at. Returns `None` if it is outside the focus.
    fn event_at(&self, point: SwitchPoint, stop: &StoppedThreadContext) -> Option<SwitchEvent> {
        let mut registers = stop.tracee.registers;
        let general: [u64; 16] = std::array::from_fn(|number| *registers.general_mut(number));
        let event =
            SwitchEvent { site: registers.rip, state_hash: FxBuildHasher.hash_one(general), ..Default::default() };
        match point {
            SwitchPoint::Access { site, address } => {
                Some(SwitchEvent { object: address & !7, writes: stop.translator.access_site(site)?.0.writes, ..event })
            }
            SwitchPoint::Syscall if registers.rax as i64 == libc::SYS_exit_group => {
                Some(SwitchEvent { is_exit: true, ..event })
            }
            SwitchPoint::Syscall if self.event_calls.contains(&(registers.rax as i64)) => {
                let call = ObservableCall::at_next_instruction(stop.tracee)?;
                let object = match self.focused_calls {
                    FocusedCalls::OnFile(focused) => call.file_numbers().into_iter().find(|&file| file == focused)?,
                    _ => call.file_numbers().pop().unwrap_or(0),
                };
                // Some runtimes make all their calls from one instruction.
                Some(SwitchEvent { site: registers.rip ^ registers.rax << 48, object, writes: call.writes, ..event })
            }
            SwitchPoint::Syscall | SwitchPoint::LogFull => None,
        }
    }
}

impl ThreadOrderHook for InterleavingHook {
    fn choose(&mut self, stop: StoppedThreadContext) -> Result<ThreadOrderChoice> {
        let go_on = ThreadOrderChoice { next: Some(stop.thread), ..Default::default() };
        if stop.reason == ThreadStopReason::SwitchPoint(SwitchPoint::Syscall)
            && let Some(awaited) = &mut self.call_fault
            && let Some(fault) = awaited.take_if_due(&stop)?
        {
            self.steps.iter_mut().try_for_each(|steps| steps.record_failed_call(&stop, awaited.description()))?;
            return Ok(ThreadOrderChoice { fault: Some(fault), ..go_on });
        }
        let event = match stop.reason {
            ThreadStopReason::SwitchPoint(point) => self.event_at(point, &stop),
            _ => Some(SwitchEvent::default()),
        };
        let Some(event) = event else { return Ok(go_on) };
        let point = decision_point(&stop, event);
        let decision = self.interleaver.decide(point);
        self.steps.iter_mut().try_for_each(|steps| steps.record(&stop, point.end, decision))?;
        Ok(ThreadOrderChoice {
            next: decision.thread(),
            fault: None,
            ends_switch_points: self.interleaver.is_exhausted(),
        })
    }
}

/// Describes a thread's stop to an interleaver. `event` counts only if the stop is at a switch point.
pub fn decision_point<'a>(stop: &StoppedThreadContext<'a>, event: SwitchEvent) -> DecisionPoint<'a> {
    let end = match stop.reason {
        ThreadStopReason::Blocked => TurnEnd::Blocked,
        ThreadStopReason::Yielded => TurnEnd::Yielded,
        ThreadStopReason::SliceUsedUp => TurnEnd::SliceUsedUp,
        ThreadStopReason::SwitchPoint(_) => TurnEnd::Event(event),
    };
    let StoppedThreadContext { thread, runnable, now, next_deadline, .. } = *stop;
    DecisionPoint { thread, end, runnable, now, next_deadline }
}
