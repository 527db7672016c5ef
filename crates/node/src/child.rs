//! How a forked child reports to its parent: through its stdout, its stderr and its exit status.

use anyhow::{Context, Result, bail};
use linux::memory::{anonymous_file, proc_fd_path};
use linux::process;
use nix::unistd::{self, dup2_stderr, dup2_stdin, dup2_stdout};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::LazyLock;

/// The most bytes that are read of a child's stdout, and of its stderr.
const MAX_OUTPUT_BYTES: u64 = 4 << 20;
/// How many bytes of each of those streams count as its end.
const MAX_TAIL_BYTES: u64 = 2000;
/// The exit status of a child that failed in faultload's own code. The last line of its stderr is the reason.
pub const INTERNAL_ERROR_STATUS: i32 = 125;
/// The stand-in for the exit status of an external node whose manager does not report one.
pub const UNKNOWN_STATUS: i32 = -1;

/// Converts an exit status to the number that a shell would show, which is 128 + N for a death by signal N.
pub fn shell_status(status: ExitStatus) -> i32 {
    status.code().unwrap_or(128 + status.signal().unwrap_or(0))
}

/// Describes a shell's exit status in words, such as `exit 1` or `SIGKILL`.
pub fn describe_status(status: i32) -> String {
    match status {
        UNKNOWN_STATUS => "an unknown status".into(),
        129..=192 => process::signal_name(status - 128),
        _ => format!("exit {status}"),
    }
}

/// The files in memory that collect a child's stdout and stderr.
pub struct CapturedOutput {
    stdout: File,
    stderr: File,
}

impl CapturedOutput {
    pub fn new() -> Result<Self> {
        Ok(Self { stdout: anonymous_file("stdout")?, stderr: anonymous_file("stderr")? })
    }

    /// Returns the descriptors to pass to [`child_main`].
    pub fn streams(&self) -> [BorrowedFd<'_>; 2] {
        [self.stdout.as_fd(), self.stderr.as_fd()]
    }

    /// Returns the end of the child's stdout, followed by the end of its stderr.
    pub fn into_tails(self) -> Result<String> {
        let tails = [read_tail(&self.stdout), read_tail(&self.stderr)].into_iter().collect::<io::Result<Vec<_>>>();
        Ok(tails.context("cannot read its output")?.join("\n").trim().into())
    }

    /// Returns the stdout of a child that succeeded. For one that failed, the error has its status and last line.
    pub fn into_result(self, status: ExitStatus) -> Result<String> {
        let (stdout, stderr) = (read_from_start(&self.stdout)?, read_from_start(&self.stderr)?);
        let last_line = stderr.lines().next_back().or(stdout.lines().next_back());
        match (shell_status(status), last_line) {
            (0, _) => Ok(stdout),
            (INTERNAL_ERROR_STATUS, Some(reason)) => bail!("{reason}"),
            (status, Some(line)) => bail!("{}: {line}", describe_status(status)),
            (status, None) => bail!("{}", describe_status(status)),
        }
    }
}

fn read_from_start(output: &File) -> Result<String> {
    let mut bytes = Vec::new();
    // The file is opened again because the child, and whatever it left running, shares the offset of `output`.
    File::open(proc_fd_path(output))
        .and_then(|file| file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes))
        .context("cannot read its output")?;
    Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
}

fn read_tail(output: &File) -> io::Result<String> {
    let length = output.metadata()?.len();
    let mut bytes = vec![0; length.min(MAX_TAIL_BYTES) as usize];
    output.read_exact_at(&mut bytes, length.saturating_sub(MAX_TAIL_BYTES))?;
    Ok(String::from_utf8_lossy(&bytes).trim().into())
}

/// Returns `/dev/null`, which is opened once and kept, because a fault may remove the device.
pub fn dev_null() -> Result<&'static File> {
    static NULL: LazyLock<io::Result<File>> = LazyLock::new(|| File::open("/dev/null"));
    NULL.as_ref().context("cannot open /dev/null")
}

/// Runs `work` as the whole of a forked child, in a new session, and returns the child's exit status. The text that
/// `work` returns is printed to `stdout`, and its error to `stderr`.
pub fn child_main([stdout, stderr]: [BorrowedFd; 2], work: impl FnOnce() -> Result<String>) -> i32 {
    let run = || -> Result<()> {
        unistd::setsid()?;
        dup2_stdin(dev_null()?)?;
        dup2_stdout(stdout)?;
        dup2_stderr(stderr)?;
        process::close_others_on_exec()?;
        Ok(io::stdout().write_all(format!("{}\n", work()?).as_bytes())?)
    };
    exit_status_of(run())
}

/// Returns the exit status for the outcome of a forked child's work, after printing the error if there is one.
pub fn exit_status_of<T>(outcome: Result<T>) -> i32 {
    let Err(error) = outcome else { return 0 };
    eprintln!("{error:#}");
    INTERNAL_ERROR_STATUS
}
