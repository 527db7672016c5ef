//! The `command` fault.

use crate::context::{HostFaultContext, last_line};
use crate::effect::{FaultApplier, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior, require};
use crate::requirements::{EligibleHosts, FaultRequirements};
use anyhow::{Context, Result};
use async_trait::async_trait;
use node::protocol::NodeAgentJob;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use tokio::time::sleep;

/// A fault that runs the user's own shell commands on a host.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CommandFault {
    /// The shell command that is run on each target when the fault begins. It must exit 0, and is killed if it is still
    /// running when the fault ends.
    command: String,
    /// The shell command that is run on each target when the fault ends, even if `command` has failed.
    undo: Option<String>,
}

impl ServiceFaultBehavior for CommandFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            eligible_hosts: EligibleHosts::AnyHost,
            length_includes_apply: true,
            ..FaultRequirements::default()
        }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        require(hit.length.is_none() || self.undo.is_some(), "for", "for needs an undo command")?;
        Ok(Box::new(CommandFaultApplier { keys: self.clone(), length: hit.length }))
    }
}

/// The effect that runs a shell command, which may keep running for as long as the fault lasts.
struct CommandFaultApplier {
    keys: CommandFault,
    length: Option<Duration>,
}

#[async_trait(?Send)]
impl FaultApplier for CommandFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        // Dropping the job kills the command.
        let job = hit.agent().spawn_job(NodeAgentJob::FaultCommand(self.keys.command.clone()));
        Ok(tokio::select! {
            output = job.wait() => last_line(&output?),
            () = sleep(self.length.unwrap_or_default()), if self.length.is_some() => {
                "it ran for as long as the fault lasted".into()
            }
            () = hit.run.wait_for_end_of_run() => "it ran to the end".into(),
        })
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        let command = self.keys.undo.as_ref()?;
        Some(UndoPlan { user_command: Some(command.clone()), ..UndoPlan::new(format!("run: {command}")) })
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.run_job(NodeAgentJob::FaultCommand(self.keys.undo.clone().context("it has no undo command")?)).await
    }
}
