//! The `[hosts]` table: the other machines that an experiment's nodes run on, and what the nodes need of them.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::layout::ExperimentHostList;
use spec::values::{ConfigDuration, StringList, parse_size};
use spec::{ConfigKeyValidationError, ExperimentKeyValidator, NodeGroupConfig, ValidationResult, require};
use std::net::IpAddr;
use std::time::Duration;

const MAX_HOSTS: usize = 1000;

/// Other machines that the nodes run on. The workload stays on this one.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoteHostsConfig {
    /// The machines as ssh names them, such as "me@lab-1". One string may hold several, separated by spaces.
    ssh: StringList,
    /// How many of the machines to use; by default as many as there are nodes for.
    #[serde(rename = "use")]
    pub count: Option<usize>,
    /// More arguments for ssh, such as ["-i", "key"].
    #[serde(default)]
    pub ssh_options: StringList,
    /// The path of faultload on the machines; by default this executable is copied there.
    pub program: Option<String>,
    /// Your own NATS server, as "nats://HOST:PORT"; by default one is started for the run.
    pub nats: Option<String>,
    /// The UDP port on each machine for the nodes' traffic; any free port by default.
    pub port: Option<u16>,
    /// The address at which the other machines reach each machine; by default the one that ssh reaches.
    #[serde(default)]
    pub addresses: IndexMap<String, IpAddr>,
    /// How long a machine, or the controller, may be silent before it counts as lost; 10s by default.
    pub(super) timeout: Option<ConfigDuration>,
}

/// What a variant of an experiment needs of the machines on which its nodes are placed.
pub struct PlacementRequirements {
    pub nodes: Vec<NodePlacementRequirements>,
    /// The one-way delays to emulate, by the sending and then the receiving host. The workload's host comes last.
    pub delays: Vec<Vec<Duration>>,
}

/// What one node needs of the machine on which it is placed.
pub struct NodePlacementRequirements {
    pub cores: f64,
    /// The memory that the node needs, in bytes.
    pub memory: f64,
    /// The number of the machine that the node has to be on, if its group names one.
    pub pinned_machine: Option<usize>,
}

impl RemoteHostsConfig {
    /// The names of the machines in the order of their numbers, which start at 1 since the controller is 0.
    pub fn names(&self) -> Vec<&str> {
        self.ssh.iter().flat_map(|text| text.split_whitespace()).collect()
    }

    /// Checks the table's own keys, and that every node can be put on another machine.
    pub(super) fn validate(&self, keys: &ExperimentKeyValidator) -> ValidationResult {
        if let Some(external) = keys.layout.nodes().iter().find(|node| node.external.is_some()) {
            let group = &external.group;
            let message = format!("only nodes with a command can be on other hosts, and {group} is on this one");
            return Err(ConfigKeyValidationError { key: "hosts".into(), message });
        }
        let names = self.names();
        require((1..=MAX_HOSTS).contains(&names.len()), "hosts/ssh", format!("ssh names 1 to {MAX_HOSTS} hosts"))?;
        for (index, name) in names.iter().enumerate() {
            require(!name.starts_with('-'), "hosts/ssh", format!("{name} is no host; options go in ssh_options"))?;
            let message = format!("{name} has no value; give it one in [vars], or with --set");
            require(!name.contains('$'), "hosts/ssh", message)?;
            require(!names[..index].contains(name), "hosts/ssh", format!("{name} is there twice"))?;
        }
        let message = format!("use is from 1 to the {} hosts that ssh names", names.len());
        require(self.count.is_none_or(|count| (1..=names.len()).contains(&count)), "hosts/use", message)?;
        let is_long_enough = self.timeout.is_none_or(|time| time.0 >= Duration::from_secs(1));
        require(is_long_enough, "hosts/timeout", "timeout is at least 1s")?;
        for host in self.addresses.keys() {
            keys.require_one_of(&format!("hosts/addresses/{host}"), "host", host, names.iter().copied())?;
        }
        Ok(())
    }
}

/// What each node of the layout needs of a machine. `machines` holds the names that `[hosts]` lists.
pub(super) fn node_requirements(
    groups: &IndexMap<String, NodeGroupConfig>,
    layout: &ExperimentHostList,
    machines: &[&str],
) -> Vec<NodePlacementRequirements> {
    let mut requirements = Vec::new();
    for node in layout.nodes() {
        let group = &groups[&node.group];
        let pinned_name = group.host.iter().cycle().nth(node.number_in_group - 1);
        let pinned_index = pinned_name.and_then(|pinned| machines.iter().position(|name| name == pinned));
        requirements.push(NodePlacementRequirements {
            cores: group.cpu.unwrap_or(0.0),
            // Validation has parsed the size already.
            memory: group.memory.as_ref().and_then(|memory| parse_size(memory).ok()).unwrap_or(0.0),
            pinned_machine: pinned_index.map(|index| index + 1),
        });
    }
    requirements
}

/// Checks the keys `host`, `cpu` and `memory` of a group. `machines` holds the names that `[hosts]` lists.
pub(super) fn validate_placement(
    keys: &ExperimentKeyValidator,
    name: &str,
    group: &NodeGroupConfig,
    machines: &[&str],
) -> ValidationResult {
    let path = |key: &str| format!("nodes/{name}/{key}");
    for host in group.host.iter() {
        keys.require_one_of(&path("host"), "host", host, machines.iter().copied())?;
    }
    require(group.cpu.is_none_or(|cores| cores.is_finite() && cores >= 0.0), &path("cpu"), "cpu is a number of cores")?;
    if let Some(memory) = &group.memory {
        parse_size(memory).map_err(|message| ConfigKeyValidationError { key: path("memory"), message })?;
    }
    for (key, is_given) in [("cpu", group.cpu.is_some()), ("memory", group.memory.is_some())] {
        let message = format!("{key} only helps to choose among [hosts]; a limit is a fault with kind = \"{key}\"");
        require(!is_given || !machines.is_empty(), &path(key), message)?;
    }
    Ok(())
}
