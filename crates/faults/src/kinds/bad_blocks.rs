//! The `bad-blocks` fault.

use crate::effect::FaultApplier;
use crate::families::disks::{self, DiskAccessFilter, DiskFaultApplier};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior, require};
use crate::requirements::FaultRequirements;
use node::disk::DiskFaultKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;

/// A fault that makes some blocks of the data on a node's disk, chosen at random, give `EIO`.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct BadBlocksFault {
    /// How many blocks of 4 KiB go bad; 1 by default.
    blocks: Option<usize>,
    /// Globs for the affected files, within $NODE_DIR; all files by default.
    #[serde(default)]
    path: StringList,
}

impl ServiceFaultBehavior for BadBlocksFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        disks::requirements()
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let blocks = self.blocks.unwrap_or(1);
        require(blocks > 0, "blocks", "blocks is from 1")?;
        let filter = DiskAccessFilter { path: &self.path, ..DiskAccessFilter::default() };
        DiskFaultApplier::boxed(DiskFaultKind::BadBlocks(blocks), filter, hit)
    }
}
