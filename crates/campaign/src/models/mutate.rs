//! `mutate`: a programming mistake in code that the golden run executes, there from its first execution on.

use super::{Blow, Files, Label, Listed, Listing, Shot, Tools, Walk, scope};
use crate::objects;
use crate::run::{Ending, Fault, Run, Then};
use anyhow::Result;
use clock::{Clock, Coverage, Visit};
use linux::maps::{self, Mapping};
use serde::{Deserialize, Serialize};

pub struct Mutate(pub Tools);

#[derive(Clone, Serialize, Deserialize)]
pub struct Mutant {
    address: u64,
    bytes: Vec<u8>,
}

impl Mutate {
    /// What `--in` names, or else the programmer's own part of the executable, as far as its symbols tell.
    fn wanted<'a>(&self, coverage: &'a Coverage, mapping: &Mapping, is_executable: bool) -> Vec<(&'a u64, &'a Visit)> {
        let mut visits: Vec<_> = coverage.visits.range(mapping.range.clone()).collect();
        if !self.0.spec.scope.is_empty() {
            let ranges = scope::ranges_of(&self.0, mapping);
            visits.retain(|(address, _)| ranges.iter().any(|range| range.contains(address)));
            return visits;
        }
        let Some((elf, shift)) = self.0.objects.loaded_at(mapping).filter(|_| is_executable) else { return Vec::new() };
        let has_own_line =
            |address: u64| elf.source_lines(address.wrapping_sub(shift)).first().is_some_and(objects::is_own_line);
        if visits.iter().any(|(address, _)| has_own_line(**address)) {
            visits.retain(|(address, _)| has_own_line(**address));
        } else if objects::functions_called(&elf, "_start")
            .any(|_| objects::functions_called(&elf, "main").next().is_some())
        {
            // What the compiler adds to start a program has symbols without a size.
            let symbol = |address: u64| elf.symbol_at(address.wrapping_sub(shift));
            visits.retain(|(address, _)| symbol(**address).is_some_and(|symbol| symbol.raw_name != "_start"));
        }
        visits
    }
}

impl Walk for Mutate {
    fn list(&self, run: &mut Run, clock: &mut Clock, _: &Files) -> Result<(Listing, Ending)> {
        clock.record_coverage();
        let ending = run.finish_counting(clock, u64::MAX)?;
        let (coverage, pid, mut faults) = (clock.take_coverage(), run.tracee.pid(), Vec::new());
        let executable = std::fs::read_link(format!("/proc/{pid}/exe"))?;
        for mapping in maps::of(pid)?.iter().filter(|mapping| mapping.executable) {
            for (&address, visit) in self.wanted(&coverage, mapping, mapping.name == executable) {
                faults.extend(coverage.mutations(visit).into_iter().map(|mutation| {
                    let label = Label {
                        fault: format!("{}: `{}` {}", mutation.kind, visit.instruction, mutation.change),
                        kind: Some(mutation.kind.into()),
                        odc: Some(mutation.odc.into()),
                        ..Label::default()
                    };
                    Listed {
                        moment: visit.first,
                        shot: Shot { label, blow: Blow::Mutant(Mutant { address, bytes: mutation.bytes }) },
                    }
                }));
            }
        }
        faults.sort_by_key(|fault| fault.moment);
        Ok((Listing { faults, ..Listing::default() }, ending))
    }
}

impl Fault for Mutant {
    fn act(&mut self, run: &mut Run, clock: &mut Clock) -> Result<Then> {
        // Only a golden run that does not repeat can be somewhere else.
        if run.tracee.registers.rip == self.address {
            run.tracee.poke(self.address, &self.bytes)?;
            run.note_poke(clock, self.address..self.address + self.bytes.len() as u64)?;
            run.evidence.applied = true;
        }
        Ok(Then::Done)
    }
}
