//! What the user asks of a campaign. Two campaigns with the same spec, program and inputs have the same rows.

use crate::{BusPin, FaultListEntry, FaultModelName, ResourceLimitKind};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tracer::{CpuLevel, SerializableOsString};

/// At a thousand a second these take more than a day.
pub const MAX_FAULTS: u64 = 100_000_000;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CampaignSpec {
    pub command: Vec<SerializableOsString>,
    pub directory: SerializableOsString,
    pub stdin: Option<SerializableOsString>,
    /// Added to the user's environment.
    pub variables: BTreeMap<String, String>,
    /// Each with its weight.
    pub models: Vec<(FaultModelName, u32)>,
    /// By default that depends on the models.
    pub faults: Option<u64>,
    pub seed: u64,
    /// Functions and objects to which faults are kept; everywhere if empty.
    pub scope: Vec<String>,
    /// By default bit faults are transient, and a call fails both once and from then on.
    pub persistence: Option<FaultPersistence>,
    pub bits: BitFaultOptions,
    pub calls: CallFaultOptions,
    /// Which the `resource` model cuts; all if empty.
    pub resources: Vec<ResourceLimitKind>,
    #[serde(rename = "judging")]
    pub comparison: OutputComparisonOptions,
    /// From the fault on, in place of the budget in instructions.
    pub timeout: Option<Duration>,
    /// Timed mode even for a program that the clock could follow.
    pub timed: bool,
    pub shortcuts: bool,
    /// Keeps each faulted run under the clock to its end, so that every latency is known.
    pub full_latency: bool,
    /// Counts by single steps, as a check on the instruction clock.
    pub single_step: bool,
    /// The processor that the program is shown, in place of the real one.
    #[serde(default)]
    pub cpu: Option<CpuLevel>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultPersistence {
    Transient,
    Intermittent,
    Permanent,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BitFaultOptions {
    /// Where `mem` faults land; stack, heap and static data if empty.
    pub regions: Vec<String>,
    /// Whether `reg` faults may hit the program counter.
    pub program_counter: bool,
    /// Which of `bus`'s; all if empty.
    pub pins: Vec<BusPin>,
    /// How many bits of one word a fault hits.
    pub count: u32,
    /// What the bits become, in place of their inverse.
    pub stuck_at: Option<bool>,
    pub per_run: u32,
    /// The instructions between two comings of an intermittent fault.
    pub every: Option<u64>,
    /// The faults of [`ModelName::List`].
    pub list: Vec<FaultListEntry>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CallFaultOptions {
    /// System calls, their families, and functions.
    pub names: Vec<String>,
    pub paths: Vec<String>,
    pub errors: Vec<String>,
    pub returns: Vec<String>,
    /// Whether the dynamic loader's own calls are hit too.
    pub loader: bool,
    pub delay: Option<Duration>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputComparisonOptions {
    pub ignore: Vec<String>,
    pub masks: Vec<String>,
    pub tolerance: Option<f64>,
    pub check: Option<String>,
}

impl CampaignSpec {
    pub fn has_model(&self, wanted: FaultModelName) -> bool {
        self.models.iter().any(|&(model, _)| model == wanted)
    }

    pub fn limited_resources(&self) -> Vec<ResourceLimitKind> {
        let is_named = |resource: &ResourceLimitKind| self.resources.is_empty() || self.resources.contains(resource);
        ResourceLimitKind::ALL
            .into_iter()
            .filter(|_| self.has_model(FaultModelName::Resource))
            .filter(is_named)
            .collect()
    }

    /// The command as a shell would take it.
    pub fn command_line(&self) -> String {
        let words: Vec<_> = self.command.iter().map(|word| word.to_string_lossy()).collect();
        shlex::try_join(words.iter().map(|word| &**word)).unwrap_or_else(|_| words.join(" "))
    }
}
