//! Puts a [`DnsServer`] in the way of a node's lookups, for `dns` faults.

use anyhow::{Context, Result, ensure};
use dns::{DnsAnswerSource, DnsFaults, DnsServer};
use linux::process::Pid;
use nix::mount::{MsFlags, mount};
use socket2::{Domain, Socket, Type};
use std::fs::{self, Permissions};
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Instant;

const DNS_PORT: u16 = 53;
/// The address of the server on a host that the experiment has made.
const SERVER_ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 53);
const RESOLV_CONF: &str = "/etc/resolv.conf";
const OWN_RESOLV_CONF: &str = "/run/faultload-resolv.conf";
/// The mark that exempts the server's own queries from being redirected to it. Any but 0 would do.
const UPSTREAM_MARK: u32 = 0x77;

/// A node's DNS faults, which outlast its restarts, and the servers that apply them.
#[derive(Default)]
pub struct NodeResolver {
    pub faults: DnsFaults,
    /// The servers. An external node has one for each in its `resolv.conf`, and only while it runs.
    pub servers: Vec<DnsServer>,
}

/// Makes the calling process's `/etc/resolv.conf` name only the node's own server.
fn replace_resolv_conf() -> Result<()> {
    let link = fs::read_link(RESOLV_CONF).map(|target| Path::new("/etc").join(target));
    // With systemd-resolved the file is a link into `/run`, which is empty on a host.
    let missing = (!Path::new(RESOLV_CONF).exists()).then(|| link.unwrap_or(RESOLV_CONF.into()));
    let path = missing.as_deref().unwrap_or(OWN_RESOLV_CONF.as_ref());
    fs::create_dir_all(path.parent().context("it has no directory")?)?;
    fs::write(path, format!("nameserver {SERVER_ADDRESS}\n"))?;
    fs::set_permissions(path, Permissions::from_mode(0o644))?;
    if missing.is_none() {
        mount(Some(path), RESOLV_CONF, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
    }
    Ok(())
}

/// Starts the server of a host that the experiment has made, which answers with these names and addresses.
pub fn serve_hosts(hosts: Vec<(String, Ipv4Addr)>) -> Result<DnsServer> {
    replace_resolv_conf().context("cannot replace its /etc/resolv.conf")?;
    Ok(DnsServer::new(UdpSocket::bind((SERVER_ADDRESS, DNS_PORT))?, DnsAnswerSource::Hosts(hosts), Vec::new())?)
}

/// Reads the value of a `nameserver` line. A link-local address ends with its interface, as in `fe80::1%eth0`.
fn parse_server(value: &str) -> Option<SocketAddr> {
    let Some((address, interface)) = value.split_once('%') else {
        return Some((value.parse::<IpAddr>().ok()?, DNS_PORT).into());
    };
    let scope = interface.parse().or_else(|_| nix::net::if_::if_nametoindex(interface)).ok()?;
    Some(SocketAddrV6::new(address.parse().ok()?, DNS_PORT, 0, scope).into())
}

/// Opens a socket whose queries to `server` are not redirected.
fn connect_upstream(server: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(server), Type::DGRAM, None)?;
    socket.set_mark(UPSTREAM_MARK)?;
    socket.connect(&server.into())?;
    Ok(socket.into())
}

/// Starts a server in the place of each that the external node with the main process `pid` uses, so that the node's own
/// resolver still chooses among them. The caller must be in the node's network namespace.
pub fn intercept(pid: Pid) -> Result<Vec<DnsServer>> {
    let settings =
        fs::read_to_string(format!("/proc/{pid}/root{RESOLV_CONF}")).context("cannot read its resolv.conf")?;
    let values = |key: &'static str| {
        settings
            .lines()
            .map(str::split_whitespace)
            .filter(move |words| words.clone().next() == Some(key))
            .flat_map(|words| words.skip(1))
    };
    let domains = values("search").chain(values("domain")).map(|domain| domain.trim_end_matches('.').to_lowercase());
    let domains: Vec<_> = domains.collect();
    let (mut servers, mut redirections) = (Vec::new(), Vec::new());
    for address in values("nameserver").filter_map(parse_server) {
        // The node cannot send to a server to which there is no route either.
        let Ok(upstream) = connect_upstream(address) else { continue };
        let loopback: IpAddr = if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
        let listener = UdpSocket::bind((loopback, 0)).with_context(|| format!("cannot listen at {loopback}"))?;
        redirections.push((address.ip(), listener.local_addr()?.port()));
        servers.push(DnsServer::new(listener, DnsAnswerSource::Upstream(upstream), domains.clone())?);
    }
    ensure!(
        !servers.is_empty(),
        "its resolv.conf names no server that it can reach, so a dns fault has no lookups to hit"
    );
    linux::redirect::redirect_dns(&redirections)?;
    Ok(servers)
}

impl NodeResolver {
    pub fn serve(&mut self) {
        for server in &mut self.servers {
            server.serve(&mut self.faults);
        }
    }

    /// Returns the milliseconds after which a delayed query is due.
    pub fn poll_timeout(&self) -> Option<u16> {
        let wait = self.servers.iter().filter_map(DnsServer::next_due).min()?.saturating_duration_since(Instant::now());
        Some((wait.as_millis() + 1).try_into().unwrap_or(u16::MAX))
    }
}
