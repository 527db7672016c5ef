//! What a results file keeps of a machine's campaign, so that it can be resumed, merged and replayed.

use crate::fault::{MachineFault, MachineFaultAction};
use crate::spec::{MachineCampaignConfig, MachineCampaignSpec};
use anyhow::Result;
use campaign::{CampaignIdentityField, CampaignManifest, CampaignShard};
use results::{CampaignMetadata, GoldenRunCost, ResultsFile};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::collections::BTreeMap;
use std::time::Duration;

const CAMPAIGN_NOTE: &str =
    "This is a whole machine. Its results are its console, and a crash is a panic, a reset or another sign of one.";

/// The stored settings, golden output and fault list of a campaign on a whole machine.
#[derive(Clone, Serialize, Deserialize)]
pub struct MachineManifest {
    #[serde(rename = "machine")]
    pub(crate) spec: MachineCampaignSpec,
    /// The console output of the golden run, in the form in which outputs are compared.
    #[serde(rename = "golden")]
    pub(crate) golden_output: String,
    /// The duration of the golden run. It is zero in format-1 files, which are never shards and so do not need it.
    #[serde(default)]
    pub(crate) golden_time: Duration,
    /// The hash of each file that the machine is made from, by its name in the settings. Only shards record these.
    #[serde(default)]
    pub(crate) input_hashes: BTreeMap<String, String>,
    /// The planned faults, in the order of their ids.
    pub(crate) faults: Vec<MachineFault>,
}

/// Returns whether the variant that is selected in a results file is a campaign on a whole machine.
pub fn is_machine_campaign(file: &ResultsFile) -> bool {
    MachineManifest::load(file).is_ok()
}

/// Blanks out the parts of a fault that are drawn from measurements of one boot, and so differ between shards: its
/// time, which is a share of the golden run's duration, and its bad block, which is one that the golden run used.
fn without_measured_parts(fault: &MachineFault) -> MachineFault {
    let action = match &fault.action {
        MachineFaultAction::BadBlock(_) => MachineFaultAction::BadBlock(0),
        action => action.clone(),
    };
    MachineFault { at: Duration::ZERO, breakpoint: fault.breakpoint.clone(), action }
}

impl CampaignManifest for MachineManifest {
    fn fault_count(&self) -> u64 {
        self.faults.len() as u64
    }

    fn to_metadata(&self, variant: &str, serialized: String) -> Result<CampaignMetadata> {
        let command = match &self.spec.config.gdb {
            Some(server) => format!("the board at {server}"),
            None => shlex::try_join(self.spec.config.qemu.iter().map(String::as_str))?,
        };
        Ok(CampaignMetadata {
            variant: variant.into(),
            command,
            seed: self.spec.seed,
            planned: self.fault_count(),
            instructions: None,
            cost: GoldenRunCost { time: self.golden_time, ..GoldenRunCost::default() },
            shortcuts: false,
            full_latency: false,
            repeatable: false,
            notes: CAMPAIGN_NOTE.into(),
            manifest: serialized,
        })
    }

    fn identity_fields(&self) -> Vec<CampaignIdentityField> {
        // Shards may run on hosts of different sizes, and each on a board of its own.
        let shared_config = MachineCampaignConfig { j: None, gdb: None, serial: None, ..self.spec.config.clone() };
        let inputs = self.input_hashes.iter().map(|(name, hash)| (name.clone(), json!(hash)));
        let faults: Vec<_> = self.faults.iter().map(without_measured_parts).collect();
        vec![
            CampaignIdentityField::single("their seeds differ", json!(self.spec.seed)),
            CampaignIdentityField::single("their [machine] tables differ", json!(shared_config)),
            CampaignIdentityField::named("their machines were made from files that differ", inputs),
            CampaignIdentityField::single("their golden runs have different results", json!(self.golden_output)),
            CampaignIdentityField::single("their golden runs offer different faults", json!(faults)),
        ]
    }

    /// Takes each of the shard's faults as that shard planned it, so that a replay injects the fault that the row has.
    fn absorb_shard(&mut self, shard: CampaignShard, manifest: &Self) {
        let all_ids = 1..self.fault_count() + 1;
        for id in shard.ids_in(std::slice::from_ref(&all_ids)) {
            let index = id as usize - 1;
            self.faults[index] = manifest.faults[index].clone();
        }
    }
}
