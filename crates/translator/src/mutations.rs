//! Code mutations that emulate common programming mistakes in machine code, after the G-SWFIT technique.

use crate::coverage::{CoveredInstruction, InstructionCoverage};
use crate::instruction::DecodedX86Instruction;
use crate::operands::RegisterId;
use iced_x86::{ConditionCode, Decoder, FlowControl, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

/// How many instructions before and after an instruction are examined to decide which mutations suit it.
const CONTEXT_INSTRUCTIONS: usize = 12;
/// The offset from the `fs` base at which glibc keeps the stack canary.
const STACK_CANARY_OFFSET: u64 = 0x28;

const NOP: u8 = 0x90;
const OPERAND_SIZE_PREFIX: u8 = 0x66;
/// A REX prefix with no bits set, which has no effect on a jump.
const EMPTY_REX_PREFIX: u8 = 0x40;
const JMP_SHORT: u8 = 0xeb;
const JMP_NEAR: u8 = 0xe9;

/// A replacement for one instruction that emulates a programming mistake, such as a missing call.
pub struct CodeMutation {
    /// The name of the mistake, such as "missing call".
    pub kind: &'static str,
    /// The mistake's type in the Orthogonal Defect Classification, such as "assignment".
    pub odc_type: &'static str,
    /// A description of the change for users, such as "is left out".
    pub change: String,
    /// The new machine code, which has the same length as the original instruction.
    pub bytes: Vec<u8>,
}

/// An instruction that may be mutated, with the executed instructions around it.
struct MutationSite<'a> {
    executed: &'a CoveredInstruction,
    /// The executed instructions that directly precede it, with the nearest first.
    before: Vec<iced_x86::Instruction>,
    /// The executed instructions that directly follow it, with the nearest first.
    after: Vec<iced_x86::Instruction>,
}

impl InstructionCoverage {
    /// Returns the mutations that can be applied to an executed instruction.
    pub fn mutations(&self, executed: &CoveredInstruction) -> Vec<CodeMutation> {
        let mut start = executed.instruction.0.ip();
        let mut end = executed.instruction.next_address();
        let earlier = self.executed.range(..start).rev().map(|(_, other)| other.instruction.0);
        let before = earlier.take_while(|other| std::mem::replace(&mut start, other.ip()) == other.next_ip());
        let later = self.executed.range(end..).map(|(_, other)| other.instruction.0);
        let after = later.take_while(|other| std::mem::replace(&mut end, other.next_ip()) == other.ip());
        let site = MutationSite {
            executed,
            before: before.take(CONTEXT_INSTRUCTIONS).collect(),
            after: after.take(CONTEXT_INSTRUCTIONS).collect(),
        };
        // The check of the stack canary is the compiler's code, in which the programmer can make no mistake.
        let reads_canary = |other: &iced_x86::Instruction| {
            other.segment_prefix() == Register::FS && other.memory_displacement64() == STACK_CANARY_OFFSET
        };
        if site.before.first().is_some_and(reads_canary) {
            return Vec::new();
        }
        let single = [site.missing_call(), site.missing_assignment(), site.wrong_constant()];
        single.into_iter().flatten().chain(site.wrong_branches()).collect()
    }
}

/// Returns the ways in which an instruction accesses any part of a register.
fn accesses(instruction: &iced_x86::Instruction, storage: RegisterId) -> Vec<OpAccess> {
    let mut factory = InstructionInfoFactory::new();
    let used = factory.info(instruction).used_registers().iter();
    used.filter(|used| RegisterId::from_register(used.register()) == Some(storage)).map(|used| used.access()).collect()
}

fn is_call(instruction: &iced_x86::Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Call
}

impl MutationSite<'_> {
    fn instruction(&self) -> &iced_x86::Instruction {
        &self.executed.instruction.0
    }

    /// Returns the mutation that removes the instruction.
    fn removed(&self, kind: &'static str, odc: &'static str) -> CodeMutation {
        // A single `nop`, padded with prefixes, keeps the instruction count of the run the same.
        let bytes = [vec![OPERAND_SIZE_PREFIX; self.executed.bytes.len() - 1], vec![NOP]].concat();
        CodeMutation { kind, odc_type: odc, change: "is left out".into(), bytes }
    }

    /// Returns the mutation that changes the instruction's bytes with `edit`.
    fn edited(&self, kind: &'static str, odc: &'static str, edit: impl FnOnce(&mut [u8])) -> CodeMutation {
        let mut bytes = self.executed.bytes.clone();
        edit(&mut bytes);
        let new = DecodedX86Instruction::decode(&bytes, self.instruction().ip());
        CodeMutation { kind, odc_type: odc, change: format!("becomes `{new}`"), bytes }
    }

    /// Removes a call that returns and whose result is not used, since the source code would still compile without it.
    fn missing_call(&self) -> Option<CodeMutation> {
        let is_used = |result| {
            let uses = self.after.iter().take_while(|next| !is_call(next)).map(|next| accesses(next, result));
            uses.into_iter()
                .find(|uses| !uses.is_empty())
                .is_some_and(|uses| uses.iter().any(|&access| access != OpAccess::Write))
        };
        let results = [RegisterId::General(0), RegisterId::Vector(0)];
        (is_call(self.instruction()) && !self.after.is_empty() && !results.into_iter().any(is_used))
            .then(|| self.removed("missing call", "algorithm"))
    }

    /// Removes a store to memory.
    fn missing_assignment(&self) -> Option<CodeMutation> {
        use Mnemonic::{Mov, Movsd, Movss, Vmovsd, Vmovss};
        let instruction = self.instruction();
        let stores = matches!(instruction.mnemonic(), Mov | Movsd | Movss | Vmovsd | Vmovss)
            && instruction.op0_kind() == OpKind::Memory;
        (stores && !self.saves_parameter()).then(|| self.removed("missing assignment", "assignment"))
    }

    /// Returns whether the instruction stores a parameter in the new stack frame, as unoptimised code does at the start
    /// of each function.
    fn saves_parameter(&self) -> bool {
        let makes_frame = |instruction: &iced_x86::Instruction| {
            instruction.mnemonic() == Mnemonic::Mov
                && (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP)
        };
        RegisterId::from_register(self.instruction().op1_register()).is_some_and(|source| {
            let preserves_source = |instruction: &&iced_x86::Instruction| {
                instruction.flow_control() == FlowControl::Next
                    && accesses(instruction, source).iter().all(|&access| access == OpAccess::Read)
            };
            self.before.iter().take_while(preserves_source).any(makes_frame)
        })
    }

    /// Makes an immediate operand off by one, unless it adjusts the stack pointer.
    fn wrong_constant(&self) -> Option<CodeMutation> {
        use Mnemonic::{Add, And, Cmp, Imul, Mov, Or, Sub, Test, Xor};
        let odc = match self.instruction().mnemonic() {
            Cmp | Test => "checking",
            Mov | Add | Sub | Imul | And | Or | Xor => "assignment",
            _ => return None,
        };
        let mut decoder = Decoder::new(64, &self.executed.bytes, 0);
        let decoded = decoder.decode();
        let constants = decoder.get_constant_offsets(&decoded);
        (constants.has_immediate() && decoded.op0_register() != Register::RSP).then(|| {
            self.edited("wrong constant", odc, |bytes| {
                // Add one to the little-endian constant, with carry.
                for byte in &mut bytes[constants.immediate_offset()..][..constants.immediate_size()] {
                    *byte = byte.wrapping_add(1);
                    if *byte != 0 {
                        break;
                    }
                }
            })
        })
    }

    /// Returns the mutations of a conditional branch: a negated condition, an off-by-one comparison, and a missing
    /// `if`.
    fn wrong_branches(&self) -> Vec<CodeMutation> {
        use ConditionCode::{a, ae, b, be, g, ge, l, le};
        let instruction = self.instruction();
        if !instruction.is_jcc_short_or_near() {
            return Vec::new();
        }
        let opcode = self.executed.bytes.len() - if instruction.is_jcc_short() { 2 } else { 5 };
        let condition = |bits: u8| self.edited("wrong branch condition", "checking", |bytes| bytes[opcode] ^= bits);
        let mut mutations = vec![condition(1)];
        // Swap `<` with `<=`, and `>` with `>=`.
        mutations.extend(match instruction.condition_code() {
            b | ae | be | a => Some(condition(4)),
            l | ge | le | g => Some(condition(2)),
            _ => None,
        });
        // A backward branch belongs to a loop, and a forward one skips the body of an `if`.
        if instruction.near_branch64() > instruction.ip() {
            mutations.push(self.removed("missing if", "checking"));
            mutations.push(self.edited("missing if and its statements", "algorithm", |bytes| {
                bytes[..opcode].fill(EMPTY_REX_PREFIX);
                bytes[opcode] = if instruction.is_jcc_short() { JMP_SHORT } else { JMP_NEAR };
            }));
        }
        mutations
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Describes the mutations of every instruction in `code`, as if all of it had been executed.
    fn mutations(code: &[&[u8]]) -> Vec<String> {
        let coverage = InstructionCoverage::from_code(&code.concat(), 0x100);
        let all = coverage.executed.values().flat_map(|executed| coverage.mutations(executed));
        all.map(|mutation| format!("{}: {}", mutation.kind, mutation.change)).collect()
    }

    const CALL: &[u8] = &[0xe8, 0, 1, 0, 0];

    #[test]
    fn a_call_goes_missing_only_if_it_returns_and_its_result_is_unused() {
        assert_eq!(mutations(&[CALL, &[0x89, 0xd8]]), ["missing call: is left out"]); // mov eax, ebx
        assert_eq!(mutations(&[CALL, &[0x85, 0xc0]]), [""; 0]); // test eax, eax
        assert_eq!(mutations(&[CALL]), [""; 0]);
    }

    #[test]
    fn a_branch_ahead_is_an_if_and_a_branch_back_is_not() {
        let wrong = |to| format!("wrong branch condition: becomes `{to}`");
        assert_eq!(mutations(&[&[0x72, 0xf0]]), [wrong("jae short 0xf2"), wrong("jbe short 0xf2")]);
        assert_eq!(
            mutations(&[&[0x0f, 0x8c, 0x0a, 0, 0, 0]]),
            [
                &wrong("jge 0x110"),
                &wrong("jle 0x110"),
                "missing if: is left out",
                "missing if and its statements: becomes `jmp 0x110`"
            ]
        );
    }

    #[test]
    fn the_frame_and_its_parameters_are_left_alone() {
        // mov rbp, rsp; sub rsp, 16; mov [rbp-4], edi; mov dword [rbp-8], 255
        let code: [&[u8]; 4] =
            [&[0x48, 0x89, 0xe5], &[0x48, 0x83, 0xec, 0x10], &[0x89, 0x7d, 0xfc], &[0xc7, 0x45, 0xf8, 0xff, 0, 0, 0]];
        let wrong = "wrong constant: becomes `mov dword ptr [rbp-8], 0x100`";
        assert_eq!(mutations(&code), ["missing assignment: is left out", wrong]);
    }
}
