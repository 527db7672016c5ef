//! The `device` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that removes a device from a node, so that opening it fails.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeviceRemovalFault {
    /// The path of the device, such as "/dev/urandom".
    device: String,
}

impl ServiceFaultBehavior for DeviceRemovalFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { needs_sandbox: true, takes_effect_while_running: true, ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        let known = sandbox::SAFE_DEVICES.into_iter().chain(validator.devices.iter().map(String::as_str));
        Ok(validator.keys.require_one_of("device", "device on the nodes named", &self.device, known)?)
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl FaultApplier for DeviceRemovalFault {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.agent().set_device_present(self.device.clone(), false).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::new(format!("put {} back", self.device)))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.agent().set_device_present(self.device.clone(), true).await
    }
}
