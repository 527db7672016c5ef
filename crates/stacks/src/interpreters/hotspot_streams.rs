//! Decodes the compressed streams in which HotSpot keeps line numbers and the scopes of compiled code.

/// The first version of Java whose streams avoid the byte 0, by adding 1 to every byte of a number.
const FIRST_JAVA_WITHOUT_ZERO_BYTES: i32 = 20;
/// The lowest byte that is followed by another byte of the same number.
const FIRST_CONTINUING_BYTE: u8 = 192;
/// The byte in a line table that says that the two changes follow as numbers of their own.
const LONG_PAIR: u8 = 0xff;

/// A stream of bytes and of numbers in HotSpot's encoding UNSIGNED5.
pub struct CompressedStream<'a> {
    bytes: &'a [u8],
    /// The number that has been added to each byte of a number.
    excess: u8,
}

impl<'a> CompressedStream<'a> {
    pub fn new(bytes: &'a [u8], java_version: i32) -> Self {
        Self { bytes, excess: (java_version >= FIRST_JAVA_WITHOUT_ZERO_BYTES).into() }
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0u32;
        for position in 0..5 {
            let byte = *self.bytes.split_off_first()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.excess)?) << (6 * position));
            if byte < FIRST_CONTINUING_BYTE {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i64> {
        self.unsigned().map(|number| i64::from(number >> 1) ^ -i64::from(number & 1))
    }

    /// Reads the stream as a method's line table, and returns the line of the bytecode at `index`.
    pub fn line_at(mut self, index: i64) -> Option<u32> {
        let (mut start, mut line) = (0, 0);
        let mut entries = Vec::new();
        loop {
            let (step, change) = match *self.bytes.split_off_first()? {
                0 => break,
                LONG_PAIR => (self.signed()?, self.signed()?),
                both => (i64::from(both >> 3), i64::from(both & 7)),
            };
            (start, line) = (start + step, line + change);
            entries.push((start, line));
        }
        // The entries need not be in order.
        let (_, line) = entries.into_iter().filter(|&(start, _)| start <= index).max_by_key(|&(start, _)| start)?;
        u32::try_from(line).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_line_table_has_short_and_long_pairs_in_both_encodings() {
        // Line 100 from bytecode 0, line 102 from bytecode 5, and line 101 from bytecode 9.
        for (version, table) in
            [(17, [0xff, 0, 200, 0, 0x2a, 0xff, 8, 1, 0]), (21, [0xff, 1, 201, 1, 0x2a, 0xff, 9, 2, 0])]
        {
            let lines = [0, 4, 5, 8, 9].map(|index| CompressedStream::new(&table, version).line_at(index).unwrap());
            assert_eq!(lines, [100, 100, 102, 102, 101]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_table_without_its_end_gives_no_line(table in prop::collection::vec(1u8.., 0..99), index: i64, version in 8..30) {
            prop_assert_eq!(CompressedStream::new(&table, version).line_at(index), None);
        }
    }
}
