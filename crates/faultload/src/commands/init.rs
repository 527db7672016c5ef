//! `faultload init`, which writes a first experiment file.

use super::output::shell_path;
use super::{CliExitStatus, print};
use anyhow::{Context, Result};
use benchmarks::StandardBenchmark;
use clap::Args;
use clap::builder::PossibleValuesParser;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

/// Writes a standard benchmark to NAME/experiment.toml, or without NAME lists the benchmarks
#[derive(Args)]
pub struct InitArgs {
    /// The standard benchmark to write
    #[arg(value_parser = PossibleValuesParser::new(benchmarks::ALL.map(|benchmark| benchmark.name)))]
    name: Option<String>,
    /// Write a first experiment for this Compose file, to experiment.toml beside it
    #[arg(long, value_name = "FILE", conflicts_with = "name")]
    compose: Option<PathBuf>,
}

fn require_absent(path: &Path) -> Result<()> {
    anyhow::ensure!(!path.exists(), "{} is there already; move it away to get a new one", path.display());
    Ok(())
}

fn write_new_file(path: &Path, text: &str) -> Result<()> {
    let write = || {
        if let Some(directory) = path.parent() {
            fs::create_dir_all(directory)?;
        }
        File::create_new(path)?.write_all(text.as_bytes())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn write_compose_experiment(compose: &Path) -> Result<()> {
    let path = compose.with_file_name("experiment.toml");
    require_absent(&path)?;
    write_new_file(&path, &node::external::scaffold_experiment(compose)?)?;
    let shown = shell_path(&path)?;
    print(format!("Wrote {shown}. Read it, and then:\n  sudo faultload run {shown}\n"))
}

fn list_benchmarks() -> Result<()> {
    print(benchmarks::ALL.map(|benchmark| format!("{:20}{}\n", benchmark.name, benchmark.summary)).concat())
}

/// Writes a benchmark's files to a directory with its name, unless any of them exists already.
fn write_benchmark(benchmark: &StandardBenchmark) -> Result<()> {
    let directory = Path::new(benchmark.name);
    for (name, _) in benchmark.files {
        require_absent(&directory.join(name))?;
    }
    for (name, text) in benchmark.files {
        write_new_file(&directory.join(name), text)?;
    }
    let path = directory.join(benchmarks::EXPERIMENT_FILE_NAME);
    let file = experiment::ExperimentFile::load(&path, &[], experiment::ExperimentPurpose::Run)?;
    let missing = file.missing_packages();
    let install =
        if missing.is_empty() { String::new() } else { format!("sudo apt install {}\n  ", missing.join(" ")) };
    print(format!("Wrote {0}. To run it:\n  {install}faultload run {0}\n", path.display()))
}

impl InitArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let benchmark = benchmarks::ALL.iter().find(|benchmark| Some(benchmark.name) == self.name.as_deref());
        match (&self.compose, benchmark) {
            (Some(compose), _) => write_compose_experiment(compose)?,
            (None, Some(benchmark)) => write_benchmark(benchmark)?,
            (None, None) => list_benchmarks()?,
        }
        Ok(CliExitStatus::Success)
    }
}
