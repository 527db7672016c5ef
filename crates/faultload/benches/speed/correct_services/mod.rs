//! Counts the verdicts on services that are known to be correct, under random faults. Any `fail` is a false alarm.

use crate::tools::tool;
use anyhow::{Result, ensure};
use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

/// The name of each service, with the text of its experiment.
const SERVICES: [(&str, &str); 3] = [
    ("etcd", include_str!("etcd.toml")),
    ("postgres", include_str!("postgres.toml")),
    ("redis", include_str!("redis.toml")),
];
/// The variants of each experiment, which take turns from one seed to the next.
const VARIANTS: [&str; 2] = ["set", "register"];

/// Runs each service whose name contains `job` with the seeds from 1 to `seeds`. Prints the verdicts, and all that each
/// run which did not pass has printed.
pub fn run(seeds: usize, job: Option<&str>, directory: &Path) -> Result<()> {
    println!("\nVerdicts on correct services under random kills, pauses and partitions.\n");
    println!("| service | runs | pass | fail | inconclusive | error | seconds a run |\n|---|---|---|---|---|---|---|");
    let mut explanations = Vec::new();
    let mut failures = 0;
    for (name, text) in SERVICES.into_iter().filter(|(name, _)| job.is_none_or(|job| name.contains(job))) {
        let file = format!("{name}.toml");
        std::fs::write(directory.join(&file), text)?;
        let start = Instant::now();
        let mut counts = BTreeMap::<_, usize>::new();
        for (seed, variant) in (1..=seeds).zip(VARIANTS.into_iter().cycle()) {
            let arguments = format!("run {file} --variant {variant} --seed {seed}");
            let mut command = tool(directory);
            command.args(arguments.split(' ')).args(["--overwrite", "--out", "verdicts.db"]);
            let output = command.stdout(Stdio::piped()).output()?;
            *counts.entry(output.status.code()).or_default() += 1;
            if !output.status.success() {
                let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
                explanations.push(format!("`faultload {arguments}` ended with {}:\n\n{printed}", output.status));
            }
        }
        let [pass, fail, inconclusive] = [0, 1, 3].map(|status| counts.get(&Some(status)).copied().unwrap_or(0));
        let (errors, seconds) = (seeds - pass - fail - inconclusive, start.elapsed().as_secs_f64() / seeds as f64);
        println!("| {name} | {seeds} | {pass} | {fail} | {inconclusive} | {errors} | {seconds:.1} |");
        failures += fail;
    }
    for explanation in explanations {
        println!("\n{explanation}");
    }
    ensure!(failures == 0, "{failures} runs of correct services failed");
    Ok(())
}
