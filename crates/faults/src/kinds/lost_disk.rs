//! The `lost-disk` fault.

use crate::effect::FaultApplier;
use crate::families::disks::{self, DiskAccessFilter, DiskFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that makes every access to a node's disk fail with `EIO`. The disk returns with its data unchanged.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LostDiskFault {}

impl ServiceFaultBehavior for LostDiskFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        DiskFaultApplier::boxed(DiskFaultKind::Lost, DiskAccessFilter::default(), hit)
    }
}
