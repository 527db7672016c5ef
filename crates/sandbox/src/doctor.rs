//! What `faultload doctor` reports: the result of each check, and errors that come with their fix.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The result of one of the checks that `faultload doctor` makes.
#[derive(Serialize)]
pub struct DoctorFinding {
    pub subject: &'static str,
    pub works: bool,
    /// Whether every campaign depends on the checked feature.
    pub required: bool,
    pub detail: String,
    pub fix: Option<String>,
}

/// An error about something that this machine lacks, with the step that fixes it. It prints as `cause; fix`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MissingPrerequisiteError {
    pub cause: String,
    pub fix: String,
}

impl fmt::Display for MissingPrerequisiteError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}; {}", self.cause, self.fix)
    }
}

impl std::error::Error for MissingPrerequisiteError {}
