//! Finds out, by trying, whether this machine has what experiments need.

use anyhow::Result;
use linux::netlink::{NetlinkSocket, VethPairConfig, VethPeer};
use linux::process;
use sandbox::cgroup::{CgroupController, CgroupLease};
use sandbox::{DoctorFinding, MissingPrerequisiteError};
use std::os::fd::AsFd;

/// The exit statuses of the process that probes the network, apart from 0.
const CANNOT_MAKE_NETWORK: i32 = 1;
const CANNOT_ENTER_SANDBOX: i32 = 2;

/// Makes one of each thing that an experiment's network consists of.
fn make_network() -> Result<()> {
    const BRIDGE_INDEX: u32 = 10;
    let netlink = NetlinkSocket::open()?;
    netlink.add_bridge(BRIDGE_INDEX)?;
    let namespace = process::open_network_namespace("self")?;
    let peer =
        VethPeer { name: "far", index: 12, mac_address: spec::layout::mac_address(0), namespace: namespace.as_fd() };
    netlink.add_veth_pair(VethPairConfig { index: 11, bridge: Some(BRIDGE_INDEX), peer, disable_gso: false })?;
    linux::packets::PacketSocket::open().map(drop)
}

fn probe_network() -> Result<()> {
    let child = process::fork(|| {
        sandbox::enter(|environment| match environment {
            Err(_) => CANNOT_ENTER_SANDBOX,
            Ok(_) if make_network().is_err() => CANNOT_MAKE_NETWORK,
            Ok(_) => 0,
        })
    })?;
    let (cause, fix) = match process::wait(child)?.code() {
        Some(0) => return Ok(()),
        Some(CANNOT_MAKE_NETWORK) => ("it cannot be made", "sudo modprobe -a veth bridge af_packet".into()),
        _ => ("there are no namespaces", sandbox::suggested_fix()),
    };
    Err(MissingPrerequisiteError { cause: cause.into(), fix }.into())
}

fn finding(subject: &'static str, purpose: &str, probed: Result<()>) -> DoctorFinding {
    let Err(error) = probed else {
        return DoctorFinding { subject, works: true, required: false, detail: purpose.into(), fix: None };
    };
    let MissingPrerequisiteError { cause, fix } = error
        .downcast()
        .unwrap_or_else(|other| MissingPrerequisiteError { cause: format!("{other:#}"), fix: String::new() });
    DoctorFinding { subject, works: false, required: false, detail: format!("{purpose}: {cause}"), fix: Some(fix) }
}

/// Probes the network, cgroups and FUSE for `faultload doctor`. It forks, so the caller must have only one thread.
pub fn diagnose() -> Vec<DoctorFinding> {
    let controllers = [CgroupController::Cpu, CgroupController::Memory, CgroupController::Pids];
    let cgroups = CgroupLease::acquire(&controllers).map(drop);
    vec![
        finding("network", "for experiments", probe_network()),
        finding("cgroups", "for limits on the processor, memory and processes", cgroups),
        finding("fuse", "for disk faults", node::disk::open_fuse().map(drop)),
    ]
}
