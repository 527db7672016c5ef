//! The `processes` fault.

use crate::effect::FaultApplier;
use crate::families::limits::NodeLimitFaultKeys;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::LimitedResource;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that refuses a node new processes and threads beyond a number.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct NodeProcessLimitFault(NodeLimitFaultKeys);

impl ServiceFaultBehavior for NodeProcessLimitFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { cgroup_controller: Some(CgroupController::Pids), ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.0.effect(LimitedResource::Cgroup(CgroupController::Pids), hit)?))
    }
}
