//! A log of the repeated `movs` and `stos` instructions that a process executes while its accesses are tracked.
//!
//! Compilers and the C library copy and fill memory with them, so a ptrace stop for each would dominate the tracking.
//! Translated code pushes their operands onto the log instead, and the tracer reads it at the next stop.

use crate::cache::CodeCache;
use crate::emit::{CodeBuffer, JumpFixup, RSP};
use crate::instruction::DecodedX86Instruction;
use crate::layout;
use iced_x86::{Mnemonic, OpKind};
use linux::tracee::GeneralPurposeRegisters;
use std::ops::Range;

/// An entry has the size of an element, `rcx`, `rsi`, `rdi` and the flags.
const ENTRY_BYTES: u64 = 5 * 8;
const MAX_ENTRIES: u64 = (layout::STRING_LOG.end - layout::STRING_LOG.start) / ENTRY_BYTES;

/// Whether an instruction is a repeated `movs` or `stos` with ordinary addresses.
pub(crate) fn can_log(instruction: &DecodedX86Instruction) -> bool {
    use Mnemonic::*;
    let inner = &instruction.0;
    instruction.has_rep_prefix()
        && matches!(inner.mnemonic(), Movsb | Movsw | Movsd | Movsq | Stosb | Stosw | Stosd | Stosq)
        && inner.op0_kind() == OpKind::MemoryESRDI
        && !inner.has_segment_prefix()
}

/// Emits code that logs an instruction which is about to be executed. The returned jump is taken if the log is full.
pub(crate) fn emit_entry(code: &mut CodeBuffer, instruction: &DecodedX86Instruction) -> JumpFixup {
    let is_full = code.count_down(layout::STRING_LOG_ROOM);
    code.store(layout::SPILLED_RSP, RSP);
    code.load(RSP, layout::STRING_LOG_TOP);
    code.emit(&[0x9c, 0x57]); // pushfq; push rdi
    // `stos` has no source, so its destination is logged twice.
    code.emit(&[if instruction.0.op1_kind() == OpKind::Register { 0x57 } else { 0x56 }]); // push rdi, or push rsi
    code.emit(&[0x51, 0x6a, instruction.0.memory_size().size() as u8]); // push rcx; push size
    code.store(layout::STRING_LOG_TOP, RSP);
    code.load(RSP, layout::SPILLED_RSP);
    is_full
}

pub(crate) fn clear(cache: &mut CodeCache) {
    cache.set_slot(layout::STRING_LOG_ROOM, MAX_ENTRIES);
    cache.set_slot(layout::STRING_LOG_TOP, layout::STRING_LOG.end);
}

/// Lists the bytes that the logged instructions may have accessed.
pub(crate) fn accessed_ranges(cache: &CodeCache) -> impl Iterator<Item = Range<u64>> {
    let entries = (cache.slot(layout::STRING_LOG_TOP)..layout::STRING_LOG.end).step_by(ENTRY_BYTES as usize);
    entries.flat_map(|entry| {
        let [size, rounds, source, destination, flags] = [0, 1, 2, 3, 4].map(|word| cache.slot(entry + 8 * word));
        [source, destination].map(|address| string_range(address, size, rounds, flags))
    })
}

/// Returns the bytes that a string instruction accesses in so many rounds from `address`, and at least those of one.
fn string_range(address: u64, size: u64, rounds: u64, flags: u64) -> Range<u64> {
    let length = size.saturating_mul(rounds.max(1));
    let runs_down = flags & GeneralPurposeRegisters::DIRECTION_FLAG != 0;
    let start = if runs_down { address.saturating_add(size).saturating_sub(length) } else { address };
    start..start.saturating_add(length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_plain_copies_and_fills_are_logged() {
        let is_logged = |bytes: &[u8]| can_log(&DecodedX86Instruction::decode(bytes, 0));
        assert!(is_logged(&[0xf3, 0x48, 0xa5])); // rep movsq
        assert!(is_logged(&[0xf3, 0xaa])); // rep stosb
        assert!(!is_logged(&[0xf3, 0xa6])); // repe cmpsb
        assert!(!is_logged(&[0x67, 0xf3, 0xa4])); // rep movsb with 32-bit addresses
        assert!(!is_logged(&[0x64, 0xf3, 0xa4])); // rep movsb from fs
        assert!(!is_logged(&[0xf2, 0x0f, 0x10, 0x06])); // movsd xmm0, [rsi]
    }

    #[test]
    fn a_range_follows_the_direction_flag() {
        assert_eq!(string_range(0x100, 8, 3, 0), 0x100..0x118);
        assert_eq!(string_range(0x100, 8, 3, GeneralPurposeRegisters::DIRECTION_FLAG), 0xf0..0x108);
    }
}
