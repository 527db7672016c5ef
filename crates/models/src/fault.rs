//! A fault as a campaign's plan stores it: an action, and the label for its row.

use crate::mutant::CodeMutant;
use crate::{
    CampaignSpec, FaultDetails, FaultModelName, ResourceLimitFault, ResourceLimitKind, SyscallFault, WordBitFlip, bits,
    calls,
};
use anyhow::Result;
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use tracer::hook::InjectionHook;

#[derive(Default)]
pub struct FaultListing {
    pub faults: Vec<ListedFault>,
    /// How many calls the golden run made that a lasting fault may have to stop for.
    pub calls: u64,
    pub note: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ListedFault {
    /// The instructions before it. In timed mode, the calls before it that are like its own.
    pub moment: u64,
    #[serde(rename = "shot")]
    pub fault: PlannedFault,
}

/// One fault, and what its row says of it.
#[derive(Clone, Serialize, Deserialize)]
pub struct PlannedFault {
    pub label: FaultLabel,
    #[serde(rename = "blow")]
    pub action: FaultAction,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FaultLabel {
    pub fault: String,
    /// Where that is not the one which listed it.
    pub model: Option<FaultModelName>,
    pub kind: Option<String>,
    pub odc: Option<String>,
    pub call: Option<String>,
    pub path: Option<String>,
    pub level: Option<f64>,
    /// The typed facts about the fault. Plans do not store them: they are worked out when the fault is injected.
    #[serde(skip)]
    pub details: FaultDetails,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum FaultAction {
    Flip(WordBitFlip),
    Bus(bits::BusPinFault),
    SystemCall(SyscallFault),
    Return(calls::FunctionReturnFault),
    Mutant(CodeMutant),
    #[serde(rename = "Shortage")]
    ResourceLimit(ResourceLimitFault),
}

impl PlannedFault {
    /// The fault's label, with the details that follow from its action without a run.
    pub fn row_label(&self) -> FaultLabel {
        let mut label = self.label.clone();
        if let FaultAction::SystemCall(fault) = &self.action {
            label.details.bit = fault.flipped_bit();
        }
        label
    }
}

impl FaultAction {
    /// For a run under the clock, whose golden run has so many instructions.
    pub fn instantiate(&self, spec: &CampaignSpec, golden_length: u64) -> Result<Box<dyn InjectionHook>> {
        Ok(match self.clone() {
            Self::Flip(flip) => bits::with_persistence(bits::ActiveBitFlip::new(flip, spec), spec, golden_length),
            Self::Bus(fault) => bits::with_persistence(bits::ActiveBusFault::new(fault, spec), spec, golden_length),
            Self::SystemCall(fault) => Box::new(fault.for_exact_mode(spec)?),
            Self::Return(fault) => Box::new(fault),
            Self::Mutant(mutant) => Box::new(mutant),
            Self::ResourceLimit(_) => anyhow::bail!("a shortage needs timed mode"),
        })
    }
}

impl ResourceLimitFault {
    /// The limit as a user would write it, such as `1.5 MiB` or `25% of a core`.
    pub fn amount(self) -> String {
        match self.resource {
            ResourceLimitKind::Cpu => format!("{}% of a core", self.level as f64 / 10.0),
            ResourceLimitKind::Descriptors => self.level.to_string(),
            ResourceLimitKind::Memory | ResourceLimitKind::Heap | ResourceLimitKind::Disk => {
                ByteSize(self.level).to_string()
            }
        }
    }

    pub fn to_listed_fault(self) -> ListedFault {
        let name = self.resource.name();
        let level =
            if self.resource == ResourceLimitKind::Cpu { self.level as f64 / 1000.0 } else { self.level as f64 };
        let label = FaultLabel {
            fault: format!("{name} limited to {}", self.amount()),
            kind: Some(name.into()),
            level: Some(level),
            ..FaultLabel::default()
        };
        ListedFault { moment: 0, fault: PlannedFault { label, action: FaultAction::ResourceLimit(self) } }
    }
}
