//! Flips bits in a thread that was stopped while it ran natively.

use crate::{
    FaultAction, FaultLabel, FaultModelContext, PlannedFault, RandomFaultModel, SeededRng, TargetThread, scope_ranges,
};
use anyhow::Result;
use linux::maps;
use linux::tracee::{Tracee, TraceeStop};
use tracer::objects::CodeLocation;
use translator::{DecodedInstruction, RegisterOrMemoryWord};

/// The result of one attempt to flip bits in a stopped thread.
pub enum FlipAttempt {
    Applied(Box<AppliedFlip>),
    /// Nothing was flipped, because the fault cannot hit the thread where it is. The caller may try again later.
    Missed,
    /// Nothing was flipped, because stepping the thread ran it into this stop. The caller must handle the stop, or a
    /// signal would be lost.
    Interrupted(TraceeStop),
}

/// A bit fault that has been written to a thread's registers or memory.
pub struct AppliedFlip {
    pub label: FaultLabel,
    /// The instruction at which the thread was stopped.
    pub location: CodeLocation,
    /// Whether any bit changed. A stuck-at fault changes nothing if the bits have that value already.
    pub has_effect: bool,
}

/// Lets `model` choose a bit fault at the thread's next instruction, and applies it.
///
/// `stack_base` is the stack pointer that the program started with. If that is not known, the end of the stack's mapping
/// stands in for it.
pub fn flip_stopped_thread(
    context: &FaultModelContext,
    model: &dyn RandomFaultModel,
    tracee: &mut Tracee,
    stack_base: Option<u64>,
    rng: &mut SeededRng,
) -> Result<FlipAttempt> {
    let mappings = maps::read(tracee.pid())?;
    let address = tracee.registers.instruction_pointer();
    let Some(code) = mappings.iter().find(|mapping| mapping.range.contains(&address)) else {
        return Ok(FlipAttempt::Missed);
    };
    if !context.spec.scope.is_empty() && !scope_ranges(context, code).iter().any(|range| range.contains(&address)) {
        return Ok(FlipAttempt::Missed);
    }
    let stack_end = || mappings.iter().find(|mapping| mapping.is_named("[stack]")).map_or(0, |stack| stack.range.end);
    let target = TargetThread { tracee, mappings: &mappings, stack_base: stack_base.unwrap_or_else(stack_end) };
    let Some(PlannedFault { label, action: FaultAction::Flip(flip) }) = model.choose_fault(&target, rng)? else {
        return Ok(FlipAttempt::Missed);
    };
    if flip.afterwards {
        // A system call may block, and the tracer with it.
        if DecodedInstruction::decode_next(tracee)?.is_system_call() {
            return Ok(FlipAttempt::Missed);
        }
        match tracee.step()? {
            None => {}
            Some(TraceeStop::Paused) => return Ok(FlipAttempt::Missed),
            Some(stop) => return Ok(FlipAttempt::Interrupted(stop)),
        }
    }
    let [old, new] = match flip.word.modify(tracee, |old| flip.corrupt(old, context.spec.bits.stuck_at)) {
        // Another thread may have unmapped the memory since it was chosen.
        Err(_) if matches!(flip.word, RegisterOrMemoryWord::Memory(_)) => return Ok(FlipAttempt::Missed),
        values => values?,
    };
    tracee.flush_registers()?;
    let location = CodeLocation::resolve(address, &mappings, &context.objects);
    Ok(FlipAttempt::Applied(Box::new(AppliedFlip { label, location, has_effect: old != new })))
}
