//! `--check`: the user's own command judges a run's results.

use crate::Text;
use crate::kernel::filter;
use crate::run::{Files, Launcher};
use anyhow::{Result, bail};
use linux::memory::path_of;
use linux::seccomp::{Action, Condition, Filter};
use linux::{privileges, process};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use sandbox::Tree;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

pub struct Check {
    pub command: String,
    /// Untouched by any run.
    pub before: Tree,
    pub time_limit: Duration,
}

impl Check {
    /// `None` if the results are right, and otherwise whatever the command last said.
    pub fn objection(&self, launcher: &Launcher, actual: &Files, golden: &Files) -> Result<Option<String>> {
        // What the command writes must not stay, and what it says goes where the run's stderr was.
        let own = actual.copy(true)?;
        own.stderr.set_len(0)?;
        let exhibits = [
            ("GOLDEN", golden.tree.outer_path(&launcher.directory)),
            ("BEFORE", self.before.outer_path(&launcher.directory)),
            ("GOLDEN_STDOUT", path_of(&*golden.stdout)),
        ];
        let start = || -> Result<anyhow::Error> {
            let said = File::options().append(true).open(path_of(&*own.stderr))?;
            dup2_stdin(File::open(path_of(&*own.stdout))?)?;
            dup2_stdout(&said)?;
            dup2_stderr(&said)?;
            process::close_others_on_exec()?;
            let mut environment = launcher.environment.clone();
            for ((name, _), place) in exhibits.iter().zip(own.tree.show(&exhibits)?) {
                environment.push(Text::new(OsString::from_iter([name.as_ref(), "=".as_ref(), place.as_os_str()])));
            }
            setsid()?;
            process::reset_signals()?;
            launcher.confine(&own.tree, false)?;
            privileges::set_limit(Pid::this(), libc::RLIMIT_CORE, 1)?;
            // Sockets with a path lead to services outside, read-only though they seem.
            let to_path = [Condition::Call(libc::SYS_socket), Condition::Argument(0, libc::AF_UNIX as u32)];
            let enclosed = Filter::default().rule(&to_path, Action::Fail(libc::EACCES)).otherwise(Action::Allow);
            if own.tree.is_fenced() { filter::untraced() } else { enclosed }.install()?;
            Ok(launcher.exec(Path::new("/bin/sh"), &["sh", "-c", &self.command].map(Text::new), &environment))
        };
        let shell = process::fork_into(own.tree.namespaces(), || {
            let (Ok(error) | Err(error)) = start();
            let _ = write!(&*own.stderr, "{error:#}");
            127
        })?;
        let status = process::wait_or_kill(shell, self.time_limit)?;
        if own.tree.is_fenced() {
            process::end_group(shell);
        }
        let said = own
            .last_words()?
            .and_then(|words| Some(format!(": {}", words.trim_end().lines().next_back()?)))
            .unwrap_or_default();
        match status.map(|status| (status.code(), status)) {
            Some((Some(0), _)) => Ok(None),
            Some((Some(1), _)) => Ok(Some(said)),
            Some((_, status)) => bail!("--check must exit 0 for right or 1 for wrong, but ended with {status}{said}"),
            None => bail!("--check did not end within {:?}; allow it more with --golden-timeout", self.time_limit),
        }
    }
}
