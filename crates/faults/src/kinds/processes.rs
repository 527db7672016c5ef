//! The `processes` fault.

use crate::effect::Effect;
use crate::families::limits::LimitKeys;
use crate::hit::Hit;
use crate::kind::{KeyResult, KindValidator, ServiceFault};
use crate::profile::FaultProfile;
use node::LimitedResource;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that refuses a node new processes and threads beyond a number.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct ProcessesFault(LimitKeys);

impl ServiceFault for ProcessesFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { cgroup_controller: Some(CgroupController::Pids), ..FaultProfile::default() }
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.0.effect(LimitedResource::Cgroup(CgroupController::Pids), hit)?))
    }
}
