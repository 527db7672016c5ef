//! The `pause` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that freezes a node's processes with `SIGSTOP`. They continue when the last such fault on the node ends.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodePauseFault {}

impl ServiceFaultBehavior for NodePauseFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements::for_running_node()
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl FaultApplier for NodePauseFault {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.run.adjust_pause_count(hit.host, 1);
        Ok(format!("{} stopped", hit.run.signal_node(hit.host, libc::SIGSTOP).await?))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::new("resume the node"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let status = hit.status();
        let has_survived = status.is_running && status.generation == hit.status_before.generation;
        if has_survived && hit.run.adjust_pause_count(hit.host, -1) == 0 {
            hit.run.signal_node(hit.host, libc::SIGCONT).await?;
        }
        Ok(String::new())
    }
}
