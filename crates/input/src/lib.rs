//! Helpers for reading what users write: text files, percentages, and suggestions for misspelled names.

#![forbid(unsafe_code)]

mod advice;
mod text;

pub use advice::{did_you_mean, regex_error_reason};
pub use text::{read_stdin, read_text};

/// Parses a percentage such as "10%", or a plain number such as "0.1". It does not check the range.
pub fn parse_fraction(text: &str) -> Option<f64> {
    match text.trim().strip_suffix('%') {
        Some(percent) => Some(percent.trim().parse::<f64>().ok()? / 100.0),
        None => text.trim().parse().ok(),
    }
}
