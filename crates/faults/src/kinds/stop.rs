//! The `stop` fault.

use crate::effect::FaultApplier;
use crate::families::lifecycle::{self, NodeTerminationFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::ConfigDuration;

/// A fault that sends a node's processes `SIGTERM`, and kills them if they do not end in time.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeGracefulStopFault {
    /// How long the node gets to end by itself after SIGTERM, before it is killed; 10s by default.
    grace: Option<ConfigDuration>,
}

impl ServiceFaultBehavior for NodeGracefulStopFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        lifecycle::termination_profile()
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(NodeTerminationFaultApplier {
            grace: Some(lifecycle::grace_or_default(self.grace)),
            may_restart: false,
        }))
    }
}
