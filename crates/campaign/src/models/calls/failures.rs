//! How the kernel can really fail each call, on the file that it is about.

use super::signatures::Family;
use super::subject::{Medium, Request};
use crate::Spec;
use anyhow::{Context, Result};
use libc::*;
use nix::errno::Errno;
use std::fmt;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    Error(i32),
    Short,
    Delay,
}

#[derive(Default)]
pub struct Failures {
    pub usual: Vec<Failure>,
    /// These need a world that differs from the golden run's in more than a fault, so the user has to name them.
    pub on_request: Vec<Failure>,
}

impl fmt::Display for Failure {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Error(errno) => write!(output, "{:?}", Errno::from_raw(errno)),
            Self::Short => output.write_str("short"),
            Self::Delay => output.write_str("delay"),
        }
    }
}

impl Failure {
    /// Those of `--errors`.
    pub fn all_named(spec: &Spec) -> Result<Vec<Self>> {
        let known = || (1..=EHWPOISON).map(Self::Error).chain([Self::Short, Self::Delay]);
        let find = |name: &String| {
            known().find(|failure| failure.to_string().eq_ignore_ascii_case(name)).with_context(|| {
                let advice = input::suggest(&name.to_uppercase(), known().map(|failure| failure.to_string()));
                let advice = advice.unwrap_or("give an error such as ENOSPC, or short or delay".into());
                format!("--errors: there is no failure {name}; {advice}")
            })
        };
        spec.calls.errors.iter().map(find).collect()
    }

    /// Whether it can go on happening.
    pub fn can_last(self, family: Family) -> bool {
        let is_traceable = !matches!(family, Family::Control | Family::Lock | Family::Descriptor);
        let is_reported_once = matches!(family, Family::Close | Family::Sync);
        matches!(self, Self::Error(errno) if errno != EINTR && errno != EAGAIN) && is_traceable && !is_reported_once
    }
}

/// Such an error is the whole machine's, and when it lasts it hits other files too.
pub fn is_shortage(errno: i32) -> bool {
    matches!(errno, ENOSPC | EDQUOT | EROFS | EMFILE | ENFILE | ENOMEM)
}

impl Failures {
    fn errors(&mut self, usual: bool, errors: &[i32]) {
        self.add(usual, &errors.iter().map(|&errno| Failure::Error(errno)).collect::<Vec<_>>());
    }

    fn add(&mut self, usual: bool, failures: &[Failure]) {
        if usual { &mut self.usual } else { &mut self.on_request }.extend(failures);
    }

    pub fn contains(&self, failure: Failure) -> bool {
        self.usual.contains(&failure) || self.on_request.contains(&failure)
    }

    /// `handlers` says whether the process has any signal handler, and whether one that does not restart calls.
    pub fn of(request: &Request, handlers: Handlers) -> Self {
        let mut all = Self::default();
        match request.family() {
            Family::Read | Family::Write => all.transfer(request, handlers),
            Family::Open => all.open(request),
            Family::Pipe | Family::Socket | Family::Descriptor => all.errors(true, &[EMFILE, ENFILE]),
            Family::Dup if request.signature.number == SYS_dup => all.errors(true, &[EMFILE]),
            Family::Control if request.signature.number == SYS_fcntl => match request.arguments[1] as i32 {
                F_DUPFD | F_DUPFD_CLOEXEC => all.errors(true, &[EMFILE]),
                F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => all.errors(true, &[ENOLCK]),
                _ => {}
            },
            Family::Lock if request.arguments[1] as i32 & LOCK_UN == 0 => all.errors(true, &[ENOLCK]),
            Family::Connect if request.medium == Medium::Tcp => {
                all.errors(true, &[ECONNREFUSED, ETIMEDOUT]);
                all.add(true, &[Failure::Delay]);
            }
            Family::Bind if request.medium == Medium::Tcp => all.errors(true, &[EADDRINUSE]),
            Family::Accept => all.errors(true, &[EMFILE, ENFILE]),
            // Any handler ends these waits, and so does being stopped and continued.
            Family::Poll | Family::Sleep => all.errors(handlers.any, &[EINTR]),
            Family::Wait if request.argument("flags").is_some_and(|flags| flags as i32 & WNOHANG == 0) => {
                all.errors(handlers.interrupting, &[EINTR])
            }
            Family::Map if request.arguments[0] != 0 || request.signature.number != SYS_brk => {
                all.errors(true, &[ENOMEM])
            }
            Family::Spawn => all.errors(true, &[EAGAIN, ENOMEM]),
            Family::Exec => all.errors(true, &[EIO, ENOMEM, EACCES]),
            // Requests of up to 256 bytes are always met in full.
            Family::Random if request.arguments[1] > 256 => all.add(handlers.any, &[Failure::Short]),
            family if request.medium == Medium::Disk => all.on_disk(family, request),
            _ => {}
        }
        all
    }

    fn transfer(&mut self, request: &Request, handlers: Handlers) {
        let (writes, blocks) = (request.family() == Family::Write, request.flags & O_NONBLOCK == 0);
        match request.medium {
            Medium::Other => return,
            Medium::Disk => {
                self.errors(true, if writes { &[ENOSPC, EDQUOT, EIO] } else { &[EIO] });
                self.errors(false, if writes { &[EFBIG] } else { &[] });
                self.add(true, if request.flags & O_DIRECT == 0 { &[Failure::Short] } else { &[] });
            }
            // A program that waits for readiness rightly takes these to mean that there is nothing more for now.
            Medium::Pipe | Medium::Tcp if !blocks => self.add(false, &[Failure::Short, Failure::Error(EAGAIN)]),
            Medium::Pipe | Medium::Tcp => self.add(true, &[Failure::Short]),
        }
        if request.medium == Medium::Tcp {
            self.errors(true, &[ECONNRESET, ETIMEDOUT]);
        }
        if blocks || request.medium == Medium::Disk {
            // Files on FUSE and network file systems can be waited for, too.
            self.errors(handlers.interrupting, &[EINTR]);
            self.add(true, &[Failure::Delay]);
        }
    }

    fn open(&mut self, request: &Request) {
        self.errors(true, &[EMFILE, ENFILE, ENOMEM]);
        if request.medium == Medium::Disk {
            self.errors(true, &[EIO, EACCES]);
            self.errors(true, if request.flags & O_CREAT != 0 { &[ENOSPC, EDQUOT] } else { &[] });
            self.errors(true, if request.flags & O_ACCMODE != O_RDONLY { &[EROFS] } else { &[] });
            self.errors(false, &[ENOENT, EPERM, EINTR]);
            self.add(true, &[Failure::Delay]);
        }
    }

    fn on_disk(&mut self, family: Family, request: &Request) {
        let errors: &[i32] = match family {
            // The first is all that one with nothing to write back can give.
            Family::Close | Family::Sync => &[EIO, ENOSPC, EDQUOT],
            Family::Stat | Family::Access | Family::List | Family::ReadLink | Family::Chdir => &[EIO],
            Family::Resize | Family::Attribute => &[EIO, ENOSPC, EDQUOT],
            Family::Rename | Family::Link | Family::Make => &[EIO, ENOSPC, EDQUOT, EROFS],
            Family::Remove => &[EIO, EROFS],
            Family::Chmod | Family::Chown | Family::Times => &[EIO, EPERM, EROFS],
            _ => return,
        };
        self.errors(true, errors);
        self.add(true, if family == Family::Sync { &[Failure::Delay] } else { &[] });
        if request.by_path {
            self.errors(true, &[EACCES]);
            self.errors(false, &[ENOENT, ENOMEM]);
            self.errors(false, if matches!(family, Family::Rename | Family::Link) { &[EXDEV] } else { &[] });
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Handlers {
    pub any: bool,
    /// One was installed without `SA_RESTART`.
    pub interrupting: bool,
}
