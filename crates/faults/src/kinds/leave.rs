//! The `leave` fault.

use crate::context::HitContext;
use crate::effect::{Effect, StepScope, UndoPlan};
use crate::families::lifecycle;
use crate::hit::Hit;
use crate::kind::{KeyResult, ServiceFault};
use crate::profile::FaultProfile;
use anyhow::Result;
use async_trait::async_trait;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::ConfigDuration;

/// A fault that takes a node out of the service in good order, and empties its directory.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct LeaveFault {
    /// How long the node gets to end by itself after SIGTERM, before it is killed; 10s by default.
    grace: Option<ConfigDuration>,
}

impl ServiceFault for LeaveFault {
    fn profile(&self) -> FaultProfile<'_> {
        FaultProfile { makes_node_absent: true, ..lifecycle::departure_profile() }
    }

    fn effect(&self, _: &Hit) -> KeyResult<Box<dyn Effect>> {
        Ok(Box::new(self.clone()))
    }
}

#[async_trait(?Send)]
impl Effect for LeaveFault {
    fn scope(&self) -> StepScope {
        StepScope::RemovesNode
    }

    async fn apply(&mut self, hit: &HitContext) -> Result<String> {
        lifecycle::remove_node(hit, Some(lifecycle::grace_or_default(self.grace))).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::start_node())
    }

    async fn undo(&mut self, hit: &HitContext) -> Result<String> {
        hit.start_node().await
    }
}
