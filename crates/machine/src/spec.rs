//! The `[machine]` table of an experiment file. These comments are also what editors show.

use anyhow::{Context, Result};
use experiment::{ExperimentFile, ExperimentVariant};
use regex::{Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, StringList};
use std::ops::Range;
use std::path::PathBuf;

const MAX_FAULTS: u64 = 1_000_000;
/// With these a guest could change a file, or would be out of the tool's hands.
#[rustfmt::skip]
const FORBIDDEN_QEMU_OPTIONS: [&str; 22] = [
    "drive", "blockdev", "hda", "hdb", "hdc", "hdd", "fda", "fdb", "sd", "pflash", "mtdblock", "virtfs", "fsdev", "mem-path",
    "serial", "nographic", "gdb", "s", "incoming", "loadvm", "daemonize", "snapshot",
];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MachineFaultModel {
    Reg,
    Mem,
    Mutate,
    Disk,
}

impl MachineFaultModel {
    const ALL: [Self; 4] = [Self::Reg, Self::Mem, Self::Mutate, Self::Disk];

    pub fn name(self) -> &'static str {
        ["reg", "mem", "mutate", "disk"][self as usize]
    }
}

/// A campaign on a whole machine, in place of nodes.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct MachineConfig {
    /// QEMU and its options, as a list of words. The serial port, the debugger's and the disk are added.
    #[serde(default)]
    pub qemu: Vec<String>,
    /// A raw image, which the guest gets as its disk. It is never written to.
    pub disk: Option<PathBuf>,
    /// How that is attached, as in QEMU's -drive if=; "virtio" by default.
    pub disk_interface: Option<String>,
    /// In place of qemu: the HOST:PORT of a board's debug server, such as OpenOCD's "localhost:3333".
    pub gdb: Option<String>,
    /// The board's console: a device such as "/dev/ttyACM0", or HOST:PORT.
    pub serial: Option<String>,
    /// Of that device; 115200 by default.
    pub baud: Option<u32>,
    /// The server's commands that bring the board back to its start, halted; "reset halt" by default.
    #[serde(default)]
    pub reset: StringList,
    /// ELF files, or lists as System.map and /proc/kallsyms are. Such lines on the console before `start` count too.
    #[serde(default)]
    pub symbols: StringList,
    /// A regular expression for the console. Each run begins where the machine has printed that.
    pub start: Option<String>,
    /// Each run begins at this function.
    pub start_at: Option<String>,
    /// What is typed on the console as each run begins.
    pub input: Option<String>,
    /// A regular expression for the last that a run prints.
    pub end: String,
    /// Regular expressions for what shows a crash, the gravest first; by default those of Linux.
    pub crash: Option<StringList>,
    /// Functions that are reached only in a crash, such as "HardFault_Handler".
    #[serde(default)]
    pub crash_at: StringList,
    /// Regular expressions for reports of an error; by default Linux's of I/O errors.
    pub detected: Option<StringList>,
    /// Regular expressions for text that is left out of the results, as the kernel's messages are.
    #[serde(default)]
    pub mask: StringList,
    /// After so long a run is a hang; by default four times the golden run and 2s.
    pub timeout: Option<ConfigDuration>,
    /// For coming to the start, and for the golden run; 2m by default.
    pub golden_timeout: Option<ConfigDuration>,
    /// Any of reg (the default), mem, mutate and disk.
    #[serde(default)]
    pub model: StringList,
    /// How many faults of each model; 100 by default, and every site for mutate.
    pub n: Option<u64>,
    /// How many guests at once; one for each core by default.
    pub j: Option<usize>,
    /// Functions. Faults strike at a breakpoint on one of their instructions.
    #[serde(default, rename = "in")]
    pub scope: StringList,
    /// At which execution of that instruction; 1 by default.
    pub hit: Option<u32>,
    /// When faults strike, or their breakpoint is set; by default at a random moment, or with `in` at once.
    pub at: Option<ConfigDuration>,
    /// Which ones reg hits; by default the general ones.
    #[serde(default)]
    pub registers: StringList,
    /// Where mem hits: physical addresses as in "0x20000000..0x20001000", or symbols; by default all of a guest's RAM.
    #[serde(default)]
    pub region: StringList,
    /// How many bits of one register or byte each flip hits; 1 by default.
    pub bits: Option<u32>,
}

/// The table with its variables put in, and where its paths start.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct MachineCampaignSpec {
    keys: serde_json::Value,
    pub(crate) directory: PathBuf,
    pub seed: u64,
}

pub fn schema() -> serde_json::Value {
    let settings = schemars::generate::SchemaSettings::draft07().with(|it| it.inline_subschemas = true);
    settings.into_generator().subschema_for::<MachineConfig>().to_value()
}

pub fn compile_pattern(text: &str) -> Result<Regex> {
    let built = RegexBuilder::new(text).multi_line(true).build();
    built.map_err(|error| anyhow::anyhow!("this is no regular expression: {}", input::regex_error_reason(&error)))
}

pub fn parse_address(text: &str) -> Option<u64> {
    u64::from_str_radix(&text.trim().strip_prefix("0x")?.replace('_', ""), 16).ok()
}

pub fn parse_address_range(text: &str) -> Option<Range<u64>> {
    let (start, end) = text.split_once("..")?;
    Some(parse_address(start)?..parse_address(end)?).filter(|range| !range.is_empty())
}

impl MachineCampaignSpec {
    /// Finds all the mistakes that can be found without the machine.
    pub fn read(file: &ExperimentFile, variant: &ExperimentVariant, seed: u64) -> Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            machine: MachineConfig,
        }
        let Document { machine } = file.deserialize_as(variant)?;
        machine.validate().map_err(|(key, why)| file.error_at_key(&format!("machine/{key}"), why))?;
        let keys = variant.machine().cloned().unwrap_or_default().into();
        Ok(Self { keys, directory: file.directory.clone(), seed })
    }

    pub(crate) fn config(&self) -> Result<MachineConfig> {
        MachineConfig::deserialize(&self.keys).context("cannot read the campaign's [machine]")
    }
}

impl MachineConfig {
    pub fn models(&self) -> Vec<MachineFaultModel> {
        let named =
            MachineFaultModel::ALL.into_iter().filter(|model| self.model.iter().any(|name| name == model.name()));
        if self.model.is_empty() { vec![MachineFaultModel::Reg] } else { named.collect() }
    }

    fn validate(&self) -> Result<(), (&'static str, String)> {
        let require = |holds: bool, key, why: &str| if holds { Ok(()) } else { Err((key, why.to_owned())) };
        let (is_guest, has) = (!self.qemu.is_empty(), |model| self.models().contains(&model));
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
        require(self.j.is_none_or(|j| j == 1 || (is_guest && j > 1)), "j", "j is from 1, and there is only one board")?;
        for (word, next) in self.qemu.iter().zip(self.qemu.iter().skip(1).map(String::as_str).chain([""])) {
            let is_refused =
                word.strip_prefix('-').is_some_and(|it| FORBIDDEN_QEMU_OPTIONS.contains(&it.trim_start_matches('-')));
            let why = format!(
                "leave out {word}: the console and the debugger's port are added, and a disk is given as disk = \"FILE\" or with readonly=on"
            );
            require(
                !is_refused || next.split(',').any(|it| it == "readonly=on" || it == "read-only=on"),
                "qemu",
                &why,
            )?;
        }
        let is_word = |it: &String| it.chars().all(|letter| letter.is_ascii_lowercase());
        require(self.disk_interface.as_ref().is_none_or(is_word), "disk_interface", "this is one word, such as ide")?;
        let is_known = |name: &String| MachineFaultModel::ALL.iter().any(|model| model.name() == name);
        require(self.model.iter().all(is_known), "model", "a machine's models are reg, mem, mutate and disk")?;
        require(
            !has(MachineFaultModel::Mutate) || !self.scope.is_empty(),
            "model",
            "mutate needs in, the function to mutate",
        )?;
        require(!has(MachineFaultModel::Disk) || self.disk.is_some(), "model", "bad blocks need disk, a raw image")?;
        require(
            !has(MachineFaultModel::Mem) || is_guest || !self.region.is_empty(),
            "model",
            "on a board, mem needs region",
        )?;
        require(has(MachineFaultModel::Mem) || self.region.is_empty(), "region", "region is for the model mem")?;
        require(
            has(MachineFaultModel::Reg) || self.registers.is_empty(),
            "registers",
            "registers is for the model reg",
        )?;
        let is_region =
            |it: &String| parse_address_range(it).is_some() || !(it.contains("..") || parse_address(it).is_some());
        require(self.region.iter().all(is_region), "region", "write addresses as in \"0x20000000..0x20001000\"")?;
        require(self.n.is_none_or(|n| (1..=MAX_FAULTS).contains(&n)), "n", "n is from 1 to a million")?;
        require(self.bits.is_none_or(|bits| (1..=8).contains(&bits)), "bits", "bits is from 1 to 8")?;
        require(self.hit.is_none_or(|hit| hit > 0 && !self.scope.is_empty()), "hit", "hit is from 1, and needs in")?;
        require(self.timeout.is_none_or(|time| !time.0.is_zero()), "timeout", "every run would be a hang")?;
        let [crash, detected] = [&self.crash, &self.detected].map(|given| given.as_deref().unwrap_or_default());
        let single = [("start", self.start.as_slice()), ("end", std::slice::from_ref(&self.end))];
        for (key, texts) in single.into_iter().chain([("crash", crash), ("detected", detected), ("mask", &*self.mask)])
        {
            for text in texts {
                let matches_nothing = compile_pattern(text).map_err(|error| (key, error.to_string()))?.is_match("");
                require(!matches_nothing || key == "mask", key, "this would match before anything is printed")?;
            }
        }
        Ok(())
    }
}
