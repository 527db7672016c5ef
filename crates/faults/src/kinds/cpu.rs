//! The `cpu` fault.

use crate::effect::FaultEffect;
use crate::families::limits::LimitKeys;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, KindValidator, ServiceFault};
use crate::profile::FaultRequirements;
use node::LimitedResource;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that limits a node to a share of one core.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct CpuFault(LimitKeys);

impl ServiceFault for CpuFault {
    fn profile(&self) -> FaultRequirements<'_> {
        FaultRequirements { cgroup_controller: Some(CgroupController::Cpu), ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &KindValidator) -> FaultKeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        Ok(Box::new(self.0.effect(LimitedResource::Cgroup(CgroupController::Cpu), hit)?))
    }
}
