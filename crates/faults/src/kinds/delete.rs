//! The `delete` fault.

use crate::effect::Effect;
use crate::families::files::{self, FileEffect};
use crate::hit::Hit;
use crate::kind::{KeyResult, KindValidator, ServiceFault};
use crate::profile::FaultProfile;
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
    fn profile(&self) -> FaultProfile<'_> {
        files::profile()
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        validator.require_key(!self.path.is_empty(), "path")
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(FileEffect::new(FileFaultKind::Delete, &self.path, hit)?))
    }
}
