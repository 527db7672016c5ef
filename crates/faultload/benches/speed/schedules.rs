//! Measures the `schedule` model on the programs of SCTBench: how soon each strategy finds their bugs, whether the correct
//! ones pass, and how many schedules run in a second.

use crate::tools::{self, RESULTS};
use anyhow::{Context, Result, ensure};
use clap::Args;
use results::ResultsFile;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Instant;

/// The programs whose bugs do not show in native runs. Each has the mean number of schedules to its first failure in the
/// 20 trials that SURW's authors have published, if they have.
const BUGS: [(&str, Option<f64>); 16] = [
    ("account", Some(5.8)),
    ("bluetooth_driver", Some(70.2)),
    ("carter01", None),
    ("circular_buffer", Some(2.8)),
    ("deadlock01", Some(1.8)),
    ("reorder_3", Some(7.3)),
    ("reorder_4", Some(7.3)),
    ("reorder_5", Some(10.4)),
    ("reorder_10", Some(17.2)),
    ("reorder_20", Some(6.0)),
    ("stack", Some(4.6)),
    ("token_ring", Some(8.2)),
    ("twostage", Some(7.5)),
    ("twostage_100", Some(453.9)),
    ("wronglock", Some(7.5)),
    ("wronglock_3", Some(8.8)),
];
/// The numbers of schedules with which a campaign is tried in turn, until it finds its bug.
const CAMPAIGN_SIZES: [u32; 3] = [25, 200, 1000];
/// The schedules of the campaigns that are timed.
const TIMED_SCHEDULES: u32 = 1000;
const REPLAYS: usize = 20;

/// The options of the parts `races`, `race-speed` and `race-alarms`.
#[derive(Args)]
pub struct ScheduleBenchmarkOptions {
    /// A directory with the executables of SCTBench's concurrent-software-benchmarks, each named as its source file
    #[arg(long)]
    sctbench: Option<PathBuf>,
    /// The strategies that `races` compares
    #[arg(long, value_delimiter = ',', default_value = "mixed,site,pos,surw,pct,random")]
    race_strategies: Vec<String>,
    /// How many seeds `races` tries with each bug and strategy
    #[arg(long, default_value_t = 20)]
    race_seeds: u32,
    /// How many schedules `race-alarms` runs of each correct program
    #[arg(long, default_value_t = 10_000)]
    race_schedules: u32,
}

/// Runs a campaign with one worker, and returns its results and its schedules per second.
fn explore(program: &Path, schedules: u32, options: &[&str], scratch: &Path) -> Result<(ResultsFile, f64)> {
    let mut command = tools::tool(scratch);
    command.args(["inject", "--model", "schedule", "-j", "1", "-n", &schedules.to_string(), "--out", RESULTS]);
    command.arg("--overwrite").args(options).arg("--").arg(program).stdout(Stdio::null());
    let start = Instant::now();
    ensure!(command.status()?.success(), "the campaign on {} has failed", program.display());
    let rate = f64::from(schedules) / start.elapsed().as_secs_f64();
    Ok((ResultsFile::open(&scratch.join(RESULTS))?, rate))
}

fn number(file: &ResultsFile, expression: &str, rows: &str) -> Result<Option<f64>> {
    Ok(file.query(&format!("SELECT {expression} AS number FROM {rows}"))?.number(0, "number"))
}

/// Returns the number of the first schedule with a high finding, if there is one in the largest campaign.
fn first_failure(program: &Path, options: &[&str], scratch: &Path) -> Result<Option<f64>> {
    for schedules in CAMPAIGN_SIZES {
        let (file, _) = explore(program, schedules, options, scratch)?;
        if let Some(id) = number(&file, "min(id)", "findings WHERE severity = 'high'")? {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

fn geometric_mean(numbers: &[f64]) -> f64 {
    (numbers.iter().map(|number| number.ln()).sum::<f64>() / numbers.len() as f64).exp()
}

impl ScheduleBenchmarkOptions {
    fn directory(&self) -> Option<PathBuf> {
        let directory = self.sctbench.as_deref().and_then(|path| path.canonicalize().ok());
        if directory.is_none() {
            println!("\nThe search for races is left out, as --sctbench names no directory.");
        }
        directory
    }

    /// Prints the mean number of schedules to each bug's first failure, for each strategy.
    pub fn compare_strategies(&self, scratch: &Path) -> Result<()> {
        let Some(directory) = self.directory() else { return Ok(()) };
        let strategies = &self.race_strategies;
        let limit = f64::from(CAMPAIGN_SIZES[CAMPAIGN_SIZES.len() - 1]);
        println!(
            "\nSchedules to the first failure, as the mean of {} seeds. A miss counts as {limit}.\n",
            self.race_seeds
        );
        println!(
            "| bug | SURW, published | {} |\n|---|---|{}",
            strategies.join(" | "),
            "---|".repeat(strategies.len())
        );
        let mut means = vec![Vec::new(); strategies.len()];
        for (name, published) in BUGS {
            let mut cells = Vec::new();
            for (strategy, means) in strategies.iter().zip(&mut means) {
                let trial = |seed: u32| {
                    let options = ["--strategy", strategy, "--seed", &seed.to_string()];
                    first_failure(&directory.join(format!("{name}_bad")), &options, scratch)
                };
                let trials = (1..=self.race_seeds).map(trial).collect::<Result<Vec<_>>>()?;
                let mean = trials.iter().map(|first| first.unwrap_or(limit)).sum::<f64>() / trials.len() as f64;
                let missed = trials.iter().filter(|first| first.is_none()).count();
                cells.push(if missed > 0 { format!("{mean:.1} ({missed} missed)") } else { format!("{mean:.1}") });
                means.extend(published.map(|_| mean));
            }
            println!(
                "| {name} | {} | {} |",
                published.map_or(String::new(), |mean| mean.to_string()),
                cells.join(" | ")
            );
        }
        let published = geometric_mean(&Vec::from_iter(BUGS.iter().filter_map(|(_, mean)| *mean)));
        let own: Vec<_> = means.iter().map(|means| format!("{:.1}", geometric_mean(means))).collect();
        println!("| geometric mean of those published | {published:.1} | {} |", own.join(" | "));
        Ok(())
    }

    /// Times a campaign with the default settings on each buggy program, and replays its findings.
    pub fn measure_speed(&self, scratch: &Path) -> Result<()> {
        let Some(directory) = self.directory() else { return Ok(()) };
        println!("\n{TIMED_SCHEDULES} schedules with one worker, from start to exit, including the shrinking.\n");
        println!("| bug | schedules/s | forced switches | equal replays of {REPLAYS} |\n|---|---|---|---|");
        let mut rates = Vec::new();
        for (name, _) in BUGS {
            let (file, rate) = explore(&directory.join(format!("{name}_bad")), TIMED_SCHEDULES, &[], scratch)?;
            let high = "findings WHERE severity = 'high'";
            let switches = number(&file, "max(interleaving ->> 'forced_switches')", high)?;
            let id = number(&file, "min(id)", high)?.with_context(|| format!("the bug of {name} was not found"))?;
            let replay = |_| {
                let mut command = tools::tool(scratch);
                command.args(["replay", RESULTS, &id.to_string(), "--json"]).stdout(Stdio::piped());
                anyhow::Ok(command.output()?.stdout)
            };
            let replays = (0..REPLAYS).map(replay).collect::<Result<Vec<_>>>()?;
            let is_high = serde_json::from_slice::<serde_json::Value>(&replays[0])?["severity"] == "high";
            let equal = replays.iter().filter(|replay| is_high && **replay == replays[0]).count();
            println!("| {name} | {rate:.0} | {} | {equal} |", switches.context("a finding was not shrunk")?);
            rates.push(rate);
        }
        println!("| geometric mean | {:.0} | | |", geometric_mean(&rates));
        Ok(())
    }

    /// Searches each correct program, and fails if any has a high finding.
    pub fn count_false_alarms(&self, scratch: &Path) -> Result<()> {
        let Some(directory) = self.directory() else { return Ok(()) };
        let mut names =
            Vec::from_iter(directory.read_dir()?.flatten().flat_map(|entry| entry.file_name().into_string()));
        names.retain(|name| name.ends_with("_ok") || name.ends_with("_unsat"));
        names.sort();
        println!("\nFindings in {} schedules of each correct program.\n", self.race_schedules);
        println!("| program | high | medium | low | schedules/s |\n|---|---|---|---|---|");
        let mut alarms = 0.0;
        for name in &names {
            let (file, rate) = explore(&directory.join(name), self.race_schedules, &[], scratch)?;
            let count = |severity| number(&file, severity, "summary")?.context("the summary lacks a count");
            let (high, medium, low) = (count("high")?, count("medium")?, count("low")?);
            println!("| {name} | {high} | {medium} | {low} | {rate:.0} |");
            alarms += high;
        }
        ensure!(alarms == 0.0 && !names.is_empty(), "{alarms} high findings in {} correct programs", names.len());
        Ok(())
    }
}
