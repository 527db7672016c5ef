//! Flips bits in a thread that was stopped while it ran natively.

use crate::actions::skip::skip_next_instruction;
use crate::{
    FaultDescriptionColumns, FaultModelContext, FaultTargetThread, PlannedProgramFault, ProgramFaultAction,
    RandomSiteFaultModel, SeededRng, scope_ranges,
};
use anyhow::Result;
use linux::maps;
use linux::tracee::{Tracee, TraceeStop};
use tracer::objects::{self, CodeLocation};
use translator::{DecodedX86Instruction, RegisterOrMemoryWord};

/// The result of one attempt to flip bits in a stopped thread.
pub enum BitFlipAttemptOutcome {
    Applied(Box<AppliedFlip>),
    /// Nothing was flipped, because the fault cannot hit the thread where it is. The caller may try again later.
    Missed,
    /// Nothing was flipped, because stepping the thread ran it into this stop. The caller must handle the stop, or a
    /// signal would be lost.
    Interrupted(TraceeStop),
}

/// A bit fault that has been written to a thread's registers or memory.
pub struct AppliedFlip {
    pub label: FaultDescriptionColumns,
    /// The instruction at which the thread was stopped.
    pub location: CodeLocation,
    /// Whether any bit changed. A stuck-at fault changes nothing if the bits have that value already.
    pub has_effect: bool,
}

/// Lets `model` choose a bit fault at the thread's next instruction, and applies it.
///
/// `stack_base` is the stack pointer that the program started with. If that is not known, the end of the stack's
/// mapping stands in for it.
pub fn flip_stopped_thread(
    context: &FaultModelContext,
    model: &dyn RandomSiteFaultModel,
    tracee: &mut Tracee,
    stack_base: Option<u64>,
    rng: &mut SeededRng,
) -> Result<BitFlipAttemptOutcome> {
    let mappings = maps::read(tracee.pid())?;
    let address = tracee.registers.instruction_pointer();
    let Some(code) = mappings.iter().find(|mapping| mapping.range.contains(&address)) else {
        return Ok(BitFlipAttemptOutcome::Missed);
    };
    if !context.spec.scope.is_empty() && !scope_ranges(context, code).iter().any(|range| range.contains(&address)) {
        return Ok(BitFlipAttemptOutcome::Missed);
    }
    if context.spec.bits.avoids_loader && objects::is_loader_mapping(code) {
        return Ok(BitFlipAttemptOutcome::Missed);
    }
    let stack_end = || mappings.iter().find(|mapping| mapping.is_named("[stack]")).map_or(0, |stack| stack.range.end);
    let target = FaultTargetThread {
        tracee,
        mappings: &mappings,
        stack_base: stack_base.unwrap_or_else(stack_end),
        other_stack_pointers: &[],
    };
    let applied = |label, has_effect| {
        let location = CodeLocation::resolve(address, &mappings, &context.objects);
        Ok(BitFlipAttemptOutcome::Applied(Box::new(AppliedFlip { label, location, has_effect })))
    };
    let (label, flip) = match model.choose_fault(&target, rng)? {
        Some(PlannedProgramFault { label, action: ProgramFaultAction::Flip(flip) }) => (label, flip),
        Some(PlannedProgramFault { label, action: ProgramFaultAction::Skip }) => {
            skip_next_instruction(tracee)?;
            tracee.flush_registers()?;
            return applied(label, true);
        }
        _ => return Ok(BitFlipAttemptOutcome::Missed),
    };
    if flip.afterwards {
        // A system call may block, and the tracer with it.
        if DecodedX86Instruction::decode_next(tracee)?.is_system_call() {
            return Ok(BitFlipAttemptOutcome::Missed);
        }
        match tracee.step()? {
            None => {}
            Some(TraceeStop::Paused) => return Ok(BitFlipAttemptOutcome::Missed),
            Some(stop) => return Ok(BitFlipAttemptOutcome::Interrupted(stop)),
        }
    }
    let [old, new] = match flip.word.modify(tracee, |old| flip.corrupt(old, context.spec.bits.stuck_at)) {
        // Another thread may have unmapped the memory since it was chosen.
        Err(_) if matches!(flip.word, RegisterOrMemoryWord::Memory(_)) => return Ok(BitFlipAttemptOutcome::Missed),
        values => values?,
    };
    tracee.flush_registers()?;
    applied(label, old != new)
}
