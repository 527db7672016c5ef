//! Routes each traced system call to the code that answers it.

use super::ipc::IPC_SYSCALLS;
use super::syscall::{EmulatedSyscallErrno, SyscallDisposition, SyscallHandlerContext};
use super::tasks::TASK_ID_SYSCALLS;
use super::transfers::TRANSFER_SYSCALLS;
use super::{PID_TARGETING_SYSCALLS, changes_files, filter};
use anyhow::Result;
use libc::*;

impl SyscallHandlerContext<'_> {
    /// Answers the system call, and tells the caller how to complete it.
    pub fn handle(mut self) -> Result<SyscallDisposition> {
        let answer = self.dispatch().or_else(|error| {
            error.downcast().map(|EmulatedSyscallErrno(errno)| SyscallDisposition::Returns(-(errno as i64)))
        })?;
        match answer {
            // The thread has left the stop in which the real kernel could have gone on with the call.
            SyscallDisposition::PassThrough if self.earlier_attempt.is_some() => {
                self.execute().map(SyscallDisposition::Returns)
            }
            other => Ok(other),
        }
    }

    /// Handles the calls that both modes treat alike, and passes the others to the current mode.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn dispatch(&mut self) -> Result<SyscallDisposition> {
        let value = match self.number {
            SYS_bind | SYS_connect | SYS_sendto | SYS_sendmsg | SYS_sendmmsg => return self.handle_socket_addresses(),
            SYS_read | SYS_readv => return self.handle_read(),
            SYS_open | SYS_openat | SYS_openat2 | SYS_creat => return self.handle_open(),
            SYS_clone3 if self.is_timed() => return self.handle_timed_clone3(),
            // The real calls would write back the whole machine's files.
            SYS_sync | SYS_syncfs => 0,
            // Whether this call works depends on the file systems, which differ between a fork and a fresh run.
            SYS_copy_file_range => -i64::from(EXDEV),
            SYS_getrandom => self.handle_getrandom()?,
            SYS_stat | SYS_lstat | SYS_fstat | SYS_newfstatat | SYS_statx => self.handle_stat()?,
            SYS_statfs | SYS_fstatfs => self.handle_statfs()?,
            SYS_access | SYS_faccessat | SYS_faccessat2 => self.handle_access()?,
            SYS_sched_getaffinity => self.handle_get_affinity()?,
            SYS_getdents64 => self.handle_getdents()?,
            number if IPC_SYSCALLS.contains(&number) => return self.handle_ipc(),
            number if changes_files(number, &self.arguments) => self.handle_file_change()?,
            _ => match self.kernel.wall_clock {
                Some(_) if self.tree.uses_landlock() && PID_TARGETING_SYSCALLS.contains(&self.number) => {
                    return self.restrict_target_pid();
                }
                // Without a PID namespace, the owner of a descriptor could be any process of the machine.
                Some(_)
                    if self.tree.uses_landlock()
                        && self.number == SYS_fcntl
                        && self.arguments[1] as i32 == F_SETOWN =>
                {
                    -i64::from(EINVAL)
                }
                Some(wall_clock) if filter::is_allowed_when_timed(self.number) => {
                    return self.handle_with_wall_clock(wall_clock);
                }
                Some(_) => self.unknown_syscall()?,
                None => return self.dispatch_exact(),
            },
        };
        Ok(SyscallDisposition::Returns(value))
    }

    /// Handles the calls that only exact mode emulates, in which the run has the machine to itself.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn dispatch_exact(&mut self) -> Result<SyscallDisposition> {
        let value = match self.number {
            SYS_exit | SYS_exit_group => return Ok(self.handle_exit()),
            SYS_rt_sigreturn | SYS_execve | SYS_execveat => return Ok(SyscallDisposition::PassThrough),
            SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork => return self.handle_clone(),
            SYS_wait4 | SYS_waitid => return self.handle_wait_for_child(),
            SYS_sched_yield => return Ok(SyscallDisposition::Yields),
            SYS_futex => return self.handle_futex(),
            number if TRANSFER_SYSCALLS.contains(&number) => return self.handle_transfer(),
            SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2 => {
                return self.handle_poll();
            }
            SYS_pause | SYS_rt_sigsuspend => return self.handle_suspend(),
            SYS_rt_sigtimedwait => return self.handle_sigtimedwait(),
            SYS_nanosleep | SYS_clock_nanosleep => return self.handle_sleep(),
            SYS_alarm | SYS_getitimer | SYS_setitimer | SYS_timer_create | SYS_timer_settime | SYS_timer_gettime
            | SYS_timer_getoverrun | SYS_timer_delete | SYS_timerfd_create | SYS_timerfd_settime
            | SYS_timerfd_gettime => return self.handle_timer(),
            SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise => return self.handle_mapping_change(),
            SYS_fcntl | SYS_flock => return self.handle_lock(),
            SYS_kill | SYS_tkill | SYS_tgkill | SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => self.handle_kill()?,
            SYS_sigaltstack => self.handle_sigaltstack()?,
            SYS_signalfd | SYS_signalfd4 => self.handle_signalfd()?,
            SYS_socketpair => self.handle_socketpair()?,
            SYS_mincore => self.handle_mincore()?,
            SYS_clock_gettime | SYS_clock_getres | SYS_gettimeofday | SYS_time | SYS_times | SYS_getrusage => {
                self.handle_get_time()?
            }
            SYS_readlink | SYS_readlinkat => self.handle_readlink()?,
            SYS_capget | SYS_capset => self.handle_capabilities()?,
            SYS_getrlimit | SYS_setrlimit | SYS_prlimit64 => self.handle_rlimit()?,
            number if TASK_ID_SYSCALLS.contains(&number) => self.handle_task_ids()?,
            // These calls are traced only while a persistent fault needs to see them.
            number if number == SYS_socket || filter::SAFE_SYSCALLS.contains(&number) => {
                return Ok(SyscallDisposition::PassThrough);
            }
            _ => self.handle_process_info()?,
        };
        Ok(SyscallDisposition::Returns(value))
    }
}
