//! The options of a campaign on a program. They are defined once here, for `inject` and for the `[program]` table.

use super::super::baseline::BaselineArgs;
use super::values::{
    CliEnumValue, CommaSeparatedArgItem, DurationArg, ErrorMargin, FractionOptionValue, WeightedModel, WholeNumber,
};
use anyhow::{Context, Result};
use clap::Args;
use models::{
    BitFaultOptions, BusPinKind, CallFaultOptions, CliOptionError, CrashOptions, FaultModelName, FaultPersistence,
    FileSystem, OutputComparisonOptions, ProgramCampaignSpec, ResourceLimitKind, ScheduleStrategy,
};
use program::ProgramCampaignBackend;
use serde::{Deserialize, Deserializer};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracer::{CpuLevel, SerializableOsString};

const DEFAULT_GOLDEN_TIMEOUT: Duration = Duration::from_secs(30);
/// The cores that a program sees while it is searched for races. With one, many runtimes would start no second thread.
const DEFAULT_SCHEDULE_CORES: u32 = 4;
const BIT_FAULTS_HEADING: &str = "Bit faults";
const CALL_FAULTS_HEADING: &str = "Faults of calls";
const CRASHES_HEADING: &str = "Power loss";
const SCHEDULES_HEADING: &str = "Races";
const JUDGING_HEADING: &str = "Judging";

/// The options that describe a campaign on a program, from the command line or from a `[program]` table.
#[derive(Args, Deserialize)]
#[command(about = None, long_about = None)]
pub struct ProgramCampaignArgs {
    /// The fault models: reg, mem, code, bus, skip, syscall, param, call, mutate, resource, kill, power-loss or schedule;
    /// several can have weights, as in reg:3,mem [default: reg]
    #[arg(long, value_name = "M,…", value_delimiter = ',')]
    model: Vec<WeightedModel>,
    /// The number of faults to inject [default: 1000, or every site for syscall, call and mutate; for kill and
    /// power-loss, up to 10000 states, or 2000 with --check or --state]
    #[arg(short = 'n', value_name = "N", conflicts_with = "margin")]
    count: Option<WholeNumber>,
    /// Inject enough faults to keep each 95% confidence interval within this margin either way, such as 1%
    #[arg(long)]
    margin: Option<ErrorMargin>,
    /// The random seed; the same seed gives the same faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Inject only in this function (even if inlined), namespace (as NAME::*), program or library; repeatable
    #[arg(long = "in", value_name = "FUNCTION|OBJECT")]
    scope: Vec<String>,
    /// Inject into the dynamic loader too: its instructions, its data and its calls
    #[arg(long)]
    loader: bool,
    /// The number of faults that each run gets
    #[arg(long, value_name = "N", default_value_t = 1)]
    per_run: u32,
    /// How long a fault lasts [default: transient for bits; both transient and permanent for calls]
    #[arg(long)]
    persistence: Option<CliEnumValue<FaultPersistence>>,
    /// The file that every run gets as its standard input [default: what is piped to inject, if the program reads it]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// A shell command that starts a server for the program; each run gets a fresh one, which is never faulted
    #[arg(long, value_name = "COMMAND")]
    server: Option<String>,
    /// A shell command that succeeds once the server is ready [default: wait until it listens and is idle]
    #[arg(long, value_name = "COMMAND")]
    server_ready: Option<String>,
    /// Inject by elapsed time and not by instruction count, as is done anyway for a program that cannot be run exactly
    #[arg(long)]
    timed: bool,
    /// Show the program this processor instead of the real one, so that different machines give the same rows
    #[arg(long, value_name = "LEVEL")]
    cpu: Option<CliEnumValue<CpuLevel>>,
    /// The number of cores that the program sees, whatever the machine has [default: 1, or 4 for schedule]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1024))]
    cores: Option<u32>,

    /// The memory in which the mem model flips bits [default: stack,heap,static]
    #[arg(long, value_name = "stack|heap|static|java-heap|SYMBOL", value_delimiter = ',', help_heading = BIT_FAULTS_HEADING)]
    region: Vec<String>,
    /// Let reg faults hit the program counter too
    #[arg(long, help_heading = BIT_FAULTS_HEADING)]
    pc: bool,
    /// The pins that bus faults hit [default: all]
    #[arg(long, value_delimiter = ',', help_heading = BIT_FAULTS_HEADING)]
    pins: Vec<CliEnumValue<BusPinKind>>,
    /// The resources for which the resource model finds the limit at which the program fails [default: all]
    #[arg(long, value_delimiter = ',')]
    resources: Vec<CliEnumValue<ResourceLimitKind>>,
    /// The number of bits in one word that each fault hits
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = BIT_FAULTS_HEADING)]
    bits: u32,
    /// Force the bits to this value instead of flipping them
    #[arg(long, value_name = "VALUE", help_heading = BIT_FAULTS_HEADING)]
    stuck_at: Option<CliEnumValue<bool>>,
    /// The number of instructions between two occurrences of an intermittent fault [default: a hundredth of the run]
    #[arg(long, value_name = "N", help_heading = BIT_FAULTS_HEADING)]
    every: Option<WholeNumber>,
    /// Inject only the faults in this CSV file, which has the columns instruction,fault or function,hit,fault
    #[arg(long, value_name = "FILE", help_heading = BIT_FAULTS_HEADING, conflicts_with_all = ["model", "count", "margin"])]
    faults: Option<PathBuf>,

    /// The system calls (each with its family, or io) or the functions to inject into [default: all system calls;
    /// malloc and related functions]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = CALL_FAULTS_HEADING)]
    calls: Vec<CommaSeparatedArgItem>,
    /// Inject only into calls that operate on these files; repeatable
    #[arg(long, value_name = "GLOB", help_heading = CALL_FAULTS_HEADING)]
    path: Vec<String>,
    /// The failures to inject: errors such as ENOSPC, short, delay [default: all that the call can really give]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = CALL_FAULTS_HEADING)]
    errors: Vec<CommaSeparatedArgItem>,
    /// The values that a failing function returns [default: its usual failure, or -1 and 0]
    #[arg(long, value_name = "VALUE,…", value_delimiter = ',', help_heading = CALL_FAULTS_HEADING, allow_hyphen_values = true)]
    returns: Vec<CommaSeparatedArgItem>,
    /// How long a delayed call takes [default: 10s, or 100ms in timed mode]
    #[arg(long, value_name = "TIME", help_heading = CALL_FAULTS_HEADING)]
    delay: Option<DurationArg>,

    /// How each schedule chooses among threads [default: mixed]
    #[arg(long, value_name = "NAME", help_heading = SCHEDULES_HEADING)]
    strategy: Option<CliEnumValue<ScheduleStrategy>>,

    /// The file systems whose states after a power loss are explored; posix is what POSIX alone promises [default: all]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = CRASHES_HEADING)]
    filesystem: Vec<CliEnumValue<FileSystem>>,
    /// Count a result that a power loss can undo after the program has exited as lost data, and not as a low finding
    #[arg(long, help_heading = CRASHES_HEADING)]
    durable: bool,

    /// Leave these files out when results are compared with the golden (fault-free) run's; repeatable
    #[arg(long, value_name = "GLOB", help_heading = JUDGING_HEADING)]
    ignore: Vec<String>,
    /// Leave this text out when results are compared with the golden run's; repeatable
    #[arg(long, value_name = "REGEX", help_heading = JUDGING_HEADING, allow_hyphen_values = true)]
    mask: Vec<String>,
    /// The relative error allowed in printed numbers, .npy files and outputs that have an --output-type, such as 1e-9
    #[arg(long, value_name = "ERROR", help_heading = JUDGING_HEADING)]
    tolerance: Option<FractionOptionValue>,
    /// The type of the numbers in a binary output, for --tolerance and the size of errors, as in x.bin=f64; repeatable
    #[arg(long, value_name = "[GLOB=]TYPE", help_heading = JUDGING_HEADING)]
    output_type: Vec<String>,
    /// A shell command that judges results instead of the comparison; it exits 0 for right and 1 for wrong
    #[arg(long, value_name = "COMMAND", help_heading = JUDGING_HEADING, conflicts_with_all = ["ignore", "mask", "tolerance"])]
    check: Option<String>,
    /// A shell command whose output stands for the data in the files; after a fault it must print the old data or the
    /// new, and the new if the program claimed success
    #[arg(long, value_name = "COMMAND", help_heading = JUDGING_HEADING, conflicts_with_all = ["check", "ignore"])]
    state: Option<String>,
    /// A text file of known findings; exit 1 if there is any other high or medium one
    #[arg(long, value_name = "FILE", help_heading = JUDGING_HEADING)]
    baseline: Option<PathBuf>,
    /// Write this campaign's high and medium findings to the file of --baseline
    #[arg(long, help_heading = JUDGING_HEADING)]
    update_baseline: bool,
    /// Count a run as a hang after this wall-clock time, such as 30s, instead of after a number of instructions
    #[arg(long, value_name = "TIME", help_heading = JUDGING_HEADING)]
    timeout: Option<DurationArg>,
    /// The exit status that the golden run must have
    #[arg(long, value_name = "N", default_value_t = 0, help_heading = JUDGING_HEADING)]
    golden_status: u8,
    /// How long the golden run may take [default: 30s, or --timeout]
    #[arg(long, value_name = "TIME", help_heading = JUDGING_HEADING)]
    golden_timeout: Option<DurationArg>,
    /// Run the program from start to end for every fault, without checkpoints; the rows are the same
    #[arg(long, help_heading = JUDGING_HEADING)]
    no_shortcuts: bool,
    /// Count each detection latency in full, and not only up to 100,000 instructions; slower
    #[arg(long, help_heading = JUDGING_HEADING)]
    full_latency: bool,
    /// Count instructions by single-stepping, which is thousands of times slower, to check the binary translator
    #[arg(long, hide = true)]
    single_step: bool,

    /// The number of parallel workers [default: one for each core]
    #[arg(short = 'j', value_name = "N")]
    workers: Option<usize>,

    /// The program and its arguments, after --
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[serde(deserialize_with = "deserialize_command")]
    command: Vec<OsString>,
}

/// Reads a command from a list of strings. Serde's own form of an `OsString` is a tagged list of bytes.
fn deserialize_command<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<OsString>, D::Error> {
    Ok(Vec::<String>::deserialize(deserializer)?.into_iter().map(OsString::from).collect())
}

fn into_strings(words: Vec<CommaSeparatedArgItem>) -> Vec<String> {
    words.into_iter().map(|word| word.0).collect()
}

impl ProgramCampaignArgs {
    /// Makes the paths of `--stdin`, `--faults` and `--baseline` relative to a directory other than the working directory.
    pub fn resolve_paths_in(&mut self, directory: &Path) {
        for path in [&mut self.stdin, &mut self.faults, &mut self.baseline].into_iter().flatten() {
            *path = directory.join(&path);
        }
    }

    /// Returns the options for a baseline, which decide the verdict and are no part of the campaign's settings.
    pub fn baseline_args(&self) -> BaselineArgs {
        BaselineArgs { baseline: self.baseline.clone(), update_baseline: self.update_baseline }
    }

    /// Returns the chosen models with their weights, sorted by model.
    fn weighted_models(&self) -> Result<Vec<(FaultModelName, u32)>, CliOptionError> {
        let mut models: Vec<_> = self.model.iter().map(|chosen| (chosen.model, chosen.weight)).collect();
        models.sort();
        models.dedup();
        if !models.is_sorted_by(|(model, _), (next, _)| model < next) {
            return Err(CliOptionError::sentence("--model", "gives one model two weights"));
        }
        if models.is_empty() {
            models.push((if self.faults.is_some() { FaultModelName::List } else { FaultModelName::Reg }, 1));
        }
        Ok(models)
    }

    /// Builds the settings for a program that runs in a container image, where `--stdin` names a file in that image.
    pub fn into_image_backend(mut self) -> Result<ProgramCampaignBackend> {
        let stdin = self.stdin.take().map(SerializableOsString::new);
        let mut backend = self.into_backend()?;
        backend.spec.stdin = stdin;
        backend.prepare_for_image()?;
        Ok(backend)
    }

    /// Builds the settings for a program that runs in the working directory.
    pub fn into_backend(self) -> Result<ProgramCampaignBackend> {
        let models = self.weighted_models()?;
        let draws_instructions = models.iter().any(|(model, _)| model.draws_instructions());
        // If `--loader` bears only on instructions, the spec is that of a campaign of format 1 without the option.
        let faults_loader_calls =
            self.loader && (!draws_instructions || models.iter().any(|(model, _)| model.faults_calls()));
        let asks_for_loader = self.loader || self.scope.iter().any(|name| tracer::objects::is_loader(Path::new(name)));
        let has_schedules = models.iter().any(|&(model, _)| model == FaultModelName::Schedule);
        let cores = self.cores.unwrap_or(if has_schedules { DEFAULT_SCHEDULE_CORES } else { 1 });
        let spec = ProgramCampaignSpec {
            command: self.command.iter().map(SerializableOsString::new).collect(),
            directory: SerializableOsString::new(std::env::current_dir().context("the working directory is gone")?),
            stdin: self.stdin.as_deref().map(program::find_input).transpose()?.map(SerializableOsString::new),
            is_stdin_piped: false,
            server: self.server,
            server_ready: self.server_ready,
            variables: Default::default(),
            models,
            faults: self.count.map(|count| count.0).or(self.margin.map(|margin| results::faults_for_margin(margin.0))),
            seed: self.seed,
            scope: self.scope,
            persistence: self.persistence.map(|persistence| persistence.0),
            resources: self.resources.into_iter().map(|resource| resource.0).collect(),
            bits: BitFaultOptions {
                regions: self.region,
                program_counter: self.pc,
                pins: self.pins.into_iter().map(|pin| pin.0).collect(),
                count: self.bits,
                stuck_at: self.stuck_at.map(|value| value.0),
                per_run: self.per_run,
                avoids_loader: draws_instructions && !asks_for_loader,
                every: self.every.map(|instructions| instructions.0),
                list: match &self.faults {
                    Some(path) => models::read_fault_list(path)?,
                    None => Vec::new(),
                },
            },
            calls: CallFaultOptions {
                names: into_strings(self.calls),
                paths: self.path,
                errors: into_strings(self.errors),
                returns: into_strings(self.returns),
                loader: faults_loader_calls,
                delay: self.delay.map(|time| time.0),
            },
            crash: CrashOptions {
                file_systems: self.filesystem.into_iter().map(|name| name.0).collect(),
                demands_durability: self.durable,
            },
            comparison: OutputComparisonOptions {
                ignore: self.ignore,
                masks: self.mask,
                tolerance_covers_arrays: self.tolerance.is_some(),
                tolerance: self.tolerance.map(|share| share.0),
                output_types: self.output_type,
                check: self.check,
                state: self.state,
            },
            timeout: self.timeout.map(|time| time.0),
            timed: self.timed,
            shortcuts: !self.no_shortcuts,
            full_latency: self.full_latency,
            single_step: self.single_step,
            cpu: self.cpu.map(|level| level.0),
            cores: Some(cores),
            strategy: self.strategy.map(|strategy| strategy.0),
        };
        let golden_timeout = self.golden_timeout.or(self.timeout).map_or(DEFAULT_GOLDEN_TIMEOUT, |time| time.0);
        Ok(ProgramCampaignBackend {
            spec,
            workers: self.workers,
            golden_timeout,
            golden_status: self.golden_status,
            has_unsent_stdin: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::super::table::deserialize_table;
    use super::*;
    use clap::{Command, FromArgMatches};
    use serde_json::{Value, json};

    fn from_table(table: Value) -> Result<Value> {
        let options: ProgramCampaignArgs = deserialize_table(table.as_object().unwrap(), "no advice")?;
        Ok(json!(options.into_backend()?))
    }

    fn from_command_line(line: &str) -> Value {
        let matches = ProgramCampaignArgs::augment_args(Command::new("inject")).get_matches_from(line.split(' '));
        json!(ProgramCampaignArgs::from_arg_matches(&matches).unwrap().into_backend().unwrap())
    }

    #[test]
    fn a_table_gives_the_same_settings_as_the_command_line() {
        assert_eq!(from_table(json!({"command": ["true"]})).unwrap(), from_command_line("inject true"));
        let table = json!({
            "command": ["gzip", "-c", 1, ""], "model": ["reg:3,mem", "bus"], "n": "1,000", "seed": "7", "in": "a,b",
            "stuck-at": 0, "per_run": 2, "pc": true, "timed": "false", "loader": "true", "cpu": "x86-64-v2", "j": 3,
            "pins": "data,fetch", "returns": [-1, " NULL"], "tolerance": 1e-9, "timeout": "2s", "check": false,
        });
        let line = "inject --model reg:3,mem,bus -n 1000 --seed 7 --in a,b --stuck-at 0 --per-run 2 --pc --loader \
            --cpu x86-64-v2 -j 3 --pins data,fetch --returns -1,NULL --tolerance 1e-9 --timeout 2s -- gzip -c 1 ";
        assert_eq!(from_table(table).unwrap(), from_command_line(line));
    }

    #[test]
    fn a_table_refuses_what_the_command_line_refuses() {
        for (mut table, piece) in [
            (json!({"n": [1, 2]}), "'-n <N>' cannot be used multiple times"),
            (json!({"per_run": 1, "per-run": 2}), "cannot be used multiple times"),
            (json!({"mask": "x", "check": "true"}), "'--mask <REGEX>' cannot be used with '--check <COMMAND>'"),
            (json!({"bits": 1u64 << 32}), "invalid value '4294967296' for '--bits <N>'"),
            (json!({"model": "reg,mem:0"}), "invalid value 'mem:0'"),
            (json!({"persistence": "permanant"}), "did you mean permanent?"),
        ] {
            table["command"] = json!(["true"]);
            let message = from_table(table).unwrap_err().to_string();
            assert!(message.contains(piece), "{message}");
        }
    }
}
