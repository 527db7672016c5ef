//! The ways in which the kernel can really fail each system call, given the kind of file that the call operates on.

use super::documented_errors::is_documented;
use super::request::{DecodedSyscall, IoBackingKind};
use super::signatures::SyscallFamily;
use crate::{CliOptionError, ProgramCampaignSpec};
use libc::*;
use nix::errno::Errno;
use std::fmt;

/// A way for a system call to fail: with an error number, with a short transfer, or after a delay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SyscallFailureKind {
    Error(i32),
    Short,
    Delay,
}

/// The failures that a system call gets unless `--errors` is given. The kernel can give each of them to that very call,
/// without another process or another file having to be different.
#[derive(Default)]
pub struct DefaultSyscallFailures(pub Vec<SyscallFailureKind>);

/// The other names that some error numbers have.
const ERROR_ALIASES: [(&str, i32); 3] = [("EWOULDBLOCK", EAGAIN), ("ENOTSUP", EOPNOTSUPP), ("EDEADLOCK", EDEADLK)];

impl fmt::Display for SyscallFailureKind {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Error(errno) => write!(output, "{:?}", Errno::from_raw(errno)),
            Self::Short => output.write_str("short"),
            Self::Delay => output.write_str("delay"),
        }
    }
}

impl SyscallFailureKind {
    /// Parses the failures that `--errors` names.
    pub fn from_spec(spec: &ProgramCampaignSpec) -> Result<Vec<Self>, CliOptionError> {
        let known = || (1..=EHWPOISON).map(Self::Error).chain([Self::Short, Self::Delay]);
        let find = |name: &String| {
            let alias = ERROR_ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(name));
            let named = known().find(|failure| failure.to_string().eq_ignore_ascii_case(name));
            named.or(alias.map(|&(_, errno)| Self::Error(errno))).ok_or_else(|| {
                let advice = input::did_you_mean(&name.to_uppercase(), known().map(|failure| failure.to_string()));
                let advice = advice.unwrap_or("give an error such as ENOSPC, or short or delay".into());
                CliOptionError::new("--errors", format!("there is no failure {name}; {advice}"))
            })
        };
        spec.calls.errors.iter().map(find).collect()
    }

    /// Whether a call can have this failure in some environment, so that it is injected if `--errors` names it.
    pub fn is_possible(self, request: &DecodedSyscall) -> bool {
        let is_transfer = matches!(request.family(), SyscallFamily::Read | SyscallFamily::Write);
        let is_documented = match self {
            Self::Error(errno) => is_documented(request, errno),
            Self::Short if is_transfer => can_be_short(request),
            Self::Short | Self::Delay => false,
        };
        is_documented || DefaultSyscallFailures::for_request(request, TraceeSignalHandlerFlags::ALL).0.contains(&self)
    }

    /// Whether this failure can be permanent for a family of calls, so that the later calls fail too.
    pub fn can_persist(self, family: SyscallFamily) -> bool {
        let is_traceable = !matches!(family, SyscallFamily::Control | SyscallFamily::Lock | SyscallFamily::Descriptor);
        let is_reported_once = matches!(family, SyscallFamily::Close | SyscallFamily::Sync);
        matches!(self, Self::Error(errno) if errno != EINTR && errno != EAGAIN) && is_traceable && !is_reported_once
    }
}

/// Whether an error means that a resource ran out, as `ENOSPC` does. If such an error is permanent, it also fails later
/// calls on other files.
pub fn is_resource_exhaustion(errno: i32) -> bool {
    matches!(errno, ENOSPC | EDQUOT | EROFS | EMFILE | ENFILE | ENOMEM)
}

/// Whether a read or a write can transfer less than it would otherwise.
fn can_be_short(request: &DecodedSyscall) -> bool {
    match request.medium {
        IoBackingKind::Other => false,
        // A message is transferred whole or not at all.
        IoBackingKind::Datagram => request.signature.counts_messages(),
        // Direct I/O transfers whole blocks, and a pipe with this flag whole packets.
        _ => request.flags & O_DIRECT == 0,
    }
}

impl DefaultSyscallFailures {
    fn add_errors(&mut self, errors: &[i32]) {
        self.0.extend(errors.iter().map(|&errno| SyscallFailureKind::Error(errno)));
    }

    fn add_if(&mut self, condition: bool, failure: SyscallFailureKind) {
        self.0.extend(condition.then_some(failure));
    }

    /// Lists the default failures of a call. `handlers` decides whether a signal could interrupt it.
    pub fn for_request(request: &DecodedSyscall, handlers: TraceeSignalHandlerFlags) -> Self {
        use SyscallFailureKind::{Delay, Error, Short};
        let mut failures = Self::default();
        let number = request.signature.number;
        match request.family() {
            SyscallFamily::Read | SyscallFamily::Write => failures.add_transfer_failures(request, handlers),
            SyscallFamily::Open => failures.add_open_failures(request),
            SyscallFamily::Pipe | SyscallFamily::Socket | SyscallFamily::Descriptor | SyscallFamily::Accept => {
                failures.add_errors(&[EMFILE, ENFILE])
            }
            SyscallFamily::Dup if number == SYS_dup => failures.add_errors(&[EMFILE]),
            SyscallFamily::Control if number == SYS_fcntl => match request.arguments[1] as i32 {
                F_DUPFD | F_DUPFD_CLOEXEC => failures.add_errors(&[EMFILE]),
                F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => failures.add_errors(&[ENOLCK]),
                _ => {}
            },
            SyscallFamily::Lock if request.arguments[1] as i32 & LOCK_UN == 0 => failures.add_errors(&[ENOLCK]),
            SyscallFamily::Connect => match request.medium {
                IoBackingKind::Tcp if request.blocks() => {
                    failures.0.extend([Error(ECONNREFUSED), Error(ETIMEDOUT), Delay])
                }
                // The call returns before the peer has answered, so it can neither time out nor be slow.
                IoBackingKind::Tcp => failures.add_errors(&[ECONNREFUSED, ENETUNREACH]),
                IoBackingKind::UnixStream => failures.add_errors(&[ECONNREFUSED]),
                _ => {}
            },
            SyscallFamily::Bind if request.medium == IoBackingKind::Tcp => failures.add_errors(&[EADDRINUSE]),
            // Any signal handler interrupts these calls, even one that was installed with `SA_RESTART`.
            SyscallFamily::Poll | SyscallFamily::Sleep => failures.add_if(handlers.any, Error(EINTR)),
            SyscallFamily::Wait if request.argument("flags").is_some_and(|flags| flags as i32 & WNOHANG == 0) => {
                failures.add_if(handlers.interrupting, Error(EINTR))
            }
            SyscallFamily::Map => {
                let only_asks = number == SYS_brk && request.arguments[0] == 0;
                let does_not_grow = number == SYS_mremap && request.arguments[2] <= request.arguments[1];
                failures.add_if(!only_asks && !does_not_grow, Error(ENOMEM))
            }
            SyscallFamily::Spawn => failures.add_errors(&[EAGAIN, ENOMEM]),
            SyscallFamily::Exec => failures.add_errors(&[EIO, ENOMEM, EACCES]),
            // Requests of up to 256 bytes are always met in full.
            SyscallFamily::Random if request.arguments[1] > 256 => failures.add_if(handlers.any, Short),
            _ if request.medium == IoBackingKind::Disk => failures.add_disk_failures(request),
            _ if request.medium == IoBackingKind::SharedMemory && number == SYS_fallocate => {
                failures.add_errors(&[ENOSPC])
            }
            _ => {}
        }
        failures
    }

    fn add_transfer_failures(&mut self, request: &DecodedSyscall, handlers: TraceeSignalHandlerFlags) {
        let writes = request.family() == SyscallFamily::Write;
        // A transfer of nothing returns before it reaches the disk.
        if request.medium.is_file() && request.argument("count") == Some(0) {
            return;
        }
        let is_short_by_itself = match request.medium {
            IoBackingKind::Other => return,
            IoBackingKind::Disk => {
                self.add_errors(if writes { &[ENOSPC, EDQUOT, EIO] } else { &[EIO] });
                true
            }
            IoBackingKind::SharedMemory => {
                self.add_errors(if writes { &[ENOSPC] } else { &[] });
                writes
            }
            // A batch of messages ends at the first one that cannot be sent.
            IoBackingKind::Datagram => {
                self.add_errors(if writes { &[ENOBUFS] } else { &[] });
                writes
            }
            // A program that polls for readiness rightly takes a short transfer to mean that no more is possible yet.
            _ if !request.blocks() => false,
            // A blocking write, and a read with `MSG_WAITALL`, go on until they are done, interrupted or out of time.
            _ if writes || request.has_message_flag(MSG_WAITALL) || request.signature.counts_messages() => {
                handlers.any || request.has_timeout
            }
            _ => true,
        };
        self.add_if(is_short_by_itself && can_be_short(request), SyscallFailureKind::Short);
        if request.medium == IoBackingKind::Tcp {
            self.add_errors(&[ECONNRESET, ETIMEDOUT]);
        }
        // Disk I/O can block interruptibly too, on FUSE and network file systems.
        let waits = match request.medium {
            IoBackingKind::Disk => !request.has_transfer_flag(RWF_NOWAIT),
            IoBackingKind::SharedMemory => false,
            _ => request.blocks(),
        };
        // A call with a time limit is not restarted after any handler.
        let is_interruptible = handlers.interrupting || (handlers.any && request.has_timeout);
        self.add_if(waits && is_interruptible, SyscallFailureKind::Error(EINTR));
        self.add_if(waits, SyscallFailureKind::Delay);
    }

    fn add_open_failures(&mut self, request: &DecodedSyscall) {
        self.add_errors(&[EMFILE, ENFILE, ENOMEM]);
        if request.medium == IoBackingKind::SharedMemory && request.creates_file() {
            self.add_errors(&[ENOSPC]);
        }
        if request.medium == IoBackingKind::Disk {
            self.add_errors(&[EIO, EACCES]);
            if request.creates_file() {
                self.add_errors(&[ENOSPC, EDQUOT]);
            }
            self.add_if(request.flags & O_ACCMODE != O_RDONLY, SyscallFailureKind::Error(EROFS));
            self.0.push(SyscallFailureKind::Delay);
        }
    }

    fn add_disk_failures(&mut self, request: &DecodedSyscall) {
        let errors: &[i32] = match request.family() {
            SyscallFamily::Sync if !request.waits_for_write_back() => return,
            // With nothing to write back, `close` gets none of these, and a sync only `EIO`.
            SyscallFamily::Close | SyscallFamily::Sync => &[EIO, ENOSPC, EDQUOT],
            SyscallFamily::Stat
            | SyscallFamily::Access
            | SyscallFamily::List
            | SyscallFamily::ReadLink
            | SyscallFamily::Chdir => &[EIO],
            SyscallFamily::Resize | SyscallFamily::Attribute => &[EIO, ENOSPC, EDQUOT],
            SyscallFamily::Rename | SyscallFamily::Link | SyscallFamily::Make => &[EIO, ENOSPC, EDQUOT, EROFS],
            SyscallFamily::Remove => &[EIO, EROFS],
            SyscallFamily::Chmod | SyscallFamily::Chown | SyscallFamily::Times => &[EIO, EPERM, EROFS],
            _ => return,
        };
        self.add_errors(errors);
        self.add_if(request.family() == SyscallFamily::Sync, SyscallFailureKind::Delay);
        self.add_if(request.by_path, SyscallFailureKind::Error(EACCES));
    }
}

/// The kinds of signal handlers that a process has installed, which decide whether its calls can fail with `EINTR`.
#[derive(Clone, Copy, Default)]
pub struct TraceeSignalHandlerFlags {
    /// Whether the process has a handler for any asynchronous signal.
    pub any: bool,
    /// Whether one of the handlers was installed without `SA_RESTART`.
    pub interrupting: bool,
}

impl TraceeSignalHandlerFlags {
    /// The flags of a process whose calls a signal can interrupt wherever the kernel allows that.
    const ALL: Self = Self { any: true, interrupting: true };
}
