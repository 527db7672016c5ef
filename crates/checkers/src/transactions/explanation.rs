//! Puts the anomalies of transactions into words.

use super::cycles::CycleHop;
use super::history::{StepIndex, TransactionDataModel, TransactionHistory, TransactionIndex};
use super::key::KeyAnomaly;
use crate::anomaly::{AnomalyExample, AnomalyExampleEdge, AnomalyExampleOperation, AnomalyExampleStep, DependencyKind};
use crate::level::TransactionOrdering;
use crate::timed::{HistoryLabels, HistoryOutcome, format_list};

/// Of a transaction with more steps than this, only those that the proof rests on are shown.
const MAX_SHOWN_STEPS: usize = 8;

pub(super) struct TransactionExplainer<'a> {
    pub history: &'a TransactionHistory,
    pub labels: &'a dyn HistoryLabels,
}

impl TransactionExplainer<'_> {
    fn is_list(&self) -> bool {
        self.history.model == TransactionDataModel::ListAppend
    }

    fn key(&self, step: StepIndex) -> String {
        format!("key {}", self.labels.scalar(self.history.keys[self.history.step(step).key as usize].name))
    }

    /// What a step wrote or read.
    fn value(&self, step: StepIndex) -> String {
        match self.history.values(step) {
            elements if self.is_list() && !self.history.is_write(step) => format_list(self.labels, elements),
            [] => "nil".into(),
            [value, ..] => self.labels.scalar(*value),
        }
    }

    pub fn step(&self, step: StepIndex) -> String {
        let (key, value) = (self.key(step), self.value(step));
        match (self.history.is_write(step), self.is_list()) {
            (true, true) => format!("append {value} to {key}"),
            (true, false) => format!("write {value} to {key}"),
            (false, _) => format!("read {key} as {value}"),
        }
    }

    fn transaction(&self, index: TransactionIndex, evidence: &[StepIndex]) -> AnomalyExampleOperation {
        let transaction = self.history.transaction(index);
        let is_shown = |step: &StepIndex| transaction.steps.len() <= MAX_SHOWN_STEPS || evidence.contains(step);
        let describe = |step| AnomalyExampleStep { text: self.step(step), is_evidence: evidence.contains(&step) };
        let mut steps: Vec<_> = transaction.steps.clone().filter(is_shown).map(describe).collect();
        if let omitted @ 1.. = transaction.steps.len() - steps.len() {
            steps.push(AnomalyExampleStep { text: format!("and {omitted} other steps"), is_evidence: false });
        }
        let outcome = match transaction.span.outcome {
            HistoryOutcome::Ok => "",
            HistoryOutcome::Failed => ", failed",
            HistoryOutcome::Unknown => ", outcome unknown",
        };
        AnomalyExampleOperation { origin: self.labels.origin(index as usize) + outcome, steps }
    }

    pub fn key_anomaly(&self, anomaly: KeyAnomaly) -> AnomalyExample {
        let evidence = match anomaly {
            KeyAnomaly::GarbageRead { read, .. } | KeyAnomaly::DuplicateElements { read, .. } => vec![read],
            KeyAnomaly::ContradictoryReads { reads, .. } => reads.into(),
            KeyAnomaly::AppendsOutOfOrder { read, appends } => vec![appends[0], appends[1], read],
            KeyAnomaly::AbortedRead { read, write } | KeyAnomaly::FutureRead { read, write } => vec![write, read],
            KeyAnomaly::IntermediateRead { read, write, next_write } => vec![write, next_write, read],
            KeyAnomaly::DirtyUpdate { read, failed, committed } => vec![failed, committed, read],
            KeyAnomaly::LostUpdate(updates) => updates.concat(),
            KeyAnomaly::Internal { earlier, read } => vec![earlier, read],
        };
        let mut transactions = Vec::new();
        for owner in evidence.iter().map(|&step| self.history.owner(step)) {
            if !transactions.contains(&owner) {
                transactions.push(owner);
            }
        }
        AnomalyExample {
            operations: transactions.iter().map(|&index| self.transaction(index, &evidence)).collect(),
            conclusion: self.conclusion(anomaly, &self.key(evidence[0]), &transactions),
            ..AnomalyExample::default()
        }
    }

    fn conclusion(&self, anomaly: KeyAnomaly, key: &str, transactions: &[TransactionIndex]) -> String {
        let name = |step| {
            format!("T{}", 1 + transactions.iter().take_while(|&&index| index != self.history.owner(step)).count())
        };
        let (value, scalar) = (|step| self.value(step), |number| self.labels.scalar(number));
        match anomaly {
            KeyAnomaly::GarbageRead { value, .. } => format!("No transaction wrote {} to {key}.", scalar(value)),
            KeyAnomaly::DuplicateElements { value, .. } => {
                format!("The read of {key} has {} twice, which was appended once.", scalar(value))
            }
            KeyAnomaly::ContradictoryReads { reads, position } => {
                let [one, other] =
                    reads.map(|read| format!("{} for {}", scalar(self.history.values(read)[position]), name(read)));
                format!("Element {} of {key} is {one} and {other}, although a list only grows.", position + 1)
            }
            KeyAnomaly::AppendsOutOfOrder { read, appends } => {
                let [first, second] = appends.map(value);
                format!(
                    "T1 appended {first} before {second}, but {} saw {second} without {first} before it.",
                    name(read)
                )
            }
            KeyAnomaly::AbortedRead { write, .. } => {
                format!("T1 failed, and yet T2 saw its {} in {key}.", value(write))
            }
            KeyAnomaly::IntermediateRead { write, next_write, .. } => {
                format!(
                    "T2 saw {key} after T1 had written {}, and before it wrote {}.",
                    value(write),
                    value(next_write)
                )
            }
            KeyAnomaly::DirtyUpdate { failed, committed, .. } => {
                format!("T1 failed, and yet T2's {} follows its {} in {key}.", value(committed), value(failed))
            }
            KeyAnomaly::FutureRead { write, .. } => format!("T1 saw {} in {key} before it wrote it.", value(write)),
            KeyAnomaly::LostUpdate([[read, _], _]) => {
                format!("Both read {key} as {} and then changed it, so neither saw the other's write.", value(read))
            }
            KeyAnomaly::Internal { earlier, read } => {
                format!("Its \"{}\" does not follow from its earlier \"{}\".", self.step(read), self.step(earlier))
            }
        }
    }

    /// Describes a cycle. Each hop comes with the two steps that make its dependency, unless that is an order.
    pub fn cycle(&self, hops: &[(CycleHop, Option<[StepIndex; 2]>)]) -> AnomalyExample {
        let mut example = AnomalyExample::default();
        for (index, &(hop, steps)) in hops.iter().enumerate() {
            let incoming = hops[(index + hops.len() - 1) % hops.len()].1;
            let evidence = Vec::from_iter([incoming, steps].into_iter().flatten().flatten());
            example.operations.push(self.transaction(hop.source, &evidence));
            let names = [index, (index + 1) % hops.len()].map(|position| format!("T{}", position + 1));
            example.cycle.push(AnomalyExampleEdge { kind: hop.kind, reason: self.reason(hop, steps, names) });
        }
        example.conclusion = "So T1 would have to come before itself.".into();
        example
    }

    fn reason(&self, hop: CycleHop, steps: Option<[StepIndex; 2]>, [first, second]: [String; 2]) -> String {
        let Some([before, after]) = steps else {
            return match hop.kind {
                DependencyKind::Process => "one process ran them in that order".into(),
                _ => format!("{first} completed before {second} began"),
            };
        };
        let (key, earlier, later) = (self.key(before), self.value(before), self.value(after));
        match (hop.kind, self.is_list()) {
            (DependencyKind::WriteRead, _) => format!("{second} saw {first}'s {earlier} in {key}"),
            (DependencyKind::ReadWrite, true) => format!("{first} read {key} without {second}'s {later}"),
            (DependencyKind::ReadWrite, false) => {
                let basis = match hop.assuming {
                    TransactionOrdering::None => String::new(),
                    TransactionOrdering::Process => format!(", since one process saw {earlier} and then {later}"),
                    TransactionOrdering::Realtime => {
                        format!(", since {later} was written or read after {earlier} had been")
                    }
                };
                format!("{first} read {key} as {earlier}, which is older than {second}'s {later}{basis}")
            }
            _ => format!("{second}'s {later} comes after {first}'s {earlier} in {key}"),
        }
    }
}
