//! The `join` fault.

use crate::context::HitContext;
use crate::effect::{Effect, StepScope, UndoPlan};
use crate::families::lifecycle;
use crate::hit::Hit;
use crate::kind::{KeyResult, ServiceFault};
use crate::profile::{EligibleHosts, FaultProfile, NodeStart};
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that starts a node which is spare or has left the service. The node leaves again when the fault is undone.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct JoinFault {}

impl ServiceFault for JoinFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile {
            eligible_hosts: EligibleHosts::AbsentNode,
            starts_node: NodeStart::Always,
            changes_service: true,
            needs_sandbox: true,
            ..FaultProfile::default()
        }
    }

    fn effect(&self, _: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Effect for JoinFault {
    fn scope(&self) -> StepScope {
        StepScope::StartsNode
    }

    async fn apply(&mut self, hit: &HitContext) -> Result<String> {
        hit.start_node().await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan { scope: StepScope::RemovesNode, runs_at_end: false, ..UndoPlan::new("make the node leave") })
    }

    async fn undo(&mut self, hit: &HitContext) -> Result<String> {
        lifecycle::remove_node(hit, Some(lifecycle::DEFAULT_GRACE)).await
    }
}
