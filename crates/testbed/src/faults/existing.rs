//! Which faults a node that is there already can take.

use super::{controller_for, disk_for, is_on_links, reach};
use crate::file::fault::{Fault, Kind};
use crate::layout::{Layout, Nature};

fn objection(fault: &Fault, nature: Nature) -> Option<&'static str> {
    use Kind::*;
    let needs_sandbox =
        matches!(fault.kind, Device | Clock | Delete | CorruptFile | Misconfigure | Join | Leave | Churn);
    let ends_it = matches!(fault.kind, Kill | Stop | Restart | Oom | Memory | Leak);
    let starts_it = fault.kind == Restart || (matches!(fault.kind, Kill | Stop | Oom) && fault.length.is_some());
    if needs_sandbox || disk_for(fault).is_some() {
        Some("it was there already, and such a fault is only for nodes that the experiment starts with a command")
    } else if nature.shares_network && is_on_links(fault) {
        Some("its network is the host's own or another's, which is never touched; give it a network of its own")
    } else if nature.is_contained && controller_for(fault).is_some() {
        Some("it would have to leave the cgroup of its container; name the container")
    } else if nature.vanishes && ends_it {
        Some("Docker would remove it for good as it ends; start it without --rm")
    } else if nature.stays_down && starts_it {
        Some("nothing could start it again; name it by pid_file, and give the command that starts it")
    } else {
        None
    }
}

/// Why the fault cannot hit one of the nodes that it could come to hit.
pub fn objection_on_existing(fault: &Fault, layout: &Layout) -> Option<String> {
    let peers = if is_on_links(fault) { layout.named(&fault.peers) } else { Vec::new() };
    reach(fault, layout).into_iter().chain(peers).find_map(|host| {
        let place = &layout.hosts[host];
        let why = objection(fault, place.existing?)?;
        Some(format!("this {} fault cannot hit {}: {why}", fault.kind.name(), place.name))
    })
}
