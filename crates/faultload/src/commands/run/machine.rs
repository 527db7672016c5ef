//! Reads the `[machine]` table of an experiment file, which describes a campaign on a whole machine.

use super::args::DEFAULT_SEED;
use super::campaign::ExperimentFileCampaignBackend;
use anyhow::Result;
use experiment::{ExperimentFile, ExperimentVariant};
use machine::{MachineCampaignBackend, MachineCampaignSpec};

impl ExperimentFileCampaignBackend for MachineCampaignBackend {
    const PREPARING_MESSAGE: &str = "starting the machine, and making the golden run";

    fn seed_mut(&mut self) -> &mut u64 {
        &mut self.spec.seed
    }
}

/// Reads and validates the campaign of each variant. `seed` takes precedence over the file's seed.
pub fn read_backends(file: &ExperimentFile, seed: Option<u64>) -> Result<Vec<MachineCampaignBackend>> {
    let read = |variant: &ExperimentVariant| {
        let seed = seed.or(variant.seed()).unwrap_or(DEFAULT_SEED);
        let spec = MachineCampaignSpec::read(&file.source, &file.directory, &variant.vars, seed)?;
        Ok(MachineCampaignBackend { spec, name: file.name.clone() })
    };
    file.variants.iter().map(read).collect()
}
