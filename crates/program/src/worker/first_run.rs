//! The first golden run, which shows where the program writes and how much memory and disk space it needs.

use super::limitations;
use super::protocol::WorkerSetup;
use super::sanitizers;
use super::standard_input::{self, StdinTrialResult};
use ::timed::TimedModeRun;
use anyhow::{Result, anyhow, bail, ensure};
use linux::process;
use models::ProgramCampaignSpec;
use nix::unistd::{Uid, User};
use sandbox::SandboxFileViewFactory;
use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use tracer::kernel::{ContainmentLimits, GoldenSandboxAccessLog, VirtualMachineShape};
use tracer::run::{HangReason, MemoryFaultSignals, ProgramLauncher, ProgramTermination, SandboxedRunFiles};
use tracer::{SerializableOsString, ServerCommands, quote_last_lines};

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

/// The error for a program that exact mode cannot run. It names the feature that the program uses.
#[derive(Debug)]
pub struct NeedsTimedMode(&'static str);

impl fmt::Display for NeedsTimedMode {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        write!(output, "the program uses {}", self.0)
    }
}

impl std::error::Error for NeedsTimedMode {}

/// The error for a program whose threads spin, so that exact mode has to start again with the preemptive policy.
#[derive(Debug)]
pub struct NeedsPreemption;

impl fmt::Display for NeedsPreemption {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("the program spins, which it did not when the campaign began")
    }
}

impl std::error::Error for NeedsPreemption {}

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
    if let Some(reason) = sandbox.landlock_reason().filter(|_| setup.spec.server.is_some()) {
        bail!("--server needs a network of its own, but {reason}");
    }
    let server_commands = |start| ServerCommands {
        start,
        ready: setup.spec.server_ready.clone(),
        state: setup.spec.comparison.state.clone(),
        timeout: setup.golden_timeout,
    };
    let started = ProgramLauncher::wait_for_mtime_boundary()?;
    let mut launcher = ProgramLauncher {
        sandbox,
        program: setup.program.path().into(),
        arguments: command.clone(),
        environment: setup.environment.clone(),
        directory: directory.path().into(),
        stdin: stdin.as_ref().map(|path| path.path().into()),
        // This file is made after `started`, so that it shows the same time in every worker.
        stdin_in_memory: standard_input::load(setup)?.map(Rc::new),
        server: setup.spec.server.clone().map(server_commands),
        cpuid: setup
            .conditions
            .as_ref()
            .map(|known| known.cpuid.clone())
            .unwrap_or_default()
            .with_level(setup.spec.cpu),
        shape: VirtualMachineShape {
            cores: setup.spec.cores,
            schedule_seed: setup.conditions.as_ref().and_then(|known| known.schedule_seed).unwrap_or(setup.spec.seed),
        },
        policy: setup.conditions.as_ref().map(|known| known.policy).unwrap_or_default(),
        limits: initial_limits()?,
        started,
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
    // A JVM inspects the files of the user's other JVMs here, which come and go during a campaign.
    if let Ok(Some(user)) = User::from_uid(Uid::effective()) {
        launcher.sandbox.hide(&Path::new("/tmp").join(format!("hsperfdata_{}", user.name)));
    }
    Ok(launcher)
}

/// Repeats `attempt` until the sandbox has a writable overlay wherever the program writes and the host would allow it.
/// Adds those paths to `writable`, and returns the last attempt's results if that ended as the user expects.
pub fn discover_writable_paths<T>(
    launcher: &mut ProgramLauncher,
    writable: &mut Vec<SerializableOsString>,
    setup: &WorkerSetup,
    mut attempt: impl FnMut(&ProgramLauncher) -> Result<(FirstGoldenRun, T)>,
) -> Result<(FirstGoldenRun, T)> {
    for _ in 0..MAX_ROUNDS {
        let (first_run, rest) = attempt(launcher)?;
        if setup.is_stdin_trial && standard_input::was_trial_input_read(launcher)? {
            bail!(StdinTrialResult { is_read: true });
        }
        let added = allow_refused_writes(&mut launcher.sandbox, &first_run.journal)?;
        let has_new_options = sanitizers::disable_leak_check(&mut launcher.environment, &first_run.journal.objects);
        if added.is_empty() && !has_new_options && !keep_hard_links(&mut launcher.sandbox, &first_run) {
            first_run.ensure_server_started()?;
            ensure_exited(first_run.termination, &first_run.files, setup.golden_timeout)?;
            ensure!(!setup.is_stdin_trial, StdinTrialResult { is_read: false });
            first_run.ensure_status(setup.golden_status, &launcher.sandbox)?;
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

/// Has later runs keep the hard links of the real files that a run changed. Returns whether that changes their files.
fn keep_hard_links(sandbox: &mut SandboxFileViewFactory, run: &FirstGoldenRun) -> bool {
    let named = run.journal.modified.iter().flat_map(|path| path.canonicalize());
    // The files in a directory that was renamed are among the changes, and not among the paths of any call.
    let changed: BTreeSet<_> = named.chain(run.files.tree.changes().into_keys()).collect();
    sandbox.keep_hard_links(&changed, run.journal.opened.iter())
}

impl FirstGoldenRun {
    /// Takes the results of a run in timed mode that has ended.
    pub fn of_timed_run(run: &mut TimedModeRun, termination: ProgramTermination) -> Self {
        let journal = run.access_log.take().unwrap_or_default();
        Self { termination, files: run.files.clone(), memory_faults: run.memory_faults.clone(), journal }
    }

    /// Lists the real files that a run with this log has read.
    pub fn input_files(journal: &GoldenSandboxAccessLog, launcher: &ProgramLauncher) -> Vec<SerializableOsString> {
        let inputs = journal.objects.iter().chain(&journal.opened).chain(&launcher.stdin);
        inputs.filter(|path| path.is_file() && !path.starts_with("/sys")).map(SerializableOsString::new).collect()
    }

    /// Fails if the run has a server that did not become ready.
    pub fn ensure_server_started(&self) -> Result<()> {
        self.journal.server_error.clone().map_or(Ok(()), |error| Err(error.into()))
    }

    /// Fails unless the run has the `expected` exit status. Faults in a run that fails anyway would all seem harmless.
    fn ensure_status(&self, expected: Option<u8>, sandbox: &SandboxFileViewFactory) -> Result<()> {
        let (Some(expected), ProgramTermination::Exit(status)) = (expected, self.termination) else { return Ok(()) };
        if status == expected {
            return Ok(());
        }
        let problem = match expected {
            0 => format!(
                "the golden run fails without any fault, with exit {status} (--golden-status {status} expects that)"
            ),
            _ => format!("the golden run ends with exit {status}, and not with the {expected} of --golden-status"),
        };
        let last_words = quote_last_lines(self.files.stderr_tail()?.as_deref());
        let notes = limitations::describe(sandbox, &self.journal);
        bail!("{problem}{last_words}{}", notes.iter().map(|note| format!("\n    {note}")).collect::<String>())
    }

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
        ProgramTermination::Hang(HangReason::Deadlock) => bail!(
            "the golden run deadlocks without any fault; another --seed gives another schedule, and --timed the real one"
        ),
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
        ProgramTermination::Spins => bail!(NeedsPreemption),
    }
}
