//! The record of which files and system calls a golden run uses.

use crate::server_commands::ServerStartError;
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
    /// Whether the run looked for a System V object or a message queue that it had not created.
    pub missed_ipc_object: bool,
    /// The files that the run's server opened or loaded code from.
    pub server_inputs: BTreeSet<PathBuf>,
    /// Why the run's server did not become ready, in which case the program never started.
    pub server_error: Option<ServerStartError>,
}

impl GoldenSandboxAccessLog {
    /// Adds what the run's server needs of the sandbox, from the server's own log.
    pub fn absorb_server_log(&mut self, server: Self) {
        self.server_inputs.extend(server.opened.into_iter().chain(server.objects));
        self.denied_writes.extend(server.denied_writes);
        self.probed_writes.extend(server.probed_writes);
        self.unknown_syscalls.extend(server.unknown_syscalls);
    }
}
