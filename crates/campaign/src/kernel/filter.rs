//! Which system calls go straight to the real kernel. Whatever is not listed stops for the tracer.

use libc::*;
use linux::seccomp::Action::{Allow, Fail, Trace};
use linux::seccomp::Condition::{Argument, ArgumentHas, Call, Near, ReturnsTo};
use linux::seccomp::Filter;
use linux::tracee::{GADGET_RETURN, TOOL_AREA};
use std::sync::LazyLock;

/// They touch only the process, its open files or the sandbox's own network, and give the same result every time.
#[rustfmt::skip]
const HARMLESS: &[i64] = &[
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_lseek, SYS_close, SYS_close_range, SYS_dup, SYS_dup2, SYS_dup3, SYS_pipe, SYS_pipe2,
    SYS_fsync, SYS_fdatasync, SYS_sync_file_range, SYS_msync, SYS_ftruncate, SYS_fallocate, SYS_sendfile, SYS_splice,
    SYS_tee, SYS_memfd_create, SYS_eventfd, SYS_eventfd2, SYS_signalfd, SYS_signalfd4, SYS_epoll_create,
    SYS_epoll_create1, SYS_epoll_ctl,
    SYS_brk, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigpending, SYS_sigaltstack, SYS_set_robust_list,
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getgroups, SYS_getppid,
    SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid,
    SYS_uname, SYS_umask, SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_wait4, SYS_waitid,
    SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr, SYS_llistxattr, SYS_flistxattr,
    SYS_socketpair, SYS_listen, SYS_accept, SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_shutdown, SYS_getsockname,
    SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
];

/// Advice that changes nothing which the program could see.
#[rustfmt::skip]
const IDLE: &[i64] = &[
    SYS_fadvise64, SYS_readahead, SYS_sync, SYS_syncfs, SYS_sched_yield, SYS_sched_setaffinity, SYS_setpriority,
    SYS_mlock, SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall, SYS_setpgid,
];

pub static FILTER: LazyLock<Filter> = LazyLock::new(|| {
    const ARCH_SET_GS: i32 = 0x1001;
    const ARCH_SET_FS: i32 = 0x1002;
    const ARCH_GET_FS: i32 = 0x1003;
    const ARCH_GET_GS: i32 = 0x1004;
    // These come first, as the kernel skips the filter for a call that it allows by number alone.
    let filter = HARMLESS.iter().fold(Filter::default(), |filter, &call| filter.rule(&[Call(call)], Allow));
    let filter = filter.rule(&[ReturnsTo(GADGET_RETURN)], Allow);
    let filter = IDLE.iter().fold(filter, |filter, &call| filter.rule(&[Call(call)], Fail(0)));
    let by_argument: [(i64, u32, &[i32]); 6] = [
        (
            SYS_fcntl,
            1,
            &[
                F_DUPFD,
                F_DUPFD_CLOEXEC,
                F_GETFD,
                F_SETFD,
                F_GETFL,
                F_SETFL,
                F_GETPIPE_SZ,
                F_SETPIPE_SZ,
                F_ADD_SEALS,
                F_GET_SEALS,
            ],
        ),
        (SYS_ioctl, 1, &[FIONREAD, FIONBIO, FIOCLEX, FIONCLEX].map(|request| request as i32)),
        (SYS_futex, 1, &[FUTEX_WAKE, FUTEX_WAKE | FUTEX_PRIVATE_FLAG]),
        (SYS_arch_prctl, 0, &[ARCH_SET_FS, ARCH_GET_FS, ARCH_SET_GS, ARCH_GET_GS]),
        (SYS_prctl, 0, &[PR_SET_NAME, PR_GET_NAME, PR_CAPBSET_READ, PR_GET_DUMPABLE, PR_GET_NO_NEW_PRIVS]),
        (SYS_socket, 0, &[AF_UNIX, AF_INET, AF_INET6]),
    ];
    let allowed =
        by_argument.iter().flat_map(|&(call, index, values)| values.iter().map(move |&value| (call, index, value)));
    allowed
        .fold(filter, |filter, (call, index, value)| filter.rule(&[Call(call), Argument(index, value as u32)], Allow))
        // The clock must hear of new code, and of returns that it has not translated.
        .rule(&[Call(SYS_mmap), Near(TOOL_AREA.start), ArgumentHas(2, PROT_EXEC as u32)], Trace)
        .rule(&[Call(SYS_rt_sigreturn), Near(TOOL_AREA.start)], Trace)
        .rule(&[Call(SYS_rt_sigreturn)], Allow)
        .rule(&[Call(SYS_mmap), ArgumentHas(3, MAP_FIXED as u32)], Trace)
        .rule(&[Call(SYS_mmap), ArgumentHas(3, MAP_ANONYMOUS as u32)], Allow)
        .rule(&[Call(SYS_ioctl)], Fail(ENOTTY))
        .rule(&[Call(SYS_arch_prctl)], Fail(EINVAL))
        .rule(&[Call(SYS_prctl)], Fail(EINVAL))
        .rule(&[Call(SYS_socket)], Fail(EAFNOSUPPORT))
        // Whether it works depends on the file systems, which differ between the ways that a run can be made.
        .rule(&[Call(SYS_copy_file_range)], Fail(EXDEV))
        // With it the kernel would write the number of the core into the program's memory.
        .rule(&[Call(SYS_rseq)], Fail(ENOSYS))
        .otherwise(Trace)
});

/// A second filter, by which these calls stop for the tracer after all.
pub fn tracing(calls: &[i64]) -> Filter {
    calls.iter().fold(Filter::default(), |filter, &call| filter.rule(&[Call(call)], Trace)).otherwise(Allow)
}
