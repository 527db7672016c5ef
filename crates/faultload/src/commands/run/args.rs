//! The arguments of `run`, and what the runs of services and of campaigns do with them alike.

use super::super::baseline::BaselineArgs;
use super::super::{print, print_json};
use anyhow::{Context, Result};
use campaign::CampaignShard;
use clap::Args;
use experiment::{ExperimentFile, ExperimentPurpose, ExperimentVariant};
use results::ResultsFile;
use std::path::{Path, PathBuf};

/// The seed of a run for which neither the command line nor the experiment file gives one.
pub const DEFAULT_SEED: u64 = 1;

/// The arguments that name an experiment file, set its variables and select its variants.
#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct ExperimentFileArgs {
    /// An experiment file, or a directory with experiment.toml
    #[arg(value_name = "EXPERIMENT.toml")]
    experiment: PathBuf,
    /// Give a variable this value in every variant; repeatable
    #[arg(long, value_name = "VAR=VALUE", value_parser = parse_assignment)]
    pub set: Vec<(String, String)>,
    /// Use only these variants; * matches any characters
    #[arg(long, value_name = "NAME,…", value_delimiter = ',')]
    variant: Vec<String>,
}

/// Runs a service experiment, or a campaign that is kept in a file
#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub(super) source: ExperimentFileArgs,
    /// The random seed; the same seed gives the same faults [default: the file's, or 1]
    #[arg(long, value_name = "N")]
    pub(super) seed: Option<u64>,
    /// Run each variant N times, with the seed one higher each time; a run that cannot start is counted, and the rest go on
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=10_000))]
    pub(super) repeat: u64,
    /// Inject only shard I of N of a campaign's faults, in one variant; `merge` joins the shards
    #[arg(long, value_name = "I/N")]
    pub(super) shard: Option<CampaignShard>,
    /// The results file [default: a new one in faultload-results/]
    #[arg(long, value_name = "FILE")]
    pub(super) out: Option<PathBuf>,
    /// Replace the results file if it exists
    #[arg(long)]
    pub(super) overwrite: bool,
    #[command(flatten)]
    pub(super) baseline: BaselineArgs,
    /// Accept faults from outside during the run, through an API whose address and token are written to this file
    #[arg(long, value_name = "FILE")]
    pub(super) control: Option<PathBuf>,
    /// Print the summaries as JSON: an object, or with several runs an array of them
    #[arg(long)]
    pub(super) json: bool,
}

fn parse_assignment(text: &str) -> Result<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.trim().into(), value.into())).context("write it as VAR=VALUE")
}

impl ExperimentFileArgs {
    /// Reads the experiment file, and keeps only the selected variants.
    pub fn load(&self, purpose: ExperimentPurpose) -> Result<ExperimentFile> {
        self.select_variants(ExperimentFile::load(&self.experiment, &self.set, purpose)?)
    }

    /// Reads an experiment from `text`, as if that were the content of the named file.
    pub fn load_text(&self, text: &str, purpose: ExperimentPurpose) -> Result<ExperimentFile> {
        self.select_variants(ExperimentFile::from_text(self.experiment.clone(), text, &self.set, purpose)?)
    }

    fn select_variants(&self, mut file: ExperimentFile) -> Result<ExperimentFile> {
        file.retain_variants(&self.variant)?;
        Ok(file)
    }
}

/// One run of one variant of an experiment. With `--repeat`, each variant has several.
pub struct VariantRun<'a> {
    /// The variant's index among the selected variants.
    pub variant_index: usize,
    pub variant: &'a ExperimentVariant,
    /// The run's name in the results file, which is the variant's name with the number of any repetition.
    pub name: String,
    /// The amount that is added to the seed, which is 0 in the first repetition.
    pub seed_offset: u64,
}

impl RunArgs {
    /// Lists the runs in order. Each repetition goes through all the variants before the next one starts.
    pub(super) fn variant_runs<'a>(&self, file: &'a ExperimentFile) -> Vec<VariantRun<'a>> {
        let mut runs = Vec::new();
        for seed_offset in 0..self.repeat {
            let suffix = if self.repeat > 1 { format!("#{}", seed_offset + 1) } else { String::new() };
            for (variant_index, variant) in file.variants.iter().enumerate() {
                runs.push(VariantRun {
                    variant_index,
                    variant,
                    name: format!("{}{suffix}", variant.name),
                    seed_offset,
                });
            }
        }
        runs
    }

    /// Prints a comparison of the runs in a results file, if it has several and the output is not JSON.
    pub(super) fn print_comparison(&self, path: &Path) -> Result<()> {
        let mut files = [ResultsFile::open(path)?];
        if self.json || files[0].variants()?.len() < 2 {
            return Ok(());
        }
        print(report::RunComparison::from_files(&mut files, &[], None)?.text())
    }

    /// Prints the summaries if `--json` was given: one object if a single run was planned, and otherwise an array.
    pub(super) fn print_json(&self, summaries: Vec<serde_json::Value>, planned_runs: usize) -> Result<()> {
        if !self.json {
            return Ok(());
        }
        match &summaries[..] {
            [only] if planned_runs == 1 => print_json(only),
            _ => print_json(&summaries.into()),
        }
    }
}
