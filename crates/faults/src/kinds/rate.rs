//! The `rate` fault.

use crate::context::HitContext;
use crate::effect::{Effect, StepScope, UndoPlan};
use crate::hit::Hit;
use crate::kind::{KeyError, KeyResult, KindValidator, ServiceFault, require};
use crate::profile::{EligibleHosts, FaultProfile};
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use workload::RateChange;

/// A fault that changes the rate at which the workload sends operations.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct RateFault {
    /// The workload's new rate, in operations per second.
    rate: Option<f64>,
    /// The factor by which the workload's rate is multiplied, in place of `rate`.
    factor: Option<f64>,
}

impl ServiceFault for RateFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { eligible_hosts: EligibleHosts::Workload, changes_service: true, ..FaultProfile::default() }
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        require(validator.keys.layout.workload_host().is_some(), "", "there is no [workload] whose rate could change")
    }

    fn effect(&self, _: &Hit) -> KeyResult<Box<dyn Effect>> {
        match (self.rate, self.factor) {
            (Some(rate @ 0.0..1e9), None) => Ok(Box::new(RateEffect(RateChange::To(rate)))),
            (None, Some(factor @ 0.0..1e9)) => Ok(Box::new(RateEffect(RateChange::Times(factor)))),
            _ => Err(KeyError::new("", "a rate fault needs either rate or factor, from 0 up")),
        }
    }
}

/// The effect that changes the workload's rate until it is undone.
struct RateEffect(RateChange);

#[async_trait(?Send)]
impl Effect for RateEffect {
    fn scope(&self) -> StepScope {
        StepScope::Service
    }

    async fn apply(&mut self, hit: &HitContext) -> Result<String> {
        let rate = hit.run.workload().change_rate(hit.id.firing, Some(self.0));
        Ok(format!("the rate went to {rate:.0} a second"))
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan { scope: StepScope::Service, ..UndoPlan::new("restore the workload's rate") })
    }

    async fn undo(&mut self, hit: &HitContext) -> Result<String> {
        hit.run.workload().change_rate(hit.id.firing, None);
        Ok(String::new())
    }
}
