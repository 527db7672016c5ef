//! Makes the hosts of an experiment.
//!
//! A helper process, to which every real file is read-only, forks each node agent into new namespaces and connects
//! it to the switch with a veth pair.

use crate::agent;
use crate::host_network::ETH0_INDEX;
use crate::host_resources::CgroupAndFuseHandles;
use anyhow::{Context, Result, anyhow};
use libc::{CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUTS};
use linux::netlink::{NetlinkSocket, VethPairConfig, VethPeer};
use linux::process::{self, Pid};
use sandbox::SandboxFileViewFactory;
use spec::layout::{self, ExperimentHostList};
use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

/// Describes the hosts to make and how they are wired.
pub struct HostSpawnOptions<'a> {
    pub layout: &'a ExperimentHostList,
    /// The directory that holds the experiment file. Nodes may write to a private copy of it.
    pub directory: &'a Path,
    /// The device files that the nodes get besides the harmless ones, such as `/dev/null`.
    pub devices: &'a [String],
    /// Whether the network emulator moves the frames. Otherwise the kernel's bridge does.
    pub is_network_emulated: bool,
    /// Whether hosts must send packets of ordinary size, with segmentation offload turned off.
    pub needs_segmentation: bool,
}

/// A host whose node agent is running and waits to be set up.
pub struct SpawnedNodeAgent {
    /// A descriptor for `setns`: the host's network namespace, or the pidfd of a process in it.
    pub network: OwnedFd,
    /// The connection to the node agent.
    pub socket: UnixStream,
}

/// Makes every host of the layout. The hosts in `external`, by index, have an agent already and are only connected.
///
/// The caller must have one thread, and be in the switch's network namespace.
pub fn spawn_hosts(
    machine: sandbox::SandboxHostContext,
    resources: &CgroupAndFuseHandles,
    options: &HostSpawnOptions,
    mut external: BTreeMap<usize, SpawnedNodeAgent>,
) -> Result<Vec<SpawnedNodeAgent>> {
    let pairs = options.layout.hosts.iter().map(|_| UnixStream::pair()).collect::<io::Result<(Vec<_>, Vec<_>)>>();
    let (mut runner_ends, agent_ends) = pairs.context("cannot make a socket for each host")?;
    let (report_reader, report_writer) = io::pipe()?;
    let inherited_ends = &mut runner_ends;
    let inherited_hosts = &mut external;
    process::fork_in_namespaces(CLONE_NEWNS, move || {
        // An agent would not notice the end of the runner if the helper kept copies of the runner's sockets.
        inherited_ends.clear();
        let networks = std::mem::take(inherited_hosts).into_iter().map(|(host, it)| (host, it.network)).collect();
        let report = spawn_agents(machine, resources, options, agent_ends, networks);
        // The parent fails if no report arrives.
        let _ = channel::send(&report_writer, &report.map_err(|error| format!("{error:#}")));
        while process::reap(true).is_some() {}
        0
    })?;
    let report: Option<Result<Vec<i32>, String>> = channel::receive(BufReader::new(report_reader))?;
    let pids = report.context("the hosts could not be made")?.map_err(|reason| anyhow!(reason))?;
    let spawned = |(host, (pid, socket))| match external.remove(&host) {
        Some(spawned) => Ok(spawned),
        None => Ok(SpawnedNodeAgent { network: process::open_pidfd(Pid::from_raw(pid))?, socket }),
    };
    pids.into_iter().zip(runner_ends).enumerate().map(spawned).collect()
}

/// Forks the node agents and connects their hosts to the switch. Returns each agent's process id, or 0 for the agent
/// of an external node, whose network namespace is in `external_networks`.
fn spawn_agents(
    machine: sandbox::SandboxHostContext,
    resources: &CgroupAndFuseHandles,
    options: &HostSpawnOptions,
    mut sockets: Vec<UnixStream>,
    mut external_networks: BTreeMap<usize, OwnedFd>,
) -> Result<Vec<i32>> {
    machine.make_read_only(options.devices)?;
    // The switch's ports must send no IPv6 traffic of their own. A kernel without IPv6 has no such file.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    let is_privileged = machine.is_privileged();
    let mut sandbox = SandboxFileViewFactory::new(machine)?;
    sandbox.isolate_sockets();
    let netlink = NetlinkSocket::open()?;
    let scratch_directories = ["/tmp", "/var/tmp"].map(PathBuf::from).into_iter().chain(std::env::home_dir());
    for path in scratch_directories.chain([options.directory.into()]).flat_map(|path| path.canonicalize()) {
        // A node that cannot write there says so in its log.
        let _ = sandbox.make_writable(&path);
    }
    let bridge = (!options.is_network_emulated).then_some(network::BRIDGE_INDEX);
    if let Some(index) = bridge {
        netlink.add_bridge(index)?;
    }
    let mut pids = Vec::with_capacity(sockets.len());
    sockets.reverse();
    linux::heap::leak_free_chunks();
    while let Some(socket) = sockets.pop() {
        let host = pids.len();
        if !options.layout.is_local(host) {
            // The host is on another machine and gets no requests here, so any process can stand in for its agent.
            pids.push(Pid::this().as_raw());
            continue;
        }
        let (pid, namespace) = if let Some(namespace) = external_networks.remove(&host) {
            (Pid::from_raw(0), namespace)
        } else {
            let namespaces = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC;
            let forked = process::fork_in_namespaces(namespaces, || {
                sockets.clear();
                external_networks.clear();
                agent::serve(socket, &sandbox, resources, is_privileged)
            });
            let pid = forked.context("cannot make the namespaces of another host")?;
            (pid, process::open_network_namespace(pid)?.into())
        };
        let mac_address = layout::mac_address(host);
        netlink.add_veth_pair(VethPairConfig {
            index: network::switch_port(host),
            bridge,
            peer: VethPeer { name: "eth0", index: ETH0_INDEX, mac_address, namespace: namespace.as_fd() },
            disable_gso: options.needs_segmentation,
        })?;
        pids.push(pid.as_raw());
    }
    Ok(pids)
}
