//! The first golden run, which shows what the program needs of the sandbox.

use super::protocol::WorkerSetup;
use anyhow::{Result, anyhow, bail};
use linux::process;
use models::CampaignSpec;
use sandbox::Sandbox;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::kernel::{ContainmentLimits, GoldenAccessLog};
use tracer::run::{HangReason, ProgramLauncher, RunFiles, Termination};

/// How often the golden run may be repeated with more places to write to.
const MAX_ROUNDS: usize = 100;

pub struct FirstGoldenRun {
    pub termination: Termination,
    pub files: RunFiles,
    pub journal: GoldenAccessLog,
}

/// The error of a golden run that the clock cannot follow, with what it uses.
#[derive(Debug)]
pub struct NeedsTimedMode(&'static str);

impl fmt::Display for NeedsTimedMode {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "the program uses {}", self.0)
    }
}

impl std::error::Error for NeedsTimedMode {}

pub fn initial_limits() -> Result<ContainmentLimits> {
    Ok(ContainmentLimits { file_size: process::total_memory()? / 8, memory: u64::MAX })
}

pub fn build_launcher(sandbox: Sandbox, setup: &WorkerSetup) -> Result<ProgramLauncher> {
    let CampaignSpec { command, directory, stdin, .. } = &setup.spec;
    if let Some(level) = setup.spec.cpu {
        level.ensure_supported()?;
    }
    let mut launcher = ProgramLauncher {
        sandbox,
        program: setup.program.path().into(),
        arguments: command.clone(),
        environment: setup.environment.clone(),
        directory: directory.path().into(),
        stdin: stdin.as_ref().map(|path| path.path().into()),
        cpuid: setup
            .conditions
            .as_ref()
            .map(|known| known.cpuid.clone())
            .unwrap_or_default()
            .with_level(setup.spec.cpu),
        limits: initial_limits()?,
        started: ProgramLauncher::wait_for_mtime_boundary()?,
    };
    // Names in options are relative to it.
    std::env::set_current_dir(&launcher.directory)
        .map_err(|error| anyhow!("cannot enter {}: {error}", launcher.directory.display()))?;
    for default_path in [directory.path(), Path::new("/tmp")] {
        // A program that does need one of these says so by trying to write there.
        let _ = launcher.sandbox.make_writable(default_path);
    }
    for path in setup.conditions.iter().flat_map(|known| &known.writable) {
        launcher.sandbox.make_writable(path.path())?;
    }
    for path in &setup.hidden {
        launcher.sandbox.hide(path.path());
    }
    Ok(launcher)
}

/// Runs until the program has had a layer wherever it may really write, and adds the places that it needed to
/// `writable`.
pub fn discover_writable_paths<T>(
    launcher: &mut ProgramLauncher,
    writable: &mut Vec<SerializableOsString>,
    time_limit: Duration,
    mut attempt: impl FnMut(&ProgramLauncher) -> Result<(FirstGoldenRun, T)>,
) -> Result<(FirstGoldenRun, T)> {
    for _ in 0..MAX_ROUNDS {
        let (first_run, rest) = attempt(launcher)?;
        let added = allow_refused_writes(&mut launcher.sandbox, &first_run.journal)?;
        if added.is_empty() {
            ensure_exited(first_run.termination, &first_run.files, time_limit)?;
            return Ok((first_run, rest));
        }
        writable.extend(added.iter().map(SerializableOsString::new));
    }
    bail!("the program changes too many files of other users, one after another; run it on copies that you own")
}

fn allow_refused_writes(sandbox: &mut Sandbox, journal: &GoldenAccessLog) -> Result<Vec<PathBuf>> {
    if let Some(reason) = sandbox.landlock_reason().filter(|_| journal.needs_network) {
        bail!("the program binds a socket, which needs a network of its own, but {reason}");
    }
    let mut added = Vec::new();
    for wanted in journal.denied_writes.iter().chain(&journal.probed_writes) {
        let Some(real) =
            wanted.ancestors().find(|ancestor| ancestor.canonicalize().is_ok_and(|path| path == *ancestor))
        else {
            continue;
        };
        if real.ancestors().take(2).any(|path| sandbox.is_writable_on_host(path)) {
            match sandbox.make_writable(real) {
                Ok(is_new) => added.extend(is_new.then(|| real.into())),
                Err(error) if journal.denied_writes.contains(wanted) => {
                    return Err(error.context(format!("the program writes to {}", wanted.display())));
                }
                Err(_) => {}
            }
        }
    }
    Ok(added)
}

impl FirstGoldenRun {
    /// Far above what the run needed, and rounded so that they come out the same next time. `passing` is the most
    /// that it can have had in files which are gone again.
    pub fn derive_limits(&self, temporary_bytes: u64, address_space: u64) -> Result<ContainmentLimits> {
        let files = temporary_bytes + self.files.tree.used_bytes()? + self.files.stdout.metadata()?.len();
        let changes = self.files.tree.changes();
        let largest = changes.values().filter_map(|change| Some(change.after.content()?.metadata().ok()?.len())).max();
        Ok(ContainmentLimits {
            file_size: (4 * files.max(largest.unwrap_or(0)) + (64 << 20)).next_power_of_two(),
            memory: (4 * address_space + (1 << 30)).next_power_of_two(),
        })
    }
}

pub fn last_stderr_line(files: &RunFiles) -> Result<String> {
    let stderr = files.stderr_tail()?.unwrap_or_default();
    Ok(stderr.trim_end().lines().next_back().map(|line| format!(", after saying: {line}")).unwrap_or_default())
}

pub fn ensure_exited(termination: Termination, files: &RunFiles, time_limit: Duration) -> Result<()> {
    match termination {
        Termination::Exit(_) => Ok(()),
        Termination::Signal { .. } => {
            bail!("the golden run crashes without any fault: {termination}{}", last_stderr_line(files)?)
        }
        Termination::Hang(HangReason::Blocked) => {
            bail!("the golden run never ends: it {termination}, as it has no terminal, network or other process")
        }
        Termination::Hang(HangReason::Output) => {
            bail!("the golden run never ends, or writes more than an eighth of the machine's memory")
        }
        Termination::Hang(HangReason::Memory) => {
            bail!("the golden run never ends, or needs more than half the machine's memory")
        }
        Termination::Hang(HangReason::Processes) => {
            bail!("the golden run has thousands of processes and threads at once")
        }
        Termination::Hang(_) => bail!(
            "the golden run did not end within {time_limit:?} and half the machine's memory; if it is only slow, raise --golden-timeout"
        ),
        Termination::Unsupported(what) => bail!(NeedsTimedMode(what)),
    }
}
