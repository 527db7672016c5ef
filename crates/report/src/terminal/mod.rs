//! The plain text that commands print at the end of a run.

mod campaign;
mod coverage;
mod injection;
mod service;
mod verdict;

pub use injection::describe_injection;
pub use verdict::{ServiceVerdictText, joint_verdict_text, service_verdict_text};

use anyhow::Result;
use digest::run::{CampaignOrServiceDigest, RunReport};
use results::ResultsFile;

/// Summarises the selected variant of a campaign or a service experiment for a terminal.
pub fn summary_text(file: &ResultsFile) -> Result<String> {
    let run = RunReport::read_selected(file)?;
    let mut sections = match &run.kind {
        CampaignOrServiceDigest::Campaign(campaign) => campaign::sections(file, &run, campaign)?,
        CampaignOrServiceDigest::Service(service) => service::sections(file, &run, service)?,
    };
    sections.retain(|section| !section.is_empty());
    Ok(sections.join("\n"))
}
