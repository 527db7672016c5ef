//! The `flip` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior, require};
use crate::requirements::FaultRequirements;
use anyhow::{Result, bail};
use async_trait::async_trait;
use models::FaultModelName;
use models::live::LiveBitFlip;
use node::protocol::NodeAgentJob;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;

/// Where in a running process a fault flips bits: in a register, in memory or in code.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum BitFlipTargetKind {
    Reg,
    #[default]
    Mem,
    Code,
}

/// A fault that flips bits in one of a node's processes, with the fault models of campaigns.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeBitFlipFault {
    /// Whether the bits are in memory (the default), in a register or in code.
    #[serde(default)]
    model: BitFlipTargetKind,
    /// The memory regions to choose from with the model `mem`, as in a campaign.
    #[serde(default)]
    region: StringList,
    /// The functions or shared objects in which the bits are flipped, as for a campaign's `--in`.
    #[serde(default, rename = "in")]
    scope: StringList,
    /// How many bits of one word are flipped; 1 by default.
    bits: Option<u32>,
}

impl ServiceFaultBehavior for NodeBitFlipFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { traces_node: true, ..FaultRequirements::for_running_node() }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let bits = self.bits.unwrap_or(1);
        require(hit.length.is_none(), "for", "a flip cannot be taken back; leave out for")?;
        require(
            self.region.is_empty() || self.model == BitFlipTargetKind::Mem,
            "region",
            "region is for model = \"mem\"",
        )?;
        require((1..=64).contains(&bits), "bits", "bits is from 1 to 64")?;
        let model = match self.model {
            BitFlipTargetKind::Reg => FaultModelName::Reg,
            BitFlipTargetKind::Mem => FaultModelName::Mem,
            BitFlipTargetKind::Code => FaultModelName::Code,
        };
        let flip = LiveBitFlip { model, regions: self.region.to_vec(), scope: self.scope.to_vec(), bits };
        Ok(Box::new(FlipFaultApplier(NodeAgentJob::FlipBits { flip, seed: hit.seed })))
    }
}

/// The effect that runs the job which flips bits in a node's process.
struct FlipFaultApplier(NodeAgentJob);

#[async_trait(?Send)]
impl FaultApplier for FlipFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.run_job(self.0.clone()).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        None
    }

    async fn undo(&mut self, _: &HostFaultContext) -> Result<String> {
        bail!("a flip cannot be taken back")
    }
}
