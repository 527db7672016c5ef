//! Puts a proxy in front of a TCP port of this network namespace, unseen by both the server and its clients.
//!
//! Connections that come in for the port are redirected to the proxy's. The proxy connects to the server from each
//! client's own address, so all that the server sends from its port is routed to loopback.

use crate::netlink::{NetlinkSocket, attribute};
use anyhow::{Context, Result};
use libc::*;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, send, socket};
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

const LOOPBACK: u32 = 1;
const ROUTING_TABLE: u8 = 77;
const TABLE: &[u8] = b"faultload\0";
const NFTABLES_HINT: &str =
    "cannot add nftables rules; try: sudo modprobe -a nft_chain_nat nft_ct nft_nat nft_redir nft_socket";

// Offsets in a TCP header.
const SOURCE_PORT: u32 = 0;
const DESTINATION_PORT: u32 = 2;

pub struct PortRedirect {
    /// The index of the interface by which clients come.
    pub interface: u32,
    pub port: u16,
    pub proxy_port: u16,
    /// Nothing listens there. Clients are sent to it while the server is down, so that they are refused.
    pub closed_port: u16,
}

fn int_attribute(kind: u16, value: impl TryInto<i32>) -> Vec<u8> {
    attribute(kind, &value.try_into().unwrap_or_default().to_be_bytes())
}

fn nested(kind: u16, parts: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED as u16, &parts.concat())
}

/// The attributes' numbers, here and below, are those of `linux/netfilter/nf_tables.h`.
fn expression(name: &str, attributes: &[Vec<u8>]) -> Vec<u8> {
    nested(1, &[attribute(1, format!("{name}\0").as_bytes()), nested(2, attributes)])
}

fn equals(load: Vec<u8>, value: &[u8]) -> Vec<u8> {
    let operands = [int_attribute(1, NFT_REG_1), int_attribute(2, NFT_CMP_EQ), nested(3, &[attribute(1, value)])];
    [load, expression("cmp", &operands)].concat()
}

fn meta(key: c_int) -> Vec<u8> {
    expression("meta", &[int_attribute(1, NFT_REG_1), int_attribute(2, key)])
}

fn payload_equals(header: c_int, offset: u32, value: &[u8]) -> Vec<u8> {
    let place = [
        int_attribute(1, NFT_REG_1),
        int_attribute(2, header),
        int_attribute(3, offset),
        int_attribute(4, value.len()),
    ];
    equals(expression("payload", &place), value)
}

fn immediate(value: &[u8]) -> Vec<u8> {
    expression("immediate", &[int_attribute(1, NFT_REG_1), nested(2, &[attribute(1, value)])])
}

type NftCommand = (c_int, Vec<Vec<u8>>);

fn chain(name: &[u8], kind: &[u8], hook: c_int, priority: i32) -> NftCommand {
    let hook = nested(4, &[int_attribute(1, hook), int_attribute(2, priority)]);
    (NFT_MSG_NEWCHAIN, vec![attribute(1, TABLE), attribute(3, name), hook, attribute(7, kind)])
}

fn rule(chain: &[u8], expressions: &[Vec<u8>]) -> NftCommand {
    (NFT_MSG_NEWRULE, vec![attribute(1, TABLE), attribute(2, chain), nested(4, expressions)])
}

fn table() -> NftCommand {
    (NFT_MSG_NEWTABLE, vec![attribute(1, TABLE)])
}

fn redirect(port: u16) -> Vec<u8> {
    const PORT_IS_GIVEN: u32 = 2;
    [
        immediate(&port.to_be_bytes()),
        expression("redir", &[int_attribute(1, NFT_REG_1), int_attribute(3, PORT_IS_GIVEN)]),
    ]
    .concat()
}

fn message(kind: c_int, flags: c_int, header: [u8; 4], attributes: &[Vec<u8>]) -> Vec<u8> {
    crate::netlink::message(kind as u16, flags, &[&header[..], &attributes.concat()].concat())
}

/// Makes all the changes, or none.
fn commit(changes: &[NftCommand]) -> io::Result<()> {
    let socket = socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkNetFilter)?;
    let bracket = |kind| message(kind, 0, [0, 0, 0, NFNL_SUBSYS_NFTABLES as u8], &[]);
    let (flags, family) = (NLM_F_CREATE | NLM_F_APPEND | NLM_F_ACK, [NFPROTO_IPV4 as u8, 0, 0, 0]);
    let change =
        |(kind, attributes): &(_, Vec<_>)| message(NFNL_SUBSYS_NFTABLES << 8 | kind, flags, family, attributes);
    let batch = [bracket(NFNL_MSG_BATCH_BEGIN), changes.iter().flat_map(change).collect(), bracket(NFNL_MSG_BATCH_END)];
    send(socket.as_raw_fd(), &batch.concat(), MsgFlags::empty())?;
    changes.iter().try_for_each(|_| crate::netlink::read_ack(&socket, MsgFlags::MSG_DONTWAIT))
}

impl PortRedirect {
    /// It lasts as long as the namespace.
    pub fn install(&self) -> Result<()> {
        self.redirect_clients().context(NFTABLES_HINT)?;
        self.route_replies().context("cannot add a routing rule; the kernel needs IP_MULTIPLE_TABLES")
    }

    /// For a namespace that only passes packets on to the server. That sees the proxy's address, and not the client's.
    pub fn install_on_gateway(&self) -> Result<()> {
        let changes = [table(), Self::prerouting_chain(), self.inbound_rule(&[redirect(self.proxy_port)])];
        commit(&changes).context(NFTABLES_HINT)
    }

    fn port_rule(&self, chain: &[u8], (side, interface): (c_int, u32), offset: u32, rest: &[Vec<u8>]) -> NftCommand {
        let expressions = [
            equals(meta(side), &interface.to_ne_bytes()),
            equals(meta(NFT_META_L4PROTO), &[IPPROTO_TCP as u8]),
            payload_equals(NFT_PAYLOAD_TRANSPORT_HEADER, offset, &self.port.to_be_bytes()),
            rest.concat(),
        ];
        rule(chain, &expressions)
    }

    fn prerouting_chain() -> NftCommand {
        chain(b"in\0", b"nat\0", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST)
    }

    fn inbound_rule(&self, rest: &[Vec<u8>]) -> NftCommand {
        self.port_rule(b"in\0", (NFT_META_IIF, self.interface), DESTINATION_PORT, rest)
    }

    fn redirect_clients(&self) -> io::Result<()> {
        // The proxy's connection to the server may have the very addresses and ports of a client's.
        let untracked =
            |offset| self.port_rule(b"own\0", (NFT_META_OIF, LOOPBACK), offset, &[expression("notrack", &[])]);
        // Whatever is asked about the packet's socket, the rule ends there if it has none.
        let has_listener = expression("socket", &[int_attribute(1, 0), int_attribute(2, NFT_REG_1)]);
        commit(&[
            table(),
            Self::prerouting_chain(),
            self.inbound_rule(&[has_listener, redirect(self.proxy_port)]),
            self.inbound_rule(&[redirect(self.closed_port)]),
            chain(b"own\0", b"filter\0", NF_INET_LOCAL_OUT, NF_IP_PRI_RAW),
            untracked(SOURCE_PORT),
            untracked(DESTINATION_PORT),
        ])
    }

    fn route_replies(&self) -> Result<()> {
        const FRA_IIFNAME: u16 = 3;
        const FRA_IP_PROTO: u16 = 22;
        const FRA_SPORT_RANGE: u16 = 23;
        const FR_ACT_TO_TBL: u8 = 1;
        let header =
            |protocol, scope, kind| vec![AF_INET as u8, 0, 0, 0, ROUTING_TABLE, protocol, scope, kind, 0, 0, 0, 0];
        let route = [header(RTPROT_STATIC, RT_SCOPE_HOST, RTN_LOCAL), attribute(RTA_OIF, &LOOPBACK.to_ne_bytes())];
        let rule = [
            header(0, 0, FR_ACT_TO_TBL),
            attribute(FRA_IIFNAME, b"lo\0"),
            attribute(FRA_IP_PROTO, &[IPPROTO_TCP as u8]),
            attribute(FRA_SPORT_RANGE, &self.port.to_ne_bytes().repeat(2)),
        ];
        let netlink = NetlinkSocket::open()?;
        netlink.set_link_up(LOOPBACK)?;
        netlink.request(RTM_NEWROUTE, NLM_F_CREATE | NLM_F_REPLACE, &route)?;
        Ok(netlink.request(RTM_NEWRULE, NLM_F_CREATE, &rule)?)
    }
}

/// Has the machine behind this namespace go by the `outer` address in that address's /16, which is reached by
/// `interface`. With no `inner` one, this namespace answers for itself again. A [`Diversion`] goes first.
pub fn set_up_nat(interface: u32, outer: Ipv4Addr, inner: Option<Ipv4Addr>) -> Result<()> {
    const DESTINATION: u32 = 16;
    let is_for = |start: &[u8]| payload_equals(NFT_PAYLOAD_NETWORK_HEADER, DESTINATION, start);
    let nat = |kind, address: Ipv4Addr| {
        let how = [int_attribute(1, kind), int_attribute(2, NFPROTO_IPV4), int_attribute(3, NFT_REG_1)];
        [immediate(&address.octets()), expression("nat", &how)].concat()
    };
    let hooks: [(&[u8], _, _); 3] = [
        (b"arriving\0", NF_INET_PRE_ROUTING, NF_IP_PRI_NAT_DST + 1),
        (b"local\0", NF_INET_LOCAL_OUT, NF_IP_PRI_NAT_DST),
        (b"leaving\0", NF_INET_POST_ROUTING, NF_IP_PRI_NAT_SRC),
    ];
    let mut changes = vec![table()];
    for (name, hook, priority) in hooks {
        changes.push(chain(name, b"nat\0", hook, priority));
        changes.push((NFT_MSG_DELRULE, vec![attribute(1, TABLE), attribute(2, name)]));
        if hook == NF_INET_POST_ROUTING {
            let leaves = equals(meta(NFT_META_OIF), &interface.to_ne_bytes());
            changes.push(rule(name, &[leaves, is_for(&outer.octets()[..2]), nat(NFT_NAT_SNAT, outer)]));
        } else {
            changes.extend(inner.map(|inner| rule(name, &[is_for(&outer.octets()), nat(NFT_NAT_DNAT, inner)])));
        }
    }
    commit(&changes).context(NFTABLES_HINT)
}
