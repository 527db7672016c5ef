//! Connects an external node that has a network namespace of its own to the switch, through its agent's namespace.
//!
//! The node gets one more interface, with a route to each of the experiment's addresses and to each address of another
//! node in one of its subnets. The rest of its traffic is untouched, and removing the interface removes the routes. The
//! workload reaches the node at the agent's address, through NAT, so that address survives a restart.

use crate::host_network::ETH0_INDEX;
use anyhow::{Context, Result};
use ipnet::IpNet;
use linux::netlink::{HostRoute, NetlinkSocket};
use linux::{process, redirect};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::SockaddrStorage;
use serde::{Deserialize, Serialize};
use spec::layout;
use spec::layout::ExperimentHostList;
use std::fs;
use std::fs::File;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::path::Path;

/// The name of both ends of the veth pair between an external node and its agent.
pub const VETH_NAME: &str = "faultload0";
const VETH_INDEX: u32 = 7700;
/// The address that a node is given if it has no IPv4 address.
const FALLBACK_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 1);

/// Runs `work` in the `network` namespace, and then returns the calling thread to its own.
pub fn with_network_namespace<T>(network: &File, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let original = process::open_network_namespace("self")?;
    process::enter_network_namespace(network)?;
    let done = work();
    process::enter_network_namespace(original).and(done)
}

fn set_sysctl(name: &str, value: &str) -> Result<()> {
    fs::write(format!("/proc/sys/net/{name}"), value).with_context(|| format!("cannot set net/{name}"))
}

/// Enables IPv6 on an interface without giving it a link-local address, so that it sends nothing of its own.
fn allow_ipv6(interface: &str) -> Result<()> {
    set_sysctl(&format!("ipv6/conf/{interface}/addr_gen_mode"), "1")?;
    set_sysctl(&format!("ipv6/conf/{interface}/disable_ipv6"), "0")
}

/// Lists the addresses at which others can reach a network namespace.
pub fn addresses_in(network: &File) -> Result<Vec<IpNet>> {
    let ip = |address: Option<SockaddrStorage>| {
        let v4 = address?.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        let v6 = address?.as_sockaddr_in6().map(|v6| v6.ip()).filter(|ip| !ip.is_unicast_link_local());
        v4.or(v6.map(IpAddr::from))
    };
    let all = with_network_namespace(network, || Ok(nix::ifaddrs::getifaddrs()?))?;
    let real =
        all.filter(|entry| !entry.flags.contains(InterfaceFlags::IFF_LOOPBACK) && entry.interface_name != VETH_NAME);
    Ok(real.filter_map(|entry| IpNet::with_netmask(ip(entry.address)?, ip(entry.netmask)?).ok()).collect())
}

/// The `rp_filter` setting that an interface of an external node had before the node was connected.
#[derive(Clone, Serialize, Deserialize)]
pub struct ReversePathFilter {
    /// The name of the interface, or `all`.
    interface: String,
    value: String,
}

impl ReversePathFilter {
    /// Lists the filters that are on in a network namespace. They drop a packet that comes in by another interface than
    /// its answer would leave by, as happens until both of two nodes have changed their routes.
    pub fn find_enabled(network: &File) -> Result<Vec<Self>> {
        with_network_namespace(network, || {
            let read = |entry: fs::DirEntry| {
                let value = fs::read_to_string(entry.path().join("rp_filter")).ok()?.trim().to_owned();
                Some(Self { interface: entry.file_name().into_string().ok()?, value })
            };
            let all = fs::read_dir("/proc/sys/net/ipv4/conf")?.flatten().filter_map(read);
            Ok(all.filter(|filter| filter.interface != "default" && filter.value != "0").collect())
        })
    }
}

/// Sets the `rp_filter` of an interface in the caller's network namespace, unless the interface is gone.
fn set_reverse_path_filter(interface: &str, value: &str) -> Result<()> {
    let is_gone = !Path::new("/proc/sys/net/ipv4/conf").join(interface).exists();
    if is_gone { Ok(()) } else { set_sysctl(&format!("ipv4/conf/{interface}/rp_filter"), value) }
}

/// Removes the gateway's interface from a node's network namespace, and turns the node's `filters` on again.
pub fn disconnect(network: File, filters: &[ReversePathFilter]) -> Result<()> {
    with_network_namespace(&network, || {
        NetlinkSocket::open()?.remove_interface(VETH_NAME)?;
        filters.iter().try_for_each(|filter| set_reverse_path_filter(&filter.interface, &filter.value))
    })
}

/// The link between an external node and the switch, for one life of the node. Dropping it disconnects the node.
pub struct ExternalNodeGateway {
    /// The address at which the experiment's hosts reach the node.
    outer_address: Ipv4Addr,
    agent_side: GatewayNetworkNamespace,
    node_side: GatewayNetworkNamespace,
    node_addresses: Vec<IpNet>,
}

/// One of the two network namespaces that a gateway joins.
struct GatewayNetworkNamespace {
    netlink: NetlinkSocket,
    /// The routes to other external nodes, which change when those restart with new addresses.
    routes: Vec<HostRoute>,
}

impl GatewayNetworkNamespace {
    /// Opens the side that the calling thread is in.
    fn open() -> Result<Self> {
        Ok(Self { netlink: NetlinkSocket::open()?, routes: Vec::new() })
    }

    /// Adds and removes routes until exactly the `wanted` ones are in force.
    fn set_routes(&mut self, wanted: Vec<HostRoute>) -> Result<()> {
        for route in self.routes.extract_if(.., |route| !wanted.contains(route)) {
            // The kernel has removed the route already if its interface or its source address is gone.
            let _ = self.netlink.remove_route(route);
        }
        for route in wanted {
            if !self.routes.contains(&route) {
                self.netlink.add_route(route)?;
                self.routes.push(route);
            }
        }
        Ok(())
    }
}

impl ExternalNodeGateway {
    /// Connects the node in the `network` namespace, as host number `host`, and turns off its `filters`. The caller
    /// must be the node's agent.
    pub fn open(
        network: &File,
        node_addresses: Vec<IpNet>,
        filters: &[ReversePathFilter],
        host: usize,
        layout: &ExperimentHostList,
    ) -> Result<Self> {
        let agent_side = GatewayNetworkNamespace::open()?;
        let node_side = with_network_namespace(network, GatewayNetworkNamespace::open)?;
        agent_side.netlink.add_point_to_point_veth(VETH_NAME, VETH_INDEX, network.as_fd())?;
        let gateway = Self { outer_address: layout.hosts[host].address, agent_side, node_side, node_addresses };
        let (agent, node) = (&gateway.agent_side.netlink, &gateway.node_side.netlink);
        set_sysctl("ipv4/ip_forward", "1")?;
        for interface in ["all", "eth0", VETH_NAME] {
            set_reverse_path_filter(interface, "0")?;
        }
        let mut filtering = filters.iter().map(|filter| &*filter.interface).chain([VETH_NAME]);
        with_network_namespace(network, || {
            filtering.try_for_each(|interface| set_reverse_path_filter(interface, "0"))
        })?;
        if gateway.node_addresses.iter().any(|address| address.addr().is_ipv6()) {
            set_sysctl("ipv6/conf/all/forwarding", "1")?;
            allow_ipv6("eth0")?;
            allow_ipv6(VETH_NAME)?;
            with_network_namespace(network, || allow_ipv6(VETH_NAME))?;
        }
        agent.set_link_up(VETH_INDEX)?;
        node.set_link_up(VETH_INDEX)?;
        agent.sync_carrier(VETH_INDEX)?;
        node.sync_carrier(VETH_INDEX)?;
        let first_ipv4 = gateway.node_addresses.iter().find_map(|address| match address {
            IpNet::V4(address) => Some(address.addr()),
            IpNet::V6(_) => None,
        });
        let inner = first_ipv4.unwrap_or(FALLBACK_ADDRESS);
        let mut destinations: Vec<_> = gateway.node_addresses.iter().map(IpNet::addr).collect();
        if first_ipv4.is_none() {
            node.add_address(VETH_INDEX, FALLBACK_ADDRESS, 31)?;
            destinations.push(FALLBACK_ADDRESS.into());
        }
        for destination in destinations {
            agent.add_route(HostRoute { destination, interface: VETH_INDEX, source: None })?;
        }
        for destination in layout.hosts.iter().map(|host| host.address.into()) {
            node.add_route(HostRoute { destination, interface: VETH_INDEX, source: Some(inner.into()) })?;
        }
        redirect::set_up_nat(ETH0_INDEX, gateway.outer_address, Some(inner))?;
        // Connections that were open before pass without NAT, and reordered packets do not make one look invalid.
        set_sysctl("netfilter/nf_conntrack_tcp_loose", "0")?;
        set_sysctl("netfilter/nf_conntrack_tcp_be_liberal", "1").map(|()| gateway)
    }

    /// Routes the node's traffic to other nodes in its subnets through the switch. `table` has each host's addresses.
    pub fn update_routes(&mut self, table: &[Vec<IpNet>]) -> Result<()> {
        let mut agent_routes = Vec::new();
        let mut node_routes = Vec::new();
        for (host, addresses) in table.iter().enumerate() {
            for destination in addresses.iter().map(IpNet::addr) {
                if self.node_addresses.iter().any(|address| address.addr() == destination) {
                    continue;
                }
                let Some(subnet) = self.node_addresses.iter().find(|net| net.contains(&destination)) else { continue };
                self.agent_side.netlink.add_neighbour(ETH0_INDEX, destination, layout::mac_address(host))?;
                agent_routes.push(HostRoute { destination, interface: ETH0_INDEX, source: None });
                node_routes.push(HostRoute { destination, interface: VETH_INDEX, source: Some(subnet.addr()) });
            }
        }
        // The agent keeps its old routes, for packets that the node sends until its own are gone.
        agent_routes.extend(&self.agent_side.routes);
        self.agent_side.set_routes(agent_routes)?;
        self.node_side.set_routes(node_routes)
    }
}

impl Drop for ExternalNodeGateway {
    fn drop(&mut self) {
        // The agent's namespace stays, and the node's next life sets up its own routes and NAT there.
        let _ = self.agent_side.set_routes(Vec::new());
        let _ = redirect::set_up_nat(ETH0_INDEX, self.outer_address, None);
        // The undo journal removes the interface too, and reports it if that fails.
        let _ = self.agent_side.netlink.remove_interface(VETH_NAME);
    }
}
