//! Recognises the calls with which CPython reads the script that it was started with.
//!
//! CPython takes a read error there for the end of the script, and exits 0. No script can prevent that, so these calls
//! count as a loader's. Otherwise every Python program would have a high finding.

use crate::system_calls::request::DecodedSyscall;
use crate::system_calls::signatures::SyscallFamily;
use linux::tracee::Tracee;
use stacks::SymbolizedStack;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Whether a call of a Python process reads a file that its command line names, before any code of the user's runs.
pub fn is_reading_script(request: &DecodedSyscall, stack: &SymbolizedStack, tracee: &Tracee) -> bool {
    let is_argument = |file: &Path| {
        let command_line = fs::read(format!("/proc/{}/cmdline", tracee.pid())).unwrap_or_default();
        let mut arguments =
            command_line.split(|&byte| byte == 0).skip(1).map(|word| Path::new(OsStr::from_bytes(word)));
        // A link to the script has another name than the open file has.
        let directory = format!("/proc/{}/cwd", tracee.pid());
        let real_name =
            |argument: &Path| Some(Path::new(&directory).join(argument).canonicalize().ok()?.file_name()?.to_owned());
        arguments.any(|argument| {
            argument.file_name() == file.file_name() || real_name(argument).as_deref() == file.file_name()
        })
    };
    request.family() == SyscallFamily::Read
        && stack.own_frames().next().is_none()
        && request.paths.first().is_some_and(|file| is_argument(file))
}
