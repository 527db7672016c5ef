//! The first golden run, which shows where the program writes and how much memory and disk space it needs.

use super::protocol::WorkerSetup;
use super::sanitizers;
use anyhow::{Result, anyhow, bail};
use linux::process;
use models::ProgramCampaignSpec;
use sandbox::SandboxFileViewFactory;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracer::SerializableOsString;
use tracer::kernel::{ContainmentLimits, GoldenSandboxAccessLog};
use tracer::run::{HangReason, MemoryFaultSignals, ProgramLauncher, ProgramTermination, SandboxedRunFiles};

/// The most times that the first golden run is started, each time with more writable paths.
const MAX_ROUNDS: usize = 100;

/// The results of the first run without a fault, against which all later runs are judged.
pub struct FirstGoldenRun {
    pub termination: ProgramTermination,
    pub files: SandboxedRunFiles,
    pub memory_faults: MemoryFaultSignals,
    /// The log of the files and system calls that the run used.
    pub journal: GoldenSandboxAccessLog,
}

/// The error for a program that exact mode cannot run. It names the feature that the program uses, such as threads.
#[derive(Debug)]
pub struct NeedsTimedMode(&'static str);

impl fmt::Display for NeedsTimedMode {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "the program uses {}", self.0)
    }
}

impl std::error::Error for NeedsTimedMode {}

/// Returns the generous limits that apply until a golden run has shown what the program needs.
pub fn initial_limits() -> Result<ContainmentLimits> {
    Ok(ContainmentLimits { file_size: process::total_memory()? / 8, memory: u64::MAX })
}

/// Sets up the sandbox and the launcher for the program, and changes the worker's directory to the program's.
pub fn build_launcher(sandbox: SandboxFileViewFactory, setup: &WorkerSetup) -> Result<ProgramLauncher> {
    let ProgramCampaignSpec { command, directory, stdin, .. } = &setup.spec;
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
    // Paths in the options are relative to the program's directory.
    std::env::set_current_dir(&launcher.directory)
        .map_err(|error| anyhow!("cannot enter {}: {error}", launcher.directory.display()))?;
    for default_path in [directory.path(), Path::new("/tmp")] {
        // If this fails and the program does write there, the denied write reports the error.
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

/// Repeats `attempt` until the sandbox has a writable overlay wherever the program writes and the host would allow it.
/// Adds those paths to `writable`, and returns the last attempt's results.
pub fn discover_writable_paths<T>(
    launcher: &mut ProgramLauncher,
    writable: &mut Vec<SerializableOsString>,
    time_limit: Duration,
    mut attempt: impl FnMut(&ProgramLauncher) -> Result<(FirstGoldenRun, T)>,
) -> Result<(FirstGoldenRun, T)> {
    for _ in 0..MAX_ROUNDS {
        let (first_run, rest) = attempt(launcher)?;
        let added = allow_refused_writes(&mut launcher.sandbox, &first_run.journal)?;
        let has_new_options = sanitizers::disable_leak_check(&mut launcher.environment, &first_run.journal.objects);
        if added.is_empty() && !has_new_options {
            ensure_exited(first_run.termination, &first_run.files, time_limit)?;
            return Ok((first_run, rest));
        }
        writable.extend(added.iter().map(SerializableOsString::new));
    }
    bail!("the program changes too many files of other users, one after another; run it on copies that you own")
}

/// Makes writable the paths that a run tried or tested for writing, if the user can write to them on the host. Returns
/// the paths that are newly writable.
fn allow_refused_writes(
    sandbox: &mut SandboxFileViewFactory,
    journal: &GoldenSandboxAccessLog,
) -> Result<Vec<PathBuf>> {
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
                // The program only tested whether it could write there.
                Err(_) => {}
            }
        }
    }
    Ok(added)
}

impl FirstGoldenRun {
    /// Derives limits for faulted runs that are far above what this run needed, and rounded so that they come out the
    /// same next time. `temporary_bytes` is an upper bound on the size of the files that the run has deleted again.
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

/// Returns a clause that quotes the last line of a run's stderr, or an empty string if there is none.
pub fn last_stderr_line(files: &SandboxedRunFiles) -> Result<String> {
    let stderr = files.stderr_tail()?.unwrap_or_default();
    Ok(stderr.trim_end().lines().next_back().map(|line| format!(", after saying: {line}")).unwrap_or_default())
}

/// Fails with an explanation for the user unless a golden run has exited by itself, with any status.
pub fn ensure_exited(termination: ProgramTermination, files: &SandboxedRunFiles, time_limit: Duration) -> Result<()> {
    match termination {
        ProgramTermination::Exit(_) => Ok(()),
        ProgramTermination::Signal { .. } => {
            bail!("the golden run crashes without any fault: {termination}{}", last_stderr_line(files)?)
        }
        ProgramTermination::Hang(HangReason::Blocked) => {
            bail!("the golden run never ends: it {termination}, as it has no terminal, network or other process")
        }
        ProgramTermination::Hang(HangReason::Output) => {
            bail!("the golden run never ends, or writes more than an eighth of the machine's memory")
        }
        ProgramTermination::Hang(HangReason::Memory) => {
            bail!("the golden run never ends, or needs more than half the machine's memory")
        }
        ProgramTermination::Hang(HangReason::Processes) => {
            bail!("the golden run has thousands of processes and threads at once")
        }
        ProgramTermination::Hang(_) => bail!(
            "the golden run did not end within {time_limit:?} and half the machine's memory; if it is only slow, raise --golden-timeout"
        ),
        ProgramTermination::Unsupported(what) => bail!(NeedsTimedMode(what)),
    }
}
