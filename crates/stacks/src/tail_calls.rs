//! Recovers the functions that are missing from a stack because they ended in a tail call.
//!
//! An optimiser turns a last statement such as `fclose(file);` into a jump, and the stack then shows `fclose` as called
//! by the function's caller. That caller's call instruction still names the function that it really called.

use linux::elf::{ElfFile, ElfSymbolKind};
use std::ops::Range;
use tracer::objects::{self, CodeLocation, ElfCache};

/// The longest chain of tail calls that is followed.
const MAX_CHAIN: usize = 4;

/// Returns the tail calls that led from the call at `caller` to the frame at `callee`, innermost first. Where the
/// debugging information does not say which jump of a function was taken, the location is the function's start.
pub fn between(caller: &CodeLocation, callee: &CodeLocation, objects: &ElfCache) -> Vec<CodeLocation> {
    let Some(elf) = objects.for_location(caller).filter(|elf| !elf.is_go()) else { return Vec::new() };
    let callee_elf = objects.for_location(callee);
    let callee_names: Vec<_> = callee_elf.iter().flat_map(|elf| elf.symbols_at(callee.address)).collect();
    let name_at = |address| elf.symbol_at(address).map(objects::short_name);
    // A compiler may move a function's unlikely code elsewhere, under a name such as `save.cold`.
    let is_callee = |function: &Range<u64>| {
        caller.object == callee.object
            && (function.contains(&callee.address)
                || name_at(function.start).is_some_and(|name| Some(name) == name_at(callee.address)))
    };
    let mut chain = Vec::new();
    let mut next = elf.directly_called_function(caller.address + 1);
    while let Some(function) = next.filter(|function| !is_callee(function) && chain.len() < MAX_CHAIN) {
        let mut jumps = elf.tail_calls(&function);
        if jumps.len() > 1 {
            jumps.retain(|jump| callee_names.iter().any(|symbol| Some(&symbol.raw_name) == jump.callee.as_ref()));
        }
        let taken = jumps.first().filter(|_| jumps.len() == 1);
        let address = taken.map_or(function.start, |jump| jump.address);
        chain.insert(0, CodeLocation { object: caller.object.clone(), address });
        next = taken.and_then(|jump| function_named(&elf, jump.callee.as_deref()?));
    }
    chain
}

fn function_named(elf: &ElfFile, raw_name: &str) -> Option<Range<u64>> {
    let symbol =
        elf.symbols.iter().find(|symbol| symbol.kind == ElfSymbolKind::Function && symbol.raw_name == raw_name)?;
    Some(symbol.range.clone())
}
