//! A fault as a campaign's plan stores it: an action, and the label for its row.

use crate::actions::bus_fault::{MemoryBusFaultHook, MemoryBusPinFault};
use crate::actions::flip::BitFlipHook;
use crate::actions::function_fault::FunctionReturnFault;
use crate::actions::mutant::CodeMutant;
use crate::actions::repetition::with_persistence;
use crate::actions::skip::InstructionSkipHook;
use crate::sweep::SweepPosition;
use crate::{
    FaultHitLocation, FaultModelName, ProgramCampaignSpec, ProgramResourceLimitFault, ProgramSyscallFault,
    ResourceLimitKind, WordBitFlip,
};
use anyhow::Result;
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use stacks::CallSiteName;
use tracer::hook::InjectionHook;

/// The faults that a model has enumerated from a golden run.
#[derive(Default)]
pub struct EnumeratedModelFaults {
    pub faults: Vec<EnumeratedProgramFault>,
    /// The number of calls in the golden run at which a permanent fault may have to stop the program.
    pub calls: u64,
}

/// An enumerated fault, with the point of the run at which it is injected.
#[derive(Clone, Serialize, Deserialize)]
pub struct EnumeratedProgramFault {
    /// The number of instructions before the fault. In timed mode, the number of earlier calls with the same match key.
    pub moment: u64,
    #[serde(rename = "shot")] // This is the name stored in results files.
    pub fault: PlannedProgramFault,
}

/// A fault that is ready to be injected: its action, and its description for the results.
#[derive(Clone, Serialize, Deserialize)]
pub struct PlannedProgramFault {
    pub label: FaultDescriptionColumns,
    #[serde(rename = "blow")] // This is the name stored in results files.
    pub action: ProgramFaultAction,
}

/// The columns of a results row that describe the fault itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct FaultDescriptionColumns {
    /// The description that users read, such as `write(out.txt) fails with ENOSPC`.
    pub fault: String,
    /// The model that the row names, if that is not the model which listed the fault.
    pub model: Option<FaultModelName>,
    /// The class of the fault within its model, such as an error name, a bus pin or a mutation operator.
    pub kind: Option<String>,
    /// The defect type of a mutation in the Orthogonal Defect Classification.
    pub odc: Option<String>,
    /// The name of the faulted system call or function.
    pub call: Option<String>,
    /// The files that the faulted call operates on.
    pub path: Option<String>,
    /// The value of a resource limit, in bytes, descriptors or cores.
    pub level: Option<f64>,
    /// The place in the program that is responsible for the faulted call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub site: Option<CallSiteName>,
    /// The fault's place in its model's sweep of calls. It is needed only until the campaign has been planned.
    #[serde(skip)]
    pub sweep: Option<SweepPosition>,
    /// The typed facts about the fault. Plans do not store them: they are worked out when the fault is injected.
    #[serde(skip)]
    pub details: FaultHitLocation,
}

/// The change that a fault makes to a run, in a form that can be stored and sent to a worker.
#[derive(Clone, Serialize, Deserialize)]
pub enum ProgramFaultAction {
    Flip(WordBitFlip),
    Bus(MemoryBusPinFault),
    SystemCall(ProgramSyscallFault),
    Return(FunctionReturnFault),
    Mutant(CodeMutant),
    #[serde(rename = "Shortage")] // This is the name stored in results files.
    ResourceLimit(ProgramResourceLimitFault),
    /// The next instruction is not executed.
    Skip,
    Sequence(CallFaultSequence),
}

/// Several faults of calls in one run.
#[derive(Clone, Serialize, Deserialize)]
pub struct CallFaultSequence {
    pub first: Box<ProgramFaultAction>,
    pub later: Vec<LaterCallFault>,
}

/// A fault of a call that follows the first fault of its run.
#[derive(Clone, Serialize, Deserialize)]
pub struct LaterCallFault {
    /// The number of calls with the same match key that come before the faulted one. Exact mode counts them from the
    /// run's first fault, and timed mode from the run's start.
    pub earlier_matches: u64,
    pub fault: PlannedProgramFault,
}

impl PlannedProgramFault {
    /// The fault's label, with the details that follow from its action without a run.
    pub fn row_label(&self) -> FaultDescriptionColumns {
        let mut label = self.label.clone();
        if let ProgramFaultAction::SystemCall(fault) = self.action.first() {
            label.details.bit = fault.flipped_bit();
        }
        label
    }
}

impl ProgramFaultAction {
    /// Whether the fault goes on to fail calls that have nothing to do with the first, as a full disk does.
    pub fn spreads(&self) -> bool {
        match self {
            Self::SystemCall(fault) => fault.spreads(),
            Self::Return(fault) => fault.lasts,
            _ => false,
        }
    }

    /// Returns the first action of a sequence, or else the action itself.
    pub fn first(&self) -> &Self {
        if let Self::Sequence(sequence) = self { &sequence.first } else { self }
    }

    /// Returns the faults that follow the first action of a sequence.
    pub fn later_faults(&self) -> &[LaterCallFault] {
        if let Self::Sequence(sequence) = self { &sequence.later } else { &[] }
    }

    /// For the fault of one call, returns a number that it shares with the calls that do the same: a hash of a system
    /// call and its files, or the address of a function.
    pub fn call_match_key(&self) -> Option<u64> {
        match self {
            Self::SystemCall(fault) => Some(fault.match_key),
            Self::Return(fault) => Some(fault.address),
            _ => None,
        }
    }

    /// Creates the hook that applies the fault in exact mode. `golden_length` is the golden run's instruction count, at
    /// which an intermittent fault stops recurring.
    pub fn instantiate(&self, spec: &ProgramCampaignSpec, golden_length: u64) -> Result<Box<dyn InjectionHook>> {
        Ok(match self.clone() {
            Self::Flip(flip) => with_persistence(BitFlipHook::new(flip, spec), spec, golden_length),
            Self::Bus(fault) => with_persistence(MemoryBusFaultHook::new(fault, spec), spec, golden_length),
            Self::SystemCall(fault) => Box::new(fault.for_exact_mode(spec)?),
            Self::Return(fault) => Box::new(fault),
            Self::Mutant(mutant) => Box::new(mutant),
            Self::Skip => with_persistence(InstructionSkipHook, spec, golden_length),
            Self::Sequence(_) => anyhow::bail!("a sequence of faults needs a hook that counts calls"),
            Self::ResourceLimit(_) => anyhow::bail!("a shortage needs timed mode"),
        })
    }
}

impl ProgramResourceLimitFault {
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

    /// Labels the limit as a fault that applies from the start of the run.
    pub fn to_listed_fault(self) -> EnumeratedProgramFault {
        let name = self.resource.name();
        let level =
            if self.resource == ResourceLimitKind::Cpu { self.level as f64 / 1000.0 } else { self.level as f64 };
        let label = FaultDescriptionColumns {
            fault: format!("{name} limited to {}", self.amount()),
            kind: Some(name.into()),
            level: Some(level),
            ..FaultDescriptionColumns::default()
        };
        EnumeratedProgramFault {
            moment: 0,
            fault: PlannedProgramFault { label, action: ProgramFaultAction::ResourceLimit(self) },
        }
    }
}
