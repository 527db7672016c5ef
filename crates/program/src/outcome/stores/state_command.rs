//! `--state`: the output of a command of the user's stands for the data in the files.

use super::condition::{DataStoreAssessment, DataStoreCondition};
use crate::outcome::comparison::OutputComparator;
use crate::outcome::outputs::content_difference;
use crate::outcome::shell::{SandboxedShellCommand, ShellCommandOutput};
use anyhow::{Result, bail};
use linux::memory::proc_fd_path;
use std::time::Duration;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// The shell command of `--state`, with its output before and after the golden run.
pub struct DataStateCommand {
    script: String,
    timeout: Duration,
    /// The output before the run. The command may fail there, for example if the run creates the data.
    old: ShellCommandOutput,
    new: ShellCommandOutput,
}

fn run(
    script: &str,
    timeout: Duration,
    launcher: &ProgramLauncher,
    scratch: &SandboxedRunFiles,
) -> Result<ShellCommandOutput> {
    let command =
        SandboxedShellCommand { script, arguments: &[], exposed_paths: &[], reads_run_stdout: false, timeout };
    command.run(launcher, scratch)
}

/// Describes how one state differs from another, if it does.
fn difference(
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

impl DataStateCommand {
    /// Records the old state and the new one. Fails unless the command succeeds after the golden run, and repeats.
    pub fn new(
        script: &str,
        timeout: Duration,
        launcher: &ProgramLauncher,
        golden: &SandboxedRunFiles,
        comparator: &OutputComparator,
    ) -> Result<Self> {
        let old = run(script, timeout, launcher, &SandboxedRunFiles::new(launcher.new_tree()?)?)?;
        let new = run(script, timeout, launcher, &golden.copy(true)?)?;
        match old.status.and(new.status) {
            None => bail!("--state did not end within {timeout:?}; allow it more with --golden-timeout"),
            Some(status) if !status.success() => {
                bail!("--state must succeed after the golden run, but ended with {status}{}", new.last_message)
            }
            Some(_) => {}
        }
        let again = run(script, timeout, launcher, &golden.copy(true)?)?;
        if let Some(how) = difference(&again, &new, comparator)? {
            bail!(
                "--state must give the same output for the same files, but the second time it {how}; leave that out, or use --mask"
            );
        }
        Ok(Self { script: script.into(), timeout, old, new })
    }

    /// Whether the golden run makes any difference to the command's output.
    pub fn sees_golden_change(&self, comparator: &OutputComparator) -> Result<bool> {
        Ok(difference(&self.old, &self.new, comparator)?.is_some())
    }

    /// Runs the command in `scratch`, a copy of a faulted run's files, and compares its output with both states.
    pub fn assess(
        &self,
        launcher: &ProgramLauncher,
        scratch: &SandboxedRunFiles,
        comparator: &OutputComparator,
    ) -> Result<DataStoreAssessment> {
        let actual = run(&self.script, self.timeout, launcher, scratch)?;
        let Some(how) = difference(&actual, &self.new, comparator)? else { return Ok(DataStoreAssessment::EXPECTED) };
        Ok(match difference(&actual, &self.old, comparator)? {
            None => DataStoreAssessment::new(DataStoreCondition::Recoverable, "still gives the old state"),
            Some(_) => DataStoreAssessment::new(
                DataStoreCondition::Destroyed,
                format!("gives neither the old state nor the new one: it {how}"),
            ),
        })
    }
}
