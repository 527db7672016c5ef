//! The `partition` fault.

use crate::effect::FaultApplier;
use crate::families::links::{self, LinkFaultApplier};
use crate::families::packets::{self, PortList};
use crate::hit::{FiringWithChosenTargets, LinkSelection, PlannedHostFault, format_hosts};
use crate::kind::{FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior, require};
use crate::requirements::FaultRequirements;
use anyhow::{Result, ensure};
use network::{LinkConditions, TransportProtocol};
use rng::SeededRng;
use rustc_hash::FxHashSet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;

/// How a network partition divides the hosts.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum PartitionShape {
    /// The targets are cut off from their peers.
    #[default]
    Isolate,
    /// The targets are split at random into two halves that cannot reach each other.
    Halves,
    /// The targets are split at random into two halves, but one target can still reach both.
    Bridge,
    /// The targets stand in a random ring, in which each can reach a majority, and no two reach the same one.
    Ring,
    /// The targets can receive from their peers, but cannot send to them.
    OneWay,
}

impl PartitionShape {
    /// Whether the cut runs through the targets, and not between them and their peers.
    fn splits_targets(self) -> bool {
        matches!(self, Self::Halves | Self::Bridge | Self::Ring)
    }

    fn min_targets(self) -> usize {
        match self {
            Self::Isolate | Self::OneWay => 1,
            Self::Halves => 2,
            Self::Bridge => 3,
            Self::Ring => 4,
        }
    }

    /// Pairs each host that is hit with the hosts that it is cut off from.
    fn cuts(self, targets: &[usize], peers: &[usize], rng: &mut SeededRng) -> Vec<(usize, Vec<usize>)> {
        let cut = |near: &[usize], far: &[usize]| near.iter().map(|&host| (host, far.to_vec())).collect::<Vec<_>>();
        if !self.splits_targets() {
            return cut(targets, peers);
        } else if self == Self::Ring {
            return ring_cuts(&rng.sample(targets.to_vec(), targets.len()));
        }
        // The target that is not drawn is the bridge.
        let mut shuffled = rng.sample(targets.to_vec(), targets.len() - usize::from(self == Self::Bridge));
        let middle = shuffled.len() / 2;
        let (smaller, larger) = shuffled.split_at_mut(middle);
        smaller.sort();
        larger.sort();
        [cut(smaller, larger), cut(larger, smaller)].concat()
    }
}

/// Cuts each host in a ring off from all but as many neighbours on either side as give it a majority.
fn ring_cuts(ring: &[usize]) -> Vec<(usize, Vec<usize>)> {
    let majority = ring.len() / 2 + 1;
    let reach = majority / 2;
    let cut = |(place, &host): (usize, &usize)| {
        let mut far: Vec<_> = (reach + 1..ring.len() - reach).map(|steps| ring[(place + steps) % ring.len()]).collect();
        far.sort();
        (host, far)
    };
    ring.iter().enumerate().map(cut).collect()
}

/// A fault that drops or refuses the packets between two sets of hosts.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct PartitionFault {
    /// How the hosts are divided; `isolate` by default.
    #[serde(default)]
    shape: PartitionShape,
    /// The hosts that the targets are cut off from; by default all other nodes, but not the workload.
    #[serde(default)]
    peers: StringList,
    /// If true, packets are refused, so that connections fail at once where they would time out.
    #[serde(default)]
    reject: bool,
    /// Keeps the fault to the packets from or to these ports.
    port: Option<PortList>,
    /// Keeps the fault to the packets of tcp, udp or icmp.
    protocol: Option<TransportProtocol>,
}

impl ServiceFaultBehavior for PartitionFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            targets_all_by_default: self.shape.splits_targets(),
            ..links::requirements(&self.peers, false)
        }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.validate_peers(&self.peers)?;
        let has_needless_peers = self.shape.splits_targets() && !self.peers.is_empty();
        require(!has_needless_peers, "peers", "this shape splits its target, and has no peers")
    }

    fn plan(&self, mut firing: FiringWithChosenTargets) -> Result<Vec<PlannedHostFault>> {
        let FiringWithChosenTargets { targets, layout, .. } = firing;
        let min_targets = self.shape.min_targets();
        ensure!(targets.len() >= min_targets, "this shape needs at least {min_targets} nodes");
        let mut peers = layout.resolve_or_all_nodes(&self.peers);
        peers.retain(|peer| !targets.contains(peer));
        let mut selections = Vec::new();
        for (host, others) in self.shape.cuts(targets, &peers, firing.rng) {
            let mut paths: FxHashSet<_> = others.iter().map(|&other| (host, other)).collect();
            // When the targets are split, the paths back belong to the hits on the other half.
            if self.shape == PartitionShape::Isolate {
                paths.extend(others.iter().map(|&other| (other, host)));
            }
            let relation = if self.shape == PartitionShape::OneWay { "not heard by" } else { "cut off from" };
            let description = format!("{relation} {}", format_hosts(&others, layout));
            selections.push((host, LinkSelection { paths, description }));
        }
        links::plan_hits(&mut firing, selections)
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let filter = packets::filter(self.port.as_ref(), self.protocol)?;
        let applier = LinkFaultApplier::new(hit, LinkConditions { loss: 1.0, ..LinkConditions::default() }, filter);
        Ok(Box::new(if self.reject { applier.rejecting() } else { applier }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn in_a_ring_each_host_reaches_a_majority_of_its_own(count in 4usize..14, seed: u64) {
            let cuts = PartitionShape::Ring.cuts(&Vec::from_iter(0..count), &[], &mut SeededRng::new(seed, 0));
            prop_assert_eq!(cuts.iter().map(|(_, others)| others).collect::<FxHashSet<_>>().len(), count);
            for (host, others) in &cuts {
                prop_assert!(!others.contains(host) && (count / 2 + 1..=count / 2 + 2).contains(&(count - others.len())));
                prop_assert!(others.iter().all(|other| cuts.iter().any(|(far, back)| far == other && back.contains(host))));
            }
        }

        #[test]
        fn halves_are_even_and_mutual_and_a_bridge_is_cut_off_from_nobody(count in 3usize..12, is_bridge: bool, seed: u64) {
            let shape = if is_bridge { PartitionShape::Bridge } else { PartitionShape::Halves };
            let cuts = shape.cuts(&Vec::from_iter(0..count), &[], &mut SeededRng::new(seed, 0));
            let split = count - usize::from(is_bridge);
            prop_assert_eq!(cuts.len(), split);
            for (host, others) in &cuts {
                prop_assert!(others.len() == split / 2 || others.len() == split.div_ceil(2));
                prop_assert!(others.iter().all(|other| cuts.iter().any(|(far, back)| far == other && back.contains(host))));
            }
        }
    }
}
