//! The code cache: memory shared with every tracee, and the index of the traces in it.
//!
//! A direct branch is linked only within its region, so a region's traces can be reached from outside only through
//! the lookup table. That table always holds just the regions of the process that is about to run.

use crate::counter::Weights;
use crate::emit::{Code, Hole, RAX, RCX};
use crate::layout::{self, BASE};
use crate::regions::{Region, RegionId};
use crate::translate::{Exit, ExitKind, Extras, Placement, Position, translate};
use anyhow::{Context, Result};
use linux::memory::SharedMemory;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::ops::Index;
use std::rc::Rc;

/// More than any one trace with its links takes.
const HEADROOM: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub struct TraceId(u32);

#[derive(Clone, Copy)]
pub struct ExitId(pub u32);

pub struct Trace {
    pub region: RegionId,
    pub body: u64,
    pub weights: Weights,
    pub is_watched: bool,
    start: u64,
    expired: u64,
    first_exit: u32,
    positions: Box<[Position]>,
}

/// A stub by which indirect branches enter a trace.
#[derive(Clone, Copy)]
struct Entry {
    native: u64,
    address: u64,
    next_in_chain: Hole,
}

pub struct Cache {
    memory: SharedMemory,
    /// The stub for a lookup that finds nothing, which runs on into `leave`.
    miss: u64,
    leave: u64,
    /// The end of the stubs that are always there.
    bottom: u64,
    top: u64,
    /// In order of address.
    traces: Vec<Trace>,
    exits: Vec<(TraceId, Exit)>,
    by_start: FxHashMap<(RegionId, u64), Option<TraceId>>,
    entries: FxHashMap<RegionId, Vec<Entry>>,
    active: Rc<[RegionId]>,
    /// For the traces that are translated from now on.
    pub extras: Extras,
}

impl Cache {
    pub fn new() -> Result<Self> {
        let mut stubs = Code::at(layout::CODE);
        stubs.load(RAX, layout::SPILLED_RAX);
        stubs.load(RCX, layout::SPILL);
        let leave = stubs.here();
        stubs.leave();
        let mut memory = SharedMemory::new("clock", layout::END - BASE)?;
        memory.write(layout::CODE - BASE, &stubs.bytes);
        memory.write(layout::TABLE - BASE, &layout::CODE.to_ne_bytes().repeat(layout::TABLE_ENTRIES as usize));
        let (traces, exits, by_start, entries, active, extras) = Default::default();
        let bottom = stubs.here();
        Ok(Self {
            memory,
            miss: layout::CODE,
            leave,
            bottom,
            top: bottom,
            traces,
            exits,
            by_start,
            entries,
            active,
            extras,
        })
    }

    pub fn map_into(&self, tracee: &mut Tracee) -> Result<()> {
        let data = (BASE..layout::TABLE, 0, libc::PROT_WRITE);
        let code = (layout::TABLE..layout::END, layout::TABLE - BASE, libc::PROT_EXEC);
        tracee.share(self.memory.descriptor(), &[data, code])
    }

    pub fn slot(&self, address: u64) -> u64 {
        self.memory.word(address - BASE)
    }

    pub fn set_slot(&mut self, address: u64, value: u64) {
        self.memory.write(address - BASE, &value.to_ne_bytes());
    }

    /// Where a process stands that has left by an exit.
    pub fn left_at(&self) -> u64 {
        self.bottom
    }

    pub fn exit(&self, id: ExitId) -> (TraceId, Exit) {
        self.exits[id.0 as usize]
    }

    pub fn position(&self, address: u64) -> Option<(TraceId, Position)> {
        let index = self.traces.partition_point(|trace| trace.body <= address).checked_sub(1)?;
        let trace = &self.traces[index];
        let position =
            trace.positions.iter().find(|position| trace.body + u64::from(position.code_offset) == address)?;
        Some((TraceId(index as u32), *position))
    }

    /// The trace that starts where the tracee stands, unless that instruction has to be stepped.
    pub fn trace(&mut self, tracee: &Tracee, region: &Region, longest: u8) -> Result<Option<TraceId>> {
        let start = tracee.registers.rip;
        if let Some(&known) = self.by_start.get(&(region.id, start)) {
            return Ok(known);
        }
        let trace = self.push(tracee, region, start, longest)?;
        self.by_start.insert((region.id, start), trace);
        // A link costs less than the stop that would ask for it.
        for id in trace.map_or(0..0, |trace| self[trace].first_exit..self.exits.len() as u32).map(ExitId) {
            if let (Exit { kind: ExitKind::Direct { .. }, pc, .. }, region) = (self.exit(id).1, region.id)
                && let Some(&Some(target)) = self.by_start.get(&(region, pc))
            {
                self.link(id, target);
            }
        }
        Ok(trace)
    }

    /// A trace of just the next `length` instructions, for stopping exactly. [`pop_partial`](Self::pop_partial) must
    /// follow before anything else is added.
    pub fn push_partial(&mut self, tracee: &Tracee, region: &Region, length: u8) -> Result<TraceId> {
        self.push(tracee, region, tracee.registers.rip, length)?.context("code changed under the clock")
    }

    pub fn pop_partial(&mut self) {
        if let Some(trace) = self.traces.pop() {
            self.top = trace.body;
            self.exits.truncate(trace.first_exit as usize);
        }
    }

    fn push(&mut self, tracee: &Tracee, region: &Region, start: u64, longest: u8) -> Result<Option<TraceId>> {
        let (body, first_exit) = (self.next_address(), self.exits.len() as u32);
        let place = Placement { address: body, first_exit, leave: self.leave, extras: &mut self.extras };
        let Some(translation) = translate(tracee, region, start, longest, place)? else { return Ok(None) };
        self.commit(&translation.code);
        let id = TraceId(self.traces.len() as u32);
        self.exits.extend(translation.exits.into_iter().map(|exit| (id, exit)));
        let (weights, expired, positions) = (translation.weights, translation.expired, translation.positions.into());
        let is_watched = translation.is_watched;
        self.traces.push(Trace { region: region.id, body, weights, is_watched, start, expired, first_exit, positions });
        Ok(Some(id))
    }

    fn next_address(&self) -> u64 {
        self.top.next_multiple_of(16)
    }

    fn commit(&mut self, code: &Code) {
        self.memory.write(self.next_address() - BASE, &code.bytes);
        self.top = code.here();
    }

    fn point(&mut self, hole: Hole, target: u64) {
        self.memory.write(hole.0 - BASE, &hole.filling(target));
    }

    /// Lets `exit` go to `target` without the tracer from now on.
    pub fn link(&mut self, exit: ExitId, target: TraceId) {
        let (source, exit) = self.exit(exit);
        let Trace { region, body, weights, start, expired, is_watched: false, .. } = self[target] else { return };
        let address = self.next_address();
        let mut code = Code::at(address);
        match exit.kind {
            ExitKind::Direct { jump } if self[source].region == region => {
                let unused = self[source].weights.after(exit.done);
                code.store(layout::SPILL, RCX);
                code.charge(weights.whole() as i32 - unused as i32, body, expired);
                self.commit(&code);
                self.point(jump, address);
            }
            ExitKind::Indirect { .. } => {
                let entry = Entry { native: start, address, next_in_chain: code.match_target(start) };
                code.charge(weights.whole() as i32, body, expired);
                self.commit(&code);
                self.entries.entry(region).or_default().push(entry);
                self.insert(entry);
            }
            _ => {}
        }
    }

    fn table_slot(native: u64) -> u64 {
        layout::TABLE + 8 * (native % layout::TABLE_ENTRIES)
    }

    fn insert(&mut self, entry: Entry) {
        let slot = Self::table_slot(entry.native);
        self.point(entry.next_in_chain, self.slot(slot));
        self.set_slot(slot, entry.address);
    }

    fn active_entries(&self) -> Vec<Entry> {
        self.active.iter().filter_map(|region| self.entries.get(region)).flatten().copied().collect()
    }

    /// Makes the lookup table hold these regions and no others.
    pub fn activate(&mut self, regions: &Rc<[RegionId]>) {
        if self.active == *regions {
            return;
        }
        for entry in self.active_entries() {
            self.set_slot(Self::table_slot(entry.native), self.miss);
        }
        self.active = regions.clone();
        for entry in self.active_entries() {
            self.insert(entry);
        }
    }

    pub fn is_full(&self) -> bool {
        self.top + HEADROOM > layout::END
    }

    /// No stopped process is ever inside the cache, so it can start afresh at any time.
    pub fn empty(&mut self) {
        self.activate(&Rc::default());
        (self.traces, self.exits, self.by_start, self.entries) = Default::default();
        self.top = self.bottom;
    }
}

impl Index<TraceId> for Cache {
    type Output = Trace;

    fn index(&self, id: TraceId) -> &Trace {
        &self.traces[id.0 as usize]
    }
}
