//! The verdict on a history that is checked for anomalies, as text and as JSON.

use super::notes::{file_notes, print_notes};
use crate::commands::{CliExitStatus, print, print_json};
use anyhow::Result;
use checkers::jepsen::{JepsenCheckGap, JepsenFindings, JepsenModel};
use checkers::{Anomaly, AnomalyKind, ConsistencyLevel, HistoryOutcome};
use report::{HistoryAnomalyRow, pluralize};
use serde_json::{Value as Json, json};

pub struct AnomalyVerdict {
    findings: JepsenFindings,
    model: JepsenModel,
    /// The level that a history of transactions must satisfy. It is `None` for any other history.
    level: Option<ConsistencyLevel>,
    /// The anomalies, starting with the forbidden ones.
    rows: Vec<HistoryAnomalyRow>,
}

impl AnomalyVerdict {
    pub fn new(
        findings: JepsenFindings,
        model: JepsenModel,
        level: Option<ConsistencyLevel>,
        allowed: Vec<AnomalyKind>,
    ) -> Self {
        let has_transactions = matches!(model, JepsenModel::ListAppend | JepsenModel::RwRegister);
        // These are Jepsen's defaults, by which the reads of a set may be stale.
        let default =
            if has_transactions { ConsistencyLevel::StrictSerializable } else { ConsistencyLevel::Serializable };
        let level = level.unwrap_or(default);
        let to_row = |Anomaly { kind, count, example }: &Anomaly| HistoryAnomalyRow {
            workload: None,
            name: kind.to_string(),
            count: *count as u64,
            forbidden: kind.is_forbidden_by(level) && !allowed.contains(kind),
            example: example.clone(),
        };
        let mut rows: Vec<_> = findings.anomalies.iter().map(to_row).collect();
        rows.sort_by_key(|row| !row.forbidden);
        Self { findings, model, level: has_transactions.then_some(level), rows }
    }

    /// Whether the history is valid, or `None` if it does not show that.
    fn is_valid(&self) -> Option<bool> {
        match self.findings.gap {
            _ if self.rows.iter().any(|row| row.forbidden) => Some(false),
            Some(JepsenCheckGap::NoTransaction | JepsenCheckGap::UndecidedValues(_)) => None,
            Some(JepsenCheckGap::NoRead | JepsenCheckGap::AddedAfterLastRead(_)) | None => Some(true),
        }
    }

    fn notes(&self) -> Vec<String> {
        let values = |count: usize| pluralize(count as f64, "acknowledged value");
        // A history in which every value is lost has no read that confirms one, either.
        let gap = self.findings.gap.filter(|&gap| gap != JepsenCheckGap::NoRead || self.rows.is_empty());
        let gap = gap.map(|gap| match gap {
            JepsenCheckGap::NoRead => "nothing was read back, so this history says nothing about the data".into(),
            JepsenCheckGap::NoTransaction => "no transaction succeeded".into(),
            JepsenCheckGap::AddedAfterLastRead(count) => format!("{} came too late for the last read", values(count)),
            JepsenCheckGap::UndecidedValues(count) => {
                format!(
                    "{} may or may not be lost; end the history with a read, or by emptying the queue",
                    values(count)
                )
            }
        });
        gap.into_iter().chain(file_notes(&self.findings.source.context)).collect()
    }

    /// The names of the strongest levels that hold, for a history of transactions that has a verdict.
    fn strongest_levels(&self) -> Option<Vec<&'static str>> {
        self.level.and(self.is_valid())?;
        Some(self.findings.anomalies.strongest_levels(true).into_iter().map(ConsistencyLevel::name).collect())
    }

    fn to_text(&self) -> String {
        let source = &self.findings.source;
        let verdict = match self.is_valid() {
            Some(true) => "A valid",
            Some(false) => "Not a valid",
            None => "No verdict on this",
        };
        let level = self.level.map_or(String::new(), |level| format!(" at {level}"));
        let mut text = format!(
            "{verdict} {} history{level}. Operations: {}, unknown: {}, failed: {}.\n",
            self.model.name(),
            source.origins.len(),
            source.count(HistoryOutcome::Unknown),
            source.count(HistoryOutcome::Failed)
        );
        if let Some(levels) = self.strongest_levels() {
            let levels = if levels.is_empty() { "none".into() } else { levels.join(", ") };
            text += &format!("Strongest level that holds: {levels}.\n");
        }
        text.extend(report::anomaly_paragraphs(&self.rows).iter().map(|paragraph| format!("\n{paragraph}")));
        text
    }

    fn to_json(&self) -> Json {
        let source = &self.findings.source;
        json!({
            "model": self.model.name(),
            "valid": self.is_valid(),
            "consistency": self.level,
            "strongest": self.strongest_levels(),
            "operations": source.origins.len(),
            "unknown": source.count(HistoryOutcome::Unknown),
            "failed": source.count(HistoryOutcome::Failed),
            "anomalies": self.rows,
            "notes": self.notes(),
        })
    }

    pub fn print(&self, as_json: bool) -> Result<CliExitStatus> {
        print_notes(&self.notes());
        if as_json {
            print_json(&self.to_json())?;
        } else {
            print(self.to_text())?;
        }
        Ok(match self.is_valid() {
            Some(true) => CliExitStatus::Success,
            Some(false) => CliExitStatus::ExpectationFailed,
            None => CliExitStatus::NoVerdict,
        })
    }
}
