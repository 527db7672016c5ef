//! The `delete` fault.

use crate::effect::FaultEffect;
use crate::families::files::{self, FileEffect};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, KindValidator, ServiceFault};
use crate::profile::FaultRequirements;
use node::FileFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;

/// A fault that removes some of a node's files and directories.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeleteFault {
    /// Globs for the affected files. A relative path starts in $NODE_DIR.
    path: StringList,
}

impl ServiceFault for DeleteFault {
    fn profile(&self) -> FaultRequirements<'_> {
        files::profile()
    }

    fn validate(&self, validator: &KindValidator) -> FaultKeyResult {
        validator.require_key(!self.path.is_empty(), "path")
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultEffect>> {
        Ok(Box::new(FileEffect::new(FileFaultKind::Delete, &self.path, hit)?))
    }
}
