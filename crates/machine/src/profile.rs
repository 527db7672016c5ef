//! Runs without a fault: the golden results, how long they take, and what there is to hit.

use crate::fault::{MachineFaultAction, SymbolicAddress};
use crate::gdb::{ProcessorDescription, RegisterDescription};
use crate::outcome::{ConsoleOutcomeJudge, MachineRunTermination, differences};
use crate::run::{MachineRun, MachineRunStop};
use crate::spec::{MachineFaultModel, parse_address_range};
use crate::target::TargetMachine;
use crate::thumb;
use anyhow::{Context, Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;
use translator::InstructionCoverage;

#[derive(Default)]
pub struct MachineGoldenProfile {
    pub results: String,
    /// The shorter of two runs, and the longer.
    pub times: [Duration; 2],
    /// Of the disk, those that it uses.
    pub used_blocks: Vec<u64>,
}

#[derive(Default)]
pub struct MachineFaultTargets {
    pub registers: Vec<RegisterDescription>,
    /// Each place where one starts, and its size.
    pub regions: Vec<(SymbolicAddress, u64)>,
    /// The instructions of the functions that `in` names, as far as they are executed.
    pub sites: Vec<SymbolicAddress>,
    pub mutants: Vec<(SymbolicAddress, MachineFaultAction)>,
}

fn ensure_success(
    machine_run: &MachineRun,
    termination: &MachineRunTermination,
    judge: &ConsoleOutcomeJudge,
) -> Result<()> {
    let console = &machine_run.session.console;
    let why = match (termination, judge.crash_or_error_line(&console.text)) {
        (_, Some(line)) => format!("prints {line:.200?}, which crash or detected matches"),
        (MachineRunTermination::Finished, _) => return Ok(()),
        (MachineRunTermination::Crashed(how), _) => format!("ends before it prints end: {how}"),
        (MachineRunTermination::TimedOut(limit), _) => format!(
            "does not print end within {limit:?}; if it did so before start took effect, have it wait for input"
        ),
        (MachineRunTermination::SilentAfterError, _) => "falls silent".into(),
    };
    bail!("even without a fault the machine {why}; {}", console.tail())
}

impl MachineGoldenProfile {
    pub fn record(target: &TargetMachine, judge: &ConsoleOutcomeJudge) -> Result<Self> {
        let run = || {
            let mut machine_run = MachineRun::start(target, judge, target.golden_timeout())?;
            let termination = machine_run.finish()?;
            let (time, session) = (machine_run.last_output_time, &machine_run.session);
            ensure_success(&machine_run, &termination, judge)?;
            let blocks = session.disk.iter().flat_map(|disk| disk.state().used_blocks.clone()).collect();
            Ok::<_, anyhow::Error>((judge.comparable_output(&session.console.text), time, blocks))
        };
        let ((results, one, blocks), (again, other, _)) = (run()?, run()?);
        if let Some(difference) = differences(&results, &again).next() {
            bail!("two runs without a fault differ: {difference}; leave that out with mask");
        }
        Ok(Self { results, times: [one.min(other), one.max(other)], used_blocks: blocks })
    }
}

/// From QEMU's `info mtree -f`. Memory that is seen at several addresses counts once.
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

/// The offsets of a function's instructions. Only the first is known if its code cannot be read here.
fn instruction_offsets(code: &[u8], processor: &ProcessorDescription) -> Vec<u64> {
    match () {
        () if processor.is_x86_64() => InstructionCoverage::from_code(code, 0).executed.into_keys().collect(),
        () if processor.is_thumb() => {
            thumb::split_instructions(code).into_iter().map(|(offset, _)| offset as u64).collect()
        }
        () => vec![0],
    }
}

fn list_mutants(
    code: &[u8],
    executed: &BTreeSet<u64>,
    processor: &ProcessorDescription,
) -> Vec<(u64, MachineFaultAction)> {
    let mutant = |offset: u64, subject: String, it: translator::CodeMutation| {
        let (old, change) = (code[offset as usize..][..it.bytes.len()].into(), subject + &it.change);
        (
            offset,
            MachineFaultAction::Mutant { kind: it.kind.into(), odc: it.odc_type.into(), change, old, new: it.bytes },
        )
    };
    if processor.is_thumb() {
        let all: BTreeMap<_, _> =
            thumb::split_instructions(code).into_iter().filter(|it| executed.contains(&(it.0 as u64))).collect();
        let of = |(&offset, halves): (&usize, &Vec<u16>)| {
            let mutations = thumb::mutations(halves, all.get(&(offset + 2 * halves.len())).map(Vec::as_slice));
            mutations.into_iter().map(move |it| mutant(offset as u64, String::new(), it))
        };
        return all.iter().flat_map(of).collect();
    }
    let mut coverage = InstructionCoverage::from_code(code, 0);
    coverage.executed.retain(|offset, _| executed.contains(offset));
    let all = coverage.executed.iter().flat_map(|(&offset, visit)| {
        coverage.mutations(visit).into_iter().map(move |it| mutant(offset, format!("`{}` ", visit.instruction), it))
    });
    all.collect()
}

impl MachineFaultTargets {
    pub fn discover(target: &TargetMachine, judge: &ConsoleOutcomeJudge) -> Result<Self> {
        let (config, mut machine_run) = (&target.config, MachineRun::start(target, judge, target.golden_timeout())?);
        let processor = machine_run.session.gdb.processor.clone();
        let named =
            config.registers.iter().map(|name| processor.find_register(name).cloned()).collect::<Result<Vec<_>>>()?;
        let registers = if named.is_empty() { processor.general_registers() } else { named };
        let physical =
            |range: Range<u64>| (SymbolicAddress { symbol: None, offset: range.start }, range.end - range.start);
        let region = |name: &String| match parse_address_range(name) {
            Some(range) => Ok(physical(range)),
            None => target
                .symbols
                .range_of(name)
                .map(|it| (SymbolicAddress { symbol: Some(name.clone()), offset: 0 }, it.end - it.start)),
        };
        let mut regions = config.region.iter().map(region).collect::<Result<Vec<_>>>().context("region")?;
        if regions.is_empty() && config.models().contains(&MachineFaultModel::Mem) {
            regions
                .extend(parse_ram_ranges(&machine_run.session.gdb.monitor("info mtree -f")?).into_iter().map(physical));
            ensure!(!regions.is_empty(), "QEMU does not say where the guest's RAM is; give region");
        }
        let can_mutate = processor.is_x86_64() || processor.is_thumb();
        ensure!(
            can_mutate || !config.models().contains(&MachineFaultModel::Mutate),
            "mutate is for x86-64 and Cortex-M, and this is {}",
            processor.architecture
        );
        let mut targets = Self { registers, regions, ..Self::default() };
        if !config.scope.is_empty() {
            targets.trace_functions(&mut machine_run, target, judge)?;
        }
        Ok(targets)
    }

    /// Reads each function when it is first called, and has a breakpoint on each instruction until that is executed.
    /// A board has only a few, so there all count as executed, and a fault at one that is not is never injected.
    fn trace_functions(
        &mut self,
        machine_run: &mut MachineRun,
        target: &TargetMachine,
        judge: &ConsoleOutcomeJudge,
    ) -> Result<()> {
        let processor = machine_run.session.gdb.processor.clone();
        let mut functions = Vec::new();
        for name in target.config.scope.iter() {
            let range = target.symbols.range_of(name).context("in")?;
            machine_run.session.gdb.set_breakpoint(range.start)?;
            functions.push((name, range, Vec::new(), BTreeSet::new()));
        }
        let termination = loop {
            let address = match machine_run.run_until(None)? {
                MachineRunStop::Breakpoint(address) => address,
                MachineRunStop::Ended(termination) => break termination,
                MachineRunStop::TimeReached => continue,
            };
            let (gdb, found) = (&mut machine_run.session.gdb, functions.iter_mut().find(|it| it.1.contains(&address)));
            let (name, range, code, executed) = found.with_context(|| format!("the machine halted at {address:#x}"))?;
            gdb.clear_breakpoint(address)?;
            if executed.is_empty() {
                let read = gdb.read_memory(range.start, (range.end - range.start) as usize)?;
                *code = read.with_context(|| format!("cannot read the code of {name}"))?;
                for offset in instruction_offsets(code, &processor).into_iter().skip(1) {
                    if target.is_guest() {
                        gdb.set_breakpoint(range.start + offset)?
                    } else {
                        executed.extend([offset])
                    }
                }
            }
            executed.insert(address - range.start);
        };
        ensure_success(machine_run, &termination, judge)?;
        for (name, _, code, executed) in functions {
            ensure!(
                !executed.is_empty(),
                "in: the golden run never calls {name}; do the symbols fit this boot (nokaslr)?"
            );
            let location = |offset| SymbolicAddress { symbol: Some(name.clone()), offset };
            self.sites.extend(executed.iter().copied().map(location));
            if target.config.models().contains(&MachineFaultModel::Mutate) {
                self.mutants.extend(
                    list_mutants(&code, &executed, &processor)
                        .into_iter()
                        .map(|(offset, action)| (location(offset), action)),
                );
            }
        }
        Ok(())
    }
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
