//! Measures the memory that processes hold, including the shared memory that `RLIMIT_DATA` does not count.

use crate::process::Pid;
use crate::status::ProcStatus;
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

/// The shortest time between two searches of the descriptors.
const SEARCH_INTERVAL: Duration = Duration::from_millis(20);
/// The time that each descriptor adds to that interval, which keeps the searches to a small share of a core.
const INTERVAL_PER_DESCRIPTOR: Duration = Duration::from_micros(200);
const BLOCK_BYTES: u64 = 512;

/// Returns the bytes of a process's resident pages that no disk backs: its private memory and its shared mappings.
pub fn resident_bytes(status: &ProcStatus) -> u64 {
    ["RssAnon", "RssShmem"].iter().map(|field| status.size_in_bytes(field).unwrap_or(0)).sum()
}

/// A meter of the files that processes have made with `memfd_create`. Such a file takes memory even if it is not
/// mapped, and then counts towards no process.
#[derive(Clone, Default)]
pub struct MemoryFileMeter {
    next_search: Option<Instant>,
    bytes: u64,
}

impl MemoryFileMeter {
    /// Returns the bytes in the memory files that the processes have open, as of a recent search.
    pub fn bytes(&mut self, processes: impl IntoIterator<Item = Pid>) -> u64 {
        let now = crate::instruction_traps::coarse_now();
        // The first search waits too, so that a short run costs nothing.
        if now < *self.next_search.get_or_insert(now + SEARCH_INTERVAL) {
            return self.bytes;
        }
        let mut sizes = BTreeMap::new();
        let mut descriptors = 0;
        // A process that has just exited, and a descriptor that has just been closed, hold no memory.
        for entry in processes.into_iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten() {
            descriptors += 1;
            let target = fs::read_link(entry.path()).unwrap_or_default();
            let name = target.as_os_str().as_bytes().strip_prefix(b"/memfd:");
            // The standard streams of a run are memory files too, but have a limit of their own.
            if name.is_some_and(|name| !name.starts_with(b"/dev/std"))
                && let Ok(file) = fs::metadata(entry.path())
            {
                sizes.insert(file.ino(), file.blocks() * BLOCK_BYTES);
            }
        }
        self.next_search = Some(now + SEARCH_INTERVAL + descriptors * INTERVAL_PER_DESCRIPTOR);
        self.bytes = sizes.values().sum();
        self.bytes
    }
}
