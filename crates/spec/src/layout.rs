//! The hosts of an experiment: the nodes in the file's order, then the workload's. They are known by their index.

use crate::NodeGroup;
use indexmap::IndexMap;
use std::net::Ipv4Addr;
use std::time::Duration;

/// The name of the workload's host, and of its group.
pub const WORKLOAD: &str = "workload";
/// The number of the machine on which the user has started the run.
pub const CONTROLLER: usize = 0;
pub const PREFIX_LENGTH: u8 = 16;

#[derive(Clone)]
pub struct HostInfo {
    pub name: String,
    pub group: String,
    /// In its group, from 1.
    pub number_in_group: usize,
    pub site: Option<String>,
    pub is_spare: bool,
    pub address: Ipv4Addr,
    /// If the node is there already, and is not the experiment's own.
    pub external: Option<ExternalNodeTraits>,
    /// The machine that it is on, and the real delay from this one to that if it is another.
    pub machine: usize,
    pub remote_delay: Option<Duration>,
}

/// What rules out some faults on a node that is there already. Most of it is known only once that has been found.
#[derive(Clone, Copy, Default)]
pub struct ExternalNodeTraits {
    /// Its network is the machine's, or another node's.
    pub shares_network: bool,
    /// Nothing is known that would start it again.
    pub cannot_restart: bool,
    /// A container that is removed as it ends.
    pub is_auto_removed: bool,
    /// Its manager starts it again when it fails.
    pub restarts_on_failure: bool,
    /// A process in a container that is not named.
    pub is_in_container: bool,
}

/// The host on which the workload's clients run.
pub struct WorkloadHost<'a> {
    pub site: Option<&'a String>,
}

#[derive(Clone)]
pub struct HostLayout {
    pub hosts: Vec<HostInfo>,
}

/// It holds the host's index, by which the emulator finds where a frame goes.
pub fn mac_address(host: usize) -> [u8; 6] {
    [2, 0, 10, 77, (host >> 8) as u8, host as u8]
}

/// The inverse of [`hardware_address`].
pub fn host_for_mac(address: &[u8]) -> Option<usize> {
    let &[2, 0, 10, 77, high, low] = address else { return None };
    Some(usize::from(high) << 8 | usize::from(low))
}

impl HostLayout {
    /// Lays out the nodes of `groups`. Hosts that have no site of their own are dealt out among `stubs`.
    pub fn new(groups: &IndexMap<String, NodeGroup>, workload: Option<WorkloadHost>, stubs: &[String]) -> Self {
        let (mut hosts, mut stubs) = (Vec::new(), stubs.iter().cycle());
        let mut add = |name, group: &str, number, site: Option<&String>, is_spare| {
            let address = Ipv4Addr::new(10, 77, (hosts.len() / 250) as u8, (hosts.len() % 250 + 1) as u8);
            hosts.push(HostInfo {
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
            let (count, mut sites) = (group.count.unwrap_or(1), group.site.iter().cycle());
            (1..=count + group.spare)
                .for_each(|number| add(format!("{name}-{number}"), name, number, sites.next(), number > count));
        }
        if let Some(workload) = workload {
            add(WORKLOAD.into(), WORKLOAD, 1, workload.site, false);
        }
        Self { hosts }
    }

    /// Puts the hosts on their machines, as seen from the machine `own`, whose `delays` to each are given.
    pub fn assign_machines(&mut self, placement: &[usize], own: usize, delays: &[Duration]) {
        for (host_info, &machine) in self.hosts.iter_mut().zip(placement) {
            (host_info.machine, host_info.remote_delay) = (machine, (machine != own).then(|| delays[machine]));
        }
    }

    /// Whether the host is on this machine.
    pub fn is_local(&self, host: usize) -> bool {
        self.hosts[host].remote_delay.is_none()
    }

    pub fn local_nodes(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes().len()).filter(|&node| self.is_local(node))
    }

    pub fn workload_host(&self) -> Option<usize> {
        self.hosts.iter().position(|host| host.name == WORKLOAD)
    }

    pub fn nodes(&self) -> &[HostInfo] {
        &self.hosts[..self.workload_host().unwrap_or(self.hosts.len())]
    }

    pub fn sites(&self) -> impl Iterator<Item = &str> + Clone {
        self.hosts.iter().filter_map(|host| host.site.as_deref()).collect::<indexmap::IndexSet<_>>().into_iter()
    }

    /// Of groups, sites and hosts.
    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        let (groups, hosts) = (self.hosts.iter().map(|host| &*host.group), self.hosts.iter().map(|host| &*host.name));
        groups.chain(self.sites()).chain(hosts).collect::<indexmap::IndexSet<_>>().into_iter()
    }

    /// The hosts that any of the names stands for. The workload's is meant only by its own name.
    pub fn resolve(&self, names: &[String]) -> Vec<usize> {
        let is_named = |host: &HostInfo, name: &String| {
            host.name == *name || host.group == *name || (host.site.as_ref() == Some(name) && host.name != WORKLOAD)
        };
        (0..self.hosts.len()).filter(|&index| names.iter().any(|name| is_named(&self.hosts[index], name))).collect()
    }

    /// The same, but all the nodes if there is no name.
    pub fn resolve_or_all_nodes(&self, names: &[String]) -> Vec<usize> {
        if names.is_empty() { (0..self.nodes().len()).collect() } else { self.resolve(names) }
    }

    /// For `/etc/hosts`. A group's name stands for its first node.
    pub fn hosts_file(&self) -> String {
        let line = |host: &HostInfo| {
            format!("{} {} {}\n", host.address, host.name, if host.number_in_group == 1 { &host.group } else { "" })
        };
        "127.0.0.1 localhost\n::1 ip6-localhost\n".to_owned() + &self.hosts.iter().map(line).collect::<String>()
    }
}
