//! The `restart` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan};
use crate::families::lifecycle;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior, require};
use crate::requirements::{FaultRequirements, WhenFaultStartsNode};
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

impl ServiceFaultBehavior for RestartFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            may_end_node: true,
            starts_node: WhenFaultStartsNode::Always,
            ..FaultRequirements::default()
        }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        require(hit.length.is_none(), "for", "a restart is over at once; use stop")?;
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl FaultApplier for RestartFault {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::EndsNode
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        lifecycle::restart_node(hit, lifecycle::grace_or_default(self.grace), self.command.as_deref(), false).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        None
    }

    async fn undo(&mut self, _: &HostFaultContext) -> Result<String> {
        bail!("a restart cannot be taken back")
    }
}
