//! What only nodes that were there already need of the director.

use super::stage::Stage;
use crate::host::describe_status;
use crate::host::protocol::Request;
use crate::network;
use anyhow::{Context, Result, bail};
use futures_util::future::try_join_all;
use ipnet::IpNet;
use std::time::Duration;

impl Stage {
    /// Whether anything could happen to traffic on its way.
    fn is_traffic_handled(&self) -> bool {
        let (experiment, layout) = (&self.variant.experiment, &self.variant.layout);
        network::is_emulated(experiment) || !crate::faults::message::fronted_ports(experiment, layout).is_empty()
    }

    /// A node has started with these addresses, which may have been another's before.
    pub(super) async fn route(&self, index: usize, addresses: Vec<IpNet>) -> Result<()> {
        self.nodes.iter().for_each(|node| node.addresses.borrow_mut().retain(|it| !addresses.contains(it)));
        self.nodes[index].addresses.replace(addresses);
        let (places, is_handled) = (&self.variant.layout.hosts, self.is_traffic_handled());
        if !is_handled && places.iter().all(|place| place.existing.is_some()) {
            return Ok(());
        }
        let table: Vec<_> = self.nodes.iter().filter(|_| is_handled).map(|it| it.addresses.borrow().clone()).collect();
        let tell = async |host: usize| {
            let told = self.nodes[host].host.ask(Request::Route(table.clone())).await;
            told.with_context(|| format!("cannot connect {} to the experiment's network", places[host].name))
        };
        try_join_all((0..places.len()).filter(|&host| places[host].existing.is_some()).map(&tell)).await.map(drop)
    }

    pub(super) fn manager_restarts(&self, index: usize) -> bool {
        self.variant.layout.hosts[index].existing.is_some_and(|nature| nature.restarts)
    }

    /// A node may have failed until the others were ready, and its manager waits longer each time.
    pub(super) async fn await_managers(&self) -> Result<()> {
        const LONGEST_WAIT: Duration = Duration::from_secs(70);
        for (_, node) in self.nodes.iter().enumerate().filter(|(index, _)| self.manager_restarts(*index)) {
            let is_back = node.until(|state| state.is_ready || (!state.is_running && state.status == 0));
            if tokio::time::timeout(LONGEST_WAIT, is_back).await.is_err() {
                bail!(node.with_log(&format!("ended with {} before any fault", describe_status(node.now().status))));
            }
        }
        Ok(())
    }

    /// Its manager or its owner has started it again.
    pub(super) async fn welcome_back(&'static self, index: usize, was_kept_down: bool) -> Result<()> {
        let node = &self.nodes[index];
        if !node.now().is_running {
            if was_kept_down {
                node.state.send_modify(|state| state.escape = Some((state.life + 1, self.now())));
            }
            self.announce(format!("{} was started again", node.name));
            self.start(index).await.unwrap_or_else(|error| self.recorder.object(format!("{error:#}.")));
        }
        Ok(())
    }

    pub(super) fn note_shared_networks(&self) {
        let existing = self.variant.layout.hosts.iter().filter(|place| place.existing.is_some());
        for place in existing.clone().filter(|place| place.existing.is_some_and(|nature| nature.shares_network)) {
            if self.is_traffic_handled() && existing.clone().count() > 1 {
                self.recorder.note(format!(
                    "{} has no network of its own, so only its traffic with the workload and with nodes that the \
                    experiment starts can meet a fault.",
                    place.name
                ));
            }
        }
    }
}
