//! The `rate` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior, require};
use crate::requirements::{EligibleHosts, FaultRequirements};
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use workload::RateFaultAdjustment;

/// A fault that changes the rate at which the workload sends operations.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct WorkloadRateFault {
    /// The workload's new rate, in operations per second.
    rate: Option<f64>,
    /// The factor by which the workload's rate is multiplied, in place of `rate`.
    factor: Option<f64>,
    /// The name of the workload whose rate changes. The default is each of them.
    workload: Option<String>,
}

impl ServiceFaultBehavior for WorkloadRateFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            eligible_hosts: EligibleHosts::Workload,
            changes_service: true,
            ..FaultRequirements::default()
        }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        require(validator.keys.layout.workload_host().is_some(), "", "there is no [workload] whose rate could change")?;
        let Some(name) = &self.workload else { return Ok(()) };
        let names = validator.keys.source.keys("workloads");
        require(names.contains(name), "workload", format!("there is no [workloads.{name}]"))
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let adjustment = match (self.rate, self.factor) {
            (Some(rate @ 0.0..1e9), None) => RateFaultAdjustment::To(rate),
            (None, Some(factor @ 0.0..1e9)) => RateFaultAdjustment::Times(factor),
            _ => return Err(FaultConfigError::new("", "a rate fault needs either rate or factor, from 0 up")),
        };
        Ok(Box::new(WorkloadRateFaultApplier { workload: self.workload.clone(), adjustment }))
    }
}

/// The effect that changes the workload's rate until it is undone.
struct WorkloadRateFaultApplier {
    workload: Option<String>,
    adjustment: RateFaultAdjustment,
}

#[async_trait(?Send)]
impl FaultApplier for WorkloadRateFaultApplier {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::Service
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.run.workload().change_rate(hit.id.firing, self.workload.clone(), self.adjustment);
        let rate = hit.run.workload().rate(self.workload.as_deref());
        Ok(format!("the rate went to {rate:.0} a second"))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan { scope: FaultApplyOrUndoScope::Service, ..UndoPlan::new("restore the workload's rate") })
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.run.workload().restore_rate(hit.id.firing);
        Ok(String::new())
    }
}
