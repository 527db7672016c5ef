//! Stuck-at faults. The translator forces the stuck bits to their value before each instruction that could read them.

use crate::emit::{CodeBuffer, RAX, RCX};
use crate::instruction::DecodedX86Instruction;
use crate::layout;
use crate::operands::RegisterId;
use crate::word::RegisterOrMemoryWord;
use anyhow::Result;
use iced_x86::{InstructionInfoFactory, OpAccess};
use linux::tracee::GeneralPurposeRegisters;
use linux::tracee::Tracee;

/// The bit position of the overflow flag in `rflags`.
const OVERFLOW_FLAG: u32 = 11;

/// A stuck-at fault: bits of one register or memory word that keep a fixed value.
#[derive(Clone, Copy)]
pub struct StuckBits {
    /// The word that has the stuck bits. It cannot be the program counter.
    pub word: RegisterOrMemoryWord,
    /// Which bits of the word are stuck.
    pub mask: u64,
    /// The value at which the bits in `mask` are stuck.
    pub value: u64,
}

/// The part of a stuck-at fault that translated code depends on. The masks and the address are passed in slots, so
/// faults of one kind share their translations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StuckBitsTranslationKey {
    /// The stuck bits are in this register, in the 64-bit word with this index.
    Register(RegisterId, usize),
    /// The stuck bits are flags. This holds the value of the direction flag, if that is one of them.
    Flags(Option<bool>),
    Memory,
}

impl StuckBits {
    pub(crate) fn kind(self) -> StuckBitsTranslationKey {
        match self.word {
            RegisterOrMemoryWord::Register(RegisterId::Flags, _) => StuckBitsTranslationKey::Flags(
                (self.mask & GeneralPurposeRegisters::DIRECTION_FLAG != 0)
                    .then_some(self.value & GeneralPurposeRegisters::DIRECTION_FLAG != 0),
            ),
            RegisterOrMemoryWord::Register(storage, index) => StuckBitsTranslationKey::Register(storage, index),
            RegisterOrMemoryWord::Memory(_) => StuckBitsTranslationKey::Memory,
        }
    }

    /// Returns the address and value of each slot from which translated code reads this fault.
    pub(crate) fn slots(self) -> [(u64, u64); 3] {
        let as_spilled = |bits: u64| match self.word {
            RegisterOrMemoryWord::Register(RegisterId::Flags, _) => (bits & 0xff) << 8 | bits >> OVERFLOW_FLAG & 1,
            _ => bits,
        };
        [
            (layout::STUCK_KEEP, !as_spilled(self.mask)),
            (layout::STUCK_SET, as_spilled(self.mask & self.value)),
            (layout::STUCK_ADDRESS, if let RegisterOrMemoryWord::Memory(address) = self.word { address } else { 0 }),
        ]
    }

    /// Forces the bits from the tracer, as translated code would. Returns false if the word is in memory that the
    /// program cannot write to any more.
    pub(crate) fn force(self, tracee: &mut Tracee) -> Result<bool> {
        let forced = |old: u64| old & !self.mask | self.value & self.mask;
        match self.word {
            RegisterOrMemoryWord::Memory(address) => {
                Ok(tracee.read_words(address).and_then(|[old]| tracee.write_words(address, &[forced(old)])).is_ok())
            }
            word => word.modify(tracee, forced).map(|_| true),
        }
    }
}

impl StuckBitsTranslationKey {
    /// Returns whether an instruction could read the stuck bits. Any system call could.
    pub(crate) fn is_read_by(self, instruction: &DecodedX86Instruction, factory: &mut InstructionInfoFactory) -> bool {
        let info = factory.info(&instruction.0);
        instruction.is_system_call()
            || match self {
                Self::Register(storage, _) => {
                    info.used_registers().iter().any(|used| RegisterId::from_register(used.register()) == Some(storage))
                }
                Self::Flags(_) => instruction.0.rflags_read() != 0,
                Self::Memory => info.used_memory().iter().any(|used| used.access() != OpAccess::Write),
            }
    }

    /// Emits the code that forces the stuck bits. `may_fault` is called just before the access to stuck memory, where
    /// `rax` and `rcx` are spilled.
    pub(crate) fn emit(self, code: &mut CodeBuffer, may_fault: impl FnOnce(&CodeBuffer)) {
        let force_register = |code: &mut CodeBuffer, register: u8| {
            for (opcode, slot) in [(0x23, layout::STUCK_KEEP), (0x0b, layout::STUCK_SET)] {
                code.emit_relative(&[0x48 | register >> 3 << 2, opcode, (register & 7) << 3 | 5], slot); // and, or
            }
        };
        let force_slot = |code: &mut CodeBuffer, slot: u64| {
            code.load(RAX, slot);
            force_register(code, RAX);
            code.store(slot, RAX);
        };
        code.store(layout::SPILLED_RAX, RAX);
        code.emit(&[0x9f, 0x0f, 0x90, 0xc0]); // lahf; seto al
        code.store(layout::SPILLED_FLAGS, RAX);
        match self {
            Self::Register(RegisterId::General(0), _) => force_slot(code, layout::SPILLED_RAX),
            Self::Register(RegisterId::General(number), _) => force_register(code, number as u8),
            Self::Register(storage, index) => {
                let [store, load] = spill_opcodes(storage, index);
                code.emit_relative(&store, layout::SPILLED_VECTOR);
                force_slot(code, layout::SPILLED_VECTOR + 8 * index as u64);
                code.emit_relative(&load, layout::SPILLED_VECTOR);
            }
            Self::Flags(direction) => {
                force_slot(code, layout::SPILLED_FLAGS);
                code.emit(direction.map(|set| 0xfc | u8::from(set)).as_slice()); // cld, std
            }
            Self::Memory => {
                code.store(layout::SPILL, RCX);
                code.load(RAX, layout::STUCK_ADDRESS);
                code.load(RCX, layout::STUCK_KEEP);
                may_fault(code);
                code.emit(&[0x48, 0x21, 0x08]); // and [rax], rcx
                code.load(RCX, layout::STUCK_SET);
                code.emit(&[0x48, 0x09, 0x08]); // or [rax], rcx
                code.load(RCX, layout::SPILL);
            }
        }
        code.load(RAX, layout::SPILLED_FLAGS);
        code.emit(&[0x04, 0x7f, 0x9e]); // add al, 0x7f; sahf
        code.load(RAX, layout::SPILLED_RAX);
    }
}

/// Returns the encodings, without their `rip`-relative displacement, of a store and a load of a vector or mask
/// register. They are wide enough to reach `word`, and lose none of the register's other bits.
fn spill_opcodes(storage: RegisterId, word: usize) -> [Vec<u8>; 2] {
    let (RegisterId::Vector(number) | RegisterId::Mask(number)) = storage else { return [Vec::new(), Vec::new()] };
    // Bits 3 and 4 of the register's number go into the prefix.
    let high = number as u8 >> 3 & 1;
    let highest = number as u8 >> 4;
    let (prefix, opcodes) = match storage {
        RegisterId::Mask(_) => (vec![0xc4, 0xe1, 0xf8], [0x91, 0x90]), // kmovq
        _ if word < 2 && highest == 0 => (vec![0xf3, 0x40 | high << 2, 0x0f], [0x7f, 0x6f]), // movdqu
        _ if is_x86_feature_detected!("avx512f") => {
            (vec![0x62, 0xf1 ^ high << 7 ^ highest << 4, 0xfe, 0x48], [0x7f, 0x6f]) // vmovdqu64 zmm
        }
        _ => (vec![0xc5, 0xfe ^ high << 7], [0x7f, 0x6f]), // vmovdqu ymm
    };
    opcodes.map(|opcode| [&prefix[..], &[opcode, (number as u8 & 7) << 3 | 5]].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(storage: RegisterId, word: usize) -> [String; 2] {
        spill_opcodes(storage, word)
            .map(|start| DecodedX86Instruction::decode(&[&start[..], &[0; 4]].concat(), 0).to_string())
    }

    #[test]
    fn the_moves_name_the_register_that_is_stuck() {
        assert_eq!(shown(RegisterId::Vector(9), 1), ["movdqu [9], xmm9", "movdqu xmm9, [9]"]);
        assert_eq!(shown(RegisterId::Mask(3), 0), ["kmovq [9], k3", "kmovq k3, [9]"]);
        for number in (0..32).filter(|&number| number < 16 || is_x86_feature_detected!("avx512f")) {
            assert!(shown(RegisterId::Vector(number), 2)[0].ends_with(&format!("mm{number}")));
        }
    }
}
