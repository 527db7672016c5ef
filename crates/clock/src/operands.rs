//! The register bits that an instruction reads and writes.

use crate::Instruction;
use iced_x86::{InstructionInfoFactory, OpAccess, OpKind, Register, RflagsBits};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Storage {
    /// By its number in the encoding.
    General(usize),
    Vector(usize),
    Mask(usize),
    Flags,
    ProgramCounter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

/// A register as the instruction names it, so `eax` has 32 bits. One that is read and written is two operands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operand {
    pub name: String,
    pub storage: Storage,
    pub access: Access,
    /// Positions in the whole register.
    pub bits: Vec<u16>,
}

/// Each flag that programs use, with its position in `rflags`.
const FLAGS: [(u32, u16); 7] = [
    (RflagsBits::CF, 0),
    (RflagsBits::PF, 2),
    (RflagsBits::AF, 4),
    (RflagsBits::ZF, 6),
    (RflagsBits::SF, 7),
    (RflagsBits::DF, 10),
    (RflagsBits::OF, 11),
];

impl Operand {
    pub fn program_counter() -> Self {
        Self { name: "rip".into(), storage: Storage::ProgramCounter, access: Access::Read, bits: (0..64).collect() }
    }

    /// A register by the name that rows give it.
    pub fn named(wanted: &str) -> Option<Self> {
        match wanted {
            "rip" => Some(Self::program_counter()),
            "flags" => Some(Self::flags(u32::MAX, Access::Read)),
            _ => Self::register(Register::values().find(|&register| name(register) == wanted)?, Access::Read),
        }
    }

    fn register(register: Register, access: Access) -> Option<Self> {
        let first = if matches!(register, Register::AH | Register::BH | Register::CH | Register::DH) { 8 } else { 0 };
        let bits = (first..first + 8 * register.size() as u16).collect();
        Some(Self { name: name(register), storage: Storage::of(register)?, access, bits })
    }

    fn flags(used: u32, access: Access) -> Self {
        let bits = FLAGS.iter().filter(|(flag, _)| used & flag != 0).map(|&(_, bit)| bit).collect();
        Self { name: "flags".into(), storage: Storage::Flags, access, bits }
    }

    /// What users call a bit: flags go by their place in `rflags`, and `ah` has bits 0 to 7 like any other byte.
    pub fn number_of(&self, bit: u16) -> u16 {
        if self.storage == Storage::Flags { bit } else { bit - self.bits[0] }
    }
}

impl Storage {
    pub(crate) fn of(register: Register) -> Option<Self> {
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

fn accesses(access: OpAccess) -> &'static [Access] {
    match access {
        OpAccess::Read | OpAccess::CondRead => &[Access::Read],
        OpAccess::Write | OpAccess::CondWrite => &[Access::Write],
        OpAccess::ReadWrite | OpAccess::ReadCondWrite => &[Access::Read, Access::Write],
        _ => &[],
    }
}

impl Instruction {
    /// General, vector and mask registers, and the flags.
    pub fn operands(&self) -> Vec<Operand> {
        let used = self.registers(&mut InstructionInfoFactory::new());
        let registers = used.into_iter().filter_map(|(register, access)| Operand::register(register, access));
        let flags = [
            Operand::flags(self.0.rflags_read(), Access::Read),
            Operand::flags(self.0.rflags_modified(), Access::Write),
        ];
        registers.chain(flags).filter(|operand| !operand.bits.is_empty()).collect()
    }

    /// The same as asking whether there are [`operands`](Self::operands), but quick.
    pub(crate) fn has_operands(&self, factory: &mut InstructionInfoFactory) -> bool {
        let flags = self.0.rflags_read() | self.0.rflags_modified();
        FLAGS.iter().any(|(flag, _)| flags & flag != 0) || !self.registers(factory).is_empty()
    }

    fn registers(&self, factory: &mut InstructionInfoFactory) -> Vec<(Register, Access)> {
        let info = factory.info(&self.0);
        let mut found = Vec::new();
        let mut add = |register: Register, access: OpAccess, named: bool| {
            for &access in accesses(access) {
                let same = |other: Register| {
                    if named { other == register } else { Storage::of(other) == Storage::of(register) }
                };
                if Storage::of(register).is_some() && !found.iter().any(|&(other, how)| how == access && same(other)) {
                    found.push((register, access));
                }
            }
        };
        for operand in (0..self.0.op_count()).filter(|&operand| self.0.op_kind(operand) == OpKind::Register) {
            add(self.0.op_register(operand), info.op_access(operand), true);
        }
        // Addresses and implied registers. The wide vectors here are `vzeroupper`'s, which the machine may not have.
        for used in info.used_registers() {
            if used.register().size() <= 16 || used.register() == self.0.memory_index() {
                add(used.register(), used.access(), false);
            }
        }
        found
    }
}

fn name(register: Register) -> String {
    let name = format!("{register:?}").to_lowercase();
    if (Register::R8L..=Register::R15L).contains(&register) { name.replace('l', "b") } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn operands(bytes: &[u8]) -> Vec<String> {
        let instruction = Instruction::decode(bytes, 0x1000);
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
        assert_eq!(Instruction::decode(&[0x74, 0], 0).operands()[0].bits, [6]);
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
