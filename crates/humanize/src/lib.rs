//! Formats numbers and names for people, and makes untrusted text safe to show.

#![forbid(unsafe_code)]

/// Rounds to a whole number, and puts a comma between every three digits.
pub fn format_count(number: f64) -> String {
    let digits = format!("{number:.0}");
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Formats a share as a percentage with one decimal, or with more if it would otherwise round to 0% or 100%.
pub fn format_percent(share: f64) -> String {
    let near_an_end = share.min(1.0 - share);
    let decimals =
        if near_an_end > 0.0 && near_an_end < 0.0005 { (-1.0 - near_an_end.log10()).floor() as usize } else { 1 };
    format!("{:.decimals$}%", 100.0 * share)
}

/// Formats a number of any size with about three significant digits. The digits before the point are all kept.
pub fn format_number(value: f64) -> String {
    let sign = if value < 0.0 { "-" } else { "" };
    match value.abs() {
        size if size >= 99.95 || size.fract() == 0.0 => format!("{sign}{}", format_count(size)),
        size => format!("{value:.*}", (2.0 - size.log10().floor()).min(9.0) as usize),
    }
}

/// Escapes the control characters in untrusted text, so that it can neither break a line nor control a terminal.
pub fn escape_control(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for ch in text.chars() {
        if ch.is_control() { shown.extend(ch.escape_default()) } else { shown.push(ch) }
    }
    shown
}

/// Makes untrusted text printable on one line, and cuts it off after `max_chars` characters.
pub fn sanitize_line(text: &str, max_chars: usize) -> String {
    sanitize_text(text, max_chars).replace('\n', r"\n").replace('\t', " ")
}

/// Makes untrusted text printable and valid in XML, and cuts it off after `max_chars` characters. Line breaks stay.
pub fn sanitize_text(text: &str, max_chars: usize) -> String {
    let mut letters = text.chars();
    let mut kept = String::new();
    for ch in letters.by_ref().take(max_chars) {
        match ch {
            '\n' | '\t' => kept.push(ch),
            // These are the control codes, the bidirectional overrides and isolates, and the two non-characters.
            '\0'..' '
            | '\x7f'..'\u{a0}'
            | '\u{202a}'..='\u{202e}'
            | '\u{2066}'..='\u{2069}'
            | '\u{fffe}'
            | '\u{ffff}' => {
                kept.extend(ch.escape_default());
            }
            _ => kept.push(ch),
        }
    }
    if letters.next().is_some() {
        kept.push('…');
    }
    kept
}

/// Formats a number for the axis of a chart, with at most three digits and a suffix, as in `1.5k`.
pub fn format_compact(value: f64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (unit, suffix) = units.into_iter().find(|(unit, _)| value.abs() >= *unit).unwrap_or((1.0, ""));
    let digits = format_number(value / unit);
    format!(
        "{}{suffix}",
        if digits.contains('.') { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits }
    )
}

pub fn format_seconds(time: f64) -> String {
    format!("{time:.*} s", if time < 10.0 { 2 } else { 1 })
}

/// Formats a latency with about three significant digits, or as a dash if there is none.
pub fn format_milliseconds(time: Option<f64>) -> String {
    match time {
        None => "-".into(),
        Some(time) if time < 10.0 => format!("{time:.2} ms"),
        Some(time) if time < 100.0 => format!("{time:.1} ms"),
        Some(time) => format!("{time:.0} ms"),
    }
}

/// Puts a count before a noun in the right number, as in `1 fault` and `2 faults`.
pub fn pluralize(number: f64, noun: &str) -> String {
    format!("{} {noun}{}", format_count(number), if number == 1.0 { "" } else { "s" })
}

/// Adds a space after each comma in a list that SQL's `group_concat` has made.
pub fn space_commas(list: &str) -> String {
    list.replace(',', ", ")
}

/// Joins phrases into an English list, as in `a, b and c`.
pub fn join_with_and(parts: &[String]) -> String {
    match parts {
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => parts.concat(),
    }
}

/// Returns the last component of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_figure_keeps_three_digits() {
        assert_eq!(
            [0.0, 0.001234, -1.234, 12.34, 7.0, -1234.5678].map(format_number),
            ["0", "0.00123", "-1.23", "12.3", "7", "-1,235"]
        );
    }

    #[test]
    fn an_axis_has_short_figures() {
        assert_eq!(
            [0.0, 0.30000000000000004, 100.0, 1500.0, -2e6].map(format_compact),
            ["0", "0.3", "100", "1.5k", "-2M"]
        );
    }

    #[test]
    fn a_long_line_is_cut_and_has_no_control_codes() {
        assert_eq!(sanitize_line("a\n\0\u{202e}éé", 5), r"a\n\u{0}\u{202e}é…");
    }

    #[test]
    fn counts_are_grouped_in_threes() {
        assert_eq!([0.0, 999.0, 1000.0, 1_234_567.0].map(format_count), ["0", "999", "1,000", "1,234,567"]);
    }

    #[test]
    fn a_rare_outcome_is_not_shown_as_none() {
        assert_eq!(
            [0.0, 0.00002, 0.123, 0.99998, 1.0].map(format_percent),
            ["0.0%", "0.002%", "12.3%", "99.998%", "100.0%"]
        );
    }

    #[test]
    fn control_codes_are_spelled_out() {
        assert_eq!(escape_control("a\n\x1b[2Jé"), r"a\n\u{1b}[2Jé");
    }
}
