//! The `memory` fault.

use crate::effect::FaultApplier;
use crate::families::limits::NodeLimitFaultKeys;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::LimitedResource;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that limits a node's memory. Above the limit, the kernel kills the node's largest process.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct NodeMemoryLimitFault(NodeLimitFaultKeys);

impl ServiceFaultBehavior for NodeMemoryLimitFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            cgroup_controller: Some(CgroupController::Memory),
            may_end_node: true,
            ..FaultRequirements::default()
        }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.0.effect(LimitedResource::Cgroup(CgroupController::Memory), hit)?))
    }
}
