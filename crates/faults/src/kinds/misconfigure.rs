//! The `misconfigure` fault.

use crate::context::HitContext;
use crate::effect::{Effect, StepScope, UndoPlan, join_evidence};
use crate::families::files::{self, FileEffect};
use crate::families::lifecycle;
use crate::hit::Hit;
use crate::kind::{KeyResult, KindValidator, ServiceFault};
use crate::profile::{FaultProfile, NodeStart};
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

impl ServiceFault for MisconfigureFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { may_end_node: true, starts_node: NodeStart::Always, ..files::profile() }
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        validator.require_key(!self.path.is_empty(), "path")?;
        Ok(validator.keys.validate_regex("replace", Some(&self.replace))?)
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        let edit = FileFaultKind::Substitute { pattern: self.replace.clone(), replacement: self.with.clone() };
        let edit = FileEffect::new(edit, &self.path, hit)?;
        Ok(Box::new(MisconfigureEffect { edit, grace: lifecycle::grace_or_default(self.grace) }))
    }
}

/// The effect that restarts a node after editing its files, and again after restoring them.
struct MisconfigureEffect {
    edit: FileEffect,
    grace: Duration,
}

#[async_trait(?Send)]
impl Effect for MisconfigureEffect {
    fn scope(&self) -> StepScope {
        StepScope::EndsNode
    }

    async fn apply(&mut self, hit: &HitContext) -> Result<String> {
        let edited = self.edit.apply(hit).await?;
        // A node may well refuse to start with a configuration that is meant to be wrong.
        let restarted = lifecycle::restart_node(hit, self.grace, None, true).await?;
        Ok(join_evidence([edited, restarted]))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        let plan = UndoPlan { scope: StepScope::EndsNode, ..UndoPlan::new("restore the files, and restart the node") };
        self.edit.undo_plan().and(Some(plan))
    }

    async fn undo(&mut self, hit: &HitContext) -> Result<String> {
        let restored = self.edit.undo(hit).await?;
        let restarted = lifecycle::restart_node(hit, self.grace, None, false).await?;
        Ok(join_evidence([restored, restarted]))
    }
}
