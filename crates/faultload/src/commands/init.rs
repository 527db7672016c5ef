use super::{CliExitStatus, print};
use anyhow::{Context, Result};
use clap::Args;
use clap::builder::PossibleValuesParser;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

/// Writes a standard benchmark to NAME/experiment.toml, or lists them
#[derive(Args)]
pub struct InitArgs {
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
        path.parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| File::create_new(path)?.write_all(text.as_bytes()))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

impl InitArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        if let Some(compose) = &self.compose {
            let path = compose.with_file_name("experiment.toml");
            require_absent(&path)?;
            write_new_file(&path, &node::external::scaffold_experiment(compose)?)?;
            let shown = report::escape_control(&shlex::try_quote(&path.to_string_lossy())?);
            return print(format!("Wrote {shown}. Read it, and then:\n  sudo faultload run {shown}\n"))
                .map(|()| CliExitStatus::Success);
        }
        let Some(benchmark) = benchmarks::ALL.iter().find(|benchmark| Some(benchmark.name) == self.name.as_deref())
        else {
            let line =
                |benchmark: benchmarks::StandardBenchmark| format!("{:16}{}\n", benchmark.name, benchmark.summary);
            return print(benchmarks::ALL.map(line).concat()).map(|()| CliExitStatus::Success);
        };
        let directory = Path::new(benchmark.name);
        benchmark.files.iter().try_for_each(|(name, _)| require_absent(&directory.join(name)))?;
        benchmark.files.iter().try_for_each(|(name, text)| write_new_file(&directory.join(name), text))?;
        let path = directory.join(benchmarks::EXPERIMENT_FILE_NAME);
        let file = experiment::ExperimentFile::load(&path, &[])?;
        let missing = file.missing_packages();
        let install =
            if missing.is_empty() { String::new() } else { format!("sudo apt install {}\n  ", missing.join(" ")) };
        print(format!("Wrote {0}. To run it:\n  {install}faultload run {0}\n", path.display()))
            .map(|()| CliExitStatus::Success)
    }
}
