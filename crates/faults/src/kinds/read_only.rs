//! The `read-only` fault.

use crate::effect::Effect;
use crate::families::disks::{self, AccessFilter, DiskEffect};
use crate::hit::Hit;
use crate::kind::{KeyResult, ServiceFault};
use crate::profile::FaultProfile;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that makes every change to a node's disk fail with `EROFS`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ReadOnlyFault {}

impl ServiceFault for ReadOnlyFault {
    fn profile(&self) -> FaultProfile<'_> {
        disks::profile()
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        DiskEffect::boxed(DiskFaultKind::ReadOnly, AccessFilter::default(), hit)
    }
}
