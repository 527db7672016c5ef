//! The speed of `--model power-loss` on one core, with a checker and without, and its memory on a run that writes much.

use crate::tools::{RESULTS, ResourceUsage, tool};
use anyhow::{Result, ensure};
use results::ResultsFile;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

const CHECKER: &str = "true";
const CHECKER_RUNS: u32 = 1000;
const EDIT: &str = "exec sed -i s/1/x/ text";
const PREPARE: &str = "seq 30000 > text && echo old > large && sqlite3 db 'CREATE TABLE t AS
    WITH RECURSIVE n(a) AS (SELECT 1 UNION ALL SELECT a + 1 FROM n WHERE a < 300) SELECT a, hex(zeroblob(20)) AS b FROM n'";

/// Runs a campaign on a shell command with one worker, and returns its usage and its number of states.
fn explore(options: &[&str], script: &str, directory: &Path) -> Result<(ResourceUsage, f64)> {
    let mut command = tool(directory);
    command.args(["inject", "--model", "power-loss", "-j1", "--overwrite", "--out", RESULTS]);
    let usage = ResourceUsage::of(command.args(options).args(["--", "sh", "-c", script]))?;
    let summary = ResultsFile::open(&directory.join(RESULTS))?.query("SELECT faults FROM summary")?;
    Ok((usage, summary.number(0, "faults").unwrap_or(0.0)))
}

pub fn run(directory: &Path) -> Result<()> {
    let directory = &tempfile::tempdir_in(directory)?;
    let directory = directory.path();
    ensure!(
        Command::new("sh").args(["-c", PREPARE]).current_dir(directory).status()?.success(),
        "cannot make the files"
    );
    for (name, script) in [("sed -i", EDIT), ("sqlite3", "exec sqlite3 db \"UPDATE t SET b = b || 'x'\"")] {
        let (usage, states) = explore(&["-n10000"], script, directory)?;
        println!("{name}: {states} states, {:.0} a second", states / usage.seconds);
    }
    let start = Instant::now();
    for _ in 0..CHECKER_RUNS {
        Command::new("sh").args(["-c", CHECKER]).status()?;
    }
    let checker_ms = 1e3 * start.elapsed().as_secs_f64() / f64::from(CHECKER_RUNS);
    for option in ["--check", "--state"] {
        let (usage, states) = explore(&["-n3000", option, CHECKER], EDIT, directory)?;
        let overhead_ms = 1e3 * usage.seconds / states - checker_ms;
        println!("{option}: {overhead_ms:.2} ms a state, on top of the command's own {checker_ms:.2} ms");
    }
    for megabytes in [10, 100, 1000] {
        let script =
            format!("dd if=/dev/zero of=large.new bs=100K count={} status=none && mv large.new large", 10 * megabytes);
        let (usage, states) = explore(&[], &script, directory)?;
        println!(
            "writing {megabytes} MB: {states} states in {:.1} s, with {:.0} MB of memory",
            usage.seconds, usage.peak_memory
        );
    }
    Ok(())
}
