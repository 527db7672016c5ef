//! The `lost-disk` fault.

use crate::effect::FaultEffect;
use crate::families::disks::{self, AccessFilter, DiskEffect};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFault};
use crate::profile::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that makes every access to a node's disk fail with `EIO`. The disk returns with its data unchanged.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LostDiskFault {}

impl ServiceFault for LostDiskFault {
    fn profile(&self) -> FaultRequirements<'_> {
        disks::profile()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        DiskEffect::boxed(DiskFaultKind::Lost, AccessFilter::default(), hit)
    }
}
