//! The anomalies that a check finds, each with an example that a reader can verify.

use crate::anomaly_kind::AnomalyKind;
use crate::level::ConsistencyLevel;
use crate::timed::HistoryLabels;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The most operations of an example that its text lists.
const MAX_LISTED_OPERATIONS: usize = 20;

/// All cases of one kind of anomaly in a history.
#[derive(Clone, Debug)]
pub struct Anomaly {
    pub kind: AnomalyKind,
    /// The number of cases. For a cycle, it is the number that were found and that share no transaction.
    pub count: usize,
    pub example: AnomalyExample,
}

/// The operations that prove an anomaly, in words.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AnomalyExample {
    /// What this kind of anomaly is, as a clause.
    pub meaning: String,
    /// The operations, which the sentences call T1, T2 and so on.
    pub operations: Vec<AnomalyExampleOperation>,
    /// For a cycle, the edge from each operation to the next, and from the last to the first. Otherwise it is empty.
    pub cycle: Vec<AnomalyExampleEdge>,
    /// Why the operations cannot be right.
    pub conclusion: String,
}

/// One operation or transaction in the example of an anomaly.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnomalyExampleOperation {
    /// Where the reader can find the operation.
    pub origin: String,
    pub steps: Vec<AnomalyExampleStep>,
}

/// One read or write in the example of an anomaly.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnomalyExampleStep {
    pub text: String,
    /// Whether the proof rests on this step.
    pub is_evidence: bool,
}

/// The reason why one transaction of a cycle must come before the next.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnomalyExampleEdge {
    pub kind: DependencyKind,
    /// The reason, as a clause.
    pub reason: String,
}

/// Why one transaction must come before another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum DependencyKind {
    /// The second wrote a later version of a key than the first.
    WriteWrite,
    /// The second read what the first wrote.
    WriteRead,
    /// The first read an earlier version of a key than the second wrote.
    ReadWrite,
    /// One process ran the first, and then the second.
    Process,
    /// The first completed before the second began.
    RealTime,
}

impl DependencyKind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl AnomalyExample {
    /// Makes an example of operations that have one step each, from their ids and their descriptions.
    pub(crate) fn of_operations(
        labels: &dyn HistoryLabels,
        operations: impl IntoIterator<Item = (usize, String)>,
        conclusion: String,
    ) -> Self {
        let describe = |(id, text)| AnomalyExampleOperation {
            origin: labels.origin(id),
            steps: vec![AnomalyExampleStep { text, is_evidence: true }],
        };
        Self { operations: operations.into_iter().map(describe).collect(), conclusion, ..Self::default() }
    }

    /// A sentence for each edge of the cycle.
    pub fn edge_sentences(&self) -> impl Iterator<Item = String> {
        self.cycle.iter().enumerate().map(|(index, edge)| {
            let next = (index + 1) % self.cycle.len();
            format!("T{} comes before T{}, as {} ({}).", index + 1, next + 1, edge.reason, edge.kind.name())
        })
    }

    /// The example as lines of text. A long cycle is cut short.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (operation, number) in self.operations.iter().zip(1..).take(MAX_LISTED_OPERATIONS) {
            let steps: Vec<_> = operation.steps.iter().map(|step| step.text.as_str()).collect();
            lines.push(format!("T{number} ({}): {}", operation.origin, steps.join(", ")));
        }
        lines.extend(self.edge_sentences().take(MAX_LISTED_OPERATIONS));
        if self.operations.len() > MAX_LISTED_OPERATIONS {
            lines.push(format!("The cycle goes on up to T{}, as its JSON shows.", self.operations.len()));
        }
        lines.push(self.conclusion.clone());
        lines
    }
}

/// The anomalies that have been found in a history, in the order of their kinds.
#[derive(Debug, Default)]
pub struct AnomalyTally(BTreeMap<AnomalyKind, Anomaly>);

impl AnomalyTally {
    /// Counts cases of an anomaly. Only the first of a kind is described.
    pub(crate) fn add(&mut self, kind: AnomalyKind, count: usize, describe: impl FnOnce() -> AnomalyExample) {
        let first = || Anomaly { kind, count: 0, example: AnomalyExample { meaning: kind.meaning(), ..describe() } };
        self.0.entry(kind).or_insert_with(first).count += count;
    }

    /// Adds the anomalies of an independent part of the history.
    pub fn merge(&mut self, other: Self) {
        for Anomaly { kind, count, example } in other.0.into_values() {
            self.add(kind, count, || example);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Anomaly> + Clone {
        self.0.values()
    }

    pub fn satisfies(&self, level: ConsistencyLevel) -> bool {
        !self.0.keys().any(|kind| kind.is_forbidden_by(level))
    }

    /// The levels that hold, and that no other level that holds implies. A history without processes cannot show that
    /// a level of sessions holds.
    pub fn strongest_levels(&self, has_processes: bool) -> Vec<ConsistencyLevel> {
        let holds = |level: &ConsistencyLevel| self.satisfies(*level) && (has_processes || !level.has_sessions());
        let holding: Vec<_> = ConsistencyLevel::ALL.into_iter().rev().filter(holds).collect();
        let is_strongest =
            |level: &ConsistencyLevel| !holding.iter().any(|other| other != level && other.implies(*level));
        holding.iter().copied().filter(is_strongest).collect()
    }

    /// The name and the count of each anomaly, as in `G1a:2 G-single:1`.
    #[cfg(test)]
    pub(crate) fn summary(&self) -> String {
        Vec::from_iter(self.iter().map(|anomaly| format!("{}:{}", anomaly.kind, anomaly.count))).join(" ")
    }
}
