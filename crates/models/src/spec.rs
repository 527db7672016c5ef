//! What the user asks of a campaign. Two campaigns with the same spec, program and inputs have the same rows.

use crate::{BusPin, FaultListEntry, FaultModelName, ResourceLimitKind, validate_call_options};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tracer::{CpuLevel, SerializableOsString};

/// At a thousand a second these take more than a day.
pub const MAX_FAULTS: u64 = 100_000_000;
const MAX_FAULTS_PER_RUN: u32 = 1000;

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

    /// Finds what is wrong without running anything.
    pub fn validate(&self) -> Result<()> {
        let (bits, faults) = (&self.bits, self.faults.unwrap_or(1));
        ensure!((1..=MAX_FAULTS).contains(&faults), "a campaign has 1 to {MAX_FAULTS} faults, not {faults}");
        ensure!((1..=64).contains(&bits.count), "--bits takes 1 to 64, as they lie in one word");
        ensure!((1..=MAX_FAULTS_PER_RUN).contains(&bits.per_run), "--per-run takes 1 to {MAX_FAULTS_PER_RUN} faults");
        ensure!(bits.every != Some(0), "--every must be at least 1 instruction");
        ensure!(self.timeout != Some(Duration::ZERO), "--timeout must be longer than 0s");
        ensure!(self.calls.delay != Some(Duration::ZERO), "--delay must be longer than 0s");
        let is_alone = self.models.len() == 1 && self.faults.is_none() && self.persistence.is_none();
        ensure!(
            is_alone || !self.has_model(FaultModelName::Resource),
            "--model resource chooses its own runs; leave out other models, -n, --margin and --persistence"
        );
        self.validate_options_apply()?;
        validate_call_options(self)
    }

    pub fn ensure_shardable(&self) -> Result<()> {
        ensure!(
            !self.has_model(FaultModelName::Resource),
            "--model resource searches on one machine; leave out --shard and --on"
        );
        Ok(())
    }

    /// An option that does nothing would have the user believe in faults that were never injected.
    fn validate_options_apply(&self) -> Result<()> {
        use FaultModelName::*;
        let (bits, calls) = (&self.bits, &self.calls);
        let lasting = self.persistence.filter(|&how| how != FaultPersistence::Transient);
        let listed = |models: &[FaultModelName]| {
            models.iter().filter(|&&model| model != List).map(|model| model.name()).collect::<Vec<_>>().join(" or ")
        };
        let for_some: [(&str, bool, &[FaultModelName]); 12] = [
            ("--resources", !self.resources.is_empty(), &[FaultModelName::Resource]),
            ("--region", !bits.regions.is_empty(), &[Mem]),
            ("--pc", bits.program_counter, &[Reg]),
            ("--pins", !bits.pins.is_empty(), &[Bus]),
            ("--bits", bits.count != 1, &[Reg, Mem, Code, Bus]),
            ("--stuck-at", bits.stuck_at.is_some(), &[Reg, Mem, Code, Bus, List]),
            ("--calls", !calls.names.is_empty(), &[Syscall, Param, Call]),
            ("--path", !calls.paths.is_empty(), &[Syscall, Param, Call]),
            ("--loader", calls.loader, &[Syscall, Param, Call]),
            ("--errors", !calls.errors.is_empty(), &[Syscall, Call]),
            ("--returns", !calls.returns.is_empty(), &[Call]),
            ("--delay", calls.delay.is_some(), &[Syscall]),
        ];
        for (option, given, models) in for_some {
            ensure!(
                !given || models.iter().any(|&model| self.has_model(model)),
                "{option} needs --model {}",
                listed(models)
            );
        }
        let for_all: [(&str, bool, &[FaultModelName]); 4] = [
            ("--per-run", bits.per_run != 1, &[Reg, Mem, Code, Bus]),
            (
                "--persistence intermittent",
                lasting == Some(FaultPersistence::Intermittent),
                &[Reg, Mem, Code, Bus, List],
            ),
            (
                "--persistence permanent",
                lasting == Some(FaultPersistence::Permanent),
                &[Reg, Mem, Code, Syscall, Call, Mutate, List],
            ),
            ("--in", !self.scope.is_empty(), &[Reg, Mem, Code, Bus, Syscall, Param, Call, Mutate]),
        ];
        for (option, given, models) in for_all {
            let other = self.models.iter().find(|(model, _)| given && !models.contains(model));
            let other = other.map(|(model, _)| model.name());
            ensure!(other.is_none(), "{option} is for {}, and not for {} faults", listed(models), other.unwrap_or(""));
        }
        ensure!(bits.per_run == 1 || lasting.is_none(), "--per-run is for transient faults; leave out --persistence");
        ensure!(
            bits.every.is_none() || lasting == Some(FaultPersistence::Intermittent),
            "--every needs --persistence intermittent"
        );
        ensure!(
            !bits.program_counter || lasting != Some(FaultPersistence::Permanent),
            "a bit of the program counter cannot be stuck for good; leave out --pc"
        );
        Ok(())
    }

    /// The command as a shell would take it.
    pub fn command_line(&self) -> String {
        let words: Vec<_> = self.command.iter().map(|word| word.to_string_lossy()).collect();
        shlex::try_join(words.iter().map(|word| &**word)).unwrap_or_else(|_| words.join(" "))
    }
}
