//! Chooses a machine for each node. The problem is NP-hard, so this is a local search from several starting points.

use bytesize::ByteSize;
use experiment::remote::{CONTROLLER, PlacementRequirements};
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

const SEARCH_RESTARTS: u64 = 24;
/// The step in which delays are compared, so that noise does not move nodes from one run to the next.
const DELAY_GRANULARITY: Duration = Duration::from_micros(500);

/// The one-way delay between machines, by sender and then by receiver. It is `None` where nothing gets through.
pub type DelayMatrix = Vec<Vec<Option<Duration>>>;

/// The processors and memory that a machine can offer to nodes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct AgentMachineCapacity {
    pub cores: f64,
    /// How many of the machine's cores were idle when its agent started, which guides the placement of nodes.
    pub idle_cores: f64,
    /// The available memory in bytes.
    pub memory: u64,
}

/// The inputs to the choice of a machine for each node.
pub struct NodePlacementInputs<'a> {
    pub requirements: &'a PlacementRequirements,
    pub capacities: BTreeMap<usize, AgentMachineCapacity>,
    pub delays: &'a DelayMatrix,
    /// How many machines to use.
    pub machine_count: usize,
}

/// What the nodes that are placed on one machine need of it, in total.
#[derive(Default)]
struct PlacedNodesResourceDemand {
    nodes: usize,
    cores: f64,
    memory: f64,
}

/// How bad a placement of nodes is. Each field outweighs all that follow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct PlacementCost {
    /// The penalty for what is impossible: an overfull machine, too many machines, or pairs that cannot reach each
    /// other.
    violations: i64,
    /// The number of unused machines, plus the nodes beyond each machine's even share.
    imbalance: i64,
    /// The real delay beyond what the experiment asks for, which no emulation can take away.
    excess_delay: i64,
    /// The penalty for cores that are busy with other work, and for memory that is nearly all taken.
    resource_pressure: i64,
}

/// Why even the best placement of nodes that was found cannot be used.
#[derive(Debug)]
pub enum NodePlacementError {
    InsufficientCapacity {
        machine: usize,
        cores: f64,
        memory: f64,
        capacity: AgentMachineCapacity,
    },
    /// Two machines, given by number, cannot exchange datagrams.
    Unreachable(usize, usize),
    /// The nodes need more machines than may be used; holds the number that may.
    TooManyMachines(usize),
}

impl NodePlacementError {
    /// Describes the error with its fix, given the names of the machines in `[hosts]`.
    pub fn explain(&self, names: &[&str]) -> String {
        let name = |machine: usize| machine.checked_sub(1).map_or("this machine", |index| names[index]);
        match *self {
            Self::InsufficientCapacity { machine, cores, memory, capacity } => format!(
                "the nodes do not fit the hosts: at best {} would need {cores} cores and {}, and it has {} and {}; \
                use more hosts, or lower the nodes' cpu or memory",
                name(machine),
                ByteSize(memory as u64),
                capacity.cores,
                ByteSize(capacity.memory)
            ),
            Self::Unreachable(one, other) => format!(
                "{} cannot reach {} by UDP, with datagrams of 1,600 bytes; open a port and give it as port in [hosts], \
                or correct an address in [hosts.addresses]",
                name(one.min(other)),
                name(one.max(other))
            ),
            Self::TooManyMachines(count) => format!("the nodes need more than the {count} hosts that use allows"),
        }
    }
}

impl NodePlacementInputs<'_> {
    /// Adds up the nodes that a placement puts on each machine.
    fn loads(&self, placement: &[usize]) -> BTreeMap<usize, PlacedNodesResourceDemand> {
        let mut loads = BTreeMap::<_, PlacedNodesResourceDemand>::new();
        for (node, &machine) in self.requirements.nodes.iter().zip(placement) {
            let load = loads.entry(machine).or_default();
            load.nodes += 1;
            load.cores += node.cores;
            load.memory += node.memory;
        }
        loads
    }

    /// Rates a placement, counting only the pairs of hosts that include one of `changed`. A placement lists the nodes'
    /// machines, and then the workload's.
    fn cost(&self, placement: &[usize], changed: &[usize]) -> PlacementCost {
        let loads = self.loads(placement);
        let share = self.requirements.nodes.len().div_ceil(self.machine_count);
        let mut cost = PlacementCost {
            violations: 1000 * loads.len().saturating_sub(self.machine_count) as i64,
            imbalance: self.machine_count.saturating_sub(loads.len()) as i64,
            ..PlacementCost::default()
        };
        for (machine, PlacedNodesResourceDemand { nodes, cores, memory }) in loads {
            let capacity = self.capacities[&machine];
            cost.violations += shortfall_percent(capacity, cores, memory);
            cost.imbalance += nodes.saturating_sub(share) as i64;
            cost.resource_pressure += (4.0 * (cores - capacity.idle_cores).max(0.0)
                + 10.0 * (memory / capacity.memory as f64).powi(2))
            .round() as i64;
        }
        let mut is_counted = vec![false; placement.len()];
        for &one in changed {
            is_counted[one] = true;
            for other in (0..placement.len()).filter(|&other| !is_counted[other]) {
                let Some(real) = self.delays[placement[one]][placement[other]] else {
                    cost.violations += 1000;
                    continue;
                };
                let wanted = [self.requirements.delays[one][other], self.requirements.delays[other][one]];
                cost.excess_delay += wanted
                    .iter()
                    .map(|&delay| (real.saturating_sub(delay).as_nanos() / DELAY_GRANULARITY.as_nanos()) as i64)
                    .sum::<i64>();
            }
        }
        cost
    }

    /// Draws a change to a placement, as pairs of a node and its new machine. One node moves, two nodes swap, or two
    /// machines exchange all their nodes.
    fn random_move(
        &self,
        placement: &[usize],
        free: &[usize],
        machines: &[usize],
        rng: &mut SeededRng,
    ) -> Vec<(usize, usize)> {
        let mut any = |among: &[usize]| among[rng.below(among.len() as u64) as usize];
        let (node, other, to, kind) = (any(free), any(free), any(machines), any(&[0, 1, 2]));
        let from = placement[node];
        match kind {
            _ if from == to => Vec::new(),
            0 => vec![(node, to)],
            1 if node != other => vec![(node, placement[other]), (other, from)],
            _ => {
                let moving = free.iter().filter(|&&node| placement[node] == from || placement[node] == to);
                moving.map(|&node| (node, from + to - placement[node])).collect()
            }
        }
    }

    /// Returns the machine of each host in the layout. If all else is equal, nodes are dealt out to the first machines
    /// in turn.
    pub fn solve(&self) -> Result<Vec<usize>, NodePlacementError> {
        let nodes = &self.requirements.nodes;
        let machines = Vec::from_iter(self.capacities.keys().copied());
        let all = Vec::from_iter(0..nodes.len());
        let free = Vec::from_iter(all.iter().copied().filter(|&node| nodes[node].pinned_machine.is_none()));
        let mut best: Option<(PlacementCost, Vec<usize>)> = None;
        for start in 0..SEARCH_RESTARTS {
            let mut rng = SeededRng::new(0, start);
            let first = if start == 0 { machines.clone() } else { rng.sample(machines.clone(), self.machine_count) };
            let dealt = nodes
                .iter()
                .enumerate()
                .map(|(index, node)| node.pinned_machine.unwrap_or(first[index % self.machine_count]));
            let mut placement: Vec<_> = dealt.chain([CONTROLLER]).take(self.requirements.delays.len()).collect();
            let mut cost = self.cost(&placement, &all);
            let tries = if cost == PlacementCost::default() {
                0
            } else {
                (15 * free.len() * machines.len()).min(1_000_000 / nodes.len())
            };
            for _ in 0..tries {
                let moves = self.random_move(&placement, &free, &machines, &mut rng);
                let mut next = placement.clone();
                for &(node, machine) in &moves {
                    next[node] = machine;
                }
                let changed: Vec<_> = moves.into_iter().map(|(node, _)| node).collect();
                if self.cost(&next, &changed) < self.cost(&placement, &changed) {
                    placement = next;
                }
            }
            cost = self.cost(&placement, &all);
            if best.as_ref().is_none_or(|(least, _)| cost < *least) {
                best = Some((cost, placement));
            }
            if cost == PlacementCost::default() {
                break;
            }
        }
        let placement = best.map(|(_, placement)| placement).unwrap_or_default();
        self.find_violation(&placement).map_or(Ok(placement), Err)
    }

    fn find_violation(&self, placement: &[usize]) -> Option<NodePlacementError> {
        let mut pairs = placement.iter().flat_map(|&one| placement.iter().map(move |&other| (one, other)));
        if let Some((one, other)) = pairs.find(|&(one, other)| self.delays[one][other].is_none()) {
            return Some(NodePlacementError::Unreachable(one, other));
        }
        let loads = self.loads(placement);
        for (&machine, &PlacedNodesResourceDemand { cores, memory, .. }) in &loads {
            let capacity = self.capacities[&machine];
            if shortfall_percent(capacity, cores, memory) > 0 {
                return Some(NodePlacementError::InsufficientCapacity { machine, cores, memory, capacity });
            }
        }
        (loads.len() > self.machine_count).then_some(NodePlacementError::TooManyMachines(self.machine_count))
    }
}

/// Returns by how many percent a machine is too small. Rounding errors are forgiven, so ten nodes of 0.1 fit one core.
fn shortfall_percent(capacity: AgentMachineCapacity, cores: f64, memory: f64) -> i64 {
    [cores / capacity.cores, memory / capacity.memory as f64]
        .iter()
        .map(|share| (100.0 * (share - 1.0 - 1e-9)).ceil().max(0.0) as i64)
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use experiment::remote::NodePlacementRequirements;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    const MS: Duration = Duration::from_millis(1);

    /// Makes machines that stand along a line, with the controller at its start. Each is given as its number of cores
    /// and its distance in milliseconds.
    fn setting(machines: &[(u32, u32)]) -> (BTreeMap<usize, AgentMachineCapacity>, DelayMatrix) {
        let capacity = |&(cores, _): &(u32, u32)| AgentMachineCapacity {
            cores: cores.into(),
            idle_cores: cores.into(),
            memory: 1 << 30,
        };
        let places: Vec<_> = [0].into_iter().chain(machines.iter().map(|machine| machine.1)).collect();
        let from = |one: &u32| places.iter().map(|other| Some(one.abs_diff(*other) * MS)).collect();
        ((1..).zip(machines.iter().map(capacity)).collect(), places.iter().map(from).collect())
    }

    fn demands(cores: &[u32], delay: u32) -> PlacementRequirements {
        let node = |&cores: &u32| NodePlacementRequirements { cores: cores.into(), memory: 0.0, pinned_machine: None };
        PlacementRequirements {
            nodes: cores.iter().map(node).collect(),
            delays: vec![vec![delay * MS; cores.len() + 1]; cores.len() + 1],
        }
    }

    #[test]
    fn equal_machines_get_the_nodes_in_turn() {
        let (capacities, delays) = setting(&[(1, 0); 4]);
        let solved =
            NodePlacementInputs { requirements: &demands(&[0; 5], 0), capacities, delays: &delays, machine_count: 3 }
                .solve();
        assert_eq!(solved.unwrap(), [1, 2, 3, 1, 2, CONTROLLER]);
    }

    #[test]
    fn machines_that_are_small_far_or_cut_off_are_passed_over() {
        let (capacities, mut delays) = setting(&[(1, 1), (4, 50), (4, 1), (4, 2), (4, 3)]);
        (delays[0][3], delays[3][0]) = (None, None);
        let solve = |cores: &[u32]| {
            NodePlacementInputs {
                requirements: &demands(cores, 5),
                capacities: capacities.clone(),
                delays: &delays,
                machine_count: 2,
            }
            .solve()
        };
        assert!(matches!(solve(&[2, 2]).unwrap()[..2], [4, 5] | [5, 4]));
        assert!(matches!(solve(&[5, 2]), Err(NodePlacementError::InsufficientCapacity { cores: 5.0, .. })));
    }

    #[test]
    fn an_error_names_its_machines_and_the_fix() {
        let capacity = AgentMachineCapacity { cores: 4.0, idle_cores: 4.0, memory: 0 };
        let too_small = NodePlacementError::InsufficientCapacity { machine: 1, cores: 5.0, memory: 0.0, capacity };
        let message = too_small.explain(&["alpha"]);
        assert!(message.contains("alpha would need 5 cores and 0 B, and it has 4 and 0 B; use more"), "{message}");
        let message = NodePlacementError::Unreachable(1, CONTROLLER).explain(&["alpha"]);
        assert!(message.starts_with("this machine cannot reach alpha by UDP"), "{message}");
        assert!(message.contains("open a port and give it as port in [hosts]"), "{message}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

        #[test]
        fn a_small_problem_gets_its_best_placement(
            machines in prop::collection::vec((1u32..5, 0u32..40), 3..6),
            cores in prop::collection::vec(0u32..3, 3..5),
            delay in 0u32..20,
        ) {
            let (capacities, delays) = setting(&machines);
            let requirements = &demands(&cores, delay);
            let all = Vec::from_iter(0..cores.len());
            let problem = NodePlacementInputs { requirements, capacities, delays: &delays, machine_count: 3 };
            let (base, nodes) = (machines.len(), cores.len() as u32);
            // Each placement is a number whose digits in this base are the nodes' machines.
            let each = |code: usize| {
                Vec::from_iter((0..nodes).map(|node| 1 + code / base.pow(node) % base).chain([CONTROLLER]))
            };
            let best = (0..base.pow(nodes)).map(|code| problem.cost(&each(code), &all)).min().unwrap();
            let found = problem.solve().ok().map(|placement| problem.cost(&placement, &all));
            prop_assert_eq!(found, (best.violations == 0).then_some(best));
        }
    }
}
