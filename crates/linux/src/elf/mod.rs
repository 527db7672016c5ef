//! Reads the symbols, source lines and segments of an ELF file. All addresses are those in the file, before relocation.

mod dwarf;
mod go;

pub use dwarf::{InlinedFunction, SourceLine, TailCall};

use crate::memory::ReadOnlyFileMmap;
use anyhow::{Context, Result};
use dwarf::DwarfInfo;
use gimli::{LittleEndian, UnwindSection};
use go::GoLineTable;
use object::elf::PT_GNU_RELRO;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolFlags, SymbolKind};
use rustc_hash::FxHashMap;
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
        // The demangler would take a plain name such as `m` for the code of a type.
        match self.raw_name.starts_with('_') {
            true => addr2line::demangle_auto(self.raw_name.as_str().into(), None).into_owned(),
            false => self.raw_name.clone(),
        }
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
    dwarf: OnceCell<Option<DwarfInfo>>,
    go_table: Option<GoLineTable>,
    inlined_functions: OnceCell<Vec<InlinedFunction>>,
    variable_addresses: OnceCell<FxHashMap<String, u64>>,
    /// The addresses of the section `.text`, which has the functions but not the stubs that lead to other objects.
    text: Range<u64>,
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
        let go_table = GoLineTable::find(&file, &content);
        if let Some(table) = go_table.as_ref().filter(|_| file.symbol_table().is_none()) {
            let symbol = |(raw_name, range)| ElfSymbol { kind: ElfSymbolKind::Function, raw_name, range };
            symbols.extend(table.functions(&content).into_iter().map(symbol));
        }
        let text = file.section_by_name(".text").map_or(0..0, |text| text.address()..text.address() + text.size());
        // Of several names for one address the last is shown, which is the one with the fewest leading underscores.
        let underscores = |symbol: &ElfSymbol| symbol.raw_name.bytes().take_while(|&byte| byte == b'_').count();
        symbols.sort_by_cached_key(|symbol| (symbol.range.start, !underscores(symbol), symbol.raw_name.clone()));
        symbols.dedup_by(|a, b| a.range == b.range && a.raw_name == b.raw_name);
        Ok(Self {
            segments,
            symbols,
            content,
            debug_file,
            unwind_tables: OnceCell::new(),
            dwarf: OnceCell::new(),
            go_table,
            inlined_functions: OnceCell::new(),
            variable_addresses: OnceCell::new(),
            text,
        })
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

    /// Returns the address of the variable that has exactly this mangled name.
    pub fn variable_address(&self, raw_name: &str) -> Option<u64> {
        let index = || {
            let variables = self.symbols.iter().filter(|symbol| symbol.kind == ElfSymbolKind::Data);
            variables.map(|symbol| (symbol.raw_name.clone(), symbol.range.start)).collect()
        };
        self.variable_addresses.get_or_init(index).get(raw_name).copied()
    }

    /// Returns the symbol that covers an address. Of several, it is the one that a programmer is likeliest to know.
    pub fn symbol_at(&self, address: u64) -> Option<&ElfSymbol> {
        self.symbols_at(address).next()
    }

    /// Lists the symbols that cover an address, starting with that of [`symbol_at`](Self::symbol_at).
    pub fn symbols_at(&self, address: u64) -> impl Iterator<Item = &ElfSymbol> {
        let after = self.symbols.partition_point(|symbol| symbol.range.start <= address);
        self.symbols[..after].iter().rev().take(8).filter(move |symbol| symbol.range.contains(&address))
    }

    /// Returns the source line of an instruction, followed by those of the calls through which it was inlined.
    pub fn source_lines(&self, address: u64) -> Vec<SourceLine> {
        let from_go_table = self.go_table.as_ref().and_then(|table| table.source_lines(&self.content, address));
        from_go_table.or_else(|| Some(self.dwarf()?.source_lines(address))).unwrap_or_default()
    }

    /// Lists the functions that the compiler has inlined, if the file has debugging information.
    pub fn inlined_functions(&self) -> &[InlinedFunction] {
        self.inlined_functions.get_or_init(|| self.dwarf().map(DwarfInfo::inlined_functions).unwrap_or_default())
    }

    /// Lists the tail calls in a function's code, if the file has debugging information.
    pub fn tail_calls(&self, function: &Range<u64>) -> Vec<TailCall> {
        self.dwarf().map(|dwarf| dwarf.tail_calls(function)).unwrap_or_default()
    }

    /// Returns the start of the data that glibc makes read-only once it has relocated the file. Returns `None` if there
    /// is no such data, or if the file was linked for another C library, which may leave that data writable.
    pub fn glibc_relro_start(&self) -> Option<u64> {
        let file = ElfFile64::<object::Endianness>::parse(&*self.content).ok()?;
        file.section_by_name(".note.ABI-tag")?;
        let endian = file.endian();
        let header = file.elf_program_headers().iter().find(|header| header.p_type(endian) == PT_GNU_RELRO)?;
        Some(header.p_vaddr(endian))
    }

    /// Whether the file is a Go program.
    pub fn is_go(&self) -> bool {
        self.go_table.is_some()
    }

    /// Returns the code of the function that contains an address. In a stripped file the unwind tables still show it.
    pub fn function_range(&self, address: u64) -> Option<Range<u64>> {
        if let Some(symbol) = self.symbol_at(address) {
            return Some(symbol.range.clone());
        }
        let tables = self.unwind_tables();
        let bases = gimli::BaseAddresses::default()
            .set_eh_frame(tables.eh_frame_svma?.start)
            .set_eh_frame_hdr(tables.eh_frame_hdr_svma?.start);
        let (header, entries) = (tables.eh_frame_hdr?, tables.eh_frame?);
        let header = gimli::EhFrameHdr::new(&header, LittleEndian).parse(&bases, 8).ok()?;
        let entries = gimli::EhFrame::new(&entries, LittleEndian);
        let entry = header.table()?.fde_for_address(&entries, &bases, address, gimli::EhFrame::cie_from_offset).ok()?;
        Some(entry.initial_address()..entry.end_address())
    }

    /// Returns the code of the function that the instruction before `return_address` calls, if that is a direct call
    /// of a function in this file.
    pub fn directly_called_function(&self, return_address: u64) -> Option<Range<u64>> {
        const CALL_REL32: u8 = 0xe8;
        let [CALL_REL32, distance @ ..] = self.read::<5>(return_address.checked_sub(5)?)? else { return None };
        let target = return_address.wrapping_add_signed(i32::from_le_bytes(distance).into());
        self.function_range(target).filter(|function| function.start == target && self.text.contains(&target))
    }

    /// Reads the bytes that the file has for an address.
    fn read<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let segment = self.segments.iter().find(|segment| segment.range.contains(&address))?;
        let in_file = self.content.get(segment.file_range.start as usize..segment.file_range.end as usize)?;
        in_file.get((address - segment.range.start) as usize..)?.first_chunk().copied()
    }

    fn dwarf(&self) -> Option<&DwarfInfo> {
        let load = || DwarfInfo::load(&object::File::parse(&**self.debug_file.as_ref().unwrap_or(&self.content)).ok()?);
        self.dwarf.get_or_init(load).as_ref()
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
