//! Connects a node that has a network of its own to the switch, by way of its keeper's.
//!
//! The node gets one more interface, with a route to each of the experiment's addresses and to each address of another
//! node that it shares a subnet with. Nothing else of its traffic moves, and all of it goes with that interface. To the
//! workload the node goes by the keeper's address, which stays the same when it starts again.

use crate::ETH0_INDEX;
use anyhow::{Context, Result};
use ipnet::IpNet;
use linux::netlink::{HostRoute, NetlinkSocket};
use linux::{process, redirect};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use spec::layout;
use spec::layout::HostLayout;
use std::fs;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;

pub const VETH_NAME: &str = "faultload0";
const VETH_INDEX: u32 = 7700;
/// For a node that has no IPv4 address.
const FALLBACK_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);

pub fn with_network_namespace<T>(network: &File, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let own = process::open_network_namespace("self")?;
    process::enter_network_namespace(network)?;
    let done = work();
    process::enter_network_namespace(own).and(done)
}

fn set_sysctl(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set net/{name}"))
}

/// Without a link-local address it sends nothing of its own.
fn allow_ipv6(interface: &str) -> Result<()> {
    set_sysctl(&format!("ipv6/conf/{interface}/addr_gen_mode"), "1")?;
    set_sysctl(&format!("ipv6/conf/{interface}/disable_ipv6"), "0")
}

/// Those by which others can reach it.
pub fn addresses_in(network: &File) -> Result<Vec<IpNet>> {
    let ip = |it: Option<SockaddrStorage>| {
        let v4 = it?.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        v4.or(it?.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local()).map(IpAddr::from))
    };
    let all = with_network_namespace(network, || Ok(nix::ifaddrs::getifaddrs()?))?;
    let real = all.filter(|it| !it.flags.contains(InterfaceFlags::IFF_LOOPBACK) && it.interface_name != VETH_NAME);
    Ok(real.filter_map(|it| IpNet::with_netmask(ip(it.address)?, ip(it.netmask)?).ok()).collect())
}

pub fn disconnect(network: File) -> Result<()> {
    with_network_namespace(&network, NetlinkSocket::open)?.remove_interface(VETH_NAME)
}

/// For one life of the node. Dropping it disconnects that.
pub struct NodeGateway {
    outer_address: Ipv4Addr,
    /// The keeper's and the node's, each with the routes that follow the other nodes' addresses.
    sides: [(NetlinkSocket, Vec<HostRoute>); 2],
    node_addresses: Vec<IpNet>,
}

/// Makes the routes in force these.
fn sync_routes((netlink, present): &mut (NetlinkSocket, Vec<HostRoute>), wanted: Vec<HostRoute>) -> Result<()> {
    present.extract_if(.., |route| !wanted.contains(route)).for_each(|route| drop(netlink.remove_route(route)));
    for route in wanted {
        if !present.contains(&route) {
            netlink.add_route(route)?;
            present.push(route);
        }
    }
    Ok(())
}

impl NodeGateway {
    pub fn open(network: &File, own: Vec<IpNet>, host: usize, layout: &HostLayout) -> Result<Self> {
        let sides = [NetlinkSocket::open()?, with_network_namespace(network, NetlinkSocket::open)?];
        sides[0].add_point_to_point_veth(VETH_NAME, VETH_INDEX, network.as_fd())?;
        let gateway = Self {
            outer_address: layout.hosts[host].address,
            sides: sides.map(|it| (it, Vec::new())),
            node_addresses: own,
        };
        let [(here, _), (there, _)] = &gateway.sides;
        set_sysctl("ipv4/ip_forward", "1")?;
        ["all", "eth0", VETH_NAME].iter().try_for_each(|it| set_sysctl(&format!("ipv4/conf/{it}/rp_filter"), "0"))?;
        if gateway.node_addresses.iter().any(|address| address.addr().is_ipv6()) {
            set_sysctl("ipv6/conf/all/forwarding", "1")?;
            ["eth0", VETH_NAME].into_iter().try_for_each(allow_ipv6)?;
            with_network_namespace(network, || allow_ipv6(VETH_NAME))?;
        }
        [here, there].iter().try_for_each(|side| side.set_link_up(VETH_INDEX))?;
        [here, there].iter().try_for_each(|side| side.sync_carrier(VETH_INDEX))?;
        let first =
            gateway.node_addresses.iter().find_map(|it| if let IpNet::V4(it) = it { Some(it.addr()) } else { None });
        let inner =
            first.map_or_else(|| there.add_address(VETH_INDEX, FALLBACK_ADDRESS, 31).map(|()| FALLBACK_ADDRESS), Ok)?;
        for to in gateway.node_addresses.iter().map(IpNet::addr).chain(first.is_none().then_some(inner.into())) {
            here.add_route(HostRoute { destination: to, interface: VETH_INDEX, source: None })?;
        }
        for place in &layout.hosts {
            there.add_route(HostRoute {
                destination: place.address.into(),
                interface: VETH_INDEX,
                source: Some(inner.into()),
            })?;
        }
        redirect::set_up_nat(ETH0_INDEX, gateway.outer_address, Some(inner))?;
        // A connection that was open before passes as it is, and no reordering makes one look invalid.
        set_sysctl("netfilter/nf_conntrack_tcp_loose", "0")?;
        set_sysctl("netfilter/nf_conntrack_tcp_be_liberal", "1").map(|()| gateway)
    }

    /// `table` has the addresses of each host.
    pub fn update_routes(&mut self, table: &[Vec<IpNet>]) -> Result<()> {
        let (mut here, mut there) = (Vec::new(), Vec::new());
        for (host, to) in table.iter().enumerate().flat_map(|(host, all)| all.iter().map(move |it| (host, it.addr()))) {
            let is_own = self.node_addresses.iter().any(|own| own.addr() == to);
            let Some(own) = self.node_addresses.iter().find(|own| own.contains(&to) && !is_own) else { continue };
            self.sides[0].0.add_neighbour(ETH0_INDEX, to, layout::mac_address(host))?;
            here.push(HostRoute { destination: to, interface: ETH0_INDEX, source: None });
            there.push(HostRoute { destination: to, interface: VETH_INDEX, source: Some(own.addr()) });
        }
        sync_routes(&mut self.sides[0], here).and_then(|()| sync_routes(&mut self.sides[1], there))
    }
}

impl Drop for NodeGateway {
    fn drop(&mut self) {
        // The keeper's network stays, and the node's next life makes its own routes there.
        let _ = sync_routes(&mut self.sides[0], Vec::new());
        // The journal has the same to do, and tells if it cannot.
        let _ =
            (redirect::set_up_nat(ETH0_INDEX, self.outer_address, None), self.sides[0].0.remove_interface(VETH_NAME));
    }
}
