//! The symbols of a machine's functions and data, read from ELF files and from lists such as `/proc/kallsyms`.

use crate::gdb::ProcessorDescription;
use anyhow::{Context, Result, ensure};
use linux::elf::{ElfFile, ElfSymbolKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// A symbol from a list is taken to end where the next one starts, unless that is more than this many bytes away.
const MAX_INFERRED_SYMBOL_SIZE: u64 = 1 << 20;
/// The number of symbols at or below an address that are searched for one that contains it.
const MAX_OVERLAPPING_SYMBOLS: usize = 8;

/// The name and address range of a function or variable in a machine.
pub struct MachineSymbol {
    pub name: String,
    /// The addresses that the symbol covers. The range is empty if the symbol's size is not known.
    pub range: Range<u64>,
    /// The name of the file or kernel module that the symbol comes from.
    pub object: String,
    is_code: bool,
}

/// All known symbols of a machine, for looking up names and addresses.
#[derive(Default)]
pub struct MachineSymbolTable {
    /// The symbols, which [`normalize_for`](Self::normalize_for) sorts by address.
    symbols: Vec<MachineSymbol>,
    /// The ELF files among the symbol files, which may have source lines in their debug information.
    elf_files: Vec<PathBuf>,
}

/// Parses a line of a symbol list, such as `ffffffffc0001000 t virtblk_done\t[virtio_blk]`.
fn parse_kallsyms_line(line: &str, object: &str) -> Option<MachineSymbol> {
    let words: Vec<_> = line.split_whitespace().collect();
    let (&[address, kind, name], module) = words.split_first_chunk()?;
    let start = u64::from_str_radix(address, 16).ok().filter(|_| address.len() >= 8 && kind.len() == 1)?;
    let object = module.first().map_or(object, |name| name.trim_matches(['[', ']'])).into();
    Some(MachineSymbol { name: name.into(), range: start..start, object, is_code: "tTwW".contains(kind) })
}

impl MachineSymbolTable {
    /// Reads the symbol files, whose names are relative to `directory`.
    pub fn load(files: &[String], directory: &Path) -> Result<Self> {
        let mut table = Self::default();
        for name in files {
            let path = directory.join(name);
            let count_before = table.symbols.len();
            std::fs::File::open(&path).with_context(|| format!("symbols: cannot open {}", path.display()))?;
            if let Ok(elf) = ElfFile::open(&path) {
                let convert = |symbol: &linux::elf::ElfSymbol| MachineSymbol {
                    name: symbol.name(),
                    range: symbol.range.clone(),
                    object: name.clone(),
                    is_code: symbol.kind != ElfSymbolKind::Data,
                };
                table.symbols.extend(elf.symbols.iter().map(convert));
                table.elf_files.push(path);
            } else {
                let content = std::fs::read(&path)?;
                table.add_kallsyms(String::from_utf8_lossy(&content).trim_start_matches('\u{feff}'), name);
            }
            ensure!(
                table.symbols.len() > count_before,
                "symbols: {name} has none; give an ELF file that is not stripped, or a copy of /proc/kallsyms"
            );
        }
        Ok(table)
    }

    /// Adds the symbols of a list in the format of `/proc/kallsyms`. Sizes are inferred only within an unbroken block
    /// of lines, so the list may have gaps, as the output of `grep -A 1` does.
    pub fn add_kallsyms(&mut self, text: &str, object: &str) {
        let mut lines = text.lines().map(|line| parse_kallsyms_line(line, object)).peekable();
        while lines.peek().is_some() {
            let mut block: Vec<_> = lines.by_ref().map_while(|symbol| symbol).collect();
            block.sort_by_key(|symbol| symbol.range.start);
            let starts: Vec<_> = block.iter().map(|symbol| symbol.range.start).collect();
            for MachineSymbol { range, .. } in &mut block {
                let next = starts.get(starts.partition_point(|&start| start <= range.start));
                range.end =
                    next.copied().filter(|next| next - range.start <= MAX_INFERRED_SYMBOL_SIZE).unwrap_or(range.start);
            }
            self.symbols.extend(block);
        }
    }

    /// Sorts the symbols by address. On Arm it first clears bit 0 of function addresses, which only marks Thumb code.
    pub fn normalize_for(&mut self, processor: &ProcessorDescription) {
        for MachineSymbol { range, .. } in self.symbols.iter_mut().filter(|symbol| symbol.is_code && processor.is_arm())
        {
            *range = range.start & !1..range.end & !1;
        }
        self.symbols.sort_by_key(|symbol| symbol.range.start);
    }

    /// Looks up a symbol by its name, which for C++ may leave out the parameters. An ambiguous name is an error.
    pub fn find(&self, name: &str) -> Result<&MachineSymbol> {
        let mut found =
            self.symbols.iter().filter(|symbol| symbol.name == name || symbol.name.split('(').next() == Some(name));
        let first = found.next().with_context(|| {
            let near = input::did_you_mean(name, self.symbols.iter().map(|symbol| symbol.name.clone()));
            format!(
                "there is no symbol {name}; {}",
                near.unwrap_or(
                    "give symbols, or have the machine print its lines of /proc/kallsyms before start".into()
                )
            )
        })?;
        ensure!(
            found.all(|other| other.range.start == first.range.start),
            "several symbols are called {name}; list only the one that is meant"
        );
        Ok(first)
    }

    /// Returns the address of a function's first instruction. `name` may also be an address in hexadecimal.
    pub fn entry_address(&self, name: &str, processor: &ProcessorDescription) -> Result<u64> {
        let start = match crate::spec::parse_address(name) {
            Some(address) => address,
            None => self.find(name)?.range.start,
        };
        Ok(start & !u64::from(processor.is_arm()))
    }

    /// Returns the addresses that a symbol covers, and fails if its size is not known.
    pub fn range_of(&self, name: &str) -> Result<Range<u64>> {
        let range = self.find(name)?.range.clone();
        ensure!(!range.is_empty(), "the size of {name} is not known; list the symbol after it too, as grep -A 1 does");
        Ok(range)
    }

    /// Returns the symbol that covers an address. If several do, it is the one that starts last.
    pub fn symbol_at(&self, address: u64) -> Option<&MachineSymbol> {
        let after = self.symbols.partition_point(|symbol| symbol.range.start <= address);
        self.symbols[..after].iter().rev().take(MAX_OVERLAPPING_SYMBOLS).find(|symbol| symbol.range.contains(&address))
    }

    /// Returns a function that finds the source file and line of an address. The function is not `Send`.
    pub fn source_line_lookup(&self) -> impl Fn(u64) -> Option<(String, u32)> + use<> {
        let files: Vec<_> = self.elf_files.iter().flat_map(|path| ElfFile::open(path)).collect();
        move |address| {
            files.iter().flat_map(|elf| elf.source_lines(address)).find_map(|line| Some((line.file, line.number?)))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listed_symbol_ends_at_its_neighbour_and_never_across_a_gap() {
        let mut symbols = MachineSymbolTable::default();
        symbols.add_kallsyms("hello\n00000020 t b\t[mod]\n00000010 T a\n00000010 T alias\n--\n00000090 D c\n", "list");
        assert_eq!((symbols.range_of("a").unwrap(), symbols.range_of("alias").unwrap()), (0x10..0x20, 0x10..0x20));
        assert!(symbols.range_of("b").is_err() && symbols.find("b").unwrap().object == "mod");
        assert!(symbols.find("c").is_ok() && symbols.symbol_at(0x30).is_none());
    }
}
