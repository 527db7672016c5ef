use super::{Status, print};
use anyhow::{Context, Result};
use clap::Args;
use clap::builder::PossibleValuesParser;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

/// Writes a standard benchmark to NAME/experiment.toml, or lists them
#[derive(Args)]
pub struct Init {
    #[arg(value_parser = PossibleValuesParser::new(benchmarks::ALL.map(|benchmark| benchmark.name)))]
    name: Option<String>,
}

impl Init {
    pub fn run(self) -> Result<Status> {
        let Some(benchmark) = benchmarks::ALL.iter().find(|benchmark| Some(benchmark.name) == self.name.as_deref())
        else {
            let line = |benchmark: benchmarks::Benchmark| format!("{:16}{}\n", benchmark.name, benchmark.summary);
            return print(benchmarks::ALL.map(line).concat()).map(|()| Status::Held);
        };
        let directory = Path::new(benchmark.name);
        if let Some(path) = benchmark.files.iter().map(|(name, _)| directory.join(name)).find(|path| path.exists()) {
            anyhow::bail!("{} is there already; move it away to get a new one", path.display());
        }
        for (name, text) in benchmark.files {
            let path = directory.join(name);
            let write =
                fs::create_dir_all(directory).and_then(|()| File::create_new(&path)?.write_all(text.as_bytes()));
            write.with_context(|| format!("cannot write {}", path.display()))?;
        }
        let path = directory.join(benchmarks::EXPERIMENT);
        let file = testbed::ExperimentFile::load(&path, &[])?;
        let missing = file.missing_packages();
        let install =
            if missing.is_empty() { String::new() } else { format!("sudo apt install {}\n  ", missing.join(" ")) };
        print(format!("Wrote {0}. To run it:\n  {install}faultload run {0}\n", path.display())).map(|()| Status::Held)
    }
}
