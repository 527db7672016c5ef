//! The record of which files and system calls a golden run uses.

use std::collections::BTreeSet;
use std::path::PathBuf;

/// The files, libraries and system calls that a golden run used, from which a campaign learns what the program needs of
/// its sandbox.
#[derive(Default)]
pub struct GoldenSandboxAccessLog {
    /// The existing files that the run opened without truncating them.
    pub opened: BTreeSet<PathBuf>,
    /// The files that the run loaded code from.
    pub objects: BTreeSet<PathBuf>,
    /// The paths that the run failed to change, perhaps only because the sandbox has no writable layer there yet.
    pub denied_writes: BTreeSet<PathBuf>,
    /// The read-only paths for which the run only asked whether it may write to them.
    pub probed_writes: BTreeSet<PathBuf>,
    /// The paths that the run created, changed or removed, in the order of its calls.
    pub modified: Vec<PathBuf>,
    /// The system calls that failed with `ENOSYS` because the sandbox does not offer them.
    pub unknown_syscalls: BTreeSet<i64>,
    /// Whether the run tried to bind a socket to an address.
    pub needs_network: bool,
}
