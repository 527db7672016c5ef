//! The system calls whose order matters to other threads and processes, which the `schedule` model interleaves.

use super::request::DecodedSyscall;
use super::signatures::{SyscallFamily, SyscallSignature};
use linux::tracee::Tracee;
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

/// The families whose calls only look at what they operate on.
const READING_FAMILIES: [SyscallFamily; 7] = {
    use SyscallFamily::*;
    [Read, Open, Stat, Access, List, ReadLink, Wait]
};
/// The families whose calls change it. Closing a file may release a lock or end a stream.
const WRITING_FAMILIES: [SyscallFamily; 15] = {
    use SyscallFamily::*;
    [Write, Close, Seek, Resize, Rename, Link, Make, Remove, Chmod, Lock, Connect, Bind, Accept, Shutdown, Kill]
};

static NUMBERS: LazyLock<Vec<i64>> =
    LazyLock::new(|| READING_FAMILIES.into_iter().chain(WRITING_FAMILIES).flat_map(SyscallFamily::numbers).collect());

/// A system call that another thread or process could notice, or whose result it could change.
pub struct ObservableCall {
    name: &'static str,
    /// The files that the call is on. Pipes and sockets are left out, since their names differ from run to run.
    files: Vec<PathBuf>,
    pub writes: bool,
}

impl ObservableCall {
    /// Lists the numbers of all such calls.
    pub fn numbers() -> Vec<i64> {
        NUMBERS.clone()
    }

    /// Decodes the call of a thread that is stopped before a `syscall` instruction, if it is such a call.
    pub fn at_next_instruction(tracee: &Tracee) -> Option<Self> {
        let number = tracee.registers.rax as i64;
        let signature = SyscallSignature::from_number(number).filter(|_| NUMBERS.contains(&number))?;
        let request = DecodedSyscall::decode(tracee, signature);
        let changes_on_open = request.creates_file() || request.flags & libc::O_TRUNC != 0;
        let writes = match request.family() {
            SyscallFamily::Open => changes_on_open,
            // These change nothing for others if the file is only read.
            SyscallFamily::Close | SyscallFamily::Seek => request.flags & libc::O_ACCMODE != libc::O_RDONLY,
            family => WRITING_FAMILIES.contains(&family),
        };
        let files = if request.medium.is_file() { request.paths } else { Vec::new() };
        Some(Self { name: request.signature.name(), files, writes })
    }

    /// Returns a number for each of the call's files, which is the same in every run.
    pub fn file_numbers(&self) -> Vec<u64> {
        self.files.iter().map(|file| FxBuildHasher.hash_one(file)).collect()
    }

    /// Formats the call with its files, as in `write(out.txt)`. `directory` is left out of their paths.
    pub fn describe(&self, directory: &Path) -> String {
        let files = self.files.iter().map(|file| file.strip_prefix(directory).unwrap_or(file).to_string_lossy());
        format!("{}({})", self.name, Vec::from_iter(files).join(", "))
    }
}
