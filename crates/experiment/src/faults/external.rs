//! Which faults a node that is there already can take.

use super::{cgroup_controller_for, disk_features_for, is_link_fault, possible_targets};
use crate::file::fault::{Fault, FaultKind};
use spec::layout::{ExternalNodeTraits, HostLayout};

fn unsupported_reason(fault: &Fault, traits: ExternalNodeTraits) -> Option<&'static str> {
    use FaultKind::*;
    let needs_sandbox =
        matches!(fault.kind, Device | Clock | Delete | CorruptFile | Misconfigure | Join | Leave | Churn);
    let ends_it = matches!(fault.kind, Kill | Stop | Restart | Oom | Memory | Leak);
    let starts_it = fault.kind == Restart || (matches!(fault.kind, Kill | Stop | Oom) && fault.length.is_some());
    if needs_sandbox || disk_features_for(fault).is_some() {
        Some("it was there already, and such a fault is only for nodes that the experiment starts with a command")
    } else if traits.shares_network && is_link_fault(fault) {
        Some("its network is the host's own or another's, which is never touched; give it a network of its own")
    } else if traits.is_in_container && cgroup_controller_for(fault).is_some() {
        Some("it would have to leave the cgroup of its container; name the container")
    } else if traits.is_auto_removed && ends_it {
        Some("Docker would remove it for good as it ends; start it without --rm")
    } else if traits.cannot_restart && starts_it {
        Some("nothing could start it again; name it by pid_file, and give the command that starts it")
    } else {
        None
    }
}

/// Why the fault cannot hit one of the nodes that it could come to hit.
pub fn unsupported_on_external(fault: &Fault, layout: &HostLayout) -> Option<String> {
    let peers = if is_link_fault(fault) { layout.resolve(&fault.peers) } else { Vec::new() };
    possible_targets(fault, layout).into_iter().chain(peers).find_map(|host| {
        let host_info = &layout.hosts[host];
        let why = unsupported_reason(fault, host_info.external?)?;
        Some(format!("this {} fault cannot hit {}: {why}", fault.kind.name(), host_info.name))
    })
}
