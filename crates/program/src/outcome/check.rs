//! `--check`: a command of the user's decides whether a run's results are right.

use anyhow::{Result, bail};
use linux::memory::proc_fd_path;
use linux::seccomp::{SeccompAction, SeccompCondition, SeccompFilter};
use linux::{privileges, process};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use sandbox::OverlayTree;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::kernel::filter;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// The shell command of `--check`, which runs in a sandboxed copy of a run's files and exits with 0 if they are right.
pub struct OutputCheckCommand {
    pub command: String,
    /// A file tree that no run has changed, which the command sees as `$BEFORE`.
    pub initial_tree: OverlayTree,
    pub timeout: Duration,
}

impl OutputCheckCommand {
    /// Runs the command on a run's results. Returns `None` if they are right. Otherwise returns the command's last line
    /// of output after a colon, or an empty string if it printed nothing.
    pub fn run(
        &self,
        launcher: &ProgramLauncher,
        actual: &SandboxedRunFiles,
        golden: &SandboxedRunFiles,
    ) -> Result<Option<String>> {
        // The command works on a copy, so that its changes are discarded. Its output replaces the copy's stderr.
        let scratch = actual.copy(true)?;
        scratch.stderr.set_len(0)?;
        let exposed_paths = [
            ("GOLDEN", golden.tree.outer_path(&launcher.directory)),
            ("BEFORE", self.initial_tree.outer_path(&launcher.directory)),
            ("GOLDEN_STDOUT", proc_fd_path(&*golden.stdout)),
        ];
        let start = || -> Result<anyhow::Error> {
            let message = File::options().append(true).open(proc_fd_path(&*scratch.stderr))?;
            dup2_stdin(File::open(proc_fd_path(&*scratch.stdout))?)?;
            dup2_stdout(&message)?;
            dup2_stderr(&message)?;
            process::close_others_on_exec()?;
            let mut environment = launcher.environment.clone();
            for ((name, _), path) in exposed_paths.iter().zip(scratch.tree.expose_files(&exposed_paths)?) {
                environment.push(SerializableOsString::new(OsString::from_iter([
                    name.as_ref(),
                    "=".as_ref(),
                    path.as_os_str(),
                ])));
            }
            setsid()?;
            process::reset_signals()?;
            launcher.confine(&scratch.tree, false)?;
            privileges::set_soft_limit(Pid::this(), libc::RLIMIT_CORE, 1)?;
            // A Unix socket leads to a service outside the sandbox even if it is on a read-only mount.
            let unix_socket = [
                SeccompCondition::Syscall(libc::SYS_socket),
                SeccompCondition::ArgumentEquals(0, libc::AF_UNIX as u32),
            ];
            let without_unix_sockets = SeccompFilter::default()
                .rule(&unix_socket, SeccompAction::Fail(libc::EACCES))
                .otherwise(SeccompAction::Allow);
            if scratch.tree.uses_landlock() { filter::untraced() } else { without_unix_sockets }.install()?;
            Ok(launcher.exec(
                Path::new("/bin/sh"),
                &["sh", "-c", &self.command].map(SerializableOsString::new),
                &environment,
            ))
        };
        let shell = process::fork_in_namespaces(scratch.tree.clone_flags(), || {
            let (Ok(error) | Err(error)) = start();
            // If the reason cannot be written, the exit status still fails the campaign.
            let _ = write!(&*scratch.stderr, "{error:#}");
            127
        })?;
        let status = process::wait_or_kill(shell, self.timeout)?;
        if scratch.tree.uses_landlock() {
            process::kill_group(shell);
        }
        let message = scratch
            .stderr_tail()?
            .and_then(|tail| Some(format!(": {}", tail.trim_end().lines().next_back()?)))
            .unwrap_or_default();
        match status.map(|status| (status.code(), status)) {
            Some((Some(0), _)) => Ok(None),
            Some((Some(1), _)) => Ok(Some(message)),
            Some((_, status)) => {
                bail!("--check must exit 0 for right or 1 for wrong, but ended with {status}{message}")
            }
            None => bail!("--check did not end within {:?}; allow it more with --golden-timeout", self.timeout),
        }
    }
}
