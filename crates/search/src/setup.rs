//! What the user has asked of a search.

use crate::planning::Strategy;
use crate::schedule::SearchSpace;
use crate::schedule::catalogue::SearchFault;
use crate::trial::{ExperimentTemplate, probe_space};
use anyhow::{Context, Result, ensure};
use experiment::ExperimentFile;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// The options of `faultload search` that do not depend on where it runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct SearchOptions {
    /// The time for finding and shrinking, including any that an earlier command has spent on this search.
    pub time: Duration,
    pub seed: u64,
    /// The faults to use. If there are none, they are those of the file's `[search]`, or else the default ones.
    pub faults: Vec<String>,
    pub strategy: Strategy,
    /// The number of runs at once. By default it is as many as the machine allows.
    pub jobs: Option<usize>,
    /// The number of cores to use, if that is fewer than the machine has.
    pub cores: Option<usize>,
    /// The number of failures after whose shrinking the search ends.
    pub max_failures: Option<usize>,
    /// The variables of the command line.
    pub settings: Vec<(String, String)>,
}

/// An experiment that has been checked for a search, with the search's options.
pub struct SearchSetup {
    pub(crate) file: ExperimentFile,
    pub(crate) options: SearchOptions,
    pub(crate) template: ExperimentTemplate,
}

/// Fails if the `[search]` table of a service experiment names a fault that a search does not have.
pub fn validate_table(file: &ExperimentFile) -> Result<()> {
    let names = file.variants[0].outline().config.faults;
    SearchFault::select(&names).map(drop).map_err(|error| file.error_at_key("search/faults", error.to_string()))
}

impl SearchSetup {
    pub fn new(file: ExperimentFile, mut options: SearchOptions) -> Result<Self> {
        let first = &file.variants[0];
        ensure!(
            !first.is_campaign(),
            "a search is for a service, and this file has a campaign; give it to faultload run"
        );
        // Variants that differ only in their faults and expectations are the same service.
        let names = Vec::from_iter(file.variants.iter().map(|variant| variant.name.as_str())).join(", ");
        ensure!(
            file.variants.iter().all(|variant| variant.vars == first.vars),
            "a search is of one variant, and this file has {names}; choose one with --variant"
        );
        let outline = first.outline();
        ensure!(outline.has_check, "nothing would judge the service; add a [workload], or a verify command");
        ensure!(!outline.groups.is_empty(), "no node that starts may be hit; check nodes in [search]");
        validate_table(&file)?;
        SearchFault::select(&options.faults).context("--faults")?;
        if options.faults.is_empty() {
            options.faults = outline.config.faults.to_vec();
        }
        if outline.is_exclusive {
            ensure!(
                options.jobs.is_none_or(|jobs| jobs == 1),
                "-j: runs of this file cannot go side by side, as they would share external nodes, hosts or devices"
            );
            options.jobs = Some(1);
        }
        Ok(Self { template: ExperimentTemplate::new(&file, &options.settings)?, file, options })
    }

    pub fn name(&self) -> &str {
        &self.file.name
    }

    /// Works out which faults can be applied on this machine.
    pub(crate) fn probe_space(&self) -> Result<SearchSpace> {
        probe_space(&self.file, &self.template, &self.options.faults)
    }

    /// A hash of all that must be the same for a search to be resumed. Secrets have no part in it.
    pub(crate) fn identity(&self) -> String {
        let SearchOptions { seed, faults, strategy, .. } = &self.options;
        let text = self.template.base_text();
        let bounds = format!("{:?}", self.file.variants[0].outline().config);
        let parts = serde_json::json!([
            env!("CARGO_PKG_VERSION"),
            self.file.redactor.redact(&text),
            bounds,
            seed,
            faults,
            strategy
        ]);
        blake3::hash(parts.to_string().as_bytes()).to_hex()[..16].to_owned()
    }
}
