//! The `corrupt-reads` fault.

use crate::effect::FaultEffect;
use crate::families::disks::{self, AccessFilter, DiskEffect};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFault};
use crate::profile::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{Fraction, StringList};

/// A fault that flips one bit of each block as it is read from a node's disk. The stored data stays correct.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CorruptReadsFault {
    /// Globs for the affected files, within $NODE_DIR; all files by default.
    #[serde(default)]
    path: StringList,
    /// The fraction of the selected accesses that are affected; all by default.
    share: Option<Fraction>,
}

impl ServiceFault for CorruptReadsFault {
    fn profile(&self) -> FaultRequirements<'_> {
        disks::profile()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        let filter = AccessFilter { path: &self.path, share: self.share, ..AccessFilter::default() };
        DiskEffect::boxed(DiskFaultKind::CorruptReads, filter, hit)
    }
}
