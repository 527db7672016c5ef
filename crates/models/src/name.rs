//! The names of the fault models.

use serde::{Deserialize, Serialize};
use strum::EnumCount;

/// The identifier of a fault model, as options and campaign manifests give it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, EnumCount)]
#[serde(rename_all = "lowercase")]
pub enum FaultModelName {
    Reg,
    Mem,
    Code,
    Bus,
    Syscall,
    Param,
    Call,
    Mutate,
    Resource,
    /// The user's own list of bit faults.
    List,
    Skip,
    Kill,
    #[serde(rename = "power-loss")]
    PowerLoss,
    Schedule,
}

impl FaultModelName {
    /// The models that `--model` accepts, which are all but [`List`](Self::List).
    pub const SELECTABLE: [Self; Self::COUNT - 1] = [
        Self::Reg,
        Self::Mem,
        Self::Code,
        Self::Bus,
        Self::Skip,
        Self::Syscall,
        Self::Param,
        Self::Call,
        Self::Mutate,
        Self::Resource,
        Self::Kill,
        Self::PowerLoss,
        Self::Schedule,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Reg => "reg",
            Self::Mem => "mem",
            Self::Code => "code",
            Self::Bus => "bus",
            Self::Skip => "skip",
            Self::Syscall => "syscall",
            Self::Param => "param",
            Self::Call => "call",
            Self::Mutate => "mutate",
            Self::Resource => "resource",
            Self::List => "listed",
            Self::Kill => "kill",
            Self::PowerLoss => "power-loss",
            Self::Schedule => "schedule",
        }
    }

    /// Whether a campaign injects every fault of this model by default, instead of a random sample.
    pub fn is_exhaustive(self) -> bool {
        match self {
            Self::Syscall | Self::Call | Self::Mutate | Self::Resource | Self::List | Self::Kill | Self::PowerLoss => {
                true
            }
            Self::Reg | Self::Mem | Self::Code | Self::Bus | Self::Skip | Self::Param | Self::Schedule => false,
        }
    }

    /// Whether the model injects at instructions that are drawn at random.
    pub fn draws_instructions(self) -> bool {
        matches!(self, Self::Reg | Self::Mem | Self::Code | Self::Bus | Self::Skip)
    }

    /// Whether the model injects into system calls or function calls.
    pub fn faults_calls(self) -> bool {
        matches!(self, Self::Syscall | Self::Param | Self::Call)
    }
}
