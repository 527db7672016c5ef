//! The plan of one firing: which hosts it hits, and the random draws for each.

use rng::SeededRng;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use std::time::Duration;

/// The most hosts that a message lists by name.
const MAX_NAMED_HOSTS: usize = 5;

/// All that a firing has decided for one host. Together with the fault, it determines the effect on any machine.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PlannedHostFault {
    pub host: usize,
    /// The seed of the effect's own random choices, such as which bit to flip.
    pub seed: u64,
    /// The fault's `for`.
    pub length: Option<Duration>,
    /// The links that are affected. It is empty unless the fault is a link fault.
    pub links: LinkSelection,
}

/// The directed network paths that a link fault affects on behalf of one host.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LinkSelection {
    /// Pairs of the sending and the receiving host.
    pub paths: FxHashSet<(usize, usize)>,
    /// The paths in words, as evidence.
    pub description: String,
}

/// One firing of a fault whose targets have been chosen, from which its kind plans the hits.
pub struct FiringWithChosenTargets<'a> {
    pub targets: &'a [usize],
    pub layout: &'a ExperimentHostList,
    /// The fault's `for`.
    pub length: Option<Duration>,
    /// The firing's own stream of random numbers.
    pub rng: &'a mut SeededRng,
}

impl FiringWithChosenTargets<'_> {
    /// Plans a hit on one host, and draws its seed.
    pub fn hit(&mut self, host: usize) -> PlannedHostFault {
        PlannedHostFault { host, seed: self.rng.below(u64::MAX), length: self.length, links: LinkSelection::default() }
    }
}

/// Lists a few hosts by name, or counts them if there are many.
pub fn format_hosts(hosts: &[usize], layout: &ExperimentHostList) -> String {
    if hosts.len() > MAX_NAMED_HOSTS {
        return format!("{} hosts", hosts.len());
    }
    hosts.iter().map(|&host| &*layout.hosts[host].name).collect::<Vec<_>>().join(", ")
}
