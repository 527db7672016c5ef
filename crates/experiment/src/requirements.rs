//! What an experiment requires of this machine and of its external nodes, and the checks that they offer it.

use crate::file::{ExperimentFile, ExperimentVariant};
use anyhow::{Error, Result, ensure};
use faults::ServiceFaultSpec;
use node::CgroupAndFuseHandles;
use node::external::{ExternalNodeDiscoveryContext, ExternalNodeNeeds};
use sandbox::cgroup::{self, Cgroup, CgroupController, CgroupLease};
use spec::layout::ExperimentHostList;
use std::collections::BTreeSet;

/// Fails if the experiment needs more than this machine gives. To get cgroups, it may execute faultload again in a
/// systemd scope.
pub fn check_host_requirements(file: &ExperimentFile) -> Result<()> {
    // Each remote agent checks its own machine.
    if file.variants[0].hosts().is_some() {
        return Ok(());
    }
    check_packages(file)?;
    for variant in &file.variants {
        let mut external_nodes = external_nodes_config(file, variant);
        node::external::validate(&mut external_nodes)?;
        validate_faults_on_external(file, &variant.experiment.faults, &external_nodes.layout)?;
    }
    cgroup::reexec_in_systemd_scope(&required_controllers(&file.variants));
    file.variants.iter().try_for_each(|variant| acquire_host_resources(file, variant).map(drop))
}

/// Fails if a package that the experiment `needs` is not installed.
pub fn check_packages(file: &ExperimentFile) -> Result<()> {
    let missing = file.missing_packages().join(" ");
    ensure!(
        missing.is_empty(),
        "{} needs programs that are not there; install them with: sudo apt install {missing}",
        file.name
    );
    Ok(())
}

fn required_controllers<'a>(variants: impl IntoIterator<Item = &'a ExperimentVariant>) -> Vec<CgroupController> {
    let faults = variants.into_iter().flat_map(|variant| &variant.experiment.faults);
    Vec::from_iter(faults.filter_map(|fault| fault.kind.requirements().cgroup_controller).collect::<BTreeSet<_>>())
}

/// Opens `/dev/fuse` and makes a cgroup, if the variant's faults need them on this machine. An error names the first
/// such fault. The cgroup is removed when the lease is dropped.
pub fn acquire_host_resources(
    file: &ExperimentFile,
    variant: &ExperimentVariant,
) -> Result<(CgroupAndFuseHandles, Option<CgroupLease>)> {
    let ExperimentVariant { experiment, layout, .. } = variant;
    let blame = |fault: &ServiceFaultSpec, error: Error| {
        let message = format!("this {} fault cannot be had here: {error:#}", fault.kind.name());
        file.error_at_key(&fault.table_path(), message)
    };
    let local_targets =
        |fault: &ServiceFaultSpec| fault.possible_targets(layout).into_iter().filter(|&host| layout.is_local(host));
    let needs_fuse = |fault: &&ServiceFaultSpec| {
        layout.local_nodes().any(|host| faults::node_features(std::slice::from_ref(fault), layout, host).disk.is_some())
    };
    // A container or a systemd unit has a cgroup already.
    let needs_cgroup = |fault: &&ServiceFaultSpec| {
        fault.kind.requirements().cgroup_controller.is_some()
            && local_targets(fault).any(|host| !variant.is_managed(host))
    };
    let fuse = match experiment.faults.iter().find(needs_fuse) {
        Some(fault) => Some(node::disk::open_fuse().map_err(|error| blame(fault, error))?),
        None => None,
    };
    let Some(fault) = experiment.faults.iter().find(needs_cgroup) else {
        return Ok((CgroupAndFuseHandles { cgroup: None, fuse }, None));
    };
    let lease = CgroupLease::acquire(&required_controllers([variant])).map_err(|error| blame(fault, error))?;
    Ok((CgroupAndFuseHandles { cgroup: Some(Cgroup::open(&lease.dirs)?), fuse }, Some(lease)))
}

/// Describes the variant's external nodes, with the ports and cgroup controllers that each needs.
pub fn external_nodes_config<'a>(
    file: &'a ExperimentFile,
    variant: &ExperimentVariant,
) -> ExternalNodeDiscoveryContext<'a> {
    let ExperimentVariant { experiment, layout, .. } = variant;
    let mut proxied = experiment.proxied_ports(layout);
    let external_hosts = (0..layout.hosts.len()).filter(|&host| layout.hosts[host].external.is_some());
    let needs_of = |host: usize| {
        let workload_ports = experiment.workloads().flat_map(|workload| workload.ports_on(host, layout));
        let faults = experiment.faults.iter().filter(|fault| fault.possible_targets(layout).contains(&host));
        let features = faults::node_features(&experiment.faults, layout, host);
        let needs = ExternalNodeNeeds {
            ports: workload_ports.chain(proxied.remove(&host).unwrap_or_default().into_keys()).collect(),
            controllers: faults.filter_map(|fault| fault.kind.requirements().cgroup_controller).collect(),
            disk: features.disk,
            has_clock: features.clock,
        };
        (host, needs)
    };
    ExternalNodeDiscoveryContext {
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
    faults: &[ServiceFaultSpec],
    layout: &ExperimentHostList,
) -> Result<()> {
    for fault in faults {
        if let Some(message) = faults::unsupported_on_external(fault, layout) {
            return Err(file.error_at_key(&fault.table_path(), message));
        }
    }
    Ok(())
}
