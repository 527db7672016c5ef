//! The `kill` fault.

use crate::effect::FaultApplier;
use crate::families::lifecycle::{self, NodeTerminationFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that kills all of a node's processes at once. Without `for`, the node's restart policy then applies.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeKillFault {}

impl ServiceFaultBehavior for NodeKillFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        lifecycle::termination_profile()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(NodeTerminationFaultApplier { grace: None, may_restart: hit.length.is_none() }))
    }
}
