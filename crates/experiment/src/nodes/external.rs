//! What only external nodes need of a run: routes through the emulated network, and waiting for their managers to
//! restart them.

use super::handle::NodeHandle;
use super::readiness::is_restarted_by_manager;
use crate::run::{ExperimentRunContext, RunNetworkEmulation};
use anyhow::{Context, Result, bail};
use futures_util::future::{join_all, try_join_all};
use ipnet::IpNet;
use node::describe_status;
use node::protocol::NodeAgentJob;
use std::time::Duration;
use tokio::time::timeout;

/// The longest that Docker or systemd waits before it starts a failed node again, with some margin.
pub(super) const MAX_MANAGER_BACKOFF: Duration = Duration::from_secs(70);
/// The longest that the end of a run waits for the agent of an external node to withdraw its routes.
const MAX_LEAVE_TIME: Duration = Duration::from_secs(10);

/// Whether traffic has to pass the emulator or a proxy, so that external nodes must be routed through them.
fn is_traffic_intercepted(run: &ExperimentRunContext) -> bool {
    let experiment = &run.variant.experiment;
    experiment.is_network_emulated() || !experiment.proxied_ports(run.layout()).is_empty()
}

fn is_external(run: &ExperimentRunContext, node: &NodeHandle) -> bool {
    run.layout().hosts[node.index].external.is_some()
}

/// Tells every external node that one of them has started with these addresses, which may have been another's before.
pub(super) async fn update_routes(
    run: &ExperimentRunContext,
    nodes: &[NodeHandle],
    started: &NodeHandle,
    addresses: Vec<IpNet>,
) -> Result<()> {
    for node in nodes {
        node.addresses.borrow_mut().retain(|address| !addresses.contains(address));
    }
    let is_intercepted = is_traffic_intercepted(run);
    if !is_intercepted && nodes.iter().all(|node| is_external(run, node)) {
        started.addresses.replace(addresses);
        return Ok(());
    }
    let update = async |node: &NodeHandle| {
        let table = nodes.iter().filter(|_| is_intercepted).map(|node| node.addresses.borrow().clone()).collect();
        let updated = node.agent.update_routes(table).await;
        updated.with_context(|| format!("cannot connect {} to the experiment's network", node.name))
    };
    // The others may send to the node through the switch only once its own gateway is there.
    update(started).await?;
    started.addresses.replace(addresses);
    let others = nodes.iter().filter(|node| node.index != started.index && is_external(run, node));
    try_join_all(others.map(&update)).await.map(drop)
}

/// Gives the traffic among external nodes its own routes back, and delivers what is still on its way through the
/// switch. Those nodes outlive the run, and would lose whatever they sent to the switch after its end.
pub async fn leave_network(run: &ExperimentRunContext, nodes: &[NodeHandle], network: &RunNetworkEmulation) {
    let external: Vec<_> = nodes.iter().filter(|node| is_external(run, node)).collect();
    if external.len() < 2 || !is_traffic_intercepted(run) {
        return;
    }
    let withdraw = async |node: &NodeHandle| {
        node.addresses.take();
        // If this fails, the undo journal still removes the routes together with the interface.
        let _ = timeout(MAX_LEAVE_TIME, node.agent.update_routes(Vec::new())).await;
    };
    join_all(external.into_iter().map(&withdraw)).await;
    network.drain();
}

/// Waits for the nodes that their manager restarts. Such a node may have failed until the others were ready, and its
/// manager waits longer after each failure.
pub async fn wait_for_managed_nodes(run: &ExperimentRunContext, nodes: &[NodeHandle]) -> Result<()> {
    for node in nodes.iter().filter(|node| is_restarted_by_manager(&run.variant, node.index)) {
        let is_back = node.wait_for_state(|state| state.is_ready || (!state.is_running && state.exit_status == 0));
        if timeout(MAX_MANAGER_BACKOFF, is_back).await.is_err() {
            let status = describe_status(node.current_state().exit_status);
            bail!(node.message_with_log(&format!("ended with {status} before any fault")));
        }
    }
    Ok(())
}

/// Leaves a note for each external node whose traffic with other external nodes no fault can reach.
pub fn note_shared_networks(run: &ExperimentRunContext) {
    let external = || run.layout().hosts.iter().filter_map(|host| Some((&host.name, host.external?)));
    if external().count() < 2 || !is_traffic_intercepted(run) {
        return;
    }
    for (name, _) in external().filter(|(_, traits)| traits.shares_network) {
        run.recorder.note(format!(
            "{name} has no network of its own, so only its traffic with the workload and with nodes that the \
            experiment starts can meet a fault."
        ));
    }
}

/// Syncs what the containers that can lose power have written while they started. A real service was set up long before.
pub async fn sync_disks(run: &ExperimentRunContext, nodes: &[NodeHandle]) -> Result<()> {
    for node in nodes.iter().filter(|node| is_external(run, node)) {
        if faults::node_features(&run.variant.experiment.faults, run.layout(), node.index)
            .disk
            .is_some_and(|disk| disk.loses_power)
        {
            let synced = node.agent.spawn_job(NodeAgentJob::Sync).wait().await;
            synced.with_context(|| format!("cannot sync the disk of {}", node.name))?;
        }
    }
    Ok(())
}
