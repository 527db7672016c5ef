//! Connects a node that has a network of its own to the switch, by way of its keeper's.
//!
//! The node gets one more interface, with a route to each of the experiment's addresses and to each address of another
//! node that it shares a subnet with. Nothing else of its traffic moves, and all of it goes with that interface. To the
//! workload the node goes by the keeper's address, which stays the same when it starts again.

use crate::host::INTERFACE;
use crate::layout::{self, Layout};
use anyhow::{Context, Result};
use ipnet::IpNet;
use linux::diversion;
use linux::netlink::{Netlink, Route};
use linux::process;
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;

pub const TUBE: &str = "faultload0";
const TUBE_INDEX: u32 = 7700;
/// For a node that has no IPv4 address.
const STAND_IN: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);

pub fn within<T>(network: &File, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let own = process::network_of("self")?;
    process::join_network(network)?;
    let done = work();
    process::join_network(own).and(done)
}

fn set(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set net/{name}"))
}

/// Without a link-local address it sends nothing of its own.
fn allow_ipv6(interface: &str) -> Result<()> {
    set(&format!("ipv6/conf/{interface}/addr_gen_mode"), "1")?;
    set(&format!("ipv6/conf/{interface}/disable_ipv6"), "0")
}

/// Those by which others can reach it.
pub fn addresses_in(network: &File) -> Result<Vec<IpNet>> {
    let ip = |it: Option<SockaddrStorage>| {
        let v4 = it?.as_sockaddr_in().map(|it| IpAddr::from(it.ip()));
        v4.or(it?.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local()).map(IpAddr::from))
    };
    let all = within(network, || Ok(nix::ifaddrs::getifaddrs()?))?;
    let real = all.filter(|it| !it.flags.contains(InterfaceFlags::IFF_LOOPBACK) && it.interface_name != TUBE);
    Ok(real.filter_map(|it| IpNet::with_netmask(ip(it.address)?, ip(it.netmask)?).ok()).collect())
}

pub fn disconnect(network: File) -> Result<()> {
    within(&network, Netlink::open)?.remove_interface(TUBE)
}

/// For one life of the node. Dropping it disconnects that.
pub struct Gateway {
    outer: Ipv4Addr,
    /// The keeper's and the node's, each with the routes that follow the other nodes' addresses.
    sides: [(Netlink, Vec<Route>); 2],
    own: Vec<IpNet>,
}

/// Makes the routes in force these.
fn update((netlink, present): &mut (Netlink, Vec<Route>), wanted: Vec<Route>) -> Result<()> {
    present.extract_if(.., |route| !wanted.contains(route)).for_each(|route| drop(netlink.remove_route(route)));
    for route in wanted {
        if !present.contains(&route) {
            netlink.add_route(route)?;
            present.push(route);
        }
    }
    Ok(())
}

impl Gateway {
    pub fn open(network: &File, own: Vec<IpNet>, host: usize, layout: &Layout) -> Result<Self> {
        let sides = [Netlink::open()?, within(network, Netlink::open)?];
        sides[0].add_tube(TUBE, TUBE_INDEX, network.as_fd())?;
        let gateway = Self { outer: layout.hosts[host].address, sides: sides.map(|it| (it, Vec::new())), own };
        let [(here, _), (there, _)] = &gateway.sides;
        set("ipv4/ip_forward", "1")?;
        ["all", "eth0", TUBE].iter().try_for_each(|it| set(&format!("ipv4/conf/{it}/rp_filter"), "0"))?;
        if gateway.own.iter().any(|address| address.addr().is_ipv6()) {
            set("ipv6/conf/all/forwarding", "1")?;
            ["eth0", TUBE].into_iter().try_for_each(allow_ipv6)?;
            within(network, || allow_ipv6(TUBE))?;
        }
        [here, there].iter().try_for_each(|side| side.raise(TUBE_INDEX))?;
        [here, there].iter().try_for_each(|side| side.settle(TUBE_INDEX))?;
        let first = gateway.own.iter().find_map(|it| if let IpNet::V4(it) = it { Some(it.addr()) } else { None });
        let inner = first.map_or_else(|| there.add_address(TUBE_INDEX, STAND_IN, 31).map(|()| STAND_IN), Ok)?;
        for to in gateway.own.iter().map(IpNet::addr).chain(first.is_none().then_some(inner.into())) {
            here.add_route(Route { to, interface: TUBE_INDEX, source: None })?;
        }
        for place in &layout.hosts {
            there.add_route(Route { to: place.address.into(), interface: TUBE_INDEX, source: Some(inner.into()) })?;
        }
        diversion::translate(INTERFACE, gateway.outer, Some(inner))?;
        // A connection that was open before passes as it is, and no reordering makes one look invalid.
        set("netfilter/nf_conntrack_tcp_loose", "0")?;
        set("netfilter/nf_conntrack_tcp_be_liberal", "1").map(|()| gateway)
    }

    /// `table` has the addresses of each host.
    pub fn route(&mut self, table: &[Vec<IpNet>]) -> Result<()> {
        let (mut here, mut there) = (Vec::new(), Vec::new());
        for (host, to) in table.iter().enumerate().flat_map(|(host, all)| all.iter().map(move |it| (host, it.addr()))) {
            let is_own = self.own.iter().any(|own| own.addr() == to);
            let Some(own) = self.own.iter().find(|own| own.contains(&to) && !is_own) else { continue };
            self.sides[0].0.add_neighbour(INTERFACE, to, layout::hardware_address(host))?;
            here.push(Route { to, interface: INTERFACE, source: None });
            there.push(Route { to, interface: TUBE_INDEX, source: Some(own.addr()) });
        }
        update(&mut self.sides[0], here).and_then(|()| update(&mut self.sides[1], there))
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        // The keeper's network stays, and the node's next life makes its own routes there.
        let _ = update(&mut self.sides[0], Vec::new());
        // The journal has the same to do, and tells if it cannot.
        let _ = (diversion::translate(INTERFACE, self.outer, None), self.sides[0].0.remove_interface(TUBE));
    }
}
