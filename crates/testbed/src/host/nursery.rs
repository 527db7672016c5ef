//! Makes the hosts. A process that can change no real file forks their keepers and cables them to the switch.

use super::{Means, keeper};
use crate::file::Variant;
use crate::{layout, network};
use anyhow::{Context, Result, anyhow};
use libc::{CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUTS};
use linux::netlink::{Cable, Netlink};
use linux::process::{self, Pid};
use sandbox::Sandbox;
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

pub struct Born {
    /// Its namespace, or a process in that.
    pub network: OwnedFd,
    pub socket: UnixStream,
}

/// The caller must have one thread, and be in the switch's network namespace. The hosts that have a keeper already,
/// in `outside` by their index, only get a cable.
pub fn make_hosts(
    machine: sandbox::Host,
    means: &Means,
    variant: &Variant,
    directory: &Path,
    mut outside: BTreeMap<usize, Born>,
) -> Result<Vec<Born>> {
    let pairs = variant.layout.hosts.iter().map(|_| UnixStream::pair()).collect::<io::Result<Vec<_>>>();
    let (mut ours, theirs): (Vec<_>, Vec<_>) = pairs.context("cannot make a socket for each host")?.into_iter().unzip();
    let (report, mut tell) = io::pipe()?;
    let (inherited, adopted) = (&mut ours, &mut outside);
    process::fork_into(CLONE_NEWNS, move || {
        inherited.clear();
        let networks = std::mem::take(adopted).into_iter().map(|(host, born)| (host, born.network)).collect();
        let made = bear(machine, means, variant, directory, theirs, networks).map_err(|error| format!("{error:#}"));
        let _ = writeln!(tell, "{}", serde_json::json!(made));
        while process::reap(true).is_some() {}
        0
    })?;
    let line = BufReader::new(report).lines().next().context("the hosts could not be made")??;
    let keepers = serde_json::from_str::<Result<Vec<i32>, String>>(&line)?.map_err(|reason| anyhow!(reason))?;
    let born = |(host, (pid, socket))| match outside.remove(&host) {
        Some(born) => Ok(born),
        None => Ok(Born { network: process::descriptor_of(Pid::from_raw(pid))?, socket }),
    };
    keepers.into_iter().zip(ours).enumerate().map(born).collect()
}

fn bear(
    machine: sandbox::Host,
    means: &Means,
    variant: &Variant,
    directory: &Path,
    mut sockets: Vec<UnixStream>,
    mut networks: BTreeMap<usize, OwnedFd>,
) -> Result<Vec<i32>> {
    machine.seal(&variant.experiment.devices)?;
    // The cables' ends must not chatter.
    let _ = std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    let (is_privileged, mut sandbox, netlink) = (machine.is_privileged(), Sandbox::new(machine)?, Netlink::open()?);
    let usual = ["/tmp", "/var/tmp"].map(PathBuf::from).into_iter().chain(std::env::home_dir());
    for path in usual.chain([directory.into()]).flat_map(|path| path.canonicalize()) {
        // A node that cannot write there says so in its log.
        let _ = sandbox.open_up(&path);
    }
    let bridge = Some(network::BRIDGE).filter(|_| !network::is_emulated(&variant.experiment));
    bridge.map_or(Ok(()), |bridge| netlink.add_bridge(bridge))?;
    let (sends_single_packets, mut keepers) = (network::needs_single_packets(&variant.experiment), Vec::new());
    sockets.reverse();
    while let Some(socket) = sockets.pop() {
        let host = keepers.len();
        if !variant.layout.is_here(host) {
            // Nothing is ever asked of its keeper on this machine, so any process can stand for that.
            keepers.push(Pid::this().as_raw());
            continue;
        }
        let (keeper, network) = if let Some(network) = networks.remove(&host) {
            (Pid::from_raw(0), network)
        } else {
            let namespaces = CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWUTS | CLONE_NEWIPC;
            let keeper = process::fork_into(namespaces, || {
                sockets.clear();
                networks.clear();
                keeper::serve(socket, &sandbox, means, is_privileged)
            });
            let keeper = keeper.context("cannot make the namespaces of another host")?;
            (keeper, process::network_of(keeper)?.into())
        };
        let far = ("eth0", keeper::INTERFACE, layout::hardware_address(host), network.as_fd());
        netlink.add_cable(Cable { index: network::port_of(host), bridge, far, sends_single_packets })?;
        keepers.push(keeper.as_raw());
    }
    Ok(keepers)
}
