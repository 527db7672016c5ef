//! The hosts of an experiment, which are its nodes in the order of the file and then the workload's host.
//!
//! The rest of the code identifies a host by its index in this list.

pub use crate::nodes::ExternalNodeConstraints;
use crate::nodes::NodeGroupConfig;
use indexmap::{IndexMap, IndexSet};
use std::net::Ipv4Addr;
use std::time::Duration;

/// The name of the workload's host, and of its group.
pub const WORKLOAD: &str = "workload";
/// The index of the controller, which is the machine on which the user started the run.
pub const CONTROLLER: usize = 0;
/// The prefix length of the hosts' network, 10.77.0.0/16.
pub const PREFIX_LENGTH: u8 = 16;
/// How many hosts share the third byte of their address.
const HOSTS_PER_SUBNET: usize = 250;

/// The name, the address and the placement of one host, which is a node or the workload's host.
#[derive(Clone)]
pub struct ExperimentHost {
    pub name: String,
    pub group: String,
    /// The host's number within its group, counted from 1, as in `web-2`.
    pub number_in_group: usize,
    pub site: Option<String>,
    /// Whether the node stays down until a `join` or `churn` fault starts it.
    pub is_spare: bool,
    pub address: Ipv4Addr,
    /// Set if the node is a container, unit or process that exists outside the experiment.
    pub external: Option<ExternalNodeConstraints>,
    /// The index of the machine that the host runs on.
    pub machine: usize,
    /// The measured one-way delay to the host's machine, or `None` if the host is on this machine.
    pub remote_delay: Option<Duration>,
}

/// The host on which the workload's clients run.
pub struct WorkloadHost<'a> {
    pub site: Option<&'a String>,
}

/// The list of an experiment's hosts, in which the names of nodes, groups and sites are looked up.
#[derive(Clone)]
pub struct ExperimentHostList {
    pub hosts: Vec<ExperimentHost>,
}

/// The MAC address of a host. It contains the host's index, from which the network emulator knows where a frame goes.
pub fn mac_address(host: usize) -> [u8; 6] {
    [2, 0, 10, 77, (host >> 8) as u8, host as u8]
}

/// The index of the host that has this MAC address, which is the inverse of [`mac_address`].
pub fn host_for_mac(address: &[u8]) -> Option<usize> {
    let &[2, 0, 10, 77, high, low] = address else { return None };
    Some(usize::from(high) << 8 | usize::from(low))
}

impl ExperimentHostList {
    /// Lays out the nodes of `groups`. Hosts that have no site of their own are dealt out among `stubs`.
    pub fn new(groups: &IndexMap<String, NodeGroupConfig>, workload: Option<WorkloadHost>, stubs: &[String]) -> Self {
        let mut hosts = Vec::new();
        let mut stubs = stubs.iter().cycle();
        let mut add = |name, group: &str, number, site: Option<&String>, is_spare| {
            let address = Ipv4Addr::new(
                10,
                77,
                (hosts.len() / HOSTS_PER_SUBNET) as u8,
                (hosts.len() % HOSTS_PER_SUBNET + 1) as u8,
            );
            hosts.push(ExperimentHost {
                name,
                group: group.into(),
                number_in_group: number,
                site: site.or_else(|| stubs.next()).cloned(),
                is_spare,
                address,
                external: groups.get(group).and_then(|group| group.external_traits()),
                machine: CONTROLLER,
                remote_delay: None,
            });
        };
        for (name, group) in groups {
            let count = group.count.unwrap_or(1);
            let mut sites = group.site.iter().cycle();
            for number in 1..=count + group.spare {
                add(format!("{name}-{number}"), name, number, sites.next(), number > count);
            }
        }
        if let Some(workload) = workload {
            add(WORKLOAD.into(), WORKLOAD, 1, workload.site, false);
        }
        Self { hosts }
    }

    /// Records which machine each host runs on. `delays` has the one-way delay from `this_machine` to each machine.
    pub fn assign_machines(&mut self, placement: &[usize], this_machine: usize, delays: &[Duration]) {
        for (host_info, &machine) in self.hosts.iter_mut().zip(placement) {
            host_info.machine = machine;
            host_info.remote_delay = (machine != this_machine).then(|| delays[machine]);
        }
    }

    /// Whether the host is on this machine.
    pub fn is_local(&self, host: usize) -> bool {
        self.hosts[host].remote_delay.is_none()
    }

    /// The indices of the nodes that run on this machine.
    pub fn local_nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes().len()).filter(|&node| self.is_local(node))
    }

    /// The index of the workload's host, if the experiment has a workload.
    pub fn workload_host(&self) -> Option<usize> {
        self.hosts.iter().position(|host| host.name == WORKLOAD)
    }

    /// Every host but the workload's.
    pub fn nodes(&self) -> &[ExperimentHost] {
        &self.hosts[..self.workload_host().unwrap_or(self.hosts.len())]
    }

    /// The names of the sites that have a host, each once.
    pub fn sites(&self) -> impl Iterator<Item = &str> + Clone {
        self.hosts.iter().filter_map(|host| host.site.as_deref()).collect::<IndexSet<_>>().into_iter()
    }

    /// Every name by which a file can refer to hosts: those of the groups, the sites and the hosts themselves.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        let groups = self.hosts.iter().map(|host| &*host.group);
        let hosts = self.hosts.iter().map(|host| &*host.name);
        groups.chain(self.sites()).chain(hosts).collect::<IndexSet<_>>().into_iter()
    }

    /// The indices of the hosts that have one of the names, or are in a group or at a site of that name. A site's name
    /// does not select the workload's host.
    pub fn resolve(&self, names: &[String]) -> Vec<usize> {
        let is_named = |host: &ExperimentHost, name: &String| {
            host.name == *name || host.group == *name || (host.site.as_ref() == Some(name) && host.name != WORKLOAD)
        };
        (0..self.hosts.len()).filter(|&index| names.iter().any(|name| is_named(&self.hosts[index], name))).collect()
    }

    /// The indices of the hosts that the names [select](Self::resolve), or of every node if the list is empty.
    pub fn resolve_or_all_nodes(&self, names: &[String]) -> Vec<usize> {
        if names.is_empty() { (0..self.nodes().len()).collect() } else { self.resolve(names) }
    }

    /// Every name of a host, with its address. A group's name resolves to the group's first node.
    pub fn names_and_addresses(&self) -> Vec<(String, Ipv4Addr)> {
        let groups = self.hosts.iter().filter(|host| host.number_in_group == 1).map(|host| (&host.group, host.address));
        let hosts = self.hosts.iter().map(|host| (&host.name, host.address));
        hosts.chain(groups).map(|(name, address)| (name.clone(), address)).collect()
    }

    /// The content of a host's `/etc/hosts`. It has the names of all hosts, or with `only` those of that one.
    pub fn hosts_file(&self, only: Option<usize>) -> String {
        let line = |host: &ExperimentHost| {
            format!("{} {} {}\n", host.address, host.name, if host.number_in_group == 1 { &host.group } else { "" })
        };
        let hosts = only.map_or(&self.hosts[..], |host| &self.hosts[host..=host]);
        "127.0.0.1 localhost\n::1 ip6-localhost\n".to_owned() + &hosts.iter().map(line).collect::<String>()
    }
}
