//! Measures how soon each strategy of `faultload search` finds known bugs, and what the default one shrinks them to.

use crate::tools::tool;
use ::search::{FailureSummary, SearchSummary};
use anyhow::{Context, Result, ensure};
use clap::Args;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

/// The bugs that `raft_store.py` can be given.
const PLANTED_BUGS: [&str; 8] = [
    "late-sync",
    "lonely-leader",
    "torn-tail",
    "late-snapshot-sync",
    "recovery-in-place",
    "install-order",
    "forgotten-truncation",
    "repair-in-place",
];
const STRATEGIES: [&str; 3] = ["guided", "aimed", "random"];
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The options of the part `search`.
#[derive(Args)]
pub struct SearchBenchmarkOptions {
    /// An etcd 3.4.16 for `search`; without one, its bug is left out
    #[arg(long)]
    old_etcd: Option<PathBuf>,
    /// How long each search may take. One that finds nothing counts as having taken this long
    #[arg(long, default_value = "15m", value_parser = humantime::parse_duration)]
    search_time: Duration,
    /// How many seeds `search` tries with each bug and strategy
    #[arg(long, default_value_t = 3)]
    search_seeds: u32,
}

/// A service with a known bug.
struct SearchSubject {
    name: &'static str,
    /// The experiment file, and the options that complete it.
    arguments: Vec<String>,
    /// Whether only lost writes count as the bug. A planted one is the only bug, whatever its symptom.
    wants_lost_writes: bool,
}

/// Writes a standard experiment without its sensors, faults and allowances, and returns the file's path.
fn bare_standard_experiment(name: &str, directory: &Path) -> Result<String> {
    ensure!(tool(directory).args(["init", name]).status()?.success(), "cannot write the experiment {name}");
    let path = directory.join(name).join("experiment.toml");
    let text = std::fs::read_to_string(&path)?;
    let service = text.lines().take_while(|line| !line.starts_with("[sensors") && !line.starts_with("[[faults"));
    let service: Vec<_> = service.filter(|line| !line.starts_with("allow") && !line.starts_with("[variants")).collect();
    std::fs::write(&path, service.join("\n"))?;
    Ok(path.display().to_string())
}

fn subjects(options: &SearchBenchmarkOptions, directory: &Path) -> Result<Vec<SearchSubject>> {
    let own_file = |path: &str| format!("{}/{path}", env!("CARGO_MANIFEST_DIR"));
    let real = |name, arguments| SearchSubject { name, arguments, wants_lost_writes: true };
    let planted = |name| {
        let arguments = vec![own_file("tests/programs/raft_store.toml"), format!("--set=BUG={name}")];
        SearchSubject { name, arguments, wants_lost_writes: false }
    };
    let mut subjects = Vec::from(PLANTED_BUGS.map(planted));
    match &options.old_etcd {
        Some(etcd) => {
            let program = format!("--set=ETCD={}", std::path::absolute(etcd)?.display());
            subjects.push(real("etcd 3.4.16", vec![own_file("benches/speed/search/etcd.toml"), program]));
        }
        None => println!("\netcd's lost write is left out, as --old-etcd was not given."),
    }
    for name in ["jetstream", "redis-sentinel"] {
        subjects.push(real(name, vec![bare_standard_experiment(name, directory)?]));
    }
    Ok(subjects)
}

/// Searches until the subject's bug is found, or with `until_shrunk` until it is shrunk. Returns it, unless the time
/// ran out first.
fn search_for_bug(
    subject: &SearchSubject,
    options: &[String],
    until_shrunk: bool,
    directory: &Path,
) -> Result<Option<FailureSummary>> {
    let out = tempfile::tempdir_in(directory)?;
    let mut command = tool(directory);
    command.arg("search").args(&subject.arguments).args(options).arg("--out").arg(out.path());
    let mut search = command.stdout(Stdio::null()).spawn()?;
    let is_wanted =
        |failure: &FailureSummary| !subject.wants_lost_writes || serde_json::json!(failure.symptom) == "lost_writes";
    let wanted_failure = || anyhow::Ok(SearchSummary::read(out.path())?.failures.into_iter().find(is_wanted));
    while search.try_wait()?.is_none() {
        std::thread::sleep(POLL_INTERVAL);
        if wanted_failure().is_ok_and(|found| found.is_some_and(|failure| failure.is_shrunk() || !until_shrunk)) {
            kill(Pid::from_raw(search.id() as i32), Signal::SIGINT)?;
            search.wait()?;
        }
    }
    wanted_failure().with_context(|| format!("the search of {} has failed", subject.name))
}

fn geometric_mean(numbers: &[f64]) -> f64 {
    (numbers.iter().map(|number| number.ln()).sum::<f64>() / numbers.len() as f64).exp()
}

/// Searches each subject whose name contains `job`, and prints a row for it.
pub fn run(options: &SearchBenchmarkOptions, job: Option<&str>, directory: &Path) -> Result<()> {
    let subjects = subjects(options, directory)?;
    let limit_s = options.search_time.as_secs_f64();
    println!("\nSeconds until a search finds a bug, by the geometric mean over {} seeds.\n", options.search_seeds);
    println!(
        "| bug | {} | shrunk to faults | fails again in 20 runs |\n|---|---|---|---|---|---|",
        STRATEGIES.join(" | ")
    );
    let mut means = STRATEGIES.map(|_| Vec::new());
    for subject in subjects.iter().filter(|subject| job.is_none_or(|job| subject.name.contains(job))) {
        let (mut cells, mut sizes, mut rates) = (Vec::new(), Vec::new(), Vec::new());
        for (strategy, means) in STRATEGIES.into_iter().zip(&mut means) {
            let is_default = strategy == STRATEGIES[0];
            let mut times = Vec::new();
            for seed in 1..=options.search_seeds {
                let arguments =
                    [format!("--strategy={strategy}"), format!("--seed={seed}"), format!("--time={limit_s:.0}s")];
                let found = search_for_bug(subject, &arguments, is_default, directory)?;
                times.push(found.as_ref().map(|failure| failure.found_after_s));
                if let Some(failure) = found.filter(|failure| is_default && failure.is_shrunk()) {
                    sizes.push(failure.faults.len().to_string());
                    rates.push(failure.failed_runs.to_string());
                }
            }
            let mean = geometric_mean(&Vec::from_iter(times.iter().map(|time| time.unwrap_or(limit_s))));
            let missed = times.iter().filter(|time| time.is_none()).count();
            cells.push(if missed > 0 { format!("over {mean:.0} ({missed} missed)") } else { format!("{mean:.0}") });
            means.push(mean);
        }
        println!("| {} | {} | {} | {} |", subject.name, cells.join(" | "), sizes.join(", "), rates.join(", "));
    }
    let [guided, aimed, random] = means.map(|means| geometric_mean(&means));
    println!("| geometric mean | {guided:.0} | {aimed:.0} | {random:.0} | | |");
    println!("\nThe guided search takes {:.2} of the time of random schedules.", guided / random);
    Ok(())
}
