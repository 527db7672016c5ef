//! The `syscall` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::families::files;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, ServiceFaultBehavior};
use crate::requirements::FaultRequirements;
use anyhow::{Context, Result};
use async_trait::async_trait;
use models::CallFaultOptions;
use models::live::LiveSyscallFault;
use node::NodeJobHandle;
use node::protocol::NodeAgentJob;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{Fraction, StringList};

/// A fault that makes a node's system calls fail for as long as it lasts.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeSyscallFault {
    /// The calls or families of calls that fail, as in a campaign; `io` by default.
    #[serde(default)]
    calls: StringList,
    /// Globs for the files whose calls fail; all files by default.
    #[serde(default)]
    path: StringList,
    /// The names of the errors that the calls fail with; EIO by default.
    #[serde(default)]
    errors: StringList,
    /// The fraction of the selected calls that fail; all by default.
    share: Option<Fraction>,
}

/// Splits each text at its commas. If there is no text, the list holds just `default`.
fn split_names(given: &[String], default: &str) -> Vec<String> {
    if given.is_empty() {
        return vec![default.into()];
    }
    given.iter().flat_map(|text| text.split(',')).map(|name| name.trim().to_owned()).collect()
}

impl ServiceFaultBehavior for NodeSyscallFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { traces_node: true, ..FaultRequirements::for_running_node() }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let calls = CallFaultOptions {
            names: split_names(&self.calls, "io"),
            errors: split_names(&self.errors, "EIO"),
            paths: files::strip_node_dir(&self.path),
            ..CallFaultOptions::default()
        };
        let fault = LiveSyscallFault { calls, share: self.share.map_or(1.0, |share| share.0) };
        fault.check().map_err(|error| FaultConfigError::new(error.key(), error.reason))?;
        Ok(Box::new(SyscallFaultApplier { job: NodeAgentJob::FailSyscalls { fault, seed: hit.seed }, running: None }))
    }
}

/// The effect that traces a node and fails its system calls. Its undo fails if no call was hit.
struct SyscallFaultApplier {
    job: NodeAgentJob,
    running: Option<NodeJobHandle>,
}

#[async_trait(?Send)]
impl FaultApplier for SyscallFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let job = hit.agent().spawn_job(self.job.clone());
        job.attach_tracer().await?;
        self.running = Some(job);
        Ok(String::new())
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::with_evidence("stop failing system calls"))
    }

    async fn undo(&mut self, _: &HostFaultContext) -> Result<String> {
        self.running.take().context("nothing was begun")?.stop().await
    }
}
