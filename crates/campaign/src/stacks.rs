//! Backtraces of one process, in terms that do not depend on where its libraries were loaded.

use crate::objects::{self, Objects};
use anyhow::Result;
use linux::maps::{self, Mapping};
use linux::tracee::Tracee;
use linux::unwind::Unwinder;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::Arc;

const DEEPEST: usize = 48;

/// A place in the code.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// `None` for generated code.
    pub object: Option<Arc<str>>,
    /// As a disassembler of the object shows it.
    pub address: u64,
}

impl Frame {
    pub fn at(address: u64, mappings: &[Mapping], objects: &Objects) -> Self {
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&address));
        let shift = mapping.and_then(|mapping| objects.loaded_at(mapping)).map_or(0, |(_, shift)| shift);
        let object = mapping.and_then(objects::file_of).map(|file| file.to_string_lossy().into());
        Self { object, address: address.wrapping_sub(shift) }
    }

    fn file_name(&self) -> &str {
        self.object.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }

    /// glibc's. Another C library may be its own loader, whose calls are then the program's too.
    pub fn is_in_loader(&self) -> bool {
        ["ld-linux", "ld-2."].iter().any(|start| self.file_name().starts_with(start))
    }

    /// In a library that makes calls only on behalf of others.
    pub fn is_in_runtime(&self) -> bool {
        let libraries = ["libc.so", "libc-2.", "libpthread", "libstdc++", "libc++", "ld-"];
        libraries.iter().any(|start| self.file_name().starts_with(start))
    }
}

struct Code {
    range: Range<u64>,
    /// Of the mapping's first byte.
    start: Frame,
}

pub struct Stacks {
    objects: Objects,
    code: Vec<Code>,
    unwinder: Unwinder,
}

impl Stacks {
    pub fn new(objects: &Objects) -> Self {
        Self { objects: objects.clone(), code: Vec::new(), unwinder: Unwinder::default() }
    }

    fn refresh(&mut self, tracee: &Tracee) -> Result<()> {
        let mappings = maps::of(tracee.pid())?;
        self.unwinder = Unwinder::default();
        let describe = |mapping: &Mapping| {
            if let Some((elf, shift)) = self.objects.loaded_at(mapping) {
                self.unwinder.add(mapping.range.clone(), shift, &elf);
            }
            Code { range: mapping.range.clone(), start: Frame::at(mapping.range.start, &mappings, &self.objects) }
        };
        self.code = mappings.iter().filter(|mapping| mapping.executable).map(describe).collect();
        Ok(())
    }

    fn known(&self, address: u64) -> Option<Frame> {
        let Code { range, start } = self.code.iter().find(|code| code.range.contains(&address))?;
        Some(Frame { object: start.object.clone(), address: start.address.wrapping_add(address - range.start) })
    }

    pub fn locate(&mut self, tracee: &Tracee, address: u64) -> Result<Frame> {
        if self.known(address).is_none() {
            self.refresh(tracee)?;
        }
        Ok(self.known(address).unwrap_or(Frame { object: None, address }))
    }

    /// The innermost frame first, as far as the stack makes sense.
    pub fn backtrace(&mut self, tracee: &Tracee) -> Result<Vec<Frame>> {
        let mut addresses = self.unwinder.backtrace(tracee, DEEPEST);
        if addresses.iter().any(|&address| self.known(address).is_none()) {
            self.refresh(tracee)?;
            addresses = self.unwinder.backtrace(tracee, DEEPEST);
        }
        Ok(addresses.into_iter().map_while(|address| self.known(address)).collect())
    }
}
