//! What an experiment's faults and workload require of its network and its nodes.

use crate::faults;
use crate::file::types::ExperimentConfig;
use crate::file::{ExperimentFile, ExperimentVariant};
use anyhow::Result;
use network::LinkConditions;
use node::external::{ExternalNodeNeeds, ExternalNodesConfig};
use spec::layout::HostLayout;

pub fn is_emulated(experiment: &ExperimentConfig) -> bool {
    experiment.has_control_api
        || experiment.hosts.is_some()
        || experiment.network.is_some()
        || experiment.faults.iter().any(crate::faults::is_link_fault)
}

/// Whether hosts have to send real packets, where they would rather hand over 64 KiB at once.
pub fn needs_segmentation(experiment: &ExperimentConfig) -> bool {
    let none = LinkConditions::default();
    let of_network =
        experiment.network.iter().flat_map(|it| it.links.iter().map(|link| link.over(none)).chain([it.over(none)]));
    // A frame for another machine has to fit a datagram.
    experiment.has_control_api
        || experiment.hosts.is_some()
        || of_network.chain(experiment.faults.iter().map(|fault| fault.over(none))).any(LinkConditions::is_per_packet)
}

/// Describes the variant's external nodes, with the ports and cgroup controllers that each needs.
pub fn external_nodes_config<'a>(file: &'a ExperimentFile, variant: &ExperimentVariant) -> ExternalNodesConfig<'a> {
    let ExperimentVariant { experiment, layout, .. } = variant;
    let mut proxied = faults::message::proxied_ports(experiment, layout);
    let external_hosts = (0..layout.hosts.len()).filter(|&host| layout.hosts[host].external.is_some());
    let needs_of = |host: usize| {
        let workload_ports = experiment.workload.iter().flat_map(|workload| workload.ports_on(host, layout));
        let own_faults =
            experiment.faults.iter().filter(|fault| faults::possible_targets(fault, layout).contains(&host));
        let needs = ExternalNodeNeeds {
            ports: workload_ports.chain(proxied.remove(&host).unwrap_or_default().into_keys()).collect(),
            controllers: own_faults.filter_map(faults::cgroup_controller_for).collect(),
        };
        (host, needs)
    };
    ExternalNodesConfig {
        name: &file.name,
        source: &file.source,
        directory: &file.directory,
        vars: variant.vars.clone(),
        compose: experiment.compose.clone(),
        groups: experiment.nodes.clone(),
        layout: layout.clone(),
        needs: external_hosts.map(needs_of).collect(),
    }
}

/// Fails for a fault that one of the external nodes in `layout` cannot take.
pub fn validate_faults_on_external(
    file: &ExperimentFile,
    experiment: &ExperimentConfig,
    layout: &HostLayout,
) -> Result<()> {
    for (index, fault) in experiment.faults.iter().enumerate() {
        if let Some(why) = faults::unsupported_on_external(fault, layout) {
            return Err(file.error_at_key(&format!("faults/{}", fault.position.unwrap_or(index)), why));
        }
    }
    Ok(())
}
