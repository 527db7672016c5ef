//! The `kill` fault.

use crate::effect::FaultEffect;
use crate::families::lifecycle::{self, NodeTermination};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFault};
use crate::profile::FaultRequirements;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that kills all of a node's processes at once. Without `for`, the node's restart policy then applies.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct KillFault {}

impl ServiceFault for KillFault {
    fn profile(&self) -> FaultRequirements<'_> {
        lifecycle::termination_profile()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        Ok(Box::new(NodeTermination { grace: None, may_restart: hit.length.is_none() }))
    }
}
