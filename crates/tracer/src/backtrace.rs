//! Backtraces of a traced process, in terms that do not depend on where its libraries were loaded.

pub use crate::objects::CodeLocation;

use crate::objects::ElfCache;
use anyhow::Result;
use linux::maps::{self, MemoryMapping};
use linux::tracee::Tracee;
use linux::unwind::StackUnwinder;
use std::ops::Range;

const MAX_FRAMES: usize = 48;

/// An executable mapping of the process.
struct CodeMapping {
    range: Range<u64>,
    /// The location of the mapping's first byte.
    start: CodeLocation,
}

/// Unwinds the stacks of one process and resolves its code addresses. It caches the process's mappings, and rereads
/// them when it meets an unknown address.
pub struct Backtracer {
    objects: ElfCache,
    code_mappings: Vec<CodeMapping>,
    unwinder: StackUnwinder,
}

impl Backtracer {
    pub fn new(objects: &ElfCache) -> Self {
        Self { objects: objects.clone(), code_mappings: Vec::new(), unwinder: StackUnwinder::default() }
    }

    fn refresh(&mut self, tracee: &Tracee) -> Result<()> {
        let mappings = maps::read(tracee.pid())?;
        self.unwinder = StackUnwinder::default();
        let describe = |mapping: &MemoryMapping| {
            if let Some((elf, shift)) = self.objects.loaded_at(mapping) {
                self.unwinder.add(mapping.range.clone(), shift, &elf);
            }
            CodeMapping {
                range: mapping.range.clone(),
                start: CodeLocation::resolve(mapping.range.start, &mappings, &self.objects),
            }
        };
        self.code_mappings = mappings.iter().filter(|mapping| mapping.executable).map(describe).collect();
        Ok(())
    }

    fn lookup(&self, address: u64) -> Option<CodeLocation> {
        let CodeMapping { range, start } = self.code_mappings.iter().find(|code| code.range.contains(&address))?;
        Some(CodeLocation { object: start.object.clone(), address: start.address.wrapping_add(address - range.start) })
    }

    /// Resolves a run-time address of the tracee to an object file and an address in it.
    pub fn locate(&mut self, tracee: &Tracee, address: u64) -> Result<CodeLocation> {
        if self.lookup(address).is_none() {
            self.refresh(tracee)?;
        }
        Ok(self.lookup(address).unwrap_or(CodeLocation { object: None, address }))
    }

    /// Returns the tracee's call stack, innermost frame first, as far as it can be unwound.
    pub fn backtrace(&mut self, tracee: &Tracee) -> Result<Vec<CodeLocation>> {
        let mut addresses = self.unwinder.backtrace(tracee, MAX_FRAMES);
        if addresses.iter().any(|&address| self.lookup(address).is_none()) {
            self.refresh(tracee)?;
            addresses = self.unwinder.backtrace(tracee, MAX_FRAMES);
        }
        Ok(addresses.into_iter().map_while(|address| self.lookup(address)).collect())
    }
}
