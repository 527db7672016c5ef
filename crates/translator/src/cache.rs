//! The code cache: memory shared with every tracee, and the index of the traces in it.
//!
//! A direct branch is linked only within its region, so a region's traces can be reached from outside only through
//! the lookup table. That table always holds just the regions of the process that is about to run.

use crate::counter::TraceCost;
use crate::emit::{CodeBuffer, JumpFixup, RAX, RCX};
use crate::layout::{self, BASE};
use crate::regions::{CodeRegion, CodeRegionId};
use crate::translate::{InstrumentationOptions, TraceExit, TraceExitKind, TracePlacement, TraceStopPoint, translate};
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
pub struct TraceExitId(pub u32);

pub struct CachedTrace {
    pub region: CodeRegionId,
    pub body: u64,
    pub weights: TraceCost,
    pub needs_tracer: bool,
    start: u64,
    expired_stub: u64,
    first_exit: u32,
    positions: Box<[TraceStopPoint]>,
}

/// A stub by which indirect branches enter a trace.
#[derive(Clone, Copy)]
struct IndirectEntryStub {
    native: u64,
    address: u64,
    next_in_chain: JumpFixup,
}

pub struct CodeCache {
    memory: SharedMemory,
    /// The stub for a lookup that finds nothing, which runs on into `leave`.
    miss_stub: u64,
    trap_stub: u64,
    /// The end of the stubs that are always there.
    stubs_end: u64,
    code_end: u64,
    /// In order of address.
    traces: Vec<CachedTrace>,
    exits: Vec<(TraceId, TraceExit)>,
    by_start: FxHashMap<(CodeRegionId, u64), Option<TraceId>>,
    entries: FxHashMap<CodeRegionId, Vec<IndirectEntryStub>>,
    active_regions: Rc<[CodeRegionId]>,
    /// For the traces that are translated from now on.
    pub instrumentation: InstrumentationOptions,
}

impl CodeCache {
    pub fn new() -> Result<Self> {
        let mut stubs = CodeBuffer::new(layout::CODE);
        stubs.load(RAX, layout::SPILLED_RAX);
        stubs.load(RCX, layout::SPILL);
        let trap_stub = stubs.current_address();
        stubs.trap_to_tracer();
        let mut memory = SharedMemory::new("clock", layout::END - BASE)?;
        memory.write(layout::CODE - BASE, &stubs.bytes);
        memory.write(
            layout::LOOKUP_TABLE - BASE,
            &layout::CODE.to_ne_bytes().repeat(layout::LOOKUP_TABLE_ENTRIES as usize),
        );
        let (traces, exits, by_start, entries, active, extras) = Default::default();
        let bottom = stubs.current_address();
        Ok(Self {
            memory,
            miss_stub: layout::CODE,
            trap_stub: trap_stub,
            stubs_end: bottom,
            code_end: bottom,
            traces,
            exits,
            by_start,
            entries,
            active_regions: active,
            instrumentation: extras,
        })
    }

    pub fn map_into(&self, tracee: &mut Tracee) -> Result<()> {
        let data = (BASE..layout::LOOKUP_TABLE, 0, libc::PROT_WRITE);
        let code = (layout::LOOKUP_TABLE..layout::END, layout::LOOKUP_TABLE - BASE, libc::PROT_EXEC);
        tracee.map_shared(self.memory.descriptor(), &[data, code])
    }

    pub fn slot(&self, address: u64) -> u64 {
        self.memory.read_word(address - BASE)
    }

    pub fn set_slot(&mut self, address: u64, value: u64) {
        self.memory.write(address - BASE, &value.to_ne_bytes());
    }

    /// Where a process stands that has left by an exit.
    pub fn trap_address(&self) -> u64 {
        self.stubs_end
    }

    pub fn exit(&self, id: TraceExitId) -> (TraceId, TraceExit) {
        self.exits[id.0 as usize]
    }

    pub fn position(&self, address: u64) -> Option<(TraceId, TraceStopPoint)> {
        let index = self.traces.partition_point(|trace| trace.body <= address).checked_sub(1)?;
        let trace = &self.traces[index];
        let position =
            trace.positions.iter().find(|position| trace.body + u64::from(position.code_offset) == address)?;
        Some((TraceId(index as u32), *position))
    }

    /// The trace that starts where the tracee stands, unless that instruction has to be stepped.
    pub fn get_or_translate(
        &mut self,
        tracee: &Tracee,
        region: &CodeRegion,
        max_length: u8,
    ) -> Result<Option<TraceId>> {
        let start = tracee.registers.rip;
        if let Some(&known) = self.by_start.get(&(region.id, start)) {
            return Ok(known);
        }
        let trace = self.push(tracee, region, start, max_length)?;
        self.by_start.insert((region.id, start), trace);
        // A link costs less than the stop that would ask for it.
        for id in trace.map_or(0..0, |trace| self[trace].first_exit..self.exits.len() as u32).map(TraceExitId) {
            if let (TraceExit { kind: TraceExitKind::Direct { .. }, pc, .. }, region) = (self.exit(id).1, region.id)
                && let Some(&Some(target)) = self.by_start.get(&(region, pc))
            {
                self.link(id, target);
            }
        }
        Ok(trace)
    }

    /// A trace of just the next `length` instructions, for stopping exactly. [`pop_partial`](Self::pop_partial) must
    /// follow before anything else is added.
    pub fn push_partial(&mut self, tracee: &Tracee, region: &CodeRegion, length: u8) -> Result<TraceId> {
        self.push(tracee, region, tracee.registers.rip, length)?.context("code changed under the clock")
    }

    pub fn pop_partial(&mut self) {
        if let Some(trace) = self.traces.pop() {
            self.code_end = trace.body;
            self.exits.truncate(trace.first_exit as usize);
        }
    }

    fn push(&mut self, tracee: &Tracee, region: &CodeRegion, start: u64, max_length: u8) -> Result<Option<TraceId>> {
        let (body, first_exit) = (self.next_address(), self.exits.len() as u32);
        let placement = TracePlacement {
            address: body,
            first_exit,
            trap_stub: self.trap_stub,
            instrumentation: &mut self.instrumentation,
        };
        let Some(translation) = translate(tracee, region, start, max_length, placement)? else { return Ok(None) };
        self.commit(&translation.code);
        let id = TraceId(self.traces.len() as u32);
        self.exits.extend(translation.exits.into_iter().map(|exit| (id, exit)));
        let (weights, expired, positions) =
            (translation.weights, translation.expired_stub, translation.positions.into());
        let is_watched = translation.needs_tracer;
        self.traces.push(CachedTrace {
            region: region.id,
            body,
            weights,
            needs_tracer: is_watched,
            start,
            expired_stub: expired,
            first_exit,
            positions,
        });
        Ok(Some(id))
    }

    fn next_address(&self) -> u64 {
        self.code_end.next_multiple_of(16)
    }

    fn commit(&mut self, code: &CodeBuffer) {
        self.memory.write(self.next_address() - BASE, &code.bytes);
        self.code_end = code.current_address();
    }

    fn patch_jump(&mut self, fixup: JumpFixup, target: u64) {
        self.memory.write(fixup.0 - BASE, &fixup.displacement_to(target));
    }

    /// Lets `exit` go to `target` without the tracer from now on.
    pub fn link(&mut self, exit: TraceExitId, target: TraceId) {
        let (source, exit) = self.exit(exit);
        let CachedTrace { region, body, weights, start, expired_stub: expired, needs_tracer: false, .. } = self[target]
        else {
            return;
        };
        let address = self.next_address();
        let mut code = CodeBuffer::new(address);
        match exit.kind {
            TraceExitKind::Direct { jump } if self[source].region == region => {
                let unused = self[source].weights.remaining_after(exit.executed);
                code.store(layout::SPILL, RCX);
                code.add_to_counter(weights.total() as i32 - unused as i32, body, expired);
                self.commit(&code);
                self.patch_jump(jump, address);
            }
            TraceExitKind::Indirect { .. } => {
                let entry = IndirectEntryStub { native: start, address, next_in_chain: code.match_target(start) };
                code.add_to_counter(weights.total() as i32, body, expired);
                self.commit(&code);
                self.entries.entry(region).or_default().push(entry);
                self.insert(entry);
            }
            _ => {}
        }
    }

    fn table_slot(native: u64) -> u64 {
        layout::LOOKUP_TABLE + 8 * (native % layout::LOOKUP_TABLE_ENTRIES)
    }

    fn insert(&mut self, entry: IndirectEntryStub) {
        let slot = Self::table_slot(entry.native);
        self.patch_jump(entry.next_in_chain, self.slot(slot));
        self.set_slot(slot, entry.address);
    }

    fn active_entries(&self) -> Vec<IndirectEntryStub> {
        self.active_regions.iter().filter_map(|region| self.entries.get(region)).flatten().copied().collect()
    }

    /// Makes the lookup table hold these regions and no others.
    pub fn activate(&mut self, regions: &Rc<[CodeRegionId]>) {
        if self.active_regions == *regions {
            return;
        }
        for entry in self.active_entries() {
            self.set_slot(Self::table_slot(entry.native), self.miss_stub);
        }
        self.active_regions = regions.clone();
        for entry in self.active_entries() {
            self.insert(entry);
        }
    }

    pub fn is_full(&self) -> bool {
        self.code_end + HEADROOM > layout::END
    }

    /// No stopped process is ever inside the cache, so it can start afresh at any time.
    pub fn flush(&mut self) {
        self.activate(&Rc::default());
        (self.traces, self.exits, self.by_start, self.entries) = Default::default();
        self.code_end = self.stubs_end;
    }
}

impl Index<TraceId> for CodeCache {
    type Output = CachedTrace;

    fn index(&self, id: TraceId) -> &CachedTrace {
        &self.traces[id.0 as usize]
    }
}
