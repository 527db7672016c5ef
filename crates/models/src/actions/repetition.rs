//! Intermittent bit faults, which recur at a fixed interval of instructions.

use crate::{FaultPersistence, ProgramCampaignSpec};
use anyhow::Result;
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};

/// The number of intervals into which the golden run's length is divided, unless `--every` gives the interval.
const DEFAULT_INTERVALS: u64 = 100;

/// A hook that repeats a fault at a fixed interval, until the run is as long as the golden run.
struct IntermittentFaultHook<F> {
    /// The fault in its initial state, which is cloned for each occurrence.
    prototype: F,
    current: Option<F>,
    interval: u64,
    end: u64,
}

/// Boxes a fault's hook, and makes it recur if the campaign asks for intermittent faults.
pub fn with_persistence<F: InjectionHook + Clone + 'static>(
    fault: F,
    spec: &ProgramCampaignSpec,
    golden_length: u64,
) -> Box<dyn InjectionHook> {
    if spec.persistence != Some(FaultPersistence::Intermittent) {
        return Box::new(fault);
    }
    let every = spec.bits.every.unwrap_or(golden_length.div_ceil(DEFAULT_INTERVALS));
    Box::new(IntermittentFaultHook { prototype: fault, current: None, interval: every, end: golden_length })
}

impl<F: InjectionHook + Clone> InjectionHook for IntermittentFaultHook<F> {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        Ok(match self.current.get_or_insert_with(|| self.prototype.clone()).on_trigger(run)? {
            FaultHookNextAction::Done if run.instructions().saturating_add(self.interval) < self.end => {
                self.current = None;
                FaultHookNextAction::after(self.interval, run)
            }
            other => other,
        })
    }
}
