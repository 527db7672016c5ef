//! What this machine allows experiments, found by trying it.

use anyhow::{Result, bail};
use campaign::Finding;
use linux::netlink::{Cable, Netlink};
use linux::process;
use sandbox::cgroup::{Controller, Lease};
use std::os::fd::AsFd;

fn try_network() -> Result<()> {
    let make = || {
        let netlink = Netlink::open()?;
        netlink.add_bridge(10)?;
        let here = process::network_of("self")?;
        let far = ("far", 12, crate::layout::hardware_address(0), here.as_fd());
        netlink.add_cable(Cable { index: 11, bridge: Some(10), far, sends_single_packets: false })?;
        linux::packets::Tap::open().map(drop)
    };
    let child = process::fork(|| sandbox::enter(|host| host.map_or(2, |_| i32::from(make().is_err()))))?;
    match process::wait(child)?.code() {
        Some(0) => Ok(()),
        Some(1) => bail!("it cannot be made; sudo modprobe -a veth bridge af_packet"),
        _ => bail!("there are no namespaces; {}", sandbox::remedy()),
    }
}

/// The caller must have one thread.
pub fn diagnose() -> Vec<Finding> {
    let finding = |subject, purpose: &str, tried: Result<()>| {
        let error = tried.err().map(|error| format!("{error:#}"));
        let (cause, fix) = error.as_deref().map(|error| error.split_once("; ").unwrap_or((error, ""))).unzip();
        let detail = cause.map_or(purpose.into(), |cause| format!("{purpose}: {cause}"));
        Finding { subject, works: error.is_none(), required: false, detail, fix: fix.map(String::from) }
    };
    let cgroups = Lease::take(&[Controller::Cpu, Controller::Memory, Controller::Pids]).map(drop);
    vec![
        finding("network", "for experiments", try_network()),
        finding("cgroups", "for limits on the processor, memory and processes", cgroups),
        finding("fuse", "for disk faults", crate::disk::open_fuse().map(drop)),
    ]
}
