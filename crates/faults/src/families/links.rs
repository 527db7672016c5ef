//! What the faults that act on network links have in common.

use super::packets::{self, PortList};
use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan};
use crate::hit::{FiringWithChosenTargets, LinkSelection, PlannedHostFault, format_hosts};
use crate::kind::{FaultKeyResult, FaultKindValidationContext, require};
use crate::requirements::{EligibleHosts, FaultRequirements, LinkFaultRequirements};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use network::{LinkConditions, LinkFaultRule, PacketFilter, TransportProtocol, with_link_keys};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;

/// Which way the affected traffic flows, as seen from the fault's target.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TargetTrafficDirection {
    #[default]
    Both,
    Out,
    In,
}

/// The requirements of a fault that acts on the links between its targets and `peers`.
pub fn requirements(peers: &[String], is_per_packet: bool) -> FaultRequirements<'_> {
    FaultRequirements {
        eligible_hosts: EligibleHosts::AnyHost,
        targets_all_by_default: true,
        links: Some(LinkFaultRequirements { peers, is_per_packet }),
        ..FaultRequirements::default()
    }
}

/// Plans a hit for each host that has any affected path. Fails if none has.
pub fn plan_hits(
    firing: &mut FiringWithChosenTargets,
    selections: Vec<(usize, LinkSelection)>,
) -> Result<Vec<PlannedHostFault>> {
    let affected = selections.into_iter().filter(|(_, links)| !links.paths.is_empty());
    let hits: Vec<_> = affected.map(|(host, links)| PlannedHostFault { links, ..firing.hit(host) }).collect();
    ensure!(
        !hits.is_empty(),
        "there is no other host at the far end of its links; name one in peers, as in peers = \"workload\""
    );
    Ok(hits)
}

/// Plans a fault on the traffic between each target and the `peers`, which are all hosts if none is named.
pub fn plan_traffic(
    mut firing: FiringWithChosenTargets,
    peers: &[String],
    direction: TargetTrafficDirection,
) -> Result<Vec<PlannedHostFault>> {
    let FiringWithChosenTargets { targets, layout, .. } = firing;
    let peers = if peers.is_empty() { (0..layout.hosts.len()).collect() } else { layout.resolve(peers) };
    let select = |host: usize| {
        let others: Vec<_> = peers.iter().copied().filter(|&peer| peer != host).collect();
        let outgoing = others.iter().map(|&peer| (host, peer));
        let incoming = others.iter().map(|&peer| (peer, host));
        let (paths, preposition) = match direction {
            TargetTrafficDirection::Out => (outgoing.collect(), "to"),
            TargetTrafficDirection::In => (incoming.collect(), "from"),
            TargetTrafficDirection::Both => {
                // A path from another target is among that target's outgoing paths, and must not be hit twice.
                let is_covered = |sender: &usize| targets.contains(sender) && peers.contains(&host);
                (outgoing.chain(incoming.filter(|(sender, _)| !is_covered(sender))).collect(), "with")
            }
        };
        LinkSelection { paths, description: format!("on its traffic {preposition} {}", format_hosts(&others, layout)) }
    };
    plan_hits(&mut firing, targets.iter().map(|&host| (host, select(host))).collect())
}

/// The effect that adds conditions to some paths of the emulated network. Its evidence is a count of frames.
pub struct LinkFaultApplier {
    rule: LinkFaultRule,
    description: String,
    /// How many frames the paths had carried when the rule was added.
    frames_before: u64,
}

impl LinkFaultApplier {
    pub fn new(hit: &PlannedHostFault, conditions: LinkConditions, filter: PacketFilter) -> Self {
        let LinkSelection { paths, description } = hit.links.clone();
        let description = description + &packets::describe(&filter);
        Self { rule: LinkFaultRule { paths, conditions, filter, rejects: false }, description, frames_before: 0 }
    }

    /// Makes the effect refuse the packets that it selects.
    pub fn rejecting(mut self) -> Self {
        self.rule.rejects = true;
        self.description += ", by refusal";
        self
    }

    fn is_filtered(&self) -> bool {
        self.rule.filter.protocol.is_some() || !self.rule.filter.ports.is_empty()
    }
}

#[async_trait(?Send)]
impl FaultApplier for LinkFaultApplier {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::Service
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        if self.rule.conditions.cross_traffic != 0.0 {
            for &path in &self.rule.paths {
                let conditions = hit.run.link_conditions(path)?.combine(self.rule.conditions);
                ensure!(conditions.bandwidth.is_some(), "some of its links have no bandwidth to fill");
            }
        }
        self.frames_before = hit.run.set_link_rule(hit.id, &self.rule, true).await?;
        Ok(self.description.clone())
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        let plan = UndoPlan::new("remove the rule from its links");
        Some(UndoPlan { scope: FaultApplyOrUndoScope::Service, gives_evidence: self.is_filtered(), ..plan })
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let frames = hit.run.set_link_rule(hit.id, &self.rule, false).await? - self.frames_before;
        // A wrong port would otherwise pass, with no packet hit.
        ensure!(frames > 0 || !self.is_filtered(), "no packet had its port and protocol");
        if frames == 0 {
            hit.run.recorder().note(format!("Nothing was sent where fault {} hit {}.", hit.id.firing, hit.node_name()));
        }
        Ok(format!("{frames} frames met it"))
    }
}

with_link_keys! {
    /// The keys of the faults that impair links. Each such kind requires the condition that it is named after, and
    /// may add any of the others.
    #[derive(Clone, Serialize, Deserialize, JsonSchema)]
    pub struct LinkImpairmentKeys {
        /// The hosts at the far end of the affected links; by default all others, including the workload's.
        #[serde(default)]
        pub peers: StringList,
        /// Whether traffic to the target (`in`), from it (`out`) or both is affected.
        #[serde(default)]
        pub direction: TargetTrafficDirection,
        /// Keeps the fault to the packets from or to these ports.
        pub port: Option<PortList>,
        /// Keeps the fault to the packets of tcp, udp or icmp.
        pub protocol: Option<TransportProtocol>,
    }
}

impl LinkImpairmentKeys {
    /// The conditions that the fault adds to its links.
    pub fn conditions(&self) -> LinkConditions {
        self.over(LinkConditions::default())
    }

    /// Checks the keys. `has_own_key` says whether the condition that the kind is named after was given.
    pub fn validate(&self, validator: &FaultKindValidationContext, has_own_key: bool) -> FaultKeyResult {
        let kind = validator.kind_name;
        validator.validate_peers(&self.peers)?;
        require(has_own_key, "", format!("a {kind} fault needs the key {kind}"))?;
        require(self.conditions() != LinkConditions::default(), kind, "this would change nothing")
    }
}

/// Declares a kind of fault that has the [`LinkImpairmentKeys`] and requires one of them.
macro_rules! impairment_fault {
    ($(#[$meta:meta])* pub struct $name:ident requires $key:ident;) => {
        $(#[$meta])*
        #[derive(Clone, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(transparent)]
        pub struct $name(pub $crate::families::links::LinkImpairmentKeys);

        impl $crate::kind::ServiceFaultBehavior for $name {
            fn requirements(&self) -> $crate::requirements::FaultRequirements<'_> {
                $crate::families::links::requirements(&self.0.peers, self.0.conditions().is_per_packet())
            }

            fn validate(&self, validator: &$crate::kind::FaultKindValidationContext) -> $crate::kind::FaultKeyResult {
                self.0.validate(validator, self.0.$key.is_some())
            }

            fn plan(&self, firing: $crate::hit::FiringWithChosenTargets) -> anyhow::Result<Vec<$crate::hit::PlannedHostFault>> {
                $crate::families::links::plan_traffic(firing, &self.0.peers, self.0.direction)
            }

            fn effect(&self, hit: &$crate::hit::PlannedHostFault) -> $crate::kind::FaultKeyResult<Box<dyn $crate::effect::FaultApplier>> {
                let filter = $crate::families::packets::filter(self.0.port.as_ref(), self.0.protocol)?;
                Ok(Box::new($crate::families::links::LinkFaultApplier::new(hit, self.0.conditions(), filter)))
            }
        }
    };
}

pub(crate) use impairment_fault;

#[cfg(test)]
mod tests {
    use super::*;
    use rng::SeededRng;
    use spec::layout::ExperimentHostList;

    /// The paths of all hits, among the three hosts a-1, a-2 and a-3.
    fn paths(targets: &[usize], peers: &[String], direction: TargetTrafficDirection) -> Result<Vec<(usize, usize)>> {
        let layout = ExperimentHostList::new(&serde_json::from_str(r#"{ "a": { "count": 3 } }"#).unwrap(), None, &[]);
        let firing = FiringWithChosenTargets { targets, layout: &layout, length: None, rng: &mut SeededRng::new(0, 0) };
        let hits = plan_traffic(firing, peers, direction)?;
        let mut paths: Vec<_> = hits.into_iter().flat_map(|hit| hit.links.paths).collect();
        paths.sort();
        Ok(paths)
    }

    #[test]
    fn a_path_between_two_targets_is_hit_once() {
        let expected = [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)];
        assert_eq!(paths(&[0, 1], &[], TargetTrafficDirection::Both).unwrap(), expected);
        assert_eq!(paths(&[0, 1], &["a-2".into()], TargetTrafficDirection::Both).unwrap(), [(0, 1), (1, 0)]);
    }

    #[test]
    fn the_direction_is_seen_from_the_target_and_a_host_is_not_its_own_peer() {
        assert_eq!(paths(&[0], &[], TargetTrafficDirection::Out).unwrap(), [(0, 1), (0, 2)]);
        assert_eq!(paths(&[0], &[], TargetTrafficDirection::In).unwrap(), [(1, 0), (2, 0)]);
        assert!(paths(&[0], &["a-1".into()], TargetTrafficDirection::Both).is_err());
    }
}
