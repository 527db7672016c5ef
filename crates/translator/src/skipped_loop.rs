//! Counts the instructions of a thread that is caught in a [register loop](crate::register_loop), without executing
//! them.
//!
//! The thread keeps the registers with which it was found in the loop, and is recognised by them whenever it gets
//! another turn. They are then out of date, which matters only if the thread gets out of the loop in some other way: by
//! a signal, or because its code is replaced. The caller has to discard such a run.

use crate::regions::CodeRegionId;
use crate::register_loop;
use crate::translator::{Translator, TranslatorState};
use linux::tracee::{GeneralPurposeRegisters, Tracee};

/// A loop whose instructions are counted and not executed.
#[derive(Clone, Copy)]
pub struct SkippedLoop {
    registers: GeneralPurposeRegisters,
    region: CodeRegionId,
    /// Whether the thread has had to go on with its outdated registers, because the loop's code was gone.
    pub has_lost_code: bool,
}

impl Translator {
    /// Has the loop that the running thread is in skipped from now on, if the thread is sure to stay in it until the run
    /// has executed `limit` instructions. Returns whether that is so. Fault sites are no longer counted afterwards.
    pub fn skip_endless_loop(&self, tracee: &Tracee, state: &mut TranslatorState, limit: u64) -> bool {
        let registers = tracee.registers.normalized();
        let Some((region, bounds)) = self.regions.find(&state.code, registers.rip) else { return false };
        let fetch = |address, bytes: &mut [u8]| match bounds.contains(&address) {
            true => {
                let length = bytes.len().min((bounds.end - address) as usize);
                tracee.peek(address, &mut bytes[..length]).unwrap_or(0)
            }
            false => 0,
        };
        let is_endless = !self.regions[region].is_generated()
            && registers.is_64_bit()
            && registers.flags & GeneralPurposeRegisters::TRAP_FLAG == 0
            && register_loop::is_caught_for(limit.saturating_sub(state.count.instructions), registers, fetch);
        state.skipped_loop = is_endless.then_some(SkippedLoop { registers, region, has_lost_code: false });
        is_endless
    }

    /// Returns whether the running thread is the one whose loop is skipped.
    pub(crate) fn is_in_skipped_loop(&self, tracee: &Tracee, state: &mut TranslatorState) -> bool {
        let registers = tracee.registers.normalized();
        let Some(skipped) = state.skipped_loop.as_mut().filter(|skipped| skipped.registers == registers) else {
            return false;
        };
        let region = self.regions.find(&state.code, registers.rip).map(|(region, _)| region);
        skipped.has_lost_code |= region != Some(skipped.region);
        !skipped.has_lost_code
    }
}
