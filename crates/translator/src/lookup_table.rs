//! The lookup tables in which translated code finds the target of an indirect branch.
//!
//! A process has one table mapped, which must lead only to the regions that it has. Each executable gets a table of its
//! own, so that a switch between processes seldom has to change one.

use crate::emit::JumpFixup;
use crate::layout::{self, BASE};
use crate::regions::CodeRegionId;
use indexmap::IndexSet;
use linux::memory::TraceeSharedMemory;
use rustc_hash::FxHashMap;
use std::ffi::{OsStr, OsString};
use std::rc::Rc;

/// The number of tables. Any further executables share them.
const MAX_TABLES: usize = 64;
const TABLE_BYTES: u64 = 8 * layout::LOOKUP_TABLE_ENTRIES;

/// The address of the stub at the end of every chain, which stops the process for the tracer.
pub const MISS_STUB: u64 = layout::CODE;
/// The size of the file behind the code cache. The tables follow the code.
pub const CACHE_FILE_SIZE: u64 = file_offset(MAX_TABLES);

/// Returns where a table lies in the file behind the code cache.
pub const fn file_offset(table: usize) -> u64 {
    layout::END - BASE + table as u64 * TABLE_BYTES
}

/// A stub that compares an indirect branch's target with one trace's start, and enters the trace if they match.
#[derive(Clone, Copy)]
pub struct IndirectEntryStub {
    /// The address in the program that the stub matches.
    pub native: u64,
    /// The address of the stub in the cache.
    pub address: u64,
    /// The jump to the next stub of the same table entry, taken if there is no match.
    pub next_in_chain: JumpFixup,
}

/// All lookup tables of a code cache.
#[derive(Default)]
pub struct LookupTables {
    /// The file names of the executables, in the order of their tables.
    executables: IndexSet<OsString>,
    tables: Vec<LookupTable>,
    /// The number of the table of the process that is running.
    current: usize,
}

/// One lookup table, with the stubs that it can lead to. A stub is in one chain, and so belongs to one table.
#[derive(Default)]
struct LookupTable {
    file_offset: u64,
    stubs: FxHashMap<CodeRegionId, Vec<IndirectEntryStub>>,
    /// The regions whose stubs are in the table.
    active: Rc<[CodeRegionId]>,
}

impl LookupTables {
    /// Returns the number of the table for the executable with this file name.
    pub fn number_for(&mut self, executable: &OsStr, memory: &mut TraceeSharedMemory) -> usize {
        let number = self.executables.insert_full(executable.into()).0 % MAX_TABLES;
        if number == self.tables.len() {
            let file_offset = file_offset(number);
            memory.write(file_offset, &MISS_STUB.to_ne_bytes().repeat(layout::LOOKUP_TABLE_ENTRIES as usize));
            self.tables.push(LookupTable { file_offset, ..LookupTable::default() });
        }
        number
    }

    /// Selects a table, and makes it hold the stubs of these regions and of no others.
    pub fn activate(&mut self, number: usize, regions: &Rc<[CodeRegionId]>, memory: &mut TraceeSharedMemory) {
        self.current = number;
        self.tables[number].activate(regions, memory);
    }

    /// Adds a stub for an active region to the selected table.
    pub fn add(&mut self, region: CodeRegionId, stub: IndirectEntryStub, memory: &mut TraceeSharedMemory) {
        let table = &mut self.tables[self.current];
        table.stubs.entry(region).or_default().push(stub);
        table.insert(stub, memory);
    }

    /// Empties every table, and forgets its stubs.
    pub fn clear(&mut self, memory: &mut TraceeSharedMemory) {
        for table in &mut self.tables {
            table.activate(&Rc::default(), memory);
            table.stubs = FxHashMap::default();
        }
    }
}

impl LookupTable {
    fn entry_offset(&self, stub: IndirectEntryStub) -> u64 {
        self.file_offset + 8 * (stub.native % layout::LOOKUP_TABLE_ENTRIES)
    }

    fn stubs_of(&self, region: &CodeRegionId) -> impl Iterator<Item = IndirectEntryStub> + use<'_> {
        self.stubs.get(region).into_iter().flatten().copied()
    }

    /// Puts a stub at the head of its chain.
    fn insert(&self, stub: IndirectEntryStub, memory: &mut TraceeSharedMemory) {
        let entry = self.entry_offset(stub);
        memory.write(stub.next_in_chain.0 - BASE, &stub.next_in_chain.displacement_to(memory.read_word(entry)));
        memory.write(entry, &stub.address.to_ne_bytes());
    }

    fn activate(&mut self, regions: &Rc<[CodeRegionId]>, memory: &mut TraceeSharedMemory) {
        if self.active == *regions {
            return;
        }
        let mut kept = std::mem::replace(&mut self.active, regions.clone());
        // A stub cannot be taken out of the middle of a chain, so removing a region rebuilds the table.
        if kept.iter().any(|region| !regions.contains(region) && self.stubs.contains_key(region)) {
            for stub in std::mem::take(&mut kept).iter().flat_map(|region| self.stubs_of(region)) {
                memory.write(self.entry_offset(stub), &MISS_STUB.to_ne_bytes());
            }
        }
        for stub in regions.iter().filter(|region| !kept.contains(region)).flat_map(|region| self.stubs_of(region)) {
            self.insert(stub, memory);
        }
    }
}
