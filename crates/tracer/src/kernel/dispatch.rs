//! Routes each traced system call to the code that answers it.

use super::ipc::IPC_SYSCALLS;
use super::syscall::{EmulatedSyscallErrno, SyscallDisposition, SyscallHandlerContext};
use super::{PID_TARGETING_SYSCALLS, changes_files, filter};
use crate::termination::ProgramTermination;
use anyhow::Result;
use libc::*;
use nix::errno::Errno;

impl SyscallHandlerContext<'_> {
    /// Answers the system call, and tells the caller how to complete it.
    pub fn handle(mut self) -> Result<SyscallDisposition> {
        let answer = self.dispatch().or_else(|error| {
            error.downcast().map(|EmulatedSyscallErrno(errno)| SyscallDisposition::Returns(-(errno as i64)))
        })?;
        Ok(match answer {
            SyscallDisposition::Returns(value) if self.kernel.fire_alarm_if_due(self.tracee)? => {
                SyscallDisposition::Signalled(value)
            }
            other => other,
        })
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
            SYS_getrandom => self.handle_getrandom()?,
            SYS_stat | SYS_lstat | SYS_fstat | SYS_newfstatat | SYS_statx => self.handle_stat()?,
            SYS_statfs | SYS_fstatfs => self.handle_statfs()?,
            SYS_access | SYS_faccessat | SYS_faccessat2 => self.handle_access()?,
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

    /// Handles the calls that only exact mode emulates, in which the process has the machine to itself.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    fn dispatch_exact(&mut self) -> Result<SyscallDisposition> {
        let value = match self.number {
            SYS_exit | SYS_exit_group => {
                return Ok(SyscallDisposition::Terminates(ProgramTermination::Exit(self.arguments[0] as u8)));
            }
            SYS_rt_sigreturn | SYS_execve | SYS_execveat | SYS_pause | SYS_rt_sigsuspend => {
                return Ok(SyscallDisposition::PassThrough);
            }
            // These calls are traced only while a persistent fault needs to see them.
            number if number == SYS_socket || filter::SAFE_SYSCALLS.contains(&number) => {
                return Ok(SyscallDisposition::PassThrough);
            }
            SYS_clone | SYS_clone3 | SYS_fork | SYS_vfork => return self.handle_clone(),
            SYS_timer_create | SYS_timerfd_create => return self.unsupported("a POSIX timer", Errno::EAGAIN),
            SYS_kill | SYS_tkill | SYS_tgkill | SYS_rt_sigqueueinfo | SYS_rt_tgsigqueueinfo => {
                return self.handle_kill();
            }
            SYS_mmap | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise => return self.handle_mapping_change(),
            SYS_poll | SYS_ppoll | SYS_select | SYS_pselect6 | SYS_epoll_wait | SYS_epoll_pwait | SYS_epoll_pwait2
            | SYS_rt_sigtimedwait | SYS_futex => return self.handle_wait(),
            SYS_setitimer => return self.handle_setitimer(),
            SYS_clock_gettime | SYS_clock_getres | SYS_gettimeofday | SYS_time | SYS_times | SYS_getrusage => {
                self.handle_get_time()?
            }
            SYS_nanosleep | SYS_clock_nanosleep => self.handle_sleep()?,
            SYS_alarm => self.handle_alarm(),
            SYS_getitimer => self.write_itimer(self.arguments[1])?,
            SYS_readlink | SYS_readlinkat => self.handle_readlink()?,
            SYS_fcntl | SYS_flock => self.handle_lock()?,
            SYS_capget | SYS_capset => self.handle_capabilities()?,
            SYS_getrlimit | SYS_setrlimit | SYS_prlimit64 => self.handle_rlimit()?,
            _ => self.handle_process_info()?,
        };
        Ok(SyscallDisposition::Returns(value))
    }
}
