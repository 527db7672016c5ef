//! The error for a mistake in one of a campaign's options.

use std::fmt;

/// A mistake in a command-line option. The message begins with the option. Callers that read options from a file use
/// the fields to point at the key instead.
#[derive(Debug, PartialEq, Eq)]
pub struct CliOptionError {
    /// The option as it is typed, such as `--calls`.
    pub option: &'static str,
    /// The rest of the message: what is wrong, and how to correct it.
    pub reason: String,
    separator: &'static str,
}

impl CliOptionError {
    /// An error that reads `--option: reason`.
    pub fn new(option: &'static str, reason: impl Into<String>) -> Self {
        Self { option, reason: reason.into(), separator: ": " }
    }

    /// An error whose sentence continues straight from the option, as in `--bits takes 1 to 64`.
    pub fn sentence(option: &'static str, rest: impl Into<String>) -> Self {
        Self { option, reason: rest.into(), separator: " " }
    }

    /// The option without its leading dashes, as an experiment file spells it.
    pub fn key(&self) -> &'static str {
        self.option.trim_start_matches('-')
    }
}

impl fmt::Display for CliOptionError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "{}{}{}", self.option, self.separator, self.reason)
    }
}

impl std::error::Error for CliOptionError {}
