//! Decodes the Huffman-coded strings of a header block ahead of the HPACK decoder, which would rebuild its Huffman
//! table for every string.

use httlib_huffman::DecoderSpeed;
use loona_hpack::encoder::encode_integer;

/// Consumes an HPACK integer that starts in the low `bits` bits of the first byte (RFC 7541, section 5.1).
fn take_integer(rest: &mut &[u8], bits: u8) -> Option<usize> {
    let max = (1 << bits) - 1;
    let mut value = usize::from(*rest.split_off_first()?) & max;
    if value < max {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = *rest.split_off_first()?;
        value += usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Rewrites a header block without Huffman coding. The result has the same fields and the same effect on the dynamic
/// table. Returns `None` if the block is malformed.
pub fn decode_huffman_strings(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut plain = Vec::with_capacity(2 * rest.len());
    let mut text = Vec::new();
    while let field @ [first, ..] = rest {
        // In order: an indexed field, a literal with indexing, a table size update, and a literal without indexing.
        let (bits, is_literal) = match first {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let has_new_name = take_integer(&mut rest, bits)? == 0;
        plain.extend(&field[..field.len() - rest.len()]);
        let string_count = if is_literal { 1 + usize::from(has_new_name) } else { 0 };
        for _ in 0..string_count {
            let is_coded = *rest.first()? >= 0x80;
            let length = take_integer(&mut rest, 7)?;
            let mut string = rest.split_off(..length)?;
            if is_coded {
                text.clear();
                httlib_huffman::decode(string, &mut text, DecoderSpeed::FourBits).ok()?;
                string = &text;
            }
            plain.extend(encode_integer(string.len(), 7));
            plain.extend(string);
        }
    }
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;
    use loona_hpack::Decoder;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn huffman_string(text: &[u8]) -> Vec<u8> {
        let mut code = Vec::new();
        httlib_huffman::encode(text, &mut code).unwrap();
        let mut string = [encode_integer(code.len(), 7), code].concat();
        string[0] |= 0x80;
        string
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_block_decodes_to_the_same_fields_and_damage_does_no_harm(
            name in "[ -~]{0,30}",
            value in vec(any::<u8>(), 0..200),
            position: prop::sample::Index,
            damage: u8,
        ) {
            let [name, value] = [name.as_bytes(), &value].map(huffman_string);
            let mut block = [&[0x3f, 0xe1, 0x1f, 0x40][..], &name, &value, &[0xbe, 0x1f, 0x2f], &name].concat();
            let expected = Decoder::new().decode(&block).unwrap();
            prop_assert_eq!(Decoder::new().decode(&decode_huffman_strings(&block).unwrap()).unwrap(), expected);
            *position.get_mut(&mut block) = damage;
            if let Ok(expected) = Decoder::new().decode(&block) {
                prop_assert_eq!(Decoder::new().decode(&decode_huffman_strings(&block).unwrap()).unwrap(), expected);
            }
            decode_huffman_strings(&block[..position.index(block.len())]);
        }
    }
}
