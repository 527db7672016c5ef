//! The paths of the dependency graph that one consistency level cares about, and their strongly connected components.

use super::graph::{DependencyGraph, GraphEdge, GraphNode};
use crate::anomaly::DependencyKind;
use crate::level::TransactionOrdering;

/// Which dependencies a path may have. Each rule allows fewer paths than the one before it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PathRule {
    /// Any. Serializability forbids all cycles.
    Any,
    /// No two read-write edges in a row. Snapshot isolation forbids exactly these cycles (Cerone and Gotsman, 2016).
    NoAdjacentReadWrite,
    NoReadWrite,
    OnlyWriteWrite,
}

/// A node of the graph, and in its lowest bit whether the path may not go on with a read-write edge.
pub(super) type PathState = u32;

pub(super) fn state_at(node: GraphNode) -> PathState {
    node << 1
}

pub(super) fn node_of(state: PathState) -> GraphNode {
    state >> 1
}

/// The edges that a search may follow.
#[derive(Clone, Copy)]
pub(super) struct PathFilter {
    pub rule: PathRule,
    pub ordering: TransactionOrdering,
}

impl PathFilter {
    /// The state after an edge, or `None` if the path may not take it.
    #[inline]
    pub fn follow(self, state: PathState, edge: GraphEdge) -> Option<PathState> {
        let target = state_at(edge.target);
        match (edge.kind, self.rule) {
            _ if edge.assuming > self.ordering => None,
            (None, _) => Some(target | (state & 1)),
            (Some(DependencyKind::ReadWrite), PathRule::NoAdjacentReadWrite) => (state & 1 == 0).then_some(target | 1),
            (Some(DependencyKind::ReadWrite), PathRule::NoReadWrite | PathRule::OnlyWriteWrite)
            | (Some(DependencyKind::WriteRead), PathRule::OnlyWriteWrite) => None,
            _ => Some(target),
        }
    }
}

const UNVISITED: u32 = 0;
/// The label of a state that is on no cycle. Those of components count down from it.
const ACYCLIC: u32 = u32::MAX;

/// The strongly connected components among the paths that a filter allows.
pub(super) struct PathComponents {
    pub filter: PathFilter,
    labels: Vec<u32>,
}

/// A state on the path of the depth-first search.
struct SearchFrame {
    state: PathState,
    next_edge: u32,
    /// The number that the state got when it was first visited.
    number: u32,
}

impl PathComponents {
    /// Finds the components among the nodes that are `candidates`, with Tarjan's algorithm. As in Pearce's variant, one
    /// array has first each state's lowest link and then its label, which is higher than any link.
    pub fn find(graph: &DependencyGraph, filter: PathFilter, candidates: &[bool]) -> Self {
        let mut labels = vec![UNVISITED; 2 * graph.node_count()];
        let (mut path, mut unassigned) = (Vec::new(), Vec::new());
        let (mut visits, mut next_label) = (0, ACYCLIC);
        // A cycle that is reached in the other state is also reached in this one, which allows more.
        for root in graph.transactions().filter(|&node| candidates[node as usize]).map(state_at) {
            let mut entering = (labels[root as usize] == UNVISITED).then_some(root);
            loop {
                if let Some(state) = entering.take() {
                    visits += 1;
                    labels[state as usize] = visits;
                    path.push(SearchFrame { state, next_edge: 0, number: visits });
                }
                let Some(frame) = path.last_mut() else { break };
                let state = frame.state as usize;
                for &edge in &graph.edges_from(node_of(frame.state))[frame.next_edge as usize..] {
                    if let Some(next) = filter.follow(frame.state, edge).filter(|_| candidates[edge.target as usize]) {
                        if labels[next as usize] == UNVISITED {
                            // The edge is looked at again when the search comes back.
                            entering = Some(next);
                            break;
                        }
                        labels[state] = labels[state].min(labels[next as usize]);
                    }
                    frame.next_edge += 1;
                }
                if entering.is_some() {
                    continue;
                }
                let number = frame.number;
                path.pop();
                if labels[state] < number {
                    unassigned.push(state as PathState);
                    continue;
                }
                labels[state] = ACYCLIC;
                while let Some(member) = unassigned.pop_if(|member| labels[*member as usize] >= number) {
                    labels[member as usize] = next_label - 1;
                    labels[state] = next_label - 1;
                }
                next_label = next_label.min(labels[state]);
            }
        }
        Self { filter, labels }
    }

    /// The label of a state's component, or `None` if it is on no cycle.
    #[inline]
    pub fn component_of(&self, state: PathState) -> Option<u32> {
        Some(self.labels[state as usize]).filter(|&label| label != UNVISITED && label != ACYCLIC)
    }

    pub fn is_on_cycle(&self, node: GraphNode) -> bool {
        self.component_of(state_at(node)).or(self.component_of(state_at(node) | 1)).is_some()
    }

    /// Whether an edge is part of a cycle that the filter allows.
    pub fn has_edge(&self, source: GraphNode, edge: GraphEdge) -> bool {
        let (source, component) = (state_at(source), self.component_of(state_at(source)));
        component.is_some() && self.filter.follow(source, edge).is_some_and(|next| self.component_of(next) == component)
    }
}
