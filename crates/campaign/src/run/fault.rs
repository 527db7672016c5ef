//! How a fault takes hold of a run. It acts at its moment, and again whenever it has asked to.

use super::{Ending, Progress, Run};
use anyhow::Result;
use clock::{Clock, Until};
use linux::tracee::{Stop, Tracee};
use std::ops::Range;

pub trait Fault {
    fn act(&mut self, run: &mut Run, clock: &mut Clock) -> Result<Then>;

    /// The result that a traced call gets in place of being made.
    fn refuse_call(&mut self, _: &mut Tracee) -> Result<Option<i64>> {
        Ok(None)
    }

    /// Whether a breakpoint that was just hit is the fault's own, and has been dealt with.
    fn take_breakpoint(&mut self, _: &mut Tracee) -> Result<bool> {
        Ok(false)
    }
}

pub enum Then {
    Done,
    /// It needs no clock any more, but still hears of calls and breakpoints.
    Lurks,
    Again(Until),
    /// It is done, and has left the process in a stop that the run has to deal with.
    Serve(Stop),
}

/// What a fault has done to a run.
#[derive(Default)]
pub struct Evidence {
    /// It has changed something that the program could see.
    pub applied: bool,
    /// It was there to be met, whether or not it changed anything.
    pub had_chance: bool,
    /// The memory that it has changed.
    pub poked: Vec<Range<u64>>,
    /// What is to be added to its description.
    pub sequel: String,
}

impl Then {
    pub fn after(instructions: u64, run: &Run) -> Self {
        Self::Again(Until::instructions(run.instructions().saturating_add(instructions)))
    }
}

impl Run {
    /// The fault acts as soon as the run goes on.
    pub fn arm(&mut self, fault: Box<dyn Fault>) {
        (self.fault, self.wake) = (Some(fault), Some(Until::instructions(self.instructions())));
    }

    /// Runs under the clock for as long as the fault needs that, or until `instructions` have been executed.
    pub fn follow_fault(&mut self, clock: &mut Clock, instructions: u64) -> Result<Option<Ending>> {
        let is_over = |run: &Self| run.wake.is_none() && !run.reading.has_defect();
        Ok(match self.advance_unless(clock, Until::instructions(instructions), is_over)? {
            Progress::Ended(ending) => Some(ending),
            _ => None,
        })
    }

    pub fn has_lurking_fault(&self) -> bool {
        self.fault.is_some()
    }

    /// Takes note of a change to memory, which may be code.
    pub fn note_poke(&mut self, clock: &mut Clock, changed: Range<u64>) -> Result<()> {
        self.evidence.poked.push(changed.clone());
        clock.remap(&self.tracee, &mut self.reading, changed, false)
    }

    pub(super) fn wake_fault(&mut self, clock: &mut Clock) -> Result<Option<Ending>> {
        let Some(mut fault) = self.fault.take() else { return Ok(None) };
        let then = fault.act(self, clock)?;
        self.wake = if let Then::Again(until) = then { Some(until) } else { None };
        match then {
            Then::Done => {}
            Then::Lurks | Then::Again(_) => self.fault = Some(fault),
            Then::Serve(stop) => return self.serve(stop, clock),
        }
        Ok(None)
    }
}
