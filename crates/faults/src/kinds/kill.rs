//! The `kill` fault.

use crate::effect::Effect;
use crate::families::lifecycle::{self, NodeTermination};
use crate::hit::Hit;
use crate::kind::{KeyResult, ServiceFault};
use crate::profile::FaultProfile;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that kills all of a node's processes at once. Without `for`, the node's restart policy then applies.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct KillFault {}

impl ServiceFault for KillFault {
    fn profile(&self) -> FaultProfile<'_> {
        lifecycle::termination_profile()
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(NodeTermination { grace: None, may_restart: hit.length.is_none() }))
    }
}
