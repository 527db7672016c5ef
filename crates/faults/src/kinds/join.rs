//! The `join` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, FaultEndingEvent, UndoPlan};
use crate::families::lifecycle;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::{EligibleHosts, FaultRequirements, WhenFaultStartsNode};
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that starts a node which is spare or has left the service. The node leaves again when the fault is undone.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeJoinFault {}

impl ServiceFaultBehavior for NodeJoinFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            eligible_hosts: EligibleHosts::AbsentNode,
            starts_node: WhenFaultStartsNode::Always,
            changes_service: true,
            needs_sandbox: true,
            ..FaultRequirements::default()
        }
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl FaultApplier for NodeJoinFault {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::StartsNode
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.start_node().await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan {
            scope: FaultApplyOrUndoScope::RemovesNode,
            runs_at_end: false,
            ended_by: Some(FaultEndingEvent::NodeLeaves),
            ..UndoPlan::new("make the node leave")
        })
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        lifecycle::remove_node(hit, Some(lifecycle::DEFAULT_GRACE)).await
    }
}
