//! Backtraces of a traced process, in terms that do not depend on where its libraries were loaded.

pub use crate::objects::CodeLocation;

use crate::objects::ElfCache;
use anyhow::Result;
use linux::elf::ElfFile;
use linux::maps::{self, MemoryMapping};
use linux::tracee::Tracee;
use linux::unwind::{FrameRegisters, StackUnwinder};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

const MAX_FRAMES: usize = 96;

/// An ELF file whose code a process has loaded.
#[derive(Clone)]
pub struct LoadedElfObject {
    pub path: Arc<str>,
    pub elf: Rc<ElfFile>,
    /// The run-time address of anything in the file, minus its address in the file.
    pub shift: u64,
}

/// A frame of machine code on a thread's stack.
pub struct UnwoundFrame {
    pub location: CodeLocation,
    pub registers: FrameRegisters,
}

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
    loaded: Rc<[LoadedElfObject]>,
    unwinder: StackUnwinder,
}

impl Backtracer {
    pub fn new(objects: &ElfCache) -> Self {
        Self {
            objects: objects.clone(),
            code_mappings: Vec::new(),
            loaded: Rc::new([]),
            unwinder: StackUnwinder::default(),
        }
    }

    fn refresh(&mut self, tracee: &Tracee) -> Result<()> {
        let mappings = maps::read(tracee.pid())?;
        self.unwinder = StackUnwinder::default();
        let mut loaded = Vec::new();
        let describe = |mapping: &MemoryMapping| {
            let start = CodeLocation::resolve(mapping.range.start, &mappings, &self.objects);
            if let Some(((elf, shift), path)) = self.objects.loaded_at(mapping).zip(start.object.clone()) {
                self.unwinder.add(mapping.range.clone(), shift, &elf);
                loaded.push(LoadedElfObject { path, elf, shift });
            }
            CodeMapping { range: mapping.range.clone(), start }
        };
        self.code_mappings = mappings.iter().filter(|mapping| mapping.executable).map(describe).collect();
        self.loaded = loaded.into();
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

    /// The objects that the process had loaded when its mappings were last read. Each reading makes a new list.
    pub fn loaded_objects(&self) -> &Rc<[LoadedElfObject]> {
        &self.loaded
    }

    /// Returns the tracee's call stack, innermost frame first, as far as it can be unwound.
    pub fn unwind(&mut self, tracee: &Tracee) -> Result<Vec<UnwoundFrame>> {
        let mut frames = self.unwinder.backtrace(tracee, MAX_FRAMES);
        if frames.iter().any(|frame| self.lookup(frame.address).is_none()) {
            self.refresh(tracee)?;
            frames = self.unwinder.backtrace(tracee, MAX_FRAMES);
        }
        let locate =
            |registers: FrameRegisters| Some(UnwoundFrame { location: self.lookup(registers.address)?, registers });
        Ok(frames.into_iter().map_while(locate).collect())
    }
}
