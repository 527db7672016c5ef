//! Numbers that a program prints as text.

use super::NumericErrorSize;
use regex::bytes::Regex;
use std::sync::LazyLock;

/// Matches a decimal number, a NaN or an infinity. Digits inside a word, as in a hash, do not count as a number.
pub static NUMBER_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let decimal = r"(\b[0-9]+\.?[0-9]*|\B\.[0-9]+)([eE][-+]?[0-9]+)?";
    Regex::new(&format!(r"(?-u)[-+]?({decimal}|\b(?i:nan|inf|infinity)\b)")).expect("the pattern is valid")
});

/// Returns the value of a match of [`NUMBER_PATTERN`].
pub fn parse_number(digits: &[u8]) -> Option<f64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Whether the start of a file is text, as opposed to binary data.
pub fn looks_like_text(start: &[u8]) -> bool {
    let is_control = |&byte: &u8| byte < b' ' && !b"\t\n\r\x0b\x0c\x07\x08\x1b".contains(&byte);
    // Text in Latin-1 has a few bytes that are not UTF-8, and binary data has many.
    let invalid: usize = start.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
    !start.iter().any(is_control) && 8 * invalid < start.len().max(1)
}

/// Measures the errors of the numbers in a text. Returns `None` if the texts differ in more than their numbers and the
/// spaces that pad those.
pub fn measure(actual: &[u8], golden: &[u8]) -> Option<NumericErrorSize> {
    let mut size = NumericErrorSize::default();
    let mut golden_lines = golden.split(|&byte| byte == b'\n');
    for line in actual.split(|&byte| byte == b'\n') {
        let golden_line = golden_lines.next()?;
        if line != golden_line {
            measure_line(line, golden_line, &mut size)?;
        }
    }
    golden_lines.next().is_none().then_some(size)
}

fn measure_line(actual: &[u8], golden: &[u8], size: &mut NumericErrorSize) -> Option<()> {
    let (mut actual_from, mut golden_from) = (0, 0);
    for (one, other) in NUMBER_PATTERN.find_iter(actual).zip(NUMBER_PATTERN.find_iter(golden)) {
        if actual[actual_from..one.start()].trim_ascii() != golden[golden_from..other.start()].trim_ascii() {
            return None;
        }
        if one.as_bytes() != other.as_bytes() {
            let [digits, golden_digits] =
                [one, other].map(|found| str::from_utf8(found.as_bytes()).unwrap_or_default());
            match (digits.parse::<i128>(), golden_digits.parse::<i128>()) {
                // Two large integers can differ although they round to the same floating-point number.
                (Ok(one), Ok(other)) if one != other => size.add_error(one.abs_diff(other) as f64, other as f64),
                _ => size.add(digits.parse().ok()?, golden_digits.parse().ok()?),
            }
        }
        (actual_from, golden_from) = (one.end(), other.end());
    }
    (actual[actual_from..].trim_ascii() == golden[golden_from..].trim_ascii()).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn errors(actual: &str, golden: &str) -> Option<(f64, u64)> {
        measure(actual.as_bytes(), golden.as_bytes()).map(|size| (size.absolute, size.count))
    }

    #[test]
    fn numbers_are_measured_only_if_the_rest_of_the_text_is_the_same() {
        assert_eq!(errors("x =  9.5\ny = 2e1 m\n", "x = 10.0\ny = 18 m\n"), Some((2.0, 2)));
        assert_eq!(errors("-nan\n", "3\n"), Some((f64::MAX, 1)));
        assert_eq!(errors("18014398509481985", "18014398509481984"), Some((1.0, 1)));
        for (actual, golden) in [("x = 1", "y = 2"), ("1\n", "1\n2\n"), ("1 2", "1"), ("a1f", "a2f")] {
            assert_eq!(errors(actual, golden), None, "{actual}");
        }
    }

    #[test]
    fn a_few_floats_are_not_text() {
        assert!(looks_like_text(b"caf\xe9 costs 3.50\r\n") && looks_like_text("温度 21".as_bytes()));
        assert!([0.5f64, 1.0 / 3.0, 0.1].iter().all(|number| !looks_like_text(&number.to_le_bytes())));
    }
}
