//! Runs programs outside the sandbox: `docker`, `systemctl` and the user's commands.

use crate::account;
use crate::child::{CapturedOutput, child_main, exit_status_of, shell_status};
use anyhow::{Context, Result, bail, ensure};
use linux::process::{self, Pid};
use nix::sys::signal::{SIGCHLD, SIGHUP, SIGKILL, SIGTERM, SigSet, Signal};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

pub fn command<'a>(program: &str, words: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(program);
    command.args(words);
    command
}

fn program_name(command: &Command) -> String {
    command.get_program().to_string_lossy().into()
}

/// Runs a program that answers at once, and returns its stdout. The caller may have threads.
pub fn capture_output(command: &mut Command) -> Result<String> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {}", program_name(command)))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let lines: Vec<_> = stderr.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    ensure!(
        output.status.success(),
        "{} says: {}",
        program_name(command),
        lines[lines.len().saturating_sub(3)..].join(" ")
    );
    Ok(stdout.into())
}

/// Has the kernel send `signal` to the calling process when `parent` ends. Fails if it has ended already.
pub fn set_parent_death_signal(parent: Pid, signal: Signal) -> Result<()> {
    nix::sys::prctl::set_pdeathsig(signal)?;
    ensure!(Pid::parent() == parent, "the run has ended");
    Ok(())
}

/// Replaces the calling process with a program. Returns only if that fails.
pub fn exec(command: &mut Command) -> Result<String> {
    process::reset_signals()?;
    Err(command.exec()).with_context(|| format!("cannot run {}", program_name(command)))
}

/// Runs `program` in a child with these as its stdout and stderr. The child is killed when the calling process ends.
pub fn spawn(program: impl FnOnce() -> Result<String>, outputs: [BorrowedFd; 2]) -> Result<Pid> {
    let parent = Pid::this();
    process::fork(|| child_main(outputs, || set_parent_death_signal(parent, SIGKILL).and_then(|()| program())))
}

/// Runs a program that may take long and must not outlive the calling process, and returns its stdout. It is killed as
/// soon as `is_interrupted` says so.
pub fn run(name: &str, program: impl FnOnce() -> Result<String>, is_interrupted: impl Fn() -> bool) -> Result<String> {
    process::block_sigchld()?;
    let outputs = CapturedOutput::new()?;
    let child = spawn(program, outputs.streams())?;
    loop {
        if let Some(status) = process::wait_timeout(child, Duration::from_millis(100))? {
            return outputs.into_result(status).with_context(|| format!("{name} failed"));
        } else if is_interrupted() {
            process::send_signal(child, libc::SIGKILL).and_then(|()| process::wait(child))?;
            bail!("{name} was interrupted");
        }
    }
}

/// Runs `work` in a child, and exits with the child's status. The caller must lead a process group, all of which is
/// killed if `parent` ends first. Outside the sandbox, no PID namespace would do that.
pub fn run_tied_to_parent(parent: Pid, work: impl FnOnce() -> Result<String>) -> Result<String> {
    let awaited = SigSet::from_iter([SIGHUP, SIGCHLD, SIGTERM]);
    awaited.thread_block()?;
    set_parent_death_signal(parent, SIGHUP)?;
    let child = process::fork(|| exit_status_of(work()))?;
    loop {
        if awaited.wait()? == SIGHUP {
            process::send_signal(Pid::from_raw(0), libc::SIGKILL)?;
        }
        if let Some(status) = process::wait_timeout(child, Duration::ZERO)? {
            std::process::exit(shell_status(status));
        }
    }
}

/// A shell command of the user's, with all that another process needs to run it, even after a reboot.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExternalNodeShellCommand {
    pub line: String,
    pub directory: PathBuf,
    pub variables: Vec<(String, String)>,
    pub user: Option<String>,
}

impl ExternalNodeShellCommand {
    /// Replaces the calling process with the command. Returns only if that fails.
    pub fn exec(&self) -> Result<String> {
        let mut command = command("/bin/sh", ["-c", &self.line]);
        std::env::set_current_dir(&self.directory)
            .with_context(|| format!("cannot enter {}", self.directory.display()))?;
        if let Some(user) = self.user.as_deref().map(account::find_user).transpose()? {
            account::switch_user(&user)?;
            command.env("HOME", &user.dir).envs(["USER", "LOGNAME"].map(|name| (name, &user.name)));
        }
        exec(command.envs(self.variables.iter().cloned()))
    }

    /// Starts the command as a daemon in the `network` namespace, with its output discarded.
    pub fn spawn_detached(&self, network: &File) -> Result<()> {
        let nothing = File::options().write(true).open("/dev/null")?;
        let run = || {
            child_main([nothing.as_fd(); 2], || process::enter_network_namespace(network).and_then(|()| self.exec()))
        };
        // The child in between exits at once, so that the daemon is no descendant of the calling process.
        let status = process::wait(process::fork(|| i32::from(process::fork(run).is_err()))?)?;
        ensure!(status.success(), "cannot fork a process for its command");
        Ok(())
    }
}
