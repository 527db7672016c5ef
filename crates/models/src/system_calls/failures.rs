//! The ways in which the kernel can really fail each system call, given the kind of file that the call operates on.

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

/// The failures that the kernel could give one particular system call.
#[derive(Default)]
pub struct FailureChoicesForSyscall {
    /// The failures that are injected unless `--errors` is given.
    pub by_default: Vec<SyscallFailureKind>,
    /// The failures that are injected only if `--errors` names them, because they presume another environment than the
    /// golden run's, such as a missing file.
    pub opt_in: Vec<SyscallFailureKind>,
}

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
            known().find(|failure| failure.to_string().eq_ignore_ascii_case(name)).ok_or_else(|| {
                let advice = input::did_you_mean(&name.to_uppercase(), known().map(|failure| failure.to_string()));
                let advice = advice.unwrap_or("give an error such as ENOSPC, or short or delay".into());
                CliOptionError::new("--errors", format!("there is no failure {name}; {advice}"))
            })
        };
        spec.calls.errors.iter().map(find).collect()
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

impl FailureChoicesForSyscall {
    fn add_errors(&mut self, is_default: bool, errors: &[i32]) {
        self.add(is_default, &errors.iter().map(|&errno| SyscallFailureKind::Error(errno)).collect::<Vec<_>>());
    }

    fn add(&mut self, is_default: bool, failures: &[SyscallFailureKind]) {
        let list = if is_default { &mut self.by_default } else { &mut self.opt_in };
        list.extend(failures);
    }

    pub fn contains(&self, failure: SyscallFailureKind) -> bool {
        self.by_default.contains(&failure) || self.opt_in.contains(&failure)
    }

    /// Lists the failures that a call can have. `handlers` decides whether a signal could interrupt it.
    pub fn for_request(request: &DecodedSyscall, handlers: TraceeSignalHandlerFlags) -> Self {
        let mut possible = Self::default();
        match request.family() {
            SyscallFamily::Read | SyscallFamily::Write => possible.add_transfer_failures(request, handlers),
            SyscallFamily::Open => possible.add_open_failures(request),
            SyscallFamily::Pipe | SyscallFamily::Socket | SyscallFamily::Descriptor => {
                possible.add_errors(true, &[EMFILE, ENFILE])
            }
            SyscallFamily::Dup if request.signature.number == SYS_dup => possible.add_errors(true, &[EMFILE]),
            SyscallFamily::Control if request.signature.number == SYS_fcntl => match request.arguments[1] as i32 {
                F_DUPFD | F_DUPFD_CLOEXEC => possible.add_errors(true, &[EMFILE]),
                F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => possible.add_errors(true, &[ENOLCK]),
                _ => {}
            },
            SyscallFamily::Lock if request.arguments[1] as i32 & LOCK_UN == 0 => possible.add_errors(true, &[ENOLCK]),
            SyscallFamily::Connect if request.medium == IoBackingKind::Tcp => {
                possible.add_errors(true, &[ECONNREFUSED, ETIMEDOUT]);
                possible.add(true, &[SyscallFailureKind::Delay]);
            }
            SyscallFamily::Bind if request.medium == IoBackingKind::Tcp => possible.add_errors(true, &[EADDRINUSE]),
            SyscallFamily::Accept => possible.add_errors(true, &[EMFILE, ENFILE]),
            // Any signal handler interrupts these calls, and so does stopping and continuing the process.
            SyscallFamily::Poll | SyscallFamily::Sleep => possible.add_errors(handlers.any, &[EINTR]),
            SyscallFamily::Wait if request.argument("flags").is_some_and(|flags| flags as i32 & WNOHANG == 0) => {
                possible.add_errors(handlers.interrupting, &[EINTR])
            }
            SyscallFamily::Map if request.arguments[0] != 0 || request.signature.number != SYS_brk => {
                possible.add_errors(true, &[ENOMEM])
            }
            SyscallFamily::Spawn => possible.add_errors(true, &[EAGAIN, ENOMEM]),
            SyscallFamily::Exec => possible.add_errors(true, &[EIO, ENOMEM, EACCES]),
            // Requests of up to 256 bytes are always met in full.
            SyscallFamily::Random if request.arguments[1] > 256 => {
                possible.add(handlers.any, &[SyscallFailureKind::Short])
            }
            family if request.medium == IoBackingKind::Disk => possible.add_disk_failures(family, request),
            _ => {}
        }
        possible
    }

    fn add_transfer_failures(&mut self, request: &DecodedSyscall, handlers: TraceeSignalHandlerFlags) {
        let writes = request.family() == SyscallFamily::Write;
        let blocks = request.flags & O_NONBLOCK == 0;
        match request.medium {
            IoBackingKind::Other => return,
            IoBackingKind::Disk => {
                if writes {
                    self.add_errors(true, &[ENOSPC, EDQUOT, EIO]);
                    self.add_errors(false, &[EFBIG]);
                } else {
                    self.add_errors(true, &[EIO]);
                }
                if request.flags & O_DIRECT == 0 {
                    self.add(true, &[SyscallFailureKind::Short]);
                }
            }
            // A program that polls for readiness rightly takes these failures to mean that no more can be transferred
            // yet.
            IoBackingKind::Pipe | IoBackingKind::Tcp if !blocks => {
                self.add(false, &[SyscallFailureKind::Short, SyscallFailureKind::Error(EAGAIN)])
            }
            IoBackingKind::Pipe | IoBackingKind::Tcp => self.add(true, &[SyscallFailureKind::Short]),
        }
        if request.medium == IoBackingKind::Tcp {
            self.add_errors(true, &[ECONNRESET, ETIMEDOUT]);
        }
        if blocks || request.medium == IoBackingKind::Disk {
            // Disk I/O can block interruptibly too, on FUSE and network file systems.
            self.add_errors(handlers.interrupting, &[EINTR]);
            self.add(true, &[SyscallFailureKind::Delay]);
        }
    }

    fn add_open_failures(&mut self, request: &DecodedSyscall) {
        self.add_errors(true, &[EMFILE, ENFILE, ENOMEM]);
        if request.medium == IoBackingKind::Disk {
            self.add_errors(true, &[EIO, EACCES]);
            if request.flags & O_CREAT != 0 {
                self.add_errors(true, &[ENOSPC, EDQUOT]);
            }
            if request.flags & O_ACCMODE != O_RDONLY {
                self.add_errors(true, &[EROFS]);
            }
            self.add_errors(false, &[ENOENT, EPERM, EINTR]);
            self.add(true, &[SyscallFailureKind::Delay]);
        }
    }

    fn add_disk_failures(&mut self, family: SyscallFamily, request: &DecodedSyscall) {
        let errors: &[i32] = match family {
            // Of these, a sync with nothing to write back can give only `EIO`.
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
        self.add_errors(true, errors);
        if family == SyscallFamily::Sync {
            self.add(true, &[SyscallFailureKind::Delay]);
        }
        if request.by_path {
            self.add_errors(true, &[EACCES]);
            self.add_errors(false, &[ENOENT, ENOMEM]);
            if matches!(family, SyscallFamily::Rename | SyscallFamily::Link) {
                self.add_errors(false, &[EXDEV]);
            }
        }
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
