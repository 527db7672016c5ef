//! Binary arrays of numbers: raw ones, whose type the user gives, and NumPy's `.npy` files, which state their own.

use super::NumericErrorSize;
use regex::bytes::Regex;
use std::sync::LazyLock;

const NPY_MAGIC: &[u8] = b"\x93NUMPY";
/// Matches a plain element type in the header of a `.npy` file. A record type is a list, and does not match.
static NPY_TYPE_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"['"]descr['"]\s*:\s*['"](?<order>[<>|=])(?<kind>[fciu])(?<size>[0-9]+)['"]"#)
        .expect("the pattern is valid")
});

/// How the bits of an array's element stand for a number.
#[derive(Clone, Copy, Debug, PartialEq)]
enum NumberEncoding {
    Float,
    Signed,
    Unsigned,
}

/// The type and the position of the numbers in a binary file.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NumberArrayLayout {
    encoding: NumberEncoding,
    /// The size of one number in bytes.
    pub element_size: usize,
    is_big_endian: bool,
    /// The number of bytes before the first number, which must match exactly.
    pub header_size: usize,
}

impl NumberArrayLayout {
    fn new(kind: u8, element_size: usize, is_big_endian: bool, header_size: usize) -> Option<Self> {
        let encoding = match (kind, element_size) {
            (b'f', 2 | 4 | 8) => NumberEncoding::Float,
            (b'i', 1 | 2 | 4 | 8) => NumberEncoding::Signed,
            (b'u', 1 | 2 | 4 | 8) => NumberEncoding::Unsigned,
            _ => return None,
        };
        Some(Self { encoding, element_size, is_big_endian, header_size })
    }

    /// Parses a type such as `f64`, `float32`, `double` or `i16be`, which `+N` may follow for a header of N bytes.
    pub fn from_name(text: &str) -> Option<Self> {
        let (name, header_size) = text.split_once('+').unwrap_or((text, "0"));
        let name = name.to_lowercase();
        let (name, is_big_endian) = match name.strip_suffix("be") {
            Some(name) => (name, true),
            None if name == "double" => ("double", false),
            None => (name.strip_suffix("le").unwrap_or(&name), false),
        };
        let (kind, bits) = match name {
            "double" => ("f", "64"),
            "float" => ("f", "32"),
            _ => name.split_at(name.find(|letter: char| letter.is_ascii_digit())?),
        };
        let bits = bits.parse::<usize>().ok().filter(|bits| bits.is_multiple_of(8))?;
        let kind = ["f", "float", "i", "int", "u", "uint"].contains(&kind).then(|| kind.as_bytes()[0])?;
        Self::new(kind, bits / 8, is_big_endian, header_size.parse().ok()?)
    }

    /// Reads the layout from the start of a `.npy` file. A complex number counts as two real ones.
    pub fn from_npy_header(start: &[u8]) -> Option<Self> {
        let header_size = match *start.strip_prefix(NPY_MAGIC)? {
            [1, _, a, b, ..] => NPY_MAGIC.len() + 4 + usize::from(u16::from_le_bytes([a, b])),
            [2 | 3, _, a, b, c, d, ..] => NPY_MAGIC.len() + 6 + u32::from_le_bytes([a, b, c, d]) as usize,
            _ => return None,
        };
        let parts = NPY_TYPE_PATTERN.captures(start.get(..header_size)?)?;
        let size: usize = str::from_utf8(&parts["size"]).ok()?.parse().ok()?;
        let (kind, size) = if &parts["kind"] == b"c" { (b'f', size / 2) } else { (parts["kind"][0], size) };
        Self::new(kind, size, &parts["order"] == b">", header_size)
    }

    fn bits_of(self, element: &[u8]) -> u64 {
        let append = |bits, &byte: &u8| bits << 8 | u64::from(byte);
        if self.is_big_endian { element.iter().fold(0, append) } else { element.iter().rev().fold(0, append) }
    }

    /// Adds the error of one element that differs from the golden one.
    fn add_element(self, actual: &[u8], golden: &[u8], size: &mut NumericErrorSize) {
        let bits = [actual, golden].map(|element| self.bits_of(element));
        let unused_bits = 64 - 8 * self.element_size;
        let [actual, golden] = match self.encoding {
            NumberEncoding::Float => {
                let [actual, golden] = bits.map(|bits| match self.element_size {
                    2 => half_to_f64(bits as u16),
                    4 => f32::from_bits(bits as u32).into(),
                    _ => f64::from_bits(bits),
                });
                return size.add(actual, golden);
            }
            NumberEncoding::Signed => bits.map(|bits| i128::from((bits << unused_bits) as i64 >> unused_bits)),
            NumberEncoding::Unsigned => bits.map(i128::from),
        };
        size.add_error(actual.abs_diff(golden) as f64, golden as f64);
    }

    /// Measures the errors of the whole elements that `actual` has. Returns `None` if its header differs from the
    /// golden one, or if it is the longer of the two.
    pub fn measure_start(self, actual: &[u8], golden: &[u8]) -> Option<NumericErrorSize> {
        let (header, elements) = actual.split_at(self.header_size.min(actual.len()));
        let golden_elements = golden.strip_prefix(header).filter(|rest| rest.len() >= elements.len())?;
        let mut size = NumericErrorSize::default();
        let pairs = elements.chunks_exact(self.element_size).zip(golden_elements.chunks_exact(self.element_size));
        for (actual, golden) in pairs.filter(|(actual, golden)| actual != golden) {
            self.add_element(actual, golden, &mut size);
        }
        Some(size)
    }
}

/// Converts an IEEE 754 number of half precision.
fn half_to_f64(bits: u16) -> f64 {
    let (exponent, fraction) = (i32::from(bits >> 10 & 0x1f), f64::from(bits & 0x3ff) / 1024.0);
    let magnitude = match exponent {
        0 => fraction * 2f64.powi(-14),
        0x1f if fraction == 0.0 => f64::INFINITY,
        0x1f => f64::NAN,
        _ => (1.0 + fraction) * 2f64.powi(exponent - 15),
    };
    if bits >> 15 == 1 { -magnitude } else { magnitude }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    fn npy(descr: &str) -> Vec<u8> {
        let header = format!("{{'descr': {descr}, 'fortran_order': False, 'shape': (2,), }}\n");
        [NPY_MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes()].concat()
    }

    fn absolute_error(name: &str, actual: &[u8], golden: &[u8]) -> Option<f64> {
        NumberArrayLayout::from_name(name).unwrap().measure_start(actual, golden).map(|size| size.absolute)
    }

    #[test]
    fn each_type_reads_its_own_numbers() {
        assert_eq!(absolute_error("double", &1.5f64.to_le_bytes(), &1f64.to_le_bytes()), Some(0.5));
        assert_eq!(absolute_error("f32be", &3f32.to_be_bytes(), &1f32.to_be_bytes()), Some(2.0));
        assert_eq!(absolute_error("float16", &[0x00, 0xc0], &[0x00, 0x3c]), Some(3.0));
        assert_eq!(absolute_error("i16", &[0xff, 0xff], &[2, 0]), Some(3.0));
        assert_eq!(absolute_error("u8+1", &[7, 0xff], &[7, 2]), Some(253.0));
        assert_eq!(absolute_error("u8+1", &[8, 2], &[7, 2]), None);
        assert!(
            ["f8", "f128", "x32", "f64+", "", "64"].iter().all(|name| NumberArrayLayout::from_name(name).is_none())
        );
    }

    #[test]
    fn a_npy_file_states_its_type() {
        for (descr, name) in [("'<f8'", "f64"), ("'>f4'", "f32be"), ("'<c16'", "f64"), ("'|u1'", "u8")] {
            let expected = NumberArrayLayout::from_name(&format!("{name}+{}", npy(descr).len()));
            assert_eq!(NumberArrayLayout::from_npy_header(&npy(descr)), expected, "{descr}");
        }
        for descr in ["[('x', '<f8')]", "'|O'", "'<f16'"] {
            assert_eq!(NumberArrayLayout::from_npy_header(&npy(descr)), None, "{descr}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_npy_file_causes_no_panic(position in 0usize..90, byte: u8, length in 0usize..90) {
            let golden = [npy("'<f8'"), vec![1; 32]].concat();
            let mut damaged = golden.clone();
            damaged[position] = byte;
            damaged.truncate(length);
            for file in [&damaged, &golden] {
                if let Some(layout) = NumberArrayLayout::from_npy_header(file) {
                    layout.measure_start(&damaged, &golden);
                    layout.measure_start(&golden, &damaged);
                }
            }
        }
    }
}
