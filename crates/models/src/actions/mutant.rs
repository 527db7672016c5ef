//! The fault that the `mutate` model injects: replacement bytes for one instruction.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer::hook::{ExactRunInjectionContext, FaultHookNextAction, InjectionHook};

/// A mutation of machine code: the bytes that replace the instruction at an address.
#[derive(Clone, Serialize, Deserialize)]
pub struct CodeMutant {
    pub(crate) address: u64,
    pub(crate) bytes: Vec<u8>,
}

impl InjectionHook for CodeMutant {
    fn on_trigger(&mut self, run: &mut ExactRunInjectionContext) -> Result<FaultHookNextAction> {
        // The run can be at another address only if the program is not deterministic.
        if run.tracee.registers.rip == self.address {
            run.tracee.poke(self.address, &self.bytes)?;
            run.record_memory_write(self.address..self.address + self.bytes.len() as u64)?;
            run.effects.applied = true;
        }
        Ok(FaultHookNextAction::Done)
    }
}
