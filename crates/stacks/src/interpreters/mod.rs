//! Reads the frames of interpreted programs from the memory of their interpreters, without running any code there.
//!
//! A faulted or half-started process may hold anything, so every read can fail and every walk has a bound. A reader
//! that meets something unexpected returns the frames that it has so far.

mod cpython;
mod cpython_lines;
mod hotspot;
mod hotspot_streams;
mod hotspot_tables;
mod javascript_lines;
mod memory;
mod v8;
mod v8_heap;

use crate::frame::ScriptFrame;
use linux::elf::ElfFile;
use linux::tracee::Tracee;
use memory::{FrameSource, ProcessMemory, TraceePageCache};
use tracer::backtrace::{LoadedElfObject, UnwoundFrame};

/// An interpreter or virtual machine whose frames can be read.
#[derive(Clone, Copy)]
enum InterpreterKind {
    CPython,
    HotSpot,
    V8,
}

impl InterpreterKind {
    /// Recognises an interpreter by a variable that it exports for debuggers.
    fn in_file(elf: &ElfFile) -> Option<Self> {
        let markers =
            [("_PyRuntime", Self::CPython), ("gHotSpotVMStructs", Self::HotSpot), ("v8dbg_off_fp_function", Self::V8)];
        markers.into_iter().find(|(variable, _)| elf.variable_address(variable).is_some()).map(|(_, kind)| kind)
    }
}

/// Whether an ELF file holds an interpreter of a kind whose frames can be read.
pub fn has_readable_interpreter(elf: &ElfFile) -> bool {
    InterpreterKind::in_file(elf).is_some()
}

/// The interpreter that a process has loaded.
pub struct LoadedInterpreter {
    pub object: LoadedElfObject,
    kind: InterpreterKind,
    /// The reader, once the interpreter has started far enough to describe itself.
    source: Option<Box<dyn FrameSource>>,
}

impl LoadedInterpreter {
    pub fn find_in(object: &LoadedElfObject) -> Option<Self> {
        Some(Self { kind: InterpreterKind::in_file(&object.elf)?, object: object.clone(), source: None })
    }

    pub fn is_readable_python(&self) -> bool {
        matches!(self.kind, InterpreterKind::CPython) && self.source.is_some()
    }

    /// Returns the interpreted frames of the tracee's thread, innermost first. `native` is its stack of machine code.
    pub fn frames(&mut self, tracee: &Tracee, native: &[UnwoundFrame]) -> Vec<ScriptFrame> {
        let pages = TraceePageCache::new(tracee);
        let memory = ProcessMemory(&pages);
        if self.source.is_none() {
            self.source = self.open(memory);
        }
        let mut frames = Vec::new();
        if let Some(source) = &mut self.source {
            source.read_frames(memory, native, &mut frames);
        }
        frames
    }

    fn open(&self, memory: ProcessMemory) -> Option<Box<dyn FrameSource>> {
        Some(match self.kind {
            InterpreterKind::CPython => Box::new(cpython::CPythonFrames::open(memory, &self.object)?),
            InterpreterKind::HotSpot => Box::new(hotspot::HotSpotFrames::open(memory, &self.object)?),
            InterpreterKind::V8 => Box::new(v8::V8Frames::open(memory, &self.object)?),
        })
    }
}
