//! The names of a machine's functions and data, from ELF files and from lists such as `/proc/kallsyms`.

use crate::gdb::ProcessorDescription;
use anyhow::{Context, Result, ensure};
use linux::elf::{ElfFile, ElfSymbolKind};
use std::ops::Range;
use std::path::{Path, PathBuf};

/// In a list, a symbol is taken to end at the next, unless that is further away than this.
const MAX_INFERRED_SYMBOL_SIZE: u64 = 1 << 20;

pub struct MachineSymbol {
    pub name: String,
    /// Empty if its size is not known.
    pub range: Range<u64>,
    /// Its file, or its kernel module.
    pub object: String,
    is_code: bool,
}

#[derive(Default)]
pub struct MachineSymbolTable {
    /// In order of address, once they have been fitted.
    all: Vec<MachineSymbol>,
    /// Those that may have source lines.
    files: Vec<PathBuf>,
}

/// Such as `ffffffffc0001000 t virtblk_done\t[virtio_blk]`.
fn parse_kallsyms_line(line: &str, object: &str) -> Option<MachineSymbol> {
    let words: Vec<_> = line.split_whitespace().collect();
    let (&[address, kind, name], module) = words.split_first_chunk()?;
    let start = u64::from_str_radix(address, 16).ok().filter(|_| address.len() >= 8 && kind.len() == 1)?;
    let object = module.first().map_or(object, |name| name.trim_matches(['[', ']'])).into();
    Some(MachineSymbol { name: name.into(), range: start..start, object, is_code: "tTwW".contains(kind) })
}

impl MachineSymbolTable {
    pub fn load(files: &[String], directory: &Path) -> Result<Self> {
        let mut symbols = Self::default();
        for name in files {
            let (path, before) = (directory.join(name), symbols.all.len());
            std::fs::File::open(&path).with_context(|| format!("symbols: cannot open {}", path.display()))?;
            if let Ok(elf) = ElfFile::open(&path) {
                let own = |it: &linux::elf::ElfSymbol| MachineSymbol {
                    name: it.name(),
                    range: it.range.clone(),
                    object: name.clone(),
                    is_code: it.kind != ElfSymbolKind::Data,
                };
                symbols.all.extend(elf.symbols.iter().map(own));
                symbols.files.push(path);
            } else {
                symbols
                    .add_kallsyms(String::from_utf8_lossy(&std::fs::read(&path)?).trim_start_matches('\u{feff}'), name);
            }
            ensure!(
                symbols.all.len() > before,
                "symbols: {name} has none; give an ELF file that is not stripped, or a copy of /proc/kallsyms"
            );
        }
        Ok(symbols)
    }

    /// Only neighbouring lines tell sizes, so that a list can have gaps, as that of `grep -A 1` has.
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
            self.all.extend(block);
        }
    }

    /// On Arm, the lowest bit of a function's address only says that it is Thumb.
    pub fn normalize_for(&mut self, processor: &ProcessorDescription) {
        for MachineSymbol { range, .. } in self.all.iter_mut().filter(|it| it.is_code && processor.is_arm()) {
            *range = range.start & !1..range.end & !1;
        }
        self.all.sort_by_key(|symbol| symbol.range.start);
    }

    pub fn find(&self, name: &str) -> Result<&MachineSymbol> {
        let mut found = self.all.iter().filter(|it| it.name == name || it.name.split('(').next() == Some(name));
        let first = found.next().with_context(|| {
            let near = input::did_you_mean(name, self.all.iter().map(|it| it.name.clone()));
            format!(
                "there is no symbol {name}; {}",
                near.unwrap_or(
                    "give symbols, or have the machine print its lines of /proc/kallsyms before start".into()
                )
            )
        })?;
        ensure!(
            found.all(|it| it.range.start == first.range.start),
            "several symbols are called {name}; list only the one that is meant"
        );
        Ok(first)
    }

    /// Of a function, or an address that is written out.
    pub fn entry_address(&self, name: &str, processor: &ProcessorDescription) -> Result<u64> {
        let start = crate::spec::parse_address(name).map_or_else(|| self.find(name).map(|it| it.range.start), Ok)?;
        Ok(start & !u64::from(processor.is_arm()))
    }

    pub fn range_of(&self, name: &str) -> Result<Range<u64>> {
        let range = self.find(name)?.range.clone();
        ensure!(!range.is_empty(), "the size of {name} is not known; list the symbol after it too, as grep -A 1 does");
        Ok(range)
    }

    pub fn symbol_at(&self, address: u64) -> Option<&MachineSymbol> {
        let after = self.all.partition_point(|symbol| symbol.range.start <= address);
        self.all[..after].iter().rev().take(8).find(|symbol| symbol.range.contains(&address))
    }

    /// Gives the file and the line of an address. It cannot go to another thread.
    pub fn source_line_lookup(&self) -> impl Fn(u64) -> Option<(String, u32)> + use<> {
        let files: Vec<_> = self.files.iter().flat_map(|path| ElfFile::open(path)).collect();
        move |address| files.iter().flat_map(|elf| elf.source_lines(address)).map(|it| (it.file, it.number)).next()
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
