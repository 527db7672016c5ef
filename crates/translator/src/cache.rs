//! The code cache: memory that is shared with every tracee, and the index of the translated traces in it.
//!
//! A direct branch is linked only within its own region, so a region's traces can be entered from outside only through
//! a [lookup table](crate::lookup_table). That table always holds exactly the regions of the process that is about to
//! run, which is how processes with different code can share one cache.

use crate::counter::TraceInstructionCounts;
use crate::emit::{CodeBuffer, JumpFixup, RAX, RCX};
use crate::generated_code::GeneratedCodeSource;
use crate::layout::{self, BASE};
use crate::lookup_table::{self, IndirectEntryStub, LookupTables};
use crate::regions::{CodeRegionId, MappedCode, TranslatableCodeRegion};
use crate::trace::{
    CodeCachePlacement, InstrumentationOptions, PermanentStubs, TranslatedCodeStopPoint, TranslatedTraceExit,
    TranslatedTraceExitKind,
};
use crate::translate::translate;
use crate::{inline_calls, inline_switches};
use anyhow::{Context, Result};
use linux::memory::TraceeSharedMemory;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use std::ops::{Index, Range};

/// The cache counts as full when less than this is free. It is more than any one trace and its links need.
const HEADROOM: u64 = 64 << 10;
/// The most translations that are kept of the different code that has been generated at one address.
const MAX_VERSIONS: usize = 12;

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
    /// The address at which other traces enter this one. For generated code, it leads to `body` through a check.
    entry: u64,
    /// The bytes that were translated, if they are generated code.
    source: Option<GeneratedCodeSource>,
    /// The translation of the other code that has been generated at the same address, which is tried next.
    next_version: Option<TranslatedTraceId>,
    pub cost: TraceInstructionCounts,
    /// Whether the tracer must record the memory accesses of the first instruction. Such a trace is never linked to.
    pub needs_tracer: bool,
    /// The address in the program at which the trace starts.
    pub start: u64,
    expired_stub: u64,
    first_exit: u32,
    stop_points: Box<[TranslatedCodeStopPoint]>,
}

/// The memory that holds translated code, shared with the tracees, and the index of the traces in it.
pub struct CodeCache {
    memory: TraceeSharedMemory,
    stubs: PermanentStubs,
    /// The `rip` of a process that has trapped to the tracer through a trace's exit.
    trap_address: u64,
    /// The end of the permanent stubs, where the first trace starts.
    stubs_end: u64,
    code_end: u64,
    /// The traces, in order of their address in the cache.
    traces: Vec<CachedTranslatedTrace>,
    exits: Vec<(TranslatedTraceId, TranslatedTraceExit)>,
    /// The trace that starts at each program address, or `None` if the instruction there must be single-stepped.
    /// For generated code it is the first of the versions.
    by_start: FxHashMap<(CodeRegionId, u64), Option<TranslatedTraceId>>,
    lookup_tables: LookupTables,
    /// The instrumentation to add to traces that are translated from this point on.
    pub instrumentation: InstrumentationOptions,
}

impl CodeCache {
    pub fn new() -> Result<Self> {
        // The first stub is for an indirect branch whose target is not in the lookup table, and falls through.
        let mut stubs = CodeBuffer::new(lookup_table::MISS_STUB);
        stubs.load(RAX, layout::SPILLED_RAX);
        stubs.load(RCX, layout::SPILL);
        let trap = stubs.current_address();
        stubs.trap_to_tracer();
        let trap_address = stubs.current_address();
        inline_switches::emit_stub(&mut stubs, trap);
        let inline_call = stubs.current_address();
        inline_calls::emit_stub(&mut stubs);
        let mut memory = TraceeSharedMemory::new("clock", lookup_table::CACHE_FILE_SIZE)?;
        memory.write(layout::CODE - BASE, &stubs.bytes);
        let stubs_end = stubs.current_address();
        Ok(Self {
            memory,
            stubs: PermanentStubs { trap, inline_call, inline_switch: trap_address },
            trap_address,
            stubs_end,
            code_end: stubs_end,
            traces: Vec::new(),
            exits: Vec::new(),
            by_start: FxHashMap::default(),
            lookup_tables: LookupTables::default(),
            instrumentation: InstrumentationOptions::default(),
        })
    }

    /// Maps the cache into a program that has just been loaded, and returns the number of its lookup table.
    pub fn map_into(&mut self, tracee: &mut Tracee) -> Result<usize> {
        let executable = std::fs::read_link(format!("/proc/{}/exe", tracee.pid()))?;
        let number = self.lookup_tables.number_for(executable.file_name().unwrap_or_default(), &mut self.memory);
        let data = (BASE..layout::LOOKUP_TABLE, 0, libc::PROT_WRITE);
        let table = (layout::LOOKUP_TABLE..layout::CODE, lookup_table::file_offset(number), 0);
        let code = (layout::CODE..layout::END, layout::CODE - BASE, libc::PROT_EXEC);
        tracee.map_shared(self.memory.descriptor(), &[data, table, code])?;
        Ok(number)
    }

    /// Reads one of the words that translated code shares with the tracer. [`layout`] lists their addresses.
    pub fn slot(&self, address: u64) -> u64 {
        self.memory.read_word(address - BASE)
    }

    pub fn set_slot(&mut self, address: u64, value: u64) {
        self.write_data(address, &value.to_ne_bytes());
    }

    pub fn write_data(&mut self, address: u64, bytes: &[u8]) {
        self.memory.write(address - BASE, bytes);
    }

    /// Returns the `rip` of a process that has trapped to the tracer through a trace's exit.
    pub fn trap_address(&self) -> u64 {
        self.trap_address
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
        bounds: &Range<u64>,
        max_length: u8,
    ) -> Result<Option<TranslatedTraceId>> {
        let start = tracee.registers.rip;
        let first = self.by_start.get(&(region.id, start)).copied();
        if let Some(known) = first.filter(|_| !region.is_generated()) {
            return Ok(known);
        }
        let is_current = |&version: &TranslatedTraceId| {
            self[version].source.as_ref().is_some_and(|source| source.is_unchanged(tracee, start, bounds))
        };
        if let Some(version) = self.versions(first.flatten()).find(is_current) {
            return Ok(Some(version));
        }
        let trace = self.push(tracee, region, bounds, max_length)?;
        match first.flatten() {
            Some(first) => trace.into_iter().for_each(|trace| self.add_version(first, trace)),
            None => drop(self.by_start.insert((region.id, start), trace)),
        }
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

    fn versions(&self, first: Option<TranslatedTraceId>) -> impl Iterator<Item = TranslatedTraceId> {
        std::iter::successors(first, |&version| self[version].next_version)
    }

    /// Adds a translation of changed code to the versions that begin with `first`. Other traces link to the first
    /// version, so the new one is put right after it.
    fn add_version(&mut self, first: TranslatedTraceId, new: TranslatedTraceId) {
        if let Some(older) = self[first].next_version.filter(|_| self.versions(Some(first)).count() < MAX_VERSIONS) {
            self.chain_versions(new, older);
        }
        self.chain_versions(first, new);
    }

    /// Makes execution go on to the version `next` whenever the code of the version `outdated` has changed.
    fn chain_versions(&mut self, outdated: TranslatedTraceId, next: TranslatedTraceId) {
        self.traces[outdated.0 as usize].next_version = Some(next);
        if let Some(jump) = self[outdated].source.as_ref().map(|source| source.if_changed) {
            self.link_directly(jump, self[outdated].cost.total(), next);
        }
    }

    /// Translates a temporary trace of only the next `length` instructions, in order to stop at an exact count.
    /// [`pop_partial`](Self::pop_partial) must be called before anything else is added to the cache.
    pub fn push_partial(
        &mut self,
        tracee: &Tracee,
        region: &TranslatableCodeRegion,
        bounds: &Range<u64>,
        length: u8,
    ) -> Result<TranslatedTraceId> {
        self.push(tracee, region, bounds, length)?.context("the code changed while it was being translated")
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
        bounds: &Range<u64>,
        max_length: u8,
    ) -> Result<Option<TranslatedTraceId>> {
        let start = tracee.registers.rip;
        let body = self.next_address();
        let first_exit = self.exits.len() as u32;
        let placement = CodeCachePlacement {
            address: body,
            first_exit,
            stubs: self.stubs,
            instrumentation: &mut self.instrumentation,
        };
        let Some(translation) = translate(tracee, region, bounds, start, max_length, placement)? else {
            return Ok(None);
        };
        self.commit(&translation.code);
        let id = TranslatedTraceId(self.traces.len() as u32);
        self.exits.extend(translation.exits.into_iter().map(|exit| (id, exit)));
        self.traces.push(CachedTranslatedTrace {
            region: region.id,
            body,
            entry: translation.entry,
            source: translation.source,
            next_version: None,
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

    /// Commits a stub, and makes `jump` lead to it.
    fn redirect(&mut self, jump: JumpFixup, stub: &CodeBuffer) {
        self.memory.write(jump.0 - BASE, &jump.displacement_to(self.next_address()));
        self.commit(stub);
    }

    /// Links `exit` to `target`, so that taking it does not stop for the tracer. Nothing happens if the target needs the
    /// tracer.
    pub fn link(&mut self, exit: TranslatedTraceExitId, target: TranslatedTraceId) {
        // Generated code is always entered by its first version, from which the others are reached.
        let target = self.by_start.get(&(self[target].region, self[target].start)).copied().flatten().unwrap_or(target);
        let CachedTranslatedTrace { region, entry, cost, start, expired_stub, needs_tracer: false, .. } = self[target]
        else {
            return;
        };
        match (exit.0 != inline_switches::SWITCH_EXIT).then(|| self.exit(exit)) {
            Some((source, TranslatedTraceExit { kind: TranslatedTraceExitKind::Direct { jump }, executed, .. })) => {
                let unused = self[source].cost.remaining_after(executed);
                match self[source].region == region {
                    true => self.link_directly(jump, unused, target),
                    false => self.link_through_table(jump, source, unused, start),
                }
            }
            None | Some((_, TranslatedTraceExit { kind: TranslatedTraceExitKind::Indirect { .. }, .. })) => {
                let address = self.next_address();
                let mut code = CodeBuffer::new(address);
                let stub = IndirectEntryStub { native: start, address, next_in_chain: code.match_target(start) };
                code.add_to_counter(cost.total() as i32, entry, expired_stub);
                self.commit(&code);
                self.lookup_tables.add(region, stub, &mut self.memory);
            }
            _ => {}
        }
    }

    /// Makes `jump` enter `target`. `unused` is what the counter was charged for instructions that the jump skips.
    fn link_directly(&mut self, jump: JumpFixup, unused: u64, target: TranslatedTraceId) {
        let CachedTranslatedTrace { entry, cost, expired_stub, needs_tracer, .. } = self[target];
        let mut code = CodeBuffer::new(self.next_address());
        code.store(layout::SPILL, RCX);
        // The stub for an expired counter leads to the tracer.
        let destination = if needs_tracer { expired_stub } else { entry };
        code.add_to_counter(cost.total() as i32 - unused as i32, destination, expired_stub);
        self.redirect(jump, &code);
    }

    /// Turns a jump of `source` to the program address `target`, which lies in another region, into an indirect branch.
    fn link_through_table(&mut self, jump: JumpFixup, source: TranslatedTraceId, unused: u64, target: u64) {
        let kind = TranslatedTraceExitKind::Indirect { stack_change: 0 };
        self.exits.push((source, TranslatedTraceExit { kind, pc: target, executed: self[source].cost.length }));
        let mut code = CodeBuffer::new(self.next_address());
        code.store(layout::SPILL, RCX);
        code.adjust_counter(-(unused as i32));
        code.load_immediate(RCX, target);
        code.indirect_lookup(self.exits.len() as u32 - 1);
        self.redirect(jump, &code);
    }

    /// Prepares the lookup table of the process that has this code, which is about to run.
    pub fn activate(&mut self, code: &MappedCode) {
        self.lookup_tables.activate(code.lookup_table, &code.regions, &mut self.memory);
    }

    pub fn is_full(&self) -> bool {
        self.code_end + HEADROOM > layout::END
    }

    /// Discards all translations. This is safe between any two runs, because no stopped process is ever inside the
    /// cache.
    pub fn flush(&mut self) {
        self.lookup_tables.clear(&mut self.memory);
        self.traces = Vec::new();
        self.exits = Vec::new();
        self.by_start = FxHashMap::default();
        self.code_end = self.stubs_end;
    }
}

impl Index<TranslatedTraceId> for CodeCache {
    type Output = CachedTranslatedTrace;

    fn index(&self, id: TranslatedTraceId) -> &CachedTranslatedTrace {
        &self.traces[id.0 as usize]
    }
}
