//! The `oom` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::families::lifecycle;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use node::LimitedResource;
use node::protocol::NodeAgentJob;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A memory limit, in bytes, that no node reaches.
const UNREACHABLE_LIMIT: f64 = 1e15;

/// A fault that makes the kernel's out-of-memory killer end one of a node's processes at once.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct OomFault {}

impl ServiceFaultBehavior for OomFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { cgroup_controller: Some(CgroupController::Memory), ..lifecycle::termination_profile() }
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl FaultApplier for OomFault {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let resource = LimitedResource::Cgroup(CgroupController::Memory);
        // Setting a limit starts the count of kills, and lifting it also lifts the one that the job sets.
        hit.agent().set_limit(hit.id.firing, resource, Some(UNREACHABLE_LIMIT)).await?;
        let exhausted = hit.agent().spawn_job(NodeAgentJob::ExhaustMemory).wait().await;
        let kill_count = hit.agent().set_limit(hit.id.firing, resource, None).await;
        hit.excuse_if_node_died(exhausted).await?;
        kill_count
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::start_node())
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.start_node().await
    }
}
