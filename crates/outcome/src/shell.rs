//! Runs a shell command inside the sandbox, on a copy of a run's files.

use anyhow::Result;
use linux::memory::{anonymous_file, proc_fd_path};
use linux::seccomp::{SeccompAction, SeccompCondition, SeccompFilter};
use linux::{privileges, process};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::kernel::filter;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// A shell command that inspects what a run has left, without any fault and without a tracer.
pub struct SandboxedShellCommand<'a> {
    pub script: &'a str,
    /// The script's positional parameters, from `$1`.
    pub arguments: &'a [&'a Path],
    /// Files and directories outside the tree, each with the name of the variable that gives the script its path.
    pub exposed_paths: &'a [(&'a str, PathBuf)],
    /// Whether the script acts as a test of the run: it reads the run's stdout, and all that it prints is a message.
    pub reads_run_stdout: bool,
    pub timeout: Duration,
}

/// How a sandboxed shell command ended, and what it printed.
pub struct ShellCommandOutput {
    /// The command's status, or `None` if it was killed for taking too long.
    pub status: Option<ExitStatus>,
    pub stdout: File,
    /// The last line of the command's messages after a colon, or an empty string if it had none.
    pub last_message: String,
}

impl ShellCommandOutput {
    pub fn new(status: Option<ExitStatus>, stdout: File, stderr: &File) -> Result<Self> {
        let last_message = tracer::file_tail(stderr)?
            .and_then(|tail| Some(format!(": {}", tail.trim_end().lines().next_back()?)))
            .unwrap_or_default();
        Ok(Self { status, stdout, last_message })
    }
}

impl SandboxedShellCommand<'_> {
    /// Runs the command in `scratch`, a copy of a run's files that it may change. Its messages replace the copy's
    /// stderr.
    pub fn run(&self, launcher: &ProgramLauncher, scratch: &SandboxedRunFiles) -> Result<ShellCommandOutput> {
        scratch.stderr.set_len(0)?;
        let stdout = anonymous_file("output")?;
        // What is mounted for the command goes away with the copy, so it needs no mount namespace, which is slow to make.
        let shell = process::fork_in_namespaces(scratch.tree.clone_flags() & !libc::CLONE_NEWNS, || {
            let (Ok(error) | Err(error)) = self.exec(launcher, scratch, &stdout);
            // If the reason cannot be written, the exit status still tells of the failure.
            let _ = write!(&*scratch.stderr, "{error:#}");
            127
        })?;
        let status = process::wait_or_kill(shell, self.timeout)?;
        if scratch.tree.uses_landlock() {
            process::kill_group(shell);
        }
        ShellCommandOutput::new(status, stdout, &scratch.stderr)
    }

    /// Confines this process to the tree and replaces it with the shell. It returns only if that fails.
    fn exec(&self, launcher: &ProgramLauncher, scratch: &SandboxedRunFiles, stdout: &File) -> Result<anyhow::Error> {
        let append_to = |file: &File| File::options().append(true).open(proc_fd_path(file));
        let messages = append_to(&scratch.stderr)?;
        if self.reads_run_stdout {
            dup2_stdin(File::open(proc_fd_path(&*scratch.stdout))?)?;
            dup2_stdout(&messages)?;
        } else {
            dup2_stdin(File::open("/dev/null")?)?;
            dup2_stdout(append_to(stdout)?)?;
        }
        dup2_stderr(&messages)?;
        process::close_others_on_exec()?;
        let mut environment = launcher.environment.clone();
        for ((name, _), path) in self.exposed_paths.iter().zip(scratch.tree.expose_files(self.exposed_paths)?) {
            let assignment = OsString::from_iter([name.as_ref(), "=".as_ref(), path.as_os_str()]);
            environment.push(SerializableOsString::new(assignment));
        }
        setsid()?;
        process::reset_signals()?;
        launcher.confine(&scratch.tree, false)?;
        privileges::set_soft_limit(Pid::this(), libc::RLIMIT_CORE, 1)?;
        // The output is kept in memory, and damaged data can make a command print without end.
        privileges::set_soft_limit(Pid::this(), libc::RLIMIT_FSIZE, process::total_memory()? / 8)?;
        // A Unix socket leads to a service outside the sandbox even if it is on a read-only mount.
        let unix_socket =
            [SeccompCondition::Syscall(libc::SYS_socket), SeccompCondition::ArgumentEquals(0, libc::AF_UNIX as u32)];
        let without_unix_sockets = SeccompFilter::default()
            .rule(&unix_socket, SeccompAction::Fail(libc::EACCES))
            .otherwise(SeccompAction::Allow);
        if scratch.tree.uses_landlock() { filter::untraced() } else { without_unix_sockets }.install()?;
        let mut words = Vec::from(["sh", "-c", self.script, "sh"].map(SerializableOsString::new));
        words.extend(self.arguments.iter().map(SerializableOsString::new));
        Ok(launcher.exec(Path::new("/bin/sh"), &words, &environment))
    }
}
