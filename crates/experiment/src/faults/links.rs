//! Faults that impair the links of their targets: delay, loss and the like, and congestion.

use super::{FaultStep, PlannedHit};
use crate::file::fault::{Fault, TrafficDirection};
use anyhow::{Result, ensure};
use network::{LinkConditions, LinkFaultRule};
use rustc_hash::FxHashSet;
use spec::layout::HostLayout;

/// A hit for each host that has paths, with `how` as its evidence.
pub fn plan_hits(
    paths: impl Iterator<Item = (usize, FxHashSet<(usize, usize)>, String)>,
    conditions: LinkConditions,
) -> Result<Vec<PlannedHit>> {
    let hit = |(host, paths, how)| PlannedHit {
        host,
        apply: FaultStep::AddLinkRule(LinkFaultRule { paths, conditions }, how),
        undo: Some(FaultStep::RemoveLinkRule),
    };
    let hits: Vec<_> = paths.filter(|(_, paths, _)| !paths.is_empty()).map(hit).collect();
    ensure!(
        !hits.is_empty(),
        "there is no other host at the far end of its links; name one in peers, as in peers = \"workload\""
    );
    Ok(hits)
}

/// Up to a few by name.
pub fn format_hosts(hosts: &[usize], layout: &HostLayout) -> String {
    let names: Vec<_> = hosts.iter().map(|&host| &*layout.hosts[host].name).collect();
    if names.len() <= 5 { names.join(", ") } else { format!("{} hosts", names.len()) }
}

pub fn plan(fault: &Fault, targets: &[usize], layout: &HostLayout) -> Result<Vec<PlannedHit>> {
    let peers = if fault.peers.is_empty() { (0..layout.hosts.len()).collect() } else { layout.resolve(&fault.peers) };
    let paths_of = |&host: &usize| {
        let others: Vec<_> = peers.iter().copied().filter(|&peer| peer != host).collect();
        let outwards = others.iter().filter(|_| fault.direction != TrafficDirection::In).map(|&peer| (host, peer));
        // A path from another target is that one's already, and must not be hit twice.
        let is_taken =
            |peer: &usize| fault.direction == TrafficDirection::Both && targets.contains(peer) && peers.contains(&host);
        let inwards = others
            .iter()
            .filter(|peer| fault.direction != TrafficDirection::Out && !is_taken(peer))
            .map(|&peer| (peer, host));
        let way = ["with", "to", "from"][fault.direction as usize];
        (host, outwards.chain(inwards).collect(), format!("on its traffic {way} {}", format_hosts(&others, layout)))
    };
    let cross_traffic = fault.traffic.map_or(0.0, |share| share.0);
    plan_hits(targets.iter().map(paths_of), fault.over(LinkConditions { cross_traffic, ..LinkConditions::default() }))
}
