//! What has to be set up for an experiment's faults before its nodes start, and what external nodes cannot offer.

use crate::fault::ServiceFaultSpec;
use crate::kind::PROVISIONING_HINT;
use crate::requirements::{FaultRequirements, ProxiedPorts, ServiceEndpoint, WhenFaultStartsNode};
use crate::trigger::ServiceFaultTrigger;
use anyhow::{Result, ensure};
use node::disk::DiskFaultRequirements;
use node::protocol::NodeFaultSupportConfig;
use results::service::DiskOperationKind;
use spec::layout::{ExperimentHostList, ExternalNodeConstraints};
use tls::{TlsClientSettings, TlsKey};

/// Whether `on_disk` needs the kernel's write-back cache to be off. That cache passes a write on only later, and keeps
/// an I/O error for a file whose process is killed in the middle of a change to its name.
fn needs_uncached_disk(operation: DiskOperationKind) -> bool {
    operation != DiskOperationKind::Sync
}

/// What a host needs for those of the faults that could come to hit it.
pub fn node_features(faults: &[ServiceFaultSpec], layout: &ExperimentHostList, host: usize) -> NodeFaultSupportConfig {
    let mut features = NodeFaultSupportConfig::default();
    for fault in faults {
        if let ServiceFaultTrigger::OnDisk(trigger) = &fault.schedule.trigger
            && layout.resolve_or_all_nodes(&trigger.nodes).contains(&host)
        {
            features.disk.get_or_insert_default().has_io_faults |= needs_uncached_disk(trigger.operation);
        }
        let requirements = fault.kind.requirements();
        if !requirements.needs_node_features() || !fault.possible_targets(layout).contains(&host) {
            continue;
        }
        features.cgroup |= requirements.cgroup_controller.is_some();
        features.dns |= requirements.spoils_dns;
        features.clock |= requirements.skews_clock;
        if let Some(needed) = requirements.disk {
            let disk = features.disk.get_or_insert_with(DiskFaultRequirements::default);
            disk.has_io_faults |= needed.has_io_faults;
            disk.loses_power |= needed.loses_power;
            disk.loses_entries |= needed.loses_entries;
        }
    }
    features
}

/// Fails unless each host that a fault from the control API could hit was set up for a like fault of the file.
pub fn require_provisioned(
    fault: &ServiceFaultSpec,
    file_faults: &[ServiceFaultSpec],
    layout: &ExperimentHostList,
) -> Result<()> {
    if let ServiceFaultTrigger::OnDisk(trigger) = &fault.schedule.trigger {
        for host in layout.resolve_or_all_nodes(&trigger.nodes) {
            let disk = node_features(file_faults, layout, host).disk;
            let is_ready = disk.is_some_and(|disk| disk.has_io_faults || !needs_uncached_disk(trigger.operation));
            ensure!(is_ready, "{} was not set up for on_disk; {PROVISIONING_HINT}", layout.hosts[host].name);
        }
    }
    if !fault.kind.requirements().needs_node_features() {
        return Ok(());
    }
    let kind = fault.kind.name();
    let loses_entries =
        |fault: &ServiceFaultSpec| fault.kind.requirements().disk.is_some_and(|disk| disk.loses_entries);
    let covers =
        |other: &&ServiceFaultSpec| other.kind.name() == kind && (loses_entries(other) || !loses_entries(fault));
    let provisioned: Vec<_> =
        file_faults.iter().filter(covers).flat_map(|other| other.possible_targets(layout)).collect();
    for host in fault.possible_targets(layout) {
        let name = &layout.hosts[host].name;
        ensure!(provisioned.contains(&host), "{name} was not set up for a {kind} fault; {PROVISIONING_HINT}");
    }
    Ok(())
}

/// The ports that need a fault proxy: those that the file's faults could hit, and each workload's port on the nodes
/// that come with it in `workloads`, where faults from the control API may want one. The first fault to give a port's
/// protocol or its `tls` decides that.
pub fn proxied_ports(
    faults: &[ServiceFaultSpec],
    layout: &ExperimentHostList,
    default_port: Option<u16>,
    workloads: &[(ServiceEndpoint, Vec<usize>)],
) -> ProxiedPorts {
    let mut ports = ProxiedPorts::new();
    for fault in faults.iter().filter(|fault| !fault.origin.is_api) {
        let Some(needs) = fault.kind.requirements().proxy else { continue };
        let Some(port) = needs.port.or(default_port) else { continue };
        let workload = workloads.iter().map(|(endpoint, _)| endpoint).find(|endpoint| endpoint.port == port);
        let workload_tls = workload.and_then(|endpoint| endpoint.tls.as_ref());
        for host in fault.possible_targets(layout) {
            let proxied = ports.entry(host).or_default().entry(port).or_default();
            proxied.protocol = proxied.protocol.or(needs.protocol).or(workload.map(|endpoint| endpoint.protocol));
            proxied.tls_key = proxied.tls_key.take().or(needs.tls.cloned());
            let is_implied = proxied.tls.is_some() || needs.needs_tls || workload_tls.is_some();
            proxied.tls = proxied.tls_key.as_ref().unwrap_or(&TlsKey::Flag(is_implied)).settings();
            let unset = proxied.tls.as_mut().filter(|settings| settings.upstream.is_none());
            proxied.workload_upstream = workload_tls.filter(|_| unset.is_some()).cloned();
            if let Some((settings, workload_tls)) = unset.zip(workload_tls) {
                // The other clients have the same server to verify, and must not be taken for the workload by it.
                let TlsClientSettings { authority, verify, .. } = workload_tls.clone();
                settings.upstream =
                    Some(TlsKey::Settings(TlsClientSettings { authority, verify, ..Default::default() }));
            }
        }
    }
    // Ending TLS changes what clients see, so it is done only for a fault of the file.
    for (endpoint, api_targets) in workloads.iter().filter(|(endpoint, _)| endpoint.tls.is_none()) {
        for &host in api_targets {
            ports.entry(host).or_default().entry(endpoint.port).or_default().protocol.get_or_insert(endpoint.protocol);
        }
    }
    ports
}

/// Says why a fault cannot be injected into an external node with these traits, if it cannot.
fn refusal_reason(
    requirements: &FaultRequirements,
    is_temporary: bool,
    node: ExternalNodeConstraints,
) -> Option<&'static str> {
    let starts_node = match requirements.starts_node {
        WhenFaultStartsNode::Never => false,
        WhenFaultStartsNode::OnUndo => is_temporary,
        WhenFaultStartsNode::Always => true,
    };
    if (requirements.disk.is_some() || requirements.skews_clock) && !node.is_compose_service {
        Some("it was there already, and such a fault is only for Compose services and for nodes with a command")
    } else if requirements.needs_sandbox {
        Some("it was there already, and such a fault is only for nodes that the experiment starts with a command")
    } else if node.shares_network && (requirements.links.is_some() || requirements.spoils_dns) {
        Some("its network is the host's own or another's, which is never touched; give it a network of its own")
    } else if node.is_in_container && requirements.cgroup_controller.is_some() {
        Some("it would have to leave the cgroup of its container; name the container")
    } else if node.is_auto_removed && requirements.may_end_node {
        Some("Docker would remove it for good as it ends; start it without --rm")
    } else if node.cannot_restart && starts_node {
        Some("nothing could start it again; name it by pid_file, and give the command that starts it")
    } else {
        None
    }
}

/// The error message for a fault that could come to hit an external node which cannot take it.
pub fn unsupported_on_external(fault: &ServiceFaultSpec, layout: &ExperimentHostList) -> Option<String> {
    let requirements = fault.kind.requirements();
    let peers = requirements.links.map(|links| layout.resolve(links.peers)).unwrap_or_default();
    fault.possible_targets(layout).into_iter().chain(peers).find_map(|host| {
        let host = &layout.hosts[host];
        let reason = refusal_reason(&requirements, fault.length().is_some(), host.external?)?;
        Some(format!("this {} fault cannot hit {}: {reason}", fault.kind.name(), host.name))
    })
}
