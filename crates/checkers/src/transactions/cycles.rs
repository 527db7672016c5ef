//! Finds a shortest cycle of each class in the dependency graph.
//!
//! Whether a level is broken is decided in linear time, by the components of the paths that it forbids. If one exists,
//! the first search in it finds a cycle. Only the search for further classes and for shorter cycles has a budget, which
//! counts edges, so that the result does not depend on the machine.

use super::graph::{DependencyGraph, GraphEdge, GraphNode};
use super::history::TransactionIndex;
use super::subgraph::{PathComponents, PathFilter, PathRule, PathState, node_of, state_at};
use crate::anomaly::DependencyKind;
use crate::anomaly_kind::{AnomalyKind, DependencyCycleClass};
use crate::level::TransactionOrdering;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, VecDeque};

/// The edges that each of the two passes for one class may look at.
const PASS_BUDGET: usize = 2_000_000;
/// The least and the most edges that the first pass looks at from one start.
const NEARBY_BUDGET: std::ops::RangeInclusive<usize> = 64..=4096;
/// No cycle has fewer transactions.
const MIN_CYCLE_LENGTH: usize = 2;

/// A transaction of a cycle, with its dependency to the next.
#[derive(Clone, Copy)]
pub(super) struct CycleHop {
    pub source: TransactionIndex,
    pub kind: DependencyKind,
    pub assuming: TransactionOrdering,
}

/// The cycles of one class that have been found.
#[derive(Default)]
pub(super) struct FoundCycles {
    pub shortest: Vec<CycleHop>,
    /// The number of cycles that share no transaction.
    pub count: usize,
    counted_transactions: FxHashSet<TransactionIndex>,
}

pub(super) fn find_cycles(graph: &DependencyGraph) -> BTreeMap<AnomalyKind, FoundCycles> {
    use DependencyCycleClass::{G0, G1c, G2Item, GNonadjacent, GSingle};
    use TransactionOrdering::{Process, Realtime};
    let mut search = CycleSearch { graph, found: BTreeMap::new(), visited: FxHashMap::default(), work: 0 };
    // For each ordering, the nodes that are on a cycle under every rule so far. Later searches skip the others.
    let mut candidates = [Realtime, Process, TransactionOrdering::None].map(|it| (it, vec![true; graph.node_count()]));
    for (rule, classes) in [
        (PathRule::Any, &[G2Item][..]),
        (PathRule::NoAdjacentReadWrite, &[GSingle, GNonadjacent]),
        (PathRule::NoReadWrite, &[G1c]),
        (PathRule::OnlyWriteWrite, &[G0]),
    ] {
        let mut all_components: Vec<PathComponents> = Vec::new();
        for (ordering, candidates) in &mut candidates {
            let narrow = |candidates: &mut Vec<bool>, components: &PathComponents| {
                (0..).zip(candidates).for_each(|(node, is_kept)| *is_kept = *is_kept && components.is_on_cycle(node));
            };
            if let Some(wider) = all_components.last() {
                narrow(candidates, wider);
            }
            let components = PathComponents::find(graph, PathFilter { rule, ordering: *ordering }, candidates);
            narrow(candidates, &components);
            if (rule, *ordering) == (PathRule::Any, Realtime) && !candidates.contains(&true) {
                return search.found;
            }
            all_components.push(components);
        }
        for (index, components) in all_components.iter().enumerate().rev() {
            for &class in classes {
                search.search_class(class, components, all_components.get(index + 1));
            }
        }
    }
    search.found
}

/// The edge with which a search starts, and to whose source it must come back.
#[derive(Clone, Copy)]
struct StartingEdge {
    source: GraphNode,
    edge: GraphEdge,
}

/// How far a search from one edge may go.
#[derive(Clone, Copy)]
enum SearchExtent {
    /// It gives up after this many edges. Passing a junction counts as a step, which keeps it near in time.
    Nearby(usize),
    /// It finds a cycle with the fewest transactions, if one has fewer than this.
    ShorterThan(usize),
}

enum SearchEnd {
    Found(Vec<CycleHop>),
    NoCycle,
    GaveUp,
}

struct CycleSearch<'a> {
    graph: &'a DependencyGraph,
    found: BTreeMap<AnomalyKind, FoundCycles>,
    /// The state and the edge by which the current search reached each state.
    visited: FxHashMap<PathState, (PathState, GraphEdge)>,
    /// The number of edges that the current pass has looked at.
    work: usize,
}

impl CycleSearch<'_> {
    /// Searches from each edge that could make a cycle of the class. It skips those that are on a cycle of `plainer`,
    /// which has the same rule and assumes less order.
    fn search_class(&mut self, class: DependencyCycleClass, within: &PathComponents, plainer: Option<&PathComponents>) {
        let (starting_kind, rule) = match class {
            DependencyCycleClass::G0 => (DependencyKind::WriteWrite, PathRule::OnlyWriteWrite),
            DependencyCycleClass::G1c => (DependencyKind::WriteRead, PathRule::NoReadWrite),
            DependencyCycleClass::GSingle => (DependencyKind::ReadWrite, PathRule::NoReadWrite),
            DependencyCycleClass::GNonadjacent => (DependencyKind::ReadWrite, PathRule::NoAdjacentReadWrite),
            DependencyCycleClass::G2Item => (DependencyKind::ReadWrite, PathRule::Any),
        };
        let filter = PathFilter { rule, ..within.filter };
        let kind = AnomalyKind::Cycle(filter.ordering, class);
        let mut starts = Vec::new();
        for source in self.graph.transactions().filter(|&source| within.is_on_cycle(source)) {
            let is_start = |edge: &&GraphEdge| {
                edge.kind == Some(starting_kind)
                    && within.has_edge(source, **edge)
                    && !plainer.is_some_and(|plainer| plainer.has_edge(source, **edge))
            };
            starts.extend(
                self.graph.edges_from(source).iter().filter(is_start).map(|&edge| StartingEdge { source, edge }),
            );
        }

        let nearby = (PASS_BUDGET / starts.len().max(1)).clamp(*NEARBY_BUDGET.start(), *NEARBY_BUDGET.end());
        self.work = 0;
        starts.retain(|&start| {
            let found = self.found.get(&kind);
            let is_counted = found.is_some_and(|found| found.counted_transactions.contains(&start.source));
            if is_counted || found.is_some() && self.work > PASS_BUDGET {
                return true;
            }
            match self.search_from(start, within, filter, SearchExtent::Nearby(nearby)) {
                SearchEnd::Found(cycle) => self.record(cycle) == kind,
                SearchEnd::NoCycle => false,
                SearchEnd::GaveUp => true,
            }
        });

        self.work = 0;
        for start in starts {
            let length = self.found.get(&kind).map_or(usize::MAX, |found| found.shortest.len());
            if length == MIN_CYCLE_LENGTH || self.work > PASS_BUDGET {
                break;
            }
            if let SearchEnd::Found(cycle) = self.search_from(start, within, filter, SearchExtent::ShorterThan(length))
            {
                self.record(cycle);
            }
        }
    }

    /// Searches breadth first for a path back to the start, inside its component.
    fn search_from(
        &mut self,
        start: StartingEdge,
        within: &PathComponents,
        filter: PathFilter,
        extent: SearchExtent,
    ) -> SearchEnd {
        let goal = state_at(start.source);
        let component = within.component_of(goal);
        // The states are those of the components, whose rule may be wider than that of the search.
        let Some(first) = within.filter.follow(goal, start.edge) else { return SearchEnd::NoCycle };
        // Clearing takes as long as the largest search so far was large.
        self.visited.clear();
        self.visited.shrink_to(*NEARBY_BUDGET.end());
        self.visited.insert(first, (goal, start.edge));
        let mut queue = VecDeque::from([(first, 1)]);
        let work_before = self.work;
        while let Some((state, length)) = queue.pop_front() {
            for &edge in self.graph.edges_from(node_of(state)) {
                self.work += 1;
                let length = length + usize::from(edge.kind.is_some());
                match extent {
                    SearchExtent::Nearby(budget) if self.work - work_before > budget => return SearchEnd::GaveUp,
                    SearchExtent::ShorterThan(limit) if length >= limit => continue,
                    _ => {}
                }
                let Some(next) = filter.follow(state, edge).and(within.filter.follow(state, edge)) else { continue };
                if within.component_of(next) != component || self.visited.contains_key(&next) {
                    continue;
                }
                self.visited.insert(next, (state, edge));
                if next == goal {
                    return SearchEnd::Found(self.path_to(goal));
                }
                // Junctions are passed at once, so that the queue stays in the order of the lengths.
                let is_junction = !self.graph.transactions().contains(&edge.target);
                if is_junction && matches!(extent, SearchExtent::ShorterThan(_)) {
                    queue.push_front((next, length));
                } else {
                    queue.push_back((next, length));
                }
            }
        }
        SearchEnd::NoCycle
    }

    /// Traces the closed path that the search has found. If it passes a transaction twice, the part in between is a
    /// cycle that the same rule allows, and that is returned.
    fn path_to(&self, goal: PathState) -> Vec<CycleHop> {
        let mut hops: Vec<CycleHop> = Vec::new();
        let mut positions = FxHashMap::from_iter([(node_of(goal), 0)]);
        let mut state = goal;
        loop {
            let (previous, edge) = self.visited[&state];
            state = previous;
            if let Some(kind) = edge.kind {
                let source = node_of(state);
                hops.push(CycleHop { source, kind, assuming: edge.assuming });
                if let Some(earlier) = positions.insert(source, hops.len()) {
                    hops.drain(..earlier);
                    break;
                }
            }
        }
        hops.reverse();
        hops
    }

    /// Counts a cycle under the class that its edges give it, and returns that.
    fn record(&mut self, mut cycle: Vec<CycleHop>) -> AnomalyKind {
        // A read-write edge beside a write-write or write-read edge would make the cycle look milder than it is.
        for index in 0..cycle.len() {
            let (hop, target) = (cycle[index], cycle[(index + 1) % cycle.len()].source);
            let parallel = self.graph.edges_from(hop.source).iter().filter(|edge| edge.target == target);
            if hop.kind <= DependencyKind::ReadWrite {
                let parallel = parallel.filter_map(|edge| Some((edge.assuming, edge.kind?)));
                let (assuming, kind) = parallel.fold((hop.assuming, hop.kind), Ord::min);
                cycle[index] = CycleHop { kind, assuming, ..hop };
            }
        }
        let kind = classify(&cycle);
        let found = self.found.entry(kind).or_default();
        if !cycle.iter().any(|hop| found.counted_transactions.contains(&hop.source)) {
            found.counted_transactions.extend(cycle.iter().map(|hop| hop.source));
            found.count += 1;
        }
        if found.shortest.is_empty() || cycle.len() < found.shortest.len() {
            found.shortest = cycle;
        }
        kind
    }
}

fn classify(cycle: &[CycleHop]) -> AnomalyKind {
    let is_read_write = |index: usize| cycle[index % cycle.len()].kind == DependencyKind::ReadWrite;
    let class = match (0..cycle.len()).filter(|&index| is_read_write(index)).count() {
        0 if cycle.iter().any(|hop| hop.kind == DependencyKind::WriteRead) => DependencyCycleClass::G1c,
        0 => DependencyCycleClass::G0,
        1 => DependencyCycleClass::GSingle,
        _ if (0..cycle.len()).any(|index| is_read_write(index) && is_read_write(index + 1)) => {
            DependencyCycleClass::G2Item
        }
        _ => DependencyCycleClass::GNonadjacent,
    };
    AnomalyKind::Cycle(cycle.iter().map(|hop| hop.assuming).max().unwrap_or(TransactionOrdering::None), class)
}
