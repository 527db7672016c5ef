//! The server that runs beside the program for `--server`.
//!
//! It shares the run's namespaces and files. It is traced like the program, so that it is contained in the same way,
//! but no hook ever sees it. The program is forked at once, and waits to be executed until the server is ready.

use anyhow::{Context, Result};
use linux::memory::{anonymous_file, proc_fd_path};
use linux::process;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};
use tracer::kernel::{GoldenSandboxAccessLog, filter};
use tracer::run::{ProgramLauncher, ProgramTermination};
use tracer::{SerializableOsString, ServerCommands};

/// The script that repeats the command of `--server-ready`, which is its first argument, until that succeeds.
const READY_LOOP: &str = r#"until sh -c "$1" >/dev/null 2>&1; do sleep 0.02; done"#;

/// The part that a process plays in a timed run. A child has its parent's.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum TimedRunProcessRole {
    #[default]
    Program,
    Server,
    /// The process runs the command of `--server-ready`.
    ReadinessCheck,
    /// The process runs the command of `--state`.
    StateQuery,
}

/// A pipe on which new processes wait until the tracer lets them go on.
pub(crate) struct ProcessStartGate {
    reader: PipeReader,
    writer: PipeWriter,
}

impl ProcessStartGate {
    fn new() -> io::Result<Self> {
        io::pipe().map(|(reader, writer)| Self { reader, writer })
    }

    pub fn wait(&self) -> io::Result<()> {
        (&self.reader).read_exact(&mut [0])
    }

    /// Lets this many processes go on.
    pub fn open(&self, processes: usize) -> io::Result<()> {
        (&self.writer).write_all(&vec![0; processes])
    }
}

/// The server of one timed run, and how far it has come in starting.
pub(crate) struct TimedRunServer {
    pub commands: ServerCommands,
    /// The server's stdout and stderr, which are shown only if it does not start.
    pub output: File,
    /// The record of what the server accesses, which only a golden run keeps.
    pub access_log: Option<GoldenSandboxAccessLog>,
    /// Holds the server back until the program has been forked, so that the program has the same id in every run.
    pub server_gate: ProcessStartGate,
    pub program_gate: ProcessStartGate,
    pub state_gate: ProcessStartGate,
    pub state_stdout: Rc<File>,
    pub state_stderr: Rc<File>,
    pub stage: ServerStage,
    /// How the server's command ended, once it has. A daemon goes on running after that.
    pub command_ending: Option<ProgramTermination>,
    pub has_passed_ready_check: bool,
    /// The time since which the server has had a listening socket, and nothing but its listeners has been at work.
    pub listening_since: Option<Instant>,
    /// The CPU time of the server's processes at the previous look, if none of them could run then.
    pub idle_cpu_time: Option<Duration>,
}

/// The steps that a run's server goes through.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ServerStage {
    Forking,
    Starting,
    /// The program is running.
    Ready,
    /// The program has ended, and the server finishes what it was sent.
    Draining {
        since: Instant,
    },
    /// The command of `--state` is running.
    Querying {
        since: Instant,
    },
}

impl TimedRunServer {
    pub fn new(commands: ServerCommands, is_golden: bool) -> Result<Self> {
        Ok(Self {
            commands,
            output: anonymous_file("/dev/stderr")?,
            access_log: is_golden.then(GoldenSandboxAccessLog::default),
            server_gate: ProcessStartGate::new()?,
            program_gate: ProcessStartGate::new()?,
            state_gate: ProcessStartGate::new()?,
            state_stdout: anonymous_file("/dev/stdout")?.into(),
            state_stderr: anonymous_file("/dev/stderr")?.into(),
            stage: ServerStage::Forking,
            command_ending: None,
            has_passed_ready_check: false,
            listening_since: None,
            idle_cpu_time: None,
        })
    }

    /// Lists the roles of the processes that [`Self::fork_processes`] starts, in order.
    pub fn roles(&self) -> Vec<TimedRunProcessRole> {
        let check = self.commands.ready.as_ref().map(|_| TimedRunProcessRole::ReadinessCheck);
        let query = self.commands.state.as_ref().map(|_| TimedRunProcessRole::StateQuery);
        [TimedRunProcessRole::Server].into_iter().chain(check).chain(query).collect()
    }

    /// Forks the shells of the server and of the commands that ask it something. The caller is the run's init process.
    pub fn fork_processes(&self, launcher: &ProgramLauncher) -> Result<()> {
        let ServerCommands { start, ready, state, .. } = &self.commands;
        fork_shell(launcher, &["sh", "-c", start], &self.server_gate, [&self.output; 2])?;
        if let Some(ready) = ready {
            fork_shell(launcher, &["sh", "-c", READY_LOOP, "sh", ready], &self.server_gate, [&self.output; 2])?;
        }
        if let Some(state) = state {
            fork_shell(launcher, &["sh", "-c", state], &self.state_gate, [&self.state_stdout, &self.state_stderr])?;
        }
        Ok(())
    }
}

/// Forks a process that waits at `gate`, and then becomes a shell with the given stdout and stderr.
fn fork_shell(
    launcher: &ProgramLauncher,
    arguments: &[&str],
    gate: &ProcessStartGate,
    [stdout, mut stderr]: [&File; 2],
) -> Result<()> {
    let arguments: Vec<_> = arguments.iter().map(SerializableOsString::new).collect();
    let start = move || -> Result<anyhow::Error> {
        gate.wait()?;
        let append_to = |file| File::options().append(true).open(proc_fd_path(file));
        dup2_stdin(File::open("/dev/null")?)?;
        dup2_stdout(append_to(stdout)?)?;
        dup2_stderr(append_to(stderr)?)?;
        setsid()?;
        filter::tracing(&[libc::SYS_listen]).install().context("seccomp filters are not allowed")?;
        filter::TIMED.install()?;
        Ok(launcher.exec(Path::new("/bin/sh"), &arguments, &launcher.environment))
    };
    let shell = move || {
        let (Ok(error) | Err(error)) = start();
        // If the reason cannot be written, the exit status still tells of the failure.
        let _ = write!(stderr, "{error:#}");
        127
    };
    process::fork(shell).map(drop)
}
