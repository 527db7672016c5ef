//! Judges crash states with a command of the user's: `--check` or `--state`.
//!
//! Either runs in a sandbox that has the files of the state. Its standard input is what the program had printed by then,
//! and the variable `EXITED` is 1 if the program had ended.

use super::history::{PlaceInHistory, StoreHistory};
use super::versions::read_histories;
use super::{CrashHarm, CrashProblem};
use crate::states::RecordedRunStates;
use anyhow::{Result, bail};
use disk::DiskTree;
use linux::memory::proc_fd_path;
use outcome::{OutputCheckCommand, OutputComparator, SandboxedShellCommand, ShellCommandOutput};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::run::{ProgramLauncher, SandboxedRunFiles};

/// Returns a launcher whose commands are told whether the program had exited at a point.
fn launcher_at(launcher: &ProgramLauncher, states: &RecordedRunStates, point: usize) -> ProgramLauncher {
    let mut launcher = launcher.clone();
    launcher.environment.retain(|assignment| !assignment.as_encoded_bytes().starts_with(b"EXITED="));
    launcher.environment.push(SerializableOsString::new(format!("EXITED={}", u8::from(point == states.run.end()))));
    launcher
}

fn problem(harm: CrashHarm, description: String) -> Option<CrashProblem> {
    Some(CrashProblem { harm, subject: PathBuf::new(), description })
}

/// The command of `--check`, with the results of the whole run for it to compare with.
pub struct CrashCheckCommand {
    check: OutputCheckCommand,
    golden: SandboxedRunFiles,
}

impl CrashCheckCommand {
    /// Fails unless the command accepts the files both before and after the run.
    pub fn new(
        script: &str,
        timeout: Duration,
        states: &RecordedRunStates,
        launcher: &ProgramLauncher,
    ) -> Result<Self> {
        let check = OutputCheckCommand { command: script.into(), initial_tree: launcher.new_tree()?, timeout };
        let command = Self { check, golden: states.sandbox_with(launcher, &states.after, states.run.end())? };
        if let Some(message) =
            command.check.interpret(command.run(states, launcher, &states.after, states.run.end())?)?
        {
            bail!("--check must pass on the golden run, but exits 1{message}");
        }
        if let Some(message) = command.check.interpret(command.run(states, launcher, &states.before, 0)?)? {
            bail!(
                "--check must pass on the files as they are before the run, since a crash can leave them so, but exits \
                 1{message}; demand the new data only if $EXITED is 1, or if standard input acknowledges it"
            );
        }
        Ok(command)
    }

    fn run(
        &self,
        states: &RecordedRunStates,
        launcher: &ProgramLauncher,
        tree: &DiskTree,
        point: usize,
    ) -> Result<ShellCommandOutput> {
        let files = states.sandbox_with(launcher, tree, point)?;
        self.check.execute(&launcher_at(launcher, states, point), &files, &self.golden)
    }

    pub fn judge(
        &self,
        states: &RecordedRunStates,
        launcher: &ProgramLauncher,
        tree: &DiskTree,
        crash_point: usize,
    ) -> Result<Option<CrashProblem>> {
        // The command works on the files from before and after the run, so however it fails here, the state is to blame.
        let ShellCommandOutput { status, last_message, .. } = self.run(states, launcher, tree, crash_point)?;
        let how = match status {
            Some(status) if status.success() => return Ok(None),
            Some(status) if status.code() == Some(1) => "finds the files wrong".into(),
            Some(status) => format!("ends with {status}"),
            None => format!("does not end within {:?}", self.check.timeout),
        };
        Ok(problem(CrashHarm::Lost, format!("--check {how}{last_message}")))
    }
}

/// What is needed of one output of `--state` to compare it with others.
struct StateCommandAnswer {
    status: Option<ExitStatus>,
    hash: blake3::Hash,
    /// The whole output, if masks or a tolerance can make different outputs count as the same.
    text: Option<Vec<u8>>,
}

impl StateCommandAnswer {
    fn new(output: &ShellCommandOutput, comparator: &OutputComparator) -> Result<Self> {
        let path = proc_fd_path(&output.stdout);
        Ok(Self {
            status: output.status,
            hash: blake3::Hasher::new().update_reader(File::open(&path)?)?.finalize(),
            text: comparator.is_fuzzy().then(|| fs::read(&path)).transpose()?,
        })
    }

    fn matches(&self, other: &Self, comparator: &OutputComparator) -> bool {
        let is_close = |(own, other): (&Vec<u8>, &Vec<u8>)| comparator.fuzzy_matches(own, other, false);
        self.status.is_some()
            && self.status == other.status
            && (self.hash == other.hash || self.text.as_ref().zip(other.text.as_ref()).is_some_and(is_close))
    }
}

/// Runs the command of `--state` on crash states.
struct StateCommandRunner {
    script: String,
    timeout: Duration,
}

impl StateCommandRunner {
    fn run(
        &self,
        states: &RecordedRunStates,
        launcher: &ProgramLauncher,
        tree: &DiskTree,
        point: usize,
    ) -> Result<ShellCommandOutput> {
        let files = states.sandbox_with(launcher, tree, point)?;
        let command = SandboxedShellCommand {
            script: &format!("exec < \"$PRINTED\"; {}", self.script),
            arguments: &[],
            exposed_paths: &[("PRINTED", proc_fd_path(&*files.stdout))],
            reads_run_stdout: false,
            timeout: self.timeout,
        };
        command.run(&launcher_at(launcher, states, point), &files)
    }
}

/// The command of `--state`. A crash must leave what it gives before the run, after it, or when the program prints.
pub struct CrashStateCommand {
    runner: StateCommandRunner,
    new: ShellCommandOutput,
    history: StoreHistory<StateCommandAnswer>,
    pub sees_change: bool,
}

impl CrashStateCommand {
    /// Fails unless the command succeeds after the run, and repeats.
    pub fn new(
        script: &str,
        timeout: Duration,
        states: &RecordedRunStates,
        launcher: &ProgramLauncher,
        comparator: &OutputComparator,
    ) -> Result<Self> {
        let runner = StateCommandRunner { script: script.into(), timeout };
        let end = states.run.end();
        let old = runner.run(states, launcher, &states.before, 0)?;
        let run_after = || runner.run(states, launcher, &states.after, end);
        let new = run_after()?;
        outcome::ensure_state_is_usable(&old, &new, run_after, timeout, comparator)?;
        // A message in the middle of rewriting a file tells of progress, and acknowledges nothing.
        let histories = read_histories(states.run);
        let old_files = states.before.entries.iter().filter(|old| old.content.size() > 0);
        let old_histories: Vec<_> = old_files.filter_map(|old| histories.get(&old.file)).collect();
        let acknowledges = |&index: &usize| {
            states.run.calls[index].printed.is_some() && !old_histories.iter().any(|file| file.is_being_refilled(index))
        };
        let prints = (0..end).filter(acknowledges).map(|index| (index + 1, true));
        let sees_change = outcome::state_difference(&old, &new, comparator)?.is_some();
        Ok(Self { runner, new, history: StoreHistory::new(prints, end), sees_change })
    }

    pub fn judge(
        &mut self,
        states: &mut RecordedRunStates,
        launcher: &ProgramLauncher,
        comparator: &OutputComparator,
        tree: &DiskTree,
        crash_point: usize,
    ) -> Result<Option<CrashProblem>> {
        let output = self.runner.run(states, launcher, tree, crash_point)?;
        let answer = StateCommandAnswer::new(&output, comparator)?;
        let read_at = |point| {
            let tree = states.model.tree_after(point)?;
            let output = self.runner.run(states, launcher, &tree, point)?;
            // The command may fail before the run, which may be the one that creates the data.
            let is_usable = point == 0 || output.status.is_some_and(|status| status.success());
            is_usable.then(|| StateCommandAnswer::new(&output, comparator)).transpose()
        };
        Ok(match self.history.place(crash_point, |known| answer.matches(known, comparator), read_at)? {
            PlaceInHistory::Current => None,
            PlaceInHistory::OlderThan(index) => {
                let moment = if index + 1 == states.run.end() { "exited" } else { "last printed" };
                problem(CrashHarm::NotDurable, format!("--state gives an older state than when the program {moment}"))
            }
            PlaceInHistory::Unknown => {
                let how = outcome::state_difference(&output, &self.new, comparator)?.unwrap_or_default();
                problem(CrashHarm::Lost, format!("--state gives neither the old state nor a new one: it {how}"))
            }
        })
    }
}
