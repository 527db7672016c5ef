//! What users write: their text files, their shares, and advice on their mistakes.

#![forbid(unsafe_code)]

mod advice;
mod text;

pub use advice::{did_you_mean, regex_error_reason};
pub use text::{read_stdin, read_text};

/// The number that "10%" or "0.1" stands for, whatever its size.
pub fn parse_fraction(text: &str) -> Option<f64> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    Some(number.trim().parse::<f64>().ok()? / whole)
}
