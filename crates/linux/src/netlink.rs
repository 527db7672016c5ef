//! Makes and configures network interfaces, addresses and routes through rtnetlink.

use anyhow::{Context, Result};
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NLM_F_REQUEST, NLMSG_ERROR, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoBridge, InfoData, InfoKind, InfoVeth, LinkAttribute, LinkFlags, LinkInfo, LinkMessage,
};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage, RouteProtocol, RouteScope, RouteType};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use nix::sys::socket::{self, MsgFlags, SockFlag, SockProtocol, SockType};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// The interface index of `lo` in every network namespace.
pub const LOOPBACK_INDEX: u32 = 1;
const CREATE_NEW: u16 = NLM_F_CREATE | NLM_F_EXCL;

/// An rtnetlink socket. It acts on the network namespace in which it was opened.
pub struct NetlinkSocket(OwnedFd);

/// The settings of a new veth pair: two interfaces that are joined as if by a cable, one in the socket's network
/// namespace and one in another.
pub struct VethPairConfig<'a> {
    /// The index of the end in the socket's namespace.
    pub index: u32,
    /// The index of the bridge that this end is a port of.
    pub bridge: Option<u32>,
    pub peer: VethPeer<'a>,
    /// Whether the peer must segment its packets. Otherwise it sends up to 64 KiB of a TCP stream as one frame.
    pub disable_gso: bool,
}

/// The end of a veth pair that is made in another network namespace.
pub struct VethPeer<'a> {
    pub name: &'a str,
    pub index: u32,
    pub mac_address: [u8; 6],
    pub namespace: BorrowedFd<'a>,
}

/// A route to a single address that is reached directly through an interface, with no gateway.
#[derive(Clone, Copy, PartialEq)]
pub struct HostRoute {
    pub destination: IpAddr,
    pub interface: u32,
    /// The source address that new connections on this route get.
    pub source: Option<IpAddr>,
}

impl HostRoute {
    fn message(self) -> RouteMessage {
        let prefix_length = if self.destination.is_ipv4() { 32 } else { 128 };
        let mut route = direct_route(self.destination, prefix_length, self.interface);
        route.attributes.extend(self.source.map(|source| RouteAttribute::PrefSource(source.into())));
        route
    }
}

fn address_family(address: IpAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 }
}

/// Describes a route of the main table that has no gateway.
fn direct_route(destination: IpAddr, prefix_length: u8, interface: u32) -> RouteMessage {
    let mut route = RouteMessage::default();
    route.header = RouteHeader {
        address_family: address_family(destination),
        destination_prefix_length: prefix_length,
        table: RouteHeader::RT_TABLE_MAIN,
        protocol: RouteProtocol::Static,
        scope: RouteScope::Link,
        kind: RouteType::Unicast,
        ..RouteHeader::default()
    };
    route.attributes = vec![RouteAttribute::Destination(destination.into()), RouteAttribute::Oif(interface)];
    route
}

/// Describes an interface. The given flags are set, and all others are left as they are.
fn link(index: u32, flags: LinkFlags, attributes: Vec<LinkAttribute>) -> LinkMessage {
    let mut link = LinkMessage::default();
    link.header.index = index;
    link.header.flags = flags;
    link.header.change_mask = flags;
    link.attributes = attributes;
    link
}

/// Builds the attribute that makes a new interface one end of a veth pair.
fn veth_with_peer(peer: LinkMessage) -> LinkAttribute {
    LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Veth), LinkInfo::Data(InfoData::Veth(InfoVeth::Peer(peer)))])
}

pub(crate) fn open_socket(protocol: SockProtocol) -> io::Result<OwnedFd> {
    Ok(socket::socket(socket::AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?)
}

/// Encodes a request of any netlink protocol.
pub(crate) fn encode_request(payload: impl NetlinkSerializable, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::new(NetlinkHeader::default(), NetlinkPayload::InnerMessage(payload));
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// Reads the kernel's acknowledgement of one request, skipping the data that the request asked for.
pub(crate) fn read_ack(socket: &OwnedFd, flags: MsgFlags) -> io::Result<()> {
    // Only the start of each message is read: a `struct nlmsghdr`, and the error number of a `struct nlmsgerr`.
    let mut reply = [0; 20];
    while reply[4..6] != NLMSG_ERROR.to_ne_bytes() {
        socket::recv(socket.as_raw_fd(), &mut reply, flags)?;
    }
    match i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

impl NetlinkSocket {
    pub fn open() -> Result<Self> {
        Ok(Self(open_socket(SockProtocol::NetlinkRoute)?))
    }

    /// Sends a request, and waits for the kernel to acknowledge it.
    pub(crate) fn request(&self, message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        socket::send(self.0.as_raw_fd(), &encode_request(message, NLM_F_ACK | flags), MsgFlags::empty())?;
        read_ack(&self.0, MsgFlags::empty())
    }

    /// Makes a bridge that is up, and that floods multicast frames to all of its ports.
    pub fn add_bridge(&self, index: u32) -> Result<()> {
        let settings = InfoData::Bridge(vec![InfoBridge::MulticastSnooping(false)]);
        let info = LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Bridge), LinkInfo::Data(settings)]);
        self.request(RouteNetlinkMessage::NewLink(link(index, LinkFlags::Up, vec![info])), CREATE_NEW)
            .context("cannot make a bridge; try: sudo modprobe bridge")
    }

    /// Makes a veth pair. The end in this namespace is up, and the peer is down.
    pub fn add_veth_pair(&self, VethPairConfig { index, bridge, peer, disable_gso }: VethPairConfig) -> Result<()> {
        let mut peer_attributes = vec![
            LinkAttribute::IfName(peer.name.into()),
            LinkAttribute::Address(peer.mac_address.into()),
            LinkAttribute::NetNsFd(peer.namespace.as_raw_fd()),
        ];
        if disable_gso {
            peer_attributes.push(LinkAttribute::GsoMaxSegs(1));
        }
        let mut attributes = vec![LinkAttribute::IfName(format!("cable{index}"))];
        attributes.extend(bridge.map(LinkAttribute::Controller));
        attributes.push(veth_with_peer(link(peer.index, LinkFlags::empty(), peer_attributes)));
        self.request(RouteNetlinkMessage::NewLink(link(index, LinkFlags::Up, attributes)), CREATE_NEW)
            .context("cannot make a veth pair; try: sudo modprobe veth")
    }

    /// Makes a veth pair whose ends have the same name and index, one here and one in `peer_namespace`. They share a
    /// MAC address and use no ARP, so whatever is routed to one comes out of the other. Both are down.
    pub fn add_point_to_point_veth(&self, name: &str, index: u32, peer_namespace: BorrowedFd) -> Result<()> {
        let attributes = vec![LinkAttribute::IfName(name.into()), LinkAttribute::Address(vec![2, 0, 10, 78, 0, 1])];
        let mut end = link(index, LinkFlags::Noarp, attributes);
        let mut peer = end.clone();
        peer.attributes.push(LinkAttribute::NetNsFd(peer_namespace.as_raw_fd()));
        end.attributes.push(veth_with_peer(peer));
        self.request(RouteNetlinkMessage::NewLink(end), CREATE_NEW).context("cannot make a veth pair")
    }

    /// Removes an interface, with its routes and its veth peer. It is no error if there is no such interface.
    pub fn remove_interface(&self, name: &str) -> Result<()> {
        let interface = link(0, LinkFlags::empty(), vec![LinkAttribute::IfName(name.into())]);
        match self.request(RouteNetlinkMessage::DelLink(interface), 0) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            done => done.with_context(|| format!("cannot remove {name}")),
        }
    }

    /// Adds a route. It takes precedence over an earlier route to the same address, without replacing it.
    pub fn add_route(&self, route: HostRoute) -> Result<()> {
        self.request(RouteNetlinkMessage::NewRoute(route.message()), NLM_F_CREATE)
            .with_context(|| format!("cannot add a route to {}", route.destination))
    }

    pub fn remove_route(&self, route: HostRoute) -> Result<()> {
        self.request(RouteNetlinkMessage::DelRoute(route.message()), 0).context("cannot remove a route")
    }

    pub fn set_link_up(&self, index: u32) -> Result<()> {
        self.request(RouteNetlinkMessage::NewLink(link(index, LinkFlags::Up, Vec::new())), 0)
            .context("cannot bring up an interface")
    }

    /// Makes the kernel act at once on a pending change of an interface's carrier, by asking about the interface.
    pub fn sync_carrier(&self, index: u32) -> Result<()> {
        self.request(RouteNetlinkMessage::GetLink(link(index, LinkFlags::empty(), Vec::new())), 0)
            .context("cannot look at an interface")
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix_length: u8) -> Result<()> {
        let broadcast = address | Ipv4Addr::from_bits(u32::MAX >> prefix_length);
        let mut message = AddressMessage::default();
        message.header.family = AddressFamily::Inet;
        message.header.prefix_len = prefix_length;
        message.header.index = index;
        message.attributes = vec![AddressAttribute::Local(address.into()), AddressAttribute::Broadcast(broadcast)];
        self.request(RouteNetlinkMessage::NewAddress(message), CREATE_NEW)
            .context("cannot give an interface its address")
    }

    /// Adds a permanent neighbour entry, which needs no ARP and does not count towards the machine's limit on entries.
    pub fn add_neighbour(&self, index: u32, address: impl Into<IpAddr>, mac_address: [u8; 6]) -> Result<()> {
        let address = address.into();
        let mut message = NeighbourMessage::default();
        message.header.family = address_family(address);
        message.header.ifindex = index;
        message.header.state = NeighbourState::Permanent;
        message.attributes = vec![
            NeighbourAttribute::Destination(address.into()),
            NeighbourAttribute::LinkLayerAddress(mac_address.into()),
        ];
        self.request(RouteNetlinkMessage::NewNeighbour(message), NLM_F_CREATE | NLM_F_REPLACE)
            .context("cannot add a neighbour")
    }

    /// Routes multicasts and broadcasts (224.0.0.0/3) through an interface. A host has no default route for them.
    pub fn add_multicast_route(&self, index: u32) -> Result<()> {
        let route = direct_route(Ipv4Addr::new(224, 0, 0, 0).into(), 3, index);
        self.request(RouteNetlinkMessage::NewRoute(route), CREATE_NEW).context("cannot add a route")
    }
}
