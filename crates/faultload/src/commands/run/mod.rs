//! The `run` command, which runs the service experiment or the campaign that an experiment file describes.

mod args;
mod campaign;
pub mod machine;
pub mod program;
mod service;

pub use args::{DEFAULT_SEED, ExperimentFileArgs, RunArgs};

use super::CliExitStatus;
use anyhow::{Result, ensure};

impl RunArgs {
    pub fn run(self) -> Result<CliExitStatus> {
        let file = self.source.load(experiment::ExperimentPurpose::Run)?;
        let first_variant = &file.variants[0];
        ensure!(
            first_variant.program().is_some() || (self.baseline.baseline.is_none() && !self.baseline.update_baseline),
            "--baseline is for a campaign on a program, and this file has no [program] table"
        );
        if !first_variant.is_campaign() {
            ensure!(
                self.shard.is_none(),
                "--shard is for a campaign, and this file has a service, whose faults all belong to one run; to share \
                 out the work, give each machine another --variant or --seed"
            );
            return service::run(&self, &file);
        }
        ensure!(self.control.is_none(), "--control is for a service, and this file has a campaign");
        if first_variant.machine().is_some() {
            campaign::run(&self, &file, &machine::read_backends(&file, self.seed)?, &[])
        } else {
            let baselines = program::read_baselines(&file, &self.baseline)?;
            campaign::run(&self, &file, &program::read_backends(&file, self.seed)?, &baselines)
        }
    }
}
