//! System calls that create threads and processes, end them, group them and wait for them, in exact mode.

use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext};
use anyhow::Result;
use libc::*;
use nix::errno::Errno;
use scheduler::{ChildSelector, TaskId, VirtualProcess, WakeCondition};

/// The flags that a thread has. One that lacks any of them would need a kernel thread of its own.
const THREAD_FLAGS: i32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;
/// The flags that any new thread or process may have.
const OPTIONAL_FLAGS: i32 =
    CLONE_SETTLS | CLONE_PARENT_SETTID | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID | CLONE_SYSVSEM | CLONE_DETACHED;
const VFORK_FLAGS: i32 = CLONE_VM | CLONE_VFORK;

/// The calls that read or set the ids and the relatives of a thread.
#[rustfmt::skip]
pub(super) const TASK_ID_SYSCALLS: [i64; 11] = [
    SYS_getpid, SYS_gettid, SYS_getppid, SYS_getpgrp, SYS_getpgid, SYS_getsid, SYS_set_tid_address, SYS_set_robust_list,
    SYS_setsid, SYS_setpgid, SYS_prctl,
];

/// What a call of `clone`, or of one of its relatives, asks for.
#[derive(Clone, Copy, Default)]
pub struct CloneRequest {
    /// The `CLONE_*` flags.
    pub flags: i32,
    pub exit_signal: i32,
    /// The new thread's stack pointer, or 0 for that of the caller.
    pub stack: u64,
    pub thread_pointer: u64,
    /// The address in the caller's memory for the new id.
    pub parent_id_address: u64,
    /// The address in the new thread's memory for the new id, which may also be cleared when the thread exits.
    pub child_id_address: u64,
}

impl CloneRequest {
    pub fn has(&self, flag: i32) -> bool {
        self.flags & flag != 0
    }
}

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    fn read_clone_request(&self) -> Result<CloneRequest> {
        let [flags, stack, parent_id_address, child_id_address, thread_pointer, _] = self.arguments;
        Ok(match self.number {
            SYS_fork => CloneRequest { exit_signal: SIGCHLD, ..CloneRequest::default() },
            SYS_vfork => CloneRequest { flags: VFORK_FLAGS, exit_signal: SIGCHLD, ..CloneRequest::default() },
            SYS_clone => {
                let (flags, exit_signal) = (flags as i32 & !CSIGNAL, flags as i32 & CSIGNAL);
                CloneRequest { flags, exit_signal, stack, thread_pointer, parent_id_address, child_id_address }
            }
            _ => {
                let [flags, _, child_id_address, parent_id_address, exit_signal, stack, stack_size, thread_pointer] =
                    self.read_words(self.arguments[0])?;
                // Callers of the flags that only `clone3` has fall back on `clone`.
                let Ok(flags) = u32::try_from(flags) else { return fail_with(Errno::ENOSYS) };
                let (flags, exit_signal, stack) = (flags as i32, exit_signal as i32, stack.wrapping_add(stack_size));
                CloneRequest { flags, exit_signal, stack, thread_pointer, parent_id_address, child_id_address }
            }
        })
    }

    pub(super) fn handle_clone(&mut self) -> Result<SyscallDisposition> {
        let request = self.read_clone_request()?;
        if request.has(super::filter::ESCAPING_CLONE_FLAGS) {
            return fail_with(Errno::EPERM);
        } else if request.has(CLONE_PIDFD) || !(0..=64).contains(&request.exit_signal) {
            return fail_with(Errno::EINVAL);
        } else if !matches!(request.flags & !OPTIONAL_FLAGS, 0 | THREAD_FLAGS | VFORK_FLAGS) {
            return self.unsupported("a kind of clone that is neither a thread nor a fork", Errno::EINVAL);
        } else if self.kernel.network_use.has_local_traffic {
            return self.unsupported(super::sockets::LOCAL_TRAFFIC, Errno::EAGAIN);
        }
        self.kernel.start_scheduling(self.tracee)?;
        self.kernel.time.has_several_threads = true;
        Ok(SyscallDisposition::Clones(request))
    }

    pub(super) fn handle_exit(&mut self) -> SyscallDisposition {
        let tasks = &self.kernel.tasks;
        if self.number == SYS_exit_group || tasks.threads_of(tasks.current_process_id()).count() == 1 {
            return SyscallDisposition::ExitsProcess(self.arguments[0] as u8);
        }
        self.release_futexes_of(tasks.current_thread_id());
        SyscallDisposition::ExitsThread
    }

    /// Handles `wait4` and `waitid`.
    pub(super) fn handle_wait_for_child(&mut self) -> Result<SyscallDisposition> {
        let own_group = ChildSelector::Group(self.kernel.tasks.current_process().group);
        let [first, second, third, fourth, fifth, _] = self.arguments;
        let (selector, options, usage) = match (self.number, first as i32) {
            (SYS_wait4, -1) => (ChildSelector::Any, third as i32 | WEXITED, fourth),
            (SYS_wait4, 0) => (own_group, third as i32 | WEXITED, fourth),
            (SYS_wait4, id @ 1..) => (ChildSelector::Process(id as TaskId), third as i32 | WEXITED, fourth),
            (SYS_wait4, group) => (ChildSelector::Group(group.unsigned_abs()), third as i32 | WEXITED, fourth),
            _ => match first as idtype_t {
                P_ALL => (ChildSelector::Any, fourth as i32, fifth),
                P_PID => (ChildSelector::Process(second as TaskId), fourth as i32, fifth),
                P_PGID if second as TaskId == 0 => (own_group, fourth as i32, fifth),
                P_PGID => (ChildSelector::Group(second as TaskId), fourth as i32, fifth),
                _ => return fail_with(Errno::EINVAL),
            },
        };
        if !self.kernel.tasks.has_child(selector) {
            return fail_with(Errno::ECHILD);
        }
        let found = self.kernel.tasks.wait_for_child(selector, options);
        if found.is_none() && options & WNOHANG == 0 {
            return self.wait_until(WakeCondition::Child);
        }
        if found.is_some() {
            self.write_words_unless_null(usage, &[0; size_of::<rusage>() / 8])?;
        }
        if self.number == SYS_waitid {
            let info = found.map(|(child, change)| change.signal_info(SIGCHLD, child)).unwrap_or_default();
            return self.write_words_unless_null(third, &info.0[..4]).map(|()| SyscallDisposition::Returns(0));
        }
        if let Some((_, change)) = found.filter(|_| second != 0) {
            self.write_bytes(second, &change.wait_status().to_ne_bytes())?;
        }
        Ok(SyscallDisposition::Returns(found.map_or(0, |(child, _)| child.into())))
    }

    /// Returns the process that an argument names by its own id, by that of one of its threads, or by 0 for the caller.
    pub(super) fn named_process(&mut self, id: u64) -> Result<&mut VirtualProcess> {
        let tasks = &mut self.kernel.tasks;
        let id = match id as TaskId {
            0 => tasks.current_process_id(),
            id => tasks.thread(id).map_or(id, |thread| thread.process),
        };
        tasks.process_mut(id).map_or_else(|| fail_with(Errno::ESRCH), Ok)
    }

    /// Handles one of the [`TASK_ID_SYSCALLS`].
    pub(super) fn handle_task_ids(&mut self) -> Result<i64> {
        let [first, second, ..] = self.arguments;
        let tasks = &mut self.kernel.tasks;
        let id = match self.number {
            SYS_getpid => tasks.current_process_id(),
            SYS_gettid => tasks.current_thread_id(),
            SYS_getppid => tasks.current_process().parent,
            SYS_getpgrp => tasks.current_process().group,
            SYS_getpgid => self.named_process(first)?.group,
            SYS_getsid => self.named_process(first)?.session,
            SYS_set_tid_address => {
                tasks.current_thread_mut().clear_on_exit = first;
                tasks.current_thread_id()
            }
            SYS_set_robust_list => {
                tasks.current_thread_mut().robust_list = first;
                0
            }
            SYS_setsid => {
                let process = tasks.current_process_mut();
                (process.group, process.session) = (process.id, process.id);
                process.id
            }
            SYS_setpgid => {
                let process = self.named_process(first)?;
                process.group = if second as TaskId == 0 { process.id } else { second as TaskId };
                0
            }
            SYS_prctl if first as i32 == PR_SET_CHILD_SUBREAPER => {
                tasks.current_process_mut().is_subreaper = second != 0;
                0
            }
            SYS_prctl if first as i32 == PR_SET_PDEATHSIG && second <= 64 => {
                tasks.current_process_mut().parent_death_signal = second as i32;
                0
            }
            _ => return fail_with(Errno::EINVAL),
        };
        Ok(id.into())
    }
}
