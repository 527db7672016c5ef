//! The account of a shrunk schedule, which the example of a finding of the `schedule` model keeps.

use serde::{Deserialize, Serialize};

/// A failing schedule that has been shrunk, told in source lines.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShrunkInterleaving {
    /// How often a thread is stopped although it could go on.
    pub forced_switches: usize,
    /// A sentence for each of the last of those switches, or one that says that there is none.
    pub sentences: Vec<String>,
    /// What the threads do around them, in order.
    pub steps: Vec<InterleavingStep>,
    /// The place of the last forced switch, unless the run crashes and so has a place of its own.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// One thing that one thread does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct InterleavingStep {
    /// The thread's number, counted from 1 in order of creation across all processes.
    pub thread: u32,
    /// What happens, as in `writes balance`.
    pub action: String,
    pub place: Option<String>,
    pub role: InterleavingStepRole,
    /// The number of steps just before this one that are left out.
    pub skipped: usize,
}

/// What a step has to do with the failure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InterleavingStepRole {
    Context,
    /// A sentence names the step, or the stopped thread goes on with it.
    Involved,
    ForcedSwitch,
    /// The step is a crash or a call that fails.
    Failure,
}
