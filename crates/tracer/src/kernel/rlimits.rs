//! The resource limits that a program is shown, and the real ones that contain it.

use anyhow::Result;
use libc::*;
use linux::privileges::{lower_own_hard_limit, set_soft_limit};
use linux::process::Pid;
use serde::{Deserialize, Serialize};

const RLIMIT_COUNT: usize = 16;

/// The caps on file size and memory, in bytes, that keep a faulted run from exhausting the machine. An exact-mode
/// program is not told of them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ContainmentLimits {
    pub file_size: u64,
    pub memory: u64,
}

/// The resource limits that a program is shown, which do not depend on the user's shell, with the caps that really
/// apply.
#[derive(Clone)]
pub struct VirtualRlimits {
    /// The soft and the hard limit of each resource, indexed by its `RLIMIT_*` number.
    pub reported: [[u64; 2]; RLIMIT_COUNT],
    pub caps: ContainmentLimits,
}

impl VirtualRlimits {
    pub fn new(caps: ContainmentLimits) -> Self {
        let mut reported = [[RLIM_INFINITY; 2]; RLIMIT_COUNT];
        reported[RLIMIT_STACK as usize][0] = 8 << 20;
        reported[RLIMIT_NOFILE as usize] = [1024, 4096];
        reported[RLIMIT_CORE as usize][0] = 0;
        Self { reported, caps }
    }

    /// Sets a process's real soft limits to the reported ones or to the caps, whichever are lower.
    pub fn apply(&self, pid: Pid) -> Result<()> {
        let Self { reported, caps } = self;
        let capped = [
            (RLIMIT_FSIZE, caps.file_size),
            (RLIMIT_DATA, caps.memory),
            (RLIMIT_STACK, caps.memory),
            (RLIMIT_NOFILE, RLIM_INFINITY),
            // This is the only limit that counts shared and read-only mappings, of which runtimes reserve a great deal.
            (RLIMIT_AS, RLIM_INFINITY),
        ];
        for (resource, cap) in capped {
            set_soft_limit(pid, resource, reported[resource as usize][0].min(cap))?;
        }
        // Unlike 0, a limit of 1 also keeps a core dump from being piped to the machine's crash reporter.
        Ok(set_soft_limit(pid, RLIMIT_CORE, 1)?)
    }

    /// Applies the limits to this process, and makes the caps hard limits. Timed mode needs this, because there the
    /// real kernel keeps the limits and the program could raise soft ones.
    pub fn cap_this_process(&self) -> Result<()> {
        self.apply(Pid::this())?;
        let ContainmentLimits { file_size, memory } = self.caps;
        let caps = [(RLIMIT_FSIZE, file_size), (RLIMIT_DATA, memory), (RLIMIT_CORE, 1)];
        Ok(caps.into_iter().try_for_each(|(resource, cap)| lower_own_hard_limit(resource, cap))?)
    }
}
