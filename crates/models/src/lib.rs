//! The fault models of a campaign on a program.
//!
//! A random model (`reg`, `mem`, `code`, `bus`, `skip`) injects at an instruction that is drawn from the seed, and chooses what
//! to corrupt once a run has reached that instruction. The other models enumerate their faults from the golden run,
//! which is the run without any fault. Each fault is a [`ProgramFaultAction`], which becomes a hook in the tracer.
//!
//! The same seed must give the same faults, so the order of a model's random draws is part of its behaviour.

#![forbid(unsafe_code)]

mod actions;
mod bits;
mod call_options;
pub mod calls;
mod context;
mod crash_options;
mod details;
mod fault;
mod globs;
pub mod live;
mod model;
mod mutate;
mod name;
mod option_error;
mod options;
mod resource;
mod scope;
mod spec;
mod sweep;
mod system_calls;
mod validation;

pub use actions::flip::WordBitFlip;
pub use bits::MultiFaultInjectionHook;
pub use calls::{
    CallSequenceHook, PersistentSyscallFault, ProgramSyscallFault, SyscallFaultModel, SyscallRecorder,
    validate_call_options,
};
pub use context::{FaultModelContext, LoadedObjectPaths};
pub use crash_options::CrashOptions;
pub use details::{FaultHitLocation, MemoryArea, VariableOffset};
pub use disk::FileSystem;
pub use fault::{
    CallFaultSequence, EnumeratedModelFaults, EnumeratedProgramFault, FaultDescriptionColumns, LaterCallFault,
    PlannedProgramFault, ProgramFaultAction,
};
pub use globs::PathGlobs;
pub use interleaving::ScheduleStrategy;
pub use model::{EnumeratedFaultModel, FaultTargetThread, RandomSiteFaultModel};
pub use name::FaultModelName;
pub use option_error::CliOptionError;
pub use options::list_file::{BitFaultFileEntry, read_fault_list};
pub use options::pin::BusPinKind;
pub use resource::{ProgramResourceLimitFault, ResourceLimitKind, search_threshold};
pub use rng::SeededRng;
pub use scope::{scope_ranges, validate_scope};
pub use spec::{
    BitFaultOptions, CallFaultOptions, FaultPersistence, MAX_FAULTS, OutputComparisonOptions, ProgramCampaignSpec,
};
pub use sweep::{describe_sample, draw_listed_faults};
pub use system_calls::observable::ObservableCall;

use anyhow::Result;
use std::rc::Rc;
use translator::FaultSiteFilter;

/// A fault model, classified by the way in which its faults are found.
#[derive(Clone)]
pub enum ProgramFaultModel {
    /// A model that chooses each fault at a randomly drawn instruction.
    Random(Rc<dyn RandomSiteFaultModel>),
    /// A model that lists its faults from a [`SyscallRecorder`] of the golden run.
    SystemCalls(Rc<dyn SyscallFaultModel>),
    /// A model that lists its faults by following a golden run itself.
    Enumerated(Rc<dyn EnumeratedFaultModel>),
    /// The `resource` model, which lists its faults by searching for the limits at which the program fails.
    ResourceLimits,
    /// The `schedule` model, whose runs differ in the order of their threads.
    Schedule,
}

impl ProgramFaultModel {
    /// Returns the filter for the instructions that the translator counts as this model's fault sites.
    pub fn sites(&self, context: &FaultModelContext) -> FaultSiteFilter {
        match self {
            Self::Random(model) => FaultSiteFilter {
                with_operands: model.needs_operands(),
                scope: scope::from_context(context),
                excluded: context.spec.bits.avoids_loader.then_some(tracer::objects::is_loader_mapping),
            },
            Self::SystemCalls(_) | Self::ResourceLimits => FaultSiteFilter::default(),
            Self::Schedule => FaultSiteFilter { scope: scope::from_context(context), ..Default::default() },
            Self::Enumerated(model) => model.sites(),
        }
    }
}

/// Builds the error for a model that finds nothing to fault in the golden run, with the likely cause.
pub fn no_site_error(model: FaultModelName, spec: &ProgramCampaignSpec) -> anyhow::Error {
    let calls = &spec.calls;
    let narrowing =
        [("--in", &spec.scope), ("--calls", &calls.names), ("--path", &calls.paths), ("--errors", &calls.errors)];
    let given = narrowing.iter().filter(|(_, values)| !values.is_empty());
    let given: Vec<_> = given.map(|(option, values)| format!("{option} {}", values.join(","))).collect();
    let within = if given.is_empty() { String::new() } else { format!(" with {}", given.join(" ")) };
    let why = match model {
        _ if model.faults_calls() && spec.bits.per_run > 1 => {
            format!("the golden run makes fewer than the {} such calls that --per-run needs", spec.bits.per_run)
        }
        FaultModelName::Syscall => "the golden run makes no such call that the kernel could fail in that way".into(),
        FaultModelName::Schedule => {
            return anyhow::anyhow!(
                "--model schedule has nothing to reorder: the program starts no thread and no child process"
            );
        }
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

impl FaultModelName {
    /// Creates the model that has this name.
    pub fn build(self, context: &FaultModelContext) -> Result<ProgramFaultModel> {
        let context = context.clone();
        Ok(match self {
            Self::Reg => ProgramFaultModel::Random(Rc::new(bits::RegisterFaultModel(context))),
            Self::Mem => ProgramFaultModel::Random(Rc::new(bits::MemoryFaultModel::new(context))),
            Self::Code => ProgramFaultModel::Random(Rc::new(bits::CodeFaultModel(context))),
            Self::Bus => ProgramFaultModel::Random(Rc::new(bits::MemoryBusFaultModel(context))),
            Self::Skip => ProgramFaultModel::Random(Rc::new(bits::InstructionSkipModel(context))),
            Self::Syscall => ProgramFaultModel::SystemCalls(Rc::new(calls::SyscallFailureModel::new(context)?)),
            Self::Param => ProgramFaultModel::SystemCalls(Rc::new(calls::SyscallParameterModel)),
            Self::Call => ProgramFaultModel::Enumerated(Rc::new(calls::FunctionFaultModel::new(context)?)),
            Self::Mutate => ProgramFaultModel::Enumerated(Rc::new(mutate::MutationFaultModel(context))),
            Self::Resource => ProgramFaultModel::ResourceLimits,
            Self::Schedule => ProgramFaultModel::Schedule,
            Self::Kill | Self::PowerLoss => anyhow::bail!("--model {} injects nothing into a run", self.name()),
            Self::List => ProgramFaultModel::Enumerated(Rc::new(bits::FaultListModel::new(context))),
        })
    }
}
