//! The system calls that can be faulted, with their families and their parameters.

use libc::*;
use serde::{Deserialize, Serialize};

/// A group of system calls that do the same job, such as `write` and `pwritev`. Naming one in `--calls` selects them
/// all.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SyscallFamily {
    Read,
    Write,
    Open,
    Close,
    Sync,
    Seek,
    Stat,
    Access,
    List,
    ReadLink,
    Resize,
    Rename,
    Link,
    Make,
    Remove,
    Chmod,
    Chown,
    Times,
    Attribute,
    ReadAttribute,
    Chdir,
    // The families above this line, except `Seek`, reach the file system.
    Control,
    Lock,
    Dup,
    Pipe,
    Socket,
    Connect,
    Bind,
    Accept,
    Shutdown,
    SocketOption,
    Poll,
    PollControl,
    // `--calls io` selects the families above this line.
    Descriptor,
    WorkingDirectory,
    Map,
    Unmap,
    Protect,
    Advise,
    Sleep,
    Clock,
    Random,
    Spawn,
    Exec,
    Wait,
    Kill,
    Signal,
    Limit,
}

/// The type of a system call's parameter, which decides the invalid values that the `param` model gives it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SyscallParameterType {
    Descriptor,
    Path,
    Pointer,
    Size,
    Int,
}

/// The number, family and parameters of a system call that can be faulted.
pub struct SyscallSignature {
    pub number: i64,
    pub family: SyscallFamily,
    /// The parameters' names, separated by spaces. A name also determines the type, and `_` is a parameter to leave
    /// alone.
    parameters: &'static str,
}

use SyscallFamily::*;

#[rustfmt::skip]
const SYSCALL_TABLE: &[(SyscallFamily, &[(i64, &str)])] = &[
    (Read, &[
        (SYS_read, "fd buffer count"), (SYS_pread64, "fd buffer count offset"), (SYS_readv, "fd iov iovcnt"),
        (SYS_preadv, "fd iov iovcnt offset"), (SYS_preadv2, "fd iov iovcnt offset _ flags"),
        (SYS_recvfrom, "fd buffer count flags address size_at"), (SYS_recvmsg, "fd message flags"),
        (SYS_recvmmsg, "fd message count flags time"),
    ]),
    (Write, &[
        (SYS_write, "fd buffer count"), (SYS_pwrite64, "fd buffer count offset"), (SYS_writev, "fd iov iovcnt"),
        (SYS_pwritev, "fd iov iovcnt offset"), (SYS_pwritev2, "fd iov iovcnt offset _ flags"),
        (SYS_sendto, "fd buffer count flags address size"), (SYS_sendmsg, "fd message flags"),
        (SYS_sendmmsg, "fd message count flags"),
        (SYS_sendfile, "fd in_fd offset_at count"), (SYS_splice, "in_fd in_offset_at fd offset_at count flags"),
        (SYS_copy_file_range, "in_fd in_offset_at fd offset_at count flags"),
    ]),
    (Open, &[
        (SYS_open, "path flags mode"), (SYS_openat, "dirfd path flags mode"), (SYS_creat, "path mode"),
        (SYS_openat2, "dirfd path buffer count"),
    ]),
    (Close, &[(SYS_close, "fd")]),
    (Sync, &[
        (SYS_fsync, "fd"), (SYS_fdatasync, "fd"), (SYS_syncfs, "fd"), (SYS_sync, ""),
        (SYS_sync_file_range, "fd offset length flags"), (SYS_msync, "address length flags"),
    ]),
    (Seek, &[(SYS_lseek, "fd offset whence")]),
    (Stat, &[
        (SYS_stat, "path buffer"), (SYS_lstat, "path buffer"), (SYS_fstat, "fd buffer"),
        (SYS_newfstatat, "dirfd path buffer flags"), (SYS_statx, "dirfd path flags mask buffer"),
        (SYS_statfs, "path buffer"), (SYS_fstatfs, "fd buffer"),
    ]),
    (Access, &[(SYS_access, "path mode"), (SYS_faccessat, "dirfd path mode"), (SYS_faccessat2, "dirfd path mode flags")]),
    (List, &[(SYS_getdents64, "fd buffer size")]),
    (ReadLink, &[(SYS_readlink, "path buffer size"), (SYS_readlinkat, "dirfd path buffer size")]),
    (Resize, &[(SYS_truncate, "path length"), (SYS_ftruncate, "fd length"), (SYS_fallocate, "fd mode offset length")]),
    (Rename, &[
        (SYS_rename, "path new_path"), (SYS_renameat, "dirfd path new_dirfd new_path"),
        (SYS_renameat2, "dirfd path new_dirfd new_path flags"),
    ]),
    (Link, &[
        (SYS_link, "path new_path"), (SYS_linkat, "dirfd path new_dirfd new_path flags"),
        (SYS_symlink, "target path"), (SYS_symlinkat, "target dirfd path"),
    ]),
    (Make, &[
        (SYS_mkdir, "path mode"), (SYS_mkdirat, "dirfd path mode"),
        (SYS_mknod, "path mode device"), (SYS_mknodat, "dirfd path mode device"),
    ]),
    (Remove, &[(SYS_unlink, "path"), (SYS_unlinkat, "dirfd path flags"), (SYS_rmdir, "path")]),
    (Chmod, &[
        (SYS_chmod, "path mode"), (SYS_fchmod, "fd mode"), (SYS_fchmodat, "dirfd path mode"),
        (SYS_fchmodat2, "dirfd path mode flags"),
    ]),
    (Chown, &[
        (SYS_chown, "path user group"), (SYS_lchown, "path user group"), (SYS_fchown, "fd user group"),
        (SYS_fchownat, "dirfd path user group flags"),
    ]),
    (Times, &[
        (SYS_utime, "path time"), (SYS_utimes, "path time"), (SYS_utimensat, "dirfd path time flags"),
        (SYS_futimesat, "dirfd path time"),
    ]),
    (Attribute, &[
        (SYS_setxattr, "path name buffer count flags"), (SYS_lsetxattr, "path name buffer count flags"),
        (SYS_fsetxattr, "fd name buffer count flags"),
        (SYS_removexattr, "path name"), (SYS_lremovexattr, "path name"), (SYS_fremovexattr, "fd name"),
    ]),
    (ReadAttribute, &[
        (SYS_getxattr, "path name buffer count"), (SYS_lgetxattr, "path name buffer count"),
        (SYS_fgetxattr, "fd name buffer count"), (SYS_listxattr, "path buffer count"),
        (SYS_llistxattr, "path buffer count"), (SYS_flistxattr, "fd buffer count"),
    ]),
    (Chdir, &[(SYS_chdir, "path"), (SYS_fchdir, "fd")]),
    (Control, &[(SYS_fcntl, "fd command argument"), (SYS_ioctl, "fd command argument")]),
    (Lock, &[(SYS_flock, "fd operation")]),
    (Dup, &[(SYS_dup, "fd"), (SYS_dup2, "fd new_fd"), (SYS_dup3, "fd new_fd flags")]),
    (Pipe, &[(SYS_pipe, "buffer"), (SYS_pipe2, "buffer flags")]),
    (Socket, &[(SYS_socket, "domain type protocol"), (SYS_socketpair, "domain type protocol buffer")]),
    (Connect, &[(SYS_connect, "fd address size")]),
    (Bind, &[(SYS_bind, "fd address size"), (SYS_listen, "fd backlog")]),
    (Accept, &[(SYS_accept, "fd address size_at"), (SYS_accept4, "fd address size_at flags")]),
    (Shutdown, &[(SYS_shutdown, "fd how")]),
    (SocketOption, &[
        (SYS_setsockopt, "fd level option buffer size"), (SYS_getsockopt, "fd level option buffer size_at"),
    ]),
    (Poll, &[
        (SYS_poll, "buffer size milliseconds"), (SYS_ppoll, "buffer size time set"),
        (SYS_select, "size set write_set error_set time"), (SYS_pselect6, "size set write_set error_set time"),
        (SYS_epoll_wait, "fd buffer size milliseconds"), (SYS_epoll_pwait, "fd buffer size milliseconds set"),
        (SYS_epoll_pwait2, "fd buffer size time set"),
    ]),
    (PollControl, &[(SYS_epoll_ctl, "fd operation in_fd buffer")]),
    (Descriptor, &[
        (SYS_eventfd2, "value flags"), (SYS_epoll_create1, "flags"), (SYS_memfd_create, "name flags"),
        (SYS_timerfd_create, "clock flags"), (SYS_eventfd, "value"), (SYS_epoll_create, "size"),
    ]),
    (WorkingDirectory, &[(SYS_getcwd, "buffer count")]),
    (Map, &[
        (SYS_mmap, "address length protection flags in_fd offset"), (SYS_brk, "address"),
        (SYS_mremap, "address length new_length flags"),
    ]),
    (Unmap, &[(SYS_munmap, "address length")]),
    (Protect, &[(SYS_mprotect, "address length protection")]),
    (Advise, &[(SYS_madvise, "address length advice")]),
    (Sleep, &[(SYS_nanosleep, "time time_left"), (SYS_clock_nanosleep, "clock flags time time_left")]),
    (Clock, &[(SYS_clock_gettime, "clock time"), (SYS_gettimeofday, "time"), (SYS_time, "time")]),
    (Random, &[(SYS_getrandom, "buffer count flags")]),
    // These calls list no parameters to corrupt, because the child would inherit the corrupted registers.
    (Spawn, &[(SYS_clone, ""), (SYS_clone3, ""), (SYS_fork, ""), (SYS_vfork, "")]),
    (Exec, &[(SYS_execve, "path arguments environment"), (SYS_execveat, "dirfd path arguments environment flags")]),
    (Wait, &[(SYS_wait4, "pid buffer flags"), (SYS_waitid, "type pid buffer flags")]),
    (Kill, &[(SYS_kill, "pid signal"), (SYS_tgkill, "pid thread signal")]),
    (Signal, &[(SYS_rt_sigaction, "signal action old_action count"), (SYS_rt_sigprocmask, "how set old_set count")]),
    (Limit, &[(SYS_prlimit64, "pid resource buffer old_buffer")]),
];

/// Other names under which the C library or the manual pages know some families of calls.
#[rustfmt::skip]
const ALIASES: &[(&str, SyscallFamily)] = &[
    ("pread", Read), ("recv", Read), ("pwrite", Write), ("send", Write), ("fstatat", Stat), ("getdents", List),
    ("exec", Exec), ("wait", Wait), ("waitpid", Wait), ("sleep", Sleep), 
];

/// Returns the signature of every system call that can be faulted.
pub fn all() -> impl Iterator<Item = SyscallSignature> {
    SYSCALL_TABLE.iter().flat_map(|&(family, calls)| {
        calls.iter().map(move |&(number, parameters)| SyscallSignature { number, family, parameters })
    })
}

/// Returns every name of a system call or a family that `--calls` accepts.
pub fn names() -> impl Iterator<Item = &'static str> {
    all().map(|call| call.name()).chain(ALIASES.iter().map(|(name, _)| *name)).chain(["io"])
}

/// Returns the families that a name in `--calls` selects, which are none if the name is unknown.
pub fn families_named(name: &str) -> Vec<SyscallFamily> {
    let name = name.to_lowercase();
    let is_named =
        |call: &SyscallSignature| call.name() == name || (name == "io" && (call.family as u8) < Descriptor as u8);
    let aliased = ALIASES.iter().filter(|(alias, _)| *alias == name).map(|&(_, family)| family);
    all().filter(is_named).map(|call| call.family).chain(aliased).collect()
}

impl SyscallFamily {
    /// Returns the numbers of the family's system calls.
    pub fn numbers(self) -> Vec<i64> {
        all().filter(|call| call.family == self).map(|call| call.number).collect()
    }

    /// Whether the family's calls can need the disk or the file server that holds their file.
    pub fn reaches_file_system(self) -> bool {
        self as u8 <= Chdir as u8 && self != Seek
    }
}

impl SyscallSignature {
    pub fn from_number(number: i64) -> Option<Self> {
        all().find(|call| call.number == number)
    }

    pub fn name(&self) -> &'static str {
        syscalls::Sysno::new(self.number as usize).map_or("", |call| call.name())
    }

    /// Returns the numbers of the calls that count as this one when a call is recognised in another run. The C library
    /// makes `clone` where `clone3` fails, so those two stand for each other.
    pub fn equivalent_numbers(&self) -> Vec<i64> {
        if [SYS_clone, SYS_clone3].contains(&self.number) { vec![SYS_clone, SYS_clone3] } else { vec![self.number] }
    }

    /// Whether the call transfers several messages, and returns their number.
    pub fn counts_messages(&self) -> bool {
        [SYS_sendmmsg, SYS_recvmmsg].contains(&self.number)
    }

    /// Returns the index of the parameter with this name.
    pub fn position(&self, parameter: &str) -> Option<usize> {
        self.parameters.split(' ').position(|name| name == parameter)
    }

    /// Returns the index, name and type of each parameter that can be corrupted.
    pub fn parameters(&self) -> impl Iterator<Item = (usize, &'static str, SyscallParameterType)> {
        let named = self.parameters.split_whitespace().enumerate().filter(|(_, name)| *name != "_");
        named.map(|(index, name)| (index, name, parameter_type(name)))
    }
}

fn parameter_type(name: &str) -> SyscallParameterType {
    match name.rsplit('_').next().unwrap_or(name) {
        "fd" | "dirfd" => SyscallParameterType::Descriptor,
        "path" | "target" | "name" => SyscallParameterType::Path,
        "count" | "length" | "offset" | "argument" => SyscallParameterType::Size,
        "buffer" | "iov" | "address" | "message" | "at" | "time" | "left" | "set" | "action" => {
            SyscallParameterType::Pointer
        }
        "arguments" | "environment" => SyscallParameterType::Pointer,
        _ => SyscallParameterType::Int,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_means_its_family_and_io_means_files_and_sockets() {
        assert_eq!([families_named("writev"), families_named("PWRITE")], [[Write], [Write]]);
        assert!(Write.numbers().contains(&SYS_sendfile));
        let io = families_named("io");
        assert!([Read, Rename, Connect, Poll].iter().all(|family| io.contains(family)) && !io.contains(&Map));
        assert_eq!(families_named("malloc"), []);
    }

    #[test]
    fn each_call_is_listed_once_and_has_a_name() {
        assert!(
            all().all(|call| !call.name().is_empty() && all().filter(|other| other.number == call.number).count() == 1)
        );
    }
}
