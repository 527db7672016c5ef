//! The seccomp filters that decide which system calls go straight to the real kernel. A call that is not listed is
//! answered by the tracer, or fails.

use super::virtual_time::WALL_CLOCK_IDS;
use crate::x86_64::SEGMENT_BASE_OPERATIONS;
use libc::*;
use linux::seccomp::SeccompAction::{Allow, Fail, Trace};
use linux::seccomp::SeccompCondition::{ArgumentEquals, ArgumentHasBits, CalledNear, ReturnsTo, Syscall};
use linux::seccomp::{SeccompAction, SeccompFilter};
use linux::tracee::{GADGET_RETURN, TOOL_AREA, WRITE_GADGET_RETURN};
use std::sync::LazyLock;

/// The calls that touch only the process, its open files or the sandbox's own network, and give the same result every
/// time.
#[rustfmt::skip]
pub(super) const SAFE_SYSCALLS: &[i64] = &[
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_preadv2,
    SYS_pwritev2, SYS_lseek, SYS_close, SYS_close_range, SYS_dup, SYS_dup2, SYS_dup3, SYS_pipe, SYS_pipe2,
    SYS_fsync, SYS_fdatasync, SYS_sync_file_range, SYS_msync, SYS_ftruncate, SYS_fallocate, SYS_sendfile, SYS_splice,
    SYS_tee, SYS_memfd_create, SYS_eventfd, SYS_eventfd2, SYS_epoll_create,
    SYS_epoll_create1, SYS_epoll_ctl,
    SYS_brk, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigpending, SYS_sigaltstack, SYS_set_robust_list,
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getresuid, SYS_getresgid, SYS_getgroups, SYS_getppid,
    SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid,
    SYS_setgroups, SYS_setfsuid, SYS_setfsgid,
    SYS_uname, SYS_umask, SYS_getcwd, SYS_chdir, SYS_fchdir, SYS_wait4, SYS_waitid,
    SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_listxattr, SYS_llistxattr, SYS_flistxattr,
    SYS_listen, SYS_accept, SYS_accept4, SYS_recvfrom, SYS_recvmsg, SYS_shutdown, SYS_getsockname,
    SYS_getpeername, SYS_getsockopt, SYS_setsockopt, SYS_recvmmsg,
];

/// The calls that are skipped and reported as successful, because the program could not see their effect.
#[rustfmt::skip]
const NO_OP_SYSCALLS: &[i64] = &[
    SYS_fadvise64, SYS_readahead, SYS_sched_setaffinity, SYS_setpriority,
    SYS_mlock, SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall,
];

/// The further calls that the real kernel makes in timed mode, where the processes have namespaces of their own.
#[rustfmt::skip]
const TIMED_SYSCALLS: &[i64] = &[
    SYS_fork, SYS_vfork, SYS_execve, SYS_execveat, SYS_exit, SYS_exit_group, SYS_set_tid_address, SYS_getpid,
    SYS_gettid, SYS_getpgrp, SYS_getpgid, SYS_setpgid, SYS_getsid, SYS_setsid, SYS_pidfd_open, SYS_sched_yield,
    SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo, SYS_pidfd_send_signal, SYS_pause,
    SYS_rt_sigreturn, SYS_rt_sigsuspend, SYS_rt_sigtimedwait, SYS_restart_syscall,
    SYS_mmap, SYS_munmap, SYS_mprotect, SYS_mremap, SYS_madvise, SYS_mincore, SYS_membarrier,
    SYS_poll, SYS_ppoll, SYS_select, SYS_pselect6, SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_nanosleep,
    SYS_alarm, SYS_getitimer, SYS_setitimer, SYS_timer_create, SYS_timer_gettime, SYS_timer_getoverrun,
    SYS_timer_delete, SYS_timerfd_create, SYS_timerfd_gettime, SYS_clock_getres, SYS_times, SYS_getrusage,
    SYS_getrlimit, SYS_setrlimit, SYS_prlimit64, SYS_sysinfo, SYS_getcpu, SYS_getpriority, SYS_sched_getaffinity,
    SYS_sched_getscheduler, SYS_sched_getparam, SYS_sched_get_priority_min, SYS_sched_get_priority_max, SYS_capget,
    SYS_capset, SYS_readlink, SYS_readlinkat, SYS_flock, SYS_signalfd, SYS_signalfd4, SYS_socketpair,
];

/// The calls that are harmless with certain arguments. Each entry has the call, the index of an argument, and its
/// harmless values.
#[rustfmt::skip]
const SAFE_BY_ARGUMENT: &[(i64, u32, &[i32])] = &[
    (SYS_fcntl, 1, &[F_DUPFD, F_DUPFD_CLOEXEC, F_GETFD, F_SETFD, F_GETFL, F_SETFL]),
    (SYS_fcntl, 1, &[F_GETPIPE_SZ, F_SETPIPE_SZ, F_ADD_SEALS, F_GET_SEALS]),
    (SYS_ioctl, 1, &[FIONREAD as i32, FIONBIO as i32, FIOCLEX as i32, FIONCLEX as i32]),
    (SYS_futex, 1, &[FUTEX_WAKE, FUTEX_WAKE | FUTEX_PRIVATE_FLAG]),
    (SYS_arch_prctl, 0, &SEGMENT_BASE_OPERATIONS),
    (SYS_prctl, 0, &[PR_SET_NAME, PR_GET_NAME, PR_CAPBSET_READ, PR_GET_DUMPABLE, PR_GET_NO_NEW_PRIVS]),
    (SYS_prctl, 0, &[PR_GET_KEEPCAPS, PR_SET_KEEPCAPS, PR_GET_SECUREBITS, PR_SET_SECUREBITS, PR_CAP_AMBIENT]),
    (SYS_prctl, 0, &[PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS]),
    (SYS_socket, 0, &[AF_UNIX, AF_INET, AF_INET6]),
];

/// The operations of `prctl` that concern a process's parent and descendants, in the form of [`SAFE_BY_ARGUMENT`].
const FAMILY_OPERATIONS: (i64, u32, &[i32]) = (SYS_prctl, 0, &[PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER]);

/// The further calls that timed mode allows with certain arguments, in the form of [`SAFE_BY_ARGUMENT`].
#[rustfmt::skip]
const TIMED_BY_ARGUMENT: &[(i64, u32, &[i32])] = &[
    (SYS_fcntl, 1, &[F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW]),
    FAMILY_OPERATIONS,
    (SYS_ioctl, 1, &[FIOASYNC as i32]),
    (SYS_futex, 3, &[0]),
];

/// The calls that the tracer answers in timed mode, besides those that name a file.
#[rustfmt::skip]
const EMULATED_WHEN_TIMED: &[i64] = &[
    SYS_gettimeofday, SYS_time, SYS_clock_nanosleep, SYS_timer_settime, SYS_timerfd_settime, SYS_getrandom,
    SYS_getdents64, SYS_bind, SYS_connect, SYS_sendto, SYS_sendmsg,
];

/// The flags with which a new process would leave the tracer or the sandbox.
pub(super) const ESCAPING_CLONE_FLAGS: i32 = CLONE_UNTRACED | CLONE_NEWUSER;

fn add_number_rules(filter: SeccompFilter, calls: &[i64], action: SeccompAction) -> SeccompFilter {
    calls.iter().fold(filter, |filter, &call| filter.rule(&[Syscall(call)], action))
}

fn add_argument_rules(filter: SeccompFilter, rules: &[(i64, u32, &[i32])], action: SeccompAction) -> SeccompFilter {
    let all = rules.iter().flat_map(|&(call, index, values)| values.iter().map(move |&value| (call, index, value)));
    all.fold(filter, |filter, (call, index, value)| {
        filter.rule(&[Syscall(call), ArgumentEquals(index, value as u32)], action)
    })
}

/// Builds the rules that both modes share. The `allowed` calls come first, because the kernel skips the filter for a
/// call that is allowed by its number alone.
fn base_filter(allowed: &[i64], allowed_with: &[(i64, u32, &[i32])]) -> SeccompFilter {
    let filter = add_number_rules(SeccompFilter::default(), &[SAFE_SYSCALLS, allowed].concat(), Allow);
    let filter = add_number_rules(filter.rule(&[ReturnsTo(GADGET_RETURN)], Allow), NO_OP_SYSCALLS, Fail(0));
    let filter = add_argument_rules(filter, &[SAFE_BY_ARGUMENT, allowed_with].concat(), Allow);
    add_argument_rules(filter, &[FAMILY_OPERATIONS], Trace)
        .rule(&[Syscall(SYS_ioctl)], Fail(ENOTTY))
        .rule(&[Syscall(SYS_arch_prctl)], Fail(EINVAL))
        .rule(&[Syscall(SYS_prctl)], Fail(EINVAL))
        .rule(&[Syscall(SYS_socket)], Fail(EAFNOSUPPORT))
        // With `rseq` the kernel would write the number of the current core into the program's memory.
        .rule(&[Syscall(SYS_rseq)], Fail(ENOSYS))
}

/// The seccomp filter for runs in exact mode.
pub static EXACT: LazyLock<SeccompFilter> = LazyLock::new(|| {
    base_filter(&[], &[])
        // The translator must be told of new code, and of returns from signal handlers to untranslated addresses.
        .rule(&[Syscall(SYS_mmap), CalledNear(TOOL_AREA.start), ArgumentHasBits(2, PROT_EXEC as u32)], Trace)
        .rule(&[Syscall(SYS_rt_sigreturn), CalledNear(TOOL_AREA.start)], Trace)
        .rule(&[Syscall(SYS_rt_sigreturn)], Allow)
        .rule(&[Syscall(SYS_mmap), ArgumentHasBits(3, MAP_FIXED as u32)], Trace)
        .rule(&[Syscall(SYS_mmap), ArgumentHasBits(3, MAP_ANONYMOUS as u32)], Allow)
        .otherwise(Trace)
});

/// Lists the calls that [`EXACT`] allows, but that the tracer has to see once a run has a second thread or a timer.
pub(super) fn scheduled_calls() -> Vec<i64> {
    let about_threads = [SYS_futex, SYS_wait4, SYS_waitid, SYS_getppid, SYS_sigaltstack, SYS_set_robust_list];
    [&super::transfers::TRANSFER_SYSCALLS[..], &about_threads].concat()
}

/// The seccomp filter for runs in timed mode.
pub static TIMED: LazyLock<SeccompFilter> = LazyLock::new(|| {
    add_argument_rules(
        base_filter(TIMED_SYSCALLS, TIMED_BY_ARGUMENT),
        &[(SYS_clock_gettime, 0, &WALL_CLOCK_IDS)],
        Trace,
    )
    .rule(&[Syscall(SYS_clock_gettime)], Allow)
    .rule(&[Syscall(SYS_futex), ArgumentHasBits(1, FUTEX_CLOCK_REALTIME as u32)], Trace)
    .rule(&[Syscall(SYS_futex)], Allow)
    .rule(&[Syscall(SYS_clone), ArgumentHasBits(0, ESCAPING_CLONE_FLAGS as u32)], Fail(EPERM))
    .rule(&[Syscall(SYS_clone)], Allow)
    .rule(&[Syscall(SYS_fcntl), ArgumentEquals(1, F_SETOWN as u32)], Trace)
    .rule(&[Syscall(SYS_fcntl)], Fail(EINVAL))
    .otherwise(Trace)
});

/// Builds the filter for a command that is confined by Landlock alone, and has no tracer to keep it from other
/// processes and from the network.
pub fn untraced() -> SeccompFilter {
    #[rustfmt::skip]
    const ALSO_SAFE: &[i64] = &[
        SYS_clock_gettime, SYS_clock_nanosleep, SYS_gettimeofday, SYS_time, SYS_timer_settime, SYS_timerfd_settime,
        SYS_getrandom, SYS_getdents64, SYS_futex,
    ];
    // Everything that the command starts must stay in one process group, so that it can be killed.
    let filter = add_number_rules(SeccompFilter::default(), &[SYS_setsid, SYS_setpgid, SYS_sync, SYS_syncfs], Fail(0))
        .rule(&[Syscall(SYS_prlimit64), ArgumentEquals(0, 0)], Allow)
        .rule(&[Syscall(SYS_clone), ArgumentHasBits(0, (CLONE_NEWUSER | CLONE_PARENT) as u32)], Fail(EPERM));
    let filter = add_number_rules(filter, &[&super::PID_TARGETING_SYSCALLS[..], &[SYS_socket]].concat(), Fail(EPERM));
    let names_files: Vec<_> =
        (0..=SYS_fchmodat2).filter(|&call| !super::paths::path_arguments(call).is_empty()).collect();
    let filter = add_number_rules(
        filter,
        &[SAFE_SYSCALLS, TIMED_SYSCALLS, ALSO_SAFE, &names_files, &[SYS_clone]].concat(),
        Allow,
    );
    add_argument_rules(
        add_number_rules(filter, NO_OP_SYSCALLS, Fail(0)),
        &[SAFE_BY_ARGUMENT, TIMED_BY_ARGUMENT].concat(),
        Allow,
    )
    .rule(&[Syscall(SYS_ioctl)], Fail(ENOTTY))
    .otherwise(Fail(ENOSYS))
}

/// Whether the real kernel may make a call that [`TIMED`] has not failed, and that names no file.
pub(super) fn is_allowed_when_timed(number: i64) -> bool {
    let mut by_argument = SAFE_BY_ARGUMENT.iter().chain(TIMED_BY_ARGUMENT);
    [SAFE_SYSCALLS, TIMED_SYSCALLS, EMULATED_WHEN_TIMED, &[SYS_clock_gettime, SYS_clone]]
        .iter()
        .any(|all| all.contains(&number))
        || by_argument.any(|&(call, ..)| call == number)
}

/// Builds an additional filter that makes these calls stop for the tracer, even if the main filter allows them.
pub fn tracing(calls: &[i64]) -> SeccompFilter {
    let add_call = |filter: SeccompFilter, &call| {
        filter.rule(&[Syscall(call), ReturnsTo(GADGET_RETURN)], Allow).rule(&[Syscall(call)], Trace)
    };
    let filter = SeccompFilter::default().rule(&[Syscall(SYS_write), ReturnsTo(WRITE_GADGET_RETURN)], Allow);
    calls.iter().fold(filter, add_call).otherwise(Allow)
}
