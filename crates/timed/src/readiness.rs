//! Decides when a run's server is ready, and then lets the program start.
//!
//! Unless the user gives a command for it, a server is ready once it listens on a socket and has nothing left to do.
//! That also waits for a database that recovers after it begins to listen, and for a script that fills it.

use crate::server::{ServerStage, TimedRunProcessRole};
use crate::state::TimedModeRun;
use anyhow::Result;
use libc::*;
use linux::process::{self, Pid};
use linux::status::ProcStatus;
use nix::sys::socket::{SockType, getsockopt, sockopt};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};
use tracer::ServerStartError;
use tracer::file_tail;
use tracer::run::ProgramTermination;

/// How long a server that never rests must have been listening to count as ready.
const BUSY_SERVER_DELAY: Duration = Duration::from_secs(3);

/// What a thread is doing, as far as that matters for readiness.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ServerThreadActivity {
    Working,
    /// The thread sleeps for a time, and will then do more.
    Sleeping,
    /// The thread waits for a child, for input or for ever.
    Waiting,
}

/// Returns the length in whole seconds of the sleep that a blocked thread is in, if it is in one.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
fn sleep_seconds(thread: Pid) -> Option<u64> {
    let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
    let (number, arguments) = line.split_once(' ')?;
    let argument = |index| u64::from_str_radix(arguments.split(' ').nth(index)?.strip_prefix("0x")?, 16).ok();
    let duration_address = match number.parse().ok()? {
        SYS_nanosleep => argument(0)?,
        // An absolute deadline says nothing of the length, and is taken to be near.
        SYS_clock_nanosleep if argument(1)? != 0 => return Some(0),
        SYS_clock_nanosleep => argument(2)?,
        SYS_select | SYS_pselect6 if argument(0)? == 0 => argument(4)?,
        _ => return None,
    };
    let mut seconds = [0; 8];
    File::open(format!("/proc/{thread}/mem")).ok()?.read_exact_at(&mut seconds, duration_address).ok()?;
    Some(u64::from_ne_bytes(seconds))
}

/// Finds out what a thread is doing. A sleep that outlasts `patience`, such as `sleep infinity`, is a wait for ever.
fn activity(thread: Pid, patience: Duration) -> ServerThreadActivity {
    // The first thread of a process stays a zombie for as long as the others run.
    if !ProcStatus::for_pid(thread).is_ok_and(|status| matches!(status.field("State"), Ok("S" | "Z"))) {
        ServerThreadActivity::Working
    } else if sleep_seconds(thread).is_some_and(|seconds| seconds < patience.as_secs().max(1)) {
        ServerThreadActivity::Sleeping
    } else {
        ServerThreadActivity::Waiting
    }
}

/// Whether a system call that a thread is entering makes a socket accept clients.
#[expect(non_upper_case_globals, reason = "the names of system calls")]
pub(crate) fn starts_listening(thread: Pid, number: i64, socket: i32) -> bool {
    let kind = || getsockopt(&process::duplicate_descriptor(thread, socket).ok()?, sockopt::SockType).ok();
    match number {
        SYS_listen => true,
        SYS_bind => kind() == Some(SockType::Datagram),
        _ => false,
    }
}

impl TimedModeRun {
    /// Whether the program is still waiting for its server.
    pub(crate) fn is_waiting_for_server(&self) -> bool {
        self.server.as_ref().is_some_and(|server| matches!(server.stage, ServerStage::Forking | ServerStage::Starting))
    }

    /// Takes the server to its next stage if it is due. Returns an error if the server has ended instead.
    pub(crate) fn advance_server(&mut self) -> Result<()> {
        let has_settled = self.has_server_settled();
        let is_running = self.processes.values().any(|process| process.role == TimedRunProcessRole::Server);
        let Some(server) = &mut self.server else { return Ok(()) };
        match (server.stage, server.command_ending) {
            (ServerStage::Forking, _) if self.roles_to_assign.is_empty() => {
                server.stage = ServerStage::Starting;
                server.server_gate.open(1 + usize::from(server.commands.ready.is_some()))?;
            }
            (stage, _) if stage != ServerStage::Starting => {}
            (_, Some(ending)) if ending != ProgramTermination::Exit(0) || !is_running => {
                return Err(self.server_error(format!("ended with {ending} before it was ready")));
            }
            _ if server.has_passed_ready_check || (has_settled && server.commands.ready.is_none()) => {
                server.stage = ServerStage::Ready;
                server.program_gate.open(1)?;
                self.started = Instant::now();
                self.usage.charged_time = Duration::ZERO;
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether the server listens, and has been idle at this look and at the one before.
    pub(crate) fn has_server_settled(&mut self) -> bool {
        let Some(server) = &mut self.server else { return false };
        if !self.processes.values().any(|process| process.is_listener) {
            return false;
        }
        let (mut is_working, mut is_setting_up) = (false, false);
        for (&id, thread) in self.threads.iter().filter(|(_, thread)| thread.role == TimedRunProcessRole::Server) {
            let activity = activity(id, server.commands.timeout);
            let is_listener = self.processes.get(&thread.process).is_some_and(|process| process.is_listener);
            is_working |= activity == ServerThreadActivity::Working;
            is_setting_up |= !is_listener && activity != ServerThreadActivity::Waiting;
        }
        server.listening_since = (!is_setting_up).then(|| server.listening_since.unwrap_or_else(Instant::now));
        // The threads are not looked at all at once. If none has run between two looks, none can have woken another.
        let cpu_time = || self.processes.keys().flat_map(|&pid| process::cpu_time(pid)).sum();
        let idle_cpu_time = (!is_working && !is_setting_up).then(cpu_time);
        let earlier = std::mem::replace(&mut server.idle_cpu_time, idle_cpu_time);
        let has_only_listeners_left = self
            .processes
            .values()
            .all(|process| process.is_listener || process.role != TimedRunProcessRole::Server || process.has_forked);
        (idle_cpu_time.is_some() && idle_cpu_time == earlier)
            || (has_only_listeners_left
                && server.listening_since.is_some_and(|since| since.elapsed() > BUSY_SERVER_DELAY))
    }

    /// Builds the error for a server that has used up its time to start.
    pub(crate) fn server_timeout_error(&self) -> anyhow::Error {
        let has_check = self.server.as_ref().is_some_and(|server| server.commands.ready.is_some());
        let cause = match (has_check, self.processes.values().any(|process| process.is_listener)) {
            (true, _) => "--server-ready never succeeded",
            (false, false) => "it listens on no socket; say when it is ready with --server-ready",
            (false, true) => "its command never comes to rest; say when it is ready with --server-ready",
        };
        self.server_error(format!("was not ready within --golden-timeout, as {cause}"))
    }

    fn server_error(&self, problem: String) -> anyhow::Error {
        let output = self.server.as_ref().and_then(|server| file_tail(&server.output).ok()?);
        ServerStartError { problem, output }.into()
    }
}
