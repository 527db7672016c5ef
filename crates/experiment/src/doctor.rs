//! What this machine allows experiments, found by trying it.

use anyhow::{Result, bail};
use linux::netlink::{NetlinkSocket, Veth};
use linux::process;
use sandbox::DoctorFinding;
use sandbox::cgroup::{CgroupController, CgroupLease};
use std::os::fd::AsFd;

fn probe_network() -> Result<()> {
    let make = || {
        let netlink = NetlinkSocket::open()?;
        netlink.add_bridge(10)?;
        let here = process::open_network_namespace("self")?;
        let far = ("far", 12, spec::layout::mac_address(0), here.as_fd());
        netlink.add_veth(Veth { index: 11, bridge: Some(10), peer: far, disable_gso: false })?;
        linux::packets::PacketSocket::open().map(drop)
    };
    let child = process::fork(|| sandbox::enter(|host| host.map_or(2, |_| i32::from(make().is_err()))))?;
    match process::wait(child)?.code() {
        Some(0) => Ok(()),
        Some(1) => bail!("it cannot be made; sudo modprobe -a veth bridge af_packet"),
        _ => bail!("there are no namespaces; {}", sandbox::suggested_fix()),
    }
}

/// The caller must have one thread.
pub fn diagnose() -> Vec<DoctorFinding> {
    let finding = |subject, purpose: &str, tried: Result<()>| {
        let error = tried.err().map(|error| format!("{error:#}"));
        let (cause, fix) = error.as_deref().map(|error| error.split_once("; ").unwrap_or((error, ""))).unzip();
        let detail = cause.map_or(purpose.into(), |cause| format!("{purpose}: {cause}"));
        DoctorFinding { subject, works: error.is_none(), required: false, detail, fix: fix.map(String::from) }
    };
    let cgroups =
        CgroupLease::acquire(&[CgroupController::Cpu, CgroupController::Memory, CgroupController::Pids]).map(drop);
    vec![
        finding("network", "for experiments", probe_network()),
        finding("cgroups", "for limits on the processor, memory and processes", cgroups),
        finding("fuse", "for disk faults", node::disk::open_fuse().map(drop)),
    ]
}
