//! Runs other programs outside the sandbox: Docker's, systemd's and the user's.

use crate::{account, jobs};
use anyhow::{Context, Result, bail, ensure};
use linux::memory::anonymous_file;
use linux::process;
use linux::process::Pid;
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

/// For a program that answers at once. The caller may have threads.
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

pub fn set_parent_death_signal(parent: Pid, signal: Signal) -> Result<()> {
    nix::sys::prctl::set_pdeathsig(signal)?;
    ensure!(Pid::parent() == parent, "the run has ended");
    Ok(())
}

/// Returns only if it fails.
pub fn exec(command: &mut Command) -> Result<String> {
    process::reset_signals()?;
    Err(command.exec()).with_context(|| format!("cannot run {}", program_name(command)))
}

/// In a child, which is killed when this process ends.
pub fn spawn(program: impl FnOnce() -> Result<String>, outputs: [BorrowedFd; 2]) -> Result<Pid> {
    let parent = Pid::this();
    process::fork(|| jobs::child_main(outputs, || set_parent_death_signal(parent, SIGKILL).and_then(|()| program())))
}

/// For a program that may take long, and must not go on without this process. An interrupt ends it.
pub fn run(name: &str, program: impl FnOnce() -> Result<String>, is_interrupted: impl Fn() -> bool) -> Result<String> {
    process::block_sigchld()?;
    let outputs = [anonymous_file("stdout")?, anonymous_file("stderr")?];
    let child = spawn(program, outputs.each_ref().map(File::as_fd))?;
    loop {
        if let Some(status) = process::wait_timeout(child, Duration::from_millis(100))? {
            return jobs::job_result(status, outputs).with_context(|| format!("{name} failed"));
        } else if is_interrupted() {
            process::send_signal(child, libc::SIGKILL).and_then(|()| process::wait(child))?;
            bail!("{name} was interrupted");
        }
    }
}

/// Does `work` in a child, and exits as that does. The caller leads a process group, all of which is killed if `parent`
/// ends first: out here no namespace would do that.
pub fn run_tied_to_parent(parent: Pid, work: impl FnOnce() -> Result<String>) -> Result<String> {
    let awaited = SigSet::from_iter([SIGHUP, SIGCHLD, SIGTERM]);
    awaited.thread_block()?;
    set_parent_death_signal(parent, SIGHUP)?;
    let child = process::fork(|| {
        work().inspect_err(|error| eprintln!("{error:#}")).map_or(jobs::INTERNAL_ERROR_STATUS, |_| 0)
    })?;
    loop {
        if awaited.wait()? == SIGHUP {
            process::send_signal(Pid::from_raw(0), libc::SIGKILL)?;
        }
        if let Some(status) = process::wait_timeout(child, Duration::ZERO)? {
            std::process::exit(jobs::shell_status(status));
        }
    }
}

/// A line of the user's, with what it needs to be run by another process, or after a reboot.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShellCommand {
    pub line: String,
    pub directory: PathBuf,
    pub variables: Vec<(String, String)>,
    pub user: Option<String>,
}

impl ShellCommand {
    /// Returns only if it fails.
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

    /// Leaves it running for good, in this network.
    pub fn spawn_detached(&self, network: &File) -> Result<()> {
        let nothing = File::options().write(true).open("/dev/null")?;
        let run = || {
            jobs::child_main([nothing.as_fd(); 2], || {
                process::enter_network_namespace(network).and_then(|()| self.exec())
            })
        };
        // With no parent left, it is nobody's descendant here.
        Ok(process::wait(process::fork(|| i32::from(process::fork(run).is_err()))?).map(drop)?)
    }
}
