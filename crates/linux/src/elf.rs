//! Symbols, source lines and segments of an ELF file. Places are file offsets, which need no load address.

use crate::memory::Content;
use anyhow::{Context, Result};
use gimli::{EndianRcSlice, LittleEndian};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolFlags, SymbolKind};
use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Function,
    /// Only chooses, at load time, which of several functions has this name.
    Resolver,
    Data,
}

pub struct Symbol {
    pub kind: Kind,
    /// As the linker has it.
    pub raw_name: String,
    /// Addresses as in the file, before relocation.
    pub range: Range<u64>,
}

impl Symbol {
    /// As a programmer writes it.
    pub fn name(&self) -> String {
        addr2line::demangle_auto(self.raw_name.as_str().into(), None).into_owned()
    }
}

pub struct Segment {
    /// Addresses as in the file, before relocation.
    pub range: Range<u64>,
    pub file_range: Range<u64>,
    pub writable: bool,
    pub executable: bool,
}

pub struct Elf {
    pub segments: Vec<Segment>,
    /// In order of address.
    pub symbols: Vec<Symbol>,
    /// The file itself, or the separate one that has its debugging information.
    debug: Content,
    lines: OnceCell<Option<addr2line::Context<EndianRcSlice<LittleEndian>>>>,
}

impl Elf {
    pub fn open(path: &Path) -> Result<Self> {
        let content = Content::of(&File::open(path)?)?;
        let file = object::File::parse(&*content).with_context(|| format!("cannot read {}", path.display()))?;
        let segments = file.segments().map(|segment| {
            let (offset, length) = segment.file_range();
            let range = segment.address()..segment.address() + segment.size();
            let (writable, executable) = (segment.permissions().writable(), segment.permissions().executable());
            Segment { range, file_range: offset..offset + length, writable, executable }
        });
        let segments = segments.collect();
        let mut symbols = symbols_of(&file);
        let separate = separate_debug_file(&file);
        if let Some(debug) = separate.as_ref().and_then(|content| object::File::parse(&**content).ok()) {
            symbols.extend(symbols_of(&debug));
        }
        // Of several names for one place, the last is shown: the one with the fewest leading underscores.
        let underscores = |symbol: &Symbol| symbol.raw_name.bytes().take_while(|&byte| byte == b'_').count();
        symbols.sort_by_cached_key(|symbol| (symbol.range.start, !underscores(symbol), symbol.raw_name.clone()));
        symbols.dedup_by(|a, b| a.range == b.range && a.raw_name == b.raw_name);
        Ok(Self { segments, symbols, debug: separate.unwrap_or(content), lines: OnceCell::new() })
    }

    /// The address, before relocation, of what is at `offset` in the file.
    pub fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| segment.file_range.contains(&offset))?;
        Some(offset - segment.file_range.start + segment.range.start)
    }

    pub fn offset_of(&self, address: u64) -> Option<u64> {
        let segment = self.segments.iter().find(|segment| segment.range.contains(&address))?;
        Some(address - segment.range.start + segment.file_range.start)
    }

    pub fn symbol_at(&self, address: u64) -> Option<&Symbol> {
        let after = self.symbols.partition_point(|symbol| symbol.range.start <= address);
        self.symbols[..after].iter().rev().take(8).find(|symbol| symbol.range.contains(&address))
    }

    pub fn source_line(&self, address: u64) -> Option<(String, u32)> {
        let location = self.lines.get_or_init(|| self.load_lines()).as_ref()?.find_location(address).ok()??;
        Some((location.file?.to_owned(), location.line?))
    }

    fn load_lines(&self) -> Option<addr2line::Context<EndianRcSlice<LittleEndian>>> {
        use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro};
        let file = object::File::parse(&*self.debug).ok()?;
        let dwarf = gimli::Dwarf::load(|id| {
            let needed = !matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro);
            let data = file.section_by_name(id.name()).filter(|_| needed).map(|section| section.uncompressed_data());
            data.transpose().map(|data| EndianRcSlice::new(Rc::from(&*data.unwrap_or_default()), LittleEndian))
        });
        addr2line::Context::from_dwarf(dwarf.ok()?).ok()
    }
}

fn symbols_of(file: &object::File) -> Vec<Symbol> {
    let defined = file.symbols().chain(file.dynamic_symbols()).filter(|symbol| symbol.section_index().is_some());
    let sized = defined.filter(|symbol| symbol.size() > 0).filter_map(|symbol| {
        let kind = match (symbol.flags(), symbol.kind()) {
            (SymbolFlags::Elf { st_info, .. }, _) if st_info.st_type() == object::elf::STT_GNU_IFUNC => Kind::Resolver,
            (_, SymbolKind::Text) => Kind::Function,
            (_, SymbolKind::Data) => Kind::Data,
            _ => return None,
        };
        let raw_name = symbol.name().ok()?.split('@').next()?.to_owned();
        Some(Symbol { kind, raw_name, range: symbol.address()..symbol.address() + symbol.size() })
    });
    sized.collect()
}

/// Where distributions' debug packages put the symbols that they strip.
fn separate_debug_file(file: &object::File) -> Option<Content> {
    let id: String = file.build_id().ok()??.iter().map(|byte| format!("{byte:02x}")).collect();
    let (directory, name) = id.split_at_checked(2)?;
    Content::of(&File::open(format!("/usr/lib/debug/.build-id/{directory}/{name}.debug")).ok()?).ok()
}

/// The kind of processor that an ELF file is for, if it is not 64-bit x86. An error means that it is not ELF.
pub fn foreign_architecture(content: &[u8]) -> Result<Option<String>> {
    let architecture = object::File::parse(content)?.architecture();
    Ok((architecture != object::Architecture::X86_64).then(|| format!("{architecture:?}")))
}
