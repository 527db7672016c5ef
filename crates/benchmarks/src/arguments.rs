//! The parsing of the benchmark programs' arguments, and the result type that they share.

use std::error::Error;
use std::ops::RangeInclusive;

/// The result of a benchmark's program. An error is printed, and ends the program with status 2.
pub type BenchmarkProgramResult<T = ()> = Result<T, Box<dyn Error>>;

pub fn parse_number(what: &str, text: &str, range: RangeInclusive<u32>) -> BenchmarkProgramResult<u32> {
    let invalid = || format!("{what} must be a whole number from {} to {}, not {text:?}", range.start(), range.end());
    Ok(text.parse().ok().filter(|number| range.contains(number)).ok_or_else(invalid)?)
}

/// Looks `text` up among named choices. The error lists the names.
pub fn parse_choice<T: Copy>(what: &str, text: &str, known: &[(&str, T)]) -> BenchmarkProgramResult<T> {
    let names = || known.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    let found = known.iter().find(|(name, _)| *name == text);
    Ok(found.ok_or_else(|| format!("{text:?} is no {what}; choose from {}", names()))?.1)
}
