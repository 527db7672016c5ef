//! Chooses the hosts that a fault hits when it fires.

use super::{TargetRequirement, requirement_and_keys};
use crate::file::fault::{Fault, FaultKind, NodeSelector};
use crate::runner::RunContext;
use anyhow::{Result, bail};
use rng::SeededRng;
use spec::layout::HostLayout;
use spec::values::TargetCount;

/// The line break ends a comment in the condition.
pub fn selection_query(condition: &str) -> String {
    format!("SELECT node FROM nodes WHERE ({}\n)", condition.trim_end_matches([';', ' ']))
}

/// Before the state of the run is looked at.
pub fn candidates(selection: &NodeSelector, layout: &HostLayout) -> Vec<usize> {
    let at_site = layout.resolve_or_all_nodes(&selection.site);
    layout
        .resolve_or_all_nodes(&selection.group)
        .into_iter()
        .filter(|host| selection.site.is_empty() || at_site.contains(host))
        .collect()
}

/// `cause` is the nodes whose log line or fault has fired this one. It is an error if none is left.
pub async fn choose(
    context: &RunContext,
    fault: &Fault,
    cause: Option<Vec<usize>>,
    rng: &mut SeededRng,
) -> Result<Vec<usize>> {
    let (layout, needs) = (&context.variant.layout, requirement_and_keys(fault.kind).0);
    let selection = fault.target.as_ref().map(|target| target.0.clone()).unwrap_or_default();
    let mut hosts = match cause.filter(|_| fault.target.is_none()) {
        _ if needs == TargetRequirement::Workload => return Ok(layout.workload_host().into_iter().collect()),
        Some(nodes) => nodes
            .into_iter()
            .filter(|&host| needs == TargetRequirement::AnyHost || Some(host) != layout.workload_host())
            .collect(),
        None => candidates(&selection, layout),
    };
    if let Some(condition) = &selection.condition {
        let table = context.recorder.query(&selection_query(condition)).await?;
        hosts.retain(|&host| {
            (0..table.rows.len()).any(|row| table.text(row, "node") == Some(&*context.nodes[host].name))
        });
        if hosts.is_empty() {
            bail!("where = {condition:?} matched no node");
        }
    }
    let pick = selection.pick.or((fault.kind == FaultKind::Churn).then_some(TargetCount::Count(1)));
    hosts.retain(|&host| match (needs, context.nodes[host].current_state()) {
        (TargetRequirement::RunningNode, state) => state.is_running && !state.is_terminating(),
        (TargetRequirement::AbsentNode, state) => !state.is_member,
        // A fault of a spare node's links can be asked for, but is not picked.
        (_, state) => state.is_member || pick.is_none() || Some(host) == layout.workload_host(),
    });
    let which = if needs == TargetRequirement::AbsentNode { "away" } else { "running" };
    match pick.map_or(hosts.len(), |pick| pick.resolve(hosts.len())) {
        _ if hosts.is_empty() => bail!("no node of its target was {which}"),
        count if count > hosts.len() => {
            bail!("it picks {count} nodes, and only {} of its target were {which}", hosts.len())
        }
        count => {
            let mut picked = rng.sample(hosts, count);
            picked.sort();
            Ok(picked)
        }
    }
}
