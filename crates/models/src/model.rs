//! The traits that fault models implement.

use crate::{EnumeratedModelFaults, FaultHitLocation, LoadedObjectPaths, PlannedProgramFault, SeededRng};
use anyhow::Result;
use linux::maps::MemoryMapping;
use linux::tracee::Tracee;
use tracer::run::{ExactModeRun, ProgramTermination};
use translator::{FaultSiteFilter, Translator};

/// A fault model that chooses what to corrupt once a run has stopped at a randomly drawn instruction.
pub trait RandomSiteFaultModel {
    /// Whether only instructions with a register operand are fault sites.
    fn needs_operands(&self) -> bool {
        false
    }

    /// Checks the model's options against the executable and the libraries that the golden run loaded.
    fn validate(&self, _: &LoadedObjectPaths) -> Result<()> {
        Ok(())
    }

    /// Chooses a fault for a thread that is stopped at the injection point. Returns `None` if there is nothing to
    /// corrupt.
    fn choose_fault(&self, target: &FaultTargetThread, rng: &mut SeededRng) -> Result<Option<PlannedProgramFault>>;
}

/// A fault model that lists all of its faults in advance, by following a golden run.
pub trait EnumeratedFaultModel {
    /// Returns the filter for the instructions that the translator counts as this model's fault sites.
    fn sites(&self) -> FaultSiteFilter {
        FaultSiteFilter::default()
    }

    /// Runs a golden run to its end. Returns the faults that can be injected into it, and how it ended.
    fn list_faults(
        &self,
        run: &mut ExactModeRun,
        translator: &mut Translator,
        files: &LoadedObjectPaths,
    ) -> Result<(EnumeratedModelFaults, ProgramTermination)>;

    /// Works out the details of one of the model's faults, in a run that has reached the fault's moment.
    fn details(&self, _: &PlannedProgramFault, _: &FaultTargetThread) -> Result<FaultHitLocation> {
        Ok(FaultHitLocation::default())
    }
}

/// A stopped thread and its memory layout, from which a model chooses what to corrupt.
pub struct FaultTargetThread<'a> {
    pub tracee: &'a Tracee,
    pub mappings: &'a [MemoryMapping],
    /// The stack pointer at the program's start. The arguments and the environment lie above it.
    pub stack_base: u64,
    /// The stack pointers of the process's other threads, as far as they are known.
    pub other_stack_pointers: &'a [u64],
}
