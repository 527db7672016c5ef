//! The `device` fault.

use crate::context::HitContext;
use crate::effect::{Effect, UndoPlan};
use crate::hit::Hit;
use crate::kind::{KeyResult, KindValidator, ServiceFault};
use crate::profile::FaultProfile;
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A fault that removes a device from a node, so that opening it fails.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DeviceFault {
    /// The path of the device, such as "/dev/urandom".
    device: String,
}

impl ServiceFault for DeviceFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { needs_sandbox: true, takes_effect_while_running: true, ..FaultProfile::default() }
    }

    fn validate(&self, validator: &KindValidator) -> KeyResult {
        let known = sandbox::SAFE_DEVICES.into_iter().chain(validator.devices.iter().map(String::as_str));
        Ok(validator.keys.require_one_of("device", "device on the nodes named", &self.device, known)?)
    }

    fn effect(&self, _: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Effect for DeviceFault {
    async fn apply(&mut self, hit: &HitContext) -> Result<String> {
        hit.agent().set_device_present(self.device.clone(), false).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::new(format!("put {} back", self.device)))
    }

    async fn undo(&mut self, hit: &HitContext) -> Result<String> {
        hit.agent().set_device_present(self.device.clone(), true).await
    }
}
