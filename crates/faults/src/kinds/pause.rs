//! The `pause` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultEndingEvent, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::{Result, ensure};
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
        ensure!(hit.has_node_survived(), "it is not running");
        hit.run.adjust_pause_count(hit.host, 1);
        let stopped = hit.run.signal_node(hit.host, libc::SIGSTOP).await;
        if stopped.is_err() {
            // Some of the processes may have stopped. The failure to report is the first.
            let _ = self.undo(hit).await;
        }
        Ok(format!("{} stopped", stopped?))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::new("resume the node").until(FaultEndingEvent::NodeExits))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        if hit.has_node_survived() && hit.run.adjust_pause_count(hit.host, -1) == 0 {
            hit.excuse_if_node_died(hit.run.signal_node(hit.host, libc::SIGCONT).await).await?;
        }
        Ok(String::new())
    }
}
