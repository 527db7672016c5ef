//! How a fault spread: the first store and the first branch in which a faulted run differs from a golden one.
//!
//! Two runs go side by side, an instruction at a time. That is slow, so past the start they are only compared now and
//! then, and run again over ever shorter stretches until the difference is near.

use super::injector::Injector;
use crate::plan::Order;
use crate::run::{Progress, Run};
use crate::stacks::Frame;
use crate::worker::protocol::Divergence;
use anyhow::{Result, anyhow};
use clock::{Clock, Instruction, Until};
use linux::maps;

/// The instructions after the fault that are all looked at, and those of any later stretch.
const FIRST_STRETCH: u64 = 10_000;
const STRETCH: u64 = 1000;
/// Into how many parts a stretch is cut that is too long for that.
const PARTS: u64 = 32;
/// As much of one store as is compared.
const LARGEST_STORE: u64 = 1 << 20;

/// One instruction that has been executed.
struct Step {
    number: u64,
    address: u64,
    instruction: Instruction,
    /// Where it stored, and what.
    store: Option<(u64, Vec<u8>)>,
}

struct Side {
    run: Run,
    has_ended: bool,
}

struct Search<'a> {
    injector: &'a mut Injector,
    order: &'a Order,
    /// The faulted run, then the golden one.
    sides: [Side; 2],
    start: u64,
    store: Option<Divergence>,
    branch: Option<Divergence>,
}

pub fn trace(injector: &mut Injector, order: &Order) -> Result<Vec<Divergence>> {
    injector.clocks[order.model].sign_paths();
    let sides = sides(injector, order)?;
    let (start, end) = (sides[0].run.instructions(), injector.budget.golden_instructions + 1);
    let mut search = Search { injector, order, sides, start, store: None, branch: None };
    let mut watches_memory = true;
    search.walk(start + FIRST_STRETCH)?;
    while search.branch.is_none() && !search.sides.iter().any(|side| side.has_ended) {
        let Some(until) = search.narrow(end, watches_memory && search.store.is_none())? else { break };
        search.walk(until)?;
        if search.store.is_none() && search.branch.is_none() && !std::mem::take(&mut watches_memory) {
            break;
        }
    }
    let mut found: Vec<_> = [search.store, search.branch].into_iter().flatten().collect();
    found.sort_by_key(|divergence| divergence.after);
    Ok(found)
}

/// At the fault's moment.
fn sides(injector: &mut Injector, order: &Order) -> Result<[Side; 2]> {
    let mut approach = || injector.approach(order)?.map_err(|missed| anyhow!(missed.row.fault));
    let ((mut faulted, aimed), (golden, _)) = (approach()?, approach()?);
    injector.arm(&mut faulted, &aimed)?;
    injector.budget.impose_on(&mut faulted);
    Ok([faulted, golden].map(|run| Side { run, has_ended: false }))
}

impl Side {
    fn advance(&mut self, clock: &mut Clock, instructions: u64) -> Result<()> {
        self.has_ended =
            self.has_ended || self.run.advance(clock, Until::instructions(instructions))? != Progress::Reached;
        Ok(())
    }

    fn step(&mut self, clock: &mut Clock) -> Result<Option<Step>> {
        if self.has_ended {
            return Ok(None);
        }
        let (number, before, instruction) =
            (self.run.instructions(), self.run.tracee.registers, Instruction::next_of(&self.run.tracee)?);
        self.advance(clock, number + 1)?;
        let written = instruction.transfers(before).into_iter().find(|transfer| transfer.writes && !self.has_ended);
        let store = written.and_then(|transfer| {
            let moved = self.run.tracee.registers.rdi.wrapping_sub(before.rdi);
            let size =
                Some(moved).filter(|&moved| instruction.repeats() && moved as i64 > 0).unwrap_or(transfer.size as u64);
            let mut bytes = vec![0; size.min(LARGEST_STORE) as usize];
            self.run.tracee.read(transfer.address, &mut bytes).ok().map(|()| (transfer.address, bytes))
        });
        Ok(Some(Step { number, address: before.rip, instruction, store }))
    }

    fn next_store(&mut self, clock: &mut Clock, until: u64) -> Result<Option<Step>> {
        while let Some(step) = self.step(clock)?.filter(|step| step.number < until) {
            if step.store.is_some() {
                return Ok(Some(step));
            }
        }
        Ok(None)
    }
}

/// As the number that its first bytes from `offset` are.
fn value(bytes: &[u8], offset: usize) -> String {
    let number = bytes[offset..].iter().take(8).rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    format!("{number:#x}")
}

fn describe_store(step: &Step, golden: Option<&Step>) -> Option<String> {
    let (address, bytes) = step.store.as_ref()?;
    let what = match golden.filter(|golden| golden.address == step.address).and_then(|golden| golden.store.as_ref()) {
        Some((right, _)) if right != address => format!("writes to {address:#x}, not {right:#x}"),
        Some((_, right)) => match bytes.iter().zip(right).position(|(one, other)| one != other).map(|byte| byte & !7) {
            Some(offset) => format!(
                "writes {} to {:#x}, not {}",
                value(bytes, offset),
                address + offset as u64,
                value(right, offset)
            ),
            None if bytes.len() == right.len() => return None,
            None => format!("writes {} bytes to {address:#x}, not {}", bytes.len(), right.len()),
        },
        None => format!("writes {} to {address:#x}, which the golden run does not", value(bytes, 0)),
    };
    Some(format!("`{}` {what}", step.instruction))
}

impl Search<'_> {
    fn divergence(&self, kind: &str, number: u64, address: u64, what: String) -> Result<Divergence> {
        // The faulted run may be gone.
        let frame = Frame::at(address, &maps::of(self.sides[1].run.tracee.pid())?, &self.injector.bench.tools.objects);
        Ok(Divergence { kind: kind.into(), after: number - self.start, frame, what })
    }

    fn note_store(&mut self, step: &Step, golden: Option<&Step>) -> Result<()> {
        if let Some(what) = describe_store(step, golden).filter(|_| self.store.is_none()) {
            self.store = Some(self.divergence("store", step.number, step.address, what)?);
        }
        Ok(())
    }

    /// Compares each instruction up to `until`.
    fn walk(&mut self, until: u64) -> Result<()> {
        let model = self.order.model;
        let now = self.sides[0].run.instructions();
        self.sides[0].advance(&mut self.injector.clocks[model], now)?;
        let mut last: Option<Step> = None;
        while self.sides[0].run.instructions() <= until && !self.sides.iter().any(|side| side.has_ended) {
            let [here, right] = [0, 1].map(|side| self.sides[side].run.tracee.registers.rip);
            if here != right {
                let (number, address, who) = match last {
                    Some(step) => (step.number, step.address, format!("`{}`", step.instruction)),
                    None => (now, right, "the run".into()),
                };
                self.branch = Some(self.divergence(
                    "branch",
                    number,
                    address,
                    format!("{who} goes to {here:#x}, not {right:#x}"),
                )?);
                return self.walk_apart();
            }
            let clock = &mut self.injector.clocks[model];
            let golden = self.sides[1].step(clock)?;
            last = self.sides[0].step(clock)?;
            last.as_ref().map_or(Ok(()), |step| self.note_store(step, golden.as_ref()))?;
        }
        Ok(())
    }

    /// On different paths, the two can only be compared store by store.
    fn walk_apart(&mut self) -> Result<()> {
        let until = self.sides[0].run.instructions() + FIRST_STRETCH;
        while self.store.is_none() {
            let clock = &mut self.injector.clocks[self.order.model];
            let Some(step) = self.sides[0].next_store(clock, until)? else { break };
            let golden = self.sides[1].next_store(clock, until)?;
            self.note_store(&step, golden.as_ref())?;
        }
        Ok(())
    }

    fn advance_both(&mut self, instructions: u64) -> Result<()> {
        self.sides
            .iter_mut()
            .try_for_each(|side| side.advance(&mut self.injector.clocks[self.order.model], instructions))
    }

    fn differ(&self, in_memory: bool) -> Result<bool> {
        let [faulted, golden] = &self.sides;
        let place = |side: &Side| {
            (side.has_ended, side.run.instructions(), side.run.tracee.registers.rip, side.run.reading.path)
        };
        let (one, other) = (&faulted.run, &golden.run);
        Ok(place(faulted) != place(golden)
            || (in_memory
                && !one
                    .has_same_memory_as(other, &maps::of(other.tracee.pid())?, &one.evidence.poked)
                    .unwrap_or(false)))
    }

    /// Brings the two to shortly before they next differ, and says by when they will. `None` if they never do.
    fn narrow(&mut self, mut end: u64, in_memory: bool) -> Result<Option<u64>> {
        let mut same = self.sides[0].run.instructions();
        while end.saturating_sub(same) > STRETCH {
            self.sides.iter_mut().for_each(|side| side.run.reading.path = 0);
            let part = (end - same).div_ceil(PARTS);
            end = loop {
                self.advance_both(same + part)?;
                if self.differ(in_memory)? {
                    break same + part;
                } else if self.sides[1].has_ended {
                    return Ok(None);
                }
                same += part;
            };
            self.sides = sides(self.injector, self.order)?;
            self.advance_both(same)?;
        }
        Ok(Some(end))
    }
}
