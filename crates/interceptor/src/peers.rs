//! The clients to which a rule or a toxic is kept.

use anyhow::{Context, Result};
use ipnet::IpNet;
use std::net::IpAddr;

/// A set of clients, given by their addresses or networks. The default is all clients.
#[derive(Clone, Default, PartialEq)]
pub struct PeerFilter(Vec<IpNet>);

impl PeerFilter {
    /// Parses a list of addresses and networks. An empty list means all clients.
    pub fn parse(peers: &[String]) -> Result<Self> {
        let parse = |peer: &String| {
            let address = || peer.trim().parse::<IpAddr>().ok().map(|address| address.to_canonical().into());
            let network = peer.trim().parse().ok().or_else(address);
            network.with_context(|| format!("the peer {peer} is no address; write one as 10.0.0.7 or 10.0.0.0/24"))
        };
        peers.iter().map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn includes(&self, peer: IpAddr) -> bool {
        self.0.is_empty() || self.0.iter().any(|network| network.contains(&peer.to_canonical()))
    }

    /// Returns the clients' networks, of which there are none if all clients are meant.
    pub fn networks(&self) -> &[IpNet] {
        &self.0
    }
}
