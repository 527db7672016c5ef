//! The names of the fault models.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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
}

impl FaultModelName {
    /// Those that `--model` takes.
    pub const SELECTABLE: [Self; 9] = [
        Self::Reg,
        Self::Mem,
        Self::Code,
        Self::Bus,
        Self::Syscall,
        Self::Param,
        Self::Call,
        Self::Mutate,
        Self::Resource,
    ];

    pub fn name(self) -> &'static str {
        ["reg", "mem", "code", "bus", "syscall", "param", "call", "mutate", "resource", "listed"][self as usize]
    }

    /// Whether a campaign has all its faults by default.
    pub fn is_exhaustive(self) -> bool {
        matches!(self, Self::Syscall | Self::Call | Self::Mutate | Self::Resource | Self::List)
    }
}
