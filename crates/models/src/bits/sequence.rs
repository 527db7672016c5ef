//! Several different bit faults in one run.

use crate::{CampaignSpec, RandomFaultModel, SeededRng, TargetThread};
use anyhow::Result;
use std::collections::VecDeque;
use std::rc::Rc;
use tracer::hook::{FaultContinuation, InjectableRunState, InjectionHook};
use translator::StopCondition;

/// The hook that injects several faults into one run, for `--per-run`. Each later fault is chosen in the state that the
/// earlier ones have left.
pub struct FaultSequence {
    /// The hook of the fault that is being applied, or `None` between two faults.
    pub current: Option<Box<dyn InjectionHook>>,
    /// The numbers of the fault sites at which the later faults are injected, in ascending order.
    pub remaining_sites: VecDeque<u64>,
    pub model: Rc<dyn RandomFaultModel>,
    pub rng: SeededRng,
    pub spec: Rc<CampaignSpec>,
}

impl InjectionHook for FaultSequence {
    fn on_trigger(&mut self, run: &mut InjectableRunState) -> Result<FaultContinuation> {
        if self.current.is_none() {
            let mappings = linux::maps::read(run.tracee.pid())?;
            let target = TargetThread { tracee: run.tracee, mappings: &mappings, stack_base: run.stack_base };
            if let Some(planned) = self.model.choose_fault(&target, &mut self.rng)? {
                run.effects.description_suffix += &format!("; at {}, {}", run.instructions(), planned.label.fault);
                // These faults are transient, so they do not need the golden run's length.
                self.current = Some(planned.action.instantiate(&self.spec, 0)?);
            }
        }
        let continuation = match &mut self.current {
            Some(fault) => fault.on_trigger(run)?,
            None => FaultContinuation::Done,
        };
        if !matches!(continuation, FaultContinuation::Done) {
            return Ok(continuation);
        }
        self.current = None;
        Ok(match self.remaining_sites.pop_front() {
            Some(site) => FaultContinuation::TriggerAgain(StopCondition::site(site)),
            None => FaultContinuation::Done,
        })
    }
}
