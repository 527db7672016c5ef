//! Sets up the network namespace of a host, whose one interface leads to the experiment's switch.

use anyhow::Result;
use linux::netlink::NetlinkSocket;
use spec::layout;
use std::fs::{self, File};
use std::net::Ipv4Addr;

/// The interface index of every host's `eth0`.
pub const ETH0_INDEX: u32 = 2;

/// Brings up `eth0` in the calling process's namespace, as host number `host` among those with `addresses`.
pub fn configure(host: usize, addresses: &[Ipv4Addr]) -> Result<()> {
    let set_sysctl = |name: &str, value: &str| fs::write(format!("/proc/sys/net/{name}"), value);
    // The kernel spins on the next write while its RTNL lock is held, and many agents would starve the holder. So they
    // take turns by locking the executable. If that fails, the write is only slower.
    let turn = File::open("/proc/self/exe").and_then(|program| program.lock().map(|()| program));
    // A kernel without IPv6 has no such file, and needs none.
    let _ = set_sysctl("ipv6/conf/eth0/disable_ipv6", "1");
    drop(turn);
    set_sysctl("ipv4/ip_unprivileged_port_start", "0")?;
    // The default buffers would hold a stream to 12 Gbit/s on a link of 1 ms, and to 240 Mbit/s on one of 50 ms.
    set_sysctl("ipv4/tcp_wmem", "4096 16384 16777216")?;
    set_sysctl("ipv4/tcp_rmem", "4096 131072 33554432")?;
    set_sysctl("ipv4/ping_group_range", &format!("{0} {0}", nix::unistd::getgid()))?;
    let netlink = NetlinkSocket::open()?;
    netlink.add_address(ETH0_INDEX, addresses[host], layout::PREFIX_LENGTH)?;
    netlink.set_link_up(ETH0_INDEX)?;
    netlink.add_multicast_route(ETH0_INDEX)?;
    for (other, &address) in addresses.iter().enumerate().filter(|&(other, _)| other != host) {
        netlink.add_neighbour(ETH0_INDEX, address, layout::mac_address(other))?;
    }
    netlink.sync_carrier(ETH0_INDEX)
}
