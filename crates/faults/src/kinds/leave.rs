//! The `leave` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan};
use crate::families::lifecycle;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::ConfigDuration;

/// A fault that takes a node out of the service in good order, and empties its directory.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeLeaveFault {
    /// How long the node gets to end by itself after SIGTERM, before it is killed; 10s by default.
    grace: Option<ConfigDuration>,
}

impl ServiceFaultBehavior for NodeLeaveFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { makes_node_absent: true, ..lifecycle::departure_profile() }
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl FaultApplier for NodeLeaveFault {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::RemovesNode
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        lifecycle::remove_node(hit, Some(lifecycle::grace_or_default(self.grace))).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::start_node())
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.start_node().await
    }
}
