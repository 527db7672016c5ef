//! What is stored.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Correct,
    Silent,
    Detected,
    Crash,
    Hang,
    NotInjected,
}

impl Outcome {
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Route {
    /// A fork of the pilot ended soon after the fault.
    Early,
    /// A fork came back to the golden state.
    Converged,
    /// A fork ran natively to its end.
    Native,
    /// The native run took too long, and was repeated under the clock.
    Rerun,
    /// A run of its own from the start.
    Plain,
}

impl Route {
    pub fn name(self) -> &'static str {
        match self {
            Self::Early => "early",
            Self::Converged => "converged",
            Self::Native => "native",
            Self::Rerun => "rerun",
            Self::Plain => "plain",
        }
    }
}

pub struct Campaign {
    /// As it would be typed.
    pub command: String,
    pub seed: u64,
    pub planned: u64,
    /// Of the golden run.
    pub instructions: u64,
    pub repeatable: bool,
    /// What a reader of the figures should know, a line each.
    pub notes: String,
    /// All that is needed to resume or replay, in the campaign engine's own form.
    pub recipe: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Injection {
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
    pub outcome: Outcome,
    pub leaked: bool,
    pub damaged: bool,
    pub latency: Option<u64>,
    /// The exit status, the signal or the budget that ended the run.
    pub ending: Option<String>,
    pub stderr: Option<String>,
    pub route: Route,
}
