//! Finds the place in the program from which each recorded call is made.

use crate::recorded_run::FileCallPlace;
use anyhow::Result;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use stacks::{CallFileOrigin, CallSiteName, CallSiteTable, RecordedCall, StackReader, SymbolizedStack};
use std::path::Path;
use std::rc::Rc;
use tracer::hook::CallingThread;
use tracer::objects::ElfCache;

/// The stack of a call, and the program that makes it.
#[derive(Clone)]
pub struct CallerStack {
    pub stack: Rc<SymbolizedStack>,
    program: Rc<str>,
}

/// The distinct places from which a run has made its recorded calls.
pub struct CallPlaceTable {
    objects: ElfCache,
    /// A reader for each address space.
    readers: FxHashMap<u64, StackReader>,
    sites: CallSiteTable,
    /// The stack of each place, at the place's index.
    stacks: Vec<Rc<SymbolizedStack>>,
}

impl CallPlaceTable {
    pub fn new() -> Self {
        let objects = ElfCache::default();
        Self { sites: CallSiteTable::new(&objects), objects, readers: FxHashMap::default(), stacks: Vec::new() }
    }

    pub fn read_stack(&mut self, tracee: &Tracee, caller: CallingThread) -> Result<CallerStack> {
        let reader = self.readers.entry(caller.image).or_insert_with(|| StackReader::new(&self.objects));
        Ok(CallerStack { stack: self.sites.symbolize(&reader.read(tracee)?), program: reader.program_name(tracee) })
    }

    /// Returns the index of a call's place. `file` must be the same in every run, as it may go into the site's name.
    pub fn record(&mut self, caller: &CallerStack, name: &str, file: Option<&str>, origin: CallFileOrigin) -> usize {
        let index = self.sites.record(RecordedCall {
            stack: caller.stack.id,
            program: caller.program.clone(),
            name: name.into(),
            file: file.map(Rc::from),
            origin,
            is_read_only: false,
        });
        if index == self.stacks.len() {
            self.stacks.push(caller.stack.clone());
        }
        index
    }

    /// Describes each place. Source files with relative names are looked for in `directory`.
    pub fn finish(self, directory: &Path) -> Vec<FileCallPlace> {
        self.sites
            .name_sites(directory)
            .into_iter()
            .zip(&self.stacks)
            .map(|(site, stack)| describe(site, stack))
            .collect()
    }
}

fn describe(site: CallSiteName, stack: &SymbolizedStack) -> FileCallPlace {
    let mut place = FileCallPlace { site: site.name, backtrace: stack.backtrace(), ..Default::default() };
    if let Some(position) = site.fallback {
        place.function = position.function.as_deref().map(String::from);
        place.file = Some(position.file.to_string());
        place.line = position.line;
    } else if let Some(frame) = stack.leading_frame() {
        place.function = frame.function.as_deref().map(String::from);
        place.file = frame.file.as_deref().map(String::from);
        place.line = frame.line;
        place.object = frame.code.as_ref().and_then(|code| code.object.as_deref()).map(String::from);
        place.address = frame.code.as_ref().map(|code| code.address);
    }
    place
}
