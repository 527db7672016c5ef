//! Fault models. Some strike at an instruction drawn at random, and choose the place when a run has come that far.
//! The others list their faults from what the golden run does.

#![forbid(unsafe_code)]

mod bits;
pub mod calls;
mod globs;
pub mod live;
mod mutate;
mod resource;
mod scope;
mod spec;

pub use bits::{BusPin, FaultListEntry, FaultSequence, WordBitFlip, read_fault_list};
pub use calls::{PersistentSyscallFault, SyscallFault, SyscallFaultModel, SyscallProfile, validate_call_options};
pub use globs::PathGlobs;
pub use resource::{ResourceLimitFault, ResourceLimitKind, search_threshold};
pub use rng::SeededRng;
pub use scope::{scope_ranges, validate_scope};
pub use spec::{
    BitFaultOptions, CallFaultOptions, CampaignSpec, FaultPersistence, MAX_FAULTS, OutputComparisonOptions,
};

use anyhow::Result;
use linux::maps::MemoryMapping;
use linux::tracee::Tracee;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;
use tracer::objects::ElfCache;
use tracer::run::{ExactFaultHook, ExactRun, Termination};
use translator::{FaultSiteFilter, Translator};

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

    pub fn build(self, context: &FaultModelContext) -> Result<FaultModel> {
        let context = context.clone();
        Ok(match self {
            Self::Reg => FaultModel::Random(Rc::new(bits::RegisterFaultModel(context))),
            Self::Mem => FaultModel::Random(Rc::new(bits::MemoryFaultModel::new(context))),
            Self::Code => FaultModel::Random(Rc::new(bits::CodeFaultModel(context))),
            Self::Bus => FaultModel::Random(Rc::new(bits::BusFaultModel(context))),
            Self::Syscall => FaultModel::SystemCalls(Rc::new(calls::SyscallFailureModel::new(context)?)),
            Self::Param => FaultModel::SystemCalls(Rc::new(calls::SyscallParameterModel)),
            Self::Call => FaultModel::Enumerated(Rc::new(calls::FunctionFaultModel::new(context)?)),
            Self::Mutate => FaultModel::Enumerated(Rc::new(mutate::MutationFaultModel(context))),
            Self::Resource => FaultModel::ResourceLimits,
            Self::List => FaultModel::Enumerated(Rc::new(bits::FaultListModel(context))),
        })
    }
}

/// What models are built from.
#[derive(Clone)]
pub struct FaultModelContext {
    pub spec: Rc<CampaignSpec>,
    pub objects: ElfCache,
    pub timed: bool,
    /// In timed mode, the last parts of the names that the first golden run made or changed.
    pub created_names: Rc<BTreeSet<OsString>>,
}

#[derive(Clone)]
pub enum FaultModel {
    Random(Rc<dyn RandomFaultModel>),
    /// Lists its faults from a [`Census`] of the system calls.
    SystemCalls(Rc<dyn SyscallFaultModel>),
    Enumerated(Rc<dyn EnumeratedFaultModel>),
    /// Lists its faults from a search, in timed mode.
    ResourceLimits,
}

/// The files that the golden run had code from.
pub type LoadedObjectPaths = BTreeSet<PathBuf>;

pub trait RandomFaultModel {
    /// Whether faults come only at instructions that use a register.
    fn needs_operands(&self) -> bool {
        false
    }

    /// Finds what is wrong with the model's options, for a program made of these files.
    fn validate(&self, _: &LoadedObjectPaths) -> Result<()> {
        Ok(())
    }

    /// Chooses what to hit in a thread that stands at the fault's moment. `None` if there is nothing.
    fn choose_fault(&self, target: &TargetThread, rng: &mut SeededRng) -> Result<Option<PlannedFault>>;
}

pub trait EnumeratedFaultModel {
    /// What its clock is to count.
    fn sites(&self) -> FaultSiteFilter {
        FaultSiteFilter::default()
    }

    /// Takes a golden run to its end, and lists the faults that it has room for.
    fn list_faults(
        &self,
        run: &mut ExactRun,
        translator: &mut Translator,
        files: &LoadedObjectPaths,
    ) -> Result<(FaultListing, Termination)>;
}

pub struct TargetThread<'a> {
    pub tracee: &'a Tracee,
    pub mappings: &'a [MemoryMapping],
    /// Where the stack pointer was at the start. The arguments and the environment lie above.
    pub stack_base: u64,
}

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
}

#[derive(Clone, Serialize, Deserialize)]
pub enum FaultAction {
    Flip(WordBitFlip),
    Bus(bits::BusPinFault),
    SystemCall(SyscallFault),
    Return(calls::FunctionReturnFault),
    Mutant(mutate::CodeMutant),
    #[serde(rename = "Shortage")]
    ResourceLimit(ResourceLimitFault),
}

impl FaultModel {
    pub fn sites(&self, context: &FaultModelContext) -> FaultSiteFilter {
        match self {
            Self::Random(model) => {
                FaultSiteFilter { with_operands: model.needs_operands(), scope: scope::from_context(context) }
            }
            Self::SystemCalls(_) | Self::ResourceLimits => FaultSiteFilter::default(),
            Self::Enumerated(model) => model.sites(),
        }
    }
}

impl FaultAction {
    /// For a run under the clock, whose golden run has so many instructions.
    pub fn instantiate(&self, spec: &CampaignSpec, golden_length: u64) -> Result<Box<dyn ExactFaultHook>> {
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

/// What to try when a model has nothing to hit.
pub fn no_site_error(model: FaultModelName, spec: &CampaignSpec) -> anyhow::Error {
    let calls = &spec.calls;
    let narrowing =
        [("--in", &spec.scope), ("--calls", &calls.names), ("--path", &calls.paths), ("--errors", &calls.errors)];
    let given = narrowing.iter().filter(|(_, values)| !values.is_empty());
    let given: Vec<_> = given.map(|(option, values)| format!("{option} {}", values.join(","))).collect();
    let within = if given.is_empty() { String::new() } else { format!(" with {}", given.join(" ")) };
    let why = match model {
        FaultModelName::Syscall => "the golden run makes no such call that the kernel could fail in that way".into(),
        FaultModelName::Param => "the golden run makes no such call that has parameters".into(),
        FaultModelName::Call if calls.names.is_empty() => {
            "the golden run never calls malloc or its like by that name; name functions with --calls".into()
        }
        FaultModelName::Call => {
            "the golden run makes no such call; is the function inlined, or unused with this input?".into()
        }
        FaultModelName::Mutate => "the golden run executes no call, branch, assignment or constant there".into(),
        _ => format!(
            "the golden run executes no instruction of {} that a fault can hit; is it inlined, or unused with this input?",
            spec.scope.join(" or ")
        ),
    };
    anyhow::anyhow!("--model {} finds no site{within}: {why}", model.name())
}
