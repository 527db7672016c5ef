//! System calls about a process's limits and its machine. In exact mode it is told that the run is alone there.

use super::syscall::{SyscallDisposition, SyscallHandlerContext, fail_with};
use super::virtual_time::UPTIME;
use anyhow::Result;
use libc::*;
use linux::process;
use linux::tracee::SCRATCH;
use nix::errno::Errno;

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    /// Whether an argument names the calling process or one of its threads.
    fn is_self(&mut self, id: u64) -> bool {
        let caller = self.kernel.tasks.current_process_id();
        self.named_process(id).is_ok_and(|process| process.id == caller)
    }

    /// Answers `sched_getaffinity` with the cores that the program is shown.
    pub(super) fn handle_get_affinity(&mut self) -> Result<i64> {
        let [_, capacity, address, ..] = self.arguments;
        let cores = self.kernel.core_count();
        let words: Vec<_> =
            (0..cores).step_by(64).map(|first| u64::MAX >> 64u32.saturating_sub(cores - first)).collect();
        if u64::from(capacity as u32) < 8 * words.len() as u64 {
            return fail_with(Errno::EINVAL);
        }
        self.write_words(address, &words).map(|()| 8 * words.len() as i64)
    }

    pub(super) fn handle_process_info(&mut self) -> Result<i64> {
        let [first, second, ..] = self.arguments;
        Ok(match self.number {
            // The raw call returns 20 minus the nice value.
            SYS_getpriority => 20,
            SYS_sched_getscheduler => SCHED_OTHER.into(),
            SYS_sched_getparam => self.write_bytes(second, &[0; 4]).map(|()| 0)?,
            SYS_sched_get_priority_min | SYS_sched_get_priority_max => self.execute()?,
            // One thread runs at a time, so every barrier holds already.
            SYS_membarrier if first as i32 == MEMBARRIER_CMD_QUERY => {
                (MEMBARRIER_CMD_GLOBAL | MEMBARRIER_CMD_PRIVATE_EXPEDITED | MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
                    .into()
            }
            SYS_membarrier => 0,
            // Callers fall back on `waitid` and `kill`, as they do on an older kernel.
            SYS_pidfd_open | SYS_pidfd_send_signal => return fail_with(Errno::ENOSYS),
            SYS_getcpu => {
                for address in [first, second].into_iter().filter(|&address| address != 0) {
                    self.write_bytes(address, &[0; 4])?;
                }
                0
            }
            SYS_sysinfo => {
                let total = process::total_memory()?;
                // The uptime, no load, half of the memory free, no swap, one process, and sizes in bytes.
                self.write_words(first, &[UPTIME, 0, 0, 0, total, total / 2, 0, 0, 0, 0, 1, 0, 0, 1]).map(|()| 0)?
            }
            _ => return self.unknown_syscall(),
        })
    }

    /// Makes `capget` or `capset` for the process itself, which their header may name by its virtual id.
    pub(super) fn handle_capabilities(&mut self) -> Result<i64> {
        let header = std::mem::replace(&mut self.arguments[0], SCRATCH);
        let [version_and_pid] = self.read_words(header)?;
        let (version, pid) = (version_and_pid & u64::from(u32::MAX), version_and_pid >> 32);
        if !self.is_self(pid) {
            return fail_with(Errno::ESRCH);
        }
        self.write_words(SCRATCH, &[version])?;
        let result = self.execute()?;
        // The kernel replaces a version that it does not know by its own.
        let [kernel_version] = self.read_words(SCRATCH)?;
        if kernel_version != version {
            self.write_words(header, &[kernel_version | pid << 32])?;
        }
        Ok(result)
    }

    pub(super) fn handle_rlimit(&mut self) -> Result<i64> {
        let (resource, new, old) = match (self.number, self.arguments) {
            (SYS_getrlimit, [resource, old, ..]) => (resource, 0, old),
            (SYS_setrlimit, [resource, new, ..]) => (resource, new, 0),
            (_, [pid, resource, new, old, ..]) if self.is_self(pid) => (resource, new, old),
            _ => return fail_with(Errno::ESRCH),
        };
        let resource = resource as u32 as usize;
        let Some(&before) = self.kernel.limits.reported.get(resource) else { return fail_with(Errno::EINVAL) };
        if new != 0 {
            self.kernel.limits.reported[resource] = match self.read_words(new)? {
                [soft, hard] if soft > hard => return fail_with(Errno::EINVAL),
                [_, hard] if hard > before[1] => return fail_with(Errno::EPERM),
                limit => limit,
            };
            self.kernel.limits.apply(self.tracee.pid())?;
        }
        self.write_words_unless_null(old, &before).map(|()| 0)
    }

    /// Lets the real kernel make a `clone3` in timed mode, unless the child would escape the tracer or the sandbox. A
    /// seccomp filter cannot decide that, because the flags are in memory.
    pub(super) fn handle_timed_clone3(&mut self) -> Result<SyscallDisposition> {
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        match self.read_words(self.arguments[0])? {
            [flags] if flags as i32 & super::filter::ESCAPING_CLONE_FLAGS != 0 => fail_with(Errno::EPERM),
            [flags] if flags & CLONE_INTO_CGROUP != 0 => fail_with(Errno::ENOSYS),
            _ => Ok(SyscallDisposition::PassThrough),
        }
    }
}
