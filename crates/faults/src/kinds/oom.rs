//! The `oom` fault.

use crate::context::HitContext;
use crate::effect::{Effect, UndoPlan};
use crate::families::lifecycle;
use crate::hit::Hit;
use crate::kind::{KeyResult, ServiceFault};
use crate::profile::FaultProfile;
use anyhow::Result;
use async_trait::async_trait;
use node::LimitedResource;
use node::protocol::NodeJob;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A memory limit, in bytes, that no node reaches.
const UNREACHABLE_LIMIT: f64 = 1e15;

/// A fault that makes the kernel's out-of-memory killer end one of a node's processes at once.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct OomFault {}

impl ServiceFault for OomFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { cgroup_controller: Some(CgroupController::Memory), ..lifecycle::termination_profile() }
    }

    fn effect(&self, _: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Effect for OomFault {
    async fn apply(&mut self, hit: &HitContext) -> Result<String> {
        let resource = LimitedResource::Cgroup(CgroupController::Memory);
        // Setting a limit starts the count of kills, and lifting it also lifts the one that the job sets.
        hit.agent().set_limit(hit.id.firing, resource, Some(UNREACHABLE_LIMIT)).await?;
        let exhausted = hit.agent().spawn_job(NodeJob::ExhaustMemory).wait().await;
        let kill_count = hit.agent().set_limit(hit.id.firing, resource, None).await;
        hit.excuse_if_node_died(exhausted).await?;
        kill_count
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::start_node())
    }

    async fn undo(&mut self, hit: &HitContext) -> Result<String> {
        hit.start_node().await
    }
}
