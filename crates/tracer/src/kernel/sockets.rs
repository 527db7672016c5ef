//! System calls that take a socket address. The sandbox has its own network, but the path of a Unix socket can lead to
//! a service outside it.

use super::files::may_be_sandbox_error;
use super::syscall::fail_with;
use super::{SyscallDisposition, SyscallHandlerContext, fd_path};
use anyhow::Result;
use libc::{
    AF_INET, AF_INET6, AF_UNIX, AT_FDCWD, SYS_bind, SYS_sendmmsg, SYS_sendmsg, SYS_sendto, UIO_MAXIOV, mmsghdr,
    sockaddr_un,
};
use nix::errno::Errno;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The feature that a program uses if [`NetworkUse::has_local_traffic`] holds and it has several threads. The real
/// kernel delivers such traffic in its own time, and chooses ports at random.
pub(super) const LOCAL_TRAFFIC: &str = "TCP or UDP between its own threads or processes";

/// What an exact-mode run has done with Internet addresses.
#[derive(Clone, Default)]
pub(super) struct NetworkUse {
    has_bound_address: bool,
    /// Whether the run has also connected or sent to an address, which can only be its own.
    pub has_local_traffic: bool,
}

impl SyscallHandlerContext<'_> {
    /// Checks each address that the call names, and lets the real kernel make the call if all are in the sandbox.
    #[expect(non_upper_case_globals, reason = "the names of system calls")]
    pub(super) fn handle_socket_addresses(&mut self) -> Result<SyscallDisposition> {
        let checked = match self.number {
            SYS_sendto => self.check_socket_address([self.arguments[4], self.arguments[5]]),
            SYS_sendmsg => self.check_socket_address(self.read_words(self.arguments[1])?),
            SYS_sendmmsg => {
                for index in 0..u64::from((self.arguments[2] as u32).min(UIO_MAXIOV as u32)) {
                    let message = self.arguments[1].wrapping_add(index * size_of::<mmsghdr>() as u64);
                    self.check_socket_address(self.read_words(message)?)?;
                }
                Ok(SyscallDisposition::PassThrough)
            }
            _ => self.check_socket_address([self.arguments[1], self.arguments[2]]),
        }?;
        match checked {
            _ if self.kernel.network_use.has_local_traffic && self.kernel.tasks.threads_created() > 1 => {
                self.unsupported(LOCAL_TRAFFIC, Errno::ECONNREFUSED)
            }
            SyscallDisposition::PassThrough if self.number != SYS_bind => self.handle_transfer(),
            other => Ok(other),
        }
    }

    fn record_network_use(&mut self, address: u64) {
        let family = self.tracee.read_words(address).map(|[start]| i32::from(start as u16));
        if matches!(family, Ok(AF_INET | AF_INET6)) {
            let network_use = &mut self.kernel.network_use;
            network_use.has_local_traffic |= network_use.has_bound_address && self.number != SYS_bind;
            network_use.has_bound_address |= self.number == SYS_bind;
        }
    }

    fn check_socket_address(&mut self, [address, length]: [u64; 2]) -> Result<SyscallDisposition> {
        if let Some(access_log) = self.access_log.as_mut().filter(|_| self.number == SYS_bind) {
            access_log.needs_network = true;
        }
        if self.tree.uses_landlock() && address != 0 && length as u32 != 0 {
            return self.refuse_address(self.socket_path(address, length as u32 as usize).is_some());
        }
        if address != 0 && !self.is_timed() {
            self.record_network_use(address);
        }
        // A run can talk only through sockets that it has created itself.
        match (self.socket_path(address, length as u32 as usize), self.number == SYS_bind) {
            (Some(path), false) if !self.tree.resolve(&path).is_ok_and(|name| self.tree.is_in_upper_layer(&name)) => {
                fail_with(Errno::ENOENT)
            }
            (Some(path), true) => self.bind_to_path(&path).map(SyscallDisposition::Returns),
            _ => Ok(SyscallDisposition::PassThrough),
        }
    }

    /// Binds a Unix socket, which creates a file and so needs a writable layer.
    fn bind_to_path(&mut self, path: &Path) -> Result<i64> {
        let result = self.execute()?;
        if let Some(name) = self.tree.resolve(path).ok().filter(|_| result == 0) {
            self.record_writer(&name);
        } else if let Some(access_log) = self.access_log.as_mut().filter(|_| may_be_sandbox_error(result)) {
            access_log.denied_writes.extend(path.parent().and_then(|directory| self.tree.resolve(directory).ok()));
        }
        Ok(result)
    }

    /// Fails a call as if nothing listened at its address. Under Landlock the run shares the machine's network, and
    /// must not reach it.
    fn refuse_address(&self, is_path: bool) -> Result<SyscallDisposition> {
        fail_with(match (self.number == SYS_bind, is_path) {
            (true, _) => Errno::EACCES,
            (false, true) => Errno::ENOENT,
            (false, false) => Errno::ECONNREFUSED,
        })
    }

    /// Returns the path in a Unix socket address. An abstract name, which begins with a zero byte and belongs to the
    /// network namespace, is not a path.
    fn socket_path(&self, address: u64, length: usize) -> Option<PathBuf> {
        let mut bytes = vec![0; length.min(size_of::<sockaddr_un>())];
        self.tracee.read(address, &mut bytes).ok()?;
        let rest = bytes.strip_prefix(&(AF_UNIX as u16).to_ne_bytes())?;
        let path = rest.split(|&byte| byte == 0).next().filter(|path| !path.is_empty())?;
        Some(fd_path(self.tracee.pid(), AT_FDCWD).unwrap_or_default().join(OsStr::from_bytes(path)))
    }
}
