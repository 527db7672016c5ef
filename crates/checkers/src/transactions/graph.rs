//! The graph of dependencies between transactions.
//!
//! Its first nodes are the transactions. The others are junctions, which let many transactions precede many others
//! with few edges: a path from one transaction through junctions to another stands for one dependency, of the kind of
//! its first edge.

use super::grouping::DenseGroups;
use super::history::{TransactionHistory, TransactionIndex};
use crate::anomaly::DependencyKind;
use crate::level::TransactionOrdering;
use rustc_hash::FxHashMap;

/// Up to this many dependencies between two groups of transactions get an edge each.
const MAX_DIRECT_EDGES: usize = 16;

pub(super) type GraphNode = u32;

/// An edge of the graph, without its source.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct GraphEdge {
    pub target: GraphNode,
    /// It is `None` for an edge from a junction, which continues the dependency that led there.
    pub kind: Option<DependencyKind>,
    /// The order that a level must respect for the edge to count.
    pub assuming: TransactionOrdering,
}

impl GraphEdge {
    fn onward(target: GraphNode) -> Self {
        Self { target, kind: None, assuming: TransactionOrdering::None }
    }
}

pub(super) struct DependencyGraph {
    edges: DenseGroups<GraphEdge>,
    transaction_count: u32,
}

impl DependencyGraph {
    pub fn node_count(&self) -> usize {
        self.edges.group_count()
    }

    pub fn transactions(&self) -> std::ops::Range<GraphNode> {
        0..self.transaction_count
    }

    pub fn edges_from(&self, node: GraphNode) -> &[GraphEdge] {
        self.edges.get(node)
    }
}

pub(super) struct DependencyGraphBuilder {
    edges: Vec<(GraphNode, GraphEdge)>,
    transaction_count: u32,
    node_count: u32,
}

impl DependencyGraphBuilder {
    pub fn new(history: &TransactionHistory) -> Self {
        let transaction_count = history.transactions.len() as u32;
        Self { edges: Vec::new(), transaction_count, node_count: transaction_count }
    }

    /// Adds a junction that leads to these nodes.
    fn junction(&mut self, targets: impl IntoIterator<Item = GraphNode>) -> GraphNode {
        let junction = self.node_count;
        self.node_count += 1;
        self.edges.extend(targets.into_iter().map(|target| (junction, GraphEdge::onward(target))));
        junction
    }

    /// For each of the targets, adds a junction that leads to it and to all before it.
    fn junctions_to_prefixes<'a>(&mut self, targets: impl Iterator<Item = &'a GraphNode>) -> Vec<GraphNode> {
        let mut junctions = Vec::new();
        for &target in targets {
            junctions.push(self.junction(junctions.last().copied().into_iter().chain([target])));
        }
        junctions
    }

    /// Makes each of the `sources` precede each of the `targets` other than itself.
    pub fn add_dependencies(
        &mut self,
        kind: DependencyKind,
        assuming: TransactionOrdering,
        sources: impl ExactSizeIterator<Item = TransactionIndex>,
        targets: impl ExactSizeIterator<Item = TransactionIndex> + Clone,
    ) {
        let edge = |target| GraphEdge { target, kind: Some(kind), assuming };
        if sources.len().min(targets.len()) <= 1 || sources.len() * targets.len() <= MAX_DIRECT_EDGES {
            for source in sources {
                let others = targets.clone().filter(|&target| target != source);
                self.edges.extend(others.map(|target| (source, edge(target))));
            }
            return;
        }
        let mut targets = Vec::from_iter(targets);
        targets.sort_unstable();
        targets.dedup();
        let prefixes = self.junctions_to_prefixes(targets.iter());
        let suffixes = self.junctions_to_prefixes(targets.iter().rev());
        for source in sources {
            let below = targets.partition_point(|&target| target < source);
            let above = targets.len() - targets.partition_point(|&target| target <= source);
            let junctions = prefixes[..below].last().into_iter().chain(suffixes[..above].last());
            self.edges.extend(junctions.map(|&junction| (source, edge(junction))));
        }
    }

    /// Makes each transaction that succeeded precede the later ones of its process.
    pub fn add_process_order(&mut self, history: &TransactionHistory, is_committed: &[bool]) {
        let (kind, assuming) = (Some(DependencyKind::Process), TransactionOrdering::Process);
        let mut junctions_to_later = FxHashMap::default();
        for index in (0..self.transaction_count).rev().filter(|&index| is_committed[index as usize]) {
            let transaction = history.transaction(index);
            let Some(process) = transaction.process else { continue };
            let later = junctions_to_later.get(&process).copied();
            if let Some(target) = later.filter(|_| transaction.span.is_ok()) {
                self.edges.push((index, GraphEdge { target, kind, assuming }));
            }
            junctions_to_later.insert(process, self.junction([index].into_iter().chain(later)));
        }
    }

    /// Makes each transaction that succeeded precede all that were invoked after it completed.
    pub fn add_realtime_order(&mut self, history: &TransactionHistory, is_committed: &[bool]) {
        let (kind, assuming) = (Some(DependencyKind::RealTime), TransactionOrdering::Realtime);
        let span = |index| history.transaction(index).span;
        let committed = (0..self.transaction_count).filter(|&index| is_committed[index as usize]);
        let mut invocations: Vec<_> = committed.clone().map(|index| (span(index).invoked, index)).collect();
        let succeeded = committed.filter(|&index| span(index).is_ok());
        let mut completions: Vec<_> = succeeded.map(|index| (span(index).completed, index)).collect();
        invocations.sort_unstable();
        completions.sort_unstable();
        // Going back in time, this junction leads to every transaction that has been taken from `invocations`.
        let mut later = None;
        for (completed, index) in completions.into_iter().rev() {
            let kept = invocations.iter().rposition(|&(invoked, _)| invoked <= completed).map_or(0, |last| last + 1);
            if kept < invocations.len() {
                later = Some(self.junction(invocations.drain(kept..).map(|(_, index)| index).chain(later)));
            }
            self.edges.extend(later.map(|target| (index, GraphEdge { target, kind, assuming })));
        }
    }

    pub fn build(self) -> DependencyGraph {
        let edges = DenseGroups::new(self.node_count as usize, self.edges.iter().copied());
        DependencyGraph { edges, transaction_count: self.transaction_count }
    }
}
