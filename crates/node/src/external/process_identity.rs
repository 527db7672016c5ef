//! Identifies a process for longer than its id does.

use crate::processes::{ProcStat, ticks_to_seconds};
use linux::process::{self, Pid};
use linux::status::ProcStatus;
use serde::{Deserialize, Serialize};
use std::fs;
use std::time::Duration;

/// Names one process in a way that a later process with the same id does not match, even after a reboot.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    /// The process id.
    number: i32,
    /// The time at which the process started, in clock ticks since boot.
    started: u64,
    /// The kernel's id for the boot in which the process ran.
    boot: String,
}

/// Returns the random id that the kernel draws at each boot.
pub fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
}

impl ProcessIdentity {
    /// Identifies the running process that has this id. Returns `None` if there is none, or only a zombie.
    pub fn for_pid(pid: Pid) -> Option<Self> {
        let status = ProcStatus::for_pid(pid).ok()?;
        // The first thread may have ended before the others.
        let has_ended = matches!(status.field("State").ok()?, "Z" | "X") && status.number("Threads", 10).ok()? <= 1;
        (!has_ended).then(|| Self {
            number: pid.as_raw(),
            started: ProcStat::for_pid(pid).start_ticks(),
            boot: boot_id(),
        })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.number)
    }

    /// Returns the number of seconds since the process started.
    pub fn age(&self) -> f64 {
        let uptime = nix::time::ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
        uptime.as_secs_f64() - ticks_to_seconds(self.started)
    }

    pub fn is_from_current_boot(&self) -> bool {
        self.boot == boot_id()
    }

    pub fn is_alive(&self) -> bool {
        Self::for_pid(self.pid()).as_ref() == Some(self)
    }

    /// Waits up to half a second for the process to exit. That explains a failure to inspect it, since a dying process
    /// loses its network namespace and its cgroup before it is seen to end.
    pub fn exits_soon(&self) -> bool {
        (0..50).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            !self.is_alive()
        })
    }

    /// Sends a signal to a child of the calling process, unless that child has ended already.
    pub fn signal(&self, signal: i32) {
        if self.is_alive() {
            let _ = process::send_signal(self.pid(), signal);
        }
    }
}
