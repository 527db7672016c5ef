//! The baseline for system call faults: one run of `strace` for each fault.

use crate::subjects::SubjectProgram;
use anyhow::{Context, Result, ensure};
use results::ResultsFile;
use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

/// The options for a campaign with the faults that `strace` can inject too. They include the loader's calls, which
/// `strace` cannot leave out.
pub const OPTIONS: [&str; 8] =
    ["--model", "syscall", "-n=1000000", "--calls", "read,write", "--errors", "EIO,ENOSPC,EDQUOT,EINTR", "--loader"];

/// Repeats a campaign's faults with `strace` on one core, and returns the faults per second. The campaign must cover
/// every call. Each fault is a separate run, so a sample of 300 is enough.
pub fn repeat(campaign: &Path, subject: &SubjectProgram, directory: &Path) -> Result<f64> {
    let file = ResultsFile::open(campaign)?;
    ensure!(
        file.query("SELECT 1 FROM about WHERE notes != ''")?.rows.is_empty(),
        "{} makes too many calls",
        subject.name
    );
    // A call that has two rows for one error fails once in one of them, and from then on in the other.
    let faults = file.query(
        "SELECT call, printf('inject=%s:error=%s:when=%d%s', call, kind,
            dense_rank() OVER (PARTITION BY call ORDER BY instruction),
            iif(row_number() OVER (PARTITION BY instruction, kind ORDER BY id) = 2, '+', '')) AS rule
        FROM injections ORDER BY id * 2654435761 % 4294967296 LIMIT 300",
    )?;
    let start = Instant::now();
    for row in 0..faults.rows.len() {
        let [call, rule] = ["call", "rule"].map(|column| faults.text(row, column).unwrap_or_default());
        let mut command = Command::new("taskset");
        command.args([
            "-c",
            "0",
            "strace",
            "-f",
            "--seccomp-bpf",
            "-o",
            "/dev/null",
            "-e",
            &format!("trace={call}"),
            "-e",
            rule,
        ]);
        command.args(&subject.command).current_dir(directory).stdout(File::create(directory.join("output"))?);
        command.stderr(Stdio::null()).status().context("cannot run strace")?;
    }
    Ok(faults.rows.len() as f64 / start.elapsed().as_secs_f64())
}
