//! `--state`: the output of a command of the user's stands for the data in the files.

use super::condition::{DataStoreAssessment, DataStoreCondition};
use crate::comparison::OutputComparator;
use crate::outputs::content_difference;
use crate::shell::{SandboxedShellCommand, ShellCommandOutput};
use anyhow::{Result, bail};
use linux::memory::{anonymous_file, proc_fd_path};
use std::time::{Duration, Instant};
use timed::{TimedModeHangLimits, TimedModeRun};
use tracer::SerializableOsString;
use tracer::kernel::VirtualWallClock;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// The shell command of `--state`, with its output before and after the golden run.
pub struct DataStateCommand {
    script: String,
    timeout: Duration,
    /// The output before the run. The command may fail there, for example if the run creates the data.
    old: ShellCommandOutput,
    new: ShellCommandOutput,
}

/// Returns the state that a run has left in `files`, or in its server, which has been asked for it already.
fn run(
    script: &str,
    timeout: Duration,
    launcher: &ProgramLauncher,
    files: &SandboxedRunFiles,
) -> Result<ShellCommandOutput> {
    match files.server_state.get() {
        Some(state) => return ShellCommandOutput::new(Some(state.status), state.stdout.try_clone()?, &state.stderr),
        None if launcher.server.is_some() => {
            return ShellCommandOutput::new(None, anonymous_file("output")?, &files.stderr);
        }
        None => {}
    }
    let command =
        SandboxedShellCommand { script, arguments: &[], exposed_paths: &[], reads_run_stdout: false, timeout };
    command.run(launcher, &files.copy(true)?)
}

/// Returns the files, and the state of any server, that a program starts with.
fn initial_files(launcher: &ProgramLauncher, timeout: Duration) -> Result<SandboxedRunFiles> {
    if launcher.server.is_none() {
        return SandboxedRunFiles::new(launcher.new_tree()?);
    }
    let arguments = ["sh", "-c", ":"].map(SerializableOsString::new).into();
    let idle_program = ProgramLauncher { program: "/bin/sh".into(), arguments, ..launcher.clone() };
    let mut run = TimedModeRun::start(&idle_program, VirtualWallClock::Running { since: Instant::now() }, None, &())?;
    run.finish(&TimedModeHangLimits::without_golden(timeout)?, &mut ())?;
    Ok(run.files.clone())
}

/// Describes how one state differs from another, if it does.
pub fn state_difference(
    actual: &ShellCommandOutput,
    wanted: &ShellCommandOutput,
    comparator: &OutputComparator,
) -> Result<Option<String>> {
    Ok(match actual.status {
        None => Some("does not end in time".into()),
        Some(status) if actual.status != wanted.status => Some(format!("ends with {status}{}", actual.last_message)),
        Some(_) => content_difference(&proc_fd_path(&actual.stdout), &proc_fd_path(&wanted.stdout), comparator)?
            .map(|how| format!("has output that {how}")),
    })
}

/// Fails unless the command has ended before the golden run, succeeds after it, and then repeats its output.
pub fn ensure_state_is_usable(
    old: &ShellCommandOutput,
    new: &ShellCommandOutput,
    run_again: impl FnOnce() -> Result<ShellCommandOutput>,
    timeout: Duration,
    comparator: &OutputComparator,
) -> Result<()> {
    match old.status.and(new.status) {
        None => bail!("--state did not end within {timeout:?}; allow it more with --golden-timeout"),
        Some(status) if !status.success() => {
            bail!("--state must succeed after the golden run, but ended with {status}{}", new.last_message)
        }
        Some(_) => {}
    }
    if let Some(how) = state_difference(&run_again()?, new, comparator)? {
        bail!(
            "--state must give the same output for the same files, but the second time it {how}; leave that out, or use --mask"
        );
    }
    Ok(())
}

impl DataStateCommand {
    /// Records the old state and the new one. Fails unless the command succeeds after the golden run, and repeats.
    pub fn new(
        script: &str,
        timeout: Duration,
        launcher: &ProgramLauncher,
        golden: &SandboxedRunFiles,
        comparator: &OutputComparator,
    ) -> Result<Self> {
        let old = run(script, timeout, launcher, &initial_files(launcher, timeout)?)?;
        let new = run(script, timeout, launcher, golden)?;
        ensure_state_is_usable(&old, &new, || run(script, timeout, launcher, golden), timeout, comparator)?;
        Ok(Self { script: script.into(), timeout, old, new })
    }

    /// Whether the golden run makes any difference to the command's output.
    pub fn sees_golden_change(&self, comparator: &OutputComparator) -> Result<bool> {
        Ok(state_difference(&self.old, &self.new, comparator)?.is_some())
    }

    /// Runs the command on a copy of a faulted run's files, and compares its output with both states.
    pub fn assess(
        &self,
        launcher: &ProgramLauncher,
        files: &SandboxedRunFiles,
        comparator: &OutputComparator,
    ) -> Result<DataStoreAssessment> {
        let actual = run(&self.script, self.timeout, launcher, files)?;
        let Some(how) = state_difference(&actual, &self.new, comparator)? else {
            return Ok(DataStoreAssessment::EXPECTED);
        };
        Ok(match state_difference(&actual, &self.old, comparator)? {
            None => DataStoreAssessment::new(DataStoreCondition::Recoverable, "still gives the old state"),
            Some(_) => DataStoreAssessment::new(
                DataStoreCondition::Destroyed,
                format!("gives neither the old state nor the new one: it {how}"),
            ),
        })
    }
}
