//! Measures how soon each strategy of `faultload search` finds known bugs, and what the default one shrinks them to.

use crate::tools::tool;
use ::search::{FailureSummary, SearchSummary};
use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::PossibleValuesParser;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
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
/// How often a planted bug's shrunk schedule is run on the store without the bug.
const CONTROL_RUNS: u32 = 3;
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
    /// The strategies that `search` compares. Only the guided one shrinks what it finds
    #[arg(long, value_delimiter = ',', default_values = STRATEGIES, value_parser = PossibleValuesParser::new(STRATEGIES))]
    search_strategies: Vec<String>,
    /// The number of runs at once in each search, so that other work on the machine does not change its pace
    #[arg(long)]
    search_jobs: Option<u32>,
    /// A directory that keeps the searches. Those that it has already are resumed, or only read if they are over
    #[arg(long)]
    search_out: Option<PathBuf>,
}

/// A service with a known bug.
struct SearchSubject {
    name: &'static str,
    /// The experiment file, and the options that complete it.
    arguments: Vec<String>,
    /// A planted bug is the service's only one, whatever its symptom. Of a real service, only lost writes count.
    is_planted: bool,
}

/// What came of one search.
struct SearchResult {
    /// The time and the number of runs until the bug was found, or else those of the whole search.
    seconds: f64,
    runs: f64,
    failure: Option<FailureSummary>,
}

/// Writes a standard experiment without its sensors, faults and allowances, and returns the file's path.
fn bare_standard_experiment(name: &str, directory: &Path) -> Result<String> {
    let path = directory.join(name).join("experiment.toml");
    if !path.exists() {
        ensure!(tool(directory).args(["init", name]).status()?.success(), "cannot write the experiment {name}");
    }
    let text = std::fs::read_to_string(&path)?;
    let service = text.lines().take_while(|line| !line.starts_with("[sensors") && !line.starts_with("[[faults"));
    let service: Vec<_> = service.filter(|line| !line.starts_with("allow") && !line.starts_with("[variants")).collect();
    let bare = path.with_file_name("bare.toml");
    std::fs::write(&bare, service.join("\n"))?;
    Ok(bare.display().to_string())
}

fn subjects(options: &SearchBenchmarkOptions, directory: &Path) -> Result<Vec<SearchSubject>> {
    let own_file = |path: &str| format!("{}/{path}", env!("CARGO_MANIFEST_DIR"));
    let real = |name, arguments| SearchSubject { name, arguments, is_planted: false };
    let planted = |name| {
        let arguments = vec![own_file("tests/programs/raft_store.toml"), format!("--set=BUG={name}")];
        SearchSubject { name, arguments, is_planted: true }
    };
    let mut subjects = Vec::from(PLANTED_BUGS.map(planted));
    match &options.old_etcd {
        Some(etcd) => {
            let program = format!("--set=ETCD={}", std::path::absolute(etcd)?.display());
            subjects.push(real("etcd-3.4.16", vec![own_file("benches/speed/search/etcd.toml"), program]));
        }
        None => println!("\netcd's lost write is left out, as --old-etcd was not given."),
    }
    for name in ["jetstream", "redis-sentinel"] {
        subjects.push(real(name, vec![bare_standard_experiment(name, directory)?]));
    }
    Ok(subjects)
}

/// Searches until the subject's bug is found, or with `until_shrunk` until it is shrunk, or until the time is up.
fn search_for_bug(subject: &SearchSubject, options: &[String], until_shrunk: bool, out: &Path) -> Result<SearchResult> {
    let read = || {
        let summary = SearchSummary::read(out)?;
        let is_wanted =
            |failure: &FailureSummary| subject.is_planted || serde_json::json!(failure.symptom) == "lost_writes";
        let failure = summary.failures.into_iter().find(is_wanted);
        let (seconds, runs) =
            failure.as_ref().map_or((summary.time_s, summary.runs), |found| (found.found_after_s, found.found_in_run));
        anyhow::Ok(SearchResult { seconds, runs: runs as f64, failure })
    };
    let is_over =
        || read().is_ok_and(|result| result.failure.is_some_and(|failure| failure.is_shrunk() || !until_shrunk));
    if !is_over() {
        std::fs::create_dir_all(out)?;
        let mut search = tool(out).arg("search").args(&subject.arguments).args(options).arg("--out=.").spawn()?;
        while search.try_wait()?.is_none() && !is_over() {
            std::thread::sleep(POLL_INTERVAL);
        }
        if search.try_wait()?.is_none() {
            kill(Pid::from_raw(search.id() as i32), Signal::SIGINT)?;
        }
        ensure!(search.wait()?.code() != Some(2), "the search of {} could not run", subject.name);
    }
    read().with_context(|| format!("the search of {} has left no summary", subject.name))
}

/// Whether a failure's schedule passes on the store without its planted bug, which shows that the bug is the cause.
fn passes_without_bug(failure: &FailureSummary, out: &Path) -> Result<bool> {
    let mut run = tool(out);
    run.args(["run", &failure.file_name("toml"), "--set=BUG=", "--out=control.db", "--overwrite"]);
    // The run is inconclusive if only the bug leads to the moment of its last fault.
    Ok(matches!(run.arg(format!("--repeat={CONTROL_RUNS}")).output()?.status.code(), Some(0 | 3)))
}

fn geometric_mean(numbers: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = numbers.len() as f64;
    (numbers.map(f64::ln).sum::<f64>() / count).exp()
}

/// The geometric means of the seconds and of the runs.
fn means(results: &[SearchResult]) -> (f64, f64) {
    let mean = |figure: fn(&SearchResult) -> f64| geometric_mean(results.iter().map(figure));
    (mean(|result| result.seconds), mean(|result| result.runs))
}

fn format_means(results: &[SearchResult]) -> String {
    let (seconds, runs) = means(results);
    match results.iter().filter(|result| result.failure.is_none()).count() {
        0 => format!("{seconds:.0} s, {runs:.0} runs"),
        missed => format!("over {seconds:.0} s, {runs:.0} runs ({missed} missed)"),
    }
}

/// Searches each subject whose name contains `job`, and prints a row for it.
pub fn run(options: &SearchBenchmarkOptions, job: Option<&str>, scratch: &Path) -> Result<()> {
    let directory = std::path::absolute(options.search_out.as_deref().unwrap_or(scratch))?;
    std::fs::create_dir_all(&directory)?;
    let subjects = subjects(options, &directory)?;
    let strategies = &options.search_strategies;
    println!("\nThe time until a search finds a bug, by the geometric mean over {} seeds.\n", options.search_seeds);
    println!("| bug | {} | shrunk to faults | fails again in 20 runs |", strategies.join(" | "));
    println!("|{}", "---|".repeat(strategies.len() + 3));
    let mut by_strategy = BTreeMap::<&str, Vec<SearchResult>>::new();
    let mut unexplained = Vec::new();
    for subject in subjects.iter().filter(|subject| job.is_none_or(|job| subject.name.contains(job))) {
        let (mut cells, mut sizes, mut rates) = (Vec::new(), Vec::new(), Vec::new());
        for strategy in strategies {
            let is_guided = strategy == "guided";
            let mut results = Vec::new();
            for seed in 1..=options.search_seeds {
                let time = humantime::format_duration(options.search_time);
                let mut arguments =
                    vec![format!("--strategy={strategy}"), format!("--seed={seed}"), format!("--time={time}")];
                arguments.extend(options.search_jobs.map(|jobs| format!("--jobs={jobs}")));
                arguments.extend(subject.is_planted.then(|| "--max-failures=1".into()));
                let name = format!("{}-{strategy}-{seed}", subject.name);
                let out = directory.join(&name);
                let result = search_for_bug(subject, &arguments, is_guided, &out)?;
                if let Some(failure) = result.failure.as_ref().filter(|failure| is_guided && failure.is_shrunk()) {
                    sizes.push(failure.faults.len().to_string());
                    rates.push(failure.failed_runs.to_string());
                    if subject.is_planted && !passes_without_bug(failure, &out)? {
                        unexplained.push(name);
                    }
                }
                results.push(result);
            }
            cells.push(format_means(&results));
            by_strategy.entry(strategy).or_default().extend(results);
        }
        println!("| {} | {} | {} | {} |", subject.name, cells.join(" | "), sizes.join(", "), rates.join(", "));
    }
    ensure!(!by_strategy.is_empty(), "no bug's name contains the text of --job");
    let cells = strategies.iter().map(|strategy| format_means(&by_strategy[strategy.as_str()]));
    println!("| geometric mean | {} | | |", Vec::from_iter(cells).join(" | "));
    if let [Some(guided), Some(random)] = ["guided", "random"].map(|name| by_strategy.get(name).map(|all| means(all))) {
        let (time, runs) = (guided.0 / random.0, guided.1 / random.1);
        println!("\nThe guided search takes {time:.2} of the time of random schedules, and {runs:.2} of the runs.");
    }
    ensure!(unexplained.is_empty(), "these schedules fail without their bug too: {}", unexplained.join(", "));
    Ok(())
}
