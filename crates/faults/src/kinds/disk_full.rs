//! The `disk-full` fault.

use crate::effect::FaultEffect;
use crate::families::disks::{self, AccessFilter, DiskEffect};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyError, FaultKeyResult, ServiceFault};
use crate::profile::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ScalarValue, parse_size};

/// A fault that leaves a node's disk little or no free space.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DiskFullFault {
    /// The free space that is left, as a size; none by default.
    limit: Option<ScalarValue>,
}

impl ServiceFault for DiskFullFault {
    fn profile(&self) -> FaultRequirements<'_> {
        disks::profile()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        let free_bytes =
            self.limit.as_ref().map_or(Ok(0.0), parse_size).map_err(|why| FaultKeyError::new("limit", why))?;
        DiskEffect::boxed(DiskFaultKind::Full(free_bytes as u64), AccessFilter::default(), hit)
    }
}
