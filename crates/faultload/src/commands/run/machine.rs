//! A campaign on a whole machine.

use super::super::{CliExitStatus, inject, provenance};
use super::{DEFAULT_SEED, RunArgs, program};
use anyhow::Result;
use experiment::{ExperimentFile, ExperimentVariant};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use machine::{MachineCampaignJob, MachineCampaignSpec, PreparedMachineCampaign};
use results::ResultsFile;
use std::time::Duration;

/// One for each variant.
pub fn read_specs(file: &ExperimentFile, seed: Option<u64>) -> Result<Vec<MachineCampaignSpec>> {
    let read = |variant: &ExperimentVariant| {
        MachineCampaignSpec::read(file, variant, seed.or(variant.seed()).unwrap_or(DEFAULT_SEED))
    };
    file.variants.iter().map(read).collect()
}

pub fn run(command: &RunArgs, file: &ExperimentFile) -> Result<CliExitStatus> {
    let specs = read_specs(file, command.seed)?;
    program::run_variants(command, file, |variant_run, out, is_first| {
        let (mut spec, name, variant) =
            (specs[variant_run.variant_index].clone(), file.name.clone(), variant_run.name.clone());
        spec.seed = spec.seed.wrapping_add(variant_run.seed_offset);
        let job = MachineCampaignJob {
            spec,
            name,
            variant,
            out,
            overwrite: command.overwrite && is_first,
            appends_variant: !is_first,
        };
        let is_experiment = job.out.as_deref().is_some_and(|out| file.is_same_file(out));
        anyhow::ensure!(!is_experiment, "--out: that is the experiment itself; choose another name");
        inject::summarize_campaign(&run_with_progress(&job, file)?, &variant_run.variant.expect, !command.json, true)
    })
}

fn run_with_progress(job: &MachineCampaignJob, source: &ExperimentFile) -> Result<ResultsFile> {
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    bar.set_message("starting the machine, and making the golden run");
    bar.enable_steady_tick(Duration::from_millis(200));
    let prepared = PreparedMachineCampaign::new(job)?;
    prepared.file().record_facts(&job.variant, &provenance::collect_facts(Some(source)))?;
    bar.set_style(ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} faults, about {eta} left")?);
    bar.set_length(prepared.planned());
    bar.set_position(prepared.planned() - prepared.remaining());
    bar.reset_eta();
    prepared.run(|| bar.inc(1))
}
