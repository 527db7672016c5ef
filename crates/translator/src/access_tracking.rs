//! Tracks which 8-byte words of memory a process reads or writes. The result may include too many words, but never too
//! few.
//!
//! Translated code sets one byte in shadow memory for each word that it accesses. Some instructions, such as `repe
//! cmpsb`, access memory that their address operand does not describe. Unless it goes into the
//! [string log](crate::string_log), each of those starts a trace that is never linked to, so that the tracer gets
//! control first and records the access itself.

use crate::emit::{CodeBuffer, RAX, RCX, RDX};
use crate::instruction::DecodedX86Instruction;
use crate::layout;
use crate::transfers::EvaluatedMemoryOperand;
use anyhow::Result;
use iced_x86::{CodeSize, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory};
use indexmap::IndexSet;
use linux::PAGE_SIZE;
use linux::memory::{anonymous_file, data_ranges};
use linux::tracee::{GeneralPurposeRegisters, Tracee};
use rustc_hash::FxHashMap;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

const WORD_SIZE: u64 = 8;
const WORDS_PER_PAGE: u64 = PAGE_SIZE / WORD_SIZE;
/// The bits of an address that select its byte in shadow memory. Words that share a shadow byte count as accessed
/// together.
pub(crate) const SHADOW_BITS: u64 = (layout::SHADOW_WORDS - 1) * WORD_SIZE;
/// The largest single access, in bytes, that translated code marks in shadow memory.
const MAX_ACCESS_SIZE: usize = 64;
/// An upper bound on the number of bytes that `xsave` writes on any processor.
const MAX_XSAVE_SIZE: u64 = 16 << 10;

/// One bit for each word of a page.
type PageBitmap = [u64; WORDS_PER_PAGE as usize / 64];

/// A set of 8-byte words of memory that a process may have accessed. It holds `None` when it stands for all of memory.
pub struct AccessedWordSet(Option<FxHashMap<u32, PageBitmap>>);

impl Default for AccessedWordSet {
    fn default() -> Self {
        Self(Some(FxHashMap::default()))
    }
}

impl AccessedWordSet {
    /// Returns where the word at `address` is recorded: its page's key, the index in that page's bitmap, and the bit
    /// there.
    fn locate(address: u64) -> (u32, usize, u64) {
        (
            ((address & SHADOW_BITS) / PAGE_SIZE) as u32,
            (address % PAGE_SIZE / WORD_SIZE / 64) as usize,
            1 << (address / WORD_SIZE % 64),
        )
    }

    pub fn contains_word(&self, address: u64) -> bool {
        let (page, index, bit) = Self::locate(address);
        self.0.as_ref().is_none_or(|pages| pages.get(&page).is_some_and(|words| words[index] & bit != 0))
    }

    pub fn contains_page(&self, address: u64) -> bool {
        self.0.as_ref().is_none_or(|pages| pages.contains_key(&Self::locate(address).0))
    }

    /// Returns the number of pages with a word in the set, or `None` if the set stands for all of memory.
    pub fn page_count(&self) -> Option<u64> {
        self.0.as_ref().map(|pages| pages.len() as u64)
    }

    /// Makes the set stand for all of memory.
    pub fn add_all(&mut self) {
        self.0 = None;
    }

    /// Adds every word that overlaps a range of bytes.
    pub fn add(&mut self, range: Range<u64>) {
        if range.end.saturating_sub(range.start) > SHADOW_BITS {
            return self.add_all();
        }
        let mut address = range.start / WORD_SIZE * WORD_SIZE;
        while address < range.end && !range.is_empty() {
            let count = (range.end - address).div_ceil(WORD_SIZE).min(64 - address / WORD_SIZE % 64);
            self.add_words(address, u64::MAX >> (64 - count));
            address = address.saturating_add(count * WORD_SIZE);
        }
    }

    /// Adds a run of words. Bit 0 of `words` stands for the word at `address`, and the others for the following words
    /// in the same aligned group of 64.
    fn add_words(&mut self, address: u64, words: u64) {
        let (page, index, first) = Self::locate(address);
        if let Some(pages) = &mut self.0 {
            pages.entry(page).or_default()[index] |= words * first;
        }
    }
}

/// The memory, shared with the tracee, in which translated code marks the words that it accesses and counts its
/// branches.
pub(crate) struct AccessTrackingMemory {
    file: File,
    /// The accesses that translated code cannot mark, which the tracer has recorded instead.
    recorded_by_tracer: AccessedWordSet,
}

impl AccessTrackingMemory {
    pub fn new() -> Result<Self> {
        let file = anonymous_file("touches")?;
        file.set_len(layout::SHADOW_SIZE)?;
        Ok(Self { file, recorded_by_tracer: AccessedWordSet::default() })
    }

    pub fn map_into(&self, tracee: &mut Tracee) -> Result<()> {
        tracee.map_shared(
            self.file.as_fd(),
            &[(layout::SHADOW..layout::SHADOW + layout::SHADOW_SIZE, 0, libc::PROT_WRITE)],
        )
    }

    /// Records the accesses of an instruction that is about to execute, and that translated code does not mark.
    pub fn record(&mut self, instruction: &DecodedX86Instruction, registers: GeneralPurposeRegisters) {
        let inner = &instruction.0;
        if !has_predictable_accesses(inner) {
            return self.recorded_by_tracer.add_all();
        }
        let rounds = if instruction.has_rep_prefix() { registers.rcx } else { 1 };
        let runs_down = instruction.has_rep_prefix() && registers.flags & GeneralPurposeRegisters::DIRECTION_FLAG != 0;
        for EvaluatedMemoryOperand { operand, address, size } in instruction.accesses(registers) {
            let size = if is_xsave_or_xrstor(inner) { MAX_XSAVE_SIZE } else { size as u64 };
            let (Some(address), Some(length @ 1..)) = (address, size.checked_mul(rounds.max(1))) else {
                return self.recorded_by_tracer.add_all();
            };
            if operand.access() != OpAccess::NoMemAccess {
                let start = if runs_down { address.saturating_add(size).saturating_sub(length) } else { address };
                self.recorded_by_tracer.add(start..start.saturating_add(length));
            }
        }
    }

    pub fn record_range(&mut self, bytes: Range<u64>) {
        self.recorded_by_tracer.add(bytes);
    }

    /// Records that any word of memory may have been accessed.
    pub fn record_unknown(&mut self) {
        self.recorded_by_tracer.add_all();
    }

    /// Returns the accessed words, and the address and execution count of each of `branches` that was executed. Both
    /// records are then cleared.
    pub fn take(&mut self, branches: &IndexSet<u64>) -> Result<(AccessedWordSet, Vec<(u64, u64)>)> {
        let Self { file, recorded_by_tracer } = self;
        let mut counts = vec![[0; 8]; branches.len().min(layout::MAX_BRANCHES as usize)];
        file.read_exact_at(counts.as_flattened_mut(), layout::SHADOW_WORDS)?;
        let passed =
            branches.iter().copied().zip(counts.into_iter().map(u64::from_ne_bytes)).filter(|&(_, count)| count > 0);
        file.set_len(layout::SHADOW_WORDS)?;
        let mut accessed = std::mem::take(recorded_by_tracer);
        let mut marks = [0u8; PAGE_SIZE as usize];
        for offset in data_ranges(file)?.into_iter().flat_map(|range| range.step_by(PAGE_SIZE as usize)) {
            file.read_exact_at(&mut marks, offset)?;
            for (group, offset) in marks.as_chunks::<64>().0.iter().zip((offset..).step_by(64)) {
                if *group != [0; 64] {
                    let words = group.iter().rev().fold(0, |words, &mark| words << 1 | u64::from(mark != 0));
                    accessed.add_words(offset * WORD_SIZE, words);
                }
            }
        }
        // Truncating the file zeroes it and frees its pages.
        file.set_len(0)?;
        file.set_len(layout::SHADOW_SIZE)?;
        Ok((accessed, passed.collect()))
    }
}

fn is_xsave_or_xrstor(instruction: &iced_x86::Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 | Xrstor | Xrstor64)
}

/// Returns whether an instruction's operands describe all the memory that it accesses, and it leaves the `fs` base, on
/// which later addresses depend, unchanged.
fn has_predictable_accesses(instruction: &iced_x86::Instruction) -> bool {
    use Mnemonic::*;
    let has_bit_offset = instruction.op0_kind() == OpKind::Memory && instruction.op1_kind() == OpKind::Register;
    !instruction.is_vsib()
        && !instruction.is_invalid()
        && match instruction.mnemonic() {
            Bt | Btc | Btr | Bts => !has_bit_offset,
            Wrfsbase | Lfs | Clzero | Enter => false,
            _ => instruction.op0_register() != Register::FS,
        }
}

/// Returns the memory accesses of an instruction if translated code can mark them all, and `None` if the tracer has to
/// record them.
pub(crate) fn instrumentable_accesses(
    instruction: &DecodedX86Instruction,
    factory: &mut InstructionInfoFactory,
) -> Option<Vec<UsedMemory>> {
    let is_markable = |used: &UsedMemory| {
        let is_absolute = (used.base(), used.index()) == (Register::None, Register::None);
        (1..=MAX_ACCESS_SIZE).contains(&used.memory_size().size())
            && used.segment() != Register::GS
            && used.address_size() == CodeSize::Code64
            && [used.base(), used.index()].iter().all(|&register| register == Register::None || register.is_gpr64())
            && (is_absolute || i32::try_from(used.displacement() as i64).is_ok())
    };
    let used_memory = factory.info(&instruction.0).used_memory();
    let accesses: Vec<_> = used_memory.iter().filter(|used| used.access() != OpAccess::NoMemAccess).copied().collect();
    (has_predictable_accesses(&instruction.0) && !instruction.has_rep_prefix() && accesses.iter().all(is_markable))
        .then_some(accesses)
}

/// Emits code that sets the shadow byte of every word that a memory operand covers.
pub(crate) fn emit_shadow_marks(code: &mut CodeBuffer, used: &UsedMemory) -> Result<()> {
    let spills = [(layout::SPILLED_RAX, RAX), (layout::SPILL, RCX), (layout::SPILLED_RDX, RDX)];
    for (slot, register) in spills {
        code.store(slot, register);
    }
    code.load_address(Register::RAX, used)?;
    if used.segment() == Register::FS {
        code.load(RCX, layout::FS_BASE);
        code.emit(&[0x48, 0x8d, 0x04, 0x08]); // lea rax, [rax + rcx]
    }
    code.emit_relative(&[0x48, 0x8d, 0x15], layout::SHADOW); // lea rdx, [shadow]
    let last = used.memory_size().size() as u8 - 1;
    for offset in (0..last).step_by(WORD_SIZE as usize).chain([last]) {
        code.emit(&[0x48, 0x8d, 0x48, offset]); // lea rcx, [rax + offset]
        code.emit_relative(&[0xc4, 0xe2, 0xf2, 0xf5, 0x0d], layout::SHADOW_BITS); // pext rcx, rcx, [bits]
        code.emit(&[0xc6, 0x04, 0x0a, 1]); // mov byte [rdx + rcx], 1
    }
    for (slot, register) in spills {
        code.load(register, slot);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn recorded(bytes: &[u8], registers: GeneralPurposeRegisters) -> AccessedWordSet {
        let mut shadow = AccessTrackingMemory::new().unwrap();
        let instruction = DecodedX86Instruction::decode(bytes, 0);
        assert!(instrumentable_accesses(&instruction, &mut InstructionInfoFactory::new()).is_none(), "{instruction}");
        shadow.record(&instruction, registers);
        shadow.recorded_by_tracer
    }

    #[test]
    fn a_string_instruction_touches_all_its_rounds_in_its_direction() {
        let registers = GeneralPurposeRegisters { rsi: 0x1000, rdi: 0x2000, rcx: 3, ..Default::default() };
        let words =
            |touched: AccessedWordSet| Vec::from_iter((0..0x3000).step_by(8).filter(|&at| touched.contains_word(at)));
        let copy = [0xf3, 0x48, 0xa5]; // rep movsq
        assert_eq!(words(recorded(&copy, registers)), [0x1000, 0x1008, 0x1010, 0x2000, 0x2008, 0x2010]);
        let down = GeneralPurposeRegisters { flags: GeneralPurposeRegisters::DIRECTION_FLAG, ..registers };
        assert_eq!(words(recorded(&copy, down)), [0xff0, 0xff8, 0x1000, 0x1ff0, 0x1ff8, 0x2000]);
    }

    #[test]
    fn an_instruction_that_can_reach_anywhere_touches_all() {
        // bt [rax], rcx; vpgatherdd ymm0, [rax+ymm1*4], ymm2; wrfsbase rax
        for bytes in
            [&[0x48, 0x0f, 0xa3, 0x08][..], &[0xc4, 0xe2, 0x6d, 0x90, 0x04, 0x88], &[0xf3, 0x48, 0x0f, 0xae, 0xd0]]
        {
            assert_eq!(recorded(bytes, GeneralPurposeRegisters::default()).page_count(), None);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_range_adds_the_words_that_it_has_a_byte_of(start in 0u64..9000, length in 0u64..9000) {
            let mut touched = AccessedWordSet::default();
            touched.add(start..start + length);
            for word in (0..20_000).step_by(8) {
                prop_assert_eq!(touched.contains_word(word + 3), length > 0 && word < start + length && start < word + 8);
            }
        }
    }
}
