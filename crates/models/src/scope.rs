//! The `--in` option, which restricts faults to the instructions of some functions and ELF objects.

use super::{FaultModelContext, FaultModelName, LoadedObjectPaths, ProgramCampaignSpec};
use anyhow::{Context, Result, bail, ensure};
use linux::elf::{ElfFile, ElfSymbol, ElfSymbolKind, InlinedFunction};
use linux::maps::MemoryMapping;
use stacks::SymbolizedFrame;
use std::ops::Range;
use std::path::{Path, PathBuf};
use tracer::objects;
use tracer::objects::ElfCache;
use translator::{FaultSiteFilter, ScopeResolver};

/// Whether a name refers to an object file. `libz` and `libz.so.1` both name `/usr/lib/libz.so.1.2.13`.
fn matches_file_name(wanted: &str, file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_versioned = |rest: &str| rest.starts_with(".so") || (wanted.contains(".so") && rest.starts_with('.'));
    name.strip_prefix(wanted).is_some_and(|rest| rest.is_empty() || is_versioned(rest))
}

/// Whether a name refers to an object file by its own name, or leads to it as a path or a command does. `python3`
/// names `/usr/bin/python3.11`.
fn matches_object(spec: &ProgramCampaignSpec, wanted: &str, file: &Path) -> bool {
    let mut paths = vec![PathBuf::from(wanted)];
    if !wanted.contains('/') {
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        paths.extend(std::env::split_paths(&search_path).map(|directory| directory.join(wanted)));
        paths.push(file.with_file_name(wanted));
        let command = spec.command.first().map(|program| program.path());
        paths.extend(command.filter(|program| program.ends_with(wanted)).map(PathBuf::from));
    }
    let leads_to_file = |path: &PathBuf| spec.directory.path().join(path).canonicalize().is_ok_and(|real| real == file);
    matches_file_name(wanted, file) || paths.iter().any(leads_to_file)
}

/// Lists the functions that have been inlined in an object. Those of runtimes are left out, since they take long to read.
fn inlined_functions<'a>(file: &Path, elf: &'a ElfFile) -> &'a [InlinedFunction] {
    if stacks::is_runtime_object(file) { &[] } else { elf.inlined_functions() }
}

/// Whether `--in` names the function or the source file of an interpreted frame.
pub fn names_script_frame(spec: &ProgramCampaignSpec, frame: &SymbolizedFrame) -> bool {
    spec.scope.iter().any(|wanted| {
        frame.function.as_deref().is_some_and(|function| objects::is_name_for(wanted, function))
            || frame.file.as_deref().is_some_and(|file| Path::new(file).ends_with(wanted.trim_start_matches("./")))
    })
}

/// Returns the callback that tells the translator which code `--in` names, or `None` if the option is not given.
pub fn from_context(context: &FaultModelContext) -> Option<ScopeResolver> {
    if context.spec.scope.is_empty() {
        return None;
    }
    let context = context.clone();
    Some(Box::new(move |mapping: &MemoryMapping| scope_ranges(&context, mapping)))
}

/// Returns the run-time address ranges that `--in` names in the object behind a mapping.
pub fn scope_ranges(context: &FaultModelContext, mapping: &MemoryMapping) -> Vec<Range<u64>> {
    let (Some(file), Some((elf, shift))) = (objects::mapped_file(mapping), context.objects.loaded_at(mapping)) else {
        return Vec::new();
    };
    let relocate = |range: Range<u64>| range.start.wrapping_add(shift)..range.end.wrapping_add(shift);
    object_scope_ranges(&context.spec, &file, &elf).into_iter().map(relocate).collect()
}

/// Returns the address ranges that `--in` names in an ELF object, before relocation.
pub fn object_scope_ranges(spec: &ProgramCampaignSpec, file: &Path, elf: &ElfFile) -> Vec<Range<u64>> {
    let mut ranges = Vec::new();
    for name in &spec.scope {
        let found = ranges.len();
        ranges.extend(objects::functions_named(elf, name).map(|symbol| symbol.range.clone()));
        let inlined = inlined_functions(file, elf).iter().filter(|function| objects::is_name_for(name, &function.name));
        ranges.extend(inlined.flat_map(|function| function.ranges.iter().cloned()));
        // A program is often named after its main function, and then the function is meant.
        if ranges.len() == found && matches_object(spec, name, file) {
            ranges.extend(elf.segments.iter().map(|segment| segment.range.clone()));
        }
    }
    ranges
}

/// Fails unless each name given to `--in` is that of a function or an object among `files`.
pub fn validate_scope(context: &FaultModelContext, files: &LoadedObjectPaths) -> Result<()> {
    let FaultModelContext { spec, objects, .. } = context;
    let loaded: Vec<_> = files.iter().filter_map(|file| Some((file, objects.open(file)?))).collect();
    // An interpreter's functions show only on its stacks. A name that is on none leaves the model without a site.
    let reads_stacks = |&(model, _): &(FaultModelName, _)| {
        matches!(model, FaultModelName::Syscall | FaultModelName::Param | FaultModelName::Call)
    };
    if !spec.models.is_empty()
        && spec.models.iter().all(reads_stacks)
        && loaded.iter().any(|(_, elf)| stacks::has_readable_interpreter(elf))
    {
        return Ok(());
    }
    for name in &spec.scope {
        let mut inlined = loaded.iter().flat_map(|(file, elf)| inlined_functions(file, elf));
        if !files.iter().any(|file| matches_object(spec, name, file))
            && !inlined.any(|function| objects::is_name_for(name, &function.name))
        {
            validate_function(name, files, objects, true).context("--in")?;
        }
    }
    Ok(())
}

/// Fails unless one of `files` defines a function with this name. If `accepts_object` is set, the error message also
/// suggests the names of objects.
pub fn validate_function(
    name: &str,
    files: &LoadedObjectPaths,
    objects: &ElfCache,
    accepts_object: bool,
) -> Result<()> {
    let loaded: Vec<_> = files.iter().filter_map(|file| Some((file, objects.open(file)?))).collect();
    let of_kind = |kind| loaded.iter().flat_map(|(_, elf)| &elf.symbols).filter(move |symbol| symbol.kind == kind);
    let exists = |kind| of_kind(kind).any(|symbol| objects::matches_name(symbol, name));
    ensure!(
        !exists(ElfSymbolKind::IfuncResolver),
        "{name} only picks one of several versions at load time; name that version"
    );
    if exists(ElfSymbolKind::Function) {
        return Ok(());
    }
    let inlined = loaded.iter().flat_map(|(file, elf)| inlined_functions(file, elf));
    ensure!(
        !inlined.clone().any(|function| objects::is_name_for(name, &function.name)),
        "{name} has been inlined, and is never called; build with -fno-inline, or mark it noinline"
    );
    let file_names = files.iter().filter_map(|file| Some(file.file_name()?.to_string_lossy().into_owned()));
    let file_names: Vec<_> = file_names.collect();
    let known = of_kind(ElfSymbolKind::Function)
        .map(objects::short_name)
        .chain(inlined.map(|function| objects::plain_function_name(&function.name)).filter(|_| accepts_object))
        .chain(file_names.clone().into_iter().filter(|_| accepts_object));
    let fallback_advice = || {
        format!("it may be stripped, or inlined in a build without -g, and the objects are {}", file_names.join(", "))
    };
    let what = if accepts_object { "function or object" } else { "function" };
    bail!("the program has no {what} {name}; {}", input::did_you_mean(name, known).unwrap_or_else(fallback_advice))
}

/// Returns a filter whose fault sites are the first instructions of the functions that `wanted` accepts.
pub fn function_entry_sites(objects: &ElfCache, wanted: impl Fn(&ElfSymbol) -> bool + 'static) -> FaultSiteFilter {
    let objects = objects.clone();
    let scope = move |mapping: &MemoryMapping| {
        let Some((elf, shift)) = objects.loaded_at(mapping) else { return Vec::new() };
        let functions = elf.symbols.iter().filter(|symbol| symbol.kind == ElfSymbolKind::Function && wanted(symbol));
        functions.map(|symbol| symbol.range.start.wrapping_add(shift)).map(|start| start..start + 1).collect()
    };
    FaultSiteFilter { with_operands: false, scope: Some(Box::new(scope)), excluded: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_named_with_or_without_its_version() {
        let named = |wanted| matches_file_name(wanted, Path::new("/usr/lib/libz.so.1.2.13"));
        assert!(["libz", "libz.so", "libz.so.1", "libz.so.1.2.13"].into_iter().all(named));
        assert!(!["lib", "libz.so.1.2.1", "libzstd", "z"].into_iter().any(named));
    }
}
