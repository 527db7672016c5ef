//! The `open-files` fault.

use crate::effect::FaultEffect;
use crate::families::limits::LimitKeys;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, KindValidator, ServiceFault};
use crate::profile::FaultRequirements;
use node::LimitedResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that lowers the soft limit on open files of each of a node's processes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct OpenFilesFault(LimitKeys);

impl ServiceFault for OpenFilesFault {
    fn profile(&self) -> FaultRequirements<'_> {
        FaultRequirements { takes_effect_while_running: true, ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &KindValidator) -> FaultKeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        Ok(Box::new(self.0.effect(LimitedResource::OpenFiles, hit)?))
    }
}
