//! The `cpu` fault.

use crate::effect::Effect;
use crate::families::limits::LimitKeys;
use crate::hit::Hit;
use crate::kind::{KeyResult, KindValidator, ServiceFault};
use crate::profile::FaultProfile;
use node::LimitedResource;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that limits a node to a share of one core.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct CpuFault(LimitKeys);

impl ServiceFault for CpuFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { cgroup_controller: Some(CgroupController::Cpu), ..FaultProfile::default() }
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.0.effect(LimitedResource::Cgroup(CgroupController::Cpu), hit)?))
    }
}
