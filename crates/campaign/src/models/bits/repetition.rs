//! Bit faults that come more than once in a run.

use crate::models::{Aim, Dice, Target};
use crate::run::{Fault, Run, Then};
use crate::{Persistence, Spec};
use anyhow::Result;
use clock::{Clock, Until};
use std::collections::VecDeque;
use std::rc::Rc;

/// Into how many intervals the golden run falls, unless `--every` says.
const INTERVALS: u64 = 100;

/// The same fault again and again, until the run is as long as the golden one.
struct Intermittent<F> {
    fresh: F,
    current: Option<F>,
    every: u64,
    end: u64,
}

/// The fault, made intermittent if the campaign asks for that.
pub fn recurring<F: Fault + Clone + 'static>(fault: F, spec: &Spec, golden_length: u64) -> Box<dyn Fault> {
    if spec.persistence != Some(Persistence::Intermittent) {
        return Box::new(fault);
    }
    let every = spec.bits.every.unwrap_or(golden_length.div_ceil(INTERVALS));
    Box::new(Intermittent { fresh: fault, current: None, every, end: golden_length })
}

impl<F: Fault + Clone> Fault for Intermittent<F> {
    fn act(&mut self, run: &mut Run, clock: &mut Clock) -> Result<Then> {
        Ok(match self.current.get_or_insert_with(|| self.fresh.clone()).act(run, clock)? {
            Then::Done if run.instructions().saturating_add(self.every) < self.end => {
                self.current = None;
                Then::after(self.every, run)
            }
            other => other,
        })
    }
}

/// `--per-run`: each later fault is aimed in the run as the earlier ones have left it.
pub struct Series {
    pub current: Option<Box<dyn Fault>>,
    /// The numbers of the sites to come, in order.
    pub later: VecDeque<u64>,
    pub model: Rc<dyn Aim>,
    pub dice: Dice,
    pub spec: Rc<Spec>,
}

impl Fault for Series {
    fn act(&mut self, run: &mut Run, clock: &mut Clock) -> Result<Then> {
        if self.current.is_none() {
            let mappings = linux::maps::of(run.tracee.pid())?;
            let target = Target { tracee: &run.tracee, mappings: &mappings, stack_base: run.stack_base };
            if let Some(shot) = self.model.aim(&target, &mut self.dice)? {
                run.evidence.sequel += &format!("; at {}, {}", run.instructions(), shot.label.fault);
                self.current = Some(shot.blow.fault(&self.spec, 0)?);
            }
        }
        Ok(match self.current.as_mut().map_or(Ok(Then::Done), |fault| fault.act(run, clock))? {
            Then::Done => {
                self.current = None;
                self.later.pop_front().map_or(Then::Done, |site| Then::Again(Until::site(site)))
            }
            other => other,
        })
    }
}
