//! Reads the symbols, source lines and segments of an ELF file. All addresses are those in the file, before relocation.

use crate::memory::ReadOnlyFileMmap;
use anyhow::{Context, Result};
use gimli::{EndianRcSlice, LittleEndian};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolFlags, SymbolKind};
use std::cell::OnceCell;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

/// What an ELF symbol names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ElfSymbolKind {
    Function,
    /// A GNU indirect function, whose code only chooses at load time which real function has this name.
    IfuncResolver,
    Data,
}

/// A function or variable in an ELF file's symbol tables.
pub struct ElfSymbol {
    pub kind: ElfSymbolKind,
    /// The symbol's mangled name, without a version.
    pub raw_name: String,
    /// The addresses that it covers, as in the file before relocation.
    pub range: Range<u64>,
}

impl ElfSymbol {
    /// Returns the demangled name, as a programmer writes it.
    pub fn name(&self) -> String {
        addr2line::demangle_auto(self.raw_name.as_str().into(), None).into_owned()
    }
}

/// A loadable segment of an ELF file.
pub struct ElfSegment {
    /// The addresses that it covers, as in the file before relocation.
    pub range: Range<u64>,
    pub file_range: Range<u64>,
    pub writable: bool,
    pub executable: bool,
}

/// A line of source code, according to DWARF debugging information.
pub struct SourceLine {
    pub function: Option<String>,
    pub file: String,
    pub number: u32,
}

pub(crate) type UnwindTables = framehop::ExplicitModuleSectionInfo<Rc<[u8]>>;

/// An ELF executable or library, whose line and unwind tables are parsed when they are first needed.
pub struct ElfFile {
    pub segments: Vec<ElfSegment>,
    /// The symbols that have a size, in order of address.
    pub symbols: Vec<ElfSymbol>,
    content: ReadOnlyFileMmap,
    /// The separate file with the debugging information, if a distribution's debug package has one.
    debug_file: Option<ReadOnlyFileMmap>,
    unwind_tables: OnceCell<UnwindTables>,
    lines: OnceCell<Option<addr2line::Context<EndianRcSlice<LittleEndian>>>>,
}

impl ElfFile {
    pub fn open(path: &Path) -> Result<Self> {
        let content = ReadOnlyFileMmap::map(&File::open(path)?)?;
        let file = object::File::parse(&*content).with_context(|| format!("cannot read {}", path.display()))?;
        let segments = file.segments().map(|segment| {
            let (offset, length) = segment.file_range();
            let range = segment.address()..segment.address() + segment.size();
            let (writable, executable) = (segment.permissions().writable(), segment.permissions().executable());
            ElfSegment { range, file_range: offset..offset + length, writable, executable }
        });
        let segments = segments.collect();
        let mut symbols = read_symbols(&file);
        let debug_file = separate_debug_file(&file);
        if let Some(debug) = debug_file.as_ref().and_then(|content| object::File::parse(&**content).ok()) {
            symbols.extend(read_symbols(&debug));
        }
        // Of several names for one address the last is shown, which is the one with the fewest leading underscores.
        let underscores = |symbol: &ElfSymbol| symbol.raw_name.bytes().take_while(|&byte| byte == b'_').count();
        symbols.sort_by_cached_key(|symbol| (symbol.range.start, !underscores(symbol), symbol.raw_name.clone()));
        symbols.dedup_by(|a, b| a.range == b.range && a.raw_name == b.raw_name);
        Ok(Self { segments, symbols, content, debug_file, unwind_tables: OnceCell::new(), lines: OnceCell::new() })
    }

    pub(crate) fn unwind_tables(&self) -> UnwindTables {
        let load = || {
            let file = object::File::parse(&*self.content).ok();
            let section = |name| {
                let section = file.as_ref()?.section_by_name(name)?;
                Some((section.address()..section.address() + section.size(), Rc::from(section.data().ok()?)))
            };
            let (eh_frame_svma, eh_frame) = section(".eh_frame").unzip();
            let (eh_frame_hdr_svma, eh_frame_hdr) = section(".eh_frame_hdr").unzip();
            UnwindTables { eh_frame_svma, eh_frame, eh_frame_hdr_svma, eh_frame_hdr, ..Default::default() }
        };
        self.unwind_tables.get_or_init(load).clone()
    }

    pub fn symbol_at(&self, address: u64) -> Option<&ElfSymbol> {
        let after = self.symbols.partition_point(|symbol| symbol.range.start <= address);
        self.symbols[..after].iter().rev().take(8).find(|symbol| symbol.range.contains(&address))
    }

    /// Returns the source line of an instruction, followed by those of the calls through which it was inlined.
    pub fn source_lines(&self, address: u64) -> Vec<SourceLine> {
        let lines = self.lines.get_or_init(|| self.load_lines()).as_ref();
        let Some(Ok(mut frames)) = lines.map(|lines| lines.find_frames(address).skip_all_loads()) else {
            return Vec::new();
        };
        let line = |frame: addr2line::Frame<_>| {
            let function = frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
            let location = frame.location?;
            Some(SourceLine { function, file: location.file?.to_owned(), number: location.line? })
        };
        std::iter::from_fn(|| frames.next().ok()?).filter_map(line).collect()
    }

    fn load_lines(&self) -> Option<addr2line::Context<EndianRcSlice<LittleEndian>>> {
        use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro};
        let file = object::File::parse(&**self.debug_file.as_ref().unwrap_or(&self.content)).ok()?;
        let dwarf = gimli::Dwarf::load(|id| {
            let needed = !matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro);
            let data = file.section_by_name(id.name()).filter(|_| needed).map(|section| section.uncompressed_data());
            data.transpose().map(|data| EndianRcSlice::new(Rc::from(&*data.unwrap_or_default()), LittleEndian))
        });
        addr2line::Context::from_dwarf(dwarf.ok()?).ok()
    }
}

fn read_symbols(file: &object::File) -> Vec<ElfSymbol> {
    let defined = file.symbols().chain(file.dynamic_symbols()).filter(|symbol| symbol.section_index().is_some());
    let sized = defined.filter(|symbol| symbol.size() > 0).filter_map(|symbol| {
        let kind = match (symbol.flags(), symbol.kind()) {
            (SymbolFlags::Elf { st_info, .. }, _) if st_info.st_type() == object::elf::STT_GNU_IFUNC => {
                ElfSymbolKind::IfuncResolver
            }
            (_, SymbolKind::Text) => ElfSymbolKind::Function,
            (_, SymbolKind::Data) => ElfSymbolKind::Data,
            _ => return None,
        };
        let raw_name = symbol.name().ok()?.split('@').next()?.to_owned();
        Some(ElfSymbol { kind, raw_name, range: symbol.address()..symbol.address() + symbol.size() })
    });
    sized.collect()
}

/// Opens the file in which a distribution's debug package keeps the stripped symbols, by the build id.
fn separate_debug_file(file: &object::File) -> Option<ReadOnlyFileMmap> {
    let id: String = file.build_id().ok()??.iter().map(|byte| format!("{byte:02x}")).collect();
    let (directory, name) = id.split_at_checked(2)?;
    ReadOnlyFileMmap::map(&File::open(format!("/usr/lib/debug/.build-id/{directory}/{name}.debug")).ok()?).ok()
}

/// Returns the architecture that an ELF file is for, if it is not x86-64. An error means that the content is not ELF.
pub fn foreign_architecture(content: &[u8]) -> Result<Option<String>> {
    let architecture = object::File::parse(content)?.architecture();
    Ok((architecture != object::Architecture::X86_64).then(|| format!("{architecture:?}")))
}
