//! The `misconfigure` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan, join_evidence};
use crate::families::files::{self, FileFaultApplier};
use crate::families::lifecycle;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::{FaultRequirements, WhenFaultStartsNode};
use anyhow::Result;
use async_trait::async_trait;
use node::FileFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, StringList};
use std::time::Duration;

/// A fault that edits a node's configuration files, and restarts the node so that it reads them.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct MisconfigureFault {
    /// Globs for the affected files. A relative path starts in $NODE_DIR.
    path: StringList,
    /// A regular expression for the text to replace.
    replace: String,
    /// The text that takes the place of each match. In it, `${1}` is the first group.
    with: String,
    /// How long the node gets to end by itself after SIGTERM, before it is killed; 10s by default.
    grace: Option<ConfigDuration>,
}

impl ServiceFaultBehavior for MisconfigureFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { may_end_node: true, starts_node: WhenFaultStartsNode::Always, ..files::requirements() }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.require_key(!self.path.is_empty(), "path")?;
        Ok(validator.keys.validate_regex("replace", Some(&self.replace))?)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let edit = FileFaultKind::Substitute { pattern: self.replace.clone(), replacement: self.with.clone() };
        let edit = FileFaultApplier::new(edit, &self.path, hit)?;
        Ok(Box::new(MisconfigureFaultApplier { edit, grace: lifecycle::grace_or_default(self.grace) }))
    }
}

/// The effect that restarts a node after editing its files, and again after restoring them.
struct MisconfigureFaultApplier {
    edit: FileFaultApplier,
    grace: Duration,
}

#[async_trait(?Send)]
impl FaultApplier for MisconfigureFaultApplier {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::EndsNode
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let edited = self.edit.apply(hit).await?;
        // A node may well refuse to start with a configuration that is meant to be wrong.
        let restarted = lifecycle::restart_node(hit, self.grace, None, true).await?;
        Ok(join_evidence([edited, restarted]))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        let plan = UndoPlan {
            scope: FaultApplyOrUndoScope::EndsNode,
            ..UndoPlan::new("restore the files, and restart the node")
        };
        self.edit.undo_plan().and(Some(plan))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let restored = self.edit.undo(hit).await?;
        let restarted = lifecycle::restart_node(hit, self.grace, None, false).await?;
        Ok(join_evidence([restored, restarted]))
    }
}
