//! Recognises the calls with which glibc gets memory while it starts a statically linked program.
//!
//! It does the dynamic loader's work there, and crashes if it gets none. No program can prevent that, so these calls
//! count as a loader's. Otherwise every such program would have a high finding.

use anyhow::Result;
use linux::maps;
use linux::tracee::Tracee;
use tracer::objects::ElfCache;

/// Whether a thread's system call asks for heap memory before glibc has finished starting the program. Its last step
/// is to make the relocated data read-only, which in a dynamically linked program the loader has done long before.
pub fn is_allocating_for_startup(number: i64, tracee: &Tracee, objects: &ElfCache) -> Result<bool> {
    if number != libc::SYS_brk {
        return Ok(false);
    }
    let mappings = maps::read(tracee.pid())?;
    let mapping_at = |address: u64| mappings.iter().find(|mapping| mapping.range.contains(&address));
    let relocated_data = mapping_at(tracee.registers.rip)
        .and_then(|code| objects.loaded_at(code))
        .and_then(|(elf, shift)| mapping_at(elf.glibc_relro_start()?.wrapping_add(shift)));
    Ok(relocated_data.is_some_and(|data| data.writable))
}
