//! The options of a campaign. Two campaigns with the same spec, program and inputs have the same rows.

use crate::{BitFaultFileEntry, BusPinKind, CrashOptions, FaultModelName, ResourceLimitKind, ScheduleStrategy};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use tracer::{CpuLevel, SerializableOsString};

/// The largest number of faults in a campaign. At a thousand a second, they take more than a day.
pub const MAX_FAULTS: u64 = 100_000_000;

/// The user's description of a campaign: the program to run, the faults to inject, and how outputs are compared.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ProgramCampaignSpec {
    pub command: Vec<SerializableOsString>,
    pub directory: SerializableOsString,
    pub stdin: Option<SerializableOsString>,
    /// Whether `stdin` is faultload's copy of input that was piped to it.
    #[serde(default)]
    pub is_stdin_piped: bool,
    /// The shell command that starts an unfaulted server beside each run.
    #[serde(default)]
    pub server: Option<String>,
    /// The shell command that succeeds once the server is ready. Without it, readiness is detected.
    #[serde(default)]
    pub server_ready: Option<String>,
    /// The environment variables that the program gets in addition to the user's.
    pub variables: BTreeMap<String, String>,
    /// The fault models, each with its weight in the division of the faults.
    pub models: Vec<(FaultModelName, u32)>,
    /// The number of faults to inject. The default depends on the models.
    pub faults: Option<u64>,
    pub seed: u64,
    /// The functions and ELF objects to which faults are restricted. If it is empty, faults may be anywhere.
    pub scope: Vec<String>,
    /// How long faults last. By default bit faults are transient, and each call gets a transient and a permanent fault.
    pub persistence: Option<FaultPersistence>,
    pub bits: BitFaultOptions,
    pub calls: CallFaultOptions,
    #[serde(default, skip_serializing_if = "CrashOptions::is_default")]
    pub crash: CrashOptions,
    /// The resources that the `resource` model limits. If it is empty, the model limits each in turn.
    pub resources: Vec<ResourceLimitKind>,
    #[serde(rename = "judging")] // This is the name stored in results files.
    pub comparison: OutputComparisonOptions,
    /// The wall-clock time that a run may take after its fault. It replaces the hang budget in instructions.
    pub timeout: Option<Duration>,
    /// Whether to use timed mode even for a program that exact mode could run.
    pub timed: bool,
    /// Whether faulted runs may be forked, fast-forwarded and finished natively. `--no-shortcuts` clears it.
    pub shortcuts: bool,
    /// Whether each faulted run stays under the translator to its end, so that every crash latency is measured.
    pub full_latency: bool,
    /// Whether instructions are counted by ptrace single-stepping, as a check on the translator.
    pub single_step: bool,
    /// The CPU feature level that the program is shown in place of the real processor's.
    #[serde(default)]
    pub cpu: Option<CpuLevel>,
    /// The number of cores that the program is shown. A campaign of format 1 has `None`, which is one core that `/sys`
    /// does not know of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cores: Option<u32>,
    /// How the `schedule` model chooses among threads, if the user has said.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub strategy: Option<ScheduleStrategy>,
}

/// How long a fault lasts: it happens once, recurs at intervals, or stays to the end of the run.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum FaultPersistence {
    Transient,
    Intermittent,
    Permanent,
}

/// The options of the models that corrupt bits: `reg`, `mem`, `code`, `bus` and the user's fault list.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct BitFaultOptions {
    /// The memory areas and variables that `mem` faults hit. The default is the stack, the heap and static data.
    pub regions: Vec<String>,
    /// Whether `reg` faults may hit the program counter.
    pub program_counter: bool,
    /// The pins that `bus` faults hit. If it is empty, they may hit any pin.
    pub pins: Vec<BusPinKind>,
    /// How many bits of one word a fault hits.
    pub count: u32,
    /// The value to which faulted bits are forced. Without it, they are inverted.
    pub stuck_at: Option<bool>,
    /// The number of faults that are injected into each run.
    pub per_run: u32,
    /// The number of instructions between two occurrences of an intermittent fault.
    pub every: Option<u64>,
    /// The entries of the `--faults` file, which [`FaultModelName::List`] injects.
    pub list: Vec<BitFaultFileEntry>,
    /// Whether faults that are drawn at random spare the code and the data of the dynamic loader.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub avoids_loader: bool,
}

/// The options of the models that fault system calls and function calls: `syscall`, `param` and `call`.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CallFaultOptions {
    /// The names of the system calls, families of system calls and functions to fault.
    pub names: Vec<String>,
    /// Glob patterns that restrict faults to the calls on matching files.
    pub paths: Vec<String>,
    /// The failures to inject: error names such as `ENOSPC`, or `short` or `delay`.
    pub errors: Vec<String>,
    /// The values that faulted functions return, as the user wrote them.
    pub returns: Vec<String>,
    /// Whether the dynamic loader's own calls are faulted too.
    pub loader: bool,
    /// The time by which a `delay` fault holds up its call.
    pub delay: Option<Duration>,
}

/// The options that decide whether a faulted run's outputs count as equal to the golden run's.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct OutputComparisonOptions {
    /// Glob patterns for the files that are left out of the comparison.
    pub ignore: Vec<String>,
    /// Regular expressions for the text that is left out of the comparison.
    pub masks: Vec<String>,
    /// The amount by which numbers in the outputs may differ, as `--tolerance` gives it.
    pub tolerance: Option<f64>,
    /// Whether the tolerance applies to binary arrays too, and not only to text.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tolerance_covers_arrays: bool,
    /// The types of the numbers in binary outputs, as `--output-type` gives them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub output_types: Vec<String>,
    /// The user's command that judges a run's outputs.
    pub check: Option<String>,
    /// The user's command whose output stands for the data in the files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
}

impl ProgramCampaignSpec {
    pub fn has_model(&self, wanted: FaultModelName) -> bool {
        self.models.iter().any(|&(model, _)| model == wanted)
    }

    /// Returns what the same options mean in a campaign of format 1, which had faults in the dynamic loader and a
    /// tolerance only for text.
    pub fn as_in_format_1(&self) -> Self {
        let mut spec = self.clone();
        spec.cores = spec.cores.filter(|&cores| cores != 1);
        spec.bits.avoids_loader = false;
        spec.comparison.tolerance_covers_arrays = false;
        spec
    }

    /// Returns the resources that the campaign limits, which are none unless it has the `resource` model.
    pub fn limited_resources(&self) -> Vec<ResourceLimitKind> {
        let is_named = |resource: &ResourceLimitKind| self.resources.is_empty() || self.resources.contains(resource);
        ResourceLimitKind::ALL
            .into_iter()
            .filter(|_| self.has_model(FaultModelName::Resource))
            .filter(is_named)
            // The server shares the program's disk, and must not be faulted.
            .filter(|&resource| resource != ResourceLimitKind::Disk || self.server.is_none())
            .collect()
    }

    /// Returns the program's command, quoted for a shell.
    pub fn command_line(&self) -> String {
        let words: Vec<_> = self.command.iter().map(|word| word.to_string_lossy()).collect();
        shlex::try_join(words.iter().map(|word| &**word)).unwrap_or_else(|_| words.join(" "))
    }
}
