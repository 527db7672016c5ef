//! Reads a stopped thread's call stack, with the frames of its interpreter in place of the interpreter's own code.

use crate::frame::StackFrame;
use crate::interpreters::LoadedInterpreter;
use anyhow::Result;
use linux::tracee::Tracee;
use std::rc::Rc;
use tracer::backtrace::{Backtracer, CodeLocation, LoadedElfObject};
use tracer::objects::ElfCache;

/// Reads the call stacks of the threads of one process, until that process calls `execve`.
pub struct StackReader {
    backtracer: Backtracer,
    /// The list of objects that was last searched for an interpreter.
    searched: Rc<[LoadedElfObject]>,
    interpreter: Option<LoadedInterpreter>,
}

impl StackReader {
    pub fn new(objects: &ElfCache) -> Self {
        Self { backtracer: Backtracer::new(objects), searched: Rc::new([]), interpreter: None }
    }

    /// Resolves a run-time address of the tracee to an object file and an address in it.
    pub fn locate(&mut self, tracee: &Tracee, address: u64) -> Result<CodeLocation> {
        self.backtracer.locate(tracee, address)
    }

    /// Returns the tracee's call stack, innermost frame first, as far as it can be read.
    pub fn read(&mut self, tracee: &Tracee) -> Result<Vec<StackFrame>> {
        let native = self.backtracer.unwind(tracee)?;
        let loaded = self.backtracer.loaded_objects();
        if self.interpreter.is_none() && !Rc::ptr_eq(loaded, &self.searched) {
            self.interpreter = loaded.iter().find_map(LoadedInterpreter::find_in);
            self.searched = loaded.clone();
        }
        let script = self.interpreter.as_mut().map(|interpreter| interpreter.frames(tracee, &native));
        let native = native.into_iter().map(|frame| frame.location);
        let (Some(interpreter), Some(script)) = (&self.interpreter, script.filter(|frames| !frames.is_empty())) else {
            return Ok(native.map(StackFrame::Native).collect());
        };
        // The script's frames go where the interpreter was entered last. Further out is a program that embeds it.
        let is_outside =
            |location: &CodeLocation| location.object.as_ref().is_some_and(|path| *path != interpreter.object.path);
        let mut native = native.peekable();
        let mut frames: Vec<_> = std::iter::from_fn(|| native.next_if(is_outside)).map(StackFrame::Native).collect();
        frames.extend(script.into_iter().map(StackFrame::Script));
        frames.extend(native.filter(is_outside).map(StackFrame::Native));
        Ok(frames)
    }
}
