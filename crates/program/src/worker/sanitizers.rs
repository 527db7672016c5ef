//! Lets programs that were built with a sanitizer run under ptrace as they are.

use linux::elf::ElfFile;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use tracer::SerializableOsString;

/// The start of the assignment of LeakSanitizer's options, which AddressSanitizer reads after its own.
const LEAK_OPTIONS: &str = "LSAN_OPTIONS=";
/// LeakSanitizer stops the program's threads with ptrace, and a thread can have only one tracer. Reports go to stderr,
/// where the judge looks for them. Naming the functions in a report would take a faulted run past its budget.
const ADDED_OPTIONS: &str = "detect_leaks=0:log_path=stderr:symbolize=0";

/// What a campaign's notes say if LeakSanitizer was switched off.
pub const LEAK_CHECK_NOTE: &str =
    "LeakSanitizer cannot run under ptrace, so it is switched off and leaks are not found.";

/// Whether a program or a library holds LeakSanitizer, alone or as a part of AddressSanitizer.
fn has_leak_sanitizer(object: &Path) -> bool {
    let name = object.file_name().unwrap_or_default().to_string_lossy();
    if ["libasan.", "liblsan.", "libclang_rt.asan"].iter().any(|start| name.starts_with(start)) {
        return true;
    }
    // Reading the symbols of the system's own programs would only slow down the start of every campaign.
    let is_system_object = ["/usr/lib", "/usr/lib64", "/usr/bin", "/lib"].iter().any(|start| object.starts_with(start));
    !is_system_object
        && ElfFile::open(object)
            .is_ok_and(|elf| elf.symbols.iter().any(|symbol| symbol.raw_name == "__lsan_do_leak_check"))
}

/// Whether [`disable_leak_check`] has changed this environment.
pub fn is_leak_check_disabled(environment: &[SerializableOsString]) -> bool {
    environment.iter().map(|assignment| assignment.as_encoded_bytes()).any(|assignment| {
        assignment.starts_with(LEAK_OPTIONS.as_bytes()) && assignment.ends_with(ADDED_OPTIONS.as_bytes())
    })
}

/// Switches LeakSanitizer off if it is among the `objects` that a run has loaded. Returns whether that has changed the
/// environment, so that the run must be made again. Other programs keep their environment, which decides their addresses.
pub fn disable_leak_check(environment: &mut Vec<SerializableOsString>, objects: &BTreeSet<PathBuf>) -> bool {
    if is_leak_check_disabled(environment) || !objects.iter().any(|object| has_leak_sanitizer(object)) {
        return false;
    }
    let own =
        environment.iter().position(|assignment| assignment.as_encoded_bytes().starts_with(LEAK_OPTIONS.as_bytes()));
    let start = match own {
        Some(index) => [environment.remove(index).as_encoded_bytes(), b":"].concat(),
        None => LEAK_OPTIONS.into(),
    };
    environment.push(SerializableOsString::new(OsString::from_vec([&start, ADDED_OPTIONS.as_bytes()].concat())));
    true
}
