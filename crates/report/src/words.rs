//! Numbers and names as a person reads them.

/// With a comma every three digits.
pub fn count(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// A share that is not exactly 0 or 1 never rounds to it.
pub fn percent(share: f64) -> String {
    let near_an_end = share.min(1.0 - share);
    let decimals =
        if near_an_end > 0.0 && near_an_end < 0.0005 { (-1.0 - near_an_end.log10()).floor() as usize } else { 1 };
    format!("{:.decimals$}%", 100.0 * share)
}

/// About three digits, for a figure of any size.
pub fn figure(value: f64) -> String {
    let sign = if value < 0.0 { "-" } else { "" };
    match value.abs() {
        size if size >= 99.95 || size.fract() == 0.0 => format!("{sign}{}", count(size)),
        size => format!("{value:.*}", (2.0 - size.log10().floor()).min(9.0) as usize),
    }
}

/// Text from a program or a file, made safe for a terminal: it can neither break the line nor send a control code.
pub fn printable(text: &str) -> String {
    text.chars()
        .flat_map(|letter| if letter.is_control() { letter.escape_default().collect() } else { vec![letter] })
        .collect()
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_keeps_three_digits() {
        assert_eq!(
            [0.0, 0.001234, -1.234, 12.34, 7.0, -1234.5678].map(figure),
            ["0", "0.00123", "-1.23", "12.3", "7", "-1,235"]
        );
    }

    #[test]
    fn counts_are_grouped_in_threes() {
        assert_eq!([0.0, 999.0, 1000.0, 1_234_567.0].map(count), ["0", "999", "1,000", "1,234,567"]);
    }

    #[test]
    fn a_rare_outcome_is_not_shown_as_none() {
        assert_eq!([0.0, 0.00002, 0.123, 0.99998, 1.0].map(percent), ["0.0%", "0.002%", "12.3%", "99.998%", "100.0%"]);
    }

    #[test]
    fn control_codes_are_spelled_out() {
        assert_eq!(printable("a\n\x1b[2Jé"), r"a\n\u{1b}[2Jé");
    }
}
