//! Tells the program's own memory accesses from those of its locks and of the rest of its runtime.

use interleaving::SiteRole;
use linux::elf::ElfFile;
use linux::maps::MemoryMapping;
use rustc_hash::FxHashMap;
use stacks::Symbolizer;
use std::path::PathBuf;
use std::rc::Rc;
use tracer::objects::{CodeLocation, ElfCache, mapped_file};
use translator::AccessSite;

/// The starts of the names of the C library's functions whose atomic instructions order the program's threads.
#[rustfmt::skip]
const SYNCHRONISATION_FUNCTIONS: [&str; 7] =
    ["pthread_mutex_", "pthread_cond_", "pthread_rwlock_", "pthread_spin_", "pthread_barrier_", "pthread_once", "sem_"];

/// The file that a mapping of code comes from.
struct MappedObject {
    elf: Rc<ElfFile>,
    /// The location of the mapping's first byte.
    start: CodeLocation,
    is_runtime: bool,
}

/// Gives access sites their roles.
pub struct SiteClassifier {
    objects: ElfCache,
    symbolizer: Symbolizer,
    /// The object behind each mapping so far, by the mapping's name and address, if it can be read.
    mapped: FxHashMap<(PathBuf, u64), Option<MappedObject>>,
}

impl SiteClassifier {
    pub fn new(objects: &ElfCache) -> Self {
        Self { objects: objects.clone(), symbolizer: Symbolizer::new(objects), mapped: FxHashMap::default() }
    }

    pub fn role_of(&mut self, site: AccessSite, mapping: Option<&MemoryMapping>) -> SiteRole {
        // Generated code is the compiled or the interpreted form of the user's.
        let Some(mapping) = mapping else { return SiteRole::Own };
        let object = self.mapped.entry((mapping.name.clone(), mapping.range.start)).or_insert_with(|| {
            let start = CodeLocation::resolve(mapping.range.start, std::slice::from_ref(mapping), &self.objects);
            let is_runtime = stacks::is_runtime_object(&mapped_file(mapping)?);
            Some(MappedObject { elf: self.objects.for_location(&start)?, start, is_runtime })
        });
        // The command may have built the program itself.
        let Some(MappedObject { elf, start, is_runtime }) = object else { return SiteRole::Own };
        if *is_runtime && !site.is_atomic {
            return SiteRole::Runtime;
        }
        let location = CodeLocation { address: start.address + (site.address - mapping.range.start), ..start.clone() };
        let has_name = |matches: fn(&str) -> bool| {
            elf.symbols_at(location.address).any(|symbol| matches(symbol.raw_name.trim_start_matches('_')))
        };
        if has_name(|name| SYNCHRONISATION_FUNCTIONS.iter().any(|start| name.starts_with(start))) {
            // A switch before an unlock has no effect that one before the next event lacks.
            let is_event = site.is_atomic && !has_name(|name| name.contains("unlock"));
            return if is_event { SiteRole::Synchronisation } else { SiteRole::Runtime };
        }
        match *is_runtime || self.symbolizer.instruction(&location).is_runtime() {
            false => SiteRole::Own,
            // These are the locks of a standard library that is linked into the program, but not those of Go's scheduler.
            true if !*is_runtime && site.is_atomic && !has_name(|name| name.starts_with("runtime")) => {
                SiteRole::Synchronisation
            }
            true => SiteRole::Runtime,
        }
    }
}
