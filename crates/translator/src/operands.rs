//! The registers, and the bits in them, that an instruction reads and writes.

use crate::instruction::DecodedX86Instruction;
use iced_x86::{InstructionInfoFactory, OpAccess, OpKind, Register, RflagsBits};
use serde::{Deserialize, Serialize};

/// A whole architectural register, whichever part of it an instruction names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum RegisterId {
    /// A general-purpose register, by its number in the instruction encoding.
    General(usize),
    /// An `xmm`, `ymm` or `zmm` register, by number.
    Vector(usize),
    /// An AVX-512 mask register, by number.
    Mask(usize),
    Flags,
    ProgramCounter,
}

/// Whether an instruction reads or writes a register operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperandAccess {
    Read,
    Write,
}

/// A register that an instruction reads or writes, at the width that the instruction names, so `eax` has 32 bits. A
/// register that is both read and written makes two operands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegisterOperand {
    pub name: String,
    /// The whole register that the operand is a part of.
    pub storage: RegisterId,
    pub access: OperandAccess,
    /// The positions of the operand's bits within the whole register.
    pub bits: Vec<u16>,
}

/// The flags that ordinary programs use, each with its bit position in `rflags`.
const FLAGS: [(u32, u16); 7] = [
    (RflagsBits::CF, 0),
    (RflagsBits::PF, 2),
    (RflagsBits::AF, 4),
    (RflagsBits::ZF, 6),
    (RflagsBits::SF, 7),
    (RflagsBits::DF, 10),
    (RflagsBits::OF, 11),
];

impl RegisterOperand {
    pub fn program_counter() -> Self {
        Self {
            name: "rip".into(),
            storage: RegisterId::ProgramCounter,
            access: OperandAccess::Read,
            bits: (0..64).collect(),
        }
    }

    /// Looks up a register by the name that results give it, such as `eax` or `flags`.
    pub fn from_name(wanted: &str) -> Option<Self> {
        match wanted {
            "rip" => Some(Self::program_counter()),
            "flags" => Some(Self::flags(u32::MAX, OperandAccess::Read)),
            _ => Self::register(
                Register::values().find(|&register| register_name(register) == wanted)?,
                OperandAccess::Read,
            ),
        }
    }

    fn register(register: Register, access: OperandAccess) -> Option<Self> {
        let first = if matches!(register, Register::AH | Register::BH | Register::CH | Register::DH) { 8 } else { 0 };
        let bits = (first..first + 8 * register.size() as u16).collect();
        Some(Self { name: register_name(register), storage: RegisterId::from_register(register)?, access, bits })
    }

    fn flags(used: u32, access: OperandAccess) -> Self {
        let bits = FLAGS.iter().filter(|(flag, _)| used & flag != 0).map(|&(_, bit)| bit).collect();
        Self { name: "flags".into(), storage: RegisterId::Flags, access, bits }
    }

    /// Converts a position in the whole register to the bit number that users see. A flag keeps its position in
    /// `rflags`, and `ah` has bits 0 to 7 like any other byte register.
    pub fn bit_number(&self, bit: u16) -> u16 {
        if self.storage == RegisterId::Flags { bit } else { bit - self.bits[0] }
    }
}

impl RegisterId {
    pub(crate) fn from_register(register: Register) -> Option<Self> {
        let number = register.full_register().number();
        if register.is_gpr() {
            Some(Self::General(number))
        } else if register.is_vector_register() {
            Some(Self::Vector(number))
        } else {
            register.is_k().then_some(Self::Mask(number))
        }
    }
}

fn accesses(access: OpAccess) -> &'static [OperandAccess] {
    match access {
        OpAccess::Read | OpAccess::CondRead => &[OperandAccess::Read],
        OpAccess::Write | OpAccess::CondWrite => &[OperandAccess::Write],
        OpAccess::ReadWrite | OpAccess::ReadCondWrite => &[OperandAccess::Read, OperandAccess::Write],
        _ => &[],
    }
}

impl DecodedX86Instruction {
    /// Returns the general-purpose, vector and mask registers, and the flags, that the instruction reads or writes.
    pub fn operands(&self) -> Vec<RegisterOperand> {
        let used = self.registers(&mut InstructionInfoFactory::new());
        let registers = used.into_iter().filter_map(|(register, access)| RegisterOperand::register(register, access));
        let flags = [
            RegisterOperand::flags(self.0.rflags_read(), OperandAccess::Read),
            RegisterOperand::flags(self.0.rflags_modified(), OperandAccess::Write),
        ];
        registers.chain(flags).filter(|operand| !operand.bits.is_empty()).collect()
    }

    /// Returns whether [`operands`](Self::operands) would return any, at a lower cost.
    pub(crate) fn has_operands(&self, factory: &mut InstructionInfoFactory) -> bool {
        let flags = self.0.rflags_read() | self.0.rflags_modified();
        FLAGS.iter().any(|(flag, _)| flags & flag != 0) || !self.registers(factory).is_empty()
    }

    fn registers(&self, factory: &mut InstructionInfoFactory) -> Vec<(Register, OperandAccess)> {
        let info = factory.info(&self.0);
        let mut found = Vec::new();
        let mut add = |register: Register, access: OpAccess, named: bool| {
            for &access in accesses(access) {
                let same = |other: Register| {
                    if named {
                        other == register
                    } else {
                        RegisterId::from_register(other) == RegisterId::from_register(register)
                    }
                };
                if RegisterId::from_register(register).is_some()
                    && !found.iter().any(|&(other, other_access)| other_access == access && same(other))
                {
                    found.push((register, access));
                }
            }
        };
        for operand in (0..self.0.op_count()).filter(|&operand| self.0.op_kind(operand) == OpKind::Register) {
            add(self.0.op_register(operand), info.op_access(operand), true);
        }
        // Add the registers in addresses, and implicit operands. Wide vector registers are left out, because
        // `vzeroupper` lists some that the machine may not have.
        for used in info.used_registers() {
            if used.register().size() <= 16 || used.register() == self.0.memory_index() {
                add(used.register(), used.access(), false);
            }
        }
        found
    }
}

fn register_name(register: Register) -> String {
    let name = format!("{register:?}").to_lowercase();
    if (Register::R8L..=Register::R15L).contains(&register) { name.replace('l', "b") } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn operands(bytes: &[u8]) -> Vec<String> {
        let instruction = DecodedX86Instruction::decode(bytes, 0x1000);
        let all = instruction.operands();
        assert_eq!(instruction.has_operands(&mut InstructionInfoFactory::new()), !all.is_empty());
        all.iter().map(|operand| format!("{} {:?} {}", operand.name, operand.access, operand.bits.len())).collect()
    }

    #[test]
    fn a_register_has_the_width_that_the_instruction_names() {
        // add eax, [rbx]
        assert_eq!(operands(&[0x03, 0x03]), ["eax Read 32", "eax Write 32", "rbx Read 64", "flags Write 6"]);
    }

    #[test]
    fn a_push_uses_the_stack_pointer() {
        assert_eq!(operands(&[0x55]), ["rbp Read 64", "rsp Read 64", "rsp Write 64"]);
    }

    #[test]
    fn a_branch_reads_only_the_flags_that_it_tests() {
        assert_eq!(DecodedX86Instruction::decode(&[0x74, 0], 0).operands()[0].bits, [6]);
    }

    #[test]
    fn a_masked_vector_instruction_reads_its_mask() {
        // vpaddd zmm1{k1}{z}, zmm2, zmm3
        let found = operands(&[0x62, 0xf1, 0x6d, 0xc9, 0xfe, 0xcb]);
        assert_eq!(found, ["zmm1 Write 512", "zmm2 Read 512", "zmm3 Read 512", "k1 Read 64"]);
    }

    #[test]
    fn jumps_and_padding_have_none() {
        for bytes in [&[0xeb, 0x00][..], &[0x0f, 0x1f, 0x04, 0x00], &[0xf3, 0x0f, 0x1e, 0xfa]] {
            assert_eq!(operands(bytes), [""; 0]);
        }
    }
}
