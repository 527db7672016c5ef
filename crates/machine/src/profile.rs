//! Profiles a machine in runs without a fault: its correct output, its duration, and the places that faults can hit.

use crate::fault::{GuestSymbolicAddress, MachineFaultAction};
use crate::gdb::{GdbRegisterDescription, ProcessorDescription};
use crate::outcome::{ConsoleOutcomeJudge, MachineRunTermination, differences};
use crate::run::{MachineRun, MachineRunStopReason};
use crate::spec::{MachineFaultModel, parse_address_range};
use crate::target::TargetMachine;
use crate::thumb;
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;
use translator::{CodeMutation, InstructionCoverage};

/// The output and duration of a machine's golden runs, which are its runs without any fault.
pub struct MachineGoldenProfile {
    /// The console output, in the form in which outputs are compared.
    pub output: String,
    /// The duration of the fastest golden run, over which the times of faults are spread.
    pub shortest_time: Duration,
    /// The duration of the slowest golden run, from which the hang limit is derived.
    pub longest_time: Duration,
    /// The numbers of the disk blocks that the first golden run read or wrote.
    pub used_blocks: Vec<u64>,
}

/// The registers, memory and instructions of a machine from which its faults are drawn.
#[derive(Default)]
pub struct MachineFaultTargets {
    pub registers: Vec<GdbRegisterDescription>,
    pub regions: Vec<MachineMemoryTarget>,
    /// The executed instructions of the functions that `in` names.
    pub sites: Vec<GuestSymbolicAddress>,
    pub mutants: Vec<MachineMutationCandidate>,
}

/// A range of a machine's memory in which bits may be flipped.
pub struct MachineMemoryTarget {
    pub start: GuestSymbolicAddress,
    pub size: u64,
}

/// One possible mutation of one instruction in a machine's code.
pub struct MachineMutationCandidate {
    pub site: GuestSymbolicAddress,
    pub action: MachineFaultAction,
}

/// A function that `in` names, with the instructions that a golden run has executed in it.
struct ProfiledGuestFunction<'a> {
    name: &'a str,
    range: Range<u64>,
    /// The machine code, which is read when the function is first called.
    code: Vec<u8>,
    executed_offsets: BTreeSet<u64>,
}

/// Fails unless a run without a fault has finished, and has printed nothing that looks like a crash or an error.
fn ensure_success(run: &MachineRun, termination: &MachineRunTermination, judge: &ConsoleOutcomeJudge) -> Result<()> {
    let console = &run.session.console;
    let problem = match (termination, judge.crash_or_error_line(&console.text)) {
        (_, Some(line)) => format!("prints {line:.200?}, which crash or detected matches"),
        (MachineRunTermination::Finished, _) => return Ok(()),
        (MachineRunTermination::Crashed(crash), _) => format!("ends before it prints end: {crash}"),
        (MachineRunTermination::TimedOut(limit), _) => format!(
            "does not print end within {limit:?}; if it did so before start took effect, have it wait for input"
        ),
        (MachineRunTermination::SilentAfterError, _) => "falls silent".into(),
    };
    bail!("even without a fault the machine {problem}; {}", console.tail())
}

impl MachineGoldenProfile {
    /// Makes two golden runs, and fails unless they print the same.
    pub fn record(target: &TargetMachine, judge: &ConsoleOutcomeJudge) -> Result<Self> {
        let first = Self::record_one_run(target, judge)?;
        let second = Self::record_one_run(target, judge)?;
        if let Some(difference) = differences(&first.output, &second.output).next() {
            bail!("two runs without a fault differ: {difference}; leave that out with mask");
        }
        Ok(Self {
            shortest_time: first.shortest_time.min(second.shortest_time),
            longest_time: first.longest_time.max(second.longest_time),
            ..first
        })
    }

    fn record_one_run(target: &TargetMachine, judge: &ConsoleOutcomeJudge) -> Result<Self> {
        let mut run = MachineRun::start(target, judge, target.golden_timeout())?;
        let termination = run.finish()?;
        ensure_success(&run, &termination, judge)?;
        let used_blocks = run.session.disk.iter().flat_map(|disk| disk.state().used_blocks.clone()).collect();
        Ok(Self {
            output: judge.comparable_output(&run.session.console.text),
            shortest_time: run.last_output_time,
            longest_time: run.last_output_time,
            used_blocks,
        })
    }
}

/// Finds a guest's RAM in the output of QEMU's `info mtree -f`. Memory that is mapped at several addresses counts once.
fn parse_ram_ranges(listing: &str) -> Vec<Range<u64>> {
    let view = listing.split("FlatView").find(|view| view.contains("AS \"memory\"")).unwrap_or_default();
    let mut seen = BTreeSet::new();
    let ram = |line: &str| {
        let (addresses, rest) = line.trim().split_once(" (")?;
        let name = rest.split_once(", ram): ")?.1;
        let (first, last) = addresses.split_once('-')?;
        let range = u64::from_str_radix(first, 16).ok()?..u64::from_str_radix(last, 16).ok()? + 1;
        seen.insert(name.to_owned()).then_some(range)
    };
    view.lines().filter_map(ram).collect()
}

/// Returns the offsets of a function's instructions, or only the first if the architecture cannot be decoded.
fn instruction_offsets(code: &[u8], processor: &ProcessorDescription) -> Vec<u64> {
    if processor.is_x86_64() {
        InstructionCoverage::from_code(code, 0).executed.into_keys().collect()
    } else if processor.is_thumb() {
        thumb::split_instructions(code).into_iter().map(|instruction| instruction.offset as u64).collect()
    } else {
        vec![0]
    }
}

impl ProfiledGuestFunction<'_> {
    fn site(&self, offset: u64) -> GuestSymbolicAddress {
        GuestSymbolicAddress { symbol: Some(self.name.into()), offset }
    }

    fn mutant(&self, offset: u64, mutation: CodeMutation) -> MachineMutationCandidate {
        let action = MachineFaultAction::Mutant {
            kind: mutation.kind.into(),
            odc: mutation.odc_type.into(),
            change: mutation.change,
            old: self.code[offset as usize..][..mutation.bytes.len()].into(),
            new: mutation.bytes,
        };
        MachineMutationCandidate { site: self.site(offset), action }
    }

    fn thumb_mutants(&self) -> Vec<MachineMutationCandidate> {
        let instructions = thumb::split_instructions(&self.code).into_iter();
        let mut executed: BTreeMap<_, _> =
            instructions.map(|instruction| (instruction.offset as u64, instruction.halfwords)).collect();
        executed.retain(|offset, _| self.executed_offsets.contains(offset));
        let mut mutants = Vec::new();
        for (&offset, halfwords) in &executed {
            let next = executed.get(&(offset + 2 * halfwords.len() as u64)).map(Vec::as_slice);
            mutants.extend(thumb::mutations(halfwords, next).into_iter().map(|mutation| self.mutant(offset, mutation)));
        }
        mutants
    }

    fn x86_mutants(&self) -> Vec<MachineMutationCandidate> {
        let mut coverage = InstructionCoverage::from_code(&self.code, 0);
        coverage.executed.retain(|offset, _| self.executed_offsets.contains(offset));
        let mut mutants = Vec::new();
        for (&offset, executed) in &coverage.executed {
            for mutation in coverage.mutations(executed) {
                let change = format!("`{}` {}", executed.instruction, mutation.change);
                mutants.push(self.mutant(offset, CodeMutation { change, ..mutation }));
            }
        }
        mutants
    }
}

impl MachineMemoryTarget {
    fn physical(range: Range<u64>) -> Self {
        Self { start: GuestSymbolicAddress { symbol: None, offset: range.start }, size: range.end - range.start }
    }

    /// Resolves an entry of the `region` key, which is a range of physical addresses or a symbol.
    fn resolve(name: &str, target: &TargetMachine) -> Result<Self> {
        if let Some(range) = parse_address_range(name) {
            return Ok(Self::physical(range));
        }
        let range = target.symbols.range_of(name)?;
        Ok(Self { start: GuestSymbolicAddress { symbol: Some(name.into()), offset: 0 }, size: range.end - range.start })
    }
}

impl MachineFaultTargets {
    /// Finds what the campaign's faults can hit. If `in` is given, this takes one more run without a fault.
    pub fn discover(target: &TargetMachine, judge: &ConsoleOutcomeJudge) -> Result<Self> {
        let config = &target.config;
        let mut run = MachineRun::start(target, judge, target.golden_timeout())?;
        let processor = run.session.gdb.processor.clone();
        let registers = if config.registers.is_empty() {
            processor.general_registers()
        } else {
            config.registers.iter().map(|name| processor.find_register(name).cloned()).collect::<Result<_>>()?
        };
        let regions = config.region.iter().map(|name| MachineMemoryTarget::resolve(name, target));
        let mut regions = regions.collect::<Result<Vec<_>>>().context("region")?;
        if regions.is_empty() && config.has_model(MachineFaultModel::Mem) {
            let listing = run.session.gdb.monitor("info mtree -f")?;
            regions.extend(parse_ram_ranges(&listing).into_iter().map(MachineMemoryTarget::physical));
            ensure!(!regions.is_empty(), "QEMU does not say where the guest's RAM is; give region");
        }
        let mutates = config.has_model(MachineFaultModel::Mutate);
        ensure!(
            !mutates || processor.is_x86_64() || processor.is_thumb(),
            "mutate is for x86-64 and Cortex-M, and this is {}",
            processor.architecture
        );
        let mut targets = Self { registers, regions, ..Self::default() };
        if config.scope.is_empty() {
            return Ok(targets);
        }
        for function in trace_functions(&mut run, target, judge)? {
            ensure!(
                !function.executed_offsets.is_empty(),
                "in: the golden run never calls {}; do the symbols fit this boot (nokaslr)?",
                function.name
            );
            targets.sites.extend(function.executed_offsets.iter().map(|&offset| function.site(offset)));
            if mutates {
                let mutants = if processor.is_thumb() { function.thumb_mutants() } else { function.x86_mutants() };
                targets.mutants.extend(mutants);
            }
        }
        Ok(targets)
    }
}

/// Runs the machine to its end, and records which instructions of the functions that `in` names are executed.
///
/// When a function is first called, each of its instructions gets a breakpoint, which is removed at its first hit. A
/// board has too few breakpoints for that, so there all instructions count as executed. A fault at one that is not ends
/// up as not injected.
fn trace_functions<'a>(
    run: &mut MachineRun,
    target: &'a TargetMachine,
    judge: &ConsoleOutcomeJudge,
) -> Result<Vec<ProfiledGuestFunction<'a>>> {
    let mut functions = Vec::new();
    for name in target.config.scope.iter() {
        let range = target.symbols.range_of(name).context("in")?;
        run.session.gdb.set_breakpoint(range.start)?;
        functions.push(ProfiledGuestFunction { name, range, code: Vec::new(), executed_offsets: BTreeSet::new() });
    }
    let termination = loop {
        let address = match run.run_until(None)? {
            MachineRunStopReason::Breakpoint(address) => address,
            MachineRunStopReason::Ended(termination) => break termination,
            MachineRunStopReason::TimeReached => continue,
        };
        let function = functions.iter_mut().find(|function| function.range.contains(&address));
        let ProfiledGuestFunction { name, range, code, executed_offsets } =
            function.with_context(|| format!("the machine halted at {address:#x}"))?;
        let gdb = &mut run.session.gdb;
        gdb.clear_breakpoint(address)?;
        if executed_offsets.is_empty() {
            let memory = gdb.read_memory(range.start, (range.end - range.start) as usize)?;
            *code = memory.with_context(|| format!("cannot read the code of {name}"))?;
            for offset in instruction_offsets(code, &gdb.processor).into_iter().skip(1) {
                if target.is_guest() {
                    gdb.set_breakpoint(range.start + offset)?;
                } else {
                    executed_offsets.insert(offset);
                }
            }
        }
        executed_offsets.insert(address - range.start);
    };
    ensure_success(run, &termination, judge)?;
    Ok(functions)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ram_of_the_main_address_space_is_found_and_an_alias_is_not() {
        let listing =
            "FlatView #0\n AS \"I/O\", root: io\n  0-7 (prio 0, ram): other\nFlatView #1\n AS \"memory\", root: system
  0000000000000000-00000000000bffff (prio 0, ram): pc.ram
  00000000000c0000-00000000000dffff (prio 1, rom): pc.rom
  0000000000100000-0000000007ffffff (prio 0, ram): pc.ram @0000000000100000
  0000000010000000-00000000100bffff (prio 0, ram): pc.ram";
        assert_eq!(parse_ram_ranges(listing), [0..0xc0000, 0x10_0000..0x800_0000]);
    }
}
