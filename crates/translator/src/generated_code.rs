//! Generated code: code in memory that is writable or shared, as a JIT compiler's is.
//!
//! Such code can change without a system call. Each translation of it therefore begins by comparing a CRC of the
//! program's bytes with that of the bytes that were translated. Unlike write protection, this is invisible to the
//! program, needs no state in a process, and lets runs that have different code at one address share the cache.
//!
//! A change takes effect at the next taken branch, which is all that the architecture promises.

use crate::emit::{CodeBuffer, JumpFixup, RAX, RCX};
use crate::layout;
use linux::tracee::Tracee;
use std::ops::Range;

const WORD_BYTES: usize = 8;
/// The CRC-32C polynomial, reflected, which the `crc32` instruction uses.
const POLYNOMIAL: u32 = 0x82f6_3b78;

/// The generated code that a trace was translated from.
pub struct GeneratedCodeSource {
    bytes: Box<[u8]>,
    /// The jump that is taken in place of entering the trace if the code has changed.
    pub if_changed: JumpFixup,
}

/// Adds bytes to a CRC as the `crc32` instruction does.
fn update_crc(crc: u32, bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { POLYNOMIAL } else { 0 };
    bytes.iter().fold(crc, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

/// Divides `length` bytes into the loads that read them: words, of which the last may overlap, or else single bytes.
fn loads(length: usize) -> impl Iterator<Item = Range<usize>> {
    let size = if length < WORD_BYTES { 1 } else { WORD_BYTES };
    (0..length).step_by(size).map(move |start| start.min(length - size)).map(move |start| start..start + size)
}

impl GeneratedCodeSource {
    /// Emits code that jumps to `body` if the program still has `bytes` at the address `start`. Also returns the
    /// offset in `code` of each load, which faults if the program's memory is gone.
    pub fn emit_check(code: &mut CodeBuffer, start: u64, bytes: &[u8], body: u64) -> (Self, Vec<u16>) {
        code.store(layout::SPILL, RCX);
        code.store(layout::SPILLED_RAX, RAX);
        code.load_immediate(RAX, start);
        code.emit(&[0xb9, 0, 0, 0, 0]); // mov ecx, 0
        let mut crc = 0;
        let mut offsets = Vec::new();
        for load in loads(bytes.len()) {
            offsets.push(code.bytes.len() as u16);
            code.emit(match load.len() {
                1 => &[0xf2, 0x0f, 0x38, 0xf0, 0x88],       // crc32 ecx, byte [rax + offset]
                _ => &[0xf2, 0x48, 0x0f, 0x38, 0xf1, 0x88], // crc32 rcx, qword [rax + offset]
            });
            code.emit(&(load.start as u32).to_le_bytes());
            crc = update_crc(crc, &bytes[load]);
        }
        code.emit(&[0x8d, 0x89]); // lea ecx, [rcx - crc]
        code.emit(&crc.wrapping_neg().to_le_bytes());
        code.load(RAX, layout::SPILLED_RAX);
        let unchanged = code.jump_if_rcx_zero();
        code.load(RCX, layout::SPILL);
        let if_changed = code.jump_with_fixup();
        code.bind_short_jump(unchanged);
        code.load(RCX, layout::SPILL);
        code.jump(body);
        (Self { bytes: bytes.into(), if_changed }, offsets)
    }

    /// Whether a process has these bytes at the address `start`, and within the executable addresses `bounds`.
    pub fn is_unchanged(&self, tracee: &Tracee, start: u64, bounds: &Range<u64>) -> bool {
        let mut current = vec![0; self.bytes.len()];
        start + current.len() as u64 <= bounds.end
            && tracee.peek(start, &mut current).is_ok_and(|length| current[..length] == *self.bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crc_is_the_one_that_the_processor_computes() {
        // This is the check value that the catalogue of CRC algorithms gives for CRC-32C.
        assert_eq!(!update_crc(!0, b"123456789"), 0xe306_9283);
    }

    #[test]
    fn the_loads_read_every_byte_and_no_other() {
        for length in 1..100 {
            let read: std::collections::BTreeSet<_> = loads(length).flatten().collect();
            assert!(read.into_iter().eq(0..length), "{length}");
        }
    }
}
