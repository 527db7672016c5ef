//! The `slow-disk` fault.

use crate::effect::FaultApplier;
use crate::families::disks::{self, DiskAccessFilter, DiskFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, Fraction, StringList};

/// A fault that makes a node's disk serve accesses slowly, one at a time.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct SlowDiskFault {
    /// How long each affected access takes.
    delay: ConfigDuration,
    /// Globs for the affected files, within $NODE_DIR; all files by default.
    #[serde(default)]
    path: StringList,
    /// The affected accesses: any of `open`, `read`, `write` and `sync`; all by default.
    #[serde(default)]
    on: StringList,
    /// The fraction of the selected accesses that are affected; all by default.
    share: Option<Fraction>,
}

impl ServiceFaultBehavior for SlowDiskFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let filter = DiskAccessFilter { path: &self.path, on: &self.on, share: self.share };
        DiskFaultApplier::boxed(DiskFaultKind::Slow(self.delay.0), filter, hit)
    }
}
