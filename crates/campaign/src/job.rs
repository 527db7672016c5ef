//! The description of one run of a campaign.

use crate::shard::CampaignShard;
use std::path::PathBuf;

/// A campaign to run, and where its results go.
#[derive(Clone)]
pub struct CampaignRunConfig<Backend> {
    /// The target and the faults to inject into it.
    pub backend: Backend,
    /// The shard to run, or `None` to run the whole campaign.
    pub shard: Option<CampaignShard>,
    /// The results file, or `None` to use a numbered file in the default directory.
    pub out: Option<PathBuf>,
    /// Whether an existing results file is replaced instead of resumed.
    pub overwrite: bool,
    /// Whether the results file already holds earlier variants of the same experiment, which this one is added to.
    pub appends_variant: bool,
    /// The name under which the campaign is stored in the results file.
    pub variant: String,
}
