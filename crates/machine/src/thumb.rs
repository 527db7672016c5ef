//! `mutate`'s mistakes in the Thumb code of a Cortex-M.

use translator::CodeMutation;

const NOP: u16 = 0xbf00;
const WIDE_NOP: [u16; 2] = [0xf3af, 0x8000];
const CONDITIONS: [&str; 14] = ["eq", "ne", "cs", "cc", "mi", "pl", "vs", "vc", "hi", "ls", "ge", "lt", "gt", "le"];

/// Its instructions, each with its offset and as one or two halfwords. Data among them is taken for instructions too.
pub fn split_instructions(code: &[u8]) -> Vec<(usize, Vec<u16>)> {
    let halves: Vec<_> = code.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect();
    let (mut all, mut at) = (Vec::new(), 0);
    while let Some(own) = halves.get(at).and_then(|&first| halves.get(at..at + if first >= 0xe800 { 2 } else { 1 })) {
        all.push((2 * at, own.to_vec()));
        at += own.len();
    }
    all
}

fn mutation(kind: &'static str, odc: &'static str, change: String, halves: &[u16]) -> CodeMutation {
    CodeMutation { kind, odc_type: odc, change, bytes: halves.iter().flat_map(|half| half.to_le_bytes()).collect() }
}

fn is_call(halves: &[u16]) -> bool {
    matches!(*halves, [first, second] if first & 0xf800 == 0xf000 && second & 0xd000 == 0xd000)
}

/// Whether it gives r0 a new value without looking at it: `movs r0, #n`, `ldr r0, [pc, …]` or `mov r0, rN`.
fn overwrites_result(halves: &[u16]) -> bool {
    matches!(*halves, [it] if matches!(it & 0xff00, 0x2000 | 0x4800) || (it & 0xff87 == 0x4600 && it & 0x78 != 0))
}

/// `next` is the instruction after it. Each `change` begins with what the instruction is.
pub fn mutations(halves: &[u16], next: Option<&[u16]>) -> Vec<CodeMutation> {
    let removed = |kind, odc, what: &str| {
        mutation(kind, odc, format!("{what} is left out"), if halves.len() == 2 { &WIDE_NOP } else { &[NOP] })
    };
    let branches = |shift: u16, is_ahead: bool, always: Option<u16>| {
        let own = halves[0] >> shift & 15;
        let name = |condition: u16| format!("`b{}`", CONDITIONS[usize::from(condition)]);
        let with = |condition: u16| {
            let edited = [&[halves[0] ^ (own ^ condition) << shift], &halves[1..]].concat();
            mutation(
                "wrong branch condition",
                "checking",
                format!("{} becomes {}", name(own), name(condition)),
                &edited,
            )
        };
        // `<` for `<=`, and so on.
        let near =
            [(2, 8), (3, 9), (10, 12), (11, 13)].into_iter().flat_map(|(one, other)| [(one, other), (other, one)]);
        let mut all = vec![with(own ^ 1)];
        all.extend(near.filter(|pair| pair.0 == own).map(|pair| with(pair.1)));
        all.extend(is_ahead.then(|| removed("missing if", "checking", &name(own))));
        let jump =
            |it| mutation("missing if and its statements", "algorithm", format!("{} becomes `b`", name(own)), &[it]);
        all.extend(always.filter(|_| is_ahead).map(jump));
        all
    };
    match *halves {
        [it] if it & 0xf000 == 0xd000 && it >> 8 & 15 < 14 => branches(8, it & 0x80 == 0, Some(0xe000 | it & 0x7f)),
        [first, second] if first & 0xf800 == 0xf000 && second & 0xd000 == 0x8000 && first >> 6 & 15 < 14 => {
            branches(6, first & 0x400 == 0, None)
        }
        [it] if it & 0xf500 == 0xb100 => {
            let [own, other] = if it & 0x800 == 0 { ["`cbz`", "`cbnz`"] } else { ["`cbnz`", "`cbz`"] };
            let inverted =
                mutation("wrong branch condition", "checking", format!("{own} becomes {other}"), &[it ^ 0x800]);
            vec![inverted, removed("missing if", "checking", own)]
        }
        [it] if it & 0xe000 == 0x2000 => {
            let (name, edited) =
                (["movs", "cmp", "adds", "subs"][usize::from(it >> 11 & 3)], it & 0xff00 | (it + 1) & 0xff);
            let change = format!("`{name} r{}, #{}` gets #{}", it >> 8 & 7, it & 0xff, edited & 0xff);
            vec![mutation("wrong constant", if name == "cmp" { "checking" } else { "assignment" }, change, &[edited])]
        }
        [it] if matches!(it & 0xf800, 0x6000 | 0x7000 | 0x8000 | 0x9000) || (0x5000..0x5600).contains(&it) => {
            vec![removed("missing assignment", "assignment", "`str`")]
        }
        // One that also moves its base register is a push, or half of something else.
        [first, second] if first & 0xff10 == 0xf800 && (first & 0x80 != 0 || second & 0x900 != 0x900) => {
            vec![removed("missing assignment", "assignment", "`str.w`")]
        }
        _ if is_call(halves) && next.is_some_and(overwrites_result) => {
            vec![removed("missing call", "algorithm", "`bl`")]
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edits(halves: &[u16], next: &[u16]) -> Vec<Vec<u16>> {
        mutations(halves, Some(next)).iter().map(|it| split_instructions(&it.bytes).remove(0).1).collect()
    }

    #[test]
    fn each_instruction_becomes_what_an_assembler_makes_of_the_mistake() {
        // blt ahead: bge, ble, nop, b. Backwards it is a loop's.
        assert_eq!(edits(&[0xdb02], &[]), [[0xda02], [0xdd02], [NOP], [0xe002]]);
        assert_eq!(edits(&[0xd1fa], &[]), [[0xd0fa]]);
        // cmp r1, #255; str r0, [r1]; ldr r0, [r1]; str.w lr, [sp, #-4]!; svc 0
        assert_eq!([edits(&[0x29ff], &[]), edits(&[0x6008], &[])], [[[0x2900]], [[NOP]]]);
        assert!([&[0x6808][..], &[0xf84d, 0xed04], &[0xdf00]].iter().all(|it| edits(it, &[]).is_empty()));
        // bl, before movs r0, #1 and before cmp r0, #1
        assert_eq!(
            [edits(&[0xf000, 0xf802], &[0x2001]), edits(&[0xf000, 0xf802], &[0x2801])],
            [vec![WIDE_NOP], vec![]]
        );
    }
}
