//! The options of the models `kill` and `power-loss`, which the `crash` crate implements.

use crate::{CliOptionError, FaultModelName, ProgramCampaignSpec};
use disk::{FileSystem, FileSystemSet};
use serde::{Deserialize, Serialize};

/// The options of the `power-loss` model.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CrashOptions {
    /// The file systems whose states are explored. If it is empty, all are.
    pub file_systems: Vec<FileSystem>,
    /// Whether a result that can be lost after the program has acknowledged it counts as lost data.
    pub demands_durability: bool,
}

impl CrashOptions {
    pub fn is_default(&self) -> bool {
        *self == Self::default()
    }

    pub fn chosen_file_systems(&self) -> FileSystemSet {
        if self.file_systems.is_empty() { FileSystemSet::ALL } else { self.file_systems.iter().copied().collect() }
    }
}

impl ProgramCampaignSpec {
    /// Whether the campaign judges the crash states of one recorded run, instead of injecting faults into many runs.
    pub fn explores_crashes(&self) -> bool {
        self.has_model(FaultModelName::Kill) || self.has_model(FaultModelName::PowerLoss)
    }

    pub(crate) fn validate_crash_options(&self) -> Result<(), CliOptionError> {
        let (comparison, is_crash) = (&self.comparison, self.explores_crashes());
        let lacks_power_loss = !self.has_model(FaultModelName::PowerLoss);
        let needs_power_loss = "needs --model power-loss";
        let needs_state = "applies only to the output of --state with kill and power-loss";
        let has_no_effect = "has no effect with kill and power-loss, which judge the files of one recorded run";
        let refusals = [
            ("--filesystem", lacks_power_loss && !self.crash.file_systems.is_empty(), needs_power_loss),
            ("--durable", lacks_power_loss && self.crash.demands_durability, needs_power_loss),
            (
                "--durable",
                self.crash.demands_durability && comparison.check.is_some(),
                "has no effect with --check; let the command demand the new data if $EXITED is 1",
            ),
            (
                "--model",
                is_crash && self.models.len() > 1,
                "takes kill or power-loss alone; the states of power-loss include those of kill",
            ),
            (
                "--server",
                is_crash && self.server.is_some(),
                "is never crashed; for a server's own files, start it and its client in one `sh -c` command",
            ),
            ("--mask", is_crash && comparison.state.is_none() && !comparison.masks.is_empty(), needs_state),
            ("--tolerance", is_crash && comparison.state.is_none() && comparison.tolerance.is_some(), needs_state),
            ("--output-type", is_crash && !comparison.output_types.is_empty(), has_no_effect),
            ("--persistence", is_crash && self.persistence.is_some(), has_no_effect),
            ("--full-latency", is_crash && self.full_latency, has_no_effect),
            ("--cpu", is_crash && self.cpu.is_some(), has_no_effect),
        ];
        match refusals.into_iter().find(|&(_, is_refused, _)| is_refused) {
            Some((option, _, reason)) => Err(CliOptionError::sentence(option, reason)),
            None => Ok(()),
        }
    }
}
