//! The `processes` fault.

use crate::effect::FaultEffect;
use crate::families::limits::LimitKeys;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, KindValidator, ServiceFault};
use crate::profile::FaultRequirements;
use node::LimitedResource;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that refuses a node new processes and threads beyond a number.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct ProcessesFault(LimitKeys);

impl ServiceFault for ProcessesFault {
    fn profile(&self) -> FaultRequirements<'_> {
        FaultRequirements { cgroup_controller: Some(CgroupController::Pids), ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &KindValidator) -> FaultKeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        Ok(Box::new(self.0.effect(LimitedResource::Cgroup(CgroupController::Pids), hit)?))
    }
}
