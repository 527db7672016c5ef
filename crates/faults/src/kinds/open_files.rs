//! The `open-files` fault.

use crate::effect::Effect;
use crate::families::limits::LimitKeys;
use crate::hit::Hit;
use crate::kind::{KeyResult, KindValidator, ServiceFault};
use crate::profile::FaultProfile;
use node::LimitedResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that lowers the soft limit on open files of each of a node's processes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct OpenFilesFault(LimitKeys);

impl ServiceFault for OpenFilesFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { takes_effect_while_running: true, ..FaultProfile::default() }
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.0.effect(LimitedResource::OpenFiles, hit)?))
    }
}
