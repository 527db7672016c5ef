//! The `memory` fault.

use crate::effect::Effect;
use crate::families::limits::LimitKeys;
use crate::hit::Hit;
use crate::kind::{KeyResult, KindValidator, ServiceFault};
use crate::profile::FaultProfile;
use node::LimitedResource;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that limits a node's memory. Above the limit, the kernel kills the node's largest process.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct MemoryFault(LimitKeys);

impl ServiceFault for MemoryFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile {
            cgroup_controller: Some(CgroupController::Memory),
            may_end_node: true,
            ..FaultProfile::default()
        }
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.0.effect(LimitedResource::Cgroup(CgroupController::Memory), hit)?))
    }
}
