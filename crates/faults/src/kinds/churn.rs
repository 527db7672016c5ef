//! The `churn` fault.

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
use spec::values::TargetNodeCountOrShare;
use std::time::Duration;

/// A fault that kills a node and empties its directory, and then starts the node of its group that has been away
/// longest. Without `for`, that replacement joins at once.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ChurnFault {}

impl ServiceFaultBehavior for ChurnFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            default_pick: Some(TargetNodeCountOrShare::Count(1)),
            default_length: Some(Duration::ZERO),
            ..lifecycle::departure_profile()
        }
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl FaultApplier for ChurnFault {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::RemovesNode
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        lifecycle::remove_node(hit, None).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan {
            scope: FaultApplyOrUndoScope::Service,
            runs_at_end: false,
            ..UndoPlan::new("start a replacement")
        })
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let hosts = &hit.run.layout().hosts;
        let group = (0..hosts.len()).filter(|&host| hosts[host].group == hosts[hit.host].group);
        let absent = group.map(|host| (host, hit.run.node_status(host))).filter(|(_, status)| !status.is_member);
        let longest_absent = absent.min_by(|(_, one), (_, other)| one.left_at_s.total_cmp(&other.left_at_s));
        let Some((replacement, _)) = longest_absent else {
            return Ok("another fault has started a replacement".into());
        };
        hit.run.start_node(replacement, false).await?;
        Ok(format!("{} joined", hosts[replacement].name))
    }
}
