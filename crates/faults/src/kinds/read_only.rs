//! The `read-only` fault.

use crate::effect::FaultApplier;
use crate::families::disks::{self, DiskAccessFilter, DiskFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that makes every change to a node's disk fail with `EROFS`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DiskReadOnlyFault {}

impl ServiceFaultBehavior for DiskReadOnlyFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        DiskFaultApplier::boxed(DiskFaultKind::ReadOnly, DiskAccessFilter::default(), hit)
    }
}
