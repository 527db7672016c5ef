//! Gives the program input that was piped to faultload, and finds out beforehand whether it wants any.

use super::protocol::WorkerSetup;
use anyhow::{Context, Result};
use linux::memory::sealed_file;
use std::fmt;
use std::fs::{File, FileTimes};
use std::time::SystemTime;
use tracer::run::ProgramLauncher;

/// The name under which the program, and the rows, see input that is kept in memory.
const STDIN_NAME: &str = "/dev/stdin";
/// What the program is given in place of the real input while its use of stdin is tested. It is not empty, since some
/// programs do not read a file whose size is 0.
const TRIAL_INPUT: &[u8] = b"\n";

/// The finding of a worker that only tests whether the program reads its standard input. It is passed as an error,
/// because it ends the worker's preparation after the first run.
#[derive(Debug)]
pub struct StdinTrialResult {
    pub is_read: bool,
}

impl fmt::Display for StdinTrialResult {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(if self.is_read { "the program reads its input" } else { "the program ignores its input" })
    }
}

impl std::error::Error for StdinTrialResult {}

/// Returns the file in memory that runs are to read as their standard input, if they need one.
pub fn load(setup: &WorkerSetup) -> Result<Option<File>> {
    if setup.is_stdin_trial {
        let file = sealed_file(STDIN_NAME, TRIAL_INPUT)?;
        file.set_times(FileTimes::new().set_accessed(SystemTime::UNIX_EPOCH))?;
        return Ok(Some(file));
    }
    // The copy of piped input lies among the results files, which the program cannot see.
    let Some(path) = setup.spec.stdin.as_ref().filter(|_| setup.spec.is_stdin_piped) else { return Ok(None) };
    let copy = File::open(path.path())
        .with_context(|| format!("cannot open {}, the copy of the input that was piped", path.display()))?;
    Ok(Some(sealed_file(STDIN_NAME, copy)?))
}

/// Whether any run has read the trial input. Its access time shows every way of reading, such as `mmap` and `splice`,
/// through any descriptor.
pub fn was_trial_input_read(launcher: &ProgramLauncher) -> Result<bool> {
    let file = launcher.stdin_in_memory.as_ref().context("there is no trial input")?;
    Ok(file.metadata()?.accessed()? != SystemTime::UNIX_EPOCH)
}
