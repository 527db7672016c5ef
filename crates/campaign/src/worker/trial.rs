//! The first golden run, which shows what the program needs of the sandbox.

use super::protocol::Setup;
use crate::kernel::{Journal, Limits};
use crate::run::{Ending, Files, Hang, Launcher};
use crate::{Spec, Text};
use anyhow::{Result, anyhow, bail};
use linux::process;
use sandbox::Sandbox;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// How often the golden run may be repeated with more places to write to.
const MOST_ROUNDS: usize = 100;

pub struct Trial {
    pub ending: Ending,
    pub files: Files,
    pub journal: Journal,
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

pub fn generous_limits() -> Result<Limits> {
    Ok(Limits { file_size: process::total_memory()? / 8, memory: u64::MAX })
}

pub fn launcher(sandbox: Sandbox, setup: &Setup) -> Result<Launcher> {
    let Spec { command, directory, stdin, .. } = &setup.spec;
    setup.spec.cpu.map_or(Ok(()), crate::Level::ensure_possible)?;
    let mut launcher = Launcher {
        sandbox,
        program: setup.program.path().into(),
        arguments: command.clone(),
        environment: setup.environment.clone(),
        directory: directory.path().into(),
        stdin: stdin.as_ref().map(|path| path.path().into()),
        cpuid: setup.conditions.as_ref().map(|known| known.cpuid.clone()).unwrap_or_default().at(setup.spec.cpu),
        limits: generous_limits()?,
        started: Launcher::wait_for_fresh_times()?,
    };
    // Names in options are relative to it.
    std::env::set_current_dir(&launcher.directory)
        .map_err(|error| anyhow!("cannot enter {}: {error}", launcher.directory.display()))?;
    for usual in [directory.path(), Path::new("/tmp")] {
        // A program that does need one of these says so by trying to write there.
        let _ = launcher.sandbox.open_up(usual);
    }
    for path in setup.conditions.iter().flat_map(|known| &known.writable) {
        launcher.sandbox.open_up(path.path())?;
    }
    setup.hidden.iter().for_each(|path| launcher.sandbox.hide(path.path()));
    Ok(launcher)
}

/// Runs until the program has had a layer wherever it may really write, and adds the places that it needed to
/// `writable`.
pub fn until_it_can_write<T>(
    launcher: &mut Launcher,
    writable: &mut Vec<Text>,
    time_limit: Duration,
    mut attempt: impl FnMut(&Launcher) -> Result<(Trial, T)>,
) -> Result<(Trial, T)> {
    for _ in 0..MOST_ROUNDS {
        let (trial, rest) = attempt(launcher)?;
        let added = open_up(&mut launcher.sandbox, &trial.journal)?;
        if added.is_empty() {
            return refuse_unless_exited(trial.ending, &trial.files, time_limit).map(|()| (trial, rest));
        }
        writable.extend(added.iter().map(Text::new));
    }
    bail!("the program changes too many files of other users, one after another; run it on copies that you own")
}

fn open_up(sandbox: &mut Sandbox, journal: &Journal) -> Result<Vec<PathBuf>> {
    if let Some(reason) = sandbox.fenced().filter(|_| journal.needs_network) {
        bail!("the program binds a socket, which needs a network of its own, but {reason}");
    }
    let mut added = Vec::new();
    for wanted in journal.refused.iter().chain(&journal.probed) {
        let Some(real) = wanted.ancestors().find(|above| above.canonicalize().is_ok_and(|path| path == *above)) else {
            continue;
        };
        if real.ancestors().take(2).any(|path| sandbox.is_really_writable(path)) {
            match sandbox.open_up(real) {
                Ok(is_new) => added.extend(is_new.then(|| real.into())),
                Err(error) if journal.refused.contains(wanted) => {
                    return Err(error.context(format!("the program writes to {}", wanted.display())));
                }
                Err(_) => {}
            }
        }
    }
    Ok(added)
}

impl Trial {
    /// Far above what the run needed, and rounded so that they come out the same next time. `passing` is the most
    /// that it can have had in files which are gone again.
    pub fn limits(&self, passing: u64, address_space: u64) -> Result<Limits> {
        let files = passing + self.files.tree.used()? + self.files.stdout.metadata()?.len();
        let changes = self.files.tree.changes();
        let largest = changes.values().filter_map(|change| Some(change.after.content()?.metadata().ok()?.len())).max();
        Ok(Limits {
            file_size: (4 * files.max(largest.unwrap_or(0)) + (64 << 20)).next_power_of_two(),
            memory: (4 * address_space + (1 << 30)).next_power_of_two(),
        })
    }
}

pub fn last_line(files: &Files) -> Result<String> {
    let words = files.last_words()?.unwrap_or_default();
    Ok(words.trim_end().lines().next_back().map(|line| format!(", after saying: {line}")).unwrap_or_default())
}

pub fn refuse_unless_exited(ending: Ending, files: &Files, time_limit: Duration) -> Result<()> {
    match ending {
        Ending::Exit(_) => Ok(()),
        Ending::Signal { .. } => bail!("the golden run crashes without any fault: {ending}{}", last_line(files)?),
        Ending::Hang(Hang::Blocked) => {
            bail!("the golden run never ends: it {ending}, as it has no terminal, network or other process")
        }
        Ending::Hang(Hang::Output) => {
            bail!("the golden run never ends, or writes more than an eighth of the machine's memory")
        }
        Ending::Hang(Hang::Memory) => bail!("the golden run never ends, or needs more than half the machine's memory"),
        Ending::Hang(Hang::Processes) => bail!("the golden run has thousands of processes and threads at once"),
        Ending::Hang(_) => bail!(
            "the golden run did not end within {time_limit:?} and half the machine's memory; if it is only slow, raise --golden-timeout"
        ),
        Ending::Unsupported(what) => bail!(NeedsTimedMode(what)),
    }
}
