//! What only nodes that were there already need of the director.

use super::context::RunContext;
use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use ipnet::IpNet;
use node::describe_status;
use node::protocol::NodeAgentRequest;
use std::time::Duration;

impl RunContext {
    /// Whether anything could happen to traffic on its way.
    fn is_traffic_intercepted(&self) -> bool {
        let (experiment, layout) = (&self.variant.experiment, &self.variant.layout);
        crate::requirements::is_emulated(experiment)
            || !crate::faults::message::proxied_ports(experiment, layout).is_empty()
    }

    /// A node has started with these addresses, which may have been another's before.
    pub(super) async fn update_routes(&self, index: usize, addresses: Vec<IpNet>) -> Result<()> {
        self.nodes.iter().for_each(|node| node.addresses.borrow_mut().retain(|it| !addresses.contains(it)));
        self.nodes[index].addresses.replace(addresses);
        let (host_infos, is_handled) = (&self.variant.layout.hosts, self.is_traffic_intercepted());
        if !is_handled && host_infos.iter().all(|host_info| host_info.external.is_some()) {
            return Ok(());
        }
        let table: Vec<_> = self.nodes.iter().filter(|_| is_handled).map(|it| it.addresses.borrow().clone()).collect();
        let tell = async |host: usize| {
            let told = self.nodes[host].host.request(NodeAgentRequest::UpdateRoutes(table.clone())).await;
            told.with_context(|| format!("cannot connect {} to the experiment's network", host_infos[host].name))
        };
        try_join_all((0..host_infos.len()).filter(|&host| host_infos[host].external.is_some()).map(&tell))
            .await
            .map(drop)
    }

    pub(super) fn is_restarted_by_manager(&self, index: usize) -> bool {
        self.variant.layout.hosts[index].external.is_some_and(|traits| traits.restarts_on_failure)
    }

    /// A node may have failed until the others were ready, and its manager waits longer each time.
    pub(super) async fn wait_for_managed_nodes(&self) -> Result<()> {
        const LONGEST_WAIT: Duration = Duration::from_secs(70);
        for (_, node) in self.nodes.iter().enumerate().filter(|(index, _)| self.is_restarted_by_manager(*index)) {
            let is_back = node.wait_for_state(|state| state.is_ready || (!state.is_running && state.exit_status == 0));
            if tokio::time::timeout(LONGEST_WAIT, is_back).await.is_err() {
                bail!(node.message_with_log(&format!(
                    "ended with {} before any fault",
                    describe_status(node.current_state().exit_status)
                )));
            }
        }
        Ok(())
    }

    /// Its manager or its owner has started it again.
    pub(super) async fn handle_external_restart(&'static self, index: usize, was_kept_down: bool) -> Result<()> {
        let node = &self.nodes[index];
        if !node.current_state().is_running {
            if was_kept_down {
                node.state
                    .send_modify(|state| state.unexpected_restart = Some((state.generation + 1, self.measured_s())));
            }
            self.announce(format!("{} was started again", node.name));
            self.start_node(index).await.unwrap_or_else(|error| self.recorder.note_failure(format!("{error:#}.")));
        }
        Ok(())
    }

    pub(super) fn note_shared_networks(&self) {
        let existing = self.variant.layout.hosts.iter().filter(|host_info| host_info.external.is_some());
        for host_info in
            existing.clone().filter(|host_info| host_info.external.is_some_and(|traits| traits.shares_network))
        {
            if self.is_traffic_intercepted() && existing.clone().count() > 1 {
                self.recorder.note(format!(
                    "{} has no network of its own, so only its traffic with the workload and with nodes that the \
                    experiment starts can meet a fault.",
                    host_info.name
                ));
            }
        }
    }
}
