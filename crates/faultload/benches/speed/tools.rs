//! Times faultload and ZOFI from start to exit, as a user would, and samples their use of resources.

use crate::subjects::SubjectProgram;
use anyhow::{Result, ensure};
use results::ResultsFile;
use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub const RESULTS: &str = "results.db";

/// The measured speed and the outcomes of one fault injection campaign.
pub struct CampaignSpeed {
    pub faults: f64,
    pub per_second: f64,
    /// The percentages of runs that were correct, silent, detected or crashed, and hung, as text.
    pub shares: String,
    /// The fraction of faults that needed a complete run of their own under the translator.
    pub reruns: f64,
    /// The fraction of faults that were silent.
    pub silent: f64,
}

impl CampaignSpeed {
    /// The most faults per native run that are possible if each silent fault has to run the rest of the program, which
    /// is half of it on average. A fault in memory that is seldom touched need not.
    pub fn silent_limit(&self) -> f64 {
        2.0 / self.silent
    }
}

/// Returns the memory in MB of `pid` and its descendants, with each shared page counted once. A process that `count`
/// rejects is left out with all its descendants.
pub fn memory(pid: &str, count: fn(&str) -> bool) -> f64 {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    if !count(pid) {
        return 0.0;
    }
    let size = read("smaps_rollup")
        .lines()
        .find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok());
    size.unwrap_or(0.0) / 1e3
        + read(&format!("task/{pid}/children")).split_whitespace().map(|child| memory(child, count)).sum::<f64>()
}

/// Returns the CPU seconds of faultload's own processes, from `pid` down.
pub fn tool_seconds(pid: &str) -> f64 {
    let read = |file: &str| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
    let ticks = read("stat").split(' ').skip(13).take(2).flat_map(str::parse::<f64>).sum::<f64>();
    let below = || read(&format!("task/{pid}/children")).split_whitespace().map(tool_seconds).sum::<f64>();
    if is_tool(pid) { ticks / 100.0 + below() } else { 0.0 }
}

/// Returns whether a process is running faultload's executable.
pub fn is_tool(pid: &str) -> bool {
    fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| program.ends_with("faultload"))
}

/// Returns a command that runs faultload in `directory`, with its output discarded.
pub fn tool(directory: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_faultload"));
    command.current_dir(directory).stdout(Stdio::null());
    command
}

/// The time and memory that one run of faultload took.
pub struct ResourceUsage {
    /// The wall-clock time.
    pub seconds: f64,
    /// The CPU time of faultload's own processes, as last sampled.
    pub own_seconds: f64,
    /// The most memory that a sample showed, in MB.
    pub peak_memory: f64,
}

impl ResourceUsage {
    /// Runs faultload and measures it, without the programs that it starts.
    pub fn of(command: &mut Command) -> Result<Self> {
        Self::counting(command, is_tool)
    }

    /// Runs faultload and measures it, with the memory of every process that `count` accepts.
    pub fn counting(command: &mut Command, count: fn(&str) -> bool) -> Result<Self> {
        let start = Instant::now();
        let mut own_seconds = 0f64;
        let mut peak_memory = 0f64;
        let mut child = command.spawn()?;
        let pid = child.id().to_string();
        let waiter = std::thread::spawn(move || child.wait().map(|status| (status, start.elapsed().as_secs_f64())));
        while !waiter.is_finished() {
            own_seconds = own_seconds.max(tool_seconds(&pid));
            peak_memory = peak_memory.max(memory(&pid, count));
            std::thread::sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(100)));
        }
        let (status, seconds) = waiter.join().expect("waiting does not panic")?;
        ensure!(status.success(), "{command:?} failed");
        Ok(Self { seconds, own_seconds, peak_memory })
    }
}

/// Runs `faultload inject` on a program, and measures its speed.
pub fn faultload(subject: &SubjectProgram, options: &[&str], directory: &Path) -> Result<CampaignSpeed> {
    campaign(subject, options, directory, &directory.join(RESULTS))
}

/// Does what [`faultload`] does, with the results file at `out`.
pub fn campaign(subject: &SubjectProgram, options: &[&str], directory: &Path, out: &Path) -> Result<CampaignSpeed> {
    let mut command = tool(directory);
    command.args(["inject", "--overwrite", "--out"]).arg(out).args(options).arg("--").args(&subject.command);
    let seconds = ResourceUsage::of(&mut command)?.seconds;
    let table = ResultsFile::open(out)?.query(
        "SELECT faults - not_injected AS injected, silent_rate,
            printf('%.0f / %.0f / %.0f / %.0f', 100 * correct_rate, 100 * silent_rate, 100 * (detected_rate + crash_rate), 100 * hang_rate) AS shares,
            (SELECT total(faults) FROM routes WHERE route IN ('rerun', 'plain')) / faults AS reruns
        FROM summary",
    )?;
    let [injected, reruns, silent] =
        ["injected", "reruns", "silent_rate"].map(|column| table.number(0, column).unwrap_or(0.0));
    Ok(CampaignSpeed {
        faults: injected,
        per_second: injected / seconds,
        shares: table.text(0, "shares").unwrap_or_default().into(),
        reruns,
        silent,
    })
}

/// Runs ZOFI on a program. Returns its faults per second, and its outcomes in the order of [`CampaignSpeed::shares`].
/// ZOFI counts an error exit as corruption.
pub fn zofi(binary: &Path, subject: &SubjectProgram, faults: u32, directory: &Path) -> Result<(f64, String)> {
    let start = Instant::now();
    // ZOFI has no sandbox, so it runs in namespaces in which only a private /var/tmp is writable.
    let confine = r#"for point in $(findmnt -rno TARGET); do mount -o remount,bind,ro "$point" 2>/dev/null; done
        cd "$0" && mount -t tmpfs -o size=1g tmpfs /var/tmp && mount -t proc proc /proc && ulimit -c 0 && ulimit -v 4000000 &&
        setsid -w "$@" >/dev/null 2>&1 && cat /var/tmp/zofi.csv"#;
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--mount", "--pid", "--net", "--fork", "sh", "-c", confine])
        .arg(directory)
        .arg(binary);
    command.args([
        "-stdout-path",
        "/var/tmp/stdout",
        "-stderr-path",
        "/var/tmp/stderr",
        "-out-csv",
        "/var/tmp/zofi.csv",
    ]);
    command.args([
        "-j",
        "1",
        "-no-progress-bar",
        "-test-runs",
        &faults.to_string(),
        "-bin",
        &subject.command[0],
        "-args",
    ]);
    let output = command.args(&subject.command[1..]).output()?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(output.status.success(), "ZOFI failed on {}: {}", subject.name, String::from_utf8_lossy(&output.stderr));
    let table = String::from_utf8_lossy(&output.stdout);
    let [names, values] = [0, 1].map(|line| table.lines().nth(line).unwrap_or_default().split(',').map(str::trim));
    let counts: HashMap<_, f64> =
        names.zip(values).filter_map(|(name, value)| Some((name, value.parse().ok()?))).collect();
    let share = |name| format!("{:.0}", 100.0 * counts.get(name).unwrap_or(&f64::NAN) / f64::from(faults));
    Ok((f64::from(faults) / seconds, ["Masked", "Corrupted", "Exception", "InfExec"].map(share).join(" / ")))
}

pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}
