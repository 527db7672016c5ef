//! The `power-loss` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan, join_evidence};
use crate::families::{disks, lifecycle};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use node::disk::{DiskFaultCommand, DiskFaultRequirements, LostNames};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that kills a node, and discards the data that it has not synced to its disk.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PowerLossFault {
    /// If true, some of what was not synced reaches the disk, at random. Writes are torn, and a truncated file can be
    /// left empty.
    #[serde(default)]
    tear: bool,
    /// Which unsynced changes to directories are lost: all that POSIX allows if true, and none if false. By default,
    /// those that ext4 could lose.
    entries: Option<bool>,
}

impl ServiceFaultBehavior for PowerLossFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        let loses_entries = self.entries == Some(true);
        let disk = DiskFaultRequirements { loses_power: true, loses_entries, has_io_faults: false };
        FaultRequirements { disk: Some(disk), ..lifecycle::termination_profile() }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let lost_names = match self.entries {
            None => LostNames::Ext4,
            Some(true) => LostNames::Posix,
            Some(false) => LostNames::None,
        };
        let data_loss = DiskFaultCommand::LosePower { tears: self.tear.then_some(hit.seed), lost_names };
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
        // Docker could restart a container before its data is lost, so that is kept down and started here instead.
        let container = hit.run.layout().hosts[hit.host].external;
        let killed = hit.end_node(None, self.may_restart && container.is_none()).await?;
        let lost = hit.agent().disk(self.data_loss.clone()).await?;
        let restarts = self.may_restart && container.is_some_and(|container| container.restarts_on_failure);
        let started = if restarts { hit.start_node().await? } else { String::new() };
        Ok(join_evidence([checked, killed, lost, started]))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::start_node())
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.start_node().await
    }
}
