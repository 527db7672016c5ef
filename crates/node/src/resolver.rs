//! Puts a [`DnsServer`] in the way of a node's lookups, for `dns` faults.

use anyhow::{Context, Result, ensure};
use dns::{DnsAnswerSource, DnsFaults, DnsServer};
use linux::process::Pid;
use nix::mount::{MsFlags, mount};
use socket2::SockRef;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, UdpSocket};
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

/// A node's DNS faults, which outlast its restarts, and the server that applies them.
#[derive(Default)]
pub struct NodeResolver {
    pub faults: DnsFaults,
    /// The server, which an external node has only while it runs.
    pub server: Option<DnsServer>,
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

/// Starts a server that takes over the queries of the external node whose main process is `pid`, and forwards them to
/// that node's first server. The caller must be in the node's network namespace.
pub fn intercept(pid: Pid) -> Result<DnsServer> {
    let settings =
        fs::read_to_string(format!("/proc/{pid}/root{RESOLV_CONF}")).context("cannot read its resolv.conf")?;
    let values = |key: &'static str| {
        settings
            .lines()
            .map(str::split_whitespace)
            .filter(move |words| words.clone().next() == Some(key))
            .flat_map(|words| words.skip(1))
    };
    let servers: Vec<Ipv4Addr> = values("nameserver").flat_map(str::parse).collect();
    ensure!(!servers.is_empty(), "its resolv.conf names no IPv4 server, so a dns fault cannot reach its lookups");
    let domains = values("search").chain(values("domain")).map(|domain| domain.trim_end_matches('.').to_lowercase());
    let listener = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let upstream = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    SockRef::from(&upstream).set_mark(UPSTREAM_MARK)?;
    upstream
        .connect((servers[0], DNS_PORT))
        .with_context(|| format!("it cannot reach its DNS server {}", servers[0]))?;
    linux::redirect::redirect_dns(&servers, listener.local_addr()?.port())?;
    Ok(DnsServer::new(listener, DnsAnswerSource::Upstream(upstream), domains.collect())?)
}

impl NodeResolver {
    pub fn serve(&mut self) {
        if let Some(server) = &mut self.server {
            server.serve(&mut self.faults);
        }
    }

    /// Returns the milliseconds after which a delayed query is due.
    pub fn poll_timeout(&self) -> Option<u16> {
        let wait = self.server.as_ref()?.next_due()?.saturating_duration_since(Instant::now());
        Some((wait.as_millis() + 1).try_into().unwrap_or(u16::MAX))
    }
}
