//! Decodes the tables in which CPython's code objects map bytecode to source lines.

/// The encodings that versions of CPython use for a code object's line table.
#[derive(Clone, Copy, Debug)]
pub enum LineTableFormat {
    /// `co_lnotab` up to 3.9: pairs of a step in the bytecode and the change of line after it.
    Steps,
    /// `co_linetable` of 3.10: pairs of the length of a range of bytecode and the change of line before it.
    Ranges,
    /// `co_linetable` from 3.11 on: entries of varying length, which also hold columns.
    Locations,
}

/// The change of line with which 3.10 marks bytecode that has no line.
const NO_LINE: i8 = -128;

impl LineTableFormat {
    /// Returns the line of the instruction that is `offset` bytes into the bytecode. An instruction that the compiler
    /// has added gets the line of the one before it.
    pub fn line_at(self, table: &[u8], first_line: i32, offset: i64) -> Option<u32> {
        let (mut line, mut end) = (i64::from(first_line), 0);
        let mut rest = table;
        while let Some((length, change)) = self.take_entry(&mut rest) {
            end += length;
            let is_reached = offset < end;
            if !(is_reached && matches!(self, Self::Steps)) {
                line += change;
            }
            if is_reached {
                break;
            }
        }
        u32::try_from(line).ok().filter(|&line| line > 0)
    }

    /// Removes the first entry from a table, and returns its length in bytes of bytecode and its change of line.
    fn take_entry(self, table: &mut &[u8]) -> Option<(i64, i64)> {
        let first = *table.split_off_first()?;
        if let Self::Steps | Self::Ranges = self {
            let change = *table.split_off_first()? as i8;
            let has_no_line = matches!(self, Self::Ranges) && change == NO_LINE;
            return Some((first.into(), if has_no_line { 0 } else { change.into() }));
        }
        // Only the first byte of an entry has its highest bit set.
        let (body, rest) = table.split_at(table.iter().take_while(|&&byte| byte < 0x80).count());
        *table = rest;
        let change = match (first >> 3) & 0xf {
            kind @ 10..=12 => i64::from(kind - 10),
            13 | 14 => signed_varint(body),
            _ => 0,
        };
        Some((2 * (i64::from(first & 7) + 1), change))
    }
}

/// Decodes a number that has six bits in each byte, lowest first, and its sign in its lowest bit.
fn signed_varint(bytes: &[u8]) -> i64 {
    const MAX_BYTES: usize = 6;
    let length = bytes.iter().take_while(|&&byte| byte & 0x40 != 0).count() + 1;
    let digits = bytes.iter().take(length.min(MAX_BYTES));
    let number = digits.rev().fold(0, |number, &byte| (number << 6) | i64::from(byte & 0x3f));
    if number & 1 == 0 { number >> 1 } else { -(number >> 1) }
}

#[cfg(test)]
mod tests {
    use super::LineTableFormat::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn each_format_follows_lines_forwards_and_backwards() {
        // Four bytes of bytecode on line 11, four on line 111, and four on line 109.
        for (format, table) in [
            (Steps, &[0, 1, 4, 100, 4, 254][..]),
            (Ranges, &[4, 1, 4, 100, 2, 254, 2, 128]),
            (Locations, &[0xd9, 4, 8, 0xe9, 0x48, 3, 0xf0, 5, 0, 1, 1, 0xf8]),
        ] {
            let lines = [0, 2, 4, 6, 8, 10].map(|offset| format.line_at(table, 10, offset).unwrap());
            assert_eq!(lines, [11, 11, 111, 111, 109, 109], "{format:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn garbage_gives_a_real_line_or_none(table: Vec<u8>, first_line: i32, offset: i64) {
            for format in [Steps, Ranges, Locations] {
                prop_assert_ne!(format.line_at(&table, first_line, offset), Some(0));
            }
        }
    }
}
