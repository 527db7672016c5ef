//! The `disk-full` fault.

use crate::effect::FaultApplier;
use crate::families::disks::{self, DiskAccessFilter, DiskFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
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

impl ServiceFaultBehavior for DiskFullFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let free_bytes =
            self.limit.as_ref().map_or(Ok(0.0), parse_size).map_err(|why| FaultConfigError::new("limit", why))?;
        DiskFaultApplier::boxed(DiskFaultKind::Full(free_bytes as u64), DiskAccessFilter::default(), hit)
    }
}
