//! A program with all its threads and descendants, below a first process of their own.
//!
//! They run side by side. Each one that [`Family::listen`] reports as stopped stays so until it is released.

use super::{PTRACE_OPTIONS, Tracee, TraceeStop, ptrace, read_launch_error};
use crate::process::{self, ANY_CHILD, Pid};
use crate::status::ProcStatus;
use anyhow::{Context, Result};
use libc::*;
use rustc_hash::{FxHashMap, FxHashSet};
use std::io::{self, PipeReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

const FOLLOW_FORK_OPTIONS: usize =
    (PTRACE_OPTIONS | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK) as usize;

pub enum TraceeEvent {
    Stopped(Pid, TraceeStop),
    /// The parent is stopped, and the child runs. The program itself has no parent.
    Spawned {
        parent: Option<Pid>,
        child: Pid,
        is_thread: bool,
    },
    Exited(Pid, ExitStatus),
}

/// Dropping it ends them all. The caller can have no other children meanwhile.
pub struct TracedProcessTree {
    /// The first process, which takes in orphans and runs none of the program.
    init: Pid,
    tracees: FxHashMap<Pid, Tracee>,
    /// Children whose first stop came before their parent told of them.
    early_children: FxHashSet<Pid>,
    /// Members whose end was seen by one of their own methods.
    pending_exits: Vec<(Pid, i32)>,
    error_pipe: PipeReader,
}

impl TracedProcessTree {
    /// The first process runs `prepare`, and its child `exec`. `namespaces` are `CLONE_NEW*` flags.
    pub fn launch(
        namespaces: i32,
        prepare: impl FnOnce() -> Result<()>,
        exec: impl FnOnce() -> anyhow::Error,
    ) -> Result<Self> {
        process::block_sigchld()?;
        let ((error_reader, error_writer), (mut traced, mut announce)) = (io::pipe()?, io::pipe()?);
        let init = process::fork_in_namespaces(namespaces, move || {
            let give_up = |error: anyhow::Error| i32::from(write!(&error_writer, "{error:#}").is_err()) + 1;
            let start = || {
                process::reset_signals()?;
                traced.read_exact(&mut [0])?;
                nix::sys::prctl::set_child_subreaper(true)?;
                prepare()?;
                process::fork(|| give_up(exec()))
            };
            start().map_or_else(give_up, |_| process::run_as_init())
        })?;
        let (members, unclaimed, unreported) = Default::default();
        let family = Self {
            init,
            tracees: members,
            early_children: unclaimed,
            pending_exits: unreported,
            error_pipe: error_reader,
        };
        ptrace(PTRACE_SEIZE, init, 0, FOLLOW_FORK_OPTIONS).context("ptrace is not allowed")?;
        announce.write_all(&[0])?;
        Ok(family)
    }

    /// Takes on a process with one thread that is not this one's child, and all that it goes on to start. They are in
    /// no namespace of their own, and end with this process.
    pub fn adopt(pid: Pid) -> Result<Self> {
        process::block_sigchld()?;
        ptrace(PTRACE_SEIZE, pid, 0, FOLLOW_FORK_OPTIONS).context("ptrace is not allowed")?;
        let (members, (unclaimed, unreported)) =
            ([(pid, Tracee::from_stopped(pid))].into_iter().collect(), Default::default());
        Ok(Self {
            init: Pid::this(),
            tracees: members,
            early_children: unclaimed,
            pending_exits: unreported,
            error_pipe: io::pipe()?.0,
        })
    }

    /// Why the program ended before its exec.
    pub fn launch_error(&mut self) -> anyhow::Error {
        read_launch_error(&mut self.error_pipe)
    }

    pub fn tracee_mut(&mut self, pid: Pid) -> Result<&mut Tracee> {
        self.tracees.get_mut(&pid).context("a thread of the run went unnoticed")
    }

    /// The next change, if one comes within `patience`.
    pub fn next_event(&mut self, timeout: Duration) -> Result<Option<TraceeEvent>> {
        let change =
            self.pending_exits.pop().map_or_else(|| process::wait_raw_timeout(ANY_CHILD, timeout), |end| Ok(Some(end)));
        let Some((pid, status)) = change? else { return Ok(None) };
        if !WIFSTOPPED(status) {
            if pid == self.init {
                return Err(self.launch_error());
            }
            self.early_children.remove(&pid);
            return Ok(self.remove(pid).then(|| TraceeEvent::Exited(pid, ExitStatus::from_raw(status))));
        }
        match self.handle_stop(pid, status) {
            Err(_) if self.has_died(pid) => Ok(None),
            event => event,
        }
    }

    fn handle_stop(&mut self, pid: Pid, status: i32) -> Result<Option<TraceeEvent>> {
        let related = || {
            let mut number = 0u64;
            ptrace(PTRACE_GETEVENTMSG, pid, 0, &raw mut number as usize).map(|_| Pid::from_raw(number as i32))
        };
        let mut spawned = None;
        match status >> 16 {
            PTRACE_EVENT_CLONE | PTRACE_EVENT_FORK | PTRACE_EVENT_VFORK => {
                let child = related()?;
                let leader = ProcStatus::for_pid(child).and_then(|status| status.number("Tgid", 10));
                // One that was killed at once may have been reaped already.
                if let Ok(leader) = leader {
                    self.tracees.insert(child, Tracee::from_stopped(child));
                    let parent = Some(pid).filter(|&pid| pid != self.init);
                    spawned = Some(TraceeEvent::Spawned { parent, child, is_thread: leader != child.as_raw() as u64 });
                }
                if self.early_children.remove(&child) {
                    let _ = ptrace(PTRACE_CONT, child, 0, 0);
                }
            }
            // A thread that execs takes the id of the first.
            PTRACE_EVENT_EXEC if related()? != pid => self.pending_exits.push((related()?, 0)),
            // A stop signal took effect, and lasts until SIGCONT.
            PTRACE_EVENT_STOP if WSTOPSIG(status) != SIGTRAP => {
                return Ok(ptrace(PTRACE_LISTEN, pid, 0, 0).map(|_| None)?);
            }
            _ => {}
        }
        match self.tracees.get_mut(&pid) {
            Some(member) => {
                let stop = member.decode_status(status)?;
                let is_birth = matches!(status >> 16, PTRACE_EVENT_CLONE | PTRACE_EVENT_FORK | PTRACE_EVENT_VFORK);
                Ok(spawned.or(Some(TraceeEvent::Stopped(pid, if is_birth { TraceeStop::Paused } else { stop }))))
            }
            None if pid == self.init => Ok(ptrace(PTRACE_CONT, pid, 0, 0).map(|_| spawned)?),
            None => {
                self.early_children.insert(pid);
                Ok(None)
            }
        }
    }

    fn remove(&mut self, pid: Pid) -> bool {
        self.tracees.remove(&pid).map(|mut member| member.exit_status = Some(0)).is_some()
    }

    /// Whether an error in serving a stopped member only means that another one has killed it. Its end is then news.
    pub fn has_died(&mut self, pid: Pid) -> bool {
        if let Some(status) = self.tracees.get(&pid).and_then(|member| member.exit_status) {
            self.pending_exits.push((pid, status));
            return true;
        }
        // Only a tracee that is still stopped answers.
        let mut message = 0u64;
        ptrace(PTRACE_GETEVENTMSG, pid, 0, &raw mut message as usize).is_err()
    }

    /// Lets a stopped member go on, with a signal unless that is 0. With `until_return` it stops after its call.
    pub fn resume(&mut self, pid: Pid, signal: i32, until_return: bool) -> Result<()> {
        Ok(self.tracee_mut(pid)?.restart(if until_return { PTRACE_SYSCALL } else { PTRACE_CONT }, signal)?)
    }

    /// Has a running member stop soon, as [`Stop::Paused`] unless it has another reason.
    pub fn interrupt(&self, pid: Pid) {
        // It may just have ended, which is news of its own.
        let _ = ptrace(PTRACE_INTERRUPT, pid, 0, 0);
    }
}

impl Drop for TracedProcessTree {
    fn drop(&mut self) {
        // With no namespace, the end of the first process is not that of the others.
        let kill = |pid| drop(process::send_signal(pid, SIGKILL));
        self.tracees.values_mut().filter_map(|it| it.exit_status.replace(0).is_none().then_some(it.pid)).for_each(kill);
        self.early_children.drain().for_each(kill);
        let is_alive = process::wait_for_change(self.init, WNOHANG)
            .is_ok_and(|change| change.is_none_or(|(_, status)| WIFSTOPPED(status)));
        if is_alive {
            let _ = process::send_signal(self.init, SIGKILL);
        }
        while let Ok(Some((pid, status))) = process::wait_for_change(ANY_CHILD, 0) {
            // It was born meanwhile.
            if WIFSTOPPED(status) {
                kill(pid);
            }
        }
    }
}
