//! `--check`: the user's own command judges a run's results.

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
use tracer::run::{ProgramLauncher, RunFiles};

pub struct OutputCheckCommand {
    pub command: String,
    /// Untouched by any run.
    pub initial_tree: OverlayTree,
    pub timeout: Duration,
}

impl OutputCheckCommand {
    /// `None` if the results are right, and otherwise whatever the command last said.
    pub fn run(&self, launcher: &ProgramLauncher, actual: &RunFiles, golden: &RunFiles) -> Result<Option<String>> {
        // What the command writes must not stay, and what it says goes where the run's stderr was.
        let own = actual.copy(true)?;
        own.stderr.set_len(0)?;
        let exposed_paths = [
            ("GOLDEN", golden.tree.outer_path(&launcher.directory)),
            ("BEFORE", self.initial_tree.outer_path(&launcher.directory)),
            ("GOLDEN_STDOUT", proc_fd_path(&*golden.stdout)),
        ];
        let start = || -> Result<anyhow::Error> {
            let message = File::options().append(true).open(proc_fd_path(&*own.stderr))?;
            dup2_stdin(File::open(proc_fd_path(&*own.stdout))?)?;
            dup2_stdout(&message)?;
            dup2_stderr(&message)?;
            process::close_others_on_exec()?;
            let mut environment = launcher.environment.clone();
            for ((name, _), place) in exposed_paths.iter().zip(own.tree.expose_files(&exposed_paths)?) {
                environment.push(SerializableOsString::new(OsString::from_iter([
                    name.as_ref(),
                    "=".as_ref(),
                    place.as_os_str(),
                ])));
            }
            setsid()?;
            process::reset_signals()?;
            launcher.confine(&own.tree, false)?;
            privileges::set_soft_limit(Pid::this(), libc::RLIMIT_CORE, 1)?;
            // Sockets with a path lead to services outside, read-only though they seem.
            let to_path = [
                SeccompCondition::Syscall(libc::SYS_socket),
                SeccompCondition::ArgumentEquals(0, libc::AF_UNIX as u32),
            ];
            let enclosed = SeccompFilter::default()
                .rule(&to_path, SeccompAction::Fail(libc::EACCES))
                .otherwise(SeccompAction::Allow);
            if own.tree.uses_landlock() { filter::untraced() } else { enclosed }.install()?;
            Ok(launcher.exec(
                Path::new("/bin/sh"),
                &["sh", "-c", &self.command].map(SerializableOsString::new),
                &environment,
            ))
        };
        let shell = process::fork_in_namespaces(own.tree.clone_flags(), || {
            let (Ok(error) | Err(error)) = start();
            let _ = write!(&*own.stderr, "{error:#}");
            127
        })?;
        let status = process::wait_or_kill(shell, self.timeout)?;
        if own.tree.uses_landlock() {
            process::kill_group(shell);
        }
        let message = own
            .stderr_tail()?
            .and_then(|words| Some(format!(": {}", words.trim_end().lines().next_back()?)))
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
