//! The `read-only` fault.

use crate::effect::FaultEffect;
use crate::families::disks::{self, AccessFilter, DiskEffect};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFault};
use crate::profile::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that makes every change to a node's disk fail with `EROFS`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ReadOnlyFault {}

impl ServiceFault for ReadOnlyFault {
    fn profile(&self) -> FaultRequirements<'_> {
        disks::profile()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        DiskEffect::boxed(DiskFaultKind::ReadOnly, AccessFilter::default(), hit)
    }
}
