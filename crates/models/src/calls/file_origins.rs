//! Remembers which stack opened each file of a golden run, so that the calls of one save can share a site.

use crate::system_calls::request::{DecodedSyscall, FileId};
use crate::system_calls::signatures::SyscallFamily;
use linux::process::Pid;
use linux::tracee::Tracee;
use rustc_hash::FxHashMap;
use stacks::CallFileOrigin;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use tracer::kernel::proc_fd_link;

/// A file as one program has it open. Descriptors would not do, since they are duplicated and inherited.
#[derive(PartialEq, Eq, Hash)]
struct OpenFile {
    program: PathBuf,
    file: FileId,
    is_writable: bool,
}

/// A call that is about to open a file.
pub struct PendingOpen {
    program: PathBuf,
    is_writable: bool,
    /// The id of the call's stack.
    stack: usize,
}

/// The id of the stack that last opened each file.
#[derive(Default)]
pub struct OpenFileOrigins(FxHashMap<OpenFile, usize>);

/// Whether a call opens its file for writing, or uses a descriptor that was opened so.
pub fn is_open_for_writing(request: &DecodedSyscall) -> bool {
    request.flags & libc::O_ACCMODE != libc::O_RDONLY
}

impl PendingOpen {
    /// Returns `None` unless the call opens a file.
    pub fn of(request: &DecodedSyscall, program: &Path, stack: usize) -> Option<Self> {
        let open = || Self { program: program.into(), is_writable: is_open_for_writing(request), stack };
        (request.family() == SyscallFamily::Open).then(open)
    }
}

impl OpenFileOrigins {
    /// Records the descriptor that a thread's call has returned, unless the call has failed.
    pub fn record(&mut self, PendingOpen { program, is_writable, stack }: PendingOpen, thread: Pid, result: i64) {
        let descriptor = i32::try_from(result).ok().filter(|&descriptor| descriptor >= 0);
        if let Some(Ok(file)) = descriptor.map(|descriptor| fs::metadata(proc_fd_link(thread, descriptor))) {
            self.0.insert(OpenFile { program, file: (file.dev(), file.ino()), is_writable }, stack);
        }
    }

    /// Says how the call that a tracee is entering came by its file. `stack` is the id of the call's stack.
    pub fn origin_of(&self, request: &DecodedSyscall, tracee: &Tracee, program: &Path, stack: usize) -> CallFileOrigin {
        let is_writable = is_open_for_writing(request);
        match request.family() {
            SyscallFamily::Open => CallFileOrigin::OpenedBy(stack),
            _ if request.by_path || request.paths.is_empty() => CallFileOrigin::Unopened,
            // Loading a file and saving it again are separate steps, even if they use one descriptor.
            SyscallFamily::Read if is_writable => CallFileOrigin::Inherited,
            _ => {
                let open = request.file_id(tracee).map(|file| OpenFile { program: program.into(), file, is_writable });
                let opener = open.and_then(|open| self.0.get(&open).copied());
                opener.map_or(CallFileOrigin::Inherited, CallFileOrigin::OpenedBy)
            }
        }
    }
}
