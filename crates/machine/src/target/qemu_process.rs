//! The QEMU process that runs a guest.

use crate::console::poll_readable;
use crate::crash::MachineCrash;
use crate::gdb::DebugServerDisconnected;
use anyhow::{Context, Result, anyhow, ensure};
use linux::memory::{anonymous_file, proc_fd_path};
use nix::libc::{SIGKILL, SIGTERM};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::time::{Duration, Instant};

/// The longest time that QEMU may take to connect, or to save or load a snapshot.
pub const QEMU_TIMEOUT: Duration = Duration::from_secs(120);
/// How often a wait for QEMU's connection checks whether QEMU has exited.
const ACCEPT_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A running QEMU process. Dropping this value kills the process.
pub struct QemuProcess {
    child: Child,
    stderr: File,
}

impl QemuProcess {
    /// Starts QEMU, and returns it with the pipe to its stdin. It dies with the calling thread.
    pub fn spawn(mut command: Command) -> Result<(Self, ChildStdin)> {
        let stderr = anonymous_file("stderr")?;
        // Its own process group keeps Ctrl-C from QEMU, whose exit would look like a crash of the guest.
        command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        linux::process::kill_on_parent_exit(&mut command);
        let child = command.spawn().with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let mut process = Self { child, stderr };
        let stdin = process.child.stdin.take().context("QEMU has no input")?;
        Ok((process, stdin))
    }

    /// Returns the longest time that any of QEMU's threads has spent waiting for a host CPU, or zero if the kernel does
    /// not say.
    pub fn run_queue_wait(&self) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id())).into_iter().flatten().flatten();
        let nanoseconds_waited = |thread: fs::DirEntry| {
            fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').nth(1)?.parse().ok()
        };
        Duration::from_nanos(threads.filter_map(nanoseconds_waited).max().unwrap_or(0))
    }

    /// Waits for QEMU to exit, and describes the exit as a crash of the guest. It fails if QEMU was killed from
    /// outside.
    pub fn wait_for_exit(&mut self) -> Result<MachineCrash> {
        let status = self.child.wait()?;
        let stderr = String::from_utf8_lossy(&fs::read(proc_fd_path(&self.stderr))?).into_owned();
        let was_killed = matches!(status.signal(), Some(SIGKILL | SIGTERM)) || stderr.contains("terminating on signal");
        ensure!(!was_killed, "QEMU was killed; is the machine out of memory?");
        let mut errors = stderr.lines().filter(|line| !line.contains("warning"));
        if errors.clone().any(|line| line.contains("Lockup")) {
            return Ok(MachineCrash::new("the processor locked up"));
        }
        Ok(match errors.next() {
            Some(line) => MachineCrash::with_detail("QEMU gave up", format!("saying {line:.300}")),
            None => MachineCrash::with_detail("QEMU ended", format!("with {status}")),
        })
    }

    /// Accepts the connection that QEMU makes to a socket, and fails if QEMU exits first.
    pub fn accept(&mut self, listener: &UnixListener) -> Result<UnixStream> {
        let start = Instant::now();
        while !poll_readable(&[listener.as_fd()], ACCEPT_POLL_INTERVAL)? {
            ensure!(self.child.try_wait()?.is_none() && start.elapsed() < QEMU_TIMEOUT, "QEMU does not connect");
        }
        Ok(listener.accept()?.0)
    }

    /// Replaces an error with QEMU's own message if QEMU has exited, since that is then the real cause.
    pub fn explain_error(&mut self, error: anyhow::Error) -> anyhow::Error {
        let has_exited =
            error.is::<DebugServerDisconnected>() || self.child.try_wait().is_ok_and(|status| status.is_some());
        if !has_exited {
            return error;
        }
        match self.wait_for_exit() {
            Ok(crash) => anyhow!("{crash}"),
            Err(error) => error,
        }
    }
}

impl Drop for QemuProcess {
    fn drop(&mut self) {
        // The run has been judged by now, and a process that cannot be killed has already exited.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
