//! The `[machine]` table of an experiment file. The comments on its keys are shown to users, through the JSON Schema.

use anyhow::Result;
use regex::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, StringList};
use spec::{ConfigKeyValidationError, ExperimentSource, ValidationResult};
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use strum::{IntoStaticStr, VariantArray};

const MAX_FAULTS: u64 = 1_000_000;
/// The QEMU options that would let a guest change a file on the host, or take the guest out of faultload's control.
#[rustfmt::skip]
const FORBIDDEN_QEMU_OPTIONS: [&str; 22] = [
    "drive", "blockdev", "hda", "hdb", "hdc", "hdd", "fda", "fdb", "sd", "pflash", "mtdblock", "virtfs", "fsdev", "mem-path",
    "serial", "nographic", "gdb", "s", "incoming", "loadvm", "daemonize", "snapshot",
];

/// The kinds of fault that can be injected into a whole machine. The numbers select each model's random streams, so
/// changing one changes the faults that a seed gives.
#[derive(Clone, Copy, PartialEq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum MachineFaultModel {
    /// Bit flips in registers.
    Reg = 0,
    /// Bit flips in memory.
    Mem = 1,
    /// Programming mistakes, emulated by changing machine code.
    Mutate = 2,
    /// Bad blocks on the disk.
    Disk = 3,
}

impl MachineFaultModel {
    fn name(self) -> &'static str {
        self.into()
    }
}

/// A fault injection campaign on a whole machine, which is a QEMU guest or a hardware board. It is used instead of
/// nodes.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MachineCampaignConfig {
    /// The QEMU command, as a list of words. faultload adds the options for the serial port, the debugger and the disk.
    #[serde(default)]
    pub qemu: Vec<String>,
    /// A raw image that the guest gets as its disk. The file is never written to.
    pub disk: Option<PathBuf>,
    /// The interface by which the disk is attached, as in QEMU's -drive if=. The default is "virtio".
    pub disk_interface: Option<String>,
    /// The HOST:PORT of a board's debug server, such as OpenOCD's "localhost:3333". It is used instead of qemu.
    pub gdb: Option<String>,
    /// The board's console, which is a device such as "/dev/ttyACM0" or a HOST:PORT.
    pub serial: Option<String>,
    /// The baud rate of the board's serial device. The default is 115200.
    pub baud: Option<u32>,
    /// The debug server's commands that reset the board and leave it halted. The default is "reset halt".
    #[serde(default)]
    pub reset: StringList,
    /// The files with the machine's symbols: ELF files, or lists in the format of System.map and /proc/kallsyms. Lines
    /// in that format that the machine prints before `start` are used too.
    #[serde(default)]
    pub symbols: StringList,
    /// A regular expression for the console. Each run begins at the point where the machine has printed a match.
    pub start: Option<String>,
    /// The function at which each run begins.
    pub start_at: Option<String>,
    /// The text that is typed on the console at the beginning of each run.
    pub input: Option<String>,
    /// A regular expression for the last output of a run. The run has finished when the console matches it.
    pub end: String,
    /// Regular expressions for console output that shows a crash, the most severe first. The default ones are for
    /// Linux.
    pub crash: Option<StringList>,
    /// The functions that the machine reaches only when it has crashed, such as "HardFault_Handler".
    #[serde(default)]
    pub crash_at: StringList,
    /// Regular expressions for console output that reports an error. The default ones match Linux's I/O errors.
    pub detected: Option<StringList>,
    /// Regular expressions for text that is left out when outputs are compared. Kernel messages are always left out.
    #[serde(default)]
    pub mask: StringList,
    /// The time after the fault at which a run counts as a hang. The default is four times the golden run, plus 2s.
    pub timeout: Option<ConfigDuration>,
    /// The time limit for booting to the start of a run, and for the golden run. The default is 2m.
    pub golden_timeout: Option<ConfigDuration>,
    /// The fault models: any of reg, mem, mutate and disk. The default is reg.
    #[serde(default)]
    pub model: StringList,
    /// The number of faults of each model. The default is 100, and for mutate every possible mutation.
    pub n: Option<u64>,
    /// The number of guests that run in parallel. The default is one for each core.
    pub j: Option<usize>,
    /// The functions in which faults are injected. Each fault is injected at a breakpoint on one of their instructions.
    #[serde(default, rename = "in")]
    pub scope: StringList,
    /// Which execution of the breakpoint's instruction triggers the fault. The default is 1, the first.
    pub hit: Option<u32>,
    /// The time into the run at which each fault is injected, or its breakpoint is set. The default is a random time,
    /// or the start of the run for a bad block or if `in` is given.
    pub at: Option<ConfigDuration>,
    /// The registers in which the reg model flips bits. The default is the general-purpose registers.
    #[serde(default)]
    pub registers: StringList,
    /// The memory in which the mem model flips bits: symbols, or ranges of physical addresses such as
    /// "0x20000000..0x20001000". The default is all of a guest's RAM.
    #[serde(default)]
    pub region: StringList,
    /// The number of bits that each fault flips in one register or byte. The default is 1.
    pub bits: Option<u32>,
}

/// A validated `[machine]` table with its variables expanded, together with the campaign's seed and directory.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct MachineCampaignSpec {
    #[serde(rename = "keys")]
    pub(crate) config: MachineCampaignConfig,
    /// The directory that the table's paths are relative to.
    pub(crate) directory: PathBuf,
    pub seed: u64,
}

/// Returns the JSON Schema of the `[machine]` table.
pub fn schema() -> serde_json::Value {
    let settings = schemars::generate::SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().subschema_for::<MachineCampaignConfig>().to_value()
}

/// Compiles a regular expression for the console, in which `^` and `$` match at every line.
pub fn compile_pattern(text: &str) -> Result<Regex> {
    let built = RegexBuilder::new(text).multi_line(true).build();
    built.map_err(|error| anyhow::anyhow!("this is no regular expression: {}", input::regex_error_reason(&error)))
}

/// Parses a hexadecimal address such as `0x2000_0000`.
pub fn parse_address(text: &str) -> Option<u64> {
    u64::from_str_radix(&text.trim().strip_prefix("0x")?.replace('_', ""), 16).ok()
}

/// Parses a non-empty range of addresses such as `0x1000..0x2000`.
pub fn parse_address_range(text: &str) -> Option<Range<u64>> {
    let (start, end) = text.split_once("..")?;
    Some(parse_address(start)?..parse_address(end)?).filter(|range| !range.is_empty())
}

impl MachineCampaignSpec {
    /// Reads the `[machine]` table of an experiment file in `directory`, with the variables of one variant. It reports
    /// every mistake that can be found without starting the machine.
    pub fn read(
        source: &ExperimentSource,
        directory: &Path,
        vars: &BTreeMap<String, String>,
        seed: u64,
    ) -> Result<Self> {
        #[derive(Deserialize)]
        struct MachineExperimentFile {
            machine: MachineCampaignConfig,
        }
        let MachineExperimentFile { machine: config } = source.deserialize(vars)?;
        config.validate().map_err(|error| source.locate_error(error))?;
        Ok(Self { config, directory: directory.into(), seed })
    }
}

/// Builds the error for a key of the `[machine]` table. The empty key stands for the table itself.
fn error_at(key: &str, message: impl Into<String>) -> ConfigKeyValidationError {
    ConfigKeyValidationError { key: format!("machine/{key}"), message: message.into() }
}

fn require(condition: bool, key: &str, message: impl Into<String>) -> ValidationResult {
    if condition { Ok(()) } else { Err(error_at(key, message)) }
}

impl MachineCampaignConfig {
    /// Returns the campaign's fault models, in the order in which their faults are numbered.
    pub fn models(&self) -> Vec<MachineFaultModel> {
        MachineFaultModel::VARIANTS.iter().copied().filter(|&model| self.has_model(model)).collect()
    }

    pub fn has_model(&self, model: MachineFaultModel) -> bool {
        if self.model.is_empty() {
            return model == MachineFaultModel::Reg;
        }
        self.model.iter().any(|name| name == model.name())
    }

    fn is_guest(&self) -> bool {
        !self.qemu.is_empty()
    }

    fn validate(&self) -> ValidationResult {
        self.validate_target()?;
        self.validate_qemu_options()?;
        self.validate_faults()?;
        require(self.timeout.is_none_or(|time| !time.0.is_zero()), "timeout", "every run would be a hang")?;
        self.validate_patterns()
    }

    /// Checks that the keys describe either a guest or a board.
    fn validate_target(&self) -> ValidationResult {
        let is_guest = self.is_guest();
        require(
            is_guest != self.gdb.is_some(),
            "",
            "[machine] needs either qemu, a list of words, or gdb for a board",
        )?;
        require(
            is_guest != self.serial.is_some(),
            "serial",
            "serial goes with gdb: a board needs it, and a guest gets its own",
        )?;
        require(!is_guest || (self.reset.is_empty() && self.baud.is_none()), "", "reset and baud are for a board")?;
        require(is_guest || self.disk.is_none(), "disk", "only a guest under qemu can be given a disk")?;
        require(self.j.is_none_or(|j| j == 1 || (is_guest && j > 1)), "j", "j is from 1, and there is only one board")
    }

    fn validate_qemu_options(&self) -> ValidationResult {
        for (index, word) in self.qemu.iter().enumerate() {
            let is_forbidden = word.starts_with('-') && FORBIDDEN_QEMU_OPTIONS.contains(&word.trim_start_matches('-'));
            let value = self.qemu.get(index + 1).map_or("", String::as_str);
            let is_read_only = value.split(',').any(|setting| setting == "readonly=on" || setting == "read-only=on");
            let message = format!(
                "leave out {word}: the console and the debugger's port are added, and a disk is given as disk = \"FILE\" or with readonly=on"
            );
            require(!is_forbidden || is_read_only, "qemu", message)?;
        }
        // The interface is pasted into QEMU's -drive option, where anything but a word could add further settings.
        let is_word = |text: &String| text.chars().all(|letter| letter.is_ascii_lowercase());
        require(self.disk_interface.as_ref().is_none_or(is_word), "disk_interface", "this is one word, such as ide")
    }

    /// Checks the fault models and the keys that configure them.
    fn validate_faults(&self) -> ValidationResult {
        use MachineFaultModel::{Disk, Mem, Mutate, Reg};
        let is_model = |name: &String| MachineFaultModel::VARIANTS.iter().any(|model| model.name() == name);
        require(self.model.iter().all(is_model), "model", "a machine's models are reg, mem, mutate and disk")?;
        require(!self.has_model(Mutate) || !self.scope.is_empty(), "model", "mutate needs in, the function to mutate")?;
        require(!self.has_model(Disk) || self.disk.is_some(), "model", "bad blocks need disk, a raw image")?;
        let knows_memory = self.is_guest() || !self.region.is_empty();
        require(!self.has_model(Mem) || knows_memory, "model", "on a board, mem needs region")?;
        require(self.has_model(Mem) || self.region.is_empty(), "region", "region is for the model mem")?;
        require(self.has_model(Reg) || self.registers.is_empty(), "registers", "registers is for the model reg")?;
        let is_symbol = |text: &str| !text.contains("..") && parse_address(text).is_none();
        let is_region = |text: &String| parse_address_range(text).is_some() || is_symbol(text);
        require(self.region.iter().all(is_region), "region", "write addresses as in \"0x20000000..0x20001000\"")?;
        require(self.n.is_none_or(|n| (1..=MAX_FAULTS).contains(&n)), "n", "n is from 1 to a million")?;
        require(self.bits.is_none_or(|bits| (1..=8).contains(&bits)), "bits", "bits is from 1 to 8")?;
        require(self.hit.is_none_or(|hit| hit > 0 && !self.scope.is_empty()), "hit", "hit is from 1, and needs in")
    }

    fn validate_patterns(&self) -> ValidationResult {
        for (key, patterns) in [
            ("start", self.start.as_slice()),
            ("end", std::slice::from_ref(&self.end)),
            ("crash", self.crash.as_deref().unwrap_or_default()),
            ("detected", self.detected.as_deref().unwrap_or_default()),
            ("mask", &*self.mask),
        ] {
            for pattern in patterns {
                let compiled = compile_pattern(pattern).map_err(|error| error_at(key, error.to_string()))?;
                require(key == "mask" || !compiled.is_match(""), key, "this would match before anything is printed")?;
            }
        }
        Ok(())
    }
}
