//! The code cache: memory that is shared with every tracee, and the index of the translated traces in it.
//!
//! A direct branch is linked only within its own region, so a region's traces can be entered from outside only through
//! the lookup table for indirect branches. That table always holds exactly the regions of the process that is about to
//! run, which is how processes with different code can share one cache.

use crate::counter::TraceInstructionCounts;
use crate::emit::{CodeBuffer, JumpFixup, RAX, RCX};
use crate::layout::{self, BASE};
use crate::regions::{CodeRegionId, TranslatableCodeRegion};
use crate::trace::{
    CodeCachePlacement, InstrumentationOptions, TranslatedCodeStopPoint, TranslatedTraceExit, TranslatedTraceExitKind,
};
use crate::translate::translate;
use anyhow::{Context, Result};
use linux::memory::TraceeSharedMemory;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::ops::Index;
use std::rc::Rc;

/// The cache counts as full when less than this is free. It is more than any one trace and its links need.
const HEADROOM: u64 = 64 << 10;

/// The index of a translated trace in the code cache.
#[derive(Clone, Copy)]
pub struct TranslatedTraceId(u32);

/// The number of a trace's exit, which the exit's stub stores for the tracer before it traps.
#[derive(Clone, Copy)]
pub struct TranslatedTraceExitId(pub u32);

/// A translated trace in the code cache, with what the tracer needs to enter it and to map addresses in it back to the
/// program's.
pub struct CachedTranslatedTrace {
    pub region: CodeRegionId,
    /// The address of the translated code in the cache.
    pub body: u64,
    pub cost: TraceInstructionCounts,
    /// Whether the tracer must record the memory accesses of the first instruction. Such a trace is never linked to.
    pub needs_tracer: bool,
    /// The address in the program at which the trace starts.
    start: u64,
    expired_stub: u64,
    first_exit: u32,
    stop_points: Box<[TranslatedCodeStopPoint]>,
}

/// A stub that compares an indirect branch's target with one trace's start, and enters the trace if they match.
#[derive(Clone, Copy)]
struct IndirectEntryStub {
    /// The address in the program that the stub matches.
    native: u64,
    /// The address of the stub in the cache.
    address: u64,
    /// The jump to the next stub of the same lookup table entry, taken if there is no match.
    next_in_chain: JumpFixup,
}

/// The memory that holds translated code, shared with the tracees, and the index of the traces in it.
pub struct CodeCache {
    memory: TraceeSharedMemory,
    /// The stub for an indirect branch whose target is not in the lookup table. It falls through into `trap_stub`.
    miss_stub: u64,
    /// The stub that stops the process for the tracer.
    trap_stub: u64,
    /// The end of the permanent stubs, where the first trace starts.
    stubs_end: u64,
    code_end: u64,
    /// The traces, in order of their address in the cache.
    traces: Vec<CachedTranslatedTrace>,
    exits: Vec<(TranslatedTraceId, TranslatedTraceExit)>,
    /// The trace that starts at each program address, or `None` if the instruction there must be single-stepped.
    by_start: FxHashMap<(CodeRegionId, u64), Option<TranslatedTraceId>>,
    entries: FxHashMap<CodeRegionId, Vec<IndirectEntryStub>>,
    active_regions: Rc<[CodeRegionId]>,
    /// The instrumentation to add to traces that are translated from this point on.
    pub instrumentation: InstrumentationOptions,
}

impl CodeCache {
    pub fn new() -> Result<Self> {
        let mut stubs = CodeBuffer::new(layout::CODE);
        stubs.load(RAX, layout::SPILLED_RAX);
        stubs.load(RCX, layout::SPILL);
        let trap_stub = stubs.current_address();
        stubs.trap_to_tracer();
        let mut memory = TraceeSharedMemory::new("clock", layout::END - BASE)?;
        memory.write(layout::CODE - BASE, &stubs.bytes);
        memory.write(
            layout::LOOKUP_TABLE - BASE,
            &layout::CODE.to_ne_bytes().repeat(layout::LOOKUP_TABLE_ENTRIES as usize),
        );
        let stubs_end = stubs.current_address();
        Ok(Self {
            memory,
            miss_stub: layout::CODE,
            trap_stub,
            stubs_end,
            code_end: stubs_end,
            traces: Vec::new(),
            exits: Vec::new(),
            by_start: FxHashMap::default(),
            entries: FxHashMap::default(),
            active_regions: Rc::default(),
            instrumentation: InstrumentationOptions::default(),
        })
    }

    pub fn map_into(&self, tracee: &mut Tracee) -> Result<()> {
        let data = (BASE..layout::LOOKUP_TABLE, 0, libc::PROT_WRITE);
        let code = (layout::LOOKUP_TABLE..layout::END, layout::LOOKUP_TABLE - BASE, libc::PROT_EXEC);
        tracee.map_shared(self.memory.descriptor(), &[data, code])
    }

    /// Reads one of the words that translated code shares with the tracer. [`layout`] lists their addresses.
    pub fn slot(&self, address: u64) -> u64 {
        self.memory.read_word(address - BASE)
    }

    pub fn set_slot(&mut self, address: u64, value: u64) {
        self.memory.write(address - BASE, &value.to_ne_bytes());
    }

    /// Returns the `rip` of a process that has trapped to the tracer through a trace's exit.
    pub fn trap_address(&self) -> u64 {
        self.stubs_end
    }

    pub fn exit(&self, id: TranslatedTraceExitId) -> (TranslatedTraceId, TranslatedTraceExit) {
        self.exits[id.0 as usize]
    }

    /// Finds the trace and the stop point at an address in the cache.
    pub fn stop_point(&self, address: u64) -> Option<(TranslatedTraceId, TranslatedCodeStopPoint)> {
        let index = self.traces.partition_point(|trace| trace.body <= address).checked_sub(1)?;
        let trace = &self.traces[index];
        let stop_point =
            trace.stop_points.iter().find(|stop_point| trace.body + u64::from(stop_point.code_offset) == address)?;
        Some((TranslatedTraceId(index as u32), *stop_point))
    }

    /// Returns the trace that starts at the tracee's `rip`, translating it if need be. `None` means that the
    /// instruction there must be single-stepped.
    pub fn get_or_translate(
        &mut self,
        tracee: &Tracee,
        region: &TranslatableCodeRegion,
        max_length: u8,
    ) -> Result<Option<TranslatedTraceId>> {
        let start = tracee.registers.rip;
        if let Some(&known) = self.by_start.get(&(region.id, start)) {
            return Ok(known);
        }
        let trace = self.push(tracee, region, start, max_length)?;
        self.by_start.insert((region.id, start), trace);
        // Exits to existing traces are linked at once, since a link costs less than the ptrace stop that would ask for
        // it.
        for id in trace.map_or(0..0, |trace| self[trace].first_exit..self.exits.len() as u32).map(TranslatedTraceExitId)
        {
            if let (_, TranslatedTraceExit { kind: TranslatedTraceExitKind::Direct { .. }, pc, .. }) = self.exit(id)
                && let Some(&Some(target)) = self.by_start.get(&(region.id, pc))
            {
                self.link(id, target);
            }
        }
        Ok(trace)
    }

    /// Translates a temporary trace of only the next `length` instructions, in order to stop at an exact count.
    /// [`pop_partial`](Self::pop_partial) must be called before anything else is added to the cache.
    pub fn push_partial(
        &mut self,
        tracee: &Tracee,
        region: &TranslatableCodeRegion,
        length: u8,
    ) -> Result<TranslatedTraceId> {
        self.push(tracee, region, tracee.registers.rip, length)?
            .context("the code changed while it was being translated")
    }

    /// Removes the temporary trace that [`push_partial`](Self::push_partial) added.
    pub fn pop_partial(&mut self) {
        if let Some(trace) = self.traces.pop() {
            self.code_end = trace.body;
            self.exits.truncate(trace.first_exit as usize);
        }
    }

    fn push(
        &mut self,
        tracee: &Tracee,
        region: &TranslatableCodeRegion,
        start: u64,
        max_length: u8,
    ) -> Result<Option<TranslatedTraceId>> {
        let body = self.next_address();
        let first_exit = self.exits.len() as u32;
        let placement = CodeCachePlacement {
            address: body,
            first_exit,
            trap_stub: self.trap_stub,
            instrumentation: &mut self.instrumentation,
        };
        let Some(translation) = translate(tracee, region, start, max_length, placement)? else { return Ok(None) };
        self.commit(&translation.code);
        let id = TranslatedTraceId(self.traces.len() as u32);
        self.exits.extend(translation.exits.into_iter().map(|exit| (id, exit)));
        self.traces.push(CachedTranslatedTrace {
            region: region.id,
            body,
            cost: translation.cost,
            needs_tracer: translation.needs_tracer,
            start,
            expired_stub: translation.expired_stub,
            first_exit,
            stop_points: translation.stop_points.into(),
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

    /// Links `exit` to `target`, so that taking it does not stop for the tracer. Nothing happens for a direct exit to
    /// another region, or if the target needs the tracer.
    pub fn link(&mut self, exit: TranslatedTraceExitId, target: TranslatedTraceId) {
        let (source, exit) = self.exit(exit);
        let CachedTranslatedTrace { region, body, cost, start, expired_stub: expired, needs_tracer: false, .. } =
            self[target]
        else {
            return;
        };
        let address = self.next_address();
        let mut code = CodeBuffer::new(address);
        match exit.kind {
            TranslatedTraceExitKind::Direct { jump } if self[source].region == region => {
                let unused = self[source].cost.remaining_after(exit.executed);
                code.store(layout::SPILL, RCX);
                code.add_to_counter(cost.total() as i32 - unused as i32, body, expired);
                self.commit(&code);
                self.patch_jump(jump, address);
            }
            TranslatedTraceExitKind::Indirect { .. } => {
                let entry = IndirectEntryStub { native: start, address, next_in_chain: code.match_target(start) };
                code.add_to_counter(cost.total() as i32, body, expired);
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

    /// Puts a stub at the head of its chain in the lookup table.
    fn insert(&mut self, entry: IndirectEntryStub) {
        let slot = Self::table_slot(entry.native);
        self.patch_jump(entry.next_in_chain, self.slot(slot));
        self.set_slot(slot, entry.address);
    }

    fn active_entries(&self) -> Vec<IndirectEntryStub> {
        self.active_regions.iter().filter_map(|region| self.entries.get(region)).flatten().copied().collect()
    }

    /// Makes the lookup table hold the traces of these regions and of no others.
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

    /// Discards all translations. This is safe between any two runs, because no stopped process is ever inside the
    /// cache.
    pub fn flush(&mut self) {
        self.activate(&Rc::default());
        self.traces = Vec::new();
        self.exits = Vec::new();
        self.by_start = FxHashMap::default();
        self.entries = FxHashMap::default();
        self.code_end = self.stubs_end;
    }
}

impl Index<TranslatedTraceId> for CodeCache {
    type Output = CachedTranslatedTrace;

    fn index(&self, id: TranslatedTraceId) -> &CachedTranslatedTrace {
        &self.traces[id.0 as usize]
    }
}
