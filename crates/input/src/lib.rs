//! Helpers for reading what users write: text files, percentages, and suggestions for misspelled names.

#![forbid(unsafe_code)]

mod advice;
mod text;

pub use advice::{did_you_mean, regex_error_reason};
pub use text::{read_stdin, read_text};

/// Parses a percentage such as "10%", or a plain number such as "0.1". It does not check the range.
pub fn parse_fraction(text: &str) -> Option<f64> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    Some(number.trim().parse::<f64>().ok()? / whole)
}
