//! Measures how many `reg` faults one worker injects in the time of one native run.

use super::{ConcurrencyOptions, ConcurrentSubject, THREADED, TREES_AND_RUNTIMES, campaign};
use anyhow::Result;
use std::path::Path;

/// Prints a table for the threaded programs and another for the rest, each with its geometric means.
pub fn run(chosen: &[&'static str], faults: u32, options: &ConcurrencyOptions, scratch: &Path) -> Result<()> {
    for (title, group) in [("threads", &THREADED[..]), ("child processes or generated code", &TREES_AND_RUNTIMES[..])] {
        let names: Vec<_> = chosen.iter().filter(|name| group.contains(name)).collect();
        if names.is_empty() {
            continue;
        }
        println!(
            "\nreg, one worker, on programs with {title}.\n\n\
            | program | native CPU time, ms | native elapsed time, ms | faults per native run, by CPU time | by elapsed time \
            | limit that silent faults set | faults/s | shares | reruns |\n|---|---|---|---|---|---|---|---|---|"
        );
        let (mut cpu_logarithms, mut elapsed_logarithms) = (0.0, 0.0);
        for name in &names {
            let subject = ConcurrentSubject::new(name, crate::RUN_TIME, &options.python, scratch)?;
            let native = subject.median_native_run(7)?;
            let (speed, _) = campaign(&subject, &["--model", "reg", "-j", "1", "-n", &faults.to_string()], scratch)?;
            let [by_cpu, by_elapsed] =
                [native.cpu_time, native.elapsed].map(|time| speed.per_second * time.as_secs_f64());
            println!(
                "| {name} | {} | {} | {by_cpu:.2} | {by_elapsed:.2} | {:.1} | {:.1} | {} | {:.1}% |",
                native.cpu_time.as_millis(),
                native.elapsed.as_millis(),
                speed.silent_limit(),
                speed.per_second,
                speed.shares,
                100.0 * speed.reruns
            );
            cpu_logarithms += by_cpu.ln();
            elapsed_logarithms += by_elapsed.ln();
        }
        let [by_cpu, by_elapsed] = [cpu_logarithms, elapsed_logarithms].map(|sum| (sum / names.len() as f64).exp());
        println!("| geometric mean | | | {by_cpu:.2} | {by_elapsed:.2} |");
    }
    Ok(())
}
