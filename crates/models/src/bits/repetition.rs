//! Bit faults that come more than once in a run.

use crate::{CampaignSpec, FaultPersistence};
use anyhow::Result;
use tracer::hook::{FaultContinuation, FaultTarget, InjectionHook};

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
pub fn with_persistence<F: InjectionHook + Clone + 'static>(
    fault: F,
    spec: &CampaignSpec,
    golden_length: u64,
) -> Box<dyn InjectionHook> {
    if spec.persistence != Some(FaultPersistence::Intermittent) {
        return Box::new(fault);
    }
    let every = spec.bits.every.unwrap_or(golden_length.div_ceil(DEFAULT_INTERVALS));
    Box::new(IntermittentFault { prototype: fault, current: None, interval: every, end: golden_length })
}

impl<F: InjectionHook + Clone> InjectionHook for IntermittentFault<F> {
    fn on_trigger(&mut self, run: &mut FaultTarget) -> Result<FaultContinuation> {
        Ok(match self.current.get_or_insert_with(|| self.prototype.clone()).on_trigger(run)? {
            FaultContinuation::Done if run.instructions().saturating_add(self.interval) < self.end => {
                self.current = None;
                FaultContinuation::after(self.interval, run)
            }
            other => other,
        })
    }
}
