//! Makes and sets up network interfaces. A [`Netlink`] belongs to the namespace in which it was opened.

use anyhow::{Context, Result};
use libc::*;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket};
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

const VETH_INFO_PEER: u16 = 1;
const CREATE: c_int = NLM_F_CREATE | NLM_F_EXCL;

pub struct NetlinkSocket(OwnedFd);

/// Two interfaces that are joined as if by a cable: one here, and one in another namespace.
pub struct Veth<'a> {
    pub index: u32,
    pub bridge: Option<u32>,
    /// The far end's name, index and hardware address, and its namespace.
    pub peer: (&'a str, u32, [u8; 6], BorrowedFd<'a>),
    /// Otherwise the far end hands over up to 64 KiB of a TCP stream as one frame.
    pub disable_gso: bool,
}

pub(crate) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// An `ifinfomsg`.
fn link_header(index: u32, up: bool) -> Vec<u8> {
    let flags = if up { IFF_UP as u32 } else { 0 };
    [0, index, flags, flags].map(u32::to_ne_bytes).concat()
}

fn family_and_bytes(address: IpAddr) -> (u8, Vec<u8>) {
    match address {
        IpAddr::V4(address) => (AF_INET as u8, address.octets().into()),
        IpAddr::V6(address) => (AF_INET6 as u8, address.octets().into()),
    }
}

fn name_attribute(name: &str) -> Vec<u8> {
    attribute(IFLA_IFNAME, &[name.as_bytes(), b"\0"].concat())
}

/// The way to one address, which is right at the other end of an interface.
#[derive(Clone, Copy, PartialEq)]
pub struct HostRoute {
    pub destination: IpAddr,
    pub interface: u32,
    /// The address that new connections come from.
    pub source: Option<IpAddr>,
}

impl HostRoute {
    fn message(self) -> [Vec<u8>; 4] {
        let (family, to) = family_and_bytes(self.destination);
        let length = 8 * to.len() as u8;
        [
            vec![family, length, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_LINK, RTN_UNICAST, 0, 0, 0, 0],
            attribute(RTA_DST, &to),
            attribute(RTA_OIF, &self.interface.to_ne_bytes()),
            self.source.map(|source| attribute(RTA_PREFSRC, &family_and_bytes(source).1)).unwrap_or_default(),
        ]
    }
}

fn link_info(name: &str, data: &[u8]) -> Vec<u8> {
    attribute(IFLA_LINKINFO, &[attribute(IFLA_INFO_KIND, name.as_bytes()), attribute(IFLA_INFO_DATA, data)].concat())
}

pub(crate) fn message(kind: u16, flags: c_int, body: &[u8]) -> Vec<u8> {
    let header = [16 + body.len() as u32, u32::from(kind) | ((NLM_F_REQUEST | flags) as u32) << 16, 0, 0];
    [header.map(u32::to_ne_bytes).as_flattened(), body].concat()
}

/// Reads past what was asked for, which comes first.
pub(crate) fn read_ack(socket: &OwnedFd, flags: MsgFlags) -> io::Result<()> {
    let mut reply = [0; 20];
    while reply[4..6] != (NLMSG_ERROR as u16).to_ne_bytes() {
        recv(socket.as_raw_fd(), &mut reply, flags)?;
    }
    match i32::from_ne_bytes([reply[16], reply[17], reply[18], reply[19]]) {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error)),
    }
}

impl NetlinkSocket {
    pub fn open() -> Result<Self> {
        Ok(Self(socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, SockProtocol::NetlinkRoute)?))
    }

    pub(crate) fn request(&self, kind: u16, flags: c_int, parts: &[Vec<u8>]) -> io::Result<()> {
        send(self.0.as_raw_fd(), &message(kind, NLM_F_ACK | flags, &parts.concat()), MsgFlags::empty())?;
        read_ack(&self.0, MsgFlags::empty())
    }

    pub fn add_bridge(&self, index: u32) -> Result<()> {
        const IFLA_BR_MCAST_SNOOPING: u16 = 23;
        let floods_multicast = attribute(IFLA_BR_MCAST_SNOOPING, &[0]);
        self.request(RTM_NEWLINK, CREATE, &[link_header(index, true), link_info("bridge", &floods_multicast)])
            .context("cannot make a bridge; try: sudo modprobe bridge")
    }

    pub fn add_veth(
        &self,
        Veth { index, bridge, peer: (name, far_index, address, namespace), disable_gso: sends_single_packets }: Veth,
    ) -> Result<()> {
        let far = [
            link_header(far_index, false),
            name_attribute(name),
            attribute(IFLA_ADDRESS, &address),
            attribute(IFLA_NET_NS_FD, &namespace.as_raw_fd().to_ne_bytes()),
            if sends_single_packets { attribute(IFLA_GSO_MAX_SEGS, &1u32.to_ne_bytes()) } else { Vec::new() },
        ];
        let name = name_attribute(&format!("cable{index}"));
        let master = bridge.map(|bridge| attribute(IFLA_MASTER, &bridge.to_ne_bytes())).unwrap_or_default();
        let parts =
            [link_header(index, true), name, master, link_info("veth", &attribute(VETH_INFO_PEER, &far.concat()))];
        self.request(RTM_NEWLINK, CREATE, &parts).context("cannot make a veth pair; try: sudo modprobe veth")
    }

    /// A veth pair that has this name and index both here and in `far`. Its ends have one hardware address and no
    /// ARP, so whatever is routed to one comes out of the other. They are down.
    pub fn add_point_to_point_veth(&self, name: &str, index: u32, far: BorrowedFd) -> Result<()> {
        let header = [0, index, IFF_NOARP as u32, IFF_NOARP as u32].map(u32::to_ne_bytes).concat();
        let end = [header, name_attribute(name), attribute(IFLA_ADDRESS, &[2, 0, 10, 78, 0, 1])].concat();
        let far = [end.clone(), attribute(IFLA_NET_NS_FD, &far.as_raw_fd().to_ne_bytes())].concat();
        self.request(RTM_NEWLINK, CREATE, &[end, link_info("veth", &attribute(VETH_INFO_PEER, &far))])
            .context("cannot make a veth pair")
    }

    /// With its routes, and the other end if it has one. It is no error if there is none.
    pub fn remove_interface(&self, name: &str) -> Result<()> {
        match self.request(RTM_DELLINK, 0, &[link_header(0, false), name_attribute(name)]) {
            Err(error) if error.raw_os_error() == Some(ENODEV) => Ok(()),
            done => done.with_context(|| format!("cannot remove {name}")),
        }
    }

    /// It goes before a route to the same address that was there, and does not replace it.
    pub fn add_route(&self, route: HostRoute) -> Result<()> {
        self.request(RTM_NEWROUTE, NLM_F_CREATE, &route.message())
            .with_context(|| format!("cannot add a route to {}", route.destination))
    }

    pub fn remove_route(&self, route: HostRoute) -> Result<()> {
        self.request(RTM_DELROUTE, 0, &route.message()).context("cannot remove a route")
    }

    pub fn set_link_up(&self, index: u32) -> Result<()> {
        self.request(RTM_NEWLINK, 0, &[link_header(index, true)]).context("cannot bring up an interface")
    }

    /// Asking about an interface has the kernel act at once on a change of its carrier.
    pub fn sync_carrier(&self, index: u32) -> Result<()> {
        self.request(RTM_GETLINK, 0, &[link_header(index, false)]).context("cannot look at an interface")
    }

    pub fn add_address(&self, index: u32, address: Ipv4Addr, prefix: u8) -> Result<()> {
        let message = [[AF_INET as u8, prefix, 0, 0], index.to_ne_bytes()].concat();
        let broadcast = address | Ipv4Addr::from_bits(u32::MAX >> prefix);
        let parts = [message, attribute(IFA_LOCAL, &address.octets()), attribute(IFA_BROADCAST, &broadcast.octets())];
        self.request(RTM_NEWADDR, CREATE, &parts).context("cannot give an interface its address")
    }

    /// Such an entry needs no ARP, and does not count towards the machine's limit on neighbours.
    pub fn add_neighbour(&self, index: u32, address: impl Into<IpAddr>, hardware: [u8; 6]) -> Result<()> {
        let (family, address) = family_and_bytes(address.into());
        let message = [family.into(), index, NUD_PERMANENT.into()].map(u32::to_ne_bytes).concat();
        let parts = [message, attribute(NDA_DST, &address), attribute(NDA_LLADDR, &hardware)];
        self.request(RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, &parts).context("cannot add a neighbour")
    }

    /// Has broadcasts and multicasts leave by this interface. Nothing else can, as there is no gateway.
    pub fn add_multicast_route(&self, index: u32) -> Result<()> {
        let message =
            vec![AF_INET as u8, 3, 0, 0, RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_LINK, RTN_UNICAST, 0, 0, 0, 0];
        let parts = [message, attribute(RTA_DST, &[224, 0, 0, 0]), attribute(RTA_OIF, &index.to_ne_bytes())];
        self.request(RTM_NEWROUTE, CREATE, &parts).context("cannot add a route")
    }
}
