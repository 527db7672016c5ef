//! The errors that the Linux manual pages list for each system call, and the situations to which they restrict them.

use super::request::{DecodedSyscall, IoBackingKind};
use super::signatures::SyscallFamily;
use libc::*;
use std::path::Path;

/// The errors of looking up a path, which every call that takes one can give.
const PATH_ERRORS: &[i32] = &[EACCES, EFAULT, ELOOP, ENAMETOOLONG, ENOENT, ENOMEM, ENOTDIR];
/// The errors that any call on a file can get from a local or a network file system.
const STORAGE_ERRORS: &[i32] = &[EIO, ESTALE];
/// The errors that `ip(7)` and `tcp(7)` pass from the network to whichever call comes next on a socket.
const NETWORK_ERRORS: &[i32] =
    &[ECONNREFUSED, ECONNRESET, EHOSTDOWN, EHOSTUNREACH, ENETDOWN, ENETUNREACH, ENOBUFS, ETIMEDOUT];
const RECEIVE_ERRORS: &[i32] =
    &[EAGAIN, EBADF, ECONNREFUSED, ECONNRESET, EFAULT, EINTR, EINVAL, ENOMEM, ENOTCONN, ENOTSOCK];
#[rustfmt::skip]
const SEND_ERRORS: &[i32] = &[
    EACCES, EAGAIN, EALREADY, EBADF, ECONNRESET, EDESTADDRREQ, EFAULT, EINTR, EINVAL, EISCONN, EMSGSIZE, ENOBUFS,
    ENOMEM, ENOTCONN, ENOTSOCK, EOPNOTSUPP, EPIPE,
];

/// Whether the manual pages let this call fail with `errno`, given its arguments and the file that it operates on.
pub(super) fn is_documented(request: &DecodedSyscall, errno: i32) -> bool {
    let family = request.family();
    let on_socket = request.medium.is_socket();
    let on_network = matches!(request.medium, IoBackingKind::Tcp | IoBackingKind::Datagram);
    let uses_network =
        matches!(family, SyscallFamily::Read | SyscallFamily::Write | SyscallFamily::Connect | SyscallFamily::Accept);
    let is_listed = family_errors(family).contains(&errno)
        || call_errors(request.signature.number).contains(&errno)
        || (request.by_path && PATH_ERRORS.contains(&errno))
        || (request.medium == IoBackingKind::Disk && family.reaches_file_system() && STORAGE_ERRORS.contains(&errno))
        || (on_socket && family == SyscallFamily::Read && RECEIVE_ERRORS.contains(&errno))
        || (on_socket && family == SyscallFamily::Write && SEND_ERRORS.contains(&errno))
        || (on_network && uses_network && NETWORK_ERRORS.contains(&errno));
    // `brk` has no error numbers. The C library reports each of its failures as `ENOMEM`.
    is_listed && fits_situation(request, errno) && (request.signature.number != SYS_brk || errno == ENOMEM)
}

/// Returns the errors that the calls of a family share, besides [`PATH_ERRORS`] and [`STORAGE_ERRORS`].
#[rustfmt::skip]
fn family_errors(family: SyscallFamily) -> &'static [i32] {
    use SyscallFamily::*;
    match family {
        Read => &[EAGAIN, EBADF, EFAULT, EINTR, EINVAL, EISDIR],
        Write => &[EAGAIN, EBADF, EDQUOT, EFAULT, EFBIG, EINTR, EINVAL, ENOSPC, EPERM, EPIPE],
        Open => &[
            EAGAIN, EBADF, EBUSY, EDQUOT, EEXIST, EFBIG, EINTR, EINVAL, EISDIR, EMFILE, ENFILE, ENODEV, ENOSPC, ENXIO,
            EOPNOTSUPP, EOVERFLOW, EPERM, EROFS, ETXTBSY,
        ],
        Close => &[EBADF, EDQUOT, EINTR, ENOSPC],
        Sync => &[],
        Seek => &[EBADF, EINVAL, ENXIO, EOVERFLOW, ESPIPE],
        Stat => &[EBADF, EFAULT, EINVAL, ENOMEM, EOVERFLOW],
        Access => &[EBADF, EINVAL, EPERM, EROFS, ETXTBSY],
        List => &[EBADF, EFAULT, EINVAL, ENOENT, ENOTDIR],
        ReadLink => &[EBADF, EINVAL],
        Resize => &[EBADF, EFBIG, EINTR, EINVAL, EPERM, EROFS, ETXTBSY],
        Rename => &[EBADF, EBUSY, EDQUOT, EEXIST, EINVAL, EISDIR, EMLINK, ENOSPC, ENOTEMPTY, EPERM, EROFS, EXDEV],
        Link => &[EBADF, EDQUOT, EEXIST, ENOSPC, EPERM, EROFS],
        Make => &[EBADF, EDQUOT, EEXIST, EINVAL, EMLINK, ENOSPC, EPERM, EROFS],
        Remove => &[EBADF, EBUSY, EINVAL, EISDIR, ENOTEMPTY, EPERM, EROFS],
        Chmod => &[EBADF, EINVAL, ENOMEM, EOPNOTSUPP, EPERM, EROFS],
        Chown => &[EBADF, EINVAL, ENOMEM, EPERM, EROFS],
        Times => &[EACCES, EBADF, EFAULT, EINVAL, EPERM, EROFS],
        Attribute => &[EBADF, EDQUOT, EEXIST, ENODATA, ENOSPC, EOPNOTSUPP, EPERM, ERANGE],
        ReadAttribute => &[E2BIG, EBADF, ENODATA, EOPNOTSUPP, ERANGE],
        Chdir => &[EACCES, EBADF, ENOTDIR],
        Control => &[EBADF, EFAULT, EINVAL],
        Lock => &[EAGAIN, EBADF, EINTR, EINVAL, ENOLCK],
        Dup => &[EBADF, EMFILE],
        Pipe => &[EFAULT, EINVAL, EMFILE, ENFILE, ENOPKG],
        Socket => &[EACCES, EAFNOSUPPORT, EINVAL, EMFILE, ENFILE, ENOBUFS, ENOMEM, EPROTONOSUPPORT],
        // `EINPROGRESS` is left out, because it is how a non-blocking call succeeds.
        Connect => &[
            EACCES, EADDRINUSE, EADDRNOTAVAIL, EAFNOSUPPORT, EAGAIN, EALREADY, EBADF, ECONNREFUSED, EFAULT, EINTR,
            EISCONN, ENETUNREACH, ENOENT, ENOTSOCK, EPERM, EPROTOTYPE, ETIMEDOUT,
        ],
        Bind => &[EADDRINUSE, EBADF, ENOTSOCK],
        Accept => &[
            EAGAIN, EBADF, ECONNABORTED, EFAULT, EINTR, EINVAL, EMFILE, ENFILE, ENOBUFS, ENOMEM, ENONET, ENOPROTOOPT,
            ENOTSOCK, EOPNOTSUPP, EPERM, EPROTO,
        ],
        Shutdown => &[EBADF, EINVAL, ENOTCONN, ENOTSOCK],
        SocketOption => &[EBADF, EFAULT, EINVAL, ENOPROTOOPT, ENOTSOCK],
        Poll => &[EBADF, EFAULT, EINTR, EINVAL, ENOMEM],
        PollControl => &[EBADF, EEXIST, EINVAL, ELOOP, ENOENT, ENOMEM, ENOSPC, EPERM],
        Descriptor => &[EINVAL, EMFILE, ENFILE, ENODEV, ENOMEM],
        WorkingDirectory => &[EACCES, EFAULT, EINVAL, ENAMETOOLONG, ENOENT, ENOMEM, ERANGE],
        Map => &[EAGAIN, EINVAL, ENOMEM],
        Unmap => &[EINVAL, ENOMEM],
        Protect => &[EACCES, EINVAL, ENOMEM],
        Advise => &[EACCES, EAGAIN, EBADF, EBUSY, EFAULT, EINVAL, ENOMEM, EPERM],
        Sleep => &[EFAULT, EINTR, EINVAL, EOPNOTSUPP],
        Clock => &[EFAULT, EINVAL],
        Random => &[EAGAIN, EFAULT, EINTR, EINVAL, ENOSYS],
        Spawn => &[EAGAIN, ENOMEM, ENOSYS],
        Exec => &[E2BIG, EAGAIN, EINVAL, EIO, EISDIR, ELIBBAD, EMFILE, ENFILE, ENOEXEC, EPERM, ETXTBSY],
        Wait => &[ECHILD, EINTR, EINVAL, ESRCH],
        Kill => &[EINVAL, EPERM, ESRCH],
        Signal => &[EFAULT, EINVAL],
        Limit => &[EFAULT, EINVAL, EPERM, ESRCH],
    }
}

/// Returns the errors that a call has besides those of its family. `ENOSYS` stands for a kernel or a container that
/// lacks a newer call.
#[rustfmt::skip]
#[expect(non_upper_case_globals, reason = "the names of system calls")]
fn call_errors(number: i64) -> &'static [i32] {
    match number {
        SYS_pread64 | SYS_pwrite64 | SYS_preadv | SYS_pwritev => &[ENXIO, EOVERFLOW, ESPIPE],
        SYS_preadv2 | SYS_pwritev2 => &[ENOSYS, ENXIO, EOPNOTSUPP, EOVERFLOW, ESPIPE],
        SYS_sendfile => &[EIO, ENOMEM, EOVERFLOW, ESPIPE],
        SYS_splice => &[ENOMEM, ESPIPE],
        SYS_copy_file_range => &[EISDIR, ENOMEM, ENOSYS, EOPNOTSUPP, EOVERFLOW, ETXTBSY, EXDEV],
        SYS_openat2 => &[E2BIG, ENOSYS, EXDEV],
        SYS_fsync | SYS_fdatasync => &[EBADF, EDQUOT, EINTR, EINVAL, ENOSPC, EROFS],
        SYS_syncfs => &[EBADF, EDQUOT, ENOSPC],
        SYS_sync_file_range => &[EBADF, EINVAL, ENOMEM, ENOSPC, ESPIPE],
        SYS_msync => &[EBUSY, EINVAL, ENOMEM],
        SYS_statx | SYS_faccessat2 | SYS_renameat2 | SYS_fchmodat2 | SYS_epoll_pwait2 | SYS_execveat => &[ENOSYS],
        SYS_statfs | SYS_fstatfs => &[EINTR, ENOSYS],
        SYS_truncate => &[EISDIR],
        SYS_fallocate => &[ENODEV, ENOSPC, ENOSYS, EOPNOTSUPP, ESPIPE],
        SYS_link | SYS_linkat => &[EINVAL, EMLINK, EXDEV],
        SYS_fcntl => &[EACCES, EAGAIN, EBUSY, EDEADLK, EINTR, EMFILE, ENOLCK, EPERM],
        SYS_ioctl => &[ENOTTY],
        SYS_dup2 | SYS_dup3 => &[EBUSY, EINTR, EINVAL],
        SYS_socketpair => &[EFAULT, EOPNOTSUPP],
        SYS_bind => &[EACCES, EADDRNOTAVAIL, EFAULT, EINVAL, ELOOP, ENAMETOOLONG, ENOENT, ENOMEM, ENOTDIR, EROFS],
        SYS_listen => &[EOPNOTSUPP],
        SYS_memfd_create => &[EFAULT, ENOSYS],
        SYS_timerfd_create => &[EPERM],
        SYS_mmap => &[EACCES, EBADF, EEXIST, ENFILE, ENODEV, EOVERFLOW, EPERM, ETXTBSY],
        SYS_mremap => &[EFAULT],
        SYS_clone | SYS_clone3 => &[EACCES, EBUSY, EEXIST, EINVAL, EOPNOTSUPP, EPERM],
        SYS_tgkill => &[EAGAIN],
        _ => &[],
    }
}

/// Whether the condition holds under which the call's manual page gives `errno`, if the page states one that does not
/// depend on other processes or on the state of the machine.
fn fits_situation(request: &DecodedSyscall, errno: i32) -> bool {
    use SyscallFamily::*;
    let has_flag = |name, flag: i32| request.argument(name).is_some_and(|value| value as i32 & flag != 0);
    let is_writable = request.flags & O_ACCMODE != O_RDONLY;
    let is_fcntl = |commands: &[i32]| commands.contains(&(request.arguments[1] as i32));
    match (request.family(), errno) {
        // A file on a disk is always ready, unless the call itself declines to wait for the disk.
        (Read | Write, EAGAIN) if request.medium.is_file() => request.has_transfer_flag(RWF_NOWAIT),
        (Read | Write | Connect | Accept, EAGAIN) => !request.blocks() || request.has_timeout,
        (Read | Write | Connect | Accept, EINTR) => request.blocks() || request.medium == IoBackingKind::Disk,
        (Read, EISDIR) | (Write, EFBIG) => request.medium.is_file(),
        (Write, ENOSPC | EDQUOT) => request.medium.is_file(),
        // The standard streams are files here, but pipes in many of the program's uses.
        (Write, EPIPE) => {
            let is_standard = |path: &Path| path == "/dev/stdout" || path == "/dev/stderr";
            request.medium == IoBackingKind::Pipe
                || request.medium.is_socket()
                || request.paths.iter().any(|path| is_standard(path))
        }
        (Open, EAGAIN) => request.flags & O_NONBLOCK != 0 || request.signature.number == SYS_openat2,
        (Open, EEXIST) => request.flags & (O_CREAT | O_EXCL) == O_CREAT | O_EXCL,
        (Open, ENOSPC | EDQUOT) => request.medium.is_file() && request.creates_file(),
        (Open, EROFS | EISDIR | ETXTBSY) => request.medium.is_file() && (is_writable || request.creates_file()),
        (Close, ENOSPC | EDQUOT) => request.medium == IoBackingKind::Disk && is_writable,
        (Sync, ENOSPC | EDQUOT) => request.medium == IoBackingKind::Disk,
        (Access, EROFS | EPERM | ETXTBSY) => has_flag("mode", W_OK),
        (Remove, ENOTEMPTY) => request.signature.number == SYS_rmdir || has_flag("flags", AT_REMOVEDIR),
        (Control, EACCES | EAGAIN) => is_fcntl(&[F_SETLK, F_OFD_SETLK]),
        (Control, EDEADLK) => is_fcntl(&[F_SETLKW]),
        (Control, EINTR | ENOLCK) => is_fcntl(&[F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW]),
        (Control, EMFILE) => is_fcntl(&[F_DUPFD, F_DUPFD_CLOEXEC]),
        (Control, EBUSY | EPERM) => is_fcntl(&[F_SETPIPE_SZ, F_ADD_SEALS, F_SETFL]),
        (Lock, EAGAIN) => has_flag("operation", LOCK_NB),
        (Lock, EINTR) => !has_flag("operation", LOCK_NB | LOCK_UN),
        (Map, EACCES | EBADF | ENODEV | ETXTBSY) => !has_flag("flags", MAP_ANONYMOUS),
        (Map, EEXIST) => has_flag("flags", MAP_FIXED_NOREPLACE),
        (Random, EAGAIN) => has_flag("flags", GRND_NONBLOCK as i32),
        (Wait, EINTR) => !has_flag("flags", WNOHANG),
        _ => true,
    }
}
