//! System V IPC and POSIX message queues. The real kernel serves them, in an IPC namespace that each run in timed mode
//! has to itself.

use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext};
use anyhow::Result;
use libc::*;
use linux::PAGE_SIZE;
use linux::tracee::SCRATCH;
use nix::errno::Errno;

#[rustfmt::skip]
pub(super) const IPC_SYSCALLS: [i64; 18] = [
    SYS_shmget, SYS_shmat, SYS_shmdt, SYS_shmctl, SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_msgget,
    SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open, SYS_mq_unlink, SYS_mq_timedsend, SYS_mq_timedreceive,
    SYS_mq_notify, SYS_mq_getsetattr,
];

/// The command of `shmctl` that fills a `shm_info`, whose second word is the number of pages in all segments.
const SHM_INFO: u64 = 14;

#[expect(non_upper_case_globals, reason = "the names of system calls")]
impl SyscallHandlerContext<'_> {
    pub(super) fn handle_ipc(&mut self) -> Result<SyscallDisposition> {
        // Without namespaces, the calls would reach the objects of the machine's other processes.
        if self.tree.uses_landlock() {
            return self.unknown_syscall().map(SyscallDisposition::Returns);
        }
        // These objects live in the kernel, so a fork of an exact-mode run would share them with its parent.
        if !self.is_timed() {
            return self.unsupported("System V IPC or message queues", Errno::ENOSYS);
        }
        if !matches!(self.number, SYS_shmget | SYS_semget | SYS_msgget | SYS_mq_open) {
            return Ok(SyscallDisposition::PassThrough);
        }
        if self.number == SYS_shmget && self.would_exceed_memory_cap()? {
            return fail_with(Errno::ENOMEM);
        }
        let result = self.execute()?;
        if let Some(access_log) = &mut self.access_log {
            access_log.missed_ipc_object |= result == -i64::from(ENOENT);
        }
        Ok(SyscallDisposition::Returns(result))
    }

    /// Whether the segment that `shmget` may create is too large. A detached segment counts towards no process's memory.
    fn would_exceed_memory_cap(&mut self) -> Result<bool> {
        let [key, size, flags, ..] = self.arguments;
        if key as i32 != IPC_PRIVATE && flags as i32 & IPC_CREAT == 0 {
            return Ok(false);
        }
        self.remote_syscall(SYS_shmctl, &[0, SHM_INFO, SCRATCH])?;
        let [_, pages] = self.read_words(SCRATCH)?;
        Ok(size.saturating_add(pages.saturating_mul(PAGE_SIZE)) > self.kernel.limits.caps.memory)
    }
}
