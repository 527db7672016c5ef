//! Chooses the hosts that a fault hits when it fires.

use super::{Needs, traits};
use crate::director::Stage;
use crate::file::fault::{Fault, Kind, Selection};
use crate::file::values::Pick;
use crate::layout::Layout;
use anyhow::{Result, bail};
use dice::Dice;

/// The line break ends a comment in the condition.
pub fn query(condition: &str) -> String {
    format!("SELECT node FROM nodes WHERE ({}\n)", condition.trim_end_matches([';', ' ']))
}

/// Before the state of the run is looked at.
pub fn candidates(selection: &Selection, layout: &Layout) -> Vec<usize> {
    let at_site = layout.named_or_nodes(&selection.site);
    layout
        .named_or_nodes(&selection.group)
        .into_iter()
        .filter(|host| selection.site.is_empty() || at_site.contains(host))
        .collect()
}

/// `cause` is the nodes whose log line or fault has fired this one. It is an error if none is left.
pub async fn choose(stage: &Stage, fault: &Fault, cause: Option<Vec<usize>>, dice: &mut Dice) -> Result<Vec<usize>> {
    let (layout, needs) = (&stage.variant.layout, traits(fault.kind).0);
    let selection = fault.target.as_ref().map(|target| target.0.clone()).unwrap_or_default();
    let mut hosts = match cause.filter(|_| fault.target.is_none()) {
        _ if needs == Needs::Workload => return Ok(layout.workload().into_iter().collect()),
        Some(nodes) => {
            nodes.into_iter().filter(|&host| needs == Needs::AnyHost || Some(host) != layout.workload()).collect()
        }
        None => candidates(&selection, layout),
    };
    if let Some(condition) = &selection.condition {
        let table = stage.recorder.query(&query(condition)).await?;
        hosts
            .retain(|&host| (0..table.rows.len()).any(|row| table.text(row, "node") == Some(&*stage.nodes[host].name)));
        if hosts.is_empty() {
            bail!("where = {condition:?} matched no node");
        }
    }
    let pick = selection.pick.or((fault.kind == Kind::Churn).then_some(Pick::Count(1)));
    hosts.retain(|&host| match (needs, stage.nodes[host].now()) {
        (Needs::RunningNode, state) => state.is_running && !state.is_doomed(),
        (Needs::AbsentNode, state) => !state.is_member,
        // A fault of a spare node's links can be asked for, but is not picked.
        (_, state) => state.is_member || pick.is_none() || Some(host) == layout.workload(),
    });
    let which = if needs == Needs::AbsentNode { "away" } else { "running" };
    match pick.map_or(hosts.len(), |pick| pick.of(hosts.len())) {
        _ if hosts.is_empty() => bail!("no node of its target was {which}"),
        count if count > hosts.len() => {
            bail!("it picks {count} nodes, and only {} of its target were {which}", hosts.len())
        }
        count => {
            let mut picked = dice.pick(hosts, count);
            picked.sort();
            Ok(picked)
        }
    }
}
