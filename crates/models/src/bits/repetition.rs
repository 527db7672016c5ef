//! Bit faults that come more than once in a run.

use crate::{CampaignSpec, FaultPersistence, RandomFaultModel, SeededRng, TargetThread};
use anyhow::Result;
use std::collections::VecDeque;
use std::rc::Rc;
use tracer::run::{ExactFaultHook, ExactRun, FaultContinuation};
use translator::{StopCondition, Translator};

/// Into how many intervals the golden run falls, unless `--every` says.
const DEFAULT_INTERVALS: u64 = 100;

/// The same fault again and again, until the run is as long as the golden one.
struct IntermittentFault<F> {
    prototype: F,
    current: Option<F>,
    interval: u64,
    end: u64,
}

/// The fault, made intermittent if the campaign asks for that.
pub fn with_persistence<F: ExactFaultHook + Clone + 'static>(
    fault: F,
    spec: &CampaignSpec,
    golden_length: u64,
) -> Box<dyn ExactFaultHook> {
    if spec.persistence != Some(FaultPersistence::Intermittent) {
        return Box::new(fault);
    }
    let every = spec.bits.every.unwrap_or(golden_length.div_ceil(DEFAULT_INTERVALS));
    Box::new(IntermittentFault { prototype: fault, current: None, interval: every, end: golden_length })
}

impl<F: ExactFaultHook + Clone> ExactFaultHook for IntermittentFault<F> {
    fn on_trigger(&mut self, run: &mut ExactRun, translator: &mut Translator) -> Result<FaultContinuation> {
        Ok(match self.current.get_or_insert_with(|| self.prototype.clone()).on_trigger(run, translator)? {
            FaultContinuation::Done if run.instructions().saturating_add(self.interval) < self.end => {
                self.current = None;
                FaultContinuation::after(self.interval, run)
            }
            other => other,
        })
    }
}

/// `--per-run`: each later fault is aimed in the run as the earlier ones have left it.
pub struct FaultSequence {
    pub current: Option<Box<dyn ExactFaultHook>>,
    /// The numbers of the sites to come, in order.
    pub remaining_sites: VecDeque<u64>,
    pub model: Rc<dyn RandomFaultModel>,
    pub rng: SeededRng,
    pub spec: Rc<CampaignSpec>,
}

impl ExactFaultHook for FaultSequence {
    fn on_trigger(&mut self, run: &mut ExactRun, translator: &mut Translator) -> Result<FaultContinuation> {
        if self.current.is_none() {
            let mappings = linux::maps::read(run.tracee.pid())?;
            let target = TargetThread { tracee: &run.tracee, mappings: &mappings, stack_base: run.stack_base };
            if let Some(planned) = self.model.choose_fault(&target, &mut self.rng)? {
                run.effects.description_suffix += &format!("; at {}, {}", run.instructions(), planned.label.fault);
                self.current = Some(planned.action.instantiate(&self.spec, 0)?);
            }
        }
        Ok(
            match self
                .current
                .as_mut()
                .map_or(Ok(FaultContinuation::Done), |fault| fault.on_trigger(run, translator))?
            {
                FaultContinuation::Done => {
                    self.current = None;
                    self.remaining_sites.pop_front().map_or(FaultContinuation::Done, |site| {
                        FaultContinuation::TriggerAgain(StopCondition::site(site))
                    })
                }
                other => other,
            },
        )
    }
}
