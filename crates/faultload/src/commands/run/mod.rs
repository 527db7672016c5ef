pub mod machine;
pub mod program;
mod service;

use super::CliExitStatus;
use anyhow::{Context, Result, ensure};
use clap::Args;
use experiment::{ExperimentFile, ExperimentVariant};
use results::ResultsFile;
use std::path::{Path, PathBuf};

const DEFAULT_SEED: u64 = 1;

#[derive(Args)]
pub struct ExperimentFileArgs {
    /// An experiment file, or a directory with experiment.toml
    #[arg(value_name = "EXPERIMENT.toml")]
    experiment: PathBuf,
    /// Give a variable this value in every variant; repeatable
    #[arg(long, value_name = "VAR=VALUE", value_parser = parse_assignment)]
    set: Vec<(String, String)>,
    /// Just these variants; * stands for any letters
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    variant: Vec<String>,
}

/// Runs a service experiment, or a campaign that is kept in a file
#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    source: ExperimentFileArgs,
    /// The same seed gives the same faults [default: the file's, or 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Run each variant so often, with the seed one higher each time
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    repeat: u64,
    /// The results file [default: a new one in faultload-results/]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Replace the results file if it exists
    #[arg(long)]
    overwrite: bool,
    /// Take faults from outside while it runs; the address and token of the API are written to this file
    #[arg(long, value_name = "FILE")]
    control: Option<PathBuf>,
    /// Print the summaries as JSON: an object, or with several runs an array of them
    #[arg(long)]
    json: bool,
}

fn parse_assignment(text: &str) -> Result<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.into())).context("write it as VAR=VALUE")
}

impl ExperimentFileArgs {
    pub fn load(&self) -> Result<ExperimentFile> {
        let mut file = ExperimentFile::load(&self.experiment, &self.set)?;
        file.retain_variants(&self.variant).map(|()| file)
    }

    /// As if the file held this.
    pub fn load_text(&self, text: &str) -> Result<ExperimentFile> {
        let mut file = ExperimentFile::from_text(self.experiment.clone(), text, &self.set)?;
        file.retain_variants(&self.variant).map(|()| file)
    }
}

/// One run of one variant.
struct VariantRun<'a> {
    /// Its variant's place in the file.
    variant_index: usize,
    variant: &'a ExperimentVariant,
    /// In the results.
    name: String,
    /// How much higher its seed is than the first round's.
    seed_offset: u64,
}

impl RunArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let file = self.source.load()?;
        let (is_machine, is_program) = (file.variants[0].machine().is_some(), file.variants[0].program().is_some());
        let is_campaign = file.variants[0].is_campaign();
        ensure!(!is_campaign || self.control.is_none(), "--control is for a service, and this file has a campaign");
        if is_machine {
            return machine::run(&self, &file);
        }
        if is_program { program::run(&self, &file) } else { service::run(&self, &file) }
    }

    fn variant_runs<'a>(&self, file: &'a ExperimentFile) -> Vec<VariantRun<'a>> {
        let of_offset = |offset: u64| {
            let suffix = if self.repeat > 1 { format!("#{}", offset + 1) } else { String::new() };
            file.variants.iter().enumerate().map(move |(index, variant)| VariantRun {
                variant_index: index,
                variant,
                name: format!("{}{suffix}", variant.name),
                seed_offset: offset,
            })
        };
        (0..self.repeat).flat_map(of_offset).collect()
    }

    /// Sets the rounds side by side, if there are several.
    fn print_comparison(&self, path: &Path) -> Result<()> {
        let mut file = [ResultsFile::open(path)?];
        if self.json || file[0].variants()?.len() < 2 {
            return Ok(());
        }
        super::print(report::RunComparison::from_files(&mut file, &[], None)?.text())
    }

    fn print_json(&self, mut summaries: Vec<serde_json::Value>, rounds: usize) -> Result<()> {
        match summaries.pop_if(|_| rounds == 1) {
            _ if !self.json => Ok(()),
            Some(only) => super::print_json(&only),
            None => super::print_json(&summaries.into()),
        }
    }
}
