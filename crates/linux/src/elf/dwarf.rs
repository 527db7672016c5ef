//! Reads DWARF debugging information: source lines, the code of inlined functions, and tail calls.

use addr2line::Context;
use gimli::{AttributeValue, EndianRcSlice, LittleEndian, Reader as _};
use object::{Object, ObjectSection};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

type Reader = EndianRcSlice<LittleEndian>;
type Entry = gimli::DebuggingInformationEntry<Reader>;
type Unit<'a> = gimli::UnitRef<'a, Reader>;

/// The longest chain of references that is followed from an inlined call to the declaration with the function's name.
const MAX_NAME_REFERENCES: usize = 8;

/// A line of source code, according to a program's debugging information.
pub struct SourceLine {
    pub function: Option<String>,
    pub file: String,
    /// The line, unless the compiler has merged the code of several.
    pub number: Option<u32>,
}

/// A function that the compiler has copied into its callers.
pub struct InlinedFunction {
    /// The demangled name, with its namespaces.
    pub name: String,
    /// The addresses of all the copies.
    pub ranges: Vec<Range<u64>>,
}

/// A call that was compiled to a jump, so that its caller leaves no frame on the stack.
pub struct TailCall {
    /// An address inside the jump instruction.
    pub address: u64,
    /// The mangled name of the function that is called.
    pub callee: Option<String>,
}

/// What the entry of a function says about its name.
enum FunctionName {
    Known(String),
    /// The name is in the entry at this offset of `.debug_info`.
    Elsewhere(usize),
}

/// The DWARF sections of one ELF file.
pub(super) struct DwarfInfo {
    // `addr2line` shares its sections through an `Arc`, even if they are used on one thread.
    sections: Arc<gimli::Dwarf<Reader>>,
    lines: Context<Reader>,
}

impl DwarfInfo {
    pub fn load(file: &object::File) -> Option<Self> {
        use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro};
        let sections = gimli::Dwarf::load(|id| {
            let needed = !matches!(id, DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro);
            let data = file.section_by_name(id.name()).filter(|_| needed).map(|section| section.uncompressed_data());
            data.transpose().map(|data| EndianRcSlice::new(Rc::from(&*data.unwrap_or_default()), LittleEndian))
        });
        let sections = Arc::from(sections.ok()?);
        Some(Self { lines: Context::from_arc_dwarf(Arc::clone(&sections)).ok()?, sections })
    }

    /// Returns the source line of an instruction, followed by those of the calls through which it was inlined.
    pub fn source_lines(&self, address: u64) -> Vec<SourceLine> {
        let Ok(mut frames) = self.lines.find_frames(address).skip_all_loads() else { return Vec::new() };
        let line = |frame: addr2line::Frame<_>| {
            let function = frame.function.and_then(|name| Some(name.demangle().ok()?.into_owned()));
            let location = frame.location?;
            Some(SourceLine { function, file: location.file?.to_owned(), number: location.line })
        };
        std::iter::from_fn(|| frames.next().ok()?).filter_map(line).collect()
    }

    /// Lists the tail calls in a range of code that belongs to one function.
    pub fn tail_calls(&self, function: &Range<u64>) -> Vec<TailCall> {
        let Some(unit) = self.lines.find_dwarf_and_unit(function.start).skip_all_loads() else { return Vec::new() };
        let mut calls = Vec::new();
        let mut entries = unit.entries();
        while let Ok(Some(entry)) = entries.next_dfs() {
            calls.extend(read_tail_call(unit, entry).filter(|call| function.contains(&call.address)));
        }
        calls
    }

    /// Lists every function that has been inlined somewhere. This reads all of the debugging information.
    pub fn inlined_functions(&self) -> Vec<InlinedFunction> {
        let mut names = FxHashMap::default();
        let mut copies = FxHashMap::default();
        let mut headers = self.sections.units();
        while let Ok(Some(header)) = headers.next() {
            if let Ok(unit) = self.sections.unit(header) {
                // A unit that is damaged keeps what was read before the damage.
                let _ = collect_functions(unit.unit_ref(&self.sections), &mut names, &mut copies);
            }
        }
        let name_at = |mut offset| {
            for _ in 0..MAX_NAME_REFERENCES {
                match names.get(&offset)? {
                    FunctionName::Known(name) => return Some(name.clone()),
                    FunctionName::Elsewhere(other) => offset = *other,
                }
            }
            None
        };
        let named = |(origin, ranges)| Some(InlinedFunction { name: name_at(origin)?, ranges });
        copies.into_iter().filter_map(named).collect()
    }
}

/// Adds a unit's functions to `names`, and the code of its inlined calls to `copies`. The key of both is the offset of
/// the function's entry.
fn collect_functions(
    unit: Unit,
    names: &mut FxHashMap<usize, FunctionName>,
    copies: &mut FxHashMap<usize, Vec<Range<u64>>>,
) -> gimli::Result<()> {
    // The namespaces and classes around the current entry, each with its depth in the tree.
    let mut scopes: Vec<(isize, String)> = Vec::new();
    let mut entries = unit.entries();
    while let Some(entry) = entries.next_dfs()? {
        scopes.truncate(scopes.partition_point(|(depth, _)| *depth < entry.depth()));
        match entry.tag() {
            gimli::DW_TAG_namespace | gimli::DW_TAG_class_type | gimli::DW_TAG_structure_type => {
                scopes.extend(text(unit, entry, gimli::DW_AT_name).map(|name| (entry.depth(), name)));
            }
            gimli::DW_TAG_subprogram => {
                let offset = entry.offset().to_debug_info_offset(&unit.header).map(|offset| offset.0);
                names.extend(offset.zip(function_name(unit, entry, &scopes)));
            }
            gimli::DW_TAG_inlined_subroutine => {
                let Some(origin) = reference(unit, entry, gimli::DW_AT_abstract_origin) else { continue };
                let mut ranges = unit.die_ranges(entry)?;
                while let Some(range) = ranges.next()? {
                    // The linker moves code that it has discarded to address 0.
                    if range.begin != 0 {
                        copies.entry(origin).or_default().push(range.begin..range.end);
                    }
                }
            }
            _ => {}
        }
    }
    Ok(())
}

fn function_name(unit: Unit, entry: &Entry, scopes: &[(isize, String)]) -> Option<FunctionName> {
    if let Some(mangled) = text(unit, entry, gimli::DW_AT_linkage_name) {
        return Some(FunctionName::Known(addr2line::demangle_auto(mangled.into(), None).into_owned()));
    }
    let declaration = reference(unit, entry, gimli::DW_AT_specification);
    if let Some(offset) = declaration.or_else(|| reference(unit, entry, gimli::DW_AT_abstract_origin)) {
        return Some(FunctionName::Elsewhere(offset));
    }
    let namespaces: String = scopes.iter().map(|(_, scope)| format!("{scope}::")).collect();
    Some(FunctionName::Known(namespaces + &text(unit, entry, gimli::DW_AT_name)?))
}

/// Reads an entry as a tail call, in the form of DWARF 5 or in that of the older GNU extension.
fn read_tail_call(unit: Unit, entry: &Entry) -> Option<TailCall> {
    entry.attr_value(gimli::DW_AT_call_tail_call).or_else(|| entry.attr_value(gimli::DW_AT_GNU_tail_call))?;
    let address_in = |attribute| unit.attr_address(entry.attr_value(attribute)?).ok()?;
    let end = || address_in(gimli::DW_AT_call_return_pc).or_else(|| address_in(gimli::DW_AT_low_pc));
    let address = address_in(gimli::DW_AT_call_pc).or_else(|| end()?.checked_sub(1))?;
    let origin = entry.attr_value(gimli::DW_AT_call_origin).or_else(|| entry.attr_value(gimli::DW_AT_abstract_origin));
    let callee = match origin {
        Some(AttributeValue::UnitRef(offset)) => unit.entry(offset).ok(),
        _ => None,
    };
    let name_of =
        |callee| text(unit, &callee, gimli::DW_AT_linkage_name).or_else(|| text(unit, &callee, gimli::DW_AT_name));
    Some(TailCall { address, callee: callee.and_then(name_of) })
}

fn text(unit: Unit, entry: &Entry, attribute: gimli::DwAt) -> Option<String> {
    Some(unit.attr_string(entry.attr_value(attribute)?).ok()?.to_string_lossy().ok()?.into_owned())
}

/// Reads an attribute that refers to another entry, as that entry's offset in `.debug_info`.
fn reference(unit: Unit, entry: &Entry, attribute: gimli::DwAt) -> Option<usize> {
    match entry.attr_value(attribute)? {
        AttributeValue::UnitRef(offset) => Some(offset.to_debug_info_offset(&unit.header)?.0),
        AttributeValue::DebugInfoRef(offset) => Some(offset.0),
        _ => None,
    }
}
