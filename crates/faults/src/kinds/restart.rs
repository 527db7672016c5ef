//! The `restart` fault.

use crate::context::HitContext;
use crate::effect::{Effect, StepScope, UndoPlan};
use crate::families::lifecycle;
use crate::hit::Hit;
use crate::kind::{KeyResult, ServiceFault, require};
use crate::profile::{FaultProfile, NodeStart};
use anyhow::{Result, bail};
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::ConfigDuration;

/// A fault that stops a node if it is running, and starts it. It is mostly used as a repair.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct RestartFault {
    /// How long the node gets to end by itself after SIGTERM, before it is killed; 10s by default.
    grace: Option<ConfigDuration>,
    /// A shell command that is run on the node's host while the node is down.
    command: Option<String>,
}

impl ServiceFault for RestartFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { may_end_node: true, starts_node: NodeStart::Always, ..FaultProfile::default() }
    }

    fn effect(&self, hit: &Hit) -> KeyResult<Box<dyn Effect>> {
        require(hit.length.is_none(), "for", "a restart is over at once; use stop")?;
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Effect for RestartFault {
    fn scope(&self) -> StepScope {
        StepScope::EndsNode
    }

    async fn apply(&mut self, hit: &HitContext) -> Result<String> {
        lifecycle::restart_node(hit, lifecycle::grace_or_default(self.grace), self.command.as_deref(), false).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        None
    }

    async fn undo(&mut self, _: &HitContext) -> Result<String> {
        bail!("a restart cannot be taken back")
    }
}
