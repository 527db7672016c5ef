//! The `io` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan, join_evidence};
use crate::families::disks;
use crate::families::limits::{NodeLimitFaultApplier, NodeLimitFaultKeys};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use node::LimitedResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that limits the rate of reads and writes on a node's disk.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct DiskRateLimitFault(NodeLimitFaultKeys);

impl ServiceFaultBehavior for DiskRateLimitFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        self.0.validate(validator)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(DiskThrottleFaultApplier(self.0.effect(LimitedResource::Transfer, hit)?)))
    }
}

/// The effect that limits a disk's transfer rate, once the node is known to keep its data on that disk.
struct DiskThrottleFaultApplier(NodeLimitFaultApplier);

#[async_trait(?Send)]
impl FaultApplier for DiskThrottleFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let checked = disks::check_data_location(hit).await?;
        Ok(join_evidence([checked, self.0.apply(hit).await?]))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        self.0.undo_plan()
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        self.0.undo(hit).await
    }
}
