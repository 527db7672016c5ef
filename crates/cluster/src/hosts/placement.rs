//! Chooses a machine for each node. The problem is a hard one, so this improves several starts by small moves.

use super::Delays;
use bytesize::ByteSize;
use dice::Dice;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;
use testbed::remote::{CONTROLLER, Demands};

const STARTS: u64 = 24;
/// Delays count in such steps, so that noise does not move nodes from one run to the next.
const STEP: Duration = Duration::from_micros(500);

/// What a machine has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Offer {
    pub cores: f64,
    /// Of those cores.
    pub idle: f64,
    /// Available bytes.
    pub memory: u64,
}

pub struct Problem<'a> {
    pub demands: &'a Demands,
    pub offers: BTreeMap<usize, Offer>,
    pub delays: &'a Delays,
    /// How many machines to use.
    pub count: usize,
}

/// Each goes before all that follow it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cost {
    /// What is impossible: too little of a machine, too many machines, and pairs that cannot reach each other.
    misfit: i64,
    /// Machines that are left unused, and nodes beyond a machine's even share.
    unevenness: i64,
    /// Real delay beyond what is wanted, which no emulation can take away.
    excess: i64,
    /// Cores that are busy with other work, and memory that is nearly all taken.
    pressure: i64,
}

/// Why the best placement that was found will not do.
#[derive(Debug)]
pub enum Misfit {
    Room { machine: usize, cores: f64, memory: f64, offer: Offer },
    Reach(usize, usize),
    Count(usize),
}

impl Misfit {
    pub fn explain(&self, names: &[&str]) -> String {
        let name = |machine: usize| machine.checked_sub(1).map_or("this machine", |index| names[index]);
        match *self {
            Self::Room { machine, cores, memory, offer } => format!(
                "the nodes do not fit the hosts: at best {} would need {cores} cores and {}, and it has {} and {}; \
                use more hosts, or lower the nodes' cpu or memory",
                name(machine),
                ByteSize(memory as u64),
                offer.cores,
                ByteSize(offer.memory)
            ),
            Self::Reach(one, other) => format!(
                "{} cannot reach {} by UDP, with datagrams of 1,600 bytes; open a port and give it as port in [hosts], \
                or correct an address in [hosts.addresses]",
                name(one.min(other)),
                name(one.max(other))
            ),
            Self::Count(count) => format!("the nodes need more than the {count} hosts that use allows"),
        }
    }
}

impl Problem<'_> {
    /// How many nodes, cores and bytes each machine is given.
    fn loads(&self, machine_of: &[usize]) -> BTreeMap<usize, (usize, f64, f64)> {
        let mut loads = BTreeMap::<_, (usize, f64, f64)>::new();
        for (node, &machine) in self.demands.nodes.iter().zip(machine_of) {
            let load = loads.entry(machine).or_default();
            *load = (load.0 + 1, load.1 + node.cores, load.2 + node.memory);
        }
        loads
    }

    /// With only the pairs that one of `changed` is in. The workload's machine comes after the nodes'.
    fn cost(&self, machine_of: &[usize], changed: &[usize]) -> Cost {
        let (loads, share) = (self.loads(machine_of), self.demands.nodes.len().div_ceil(self.count));
        let mut cost = Cost {
            misfit: 1000 * loads.len().saturating_sub(self.count) as i64,
            unevenness: self.count.saturating_sub(loads.len()) as i64,
            ..Cost::default()
        };
        for (machine, (nodes, cores, memory)) in loads {
            let offer = self.offers[&machine];
            cost.misfit += lack(offer, cores, memory);
            cost.unevenness += nodes.saturating_sub(share) as i64;
            cost.pressure +=
                (4.0 * (cores - offer.idle).max(0.0) + 10.0 * (memory / offer.memory as f64).powi(2)).round() as i64;
        }
        let mut is_counted = vec![false; machine_of.len()];
        for &one in changed {
            is_counted[one] = true;
            for other in (0..machine_of.len()).filter(|&other| !is_counted[other]) {
                let Some(real) = self.delays[machine_of[one]][machine_of[other]] else {
                    cost.misfit += 1000;
                    continue;
                };
                let wanted = [self.demands.delays[one][other], self.demands.delays[other][one]];
                cost.excess +=
                    wanted.iter().map(|&it| (real.saturating_sub(it).as_nanos() / STEP.as_nanos()) as i64).sum::<i64>();
            }
        }
        cost
    }

    /// One node goes elsewhere, two change places, or two machines exchange all their nodes.
    fn neighbour(
        &self,
        machine_of: &[usize],
        free: &[usize],
        machines: &[usize],
        dice: &mut Dice,
    ) -> Vec<(usize, usize)> {
        let mut any = |among: &[usize]| among[dice.below(among.len() as u64) as usize];
        let (node, other, to, kind) = (any(free), any(free), any(machines), any(&[0, 1, 2]));
        let from = machine_of[node];
        match kind {
            _ if from == to => Vec::new(),
            0 => vec![(node, to)],
            1 if node != other => vec![(node, machine_of[other]), (other, from)],
            _ => {
                let moving = free.iter().filter(|&&node| machine_of[node] == from || machine_of[node] == to);
                moving.map(|&node| (node, from + to - machine_of[node])).collect()
            }
        }
    }

    /// The machine of each host of the layout. Where all is equal, nodes are dealt out to the first machines in turn.
    pub fn solve(&self) -> Result<Vec<usize>, Misfit> {
        let (nodes, machines) = (&self.demands.nodes, Vec::from_iter(self.offers.keys().copied()));
        let all = Vec::from_iter(0..nodes.len());
        let free = Vec::from_iter(all.iter().copied().filter(|&node| nodes[node].machine.is_none()));
        let mut best: Option<(Cost, Vec<usize>)> = None;
        for start in 0..STARTS {
            let mut dice = Dice::new(0, start);
            let first = if start == 0 { machines.clone() } else { dice.pick(machines.clone(), self.count) };
            let dealt = nodes.iter().enumerate().map(|(index, node)| node.machine.unwrap_or(first[index % self.count]));
            let mut machine_of: Vec<_> = dealt.chain([CONTROLLER]).take(self.demands.delays.len()).collect();
            let mut cost = self.cost(&machine_of, &all);
            let tries = if cost == Cost::default() {
                0
            } else {
                (15 * free.len() * machines.len()).min(1_000_000 / nodes.len())
            };
            for _ in 0..tries {
                let (moves, mut next) = (self.neighbour(&machine_of, &free, &machines, &mut dice), machine_of.clone());
                moves.iter().for_each(|&(node, machine)| next[node] = machine);
                let changed: Vec<_> = moves.into_iter().map(|(node, _)| node).collect();
                if self.cost(&next, &changed) < self.cost(&machine_of, &changed) {
                    machine_of = next;
                }
            }
            cost = self.cost(&machine_of, &all);
            best = best.filter(|(least, _)| *least <= cost).or(Some((cost, machine_of)));
            if cost == Cost::default() {
                break;
            }
        }
        let machine_of = best.map(|(_, machine_of)| machine_of).unwrap_or_default();
        self.misfit(&machine_of).map_or(Ok(machine_of), Err)
    }

    fn misfit(&self, machine_of: &[usize]) -> Option<Misfit> {
        let loads = self.loads(machine_of);
        let room = loads.iter().find_map(|(&machine, &(_, cores, memory))| {
            let offer = self.offers[&machine];
            (lack(offer, cores, memory) > 0).then_some(Misfit::Room { machine, cores, memory, offer })
        });
        let mut pairs = machine_of.iter().flat_map(|&one| machine_of.iter().map(move |&other| (one, other)));
        let reach =
            pairs.find(|&(one, other)| self.delays[one][other].is_none()).map(|(one, other)| Misfit::Reach(one, other));
        reach.or(room).or((loads.len() > self.count).then_some(Misfit::Count(self.count)))
    }
}

/// By how many hundredths a machine is too small. Ten nodes of a tenth each fit one core.
fn lack(offer: Offer, cores: f64, memory: f64) -> i64 {
    [cores / offer.cores, memory / offer.memory as f64]
        .iter()
        .map(|share| (100.0 * (share - 1.0 - 1e-9)).ceil().max(0.0) as i64)
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use testbed::remote::Demand;

    const MS: Duration = Duration::from_millis(1);

    /// Machines stand along a line, with the controller at its start. Each has so many cores and its place in ms.
    fn setting(machines: &[(u32, u32)]) -> (BTreeMap<usize, Offer>, Delays) {
        let offer = |&(cores, _): &(u32, u32)| Offer { cores: cores.into(), idle: cores.into(), memory: 1 << 30 };
        let places: Vec<_> = [0].into_iter().chain(machines.iter().map(|machine| machine.1)).collect();
        let from = |one: &u32| places.iter().map(|other| Some(one.abs_diff(*other) * MS)).collect();
        ((1..).zip(machines.iter().map(offer)).collect(), places.iter().map(from).collect())
    }

    fn demands(cores: &[u32], delay: u32) -> Demands {
        let node = |&cores: &u32| Demand { cores: cores.into(), memory: 0.0, machine: None };
        Demands {
            nodes: cores.iter().map(node).collect(),
            delays: vec![vec![delay * MS; cores.len() + 1]; cores.len() + 1],
        }
    }

    #[test]
    fn equal_machines_get_the_nodes_in_turn() {
        let (offers, delays) = setting(&[(1, 0); 4]);
        let solved = Problem { demands: &demands(&[0; 5], 0), offers, delays: &delays, count: 3 }.solve();
        assert_eq!(solved.unwrap(), [1, 2, 3, 1, 2, CONTROLLER]);
    }

    #[test]
    fn machines_that_are_small_far_or_cut_off_are_passed_over() {
        let (offers, mut delays) = setting(&[(1, 1), (4, 50), (4, 1), (4, 2), (4, 3)]);
        (delays[0][3], delays[3][0]) = (None, None);
        let solve = |cores: &[u32]| {
            Problem { demands: &demands(cores, 5), offers: offers.clone(), delays: &delays, count: 2 }.solve()
        };
        assert!(matches!(solve(&[2, 2]).unwrap()[..2], [4, 5] | [5, 4]));
        assert!(matches!(solve(&[5, 2]), Err(Misfit::Room { cores: 5.0, .. })));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 24, ..Default::default() })]

        #[test]
        fn a_small_problem_gets_its_best_placement(
            machines in prop::collection::vec((1u32..5, 0u32..40), 3..6),
            cores in prop::collection::vec(0u32..3, 3..5),
            delay in 0u32..20,
        ) {
            let ((offers, delays), demands, all) = (setting(&machines), demands(&cores, delay), Vec::from_iter(0..cores.len()));
            let problem = Problem { demands: &demands, offers, delays: &delays, count: 3 };
            let (base, nodes) = (machines.len(), cores.len() as u32);
            let each = |code: usize| Vec::from_iter((0..nodes).map(|node| 1 + code / base.pow(node) % base).chain([CONTROLLER]));
            let best = (0..base.pow(nodes)).map(|code| problem.cost(&each(code), &all)).min().unwrap();
            prop_assert_eq!(problem.solve().ok().map(|found| problem.cost(&found, &all)), (best.misfit == 0).then_some(best));
        }
    }
}
