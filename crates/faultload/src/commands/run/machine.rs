//! A campaign on a whole machine.

use super::super::{Status, inject, origin};
use super::{DEFAULT_SEED, Run, program};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use machine::{Job, Prepared, Spec};
use results::ResultsFile;
use std::time::Duration;
use testbed::{ExperimentFile, Variant};

/// One for each variant.
pub fn specs(file: &ExperimentFile, seed: Option<u64>) -> Result<Vec<Spec>> {
    let read = |variant: &Variant| Spec::read(file, variant, seed.or(variant.seed()).unwrap_or(DEFAULT_SEED));
    file.variants.iter().map(read).collect()
}

pub fn run(command: &Run, file: &ExperimentFile) -> Result<Status> {
    let specs = specs(file, command.seed)?;
    program::run_rounds(command, file, |round, out, is_first| {
        let (mut spec, name, variant) = (specs[round.index].clone(), file.name.clone(), round.name.clone());
        spec.seed = spec.seed.wrapping_add(round.offset);
        let job = Job { spec, name, variant, out, overwrite: command.overwrite && is_first, joins: !is_first };
        let is_experiment = job.out.as_deref().is_some_and(|out| file.is_at(out));
        anyhow::ensure!(!is_experiment, "--out: that is the experiment itself; choose another name");
        inject::conclude(&with_progress(&job, file)?, &round.variant.expect, !command.json, true)
    })
}

fn with_progress(job: &Job, source: &ExperimentFile) -> Result<ResultsFile> {
    let bar = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
    bar.set_message("starting the machine, and making the golden run");
    bar.enable_steady_tick(Duration::from_millis(200));
    let prepared = Prepared::new(job)?;
    prepared.file().note_facts(&job.variant, &origin::facts(Some(source)))?;
    bar.set_style(ProgressStyle::with_template("{bar:40} {human_pos} of {human_len} faults, about {eta} left")?);
    bar.set_length(prepared.planned());
    bar.set_position(prepared.planned() - prepared.remaining());
    bar.reset_eta();
    prepared.run(|| bar.inc(1))
}
