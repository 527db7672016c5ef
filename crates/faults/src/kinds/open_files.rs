//! The `open-files` fault.

use crate::effect::FaultApplier;
use crate::families::limits::NodeLimitFaultKeys;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::LimitedResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that lowers the soft limit on open files of each of a node's processes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct NodeOpenFilesLimitFault(NodeLimitFaultKeys);

impl ServiceFaultBehavior for NodeOpenFilesLimitFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { takes_effect_while_running: true, ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.0.effect(LimitedResource::OpenFiles, hit)?))
    }
}
