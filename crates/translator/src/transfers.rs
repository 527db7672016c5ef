//! The data that an instruction moves between the processor and memory.

use crate::instruction::DecodedX86Instruction;
use crate::operands::RegisterId;
use iced_x86::{InstructionInfoFactory, OpAccess, Register, UsedMemory};
use linux::tracee::GeneralPurposeRegisters;

/// One load or store, or both, that an instruction performs on a range of memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InstructionMemoryAccess {
    pub address: u64,
    /// The size of the access in bytes.
    pub size: usize,
    pub reads: bool,
    pub writes: bool,
}

/// A memory operand of an instruction, evaluated for given register values.
pub(crate) struct EvaluatedMemoryOperand {
    pub operand: UsedMemory,
    /// The operand's address, or `None` if it cannot be computed.
    pub address: Option<u64>,
    /// The size in bytes, which for a repeated instruction is that of one iteration. It is 0 if the size is not fixed.
    pub size: usize,
}

impl DecodedX86Instruction {
    /// Returns the instruction's memory transfers, with the reads first. A repeated string instruction reports its
    /// first iteration. Masked instructions, gathers and scatters report none.
    pub fn transfers(&self, registers: GeneralPurposeRegisters) -> Vec<InstructionMemoryAccess> {
        if self.0.op_mask() != Register::None || self.0.is_vsib() || (self.has_rep_prefix() && registers.rcx == 0) {
            return Vec::new();
        }
        let transfer = |EvaluatedMemoryOperand { operand, address, size }| {
            Some(InstructionMemoryAccess {
                address: address.filter(|_| size > 0)?,
                size,
                reads: !matches!(operand.access(), OpAccess::Write | OpAccess::CondWrite),
                writes: !matches!(operand.access(), OpAccess::Read | OpAccess::CondRead),
            })
        };
        let mut transfers: Vec<_> = self.accesses(registers).into_iter().filter_map(transfer).collect();
        transfers.sort_by_key(|transfer| !transfer.reads);
        transfers
    }

    /// Evaluates the instruction's explicit and implicit memory operands.
    pub(crate) fn accesses(&self, mut registers: GeneralPurposeRegisters) -> Vec<EvaluatedMemoryOperand> {
        let mut value = |register, _, _| match (register, RegisterId::from_register(register)) {
            (Register::FS, _) => Some(registers.fs_base),
            (Register::GS, _) => Some(registers.gs_base),
            (_, Some(RegisterId::General(number))) => {
                Some(*registers.general_mut(number) & u64::MAX >> (64 - 8 * register.size()))
            }
            _ => Some(0),
        };
        let access = |used: &UsedMemory| {
            let size = if self.has_rep_prefix() { self.0.memory_size() } else { used.memory_size() }.size();
            EvaluatedMemoryOperand { operand: *used, address: used.virtual_address(0, &mut value), size }
        };
        InstructionInfoFactory::new().info(&self.0).used_memory().iter().map(access).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn transfers(bytes: &[u8]) -> Vec<(u64, usize, bool, bool)> {
        let registers =
            GeneralPurposeRegisters { rbx: 0x100, rsi: 0x200, rdi: 0x300, rsp: 0x400, rcx: 2, ..Default::default() };
        let all = DecodedX86Instruction::decode(bytes, 0x1000).transfers(registers);
        all.iter().map(|transfer| (transfer.address, transfer.size, transfer.reads, transfer.writes)).collect()
    }

    #[test]
    fn explicit_and_implied_accesses_have_their_addresses() {
        assert_eq!(transfers(&[0x01, 0x44, 0x8b, 0x04]), [(0x10c, 4, true, true)]); // add [rbx+rcx*4+4], eax
        assert_eq!(transfers(&[0xff, 0x33]), [(0x100, 8, true, false), (0x3f8, 8, false, true)]); // push [rbx]
        assert_eq!(transfers(&[0xf3, 0xa4]), [(0x200, 1, true, false), (0x300, 1, false, true)]); // rep movsb
        assert_eq!(transfers(&[0x8a, 0x05, 1, 0, 0, 0]), [(0x1007, 1, true, false)]); // mov al, [rip+1]
        assert_eq!(transfers(&[0x48, 0x8d, 0x03]), []); // lea rax, [rbx]
    }
}
