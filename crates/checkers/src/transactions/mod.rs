//! Checks transactions on lists and registers for the anomalies of Adya's "Weak Consistency" (1999).
//!
//! The method is that of Kingsbury and Alvaro's "Elle" (2020). Each key is analysed alone, which gives the anomalies
//! that need no cycle and the dependencies between transactions. The graph of these is then searched for cycles.

mod cycles;
mod explanation;
mod graph;
mod grouping;
mod history;
mod key;
mod lists;
mod registers;
mod subgraph;
#[cfg(test)]
mod tests;

pub use history::{TransactionDataModel, TransactionHistory};

use crate::anomaly::{AnomalyTally, DependencyKind};
use crate::level::TransactionOrdering;
use crate::timed::{HistoryLabels, HistoryOutcome};
use anyhow::{Result, anyhow};
use cycles::CycleHop;
use explanation::TransactionExplainer;
use graph::DependencyGraphBuilder;
use grouping::DenseGroups;
use history::{StepIndex, TransactionIndex};
use key::{KeyAnomaly, KeyFindingsSink, KeySteps, RepeatedWrite};
use rustc_hash::{FxHashMap, FxHashSet};

/// Finds the anomalies of a history, whichever level forbids them. Fails if a value is written to one key twice.
pub fn check_transactions(history: &TransactionHistory, labels: &dyn HistoryLabels) -> Result<AnomalyTally> {
    let explainer = TransactionExplainer { history, labels };
    let analyzer = KeyAnalyzer::new(history);
    let mut findings = HistoryFindings {
        explainer: &explainer,
        graph: DependencyGraphBuilder::new(history),
        anomalies: Default::default(),
    };
    for key in 0..history.keys.len() as u32 {
        analyzer.analyze(key, &mut findings).map_err(|RepeatedWrite(writes)| {
            let [first, second] = writes.map(|write| labels.origin(history.owner(write) as usize));
            anyhow!(
                "two steps {} ({first}; {second}), so a read cannot show which it saw; write each value to a key once",
                explainer.step(writes[0])
            )
        })?;
    }
    let HistoryFindings { mut graph, mut anomalies, .. } = findings;
    graph.add_process_order(history, &analyzer.is_committed);
    graph.add_realtime_order(history, &analyzer.is_committed);
    for (kind, found) in cycles::find_cycles(&graph.build()) {
        anomalies.add(kind, found.count, || explainer.cycle(&analyzer.find_evidence(&found.shortest)));
    }
    Ok(anomalies)
}

/// Analyses the keys of a history one at a time.
struct KeyAnalyzer<'a> {
    history: &'a TransactionHistory,
    steps_by_key: DenseGroups<StepIndex>,
    /// Whether each transaction is known to have taken effect: it succeeded, or it got no answer and a read saw it.
    is_committed: Vec<bool>,
}

impl<'a> KeyAnalyzer<'a> {
    fn new(history: &'a TransactionHistory) -> Self {
        let steps_by_key = DenseGroups::new(history.keys.len(), history.steps.iter().map(|step| step.key).zip(0..));
        let mut is_committed: Vec<_> = history.transactions.iter().map(|it| it.span.is_ok()).collect();
        for (key, index) in history.keys.iter().zip(0..) {
            let steps = steps_by_key.get(index).iter().copied();
            let mut doubtful =
                steps.clone().filter(|&it| history.span_of(it).outcome == HistoryOutcome::Unknown).peekable();
            if doubtful.peek().is_some() {
                let latest =
                    steps.filter(|&step| !history.is_write(step)).filter_map(|read| history.values(read).last());
                let seen: FxHashSet<_> = key.lists.iter().flatten().chain(latest).collect();
                for write in doubtful.filter(|&write| seen.contains(&history.values(write)[0])) {
                    is_committed[history.owner(write) as usize] = true;
                }
            }
        }
        Self { history, steps_by_key, is_committed }
    }

    fn analyze(&self, key: u32, sink: &mut impl KeyFindingsSink) -> Result<(), RepeatedWrite> {
        let key = KeySteps::new(self.history, self.steps_by_key.get(key))?;
        match self.history.model {
            TransactionDataModel::ListAppend => lists::analyze(&key, &self.is_committed, sink),
            TransactionDataModel::Register => registers::analyze(&key, &self.is_committed, sink),
        }
        Ok(())
    }

    /// Finds the two steps behind each dependency of a cycle. The graph does not keep them, to save memory, so the keys
    /// of the cycle's transactions are analysed again.
    fn find_evidence(&self, cycle: &[CycleHop]) -> Vec<(CycleHop, Option<[StepIndex; 2]>)> {
        let mut finder = CycleEvidenceFinder {
            history: self.history,
            hops: cycle.iter().map(|&hop| (hop, None)).collect(),
            positions: cycle.iter().map(|hop| hop.source).zip(0..).collect(),
        };
        let steps = cycle.iter().flat_map(|hop| self.history.transaction(hop.source).steps.clone());
        for key in std::collections::BTreeSet::from_iter(steps.map(|step| self.history.step(step).key)) {
            assert!(self.analyze(key, &mut finder).is_ok(), "the first analysis refuses repeated writes");
        }
        finder.hops
    }
}

/// Collects the anomalies and the dependencies of all keys.
struct HistoryFindings<'a> {
    explainer: &'a TransactionExplainer<'a>,
    graph: DependencyGraphBuilder,
    anomalies: AnomalyTally,
}

impl KeyFindingsSink for HistoryFindings<'_> {
    fn dependencies(
        &mut self,
        kind: DependencyKind,
        assuming: TransactionOrdering,
        before: &[StepIndex],
        after: &[StepIndex],
    ) {
        let owner = |&step: &StepIndex| self.explainer.history.owner(step);
        self.graph.add_dependencies(kind, assuming, before.iter().map(owner), after.iter().map(owner));
    }

    fn anomaly(&mut self, anomaly: KeyAnomaly) {
        self.anomalies.add(anomaly.kind(), 1, || self.explainer.key_anomaly(anomaly));
    }
}

/// Picks the dependencies of one cycle from those of a key.
struct CycleEvidenceFinder<'a> {
    history: &'a TransactionHistory,
    hops: Vec<(CycleHop, Option<[StepIndex; 2]>)>,
    /// The position of each transaction in the cycle.
    positions: FxHashMap<TransactionIndex, usize>,
}

impl KeyFindingsSink for CycleEvidenceFinder<'_> {
    fn dependencies(
        &mut self,
        kind: DependencyKind,
        assuming: TransactionOrdering,
        before: &[StepIndex],
        after: &[StepIndex],
    ) {
        for &first in before {
            let Some(&position) = self.positions.get(&self.history.owner(first)) else { continue };
            let target = self.hops[(position + 1) % self.hops.len()].0.source;
            let (hop, steps) = &mut self.hops[position];
            if steps.is_none() && (hop.kind, hop.assuming) == (kind, assuming) {
                *steps = after.iter().find(|&&step| self.history.owner(step) == target).map(|&second| [first, second]);
            }
        }
    }
}
