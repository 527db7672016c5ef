//! Reads a stopped thread's call stack, with the frames of its interpreter in place of the interpreter's own code.

use crate::frame::StackFrame;
use crate::interpreters::LoadedInterpreter;
use anyhow::Result;
use linux::tracee::Tracee;
use std::fs;
use std::rc::Rc;
use tracer::backtrace::{Backtracer, CodeLocation, LoadedElfObject};
use tracer::objects::ElfCache;

/// Reads the call stacks of the threads of one process, until that process calls `execve`.
pub struct StackReader {
    backtracer: Backtracer,
    /// The list of objects that was last searched for an interpreter.
    searched: Rc<[LoadedElfObject]>,
    interpreter: Option<LoadedInterpreter>,
    program_name: Option<Rc<str>>,
}

impl StackReader {
    pub fn new(objects: &ElfCache) -> Self {
        Self { backtracer: Backtracer::new(objects), searched: Rc::new([]), interpreter: None, program_name: None }
    }

    /// Resolves a run-time address of the tracee to an object file and an address in it.
    pub fn locate(&mut self, tracee: &Tracee, address: u64) -> Result<CodeLocation> {
        self.backtracer.locate(tracee, address)
    }

    /// Returns the name of the process's executable, without its directory.
    pub fn program_name(&mut self, tracee: &Tracee) -> Rc<str> {
        // Only a process that has just been killed has no executable.
        let executable = || fs::read_link(format!("/proc/{}/exe", tracee.pid())).unwrap_or_default();
        self.program_name
            .get_or_insert_with(|| executable().file_name().unwrap_or_default().to_string_lossy().into())
            .clone()
    }

    /// Whether the last stack was that of a Python interpreter whose frames can be read.
    pub fn reads_python_frames(&self) -> bool {
        self.interpreter.as_ref().is_some_and(LoadedInterpreter::is_readable_python)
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
