//! What the faults that name or damage a node's files have in common.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult};
use crate::requirements::FaultRequirements;
use anyhow::Result;
use async_trait::async_trait;
use node::protocol::NodeAgentJob;
use node::{FileDamageSpec, FileFaultKind};

/// The requirements of a fault that changes a node's files.
pub fn requirements() -> FaultRequirements<'static> {
    FaultRequirements { needs_sandbox: true, edits_files: true, ..FaultRequirements::default() }
}

/// Strips a leading `$NODE_DIR/` from each glob. People write it, although no shell ever sees these paths.
pub fn strip_node_dir(globs: &[String]) -> Vec<String> {
    globs.iter().map(|glob| glob.trim_start_matches("$NODE_DIR/").trim_start_matches("${NODE_DIR}/").into()).collect()
}

/// Checks the globs of the key `path`, and returns them without a leading `$NODE_DIR/`.
pub fn checked_globs(globs: &[String]) -> FaultKeyResult<Vec<String>> {
    models::PathGlobs::new("path", globs, "/".as_ref())
        .map_err(|error| FaultConfigError::new("path", error.to_string()))?;
    Ok(strip_node_dir(globs))
}

/// The effect that damages some of a node's files. They are restored only if the fault has a `for`.
pub struct FileFaultApplier {
    fault: FileDamageSpec,
    /// The seed of the damage, by which the node's agent also finds the backup.
    seed: u64,
}

impl FileFaultApplier {
    /// Builds the effect, and checks the globs.
    pub fn new(kind: FileFaultKind, globs: &[String], hit: &PlannedHostFault) -> FaultKeyResult<Self> {
        let fault = FileDamageSpec { paths: checked_globs(globs)?, kind, is_temporary: hit.length.is_some() };
        Ok(Self { fault, seed: hit.seed })
    }
}

#[async_trait(?Send)]
impl FaultApplier for FileFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.run_job(NodeAgentJob::InjectFileFault { fault: self.fault.clone(), seed: self.seed }).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        self.fault.is_temporary.then(|| UndoPlan::new("restore the files"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.run_job(NodeAgentJob::RevertFileFault { seed: self.seed }).await
    }
}
