//! Positional forms of the protocol's variants, for callers that do not use the named fields yet.
#![allow(non_snake_case)]

use crate::disk::{DiskCommand, DiskFault};
use crate::protocol::{NodeAgentRequest, NodeAgentResponse, NodeJob};
use crate::{ClockChange, FileFault, FileFaultKind, LimitedResource};
use models::live::{LiveBitFlip, LiveSyscallFault};

impl NodeAgentRequest {
    pub fn JournalUndoCommand(firing: u64, command: Option<String>) -> Self {
        Self::SetUndoCommand { firing, command }
    }
    pub fn Limit(firing: u64, resource: LimitedResource, value: Option<f64>) -> Self {
        Self::SetLimit { firing, resource, value }
    }
    pub fn Clock(firing: u64, change: Option<ClockChange>) -> Self {
        Self::SetClock { firing, change }
    }
    pub fn SetDevicePresent(path: String, is_present: bool) -> Self {
        Self::SetDevice { path, is_present }
    }
}

impl NodeAgentResponse {
    pub fn text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Signalled { processes } => processes.to_string(),
            _ => String::new(),
        }
    }
}

impl NodeJob {
    pub fn Flip(flip: LiveBitFlip, seed: u64) -> Self {
        Self::FlipBits { flip, seed }
    }
    pub fn FailCalls(fault: LiveSyscallFault, seed: u64) -> Self {
        Self::FailSyscalls { fault, seed }
    }
    pub fn FileFault(fault: FileFault, seed: u64) -> Self {
        Self::InjectFileFault { fault, seed }
    }
    pub fn UndoFileFault(seed: u64) -> Self {
        Self::RevertFileFault { seed }
    }
    pub(crate) fn with_named_fields(self) -> Self {
        match self {
            Self::Spin(threads) => Self::BurnCpu { threads },
            Self::Leak(bytes_per_second) => Self::LeakMemory { bytes_per_second },
            job => job,
        }
    }
}

impl DiskCommand {
    pub fn Begin(firing: u64, fault: DiskFault) -> Self {
        Self::Activate { firing, fault }
    }
    pub fn End(firing: u64) -> Self {
        Self::Deactivate { firing }
    }
}

impl FileFaultKind {
    pub fn Replace(pattern: String, replacement: String) -> Self {
        Self::Substitute { pattern, replacement }
    }
}
