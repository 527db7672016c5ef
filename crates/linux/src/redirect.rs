//! Redirects traffic in the caller's network namespace: to a transparent proxy, to a DNS server, or through NAT to an
//! external node.

use crate::conntrack;
use crate::netlink::{LOOPBACK_INDEX, NetlinkSocket};
use crate::nftables::{self, NftCommand, NftExpressions, meta_equals, payload_equals};
use anyhow::{Context, Result};
use libc::{
    IPPROTO_TCP, IPPROTO_UDP, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST,
    NF_IP_PRI_NAT_SRC, NF_IP_PRI_RAW, NFT_META_IIF, NFT_META_L4PROTO, NFT_META_MARK, NFT_META_OIF, NFT_NAT_DNAT,
    NFT_NAT_SNAT, NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER,
};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_REPLACE};
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType};
use netlink_packet_route::rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange};
use netlink_packet_route::{AddressFamily, IpProtocol, RouteNetlinkMessage};
use std::io;
use std::net::{IpAddr, Ipv4Addr};

/// The routing table that delivers every packet locally.
const LOCAL_DELIVERY_TABLE: u8 = 77;
const DNS_PORT: u16 = 53;
const DNS_CHAIN: &str = "dns";
const INBOUND_CHAIN: &str = "in";
const LOOPBACK_CHAIN: &str = "own";
const NFTABLES_HINT: &str =
    "cannot add nftables rules; try: sudo modprobe -a nft_chain_nat nft_ct nft_nat nft_redir nft_socket";
const CONNTRACK_HINT: &str = "cannot remove tracked connections; try: sudo modprobe nf_conntrack_netlink";

// The offsets of fields in a TCP or UDP header, in an IPv4 header and in an IPv6 header.
const SOURCE_PORT: i32 = 0;
const DESTINATION_PORT: i32 = 2;
const DESTINATION_ADDRESS: i32 = 16;
const IPV6_DESTINATION_ADDRESS: i32 = 24;

/// Puts a transparent proxy in front of a server's TCP port, unseen by both the server and its clients.
///
/// Incoming connections are redirected to the proxy's port. The proxy connects to the server from each client's own
/// address, so everything that the server sends from its port is routed to loopback.
pub struct PortRedirect {
    /// The index of the interface through which clients connect.
    pub interface: u32,
    /// The server's port.
    pub port: u16,
    pub proxy_port: u16,
    /// A port on which nothing listens. Clients are sent there while the server is down, so that they are refused.
    pub closed_port: u16,
}

impl PortRedirect {
    /// Installs the redirection in the server's network namespace, for as long as that exists.
    pub fn install(&self) -> Result<()> {
        self.redirect_clients().context(NFTABLES_HINT)?;
        self.route_replies().context("cannot add a routing rule; the kernel needs IP_MULTIPLE_TABLES")
    }

    /// Installs the redirection in a namespace that only forwards packets to the server. The server then sees the
    /// proxy's address, and not the client's.
    pub fn install_on_gateway(&self) -> Result<()> {
        let redirect = self.inbound_rule(&[nftables::redirect(self.proxy_port)]);
        nftables::commit(&[NftCommand::add_table(), Self::inbound_chain(), redirect]).context(NFTABLES_HINT)
    }

    /// Matches TCP packets that have the server's port at `offset` in their header.
    fn has_server_port(&self, offset: i32) -> NftExpressions {
        let is_tcp = meta_equals(NFT_META_L4PROTO, &[IPPROTO_TCP as u8]);
        [is_tcp, payload_equals(NFT_PAYLOAD_TRANSPORT_HEADER, offset, &self.port.to_be_bytes())].concat()
    }

    fn inbound_chain() -> NftCommand {
        NftCommand::add_chain(INBOUND_CHAIN, "nat", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST)
    }

    /// Builds a rule that applies `rest` to the connections that clients make to the server's port.
    fn inbound_rule(&self, rest: &[NftExpressions]) -> NftCommand {
        let is_from_client = meta_equals(NFT_META_IIF, &self.interface.to_ne_bytes());
        NftCommand::add_rule(INBOUND_CHAIN, &[is_from_client, self.has_server_port(DESTINATION_PORT), rest.concat()])
    }

    fn redirect_clients(&self) -> io::Result<()> {
        // The proxy's connection to the server may have the same addresses and ports as a client's, so it is not
        // tracked.
        let untracked = |offset| {
            let is_local = meta_equals(NFT_META_OIF, &LOOPBACK_INDEX.to_ne_bytes());
            NftCommand::add_rule(LOOPBACK_CHAIN, &[is_local, self.has_server_port(offset), nftables::notrack()])
        };
        nftables::commit(&[
            NftCommand::add_table(),
            Self::inbound_chain(),
            self.inbound_rule(&[nftables::has_socket(), nftables::redirect(self.proxy_port)]),
            self.inbound_rule(&[nftables::redirect(self.closed_port)]),
            NftCommand::add_chain(LOOPBACK_CHAIN, "filter", NF_INET_LOCAL_OUT, NF_IP_PRI_RAW),
            untracked(SOURCE_PORT),
            untracked(DESTINATION_PORT),
        ])
    }

    /// Delivers locally, and so to the proxy, whatever the server sends from its port.
    fn route_replies(&self) -> Result<()> {
        let mut route = RouteMessage::default();
        route.header = RouteHeader {
            address_family: AddressFamily::Inet,
            table: LOCAL_DELIVERY_TABLE,
            protocol: RouteProtocol::Static,
            scope: RouteScope::Host,
            kind: RouteType::Local,
            ..RouteHeader::default()
        };
        route.attributes = vec![RouteAttribute::Oif(LOOPBACK_INDEX)];
        let mut rule = RuleMessage::default();
        rule.header.family = AddressFamily::Inet;
        rule.header.table = LOCAL_DELIVERY_TABLE;
        rule.header.action = RuleAction::ToTable;
        rule.attributes = vec![
            RuleAttribute::Iifname("lo".into()),
            RuleAttribute::IpProtocol(IpProtocol::Tcp),
            RuleAttribute::SourcePortRange(RulePortRange { start: self.port, end: self.port }),
        ];
        let netlink = NetlinkSocket::open()?;
        netlink.set_link_up(LOOPBACK_INDEX)?;
        netlink.request(RouteNetlinkMessage::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE)?;
        Ok(netlink.request(RouteNetlinkMessage::NewRule(rule), NLM_F_CREATE)?)
    }
}

/// Sets up NAT so that the node at `inner`, behind this namespace, has the address `outer` in that address's /16,
/// which is reached through `interface`. If `inner` is `None`, this namespace answers at `outer` itself again.
/// A [`PortRedirect`] takes precedence.
pub fn set_up_nat(interface: u32, outer: Ipv4Addr, inner: Option<Ipv4Addr>) -> Result<()> {
    let is_sent_to = |prefix: &[u8]| payload_equals(NFT_PAYLOAD_NETWORK_HEADER, DESTINATION_ADDRESS, prefix);
    let to_inner = inner.map(|inner| [is_sent_to(&outer.octets()), nftables::nat(NFT_NAT_DNAT, inner)].concat());
    let is_leaving = meta_equals(NFT_META_OIF, &interface.to_ne_bytes());
    let from_outer = [is_leaving, is_sent_to(&outer.octets()[..2]), nftables::nat(NFT_NAT_SNAT, outer)].concat();
    let mut commands = vec![NftCommand::add_table()];
    for (chain, hook, priority, rule) in [
        ("arriving", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST + 1, to_inner.clone()),
        ("local", NF_INET_LOCAL_OUT, NF_IP_PRI_NAT_DST, to_inner),
        ("leaving", NF_INET_POST_ROUTING, NF_IP_PRI_NAT_SRC, Some(from_outer)),
    ] {
        commands.push(NftCommand::add_chain(chain, "nat", hook, priority));
        commands.push(NftCommand::flush_chain(chain));
        commands.extend(rule.map(|rule| NftCommand::add_rule(chain, &[rule])));
    }
    nftables::commit(&commands).context(NFTABLES_HINT)
}

/// Sends the UDP queries that this namespace's programs make to each server to the port on loopback that comes with it.
/// Packets from a socket with a mark are exempt, so that whoever listens there can still ask those servers.
pub fn redirect_dns(servers: &[(IpAddr, u16)]) -> Result<()> {
    let rule = |&(server, port): &(IpAddr, u16)| {
        let is_to_server = match server {
            IpAddr::V4(ip) => payload_equals(NFT_PAYLOAD_NETWORK_HEADER, DESTINATION_ADDRESS, &ip.octets()),
            IpAddr::V6(ip) => payload_equals(NFT_PAYLOAD_NETWORK_HEADER, IPV6_DESTINATION_ADDRESS, &ip.octets()),
        };
        let expressions = [
            meta_equals(NFT_META_L4PROTO, &[IPPROTO_UDP as u8]),
            meta_equals(NFT_META_MARK, &0u32.to_ne_bytes()),
            is_to_server,
            payload_equals(NFT_PAYLOAD_TRANSPORT_HEADER, DESTINATION_PORT, &DNS_PORT.to_be_bytes()),
            nftables::redirect(port),
        ];
        NftCommand::add_rule(DNS_CHAIN, &expressions)
    };
    let commands_for = |servers: Vec<&(IpAddr, u16)>| {
        // Docker redirects its own server's port at the usual priority.
        let chain = NftCommand::add_chain(DNS_CHAIN, "nat", NF_INET_LOCAL_OUT, NF_IP_PRI_NAT_DST - 1);
        let start = [NftCommand::add_table(), chain, NftCommand::flush_chain(DNS_CHAIN)];
        if servers.is_empty() { Vec::new() } else { start.into_iter().chain(servers.into_iter().map(rule)).collect() }
    };
    let (ipv4, ipv6) = servers.iter().partition(|(server, _)| server.is_ipv4());
    let mut commands = commands_for(ipv4);
    commands.extend(commands_for(ipv6).into_iter().map(NftCommand::for_ipv6));
    nftables::commit(&commands).context(NFTABLES_HINT)?;
    conntrack::forget_udp_flows(DNS_PORT).context(CONNTRACK_HINT)
}

/// Removes every redirection that faultload has made in this namespace, also for the sockets that have used one for DNS.
pub fn remove_all() -> Result<()> {
    // Making the table first keeps this from failing if there is none.
    let commands = [NftCommand::add_table(), NftCommand::delete_table()];
    nftables::commit(&commands).context("cannot remove nftables rules")?;
    match nftables::commit(&commands.map(NftCommand::for_ipv6)) {
        // The kernel has no nftables for IPv6.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EAFNOSUPPORT)) => {}
        removed => removed.context("cannot remove nftables rules")?,
    }
    conntrack::forget_udp_flows(DNS_PORT).context(CONNTRACK_HINT)
}
