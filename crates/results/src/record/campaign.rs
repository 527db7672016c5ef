//! The data that a fault-injection campaign stores: its metadata, and one record for each injected fault.

use super::crash::CrashStateCall;
use super::interleaving::ShrunkInterleaving;
use serde::{Deserialize, Serialize};
use std::time::Duration;
use strum::{Display, EnumString, IntoStaticStr};

/// How a faulted run ended, compared with the golden (fault-free) run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum InjectionOutcome {
    /// The run had the golden run's exit status and results.
    Correct,
    /// Silent data corruption: the run had the golden run's exit status, but wrong results.
    Silent,
    /// The target noticed an error itself, and stopped or reported it.
    Detected,
    /// A signal killed the program, or the machine crashed.
    Crash,
    /// The run exceeded one of its budgets, or blocked forever.
    Hang,
    /// The fault was never reached, or changed nothing.
    #[default]
    NotInjected,
}

impl InjectionOutcome {
    /// Every outcome, in the order of the `summary` view's columns.
    pub const ALL: [Self; 6] =
        [Self::Correct, Self::Silent, Self::Detected, Self::Crash, Self::Hang, Self::NotInjected];

    /// The outcome's value in the `outcome` column.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How serious a finding is. The most serious sorts first.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, EnumString, IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FindingSeverity {
    /// Wrong or lost data with no sign of trouble, a destroyed file, or a memory error.
    High,
    /// A hang, or wrong data with a warning.
    Medium,
    /// The data is right, and only a leftover temporary file or the like differs.
    Low,
}

impl FindingSeverity {
    /// Every severity, the most serious first.
    pub const ALL: [Self; 3] = [Self::High, Self::Medium, Self::Low];

    /// The severity's value in the `severity` column, and the name of its count in the `summary` view.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The fault model that produced an injection, for programs and for whole machines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum RecordedFaultModelKind {
    /// A bit fault in a register.
    #[default]
    Reg,
    /// A bit fault in data memory.
    Mem,
    /// A bit fault in an instruction's encoding.
    Code,
    /// A fault on a pin of the memory bus.
    Bus,
    /// An instruction that is not executed.
    Skip,
    /// A system call that fails, is cut short or is delayed.
    Syscall,
    /// A corrupted parameter of a system call.
    Param,
    /// A library function that returns an error.
    Call,
    /// A programming mistake, emulated by mutating machine code.
    Mutate,
    /// A limit on a resource such as memory or file descriptors.
    Resource,
    /// An entry of the user's fault list that was not resolved to `reg`, `mem` or `code`.
    List,
    /// A bad block on a machine's disk.
    Disk,
    /// The files as a kill of the program leaves them.
    Kill,
    /// The files as a power loss leaves them.
    #[serde(rename = "power-loss")]
    #[strum(serialize = "power-loss")]
    PowerLoss,
    /// Another interleaving of the threads and processes.
    Schedule,
}

impl RecordedFaultModelKind {
    /// The model's value in the `model` column.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The part of an address space in which a memory fault was injected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum MemoryRegionKind {
    Stack,
    Heap,
    /// The data segments of the program and its libraries.
    Static,
    /// The heap of a Java virtual machine.
    JavaHeap,
    /// A machine's memory, addressed physically.
    Physical,
}

impl MemoryRegionKind {
    /// The region's value in the `region` column.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// How a faulted run was executed to find its outcome. The route depends on the host's load; the outcome does not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FaultedRunStrategy {
    /// A fork of the fault-free run ended soon after the fault.
    #[default]
    Early,
    /// A fork returned to the state of the golden run, so the rest of it was not executed.
    Converged,
    /// A fork was fast-forwarded over the segments that do not touch the corrupted memory.
    Leapt,
    /// A fork ran natively to its end.
    Native,
    /// The native run took too long, and was repeated under the translator, which counts instructions.
    Rerun,
    /// The program ran from its start for this fault alone, without checkpoints.
    Plain,
    /// The target ran from its start for this fault alone, in timed mode.
    Timed,
    /// The state was built from the record of one run.
    Recorded,
}

impl FaultedRunStrategy {
    /// The route's value in the `routes` view.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The instructions, time and memory that the golden (fault-free) run takes.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct GoldenRunCost {
    /// The number of instructions over which faults were spread; `None` in timed mode.
    pub run_length: Option<u64>,
    pub time: Duration,
    /// The peak resident memory in bytes, not counting pages that are backed by files.
    pub memory: u64,
}

/// What is known about one variant of a campaign before its first fault is injected.
pub struct CampaignMetadata {
    pub variant: String,
    /// The target's command line, quoted as a user would type it.
    pub command: String,
    pub seed: u64,
    /// The number of faults that the finished campaign will have.
    pub planned: u64,
    /// The number of instructions in the golden run; `None` in timed mode.
    pub instructions: Option<u64>,
    pub cost: GoldenRunCost,
    /// Whether checkpoints and the other speed-ups are used, which `--no-shortcuts` turns off.
    pub shortcuts: bool,
    /// Whether detection latencies are counted however long they are.
    pub full_latency: bool,
    /// Whether the same command gives the same rows.
    pub repeatable: bool,
    /// Caveats for a reader of the figures, one on each line.
    pub notes: String,
    /// Everything that is needed to resume or replay the campaign, as a JSON object. Of its keys this crate reads only
    /// `shard`, which is absent or null unless the campaign is one shard of a larger one.
    pub manifest: String,
}

/// One injected fault and the outcome of its run: a row of the `injections` view.
///
/// If a run has several faults, the fields that say where a fault was injected describe the first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InjectionRecord {
    /// The fault's number within its variant, from 1.
    pub id: u64,
    pub model: RecordedFaultModelKind,
    /// A description of the fault for people. Programs read the typed fields instead.
    pub fault: String,
    /// The number of instructions that had been executed before the faulted one.
    pub instruction: Option<u64>,
    /// The program or library that contains the faulted instruction.
    pub object: Option<String>,
    /// The faulted instruction's address within its object, as a disassembler shows it.
    pub address: Option<u64>,
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub outcome: InjectionOutcome,
    /// Whether the run wrote wrong output before it stopped.
    pub leaked: bool,
    /// Whether the run lost a file that existed before it.
    pub damaged: bool,
    /// The number of instructions from the fault until the run crashed or stopped itself.
    pub latency: Option<u64>,
    /// The name of the first check of the guard library that reported an error.
    pub mechanism: Option<String>,
    /// A description for people of the exit status, signal or budget that ended the run.
    pub ending: Option<String>,
    /// The end of a program's standard error, or a machine's kernel messages.
    pub stderr: Option<String>,
    pub route: FaultedRunStrategy,
    /// The kind of fault within its model, such as an errno, a bus pin or a type of programming mistake.
    pub kind: Option<String>,
    /// The type of an emulated programming mistake in the Orthogonal Defect Classification.
    pub odc: Option<String>,
    /// The name of the faulted system call or function.
    pub call: Option<String>,
    /// The file on which the faulted call operated.
    pub path: Option<String>,
    /// The callers of the faulted call, one on each line.
    pub backtrace: Option<String>,
    /// The limit that was put on a resource: bytes, cores or a count.
    pub level: Option<f64>,
    /// How the results differ from the golden run's, if that makes the run a finding.
    pub difference: Option<String>,
    /// Whether the fault counts as not injected because it changed nothing, like a bit stuck at the value that it had.
    pub no_effect: bool,
    /// The lower-case name of the corrupted register.
    pub register: Option<String>,
    /// The lowest corrupted bit, counted within the register, memory byte, instruction, bus or parameter.
    pub bit: Option<u32>,
    /// The run-time address of the memory byte that holds the lowest corrupted bit.
    pub memory_address: Option<u64>,
    /// The symbol that contains the corrupted memory byte.
    pub variable: Option<String>,
    /// The mnemonic of the faulted instruction before the fault, without prefixes such as `rep` and `lock`.
    pub opcode: Option<String>,
    /// The faulted thread, numbered from 1 in order of creation. On a machine this is the core, also from 1.
    pub thread: Option<u32>,
    /// The name of the signal that killed the program, such as `SIGSEGV`.
    pub signal: Option<String>,
    /// The program's exit status, if it exited.
    pub exit_status: Option<u8>,
    /// The part of the address space that contains the corrupted memory byte.
    pub region: Option<MemoryRegionKind>,
    /// The offset of the corrupted memory byte within its variable.
    pub variable_offset: Option<u64>,
    /// The seconds from the start of the run to a fault that is triggered by time.
    pub time_s: Option<f64>,
    /// What caught a crash, such as `SIGSEGV (unmapped address)` or `Kernel panic`. Reports group crashes by it.
    pub cause: Option<String>,
    /// A feature that the faulted run asked for and exact mode refused, such as System V IPC.
    pub denied: Option<String>,
    /// The limit that was put on a resource, with its unit, such as `4.0 KiB` or `25% of a core`.
    pub level_text: Option<String>,
    /// The place in the program that is responsible for a faulted call. Faults with the same site are one finding. It
    /// holds no line number or address, so it stays the same when unrelated code moves.
    pub site: Option<String>,
    /// How serious the run is as a finding, or `None` if it is no finding.
    pub severity: Option<FindingSeverity>,
    /// Whether the fault also failed later calls from other sites, so that the harm may have been done at one of those.
    pub spreads: bool,
    /// The first file that a `damaged` run lost after a failed call.
    pub lost_file: Option<String>,
    /// The largest difference between a number in the outputs and the golden one, if nothing but numbers differs.
    pub absolute_error: Option<f64>,
    /// The largest such difference as a share of the golden number.
    pub relative_error: Option<f64>,
    /// How many numbers in the outputs differ from the golden ones, if nothing but numbers does.
    pub wrong_numbers: Option<u64>,
    /// The file systems on which a power loss can leave the state, as in `ext4, xfs`.
    pub file_systems: Option<String>,
    /// The calls around a crash state that is a finding, with what has become of each.
    pub calls: Option<Vec<CrashStateCall>>,
    /// The faulted process, numbered from 1 in order of creation.
    pub process: Option<u32>,
    /// The file name of that process's executable at the time of the fault.
    pub program: Option<String>,
    /// The shrunk form of a failing schedule. The example of each finding has it, and other rows may.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub interleaving: Option<ShrunkInterleaving>,
}

/// The result of replaying one injection, with the details that only a replay collects.
#[derive(Serialize)]
pub struct ReplayResult {
    #[serde(flatten)]
    pub row: InjectionRecord,
    /// The number of instructions from the fault to the end of the run.
    pub instructions_after: Option<u64>,
    /// How the error propagated: the first points at which the run diverged from the golden run.
    pub spread: Vec<GoldenRunDivergence>,
    /// Each way in which the run's results differ from the golden run's.
    pub differences: Vec<String>,
    /// The directory to which the files of a crash state have been written.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state_directory: Option<String>,
}

/// The first store, or the first branch, in which a faulted run differs from the golden run.
#[derive(Serialize)]
pub struct GoldenRunDivergence {
    /// Whether the runs diverge in a store or in a branch.
    pub kind: String,
    /// The number of instructions from the fault to the divergence.
    pub instructions_after: u64,
    /// The function and source line at which the runs diverge.
    pub place: String,
    /// A description of the difference between the runs.
    pub what: String,
}
