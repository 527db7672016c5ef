//! The `stop` fault.

use crate::effect::FaultEffect;
use crate::families::lifecycle::{self, NodeTermination};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFault};
use crate::profile::FaultRequirements;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::ConfigDuration;

/// A fault that sends a node's processes `SIGTERM`, and kills them if they do not end in time.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct StopFault {
    /// How long the node gets to end by itself after SIGTERM, before it is killed; 10s by default.
    grace: Option<ConfigDuration>,
}

impl ServiceFault for StopFault {
    fn profile(&self) -> FaultRequirements<'_> {
        lifecycle::termination_profile()
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        Ok(Box::new(NodeTermination { grace: Some(lifecycle::grace_or_default(self.grace)), may_restart: false }))
    }
}
