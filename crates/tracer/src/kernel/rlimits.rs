//! The resource limits that a program is shown, and the real ones that contain it.

use anyhow::Result;
use libc::*;
use linux::privileges::{lower_own_hard_limit, set_soft_limit};
use linux::process::Pid;
use serde::{Deserialize, Serialize};

const RLIMIT_COUNT: usize = 16;

/// Caps that contain a run, in bytes. The program is not told of them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ContainmentLimits {
    pub file_size: u64,
    pub memory: u64,
}

/// The soft and hard limits that the program is told, whatever those of the user's shell.
#[derive(Clone)]
pub struct VirtualRlimits {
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

    pub fn apply(&self, pid: Pid) -> Result<()> {
        let Self { reported, caps } = self;
        let capped = [
            (RLIMIT_FSIZE, caps.file_size),
            (RLIMIT_DATA, caps.memory),
            (RLIMIT_STACK, caps.memory),
            (RLIMIT_NOFILE, RLIM_INFINITY),
            // Shared and unwritable mappings count here only, and runtimes reserve a great deal of the latter.
            (RLIMIT_AS, RLIM_INFINITY),
        ];
        for (resource, cap) in capped {
            set_soft_limit(pid, resource, reported[resource as usize][0].min(cap))?;
        }
        // Unlike 0, this also keeps a dump from being piped to the machine's crash reporter.
        Ok(set_soft_limit(pid, RLIMIT_CORE, 1)?)
    }

    /// For timed mode, where the real kernel keeps the limits and the program could raise them.
    pub fn cap_this_process(&self) -> Result<()> {
        self.apply(Pid::this())?;
        let ContainmentLimits { file_size, memory } = self.caps;
        let caps = [(RLIMIT_FSIZE, file_size), (RLIMIT_DATA, memory), (RLIMIT_CORE, 1)];
        Ok(caps.into_iter().try_for_each(|(resource, cap)| lower_own_hard_limit(resource, cap))?)
    }
}
