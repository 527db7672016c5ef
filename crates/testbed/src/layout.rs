//! The hosts of an experiment: the nodes in the file's order, then the workload's. They are known by their index.

use crate::file::types::Experiment;
use std::net::Ipv4Addr;
use std::time::Duration;

/// The name of the workload's host, and of its group.
pub const WORKLOAD: &str = "workload";
pub const PREFIX_LENGTH: u8 = 16;

#[derive(Clone)]
pub struct Place {
    pub name: String,
    pub group: String,
    /// In its group, from 1.
    pub number: usize,
    pub site: Option<String>,
    pub is_spare: bool,
    pub address: Ipv4Addr,
    /// If the node is there already, and is not the experiment's own.
    pub existing: Option<Nature>,
    /// The machine that it is on, and the real delay from this one to that if it is another.
    pub machine: usize,
    pub distance: Option<Duration>,
}

/// What rules out some faults on a node that is there already. Most of it is known only once that has been found.
#[derive(Clone, Copy, Default)]
pub struct Nature {
    /// Its network is the machine's, or another node's.
    pub shares_network: bool,
    /// Nothing is known that would start it again.
    pub stays_down: bool,
    /// A container that is removed as it ends.
    pub vanishes: bool,
    /// Its manager starts it again when it fails.
    pub restarts: bool,
    /// A process in a container that is not named.
    pub is_contained: bool,
}

#[derive(Clone)]
pub struct Layout {
    pub hosts: Vec<Place>,
}

/// It holds the host's index, by which the emulator finds where a frame goes.
pub fn hardware_address(host: usize) -> [u8; 6] {
    [2, 0, 10, 77, (host >> 8) as u8, host as u8]
}

/// The inverse of [`hardware_address`].
pub fn host_with(address: &[u8]) -> Option<usize> {
    let &[2, 0, 10, 77, high, low] = address else { return None };
    Some(usize::from(high) << 8 | usize::from(low))
}

impl Layout {
    pub fn of(experiment: &Experiment) -> Self {
        let generated = experiment.network.as_ref().and_then(|network| network.transit_stub.as_ref());
        let stubs = generated.map(crate::network::stub_names).unwrap_or_default();
        let (mut hosts, mut stubs) = (Vec::new(), stubs.iter().cycle());
        let mut add = |name, group: &str, number, site: Option<&String>, is_spare| {
            let address = Ipv4Addr::new(10, 77, (hosts.len() / 250) as u8, (hosts.len() % 250 + 1) as u8);
            hosts.push(Place {
                name,
                group: group.into(),
                number,
                site: site.or_else(|| stubs.next()).cloned(),
                is_spare,
                address,
                existing: experiment.nodes.get(group).and_then(|group| group.nature()),
                machine: crate::remote::CONTROLLER,
                distance: None,
            });
        };
        for (name, group) in &experiment.nodes {
            let (count, mut sites) = (group.count.unwrap_or(1), group.site.iter().cycle());
            (1..=count + group.spare)
                .for_each(|number| add(format!("{name}-{number}"), name, number, sites.next(), number > count));
        }
        if let Some(workload) = &experiment.workload {
            add(WORKLOAD.into(), WORKLOAD, 1, workload.site.as_ref(), false);
        }
        Self { hosts }
    }

    /// Puts the hosts on their machines, as seen from the machine `own`, whose `delays` to each are given.
    pub fn spread(&mut self, machine_of: &[usize], own: usize, delays: &[Duration]) {
        for (place, &machine) in self.hosts.iter_mut().zip(machine_of) {
            (place.machine, place.distance) = (machine, (machine != own).then(|| delays[machine]));
        }
    }

    /// Whether the host is on this machine.
    pub fn is_here(&self, host: usize) -> bool {
        self.hosts[host].distance.is_none()
    }

    pub fn nodes_here(&self) -> impl Iterator<Item = usize> {
        (0..self.nodes().len()).filter(|&node| self.is_here(node))
    }

    pub fn workload(&self) -> Option<usize> {
        self.hosts.iter().position(|host| host.name == WORKLOAD)
    }

    pub fn nodes(&self) -> &[Place] {
        &self.hosts[..self.workload().unwrap_or(self.hosts.len())]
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
    pub fn named(&self, names: &[String]) -> Vec<usize> {
        let is_named = |host: &Place, name: &String| {
            host.name == *name || host.group == *name || (host.site.as_ref() == Some(name) && host.name != WORKLOAD)
        };
        (0..self.hosts.len()).filter(|&index| names.iter().any(|name| is_named(&self.hosts[index], name))).collect()
    }

    /// The same, but all the nodes if there is no name.
    pub fn named_or_nodes(&self, names: &[String]) -> Vec<usize> {
        if names.is_empty() { (0..self.nodes().len()).collect() } else { self.named(names) }
    }

    /// For `/etc/hosts`. A group's name stands for its first node.
    pub fn hosts_file(&self) -> String {
        let line = |host: &Place| {
            format!("{} {} {}\n", host.address, host.name, if host.number == 1 { &host.group } else { "" })
        };
        "127.0.0.1 localhost\n::1 ip6-localhost\n".to_owned() + &self.hosts.iter().map(line).collect::<String>()
    }
}
