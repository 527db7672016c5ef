//! `[hosts]`: the other machines that an experiment's nodes run on, and what the nodes ask of them.

use super::{EXECUTABLE_VAR, ExperimentVariant, Validator};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::ValidationResult;
use spec::values::{ConfigDuration, StringList, duration_or_millis, parse_size};
use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

const MAX_HOSTS: usize = 1000;

/// Other machines for the nodes. The workload stays on this one.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoteHostsConfig {
    /// As ssh takes them, such as "me@lab-1". One text may have several, between spaces.
    ssh: StringList,
    /// How many of them to choose; as many as there are nodes for by default.
    #[serde(rename = "use")]
    pub count: Option<usize>,
    /// More arguments of ssh, such as ["-i", "key"].
    #[serde(default)]
    pub ssh_options: StringList,
    /// The path of faultload there; by default this one is copied.
    pub program: Option<String>,
    /// Your own NATS server, as "nats://HOST:PORT"; by default one is started for the run.
    pub nats: Option<String>,
    /// The UDP port of each host for the nodes' traffic; any by default.
    pub port: Option<u16>,
    /// By which the others reach a host; by default that by which ssh does.
    #[serde(default)]
    pub addresses: IndexMap<String, IpAddr>,
    /// After so long a silence a host, or the controller, is lost; 10s by default.
    timeout: Option<ConfigDuration>,
}

/// What a variant asks of the machines.
pub struct PlacementRequirements {
    pub nodes: Vec<NodeRequirements>,
    /// One way, by the host that sends and then by the one that receives. The workload's comes after the nodes.
    pub delays: Vec<Vec<Duration>>,
}

pub struct NodeRequirements {
    pub cores: f64,
    pub memory: f64,
    /// The one that it has to be on.
    pub pinned_machine: Option<usize>,
}

impl RemoteHostsConfig {
    /// Those of the machines from 1 on.
    pub fn names(&self) -> Vec<&str> {
        self.ssh.iter().flat_map(|text| text.split_whitespace()).collect()
    }
}

impl ExperimentVariant {
    pub fn hosts(&self) -> Option<&RemoteHostsConfig> {
        self.experiment.hosts.as_ref()
    }

    pub(crate) fn heartbeat_timeout(&self) -> Duration {
        duration_or_millis(self.hosts().and_then(|hosts| hosts.timeout), 10_000)
    }

    pub fn placement_requirements(&self, seed: u64) -> PlacementRequirements {
        let names = self.hosts().map(RemoteHostsConfig::names).unwrap_or_default();
        let demand = |host_info: &spec::layout::HostInfo| {
            let group = &self.experiment.nodes[&host_info.group];
            let host = group.host.iter().cycle().nth(host_info.number_in_group - 1);
            NodeRequirements {
                cores: group.cpu.unwrap_or(0.0),
                memory: group.memory.as_ref().and_then(|memory| parse_size(memory).ok()).unwrap_or(0.0),
                pinned_machine: host.and_then(|host| names.iter().position(|name| name == host)).map(|index| index + 1),
            }
        };
        let delays = network::base_conditions(self.experiment.network.as_ref(), &self.layout, seed)
            .into_iter()
            .map(|row| row.iter().map(|it| it.delay).collect());
        PlacementRequirements { nodes: self.layout.nodes().iter().map(demand).collect(), delays: delays.collect() }
    }

    /// Without the path of this program, which is another one on another machine.
    pub(crate) fn portable_vars(&self) -> BTreeMap<String, String> {
        let is_own_path = |value: &str| std::env::current_exe().is_ok_and(|own| own.as_os_str() == value);
        self.vars.clone().into_iter().filter(|(name, value)| name != EXECUTABLE_VAR || !is_own_path(value)).collect()
    }
}

pub(super) fn validate(validator: &Validator) -> ValidationResult {
    let names = validator.experiment.hosts.as_ref().map(RemoteHostsConfig::names).unwrap_or_default();
    for (name, group) in &validator.experiment.nodes {
        let key = |rest: &str| format!("nodes/{name}/{rest}");
        group
            .host
            .iter()
            .try_for_each(|host| validator.require_one_of(&key("host"), "host", host, names.iter().copied()))?;
        validator.require(
            group.cpu.is_none_or(|cores| cores.is_finite() && cores >= 0.0),
            &key("cpu"),
            "cpu is a number of cores",
        )?;
        group.memory.iter().try_for_each(|memory| {
            parse_size(memory).map(drop).or_else(|why| validator.require(false, &key("memory"), why))
        })?;
        let other = ["cpu", "memory"]
            .into_iter()
            .find(|own| names.is_empty() && validator.has_key(&format!("nodes/{name}"), own));
        if let Some(other) = other {
            let message =
                format!("{other} only helps to choose among [hosts]; a limit is a fault with kind = \"{other}\"");
            return validator.require(false, &key(other), message);
        }
    }
    let Some(hosts) = &validator.experiment.hosts else { return Ok(()) };
    let existing = validator
        .layout
        .nodes()
        .iter()
        .find(|host_info| host_info.external.is_some())
        .map(|host_info| &*host_info.group);
    let message =
        format!("only nodes with a command can be on other hosts, and {} is on this one", existing.unwrap_or_default());
    validator.require(existing.is_none(), "hosts", message)?;
    validator.require(
        (1..=MAX_HOSTS).contains(&names.len()),
        "hosts/ssh",
        format!("ssh names 1 to {MAX_HOSTS} hosts"),
    )?;
    for (index, name) in names.iter().enumerate() {
        validator.require(
            !name.starts_with('-'),
            "hosts/ssh",
            format!("{name} is no host; options go in ssh_options"),
        )?;
        validator.require(
            !name.contains('$'),
            "hosts/ssh",
            format!("{name} has no value; give it one in [vars], or with --set"),
        )?;
        validator.require(!names[..index].contains(name), "hosts/ssh", format!("{name} is there twice"))?;
    }
    let message = format!("use is from 1 to the {} hosts that ssh names", names.len());
    validator.require(hosts.count.is_none_or(|count| (1..=names.len()).contains(&count)), "hosts/use", message)?;
    let is_long_enough = hosts.timeout.is_none_or(|time| time.0 >= Duration::from_secs(1));
    validator.require(is_long_enough, "hosts/timeout", "timeout is at least 1s")?;
    hosts.addresses.keys().try_for_each(|host| {
        validator.require_one_of(&format!("hosts/addresses/{host}"), "host", host, names.iter().copied())
    })
}
