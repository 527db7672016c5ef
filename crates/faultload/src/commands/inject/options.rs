//! The options of `inject` that bear on its rows.

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use models::{
    BitFaultOptions, BusPin, CallFaultOptions, CampaignSpec, FaultModelName, FaultPersistence, OutputComparisonOptions,
    ResourceLimitKind,
};
use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;
use tracer::{CpuLevel, SerializableOsString};

#[derive(Args)]
pub struct CampaignArgs {
    /// reg, mem, code, bus, syscall, param, call, mutate or resource; several can have weights, as in reg:3,mem [default: reg]
    #[arg(long, value_name = "M,…", value_delimiter = ',', value_parser = parse_weighted_model)]
    model: Vec<(FaultModelName, u32)>,
    /// How many faults [default: 1000, or every site for syscall, call and mutate]
    #[arg(short = 'n', value_name = "N", value_parser = parse_whole_number, conflicts_with = "margin")]
    count: Option<u64>,
    /// As many faults as keep each 95% interval within this either way, such as 1%
    #[arg(long, value_parser = parse_margin)]
    margin: Option<f64>,
    /// The same seed gives the same faults
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Only in this function, namespace (as NAME::*) or shared object; repeatable
    #[arg(long = "in", value_name = "FUNCTION|OBJECT")]
    scope: Vec<String>,
    /// How long a fault lasts [default: transient for bits; both transient and permanent for calls]
    #[arg(long, value_parser = choice_parser(PERSISTENCES))]
    persistence: Option<FaultPersistence>,
    /// The program's input, the same in every run [default: none]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Use timed mode, as a program with threads, child processes or generated code does anyway
    #[arg(long)]
    timed: bool,
    /// Show the program this processor in place of the real one, so that different machines give the same rows
    #[arg(long, value_name = "LEVEL", value_parser = choice_parser(CpuLevel::ALL.map(|level| (level.name(), level))))]
    cpu: Option<CpuLevel>,

    /// Where mem faults land [default: stack,heap,static]
    #[arg(long, value_name = "stack|heap|static|java-heap|SYMBOL", value_delimiter = ',', help_heading = BIT_FAULTS_HEADING)]
    region: Vec<String>,
    /// Let reg faults hit the program counter too
    #[arg(long, help_heading = BIT_FAULTS_HEADING)]
    pc: bool,
    /// Which pins bus faults hit [default: all]
    #[arg(long, value_delimiter = ',', help_heading = BIT_FAULTS_HEADING, value_parser = choice_parser(BusPin::ALL.map(|pin| (pin.name(), pin))))]
    pins: Vec<BusPin>,
    /// Which resources to find the borderlines of [default: all]
    #[arg(long, value_delimiter = ',', value_parser = choice_parser(ResourceLimitKind::ALL.map(|it| (it.name(), it))))]
    resources: Vec<ResourceLimitKind>,
    /// How many bits of one word each fault hits
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = BIT_FAULTS_HEADING)]
    bits: u32,
    /// Force the bits to this value, and not to their inverse
    #[arg(long, value_name = "VALUE", help_heading = BIT_FAULTS_HEADING, value_parser = choice_parser([("0", false), ("1", true)]))]
    stuck_at: Option<bool>,
    /// How many faults each run gets
    #[arg(long, value_name = "N", default_value_t = 1, help_heading = BIT_FAULTS_HEADING)]
    per_run: u32,
    /// The instructions between two comings of an intermittent fault [default: a hundredth of the run]
    #[arg(long, value_name = "N", help_heading = BIT_FAULTS_HEADING, value_parser = parse_whole_number)]
    every: Option<u64>,
    /// Just the faults of this CSV file, with the columns instruction,fault or function,hit,fault
    #[arg(long, value_name = "FILE", help_heading = BIT_FAULTS_HEADING, conflicts_with_all = ["model", "count", "margin"])]
    faults: Option<PathBuf>,

    /// Which system calls (each with its family, or io) or functions [default: all system calls; malloc and its like]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = CALL_FAULTS_HEADING, value_parser = parse_word)]
    calls: Vec<String>,
    /// Only calls that are about these files; repeatable
    #[arg(long, value_name = "GLOB", help_heading = CALL_FAULTS_HEADING)]
    path: Vec<String>,
    /// Which failures: errors such as ENOSPC, short, delay [default: all that the call can really give]
    #[arg(long, value_name = "NAME,…", value_delimiter = ',', help_heading = CALL_FAULTS_HEADING, value_parser = parse_word)]
    errors: Vec<String>,
    /// What a function returns [default: its usual failure, or -1 and 0]
    #[arg(long, value_name = "VALUE,…", value_delimiter = ',', help_heading = CALL_FAULTS_HEADING, value_parser = parse_word, allow_hyphen_values = true)]
    returns: Vec<String>,
    /// How long a delayed call takes [default: 10s, or 100ms in timed mode]
    #[arg(long, value_name = "TIME", help_heading = CALL_FAULTS_HEADING, value_parser = humantime::parse_duration)]
    delay: Option<Duration>,
    /// Fail the dynamic loader's own calls too
    #[arg(long, help_heading = CALL_FAULTS_HEADING)]
    loader: bool,

    /// Files left out of the results; repeatable
    #[arg(long, value_name = "GLOB", help_heading = "Judging")]
    ignore: Vec<String>,
    /// Text left out of the results; repeatable
    #[arg(long, value_name = "REGEX", help_heading = "Judging", allow_hyphen_values = true)]
    mask: Vec<String>,
    /// The relative error allowed in printed numbers, such as 1e-9
    #[arg(long, value_name = "ERROR", help_heading = "Judging", value_parser = parse_share)]
    tolerance: Option<f64>,
    /// A shell command that judges results in place of the comparison: exit 0 for right, 1 for wrong
    #[arg(long, value_name = "COMMAND", help_heading = "Judging", conflicts_with_all = ["ignore", "mask", "tolerance"])]
    check: Option<String>,
    /// A budget by the wall clock in place of the one in instructions, such as 30s
    #[arg(long, value_name = "TIME", help_heading = "Judging", value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// How long the golden run may take [default: 30s, or --timeout]
    #[arg(long, value_name = "TIME", help_heading = "Judging", value_parser = humantime::parse_duration)]
    golden_timeout: Option<Duration>,
    /// Give every fault a run of its own from start to end; the rows are the same
    #[arg(long, help_heading = "Judging")]
    no_shortcuts: bool,
    /// Count each latency in full, and not just up to 100,000 instructions; slower
    #[arg(long, help_heading = "Judging")]
    full_latency: bool,
    /// Count by single steps, thousands of times slower, to check the instruction clock
    #[arg(long, hide = true)]
    single_step: bool,

    /// The program and its arguments, after --
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

const BIT_FAULTS_HEADING: &str = "Bit faults";
const CALL_FAULTS_HEADING: &str = "Faults of calls";
const PERSISTENCES: [(&str, FaultPersistence); 3] = [
    ("transient", FaultPersistence::Transient),
    ("intermittent", FaultPersistence::Intermittent),
    ("permanent", FaultPersistence::Permanent),
];

fn choice_parser<T: Copy + Send + Sync + 'static, const N: usize>(
    choices: [(&'static str, T); N],
) -> impl TypedValueParser<Value = T> {
    let find =
        move |given: String| choices.iter().find(|(name, _)| *name == given).map(|&(_, value)| value).ok_or("unknown");
    PossibleValuesParser::new(choices.map(|(name, _)| name)).try_map(find)
}

fn parse_weighted_model(text: &str) -> Result<(FaultModelName, u32), String> {
    let (name, weight) = text.split_once([':', '=']).unwrap_or((text, "1"));
    let model = FaultModelName::SELECTABLE.into_iter().find(|model| model.name() == name.trim());
    let model =
        model.ok_or(format!("the models are {}", FaultModelName::SELECTABLE.map(FaultModelName::name).join(", ")))?;
    Ok((model, weight.trim().parse().ok().filter(|&weight| weight > 0).ok_or("a weight is a whole number from 1")?))
}

fn parse_word(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|word| !word.is_empty()).ok_or("it is empty")
}

fn parse_whole_number(text: &str) -> Result<u64, String> {
    text.replace([',', '_'], "").parse().map_err(|_| "give a whole number, such as 1000".into())
}

fn parse_share(text: &str) -> Result<f64, String> {
    let share = input::parse_fraction(text).filter(|share| (0.0..1.0).contains(share));
    share.ok_or("give a share below 1, such as 1% or 0.01".into())
}

fn parse_margin(text: &str) -> Result<f64, String> {
    parse_share(text)
        .ok()
        .filter(|&share| share >= 1e-4)
        .ok_or("give a share from 0.01% to below 100%, such as 1%".into())
}

impl CampaignArgs {
    pub fn golden_timeout(&self) -> Duration {
        self.golden_timeout.or(self.timeout).unwrap_or(Duration::from_secs(30))
    }

    /// For a program whose files are not on this machine.
    pub fn to_image_spec(&mut self) -> Result<CampaignSpec> {
        let stdin = self.stdin.take().map(SerializableOsString::new);
        Ok(CampaignSpec { stdin, ..self.to_spec()? })
    }

    pub fn to_spec(&self) -> Result<CampaignSpec> {
        let mut models = self.model.clone();
        models.sort();
        models.dedup();
        ensure!(models.is_sorted_by(|one, other| one.0 < other.0), "--model gives one model two weights");
        if models.is_empty() {
            models.push((if self.faults.is_some() { FaultModelName::List } else { FaultModelName::Reg }, 1));
        }
        Ok(CampaignSpec {
            command: self.command.iter().map(SerializableOsString::new).collect(),
            directory: SerializableOsString::new(std::env::current_dir().context("the working directory is gone")?),
            stdin: self.stdin.as_deref().map(program::find_input).transpose()?.map(SerializableOsString::new),
            variables: Default::default(),
            models,
            faults: self.count.or(self.margin.map(results::faults_for_margin)),
            seed: self.seed,
            scope: self.scope.clone(),
            persistence: self.persistence,
            resources: self.resources.clone(),
            bits: BitFaultOptions {
                regions: self.region.clone(),
                program_counter: self.pc,
                pins: self.pins.clone(),
                count: self.bits,
                stuck_at: self.stuck_at,
                per_run: self.per_run,
                every: self.every,
                list: self.faults.as_deref().map_or(Ok(Vec::new()), models::read_fault_list)?,
            },
            calls: CallFaultOptions {
                names: self.calls.clone(),
                paths: self.path.clone(),
                errors: self.errors.clone(),
                returns: self.returns.clone(),
                loader: self.loader,
                delay: self.delay,
            },
            comparison: OutputComparisonOptions {
                ignore: self.ignore.clone(),
                masks: self.mask.clone(),
                tolerance: self.tolerance,
                check: self.check.clone(),
            },
            timeout: self.timeout,
            timed: self.timed,
            shortcuts: !self.no_shortcuts,
            full_latency: self.full_latency,
            single_step: self.single_step,
            cpu: self.cpu,
        })
    }
}
