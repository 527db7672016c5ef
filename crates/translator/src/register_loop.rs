//! Proves that a thread is caught in a loop which only computes in registers.
//!
//! A fault in a loop's counter often makes the loop miss its end. If such a loop accesses no memory and cannot trap,
//! nothing else can see what it computes, and its counters alone say for how long it goes on. Its instructions then
//! need only be counted, and not executed.

use crate::instruction::{DecodedX86Instruction, MAX_INSTRUCTION_BYTES};
use iced_x86::{ConditionCode, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use linux::tracee::GeneralPurposeRegisters;

/// The most instructions in a loop that is examined.
const MAX_LOOP_LENGTH: usize = 256;

/// An instruction of the loop, and whether the loop takes it if it is a conditional branch.
struct LoopInstruction {
    instruction: Instruction,
    is_taken: bool,
}

/// A number that changes by the same amount in each round of the loop.
#[derive(Clone, Copy)]
struct LinearValue {
    /// The value in the first round.
    first: u64,
    stride: u64,
    /// The number of low bits for which that holds.
    bits: u32,
}

/// The subtraction that has set the flags.
#[derive(Clone, Copy)]
struct LinearComparison {
    left: LinearValue,
    right: LinearValue,
    bits: u32,
    /// Whether only the zero flag is that of the subtraction.
    is_only_equality: bool,
}

/// Returns whether a thread with these registers is sure to spend its next `count` instructions in a loop that accesses
/// no memory and cannot trap. `fetch` returns the code at an address, or nothing if that code could change.
pub(crate) fn is_caught_for(
    count: u64,
    mut registers: GeneralPurposeRegisters,
    fetch: impl Fn(u64, &mut [u8]) -> usize,
) -> bool {
    let Some(body) = follow_loop(registers.rip, fetch) else { return false };
    let rounds = count / body.len() as u64 + 1;
    let mut values = linear_registers(&body, &mut registers);
    let mut flags = None;
    for LoopInstruction { instruction, is_taken } in &body {
        if instruction.is_jcc_short_or_near() {
            let holds = |flags: LinearComparison| flags.holds_for(rounds, instruction.condition_code(), *is_taken);
            if !flags.is_some_and(holds) {
                return false;
            }
            continue;
        }
        if let Some((register, step)) = increment(instruction)
            && let Some(value) = &mut values[register.full_register().number()]
        {
            value.first = value.first.wrapping_add(step);
        }
        if instruction.rflags_modified() != 0 {
            flags = comparison(instruction, &values);
        }
    }
    true
}

/// Lists the instructions from `start` up to its next execution, if they are all harmless. It assumes that backward
/// branches are taken, and that forward ones are not.
fn follow_loop(start: u64, fetch: impl Fn(u64, &mut [u8]) -> usize) -> Option<Vec<LoopInstruction>> {
    let (mut body, mut address) = (Vec::new(), start);
    while body.len() < MAX_LOOP_LENGTH {
        let mut bytes = [0; MAX_INSTRUCTION_BYTES];
        let length = fetch(address, &mut bytes);
        let DecodedX86Instruction(instruction) = DecodedX86Instruction::decode(&bytes[..length], address);
        let is_jump = instruction.is_jmp_short_or_near();
        let is_branch =
            (is_jump || instruction.is_jcc_short_or_near()) && instruction.op0_kind() == OpKind::NearBranch64;
        if !is_branch && !is_harmless(&instruction) {
            return None;
        }
        let is_taken = is_branch && (is_jump || instruction.near_branch64() <= address);
        address = if is_taken { instruction.near_branch64() } else { instruction.next_ip() };
        body.push(LoopInstruction { instruction, is_taken });
        if address == start {
            return Some(body);
        }
    }
    None
}

/// Whether an instruction uses nothing but general-purpose registers and flags, and cannot trap on any processor.
fn is_harmless(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    let is_plain = |operand| match instruction.op_kind(operand) {
        OpKind::Register => instruction.op_register(operand).is_gpr(),
        OpKind::Memory => matches!(instruction.mnemonic(), Lea | Nop),
        _ => instruction.try_immediate(operand).is_ok(),
    };
    #[rustfmt::skip]
    let is_known = matches!(
        instruction.mnemonic(),
        Nop | Mov | Movzx | Movsx | Movsxd | Cdq | Cdqe | Cqo | Lea | Xchg | Bswap | Add | Adc | Sub | Sbb | Inc | Dec
            | Neg | Mul | Imul | Cmp | Test | Not | And | Or | Xor | Shl | Shr | Sar | Rol | Ror | Cmove | Cmovne | Cmova
            | Cmovae | Cmovb | Cmovbe | Cmovg | Cmovge | Cmovl | Cmovle | Cmovs | Cmovns
    );
    is_known && (0..instruction.op_count()).all(is_plain)
}

/// Returns the register to which an instruction adds a constant, and that constant. The register has 32 or 64 bits.
fn increment(instruction: &Instruction) -> Option<(Register, u64)> {
    let register = Some(instruction.op0_register()).filter(|register| register.is_gpr64() || register.is_gpr32())?;
    let step = match instruction.mnemonic() {
        Mnemonic::Inc => 1,
        Mnemonic::Dec => u64::MAX,
        Mnemonic::Add => instruction.try_immediate(1).ok()?,
        Mnemonic::Sub => instruction.try_immediate(1).ok()?.wrapping_neg(),
        _ => return None,
    };
    Some((register, step))
}

/// Returns the value of each register that the loop leaves alone, or to which it only adds constants.
fn linear_registers(body: &[LoopInstruction], registers: &mut GeneralPurposeRegisters) -> [Option<LinearValue>; 16] {
    let mut values =
        std::array::from_fn(|number| Some(LinearValue { first: *registers.general_mut(number), stride: 0, bits: 64 }));
    let mut factory = InstructionInfoFactory::new();
    for LoopInstruction { instruction, .. } in body {
        if let Some((register, step)) = increment(instruction) {
            if let Some(value) = &mut values[register.full_register().number()] {
                value.stride = value.stride.wrapping_add(step);
                value.bits = value.bits.min(8 * register.size() as u32);
            }
            continue;
        }
        for used in factory.info(instruction).used_registers().iter().filter(|used| used.register().is_gpr()) {
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                values[used.register().full_register().number()] = None;
            }
        }
    }
    values
}

/// Describes the flags that an instruction has left, if they follow from linear values.
fn comparison(instruction: &Instruction, values: &[Option<LinearValue>; 16]) -> Option<LinearComparison> {
    let register = Some(instruction.op0_register()).filter(|register| register.is_gpr64() || register.is_gpr32())?;
    let bits = 8 * register.size() as u32;
    let constant = |first| LinearValue { first, stride: 0, bits };
    let operand = |index| match instruction.op_kind(index) {
        OpKind::Register => values[instruction.op_register(index).full_register().number()],
        _ => instruction.try_immediate(index).ok().map(constant),
    };
    let (right, is_only_equality) = match instruction.mnemonic() {
        Mnemonic::Cmp => (operand(1)?, false),
        Mnemonic::Test if instruction.op1_register() == register => (constant(0), false),
        _ => (increment(instruction).map(|_| constant(0))?, true),
    };
    let left = operand(0)?;
    (left.bits.min(right.bits) >= bits).then_some(LinearComparison { left, right, bits, is_only_equality })
}

impl LinearValue {
    /// Returns the value's low `bits` in the first round and after `rounds` more, unless it wraps around in between.
    fn ends(self, rounds: u64, bits: u32, is_signed: bool) -> Option<[i128; 2]> {
        let signed = |value: u64| i128::from((value << (64 - bits)) as i64 >> (64 - bits));
        let lowest = if is_signed { -1 << (bits - 1) } else { 0 };
        let first = if is_signed { signed(self.first) } else { (self.first & u64::MAX >> (64 - bits)).into() };
        let last = first.checked_add(signed(self.stride) * i128::from(rounds))?;
        (lowest..lowest + (1 << bits)).contains(&last).then_some([first, last])
    }
}

impl LinearComparison {
    /// Whether `condition` is sure to be `wanted` in the first round and in the next `rounds`.
    fn holds_for(self, rounds: u64, condition: ConditionCode, wanted: bool) -> bool {
        use ConditionCode::*;
        let is_wanted: fn(std::cmp::Ordering) -> bool = match (condition, wanted) {
            (ne, true) | (e, false) => return self.first_equal_round().is_none_or(|round| round > rounds),
            _ if self.is_only_equality => return false,
            (b | l, true) | (ae | ge, false) => |order| order.is_lt(),
            (be | le, true) | (a | g, false) => |order| order.is_le(),
            (a | g, true) | (be | le, false) => |order| order.is_gt(),
            (ae | ge, true) | (b | l, false) => |order| order.is_ge(),
            _ => return false,
        };
        // The difference of two values that do not wrap around is monotonic, so only its ends need to be tested.
        let ends = |value: LinearValue| value.ends(rounds, self.bits, matches!(condition, l | le | g | ge));
        let (Some(left), Some(right)) = (ends(self.left), ends(self.right)) else { return false };
        left.iter().zip(&right).all(|(left, right)| is_wanted(left.cmp(right)))
    }

    /// Returns the number of the first round, counted from 0, in which the two values are equal.
    fn first_equal_round(self) -> Option<u64> {
        let mask = u64::MAX >> (64 - self.bits);
        let gap = self.right.first.wrapping_sub(self.left.first) & mask;
        let stride = self.left.stride.wrapping_sub(self.right.stride) & mask;
        if gap == 0 {
            return Some(0);
        }
        let shift = stride.trailing_zeros();
        if shift > gap.trailing_zeros() {
            return None;
        }
        // Each step of Newton's method doubles the correct bits of the inverse, and an odd number starts with three.
        let odd = stride >> shift;
        let inverse = (0..5).fold(odd, |inverse, _| inverse.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(inverse))));
        Some((gap >> shift).wrapping_mul(inverse) & mask >> shift)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    /// Appends a short branch with this opcode back to the start of `body`, and examines the loop.
    fn is_caught(body: &[u8], branch: u8, rcx: u64, count: u64) -> bool {
        let code = [body, &[branch, (body.len() as u8 + 2).wrapping_neg()]].concat();
        let fetch = |address: u64, bytes: &mut [u8]| {
            let rest = code.get(address as usize..).unwrap_or_default();
            bytes.iter_mut().zip(rest).map(|(byte, code)| *byte = *code).count()
        };
        is_caught_for(count, GeneralPurposeRegisters { rcx, rdx: 100, ..Default::default() }, fetch)
    }

    const JNE: u8 = 0x75;
    const JB: u8 = 0x72;
    /// `add rcx, 5; cmp rcx, rdx`.
    const COUNT_UP: [u8; 7] = [0x48, 0x83, 0xc1, 5, 0x48, 0x39, 0xd1];

    #[test]
    fn a_loop_is_endless_only_if_its_counter_misses_the_end() {
        assert!(is_caught(&COUNT_UP, JNE, 0, 30));
        assert!(!is_caught(&COUNT_UP, JNE, 0, 60));
        assert!(is_caught(&COUNT_UP, JNE, 1, 1 << 50));
        assert!(!is_caught(&COUNT_UP, JB, 1, 60));
        let count_down = [0xff, 0xc9]; // dec ecx
        assert!(is_caught(&count_down, JNE, 0, 1 << 32));
        assert!(!is_caught(&count_down, JNE, 0, 1 << 33));
        assert!(!is_caught(&count_down, JNE, 1 << 32 | 9, 18));
    }

    #[test]
    fn a_loop_that_may_trap_or_end_in_another_way_is_not_endless() {
        let with = |extra: &[u8]| is_caught(&[extra, &COUNT_UP].concat(), JNE, 1, 1000);
        assert!(with(&[0x48, 0x31, 0xc8])); // xor rax, rcx
        assert!(!with(&[0x48, 0x8b, 0x03])); // mov rax, [rbx]
        assert!(!with(&[0x48, 0xf7, 0xf3])); // div rbx
        assert!(!with(&[0x48, 0xf7, 0xe3])); // mul rbx, which writes rdx
        assert!(!with(&[0x88, 0xc5])); // mov ch, al
        assert!(!with(&[0xff, 0xc1])); // inc ecx, which clears the high half
        assert!(!with(&[0xf3, 0x90])); // pause
        assert!(!with(&[0x74, 0x40])); // je, on flags from before the loop
        assert!(!is_caught(&[&COUNT_UP[..], &[0x48, 0x31, 0xc8]].concat(), JNE, 1, 1000));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 4000, ..Default::default() })]

        #[test]
        fn a_condition_is_said_to_hold_only_if_it_holds_in_every_round(
            firsts: [u8; 2],
            strides in [-6i8..6, -2i8..2],
            rounds in 0u64..300,
            index in 0usize..10,
            wanted: bool,
        ) {
            use ConditionCode::*;
            let condition = [e, ne, b, be, a, ae, l, le, g, ge][index];
            let [left, right] =
                [0, 1].map(|side| LinearValue { first: firsts[side].into(), stride: strides[side] as u64, bits: 8 });
            let holds = (0..=rounds).all(|round| {
                let [x, y] = [left, right].map(|value| value.first.wrapping_add(value.stride.wrapping_mul(round)) as u8);
                let (u, v) = (x as i8, y as i8);
                [x == y, x != y, x < y, x <= y, x > y, x >= y, u < v, u <= v, u > v, u >= v][index] == wanted
            });
            let is_proved = LinearComparison { left, right, bits: 8, is_only_equality: false }.holds_for(rounds, condition, wanted);
            prop_assert!(holds || !is_proved);
            prop_assert!(is_proved == holds || (condition, wanted) != (ne, true));
        }
    }
}
