//! The counts of a campaign of the model `kill` or `power-loss`, whose rows are states of the program's files.

use anyhow::Result;
use results::{FILE_SYSTEM_NAMES, RecordedFaultModelKind, ResultsFile};
use serde::Deserialize;

/// How many crash states there are on one file system, or in all, by their severity.
#[derive(Deserialize)]
pub struct CrashStateCounts {
    /// The name of the file system, or `all`.
    pub name: String,
    pub states: f64,
    pub high: f64,
    pub medium: f64,
    pub low: f64,
}

/// The states of a campaign that explores crashes. They are enumerated and not drawn at random, so their shares are no
/// probabilities.
pub struct CrashStateSummary {
    pub is_kill: bool,
    /// The counts for each file system that has states, and last those for all together.
    pub counts: Vec<CrashStateCounts>,
}

impl CrashStateSummary {
    /// Returns `None` for a campaign of any other model.
    pub fn read(file: &ResultsFile) -> Result<Option<Self>> {
        let is_kill = match file.optional_row("SELECT model FROM injections LIMIT 1")? {
            Some(RecordedFaultModelKind::Kill) => true,
            Some(RecordedFaultModelKind::PowerLoss) => false,
            _ => return Ok(None),
        };
        let select = |name: &str, condition: &str| {
            format!(
                "SELECT '{name}' AS name, count(*) AS states, total(severity = 'high') AS high,
                    total(severity = 'medium') AS medium, total(severity = 'low') AS low
                FROM injections WHERE {condition}"
            )
        };
        let mut queries =
            FILE_SYSTEM_NAMES.map(|name| select(name, &format!("instr(file_systems, '{name}')"))).to_vec();
        queries.push(select("all", "1"));
        let mut counts: Vec<CrashStateCounts> = file.rows(&queries.join(" UNION ALL "))?;
        counts.retain(|counts| counts.states > 0.0);
        Ok(Some(Self { is_kill, counts }))
    }

    /// The crash in words.
    pub fn event(&self) -> &'static str {
        if self.is_kill { "a kill" } else { "a power loss" }
    }
}
