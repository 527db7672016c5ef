//! The `power-loss` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan, join_evidence};
use crate::families::{disks, lifecycle};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use node::disk::{DiskFaultCommand, DiskFaultRequirements};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that kills a node, and discards the data that it has not synced to its disk.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PowerLossFault {
    /// If true, writes are torn: each unsynced sector reaches the disk or not, at random.
    #[serde(default)]
    tear: bool,
    /// If true, changes to directories that were not synced are lost too.
    #[serde(default)]
    entries: bool,
}

impl ServiceFaultBehavior for PowerLossFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        let disk = DiskFaultRequirements { loses_power: true, loses_entries: self.entries, has_io_faults: false };
        FaultRequirements { disk: Some(disk), ..lifecycle::termination_profile() }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let data_loss =
            DiskFaultCommand::LosePower { tears: self.tear.then_some(hit.seed), drops_entries: self.entries };
        Ok(Box::new(PowerLossFaultApplier { data_loss, may_restart: hit.length.is_none() }))
    }
}

/// The effect that kills a node and then tells its disk to forget unsynced data.
struct PowerLossFaultApplier {
    data_loss: DiskFaultCommand,
    /// Whether the node's restart policy may bring it back.
    may_restart: bool,
}

#[async_trait(?Send)]
impl FaultApplier for PowerLossFaultApplier {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::EndsNode
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let checked = disks::check_data_location(hit).await?;
        let killed = hit.end_node(None, self.may_restart).await?;
        let lost = hit.agent().disk(self.data_loss.clone()).await?;
        Ok(join_evidence([checked, killed, lost]))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::start_node())
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.start_node().await
    }
}
