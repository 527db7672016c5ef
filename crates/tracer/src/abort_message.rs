//! Reads the message with which glibc has aborted a process, which it keeps in memory for debuggers.

use crate::objects::ElfCache;
use linux::maps;
use linux::tracee::Tracee;

/// The offset of the text in glibc's `struct abort_msg_s`, after an `unsigned int` with its size.
const TEXT_OFFSET: u64 = 4;

/// Returns the message of a failed check of glibc's in a stopped process. It is there even if stderr was discarded. A
/// process that has called `abort` itself has none.
pub fn read_abort_message(tracee: &Tracee, objects: &ElfCache) -> Option<Vec<u8>> {
    let variable = objects.all_loaded(&maps::read(tracee.pid()).ok()?).into_iter().find_map(|(elf, shift)| {
        let symbol = elf.symbols.iter().find(|symbol| symbol.raw_name == "__abort_msg")?;
        Some(symbol.range.start.wrapping_add(shift))
    })?;
    let [message] = tracee.read_words(variable).ok().filter(|&[pointer]| pointer != 0)?;
    tracee.read_string(message.wrapping_add(TEXT_OFFSET)).ok()
}
