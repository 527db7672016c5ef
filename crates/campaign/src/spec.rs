//! What the user asks of a campaign. Two campaigns with the same spec, program and inputs have the same rows.

use crate::{ModelName, Text};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// At a thousand a second these take more than a day.
const MOST_FAULTS: u64 = 100_000_000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub command: Vec<Text>,
    pub directory: Text,
    pub stdin: Option<Text>,
    pub models: Vec<ModelName>,
    pub faults: u64,
    pub seed: u64,
    /// Functions and objects to which faults are kept; everywhere if empty.
    pub scope: Vec<String>,
    /// Where `mem` faults land; stack, heap and static data if empty.
    pub regions: Vec<String>,
    /// Whether `reg` faults may hit the program counter.
    pub program_counter: bool,
    pub judging: Judging,
    /// From the fault on, in place of the budget in instructions.
    pub timeout: Option<Duration>,
    pub shortcuts: bool,
    /// Counts by single steps, as a check on the instruction clock.
    pub single_step: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Judging {
    pub ignore: Vec<String>,
    pub masks: Vec<String>,
    pub tolerance: Option<f64>,
    pub check: Option<String>,
}

impl Spec {
    /// Finds what is wrong without running anything.
    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(
            (1..=MOST_FAULTS).contains(&self.faults),
            "a campaign has 1 to {MOST_FAULTS} faults, not {}",
            self.faults
        );
        let has = |model| self.models.contains(&model);
        ensure!(self.regions.is_empty() || has(ModelName::Mem), "--region says where mem faults land; add --model mem");
        ensure!(!self.program_counter || has(ModelName::Reg), "--pc is for reg faults; add --model reg");
        ensure!(self.timeout != Some(Duration::ZERO), "--timeout must be longer than 0s");
        crate::verdict::Comparison::new(&self.judging, self.directory.path()).map(drop)
    }

    /// The command as a shell would take it.
    pub(crate) fn command_line(&self) -> String {
        let words: Vec<_> = self.command.iter().map(|word| word.to_string_lossy()).collect();
        shlex::try_join(words.iter().map(|word| &**word)).unwrap_or_else(|_| words.join(" "))
    }
}
