//! What is stored.

use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InjectionOutcome {
    Correct,
    Silent,
    Detected,
    Crash,
    Hang,
    #[default]
    NotInjected,
}

impl InjectionOutcome {
    pub const ALL: [Self; 6] =
        [Self::Correct, Self::Silent, Self::Detected, Self::Crash, Self::Hang, Self::NotInjected];

    pub fn name(self) -> &'static str {
        match self {
            Self::Correct => "correct",
            Self::Silent => "silent",
            Self::Detected => "detected",
            Self::Crash => "crash",
            Self::Hang => "hang",
            Self::NotInjected => "not_injected",
        }
    }
}

/// How an outcome was reached. It depends on the machine's load, and never changes the outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ExecutionRoute {
    /// A fork of the pilot ended soon after the fault.
    #[default]
    Early,
    /// A fork came back to the golden state.
    Converged,
    /// A fork left out the stretches that do not touch what the fault had changed.
    Leapt,
    /// A fork ran natively to its end.
    Native,
    /// The native run took too long, and was repeated under the clock.
    Rerun,
    /// A run of its own from the start.
    Plain,
    /// The same, in timed mode.
    Timed,
}

impl ExecutionRoute {
    pub fn name(self) -> &'static str {
        match self {
            Self::Early => "early",
            Self::Converged => "converged",
            Self::Leapt => "leapt",
            Self::Native => "native",
            Self::Rerun => "rerun",
            Self::Plain => "plain",
            Self::Timed => "timed",
        }
    }
}

/// What a run without a fault takes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct GoldenRunCost {
    /// The instructions that faults were spread over, unless the run was timed.
    pub run_length: Option<u64>,
    pub time: Duration,
    /// The most resident bytes, without those of files.
    pub memory: u64,
}

pub struct CampaignMetadata {
    pub variant: String,
    /// As it would be typed.
    pub command: String,
    pub seed: u64,
    pub planned: u64,
    /// Of the golden run, unless that was timed.
    pub instructions: Option<u64>,
    pub cost: GoldenRunCost,
    pub shortcuts: bool,
    /// Whether latencies are counted however long they are.
    pub full_latency: bool,
    pub repeatable: bool,
    /// What a reader of the figures should know, a line each.
    pub notes: String,
    /// All that is needed to resume or replay, in the campaign engine's own form.
    pub manifest: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InjectionRecord {
    pub id: u64,
    pub model: String,
    pub fault: String,
    /// How many instructions had been executed before the faulted one.
    pub instruction: Option<u64>,
    /// The program or library that holds the instruction.
    pub object: Option<String>,
    /// In `object`, as a disassembler shows it.
    pub address: Option<u64>,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub outcome: InjectionOutcome,
    pub leaked: bool,
    pub damaged: bool,
    pub latency: Option<u64>,
    /// The first of a guard's checks that reported an error.
    pub mechanism: Option<String>,
    /// The exit status, the signal or the budget that ended the run.
    pub ending: Option<String>,
    pub stderr: Option<String>,
    pub route: ExecutionRoute,
    /// The sort of fault within its model: an error, a pin, a mistake.
    pub kind: Option<String>,
    /// A mistake's type in the Orthogonal Defect Classification.
    pub odc: Option<String>,
    /// The system call or the function that was faulted, the file that it was about, and a line for each caller.
    pub call: Option<String>,
    pub path: Option<String>,
    pub backtrace: Option<String>,
    /// To how much a resource was limited: bytes, cores or a count.
    pub level: Option<f64>,
    /// How the results differ, where the run was silent or did damage.
    pub difference: Option<String>,
    /// It counts as not injected because it changed nothing, such as a bit stuck at the value that it had.
    pub no_effect: bool,
}

/// An injection that was run again, with what only that tells.
#[derive(Serialize)]
pub struct ReplayResult {
    #[serde(flatten)]
    pub row: InjectionRecord,
    /// From the fault to the end of the run.
    pub instructions_after: Option<u64>,
    pub spread: Vec<GoldenRunDivergence>,
    pub differences: Vec<String>,
}

/// The first store, or the first branch, in which a run differs from the golden one.
#[derive(Serialize)]
pub struct GoldenRunDivergence {
    pub kind: String,
    /// Since the fault.
    pub instructions_after: u64,
    pub place: String,
    pub what: String,
}
