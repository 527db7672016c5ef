//! Reads whole numbers as people, spreadsheets and data frames write them.

use anyhow::{Context, Result, ensure};
use regex::Regex;
use std::sync::LazyLock;

/// Excel shows a number of this many digits in scientific notation by default, and saves only the digits that it shows.
const DIGITS_THAT_EXCEL_ROUNDS: usize = 12;

/// Digits in groups. One dot alone is left out, since `1.000` can mean 1 as well as 1000.
static GROUPED_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^(?:[0-9][0-9_]*|[0-9]{1,3}(?:(?:,[0-9]{2})*(?:[,'’\s][0-9]{3})+|(?:\.[0-9]{3}){2,}))$")
        .expect("the pattern is valid")
});
/// A number with a decimal point or comma, an exponent, or both.
static DECIMAL_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(
        r"^(?<whole>[0-9]+|[0-9]{1,3}(?:,[0-9]{3})+)(?:[.,](?<fraction>[0-9]*))?(?:[eE]\+?(?<exponent>[0-9]{1,2}))?$",
    )
    .expect("the pattern is valid")
});

/// Parses a whole number such as `1000`, `0x3e8`, `1,000`, `1000.0` or `1.0E+03`. Text that could stand for more than
/// one number is refused.
pub(crate) fn parse_whole_number(text: &str) -> Result<u64> {
    let not_whole = || format!("{text} is not a whole number");
    let digits_of = |text: &str| text.chars().filter(char::is_ascii_digit).collect::<String>();
    if let Some(digits) = text.to_lowercase().strip_prefix("0x") {
        return u64::from_str_radix(digits, 16).ok().with_context(not_whole);
    }
    let unsigned = text.strip_prefix('+').unwrap_or(text);
    if GROUPED_PATTERN.is_match(unsigned) {
        return digits_of(unsigned).parse().ok().with_context(not_whole);
    }
    let parts = DECIMAL_PATTERN.captures(unsigned).with_context(not_whole)?;
    let fraction = parts.name("fraction").map_or("", |fraction| fraction.as_str());
    let exponent = parts.name("exponent").map(|exponent| exponent.as_str().parse::<usize>()).transpose()?;
    ensure!(
        exponent.is_some() || fraction.len() != 3 || parts["whole"].len() > 3,
        "in {text}, the dot may be a decimal point or stand between thousands; write the number without it"
    );
    let exponent = exponent.unwrap_or(0);
    let (shifted, rest) = fraction.split_at(exponent.min(fraction.len()));
    ensure!(rest.bytes().all(|digit| digit == b'0'), not_whole());
    let digits = format!("{}{shifted:0<exponent$}", digits_of(&parts["whole"]));
    ensure!(
        shifted.len() == exponent || digits.len() < DIGITS_THAT_EXCEL_ROUNDS,
        "{text} has probably lost its last digits in a spreadsheet; format the column as a number without decimals"
    );
    digits.parse().ok().with_context(not_whole)
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn each_spelling_of_a_number_has_its_value() {
        for text in
            ["12000", "0x2ee0", "12,000", "12_000", "12 000", "12'000", "12000.0", "12000,00", "1.2E+04", "1,2e4"]
        {
            assert_eq!(parse_whole_number(text).unwrap(), 12_000, "{text}");
        }
        assert_eq!(parse_whole_number("1.234.567").unwrap(), 1_234_567);
        assert_eq!(parse_whole_number("7,0").unwrap(), 7);
    }

    #[test]
    fn a_fraction_or_a_number_that_may_be_another_is_refused() {
        for (text, piece) in [
            ("1.5", "not a whole"),
            ("1,5", "not a whole"),
            ("1.25E+01", "not a whole"),
            ("-3", "not a whole"),
            ("1.000", "between thousands"),
            ("1.23457E+11", "lost its last digits"),
        ] {
            assert!(parse_whole_number(text).unwrap_err().to_string().contains(piece), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn scientific_notation_with_all_digits_is_exact(number in 0u64..1 << 53) {
            prop_assert_eq!(parse_whole_number(&format!("{:.16E}", number as f64)).unwrap(), number);
        }

        #[test]
        fn no_text_causes_a_panic(text in "[0-9.,eE+x_ ’]{0,24}") {
            let _ = parse_whole_number(&text);
        }
    }
}
