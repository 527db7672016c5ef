//! The `lost-disk` fault.

use crate::effect::Effect;
use crate::families::disks::{self, AccessFilter, DiskEffect};
use crate::hit::Hit;
use crate::kind::{KeyResult, ServiceFault};
use crate::profile::FaultProfile;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that makes every access to a node's disk fail with `EIO`. The disk returns with its data unchanged.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LostDiskFault {}

impl ServiceFault for LostDiskFault {
    fn profile(&self) -> FaultProfile<'_> {
        disks::profile()
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        DiskEffect::boxed(DiskFaultKind::Lost, AccessFilter::default(), hit)
    }
}
