//! A program with all its threads and descendants, below a first process of their own.
//!
//! They run side by side. Each one that [`Family::listen`] reports as stopped stays so until it is released.

use super::{OPTIONS, Stop, Tracee, failure_to_start, ptrace};
use crate::process::{self, ANYBODY, Pid};
use crate::status::Status;
use anyhow::{Context, Result};
use libc::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

const WITH_CHILDREN: usize = (OPTIONS | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK) as usize;

pub enum News {
    Stopped(Pid, Stop),
    /// The parent is stopped, and the child runs. The program itself has no parent.
    Born {
        parent: Option<Pid>,
        child: Pid,
        is_thread: bool,
    },
    Gone(Pid, ExitStatus),
}

/// Dropping it ends them all. The caller can have no other children meanwhile.
pub struct Family {
    /// The first process, which takes in orphans and runs none of the program.
    init: Pid,
    members: FxHashMap<Pid, Tracee>,
    /// Children whose first stop came before their parent told of them.
    unclaimed: FxHashSet<Pid>,
    /// Members whose end was seen by one of their own methods.
    unreported: Vec<(Pid, i32)>,
    complaint: PipeReader,
}

impl Family {
    /// The first process runs `prepare`, and its child `exec`. `namespaces` are `CLONE_NEW*` flags.
    pub fn launch(
        namespaces: i32,
        prepare: impl FnOnce() -> Result<()>,
        exec: impl FnOnce() -> anyhow::Error,
    ) -> Result<Self> {
        process::hold_child_signals()?;
        let ((complaint, complain), (mut traced, mut announce)) = (io::pipe()?, io::pipe()?);
        let init = process::fork_into(namespaces, move || {
            let give_up = |error: anyhow::Error| i32::from(write!(&complain, "{error:#}").is_err()) + 1;
            let start = || {
                process::reset_signals()?;
                traced.read_exact(&mut [0])?;
                nix::sys::prctl::set_child_subreaper(true)?;
                prepare()?;
                process::fork(|| give_up(exec()))
            };
            start().map_or_else(give_up, |_| process::serve_as_init())
        })?;
        let (members, unclaimed, unreported) = Default::default();
        let family = Self { init, members, unclaimed, unreported, complaint };
        ptrace(PTRACE_SEIZE, init, 0, WITH_CHILDREN).context("ptrace is not allowed")?;
        announce.write_all(&[0])?;
        Ok(family)
    }

    /// Takes on a process with one thread that is not this one's child, and all that it goes on to start. They are in
    /// no namespace of their own, and end with this process.
    pub fn adopt(pid: Pid) -> Result<Self> {
        process::hold_child_signals()?;
        ptrace(PTRACE_SEIZE, pid, 0, WITH_CHILDREN).context("ptrace is not allowed")?;
        let (members, (unclaimed, unreported)) =
            ([(pid, Tracee::stopped(pid))].into_iter().collect(), Default::default());
        Ok(Self { init: Pid::this(), members, unclaimed, unreported, complaint: io::pipe()?.0 })
    }

    /// Why the program ended before its exec.
    pub fn failure_to_start(&mut self) -> anyhow::Error {
        failure_to_start(&mut self.complaint)
    }

    pub fn member(&mut self, pid: Pid) -> Result<&mut Tracee> {
        self.members.get_mut(&pid).context("a thread of the run went unnoticed")
    }

    /// The next change, if one comes within `patience`.
    pub fn listen(&mut self, patience: Duration) -> Result<Option<News>> {
        let change =
            self.unreported.pop().map_or_else(|| process::wait_raw_for(ANYBODY, patience), |end| Ok(Some(end)));
        let Some((pid, status)) = change? else { return Ok(None) };
        if !WIFSTOPPED(status) {
            if pid == self.init {
                return Err(self.failure_to_start());
            }
            self.unclaimed.remove(&pid);
            return Ok(self.forget(pid).then(|| News::Gone(pid, ExitStatus::from_raw(status))));
        }
        match self.follow(pid, status) {
            Err(_) if self.has_died(pid) => Ok(None),
            news => news,
        }
    }

    fn follow(&mut self, pid: Pid, status: i32) -> Result<Option<News>> {
        let related = || {
            let mut number = 0u64;
            ptrace(PTRACE_GETEVENTMSG, pid, 0, &raw mut number as usize).map(|_| Pid::from_raw(number as i32))
        };
        let mut born = None;
        match status >> 16 {
            PTRACE_EVENT_CLONE | PTRACE_EVENT_FORK | PTRACE_EVENT_VFORK => {
                let child = related()?;
                let leader = Status::of(child).and_then(|status| status.number("Tgid", 10));
                // One that was killed at once may have been reaped already.
                if let Ok(leader) = leader {
                    self.members.insert(child, Tracee::stopped(child));
                    let parent = Some(pid).filter(|&pid| pid != self.init);
                    born = Some(News::Born { parent, child, is_thread: leader != child.as_raw() as u64 });
                }
                if self.unclaimed.remove(&child) {
                    let _ = ptrace(PTRACE_CONT, child, 0, 0);
                }
            }
            // A thread that execs takes the id of the first.
            PTRACE_EVENT_EXEC if related()? != pid => self.unreported.push((related()?, 0)),
            // A stop signal took effect, and lasts until SIGCONT.
            PTRACE_EVENT_STOP if WSTOPSIG(status) != SIGTRAP => {
                return Ok(ptrace(PTRACE_LISTEN, pid, 0, 0).map(|_| None)?);
            }
            _ => {}
        }
        match self.members.get_mut(&pid) {
            Some(member) => {
                let stop = member.interpret(status)?;
                let is_birth = matches!(status >> 16, PTRACE_EVENT_CLONE | PTRACE_EVENT_FORK | PTRACE_EVENT_VFORK);
                Ok(born.or(Some(News::Stopped(pid, if is_birth { Stop::Paused } else { stop }))))
            }
            None if pid == self.init => Ok(ptrace(PTRACE_CONT, pid, 0, 0).map(|_| born)?),
            None => {
                self.unclaimed.insert(pid);
                Ok(None)
            }
        }
    }

    fn forget(&mut self, pid: Pid) -> bool {
        self.members.remove(&pid).map(|mut member| member.ended = Some(0)).is_some()
    }

    /// Whether an error in serving a stopped member only means that another one has killed it. Its end is then news.
    pub fn has_died(&mut self, pid: Pid) -> bool {
        if let Some(status) = self.members.get(&pid).and_then(|member| member.ended) {
            self.unreported.push((pid, status));
            return true;
        }
        // Only a tracee that is still stopped answers.
        let mut message = 0u64;
        ptrace(PTRACE_GETEVENTMSG, pid, 0, &raw mut message as usize).is_err()
    }

    /// Lets a stopped member go on, with a signal unless that is 0. With `until_return` it stops after its call.
    pub fn release(&mut self, pid: Pid, signal: i32, until_return: bool) -> Result<()> {
        Ok(self.member(pid)?.restart(if until_return { PTRACE_SYSCALL } else { PTRACE_CONT }, signal)?)
    }

    /// Has a running member stop soon, as [`Stop::Paused`] unless it has another reason.
    pub fn pause(&self, pid: Pid) {
        // It may just have ended, which is news of its own.
        let _ = ptrace(PTRACE_INTERRUPT, pid, 0, 0);
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        // With no namespace, the end of the first process is not that of the others.
        let kill = |pid| drop(process::send_signal(pid, SIGKILL));
        self.members.values_mut().filter_map(|it| it.ended.replace(0).is_none().then_some(it.pid)).for_each(kill);
        self.unclaimed.drain().for_each(kill);
        let is_alive = process::wait_for_change(self.init, WNOHANG)
            .is_ok_and(|change| change.is_none_or(|(_, status)| WIFSTOPPED(status)));
        if is_alive {
            let _ = process::send_signal(self.init, SIGKILL);
        }
        while let Ok(Some((pid, status))) = process::wait_for_change(ANYBODY, 0) {
            // It was born meanwhile.
            if WIFSTOPPED(status) {
                kill(pid);
            }
        }
    }
}
