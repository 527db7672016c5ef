//! The `corrupt-reads` fault.

use crate::effect::FaultApplier;
use crate::families::disks::{self, DiskAccessFilter, DiskFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{Fraction, StringList};

/// A fault that flips one bit of each block as it is read from a node's disk. The stored data stays correct.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CorruptDiskReadsFault {
    /// Globs for the affected files, within $NODE_DIR; all files by default.
    #[serde(default)]
    path: StringList,
    /// The fraction of the selected accesses that are affected; all by default.
    share: Option<Fraction>,
}

impl ServiceFaultBehavior for CorruptDiskReadsFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let filter = DiskAccessFilter { path: &self.path, share: self.share, ..DiskAccessFilter::default() };
        DiskFaultApplier::boxed(DiskFaultKind::CorruptReads, filter, hit)
    }
}
