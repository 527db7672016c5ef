//! The programming mistakes that the `mutate` model emulates in the Thumb code of a Cortex-M.
//!
//! An instruction is one or two 16-bit halfwords. The bit patterns are those of the ARMv7-M Architecture Reference
//! Manual.

use translator::CodeMutation;

const NOP: u16 = 0xbf00;
const WIDE_NOP: [u16; 2] = [0xf3af, 0x8000];
const UNCONDITIONAL_BRANCH: u16 = 0xe000;
/// The bit that tells `cbnz` from `cbz`.
const BRANCH_IF_NONZERO: u16 = 0x800;
/// An instruction has a second halfword if its first is at least this.
const FIRST_WIDE_ENCODING: u16 = 0xe800;
/// The suffixes of the condition codes, in the order of their encoding. Inverting bit 0 negates a condition.
const CONDITIONS: [&str; 14] = ["eq", "ne", "cs", "cc", "mi", "pl", "vs", "vc", "hi", "ls", "ge", "lt", "gt", "le"];
/// The pairs of condition codes that differ only in whether they include equality, such as `lt` and `le`.
const OFF_BY_ONE_CONDITIONS: [[u16; 2]; 4] = [[2, 8], [3, 9], [10, 12], [11, 13]];

/// One Thumb instruction, with its byte offset in the code that it was taken from.
pub struct ThumbInstruction {
    pub offset: usize,
    pub halfwords: Vec<u16>,
}

/// The kinds of Thumb instruction that can be mutated.
enum MutatableThumbInstructionKind {
    ConditionalBranch(ThumbConditionalBranch),
    /// The instruction `cbz` or `cbnz`.
    CompareAndBranch {
        if_nonzero: bool,
    },
    /// The instruction `movs`, `cmp`, `adds` or `subs` with an 8-bit constant.
    Immediate {
        mnemonic: &'static str,
    },
    Store,
    WideStore,
    Call,
}

/// The decoded fields of a Thumb conditional branch.
struct ThumbConditionalBranch {
    condition: u16,
    /// The position of the condition code in the first halfword.
    condition_shift: u16,
    is_forward: bool,
}

/// Splits code into instructions. Data that lies between instructions is taken for instructions too.
pub fn split_instructions(code: &[u8]) -> Vec<ThumbInstruction> {
    let halfwords: Vec<_> = code.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect();
    let mut instructions = Vec::new();
    let mut index = 0;
    while let Some(&first) = halfwords.get(index) {
        let length = if first >= FIRST_WIDE_ENCODING { 2 } else { 1 };
        let Some(encoding) = halfwords.get(index..index + length) else { break };
        instructions.push(ThumbInstruction { offset: 2 * index, halfwords: encoding.to_vec() });
        index += length;
    }
    instructions
}

/// Returns the mnemonic of the first instruction in `code`, if it is one that can be mutated.
pub fn mnemonic(code: &[u8]) -> Option<String> {
    Some(MutatableThumbInstructionKind::decode(&split_instructions(code).first()?.halfwords)?.mnemonic())
}

fn branch_mnemonic(condition: u16) -> String {
    format!("b{}", CONDITIONS[usize::from(condition)])
}

impl MutatableThumbInstructionKind {
    fn decode(halfwords: &[u16]) -> Option<Self> {
        let branch = |first: u16, condition_shift: u16, sign_bit: u16| {
            let condition = first >> condition_shift & 15;
            let branch = ThumbConditionalBranch { condition, condition_shift, is_forward: first & sign_bit == 0 };
            // The two highest codes are not conditions, and encode other instructions.
            (usize::from(condition) < CONDITIONS.len()).then_some(Self::ConditionalBranch(branch))
        };
        match *halfwords {
            [only] if only & 0xf000 == 0xd000 => branch(only, 8, 0x80),
            [first, second] if first & 0xf800 == 0xf000 && second & 0xd000 == 0x8000 => branch(first, 6, 0x400),
            [only] if only & 0xf500 == 0xb100 => {
                Some(Self::CompareAndBranch { if_nonzero: only & BRANCH_IF_NONZERO != 0 })
            }
            [only] if only & 0xe000 == 0x2000 => {
                Some(Self::Immediate { mnemonic: ["movs", "cmp", "adds", "subs"][usize::from(only >> 11 & 3)] })
            }
            [only]
                if matches!(only & 0xf800, 0x6000 | 0x7000 | 0x8000 | 0x9000) || (0x5000..0x5600).contains(&only) =>
            {
                Some(Self::Store)
            }
            // A store that also updates its base register is not an assignment, but a push or a step of a loop.
            [first, second] if first & 0xff10 == 0xf800 && (first & 0x80 != 0 || second & 0x900 != 0x900) => {
                Some(Self::WideStore)
            }
            [first, second] if first & 0xf800 == 0xf000 && second & 0xd000 == 0xd000 => Some(Self::Call),
            _ => None,
        }
    }

    fn mnemonic(&self) -> String {
        match self {
            Self::ConditionalBranch(branch) => branch_mnemonic(branch.condition),
            Self::CompareAndBranch { if_nonzero: false } => "cbz".into(),
            Self::CompareAndBranch { if_nonzero: true } => "cbnz".into(),
            Self::Immediate { mnemonic } => (*mnemonic).into(),
            Self::Store => "str".into(),
            Self::WideStore => "str.w".into(),
            Self::Call => "bl".into(),
        }
    }
}

fn mutation(kind: &'static str, odc_type: &'static str, change: String, halfwords: &[u16]) -> CodeMutation {
    CodeMutation { kind, odc_type, change, bytes: halfwords.iter().flat_map(|half| half.to_le_bytes()).collect() }
}

/// Builds the mutation that replaces an instruction with a no-op of the same length.
fn omission(kind: &'static str, odc_type: &'static str, mnemonic: &str, halfwords: &[u16]) -> CodeMutation {
    let nop: &[u16] = if halfwords.len() == 2 { &WIDE_NOP } else { &[NOP] };
    mutation(kind, odc_type, format!("`{mnemonic}` is left out"), nop)
}

/// Returns whether an instruction sets r0 without reading it, as `movs r0, #n`, `ldr r0, [pc, …]` and `mov r0, rN` do.
/// After a call, this shows that the call's result is unused.
fn overwrites_result(halfwords: &[u16]) -> bool {
    let [only] = *halfwords else { return false };
    matches!(only & 0xff00, 0x2000 | 0x4800) || (only & 0xff87 == 0x4600 && only & 0x78 != 0)
}

fn branch_mutations(branch: &ThumbConditionalBranch, halfwords: &[u16]) -> Vec<CodeMutation> {
    let mnemonic = branch_mnemonic(branch.condition);
    let with_condition = |condition: u16| {
        let mut edited = halfwords.to_vec();
        edited[0] ^= (branch.condition ^ condition) << branch.condition_shift;
        let change = format!("`{mnemonic}` becomes `{}`", branch_mnemonic(condition));
        mutation("wrong branch condition", "checking", change, &edited)
    };
    let mut mutations = vec![with_condition(branch.condition ^ 1)];
    for [first, second] in OFF_BY_ONE_CONDITIONS {
        if branch.condition == first {
            mutations.push(with_condition(second));
        } else if branch.condition == second {
            mutations.push(with_condition(first));
        }
    }
    // A backward branch closes a loop, and a forward one skips the body of an `if`.
    if branch.is_forward {
        mutations.push(omission("missing if", "checking", &mnemonic, halfwords));
        if let [only] = *halfwords {
            let jump = UNCONDITIONAL_BRANCH | only & 0x7f;
            let change = format!("`{mnemonic}` becomes `b`");
            mutations.push(mutation("missing if and its statements", "algorithm", change, &[jump]));
        }
    }
    mutations
}

/// Lists the mutations of one instruction, given the instruction that follows it. The description of each change starts
/// with the original instruction.
pub fn mutations(halfwords: &[u16], next: Option<&[u16]>) -> Vec<CodeMutation> {
    let Some(instruction) = MutatableThumbInstructionKind::decode(halfwords) else { return Vec::new() };
    let mnemonic = instruction.mnemonic();
    let first = halfwords[0];
    match instruction {
        MutatableThumbInstructionKind::ConditionalBranch(branch) => branch_mutations(&branch, halfwords),
        MutatableThumbInstructionKind::CompareAndBranch { if_nonzero } => {
            let opposite = MutatableThumbInstructionKind::CompareAndBranch { if_nonzero: !if_nonzero }.mnemonic();
            let change = format!("`{mnemonic}` becomes `{opposite}`");
            vec![
                mutation("wrong branch condition", "checking", change, &[first ^ BRANCH_IF_NONZERO]),
                omission("missing if", "checking", &mnemonic, halfwords),
            ]
        }
        MutatableThumbInstructionKind::Immediate { .. } => {
            let register = first >> 8 & 7;
            let constant = first & 0xff;
            let wrong_constant = (constant + 1) & 0xff;
            let change = format!("`{mnemonic} r{register}, #{constant}` gets #{wrong_constant}");
            let odc_type = if mnemonic == "cmp" { "checking" } else { "assignment" };
            vec![mutation("wrong constant", odc_type, change, &[first & 0xff00 | wrong_constant])]
        }
        MutatableThumbInstructionKind::Store | MutatableThumbInstructionKind::WideStore => {
            vec![omission("missing assignment", "assignment", &mnemonic, halfwords)]
        }
        MutatableThumbInstructionKind::Call if next.is_some_and(overwrites_result) => {
            vec![omission("missing call", "algorithm", &mnemonic, halfwords)]
        }
        MutatableThumbInstructionKind::Call => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edits(halves: &[u16], next: &[u16]) -> Vec<Vec<u16>> {
        mutations(halves, Some(next))
            .iter()
            .map(|mutation| split_instructions(&mutation.bytes).remove(0).halfwords)
            .collect()
    }

    #[test]
    fn each_instruction_becomes_what_an_assembler_makes_of_the_mistake() {
        // A forward blt becomes bge, ble, nop and b. A backward bne closes a loop, and only becomes beq.
        assert_eq!(edits(&[0xdb02], &[]), [[0xda02], [0xdd02], [NOP], [0xe002]]);
        assert_eq!(edits(&[0xd1fa], &[]), [[0xd0fa]]);
        // cmp r1, #255; str r0, [r1]; ldr r0, [r1]; str.w lr, [sp, #-4]!; svc 0
        assert_eq!([edits(&[0x29ff], &[]), edits(&[0x6008], &[])], [[[0x2900]], [[NOP]]]);
        assert!([&[0x6808][..], &[0xf84d, 0xed04], &[0xdf00]].iter().all(|halves| edits(halves, &[]).is_empty()));
        // bl, before movs r0, #1 and before cmp r0, #1
        assert_eq!(
            [edits(&[0xf000, 0xf802], &[0x2001]), edits(&[0xf000, 0xf802], &[0x2801])],
            [vec![WIDE_NOP], vec![]]
        );
    }
}
