//! The `delete` fault.

use crate::effect::FaultApplier;
use crate::families::files::{self, FileFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use node::FileFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;

/// A fault that removes some of a node's files and directories.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct FileDeletionFault {
    /// Globs for the affected files. A relative path starts in $NODE_DIR.
    path: StringList,
}

impl ServiceFaultBehavior for FileDeletionFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        files::requirements()
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.require_key(!self.path.is_empty(), "path")
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(FileFaultApplier::new(FileFaultKind::Delete, &self.path, hit)?))
    }
}
