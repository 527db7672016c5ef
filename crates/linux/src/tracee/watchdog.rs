//! Detects a running tracee that has passed its limits or is blocked for ever.

use super::TraceeStop;
use crate::instruction_traps::coarse_now;
use crate::memory_usage::{MemoryFileMeter, resident_bytes};
use crate::process::{self, Pid};
use crate::status::ProcStatus;
use anyhow::Result;
use libc::*;
use std::fs;
use std::time::{Duration, Instant};

/// How long a tracee may run without stopping before the watchdog inspects it.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The shortest time between two measurements of a tracee's CPU time.
const CPU_INTERVAL: Duration = Duration::from_millis(1);
/// The shortest time between two measurements of a tracee's memory.
const MEMORY_INTERVAL: Duration = Duration::from_millis(20);

/// Time and memory limits for a running tracee, which are polled while the tracer waits for it.
#[derive(Clone, Default)]
pub struct TraceeWatchdog {
    pub deadline: Option<Instant>,
    /// The limit on CPU time, counted from the creation of the process.
    pub cpu_limit: Option<Duration>,
    /// The limit on the bytes of private memory, shared mappings and memory files together.
    pub resident_limit: Option<u64>,
    /// Whether the tracee has been found past that limit.
    pub is_out_of_memory: bool,
    last_cpu_time: Duration,
    next_cpu_check: Option<Instant>,
    next_memory_check: Option<Instant>,
    memory_files: MemoryFileMeter,
}

impl TraceeWatchdog {
    /// Whether a time limit has passed. A tracee that stops often is never polled, so its tracer has to call this.
    pub fn is_overdue(&mut self, pid: Pid) -> Result<bool> {
        let now = coarse_now();
        if self.deadline.is_some_and(|deadline| now > deadline) {
            return Ok(true);
        }
        let Some(limit) = self.cpu_limit.filter(|_| self.next_cpu_check.is_none_or(|due| now >= due)) else {
            return Ok(false);
        };
        self.next_cpu_check = Some(now + CPU_INTERVAL);
        Ok(process::cpu_time(pid)? > limit)
    }

    /// Whether the tracee has passed its limit on memory, which is measured only at intervals. A tracee that stops often
    /// is never polled, so its tracer has to call this.
    pub fn has_too_much_memory(&mut self, pid: Pid) -> bool {
        let Some(limit) = self.resident_limit else { return false };
        let now = coarse_now();
        if now >= *self.next_memory_check.get_or_insert(now + MEMORY_INTERVAL) {
            self.next_memory_check = Some(now + MEMORY_INTERVAL);
            let resident = ProcStatus::for_pid(pid).map_or(0, |status| resident_bytes(&status));
            self.is_out_of_memory |= resident + self.memory_files.bytes([pid]) > limit;
        }
        self.is_out_of_memory
    }

    /// Inspects a tracee that has not stopped for a while, and returns a stop if it should not be waited for any
    /// longer.
    pub(super) fn check(&mut self, pid: Pid) -> Result<Option<TraceeStop>> {
        if self.is_overdue(pid)? || self.has_too_much_memory(pid) {
            return Ok(Some(TraceeStop::LimitExceeded));
        }
        // Only the main thread's id names a CPU clock.
        let cpu_time = process::cpu_time(pid).unwrap_or_default();
        if std::mem::replace(&mut self.last_cpu_time, cpu_time) != cpu_time {
            return Ok(None);
        }
        Ok(match ProcStatus::for_pid(pid)?.field("State")? {
            // The kernel does not report the exit of a main thread until the other threads have exited.
            "Z" => Some(TraceeStop::Killed(SIGKILL)),
            "S" if waits_for_another_process(pid)? => Some(TraceeStop::Blocked),
            _ => None,
        })
    }
}

/// Whether a sleeping thread is in a system call that only another process could complete. A slow disk or a busy
/// machine also keeps a thread from running, and must not be mistaken for a hang.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
fn waits_for_another_process(pid: Pid) -> Result<bool> {
    let call = fs::read_to_string(format!("/proc/{pid}/syscall"))?;
    let mut fields = call.split_whitespace();
    let number = fields.next().and_then(|number| number.parse().ok()).unwrap_or(-1);
    let mut arguments = fields.map(|word| u64::from_str_radix(word.trim_start_matches("0x"), 16).unwrap_or(0) as i32);
    Ok(match number {
        SYS_pause | SYS_rt_sigsuspend | SYS_rt_sigtimedwait | SYS_futex | SYS_splice | SYS_tee => true,
        SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 => true,
        SYS_accept | SYS_accept4 | SYS_connect | SYS_recvfrom | SYS_recvmsg | SYS_sendto | SYS_sendmsg => true,
        SYS_recvmmsg | SYS_sendmmsg => true,
        SYS_read | SYS_readv | SYS_preadv2 | SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendfile => {
            fs::metadata(format!("/proc/{pid}/fd/{}", arguments.next().unwrap_or(-1))).is_ok_and(|file| !file.is_file())
        }
        SYS_open | SYS_openat | SYS_creat => fs::read_to_string(format!("/proc/{pid}/wchan"))
            .is_ok_and(|function| matches!(&*function, "wait_for_partner" | "fifo_open")),
        _ => false,
    })
}
