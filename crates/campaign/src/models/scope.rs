//! `--in`: keeps faults to the instructions of some functions and objects.

use crate::objects::{self, Objects};
use anyhow::{Result, bail};
use clock::Scope;
use linux::elf::Kind;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// `libz`, `libz.so.1` and a path to it all name `/usr/lib/libz.so.1.2.13`.
fn is_object(wanted: &str, file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_versioned = |rest: &str| rest.starts_with(".so") || (wanted.contains(".so") && rest.starts_with('.'));
    name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || is_versioned(rest))
        || (wanted.contains('/') && Path::new(wanted).canonicalize().is_ok_and(|path| path == file))
}

pub fn of(wanted: &[String], objects: Objects) -> Option<Scope> {
    if wanted.is_empty() {
        return None;
    }
    let wanted = wanted.to_vec();
    Some(Box::new(move |mapping| {
        let (Some(file), Some((elf, shift))) = (objects::file_of(mapping), objects.loaded_at(mapping)) else {
            return Vec::new();
        };
        let mut ranges = Vec::new();
        for name in &wanted {
            let functions =
                elf.symbols.iter().filter(|symbol| symbol.kind == Kind::Function && objects::is_called(symbol, name));
            let found = ranges.len();
            ranges.extend(
                functions.map(|symbol| symbol.range.start.wrapping_add(shift)..symbol.range.end.wrapping_add(shift)),
            );
            // A program is often named after its main function, and then the function is meant.
            if ranges.len() == found && is_object(name, &file) {
                ranges.push(mapping.range.clone());
            }
        }
        ranges
    }))
}

/// Fails unless each name is that of a function or an object among `files`.
pub fn check_scope(wanted: &[String], files: &BTreeSet<PathBuf>, objects: &Objects) -> Result<()> {
    for name in wanted.iter().filter(|name| !files.iter().any(|file| is_object(name, file))) {
        let loaded: Vec<_> = files.iter().filter_map(|file| objects.open(file)).collect();
        let of_kind = |kind| loaded.iter().flat_map(|elf| &elf.symbols).filter(move |symbol| symbol.kind == kind);
        let exists = |kind| of_kind(kind).any(|symbol| objects::is_called(symbol, name));
        if exists(Kind::Resolver) {
            bail!(
                "--in: {name} only picks one of several versions at load time; name that version, or the library that has it"
            );
        }
        if !exists(Kind::Function) {
            let file_names: Vec<_> =
                files.iter().filter_map(|file| Some(file.file_name()?.to_string_lossy().into_owned())).collect();
            let advice =
                objects::suggest(name, of_kind(Kind::Function).map(objects::short_name).chain(file_names.clone()));
            let otherwise = || format!("it may be inlined or stripped, and the objects are {}", file_names.join(", "));
            bail!("--in: the program has no function or object {name}; {}", advice.unwrap_or_else(otherwise));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_named_with_or_without_its_version() {
        let named = |wanted| is_object(wanted, Path::new("/usr/lib/libz.so.1.2.13"));
        assert!(["libz", "libz.so", "libz.so.1", "libz.so.1.2.13"].into_iter().all(named));
        assert!(!["lib", "libz.so.1.2.1", "libzstd", "z"].into_iter().any(named));
    }
}
