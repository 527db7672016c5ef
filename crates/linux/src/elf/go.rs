//! Reads `pclntab`, the table from which the Go runtime prints its own tracebacks. Stripping a program leaves it in
//! place. The layouts are those of `runtime/symtab.go`, from Go 1.18 on.

use super::SourceLine;
use object::{Object, ObjectSection};
use std::ops::Range;

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;
/// The index of a function's table that maps each address to a node of its tree of inlined calls.
const PCDATA_INLINE_INDEX: usize = 2;
/// The index of a function's data that holds its tree of inlined calls.
const FUNCDATA_INLINE_TREE: usize = 3;
/// The index of the word `text` in the runtime's `moduledata`.
const MODULE_TEXT_WORD: usize = 22;
const MAX_INLINE_DEPTH: usize = 64;

/// The sizes and offsets that differ between versions of the table.
#[derive(Clone, Copy)]
struct GoTableLayout {
    /// The size of a function's record, whose last byte counts its data.
    function_size: usize,
    inlined_call_size: usize,
    /// The offset of an inlined call's name. The address of the call in its parent follows it.
    inlined_call_name: usize,
    /// The index of the word `gofunc` in `moduledata`, which is the base of the functions' data.
    module_data_word: usize,
}

impl GoTableLayout {
    fn for_magic(magic: u32) -> Option<Self> {
        match magic {
            MAGIC_1_18 => {
                Some(Self { function_size: 40, inlined_call_size: 20, inlined_call_name: 12, module_data_word: 38 })
            }
            MAGIC_1_20 => {
                Some(Self { function_size: 44, inlined_call_size: 16, inlined_call_name: 4, module_data_word: 40 })
            }
            _ => None,
        }
    }
}

/// The position of a Go program's `pclntab` in its file. Every method takes the content of that file.
pub(super) struct GoLineTable {
    layout: GoTableLayout,
    /// The address from which the functions' entries are counted.
    text_start: u64,
    function_count: usize,
    // These are offsets in the file.
    names: usize,
    unit_files: usize,
    file_names: usize,
    value_tables: usize,
    functions: usize,
    function_data: usize,
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// Reads a 32-bit offset or count.
fn size_at(bytes: &[u8], offset: usize) -> Option<usize> {
    u32_at(bytes, offset).map(|size| size as usize)
}

fn word(bytes: &[u8], index: usize) -> Option<u64> {
    Some(u64::from_le_bytes(*bytes.get(8 * index..)?.first_chunk()?))
}

fn string_at(bytes: &[u8], offset: usize) -> Option<String> {
    Some(std::ffi::CStr::from_bytes_until_nul(bytes.get(offset..)?).ok()?.to_string_lossy().into_owned())
}

/// Looks up the value for the instruction that is `offset` bytes into a function. `table` holds pairs of varints: the
/// change of the value, and the length of the code that has the new value.
fn table_value(table: &[u8], offset: u64) -> Option<i64> {
    let mut table = gimli::EndianSlice::new(table, gimli::LittleEndian);
    let mut next = || u32::try_from(gimli::leb128::read::unsigned(&mut table).ok()?).ok();
    let (mut value, mut end) = (-1, 0);
    loop {
        let change = next().filter(|&change| change != 0 || end == 0)?;
        value += i64::from(change >> 1) ^ -i64::from(change & 1);
        end += u64::from(next()?);
        if offset < end {
            return Some(value);
        }
    }
}

impl GoLineTable {
    /// Finds the table of a Go program. Returns `None` for another program, or for a version that is not known.
    pub fn find(file: &object::File, content: &[u8]) -> Option<Self> {
        let section = [".gopclntab", ".data.rel.ro.gopclntab"].iter().find_map(|name| file.section_by_name(name))?;
        let start = usize::try_from(section.file_range()?.0).ok()?;
        let header = content.get(start..)?;
        let layout = GoTableLayout::for_magic(u32_at(header, 0)?)?;
        let header_size = |index| Some(u32::try_from(word(header, index)?).ok()? as usize);
        let part = |index| Some(start + header_size(index)?);
        // `moduledata` begins with pointers to the header and to the functions' names.
        let signature = [section.address(), section.address().checked_add(word(header, 4)?)?].map(u64::to_le_bytes);
        let module = [".go.module", ".noptrdata"].iter().find_map(|name| {
            let data = file.section_by_name(name)?.data().ok()?;
            (0..data.len()).step_by(8).map(|at| &data[at..]).find(|rest| rest.starts_with(signature.as_flattened()))
        })?;
        let data_address = word(module, layout.module_data_word)?;
        let function_data = file.sections().find_map(|section| {
            let (offset, size) = section.file_range()?;
            offset.checked_add(data_address.checked_sub(section.address()).filter(|&inside| inside < size)?)
        })?;
        Some(Self {
            layout,
            text_start: word(module, MODULE_TEXT_WORD)?,
            function_count: header_size(1).filter(|&count| count < header.len() / 8)?,
            names: part(4)?,
            unit_files: part(5)?,
            file_names: part(6)?,
            value_tables: part(7)?,
            functions: part(8)?,
            function_data: usize::try_from(function_data).ok().filter(|&offset| offset < content.len())?,
        })
    }

    /// Returns the code of the function with this index, and the offset of its record in the file.
    fn function(&self, content: &[u8], index: usize) -> Option<(Range<u64>, usize)> {
        let at = self.functions + 8 * index;
        let address = |at| self.text_start.checked_add(u32_at(content, at)?.into());
        Some((address(at)?..address(at + 8)?, self.functions + size_at(content, at + 4)?))
    }

    fn name_at(&self, content: &[u8], reference: usize) -> Option<String> {
        string_at(content, self.names + size_at(content, reference)?)
    }

    /// Lists the name and the code of every function.
    pub fn functions(&self, content: &[u8]) -> Vec<(String, Range<u64>)> {
        let functions = (0..self.function_count).map_while(|index| self.function(content, index));
        functions.filter_map(|(code, record)| Some((self.name_at(content, record + 4)?, code))).collect()
    }

    fn function_at(&self, content: &[u8], address: u64) -> Option<(Range<u64>, usize)> {
        let mut candidates = 0..self.function_count;
        while !candidates.is_empty() {
            let middle = candidates.start.midpoint(candidates.end);
            match self.function(content, middle)? {
                (code, _) if address < code.start => candidates.end = middle,
                (code, _) if address >= code.end => candidates.start = middle + 1,
                found => return Some(found),
            }
        }
        None
    }

    /// Returns the source line of an instruction, followed by those of the calls through which it was inlined. Returns
    /// `None` for code that the table does not describe, such as C.
    pub fn source_lines(&self, content: &[u8], address: u64) -> Option<Vec<SourceLine>> {
        let (code, record) = self.function_at(content, address)?;
        let value = |reference: usize, offset: u64| {
            let table = size_at(content, reference).filter(|&table| table != 0)?;
            u32::try_from(table_value(content.get(self.value_tables + table..)?, offset)?).ok()
        };
        let (file_table, line_table) = (record + 20, record + 24);
        let (table_count, first_unit_file) = (size_at(content, record + 28)?, size_at(content, record + 32)?);
        let tables = record + self.layout.function_size;
        let has_inline_tree =
            table_count > PCDATA_INLINE_INDEX && usize::from(*content.get(tables - 1)?) > FUNCDATA_INLINE_TREE;
        let inlined_call = |offset| {
            let node = value(tables + 4 * PCDATA_INLINE_INDEX, offset).filter(|_| has_inline_tree)? as usize;
            let tree = self.function_data + size_at(content, tables + 4 * (table_count + FUNCDATA_INLINE_TREE))?;
            Some(tree + node * self.layout.inlined_call_size + self.layout.inlined_call_name)
        };
        let mut lines = Vec::new();
        let mut offset = address - code.start;
        for _ in 0..MAX_INLINE_DEPTH {
            let file = size_at(content, self.unit_files + 4 * (first_unit_file + value(file_table, offset)? as usize))?;
            let call = inlined_call(offset);
            lines.push(SourceLine {
                function: self.name_at(content, call.unwrap_or(record + 4)),
                file: string_at(content, self.file_names + file)?,
                number: value(line_table, offset),
            });
            let Some(call) = call else { break };
            offset = u32_at(content, call + 4)?.into();
        }
        Some(lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    #[test]
    fn a_value_table_gives_each_range_of_code_its_value() {
        // The value rises from -1 to 10 for 4 bytes, and then falls to 7 for 130 bytes.
        let table = [22, 4, 5, 0x82, 1, 0];
        let values = [0, 3, 4, 133, 134].map(|offset| table_value(&table, offset));
        assert_eq!(values, [Some(10), Some(10), Some(7), Some(7), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_table_is_read_without_a_panic(
            words in prop::collection::vec(prop_oneof![20 => 0u32..60, 1 => any::<u32>()], 0..80),
            address in 0u64..60,
        ) {
            let content: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            let table = GoLineTable {
                layout: GoTableLayout::for_magic(MAGIC_1_20).unwrap(),
                text_start: 0,
                function_count: 4,
                names: 0,
                unit_files: 0,
                file_names: 0,
                value_tables: 0,
                functions: 0,
                function_data: 0,
            };
            prop_assert!(table.functions(&content).len() <= 4);
            prop_assert!(table.source_lines(&content, address).unwrap_or_default().len() <= MAX_INLINE_DEPTH);
        }
    }
}
