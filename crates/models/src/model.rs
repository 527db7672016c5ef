//! The traits that fault models implement.

use crate::{FaultDetails, FaultListing, LoadedObjectPaths, PlannedFault, SeededRng};
use anyhow::Result;
use linux::maps::MemoryMapping;
use linux::tracee::Tracee;
use tracer::run::{ExactRun, Termination};
use translator::{FaultSiteFilter, Translator};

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

    /// Works out the details of one of the model's faults, in a run that has reached the fault's moment.
    fn details(&self, _: &PlannedFault, _: &TargetThread) -> Result<FaultDetails> {
        Ok(FaultDetails::default())
    }
}

pub struct TargetThread<'a> {
    pub tracee: &'a Tracee,
    pub mappings: &'a [MemoryMapping],
    /// Where the stack pointer was at the start. The arguments and the environment lie above.
    pub stack_base: u64,
}
