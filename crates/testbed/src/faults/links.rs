//! Faults that impair the links of their targets: delay, loss and the like, and congestion.

use super::{Hit, Step};
use crate::file::fault::{Direction, Fault};
use crate::layout::Layout;
use crate::network::{Conditions, Rule};
use anyhow::{Result, ensure};
use rustc_hash::FxHashSet;

/// A hit for each host that has paths, with `how` as its evidence.
pub fn hits(
    paths: impl Iterator<Item = (usize, FxHashSet<(usize, usize)>, String)>,
    conditions: Conditions,
) -> Result<Vec<Hit>> {
    let hit =
        |(host, paths, how)| Hit { host, apply: Step::Impose(Rule { paths, conditions }, how), undo: Some(Step::Lift) };
    let hits: Vec<_> = paths.filter(|(_, paths, _)| !paths.is_empty()).map(hit).collect();
    ensure!(
        !hits.is_empty(),
        "there is no other host at the far end of its links; name one in peers, as in peers = \"workload\""
    );
    Ok(hits)
}

/// Up to a few by name.
pub fn listed(hosts: &[usize], layout: &Layout) -> String {
    let names: Vec<_> = hosts.iter().map(|&host| &*layout.hosts[host].name).collect();
    if names.len() <= 5 { names.join(", ") } else { format!("{} hosts", names.len()) }
}

pub fn plan(fault: &Fault, targets: &[usize], layout: &Layout) -> Result<Vec<Hit>> {
    let peers = if fault.peers.is_empty() { (0..layout.hosts.len()).collect() } else { layout.named(&fault.peers) };
    let paths_of = |&host: &usize| {
        let others: Vec<_> = peers.iter().copied().filter(|&peer| peer != host).collect();
        let outwards = others.iter().filter(|_| fault.direction != Direction::In).map(|&peer| (host, peer));
        // A path from another target is that one's already, and must not be hit twice.
        let is_taken =
            |peer: &usize| fault.direction == Direction::Both && targets.contains(peer) && peers.contains(&host);
        let inwards =
            others.iter().filter(|peer| fault.direction != Direction::Out && !is_taken(peer)).map(|&peer| (peer, host));
        let way = ["with", "to", "from"][fault.direction as usize];
        (host, outwards.chain(inwards).collect(), format!("on its traffic {way} {}", listed(&others, layout)))
    };
    let cross_traffic = fault.traffic.map_or(0.0, |share| share.0);
    hits(targets.iter().map(paths_of), fault.over(Conditions { cross_traffic, ..Conditions::default() }))
}
