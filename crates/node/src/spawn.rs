//! Makes the hosts. A process that can change no real file forks their keepers and cables them to the switch.

use super::{HostResources, agent};
use anyhow::{Context, Result, anyhow};
use libc::{CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUTS};
use linux::netlink::{NetlinkSocket, Veth};
use linux::process::{self, Pid};
use sandbox::Sandbox;
use spec::layout::{self, HostLayout};
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

/// Describes the hosts to make and how they are wired.
pub struct SpawnOptions<'a> {
    pub layout: &'a HostLayout,
    /// The directory that holds the experiment file. Nodes may write to a private copy of it.
    pub directory: &'a Path,
    /// The devices that the nodes get besides the harmless ones.
    pub devices: &'a [String],
    /// Whether the emulator moves the frames. Otherwise the kernel's bridge does.
    pub is_network_emulated: bool,
    /// Whether hosts must send packets of ordinary size, with segmentation offload turned off.
    pub needs_segmentation: bool,
}

pub struct SpawnedHost {
    /// Its namespace, or a process in that.
    pub network: OwnedFd,
    pub socket: UnixStream,
}

/// The caller must have one thread, and be in the switch's network namespace. The hosts that have a keeper already,
/// in `outside` by their index, only get a cable.
pub fn spawn_hosts(
    machine: sandbox::HostEnvironment,
    resources: &HostResources,
    options: &SpawnOptions,
    mut external: BTreeMap<usize, SpawnedHost>,
) -> Result<Vec<SpawnedHost>> {
    let pairs = options.layout.hosts.iter().map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>();
    let (mut ours, theirs): (Vec<_>, Vec<_>) = pairs.context("cannot make a socket for each host")?.into_iter().unzip();
    let (report, mut report_writer) = io::pipe()?;
    let (inherited, adopted) = (&mut ours, &mut external);
    process::fork_in_namespaces(CLONE_NEWNS, move || {
        inherited.clear();
        let networks = std::mem::take(adopted).into_iter().map(|(host, spawned)| (host, spawned.network)).collect();
        let made = spawn_agents(machine, resources, options, theirs, networks).map_err(|error| format!("{error:#}"));
        let _ = writeln!(report_writer, "{}", serde_json::json!(made));
        while process::reap(true).is_some() {}
        0
    })?;
    let line = BufReader::new(report).lines().next().context("the hosts could not be made")??;
    let agents = serde_json::from_str::<Result<Vec<i32>, String>>(&line)?.map_err(|reason| anyhow!(reason))?;
    let spawned = |(host, (pid, socket))| match external.remove(&host) {
        Some(spawned) => Ok(spawned),
        None => Ok(SpawnedHost { network: process::open_pidfd(Pid::from_raw(pid))?, socket }),
    };
    agents.into_iter().zip(ours).enumerate().map(spawned).collect()
}

fn spawn_agents(
    machine: sandbox::HostEnvironment,
    resources: &HostResources,
    options: &SpawnOptions,
    mut sockets: Vec<UnixStream>,
    mut networks: BTreeMap<usize, OwnedFd>,
) -> Result<Vec<i32>> {
    machine.make_read_only(options.devices)?;
    // The cables' ends must not chatter.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    let (is_privileged, mut sandbox, netlink) =
        (machine.is_privileged(), Sandbox::new(machine)?, NetlinkSocket::open()?);
    let usual = ["/tmp", "/var/tmp"].map(PathBuf::from).into_iter().chain(std::env::home_dir());
    for path in usual.chain([options.directory.into()]).flat_map(|path| path.canonicalize()) {
        // A node that cannot write there says so in its log.
        let _ = sandbox.make_writable(&path);
    }
    let bridge = Some(network::BRIDGE_INDEX).filter(|_| !options.is_network_emulated);
    bridge.map_or(Ok(()), |bridge| netlink.add_bridge(bridge))?;
    let (sends_single_packets, mut agents) = (options.needs_segmentation, Vec::new());
    sockets.reverse();
    while let Some(socket) = sockets.pop() {
        let host = agents.len();
        if !options.layout.is_local(host) {
            // Nothing is ever asked of its keeper on this machine, so any process can stand for that.
            agents.push(Pid::this().as_raw());
            continue;
        }
        let (agent, network) = if let Some(network) = networks.remove(&host) {
            (Pid::from_raw(0), network)
        } else {
            let namespaces = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC;
            let agent = process::fork_in_namespaces(namespaces, || {
                sockets.clear();
                networks.clear();
                agent::serve(socket, &sandbox, resources, is_privileged)
            });
            let agent = agent.context("cannot make the namespaces of another host")?;
            (agent, process::open_network_namespace(agent)?.into())
        };
        let far = ("eth0", agent::ETH0_INDEX, layout::mac_address(host), network.as_fd());
        netlink.add_veth(Veth {
            index: network::switch_port(host),
            bridge,
            peer: far,
            disable_gso: sends_single_packets,
        })?;
        agents.push(agent.as_raw());
    }
    Ok(agents)
}
