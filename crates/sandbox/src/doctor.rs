//! The result of one of the checks that `faultload doctor` makes.

use serde::Serialize;

#[derive(Serialize)]
pub struct DoctorFinding {
    pub subject: &'static str,
    pub works: bool,
    /// No campaign can run without it.
    pub required: bool,
    pub detail: String,
    pub fix: Option<String>,
}
