//! Runs without a fault: the golden results, how long they take, and what there is to hit.

use crate::fault::{Blow, Place};
use crate::remote::{Processor, Register};
use crate::spec::{Model, address_range};
use crate::target::Target;
use crate::thumb;
use crate::trial::{Pause, Trial};
use crate::verdict::{Ending, Judge, differences};
use anyhow::{Context, Result, bail, ensure};
use clock::Coverage;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

#[derive(Default)]
pub struct Golden {
    pub results: String,
    /// The shorter of two runs, and the longer.
    pub times: [Duration; 2],
    /// Of the disk, those that it uses.
    pub blocks: Vec<u64>,
}

#[derive(Default)]
pub struct Targets {
    pub registers: Vec<Register>,
    /// Each place where one starts, and its size.
    pub regions: Vec<(Place, u64)>,
    /// The instructions of the functions that `in` names, as far as they are executed.
    pub sites: Vec<Place>,
    pub mutants: Vec<(Place, Blow)>,
}

fn require_success(trial: &Trial, ending: &Ending, judge: &Judge) -> Result<()> {
    let console = &trial.session.console;
    let why = match (ending, judge.trouble(&console.text)) {
        (_, Some(line)) => format!("prints {line:.200?}, which crash or detected matches"),
        (Ending::Finished, _) => return Ok(()),
        (Ending::Crashed(how), _) => format!("ends before it prints end: {how}"),
        (Ending::TimedOut(limit), _) => format!(
            "does not print end within {limit:?}; if it did so before start took effect, have it wait for input"
        ),
        (Ending::FellSilent, _) => "falls silent".into(),
    };
    bail!("even without a fault the machine {why}; {}", console.tail())
}

impl Golden {
    pub fn of(target: &Target, judge: &Judge) -> Result<Self> {
        let run = || {
            let mut trial = Trial::begin(target, judge, target.golden_timeout())?;
            let ending = trial.finish()?;
            let (time, session) = (trial.last_word, &trial.session);
            require_success(&trial, &ending, judge)?;
            let blocks = session.disk.iter().flat_map(|disk| disk.state().used.clone()).collect();
            Ok::<_, anyhow::Error>((judge.results(&session.console.text), time, blocks))
        };
        let ((results, one, blocks), (again, other, _)) = (run()?, run()?);
        if let Some(difference) = differences(&results, &again).next() {
            bail!("two runs without a fault differ: {difference}; leave that out with mask");
        }
        Ok(Self { results, times: [one.min(other), one.max(other)], blocks })
    }
}

/// From QEMU's `info mtree -f`. Memory that is seen at several addresses counts once.
fn ram_in(listing: &str) -> Vec<Range<u64>> {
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
fn offsets(code: &[u8], processor: &Processor) -> Vec<u64> {
    match () {
        () if processor.is_x86_64() => Coverage::of_code(code, 0).visits.into_keys().collect(),
        () if processor.is_thumb() => thumb::split(code).into_iter().map(|(offset, _)| offset as u64).collect(),
        () => vec![0],
    }
}

fn mutants(code: &[u8], executed: &BTreeSet<u64>, processor: &Processor) -> Vec<(u64, Blow)> {
    let mutant = |offset: u64, subject: String, it: clock::Mutation| {
        let (old, change) = (code[offset as usize..][..it.bytes.len()].into(), subject + &it.change);
        (offset, Blow::Mutant { kind: it.kind.into(), odc: it.odc.into(), change, old, new: it.bytes })
    };
    if processor.is_thumb() {
        let all: BTreeMap<_, _> =
            thumb::split(code).into_iter().filter(|it| executed.contains(&(it.0 as u64))).collect();
        let of = |(&offset, halves): (&usize, &Vec<u16>)| {
            let mutations = thumb::mutations(halves, all.get(&(offset + 2 * halves.len())).map(Vec::as_slice));
            mutations.into_iter().map(move |it| mutant(offset as u64, String::new(), it))
        };
        return all.iter().flat_map(of).collect();
    }
    let mut coverage = Coverage::of_code(code, 0);
    coverage.visits.retain(|offset, _| executed.contains(offset));
    let all = coverage.visits.iter().flat_map(|(&offset, visit)| {
        coverage.mutations(visit).into_iter().map(move |it| mutant(offset, format!("`{}` ", visit.instruction), it))
    });
    all.collect()
}

impl Targets {
    pub fn of(target: &Target, judge: &Judge) -> Result<Self> {
        let (table, mut trial) = (&target.table, Trial::begin(target, judge, target.golden_timeout())?);
        let processor = trial.session.remote.processor.clone();
        let named = table.registers.iter().map(|name| processor.named(name).cloned()).collect::<Result<Vec<_>>>()?;
        let registers = if named.is_empty() { processor.general() } else { named };
        let physical = |range: Range<u64>| (Place { symbol: None, offset: range.start }, range.end - range.start);
        let region = |name: &String| match address_range(name) {
            Some(range) => Ok(physical(range)),
            None => target
                .symbols
                .sized(name)
                .map(|it| (Place { symbol: Some(name.clone()), offset: 0 }, it.end - it.start)),
        };
        let mut regions = table.region.iter().map(region).collect::<Result<Vec<_>>>().context("region")?;
        if regions.is_empty() && table.models().contains(&Model::Mem) {
            regions.extend(ram_in(&trial.session.remote.monitor("info mtree -f")?).into_iter().map(physical));
            ensure!(!regions.is_empty(), "QEMU does not say where the guest's RAM is; give region");
        }
        let can_mutate = processor.is_x86_64() || processor.is_thumb();
        ensure!(
            can_mutate || !table.models().contains(&Model::Mutate),
            "mutate is for x86-64 and Cortex-M, and this is {}",
            processor.architecture
        );
        let mut targets = Self { registers, regions, ..Self::default() };
        if !table.scope.is_empty() {
            targets.trace(&mut trial, target, judge)?;
        }
        Ok(targets)
    }

    /// Reads each function when it is first called, and has a breakpoint on each instruction until that is executed.
    /// A board has only a few, so there all count as executed, and a fault at one that is not is never injected.
    fn trace(&mut self, trial: &mut Trial, target: &Target, judge: &Judge) -> Result<()> {
        let processor = trial.session.remote.processor.clone();
        let mut functions = Vec::new();
        for name in target.table.scope.iter() {
            let range = target.symbols.sized(name).context("in")?;
            trial.session.remote.set_breakpoint(range.start)?;
            functions.push((name, range, Vec::new(), BTreeSet::new()));
        }
        let ending = loop {
            let address = match trial.run(None)? {
                Pause::Breakpoint(address) => address,
                Pause::Over(ending) => break ending,
                Pause::Time => continue,
            };
            let (remote, found) = (&mut trial.session.remote, functions.iter_mut().find(|it| it.1.contains(&address)));
            let (name, range, code, executed) = found.with_context(|| format!("the machine halted at {address:#x}"))?;
            remote.clear_breakpoint(address)?;
            if executed.is_empty() {
                let read = remote.read(range.start, (range.end - range.start) as usize)?;
                *code = read.with_context(|| format!("cannot read the code of {name}"))?;
                for offset in offsets(code, &processor).into_iter().skip(1) {
                    if target.is_guest() {
                        remote.set_breakpoint(range.start + offset)?
                    } else {
                        executed.extend([offset])
                    }
                }
            }
            executed.insert(address - range.start);
        };
        require_success(trial, &ending, judge)?;
        for (name, _, code, executed) in functions {
            ensure!(
                !executed.is_empty(),
                "in: the golden run never calls {name}; do the symbols fit this boot (nokaslr)?"
            );
            let place = |offset| Place { symbol: Some(name.clone()), offset };
            self.sites.extend(executed.iter().copied().map(place));
            if target.table.models().contains(&Model::Mutate) {
                self.mutants.extend(
                    mutants(&code, &executed, &processor).into_iter().map(|(offset, blow)| (place(offset), blow)),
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
        assert_eq!(ram_in(listing), [0..0xc0000, 0x10_0000..0x800_0000]);
    }
}
