//! The ELF files of a program and its libraries, locations in their code, and lookup of symbols by the names that users
//! give.

pub use crate::symbol_names::{is_entry_point_named, is_name_for, matches_name, plain_function_name, short_name};

use linux::elf::{ElfFile, ElfSymbol, ElfSymbolKind};
use linux::maps::MemoryMapping;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

/// A cache of parsed ELF files by path. Clones share it, so that each file is read once.
#[derive(Clone, Default)]
pub struct ElfCache(Rc<RefCell<FxHashMap<PathBuf, Option<Rc<ElfFile>>>>>);

impl ElfCache {
    /// Returns the parsed file. Returns `None` for a file that is not ELF, or that exists only in a run's own file
    /// tree.
    pub fn open(&self, path: &Path) -> Option<Rc<ElfFile>> {
        self.0.borrow_mut().entry(path.into()).or_insert_with(|| ElfFile::open(path).ok().map(Rc::new)).clone()
    }

    /// Returns the ELF file that contains a code location.
    pub fn for_location(&self, frame: &CodeLocation) -> Option<Rc<ElfFile>> {
        self.open(Path::new(frame.object.as_deref()?))
    }

    /// Whether a location is the first instruction of the function with this name.
    pub fn is_function_entry(&self, frame: &CodeLocation, name: &str) -> bool {
        self.for_location(frame).is_some_and(|elf| {
            let first = elf.symbols.partition_point(|symbol| symbol.range.start < frame.address);
            let mut here = elf.symbols[first..].iter().take_while(|symbol| symbol.range.start == frame.address);
            here.any(|symbol| is_entry_point_named(symbol, name))
        })
    }

    /// Whether a location is in a sanitizer's runtime, whether that is a library or is linked into the program.
    pub fn is_in_sanitizer(&self, frame: &CodeLocation) -> bool {
        const LIBRARIES: [&str; 6] = ["libasan.", "libubsan.", "liblsan.", "libtsan.", "libhwasan.", "libclang_rt."];
        let has_sanitizer_symbol = |elf: Rc<ElfFile>| {
            elf.symbol_at(frame.address).is_some_and(|symbol| symbol.raw_name.starts_with("_ZN11__sanitizer"))
        };
        LIBRARIES.iter().any(|start| frame.file_name().starts_with(start))
            || (!frame.is_in_runtime() && self.for_location(frame).is_some_and(has_sanitizer_symbol))
    }

    /// Lists the objects whose code is among a process's mappings, each with its relocation offset.
    pub fn all_loaded(&self, mappings: &[MemoryMapping]) -> Vec<(Rc<ElfFile>, u64)> {
        mappings.iter().filter_map(|mapping| self.loaded_at(mapping)).collect()
    }

    /// Returns the object that an executable mapping belongs to, and its relocation offset: the run-time address minus
    /// the address in the file.
    pub fn loaded_at(&self, mapping: &MemoryMapping) -> Option<(Rc<ElfFile>, u64)> {
        let elf = self.open(&mapped_file(mapping).filter(|_| mapping.executable)?)?;
        let end = mapping.offset + mapping.size();
        // A mapping is rounded to pages, and so can take in the edges of the segments beside its own.
        let segment = elf.segments.iter().max_by_key(|segment| {
            segment.file_range.end.min(end).saturating_sub(segment.file_range.start.max(mapping.offset))
                * if segment.executable { 1 << 16 } else { 1 }
        })?;
        let in_file = segment.range.start.wrapping_sub(segment.file_range.start).wrapping_add(mapping.offset);
        let shift = mapping.range.start.wrapping_sub(in_file);
        Some((elf, shift))
    }
}

/// The path of the file behind a mapping as the sandboxed program sees it, or `None` for anonymous memory.
pub fn mapped_file(mapping: &MemoryMapping) -> Option<PathBuf> {
    mapping.is_file().then(|| sandbox::inner_path(&mapping.name))
}

/// Whether a path is that of glibc's dynamic loader.
pub fn is_loader(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    name.starts_with(b"ld-linux") || name.starts_with(b"ld-2.")
}

/// Whether a mapping holds a part of glibc's dynamic loader.
pub fn is_loader_mapping(mapping: &MemoryMapping) -> bool {
    is_loader(&mapping.name)
}

/// Lists the function symbols of an ELF file that match a name that a user gave.
pub fn functions_named<'a>(elf: &'a ElfFile, name: &'a str) -> impl Iterator<Item = &'a ElfSymbol> {
    elf.symbols.iter().filter(move |symbol| symbol.kind == ElfSymbolKind::Function && matches_name(symbol, name))
}

/// The location of an instruction, as an object file and an address in it. It is the same wherever the object is
/// loaded.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CodeLocation {
    /// The path of the program or library, or `None` for generated code.
    pub object: Option<Arc<str>>,
    /// The address as a disassembler of the object file shows it.
    pub address: u64,
}

impl CodeLocation {
    /// Converts a run-time address in a process with these mappings to a location.
    pub fn resolve(address: u64, mappings: &[MemoryMapping], objects: &ElfCache) -> Self {
        let mapping = mappings.iter().find(|mapping| mapping.range.contains(&address));
        let shift = mapping.and_then(|mapping| objects.loaded_at(mapping)).map_or(0, |(_, shift)| shift);
        let object = mapping.and_then(mapped_file).map(|file| file.to_string_lossy().into());
        Self { object, address: address.wrapping_sub(shift) }
    }

    fn file_name(&self) -> &str {
        self.object.as_deref().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }

    /// Whether the location is in glibc's dynamic loader. Another C library may be its own loader, and its calls then
    /// count as the program's.
    pub fn is_in_loader(&self) -> bool {
        is_loader(Path::new(self.file_name()))
    }

    /// Whether the location is in the C or C++ runtime, which makes system calls only on behalf of other code.
    pub fn is_in_runtime(&self) -> bool {
        let libraries = ["libc.so", "libc-2.", "libpthread", "libstdc++", "libc++", "ld-"];
        libraries.iter().any(|start| self.file_name().starts_with(start))
    }
}
