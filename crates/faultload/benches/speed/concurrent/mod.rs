//! The speed and the repeatability of campaigns on programs with threads, child processes or generated code.

mod repeatability;
mod speed;
mod subjects;

use crate::tools;
use anyhow::Result;
use clap::Args;
pub use repeatability::run as repeatability;
use results::ResultsFile;
pub use speed::run as speed;
use std::path::Path;
use subjects::{ConcurrentSubject, THREADED, TREES_AND_RUNTIMES};

/// The options of the parts `threads` and `thread-rows`.
#[derive(Args)]
pub struct ConcurrencyOptions {
    /// The Python that `threads` and `thread-rows` run, which needs numpy with OpenBLAS
    #[arg(long, default_value = "/usr/bin/python3")]
    python: String,
    /// How many campaigns `thread-rows` compares with each other
    #[arg(long, default_value_t = 10)]
    campaigns: usize,
    /// How many threads spin during those campaigns [default: one for each core]
    #[arg(long)]
    busy_threads: Option<usize>,
    /// How many faults each of those campaigns has
    #[arg(long, default_value_t = 30)]
    campaign_faults: u32,
    /// How many rows `thread-rows` compares with those of --no-shortcuts
    #[arg(long, default_value_t = 500)]
    plain_faults: u32,
}

/// Returns the names of all the programs.
pub fn names() -> impl Iterator<Item = &'static str> {
    THREADED.into_iter().chain(TREES_AND_RUNTIMES)
}

/// Runs a campaign that shows the program two cores, and opens its results. They are kept in `scratch`, where the
/// program does not look.
fn campaign(
    subject: &ConcurrentSubject,
    options: &[&str],
    scratch: &Path,
) -> Result<(tools::CampaignSpeed, ResultsFile)> {
    let out = scratch.join(tools::RESULTS);
    let speed = tools::campaign(&subject.program, &[&["--cores", "2"], options].concat(), &subject.directory, &out)?;
    Ok((speed, ResultsFile::open(&out)?))
}
