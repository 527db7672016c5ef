//! The fault that the `mutate` model injects: replacement bytes for one instruction.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tracer::run::{ExactFaultHook, ExactRun, FaultContinuation};
use translator::Translator;

#[derive(Clone, Serialize, Deserialize)]
pub struct CodeMutant {
    pub(crate) address: u64,
    pub(crate) bytes: Vec<u8>,
}

impl ExactFaultHook for CodeMutant {
    fn on_trigger(&mut self, run: &mut ExactRun, translator: &mut Translator) -> Result<FaultContinuation> {
        // Only a golden run that does not repeat can be somewhere else.
        if run.tracee.registers.rip == self.address {
            run.tracee.poke(self.address, &self.bytes)?;
            run.record_memory_write(translator, self.address..self.address + self.bytes.len() as u64)?;
            run.effects.applied = true;
        }
        Ok(FaultContinuation::Done)
    }
}
