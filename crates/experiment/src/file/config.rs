//! The tables and keys of an experiment file. Editors show these doc comments to users, through the JSON Schema.

use super::hosts::RemoteHostsConfig;
use super::search::SearchConfig;
use faults::{FaultOrigin, ProxiedPorts, ServiceEndpoint, ServiceFaultKind, ServiceFaultSpec, WeightedFaultSchedule};
use indexmap::IndexMap;
use network::{EmulatedNetworkConfig, LinkConditions};
use schemars::JsonSchema;
use serde::Deserialize;
use spec::layout::{ExperimentHostList, WorkloadHost};
use spec::values::{ConfigDuration, ScalarValue, StringList};
use spec::{ConfigError, ConfigTable, NodeGroupConfig};
use std::time::Duration;
use workload::WorkloadConfig;

/// A faultload experiment: a service made of nodes, or a campaign on one program or machine.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExperimentConfig {
    /// The experiment's name in the results; by default the name of the file or of its directory.
    pub name: Option<String>,
    /// The length of the measured time, which starts when every node is ready.
    pub duration: Option<ConfigDuration>,
    /// The directory that $EXPERIMENT_DIR names, and from which relative paths start; the file's own by default.
    #[expect(dead_code, reason = "it is read before the rest, which depends on it")]
    pub directory: Option<String>,
    /// The seed of all random choices.
    pub seed: Option<u64>,
    /// SQL conditions on the `summary` view that must hold for the run to pass.
    #[serde(default)]
    pub expect: StringList,
    /// Safety measures, such as "lost_writes", whose violation is reported and does not fail the run.
    #[serde(default)]
    pub allow: StringList,
    /// Variables that every command gets in its environment. Other values can use them too, as in "$RATE".
    #[serde(default)]
    #[expect(dead_code, reason = "they are read before the rest, in which they are then expanded")]
    pub vars: IndexMap<String, ScalarValue>,
    /// Named variants of the experiment, each of which is run with its own variables.
    #[serde(default)]
    pub variants: IndexMap<String, VariantConfig>,
    /// How often the built-in sensors are read; 500ms by default.
    pub sample_every: Option<ConfigDuration>,
    /// One or more Compose files. Each of their services becomes a group of nodes.
    #[serde(default)]
    pub compose: StringList,
    /// The groups of nodes that make up the service.
    #[serde(default)]
    pub nodes: IndexMap<String, NodeGroupConfig>,
    pub hosts: Option<RemoteHostsConfig>,
    pub network: Option<EmulatedNetworkConfig>,
    workload: Option<WorkloadConfig>,
    /// Several workloads that run at once, in place of `workload`. Each has its own check and its own measures.
    #[serde(default)]
    #[schemars(skip_serializing_if = "IndexMap::is_empty")]
    workloads: IndexMap<String, WorkloadConfig>,
    /// The user's own measurements of each node, by the name of their column in the `nodes` view.
    #[serde(default)]
    pub sensors: IndexMap<String, SensorConfig>,
    /// The faults to inject, each with its kind, target and trigger.
    #[serde(default)]
    #[schemars(skip_serializing_if = "Vec::is_empty")]
    pub faults: Vec<ServiceFaultSpec>,
    /// Nodes or groups. The run is inconclusive unless a fault on one of them makes the workload's operations fail or
    /// slow down.
    #[serde(default)]
    pub must_affect_workload: StringList,
    /// The Debian packages that the experiment needs, each with a program or file that shows that it is installed.
    #[serde(default)]
    pub needs: IndexMap<String, String>,
    pub benchmark: Option<BenchmarkConfig>,
    /// More columns of the `summary` view, each an SQL query that gives one number when the run is over.
    #[serde(default)]
    pub measures: IndexMap<String, String>,
    /// The time slots in which the faults that have a `weight` fire.
    pub faultload: Option<WeightedFaultSchedule>,
    pub search: Option<SearchConfig>,
    /// Devices of this machine that the nodes get besides the harmless ones, such as "/dev/ttyUSB0".
    #[serde(default)]
    pub devices: StringList,
    /// A campaign on a program, in place of nodes. It takes `command`, a list of words, and the options of `inject`.
    pub program: Option<serde_json::Map<String, serde_json::Value>>,
    /// A campaign on a whole machine, in place of nodes.
    pub machine: Option<serde_json::Map<String, serde_json::Value>>,
    /// Whether the run takes faults through the control API, and so has to be prepared for them.
    #[serde(skip)]
    pub has_control_api: bool,
}

/// One variant of an experiment: the variables and expectations in which it differs from the file's.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VariantConfig {
    /// Variables that take precedence over the file's `vars`.
    #[serde(default)]
    pub vars: IndexMap<String, ScalarValue>,
    /// SQL conditions that replace the file's `expect`.
    pub expect: Option<StringList>,
    /// Safety measures that replace the file's `allow`.
    pub allow: Option<StringList>,
}

/// Declares the experiment a dependability benchmark of some of its nodes.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BenchmarkConfig {
    /// The nodes or groups that the benchmark judges. No fault may be injected into their processes.
    pub target: StringList,
    /// If true, faults may be injected into the target's processes, which is then not judged as it was delivered.
    #[serde(default)]
    pub internal: bool,
}

/// A measurement of each node, which becomes a column of the `nodes` view. It has one of `command`, `port` and `log`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SensorConfig {
    /// The nodes that are measured; all by default.
    #[serde(default)]
    pub nodes: StringList,
    /// A shell command that runs on each node and prints a number.
    pub command: Option<String>,
    /// The port on which each node answers an HTTP request with a number.
    pub port: Option<u16>,
    /// The path of the HTTP request. The default is "/metrics" with `metric`, and otherwise "/".
    pub path: Option<String>,
    /// The name and labels of a Prometheus metric in the HTTP answer. The series that match are summed.
    pub metric: Option<String>,
    /// A regular expression whose first group is the number in the command's output or the HTTP answer.
    pub pattern: Option<String>,
    /// A regular expression for log lines. The value is its first group, or else the count of matching lines.
    pub log: Option<String>,
    /// How often the sensor is read; 1s by default.
    pub every: Option<ConfigDuration>,
    /// How long to wait for an answer before the value is NULL; 2s by default.
    pub timeout: Option<ConfigDuration>,
}

/// The JSON Schema of experiment files, for editors.
pub fn schema() -> serde_json::Value {
    schemars::generate::SchemaSettings::draft07().into_generator().into_root_schema_for::<ExperimentConfig>().to_value()
}

/// Every value that a fault's `kind` can have.
pub fn fault_kind_names() -> impl Iterator<Item = &'static str> {
    ServiceFaultKind::NAMES.iter().copied()
}

impl ExperimentConfig {
    /// Reads the whole document. Faults and the workload are read apart, as their keys depend on their kind.
    pub(super) fn from_table(mut root: ConfigTable) -> Result<Self, ConfigError> {
        let fault_tables = root.remove_tables("faults")?;
        let workload_table = root.remove_table("workload")?;
        if workload_table.is_some() && root.keys().any(|key| key == "workloads") {
            let message = "with several workloads each needs a name; rename [workload] to [workloads.NAME]";
            return Err(root.error_at_key("workloads", message));
        }
        let named_tables = root.remove_named_tables("workloads")?;
        let mut config: Self = root.deserialize()?;
        config.workload = workload_table.map(|table| WorkloadConfig::from_table(None, table)).transpose()?;
        for (name, table) in named_tables {
            config.workloads.insert(name.clone(), WorkloadConfig::from_table(Some(name), table)?);
        }
        for (position, table) in fault_tables.into_iter().enumerate() {
            config.faults.push(ServiceFaultSpec::from_table(table, FaultOrigin { is_api: false, position })?);
        }
        Ok(config)
    }

    /// The file's `[workload]`, or each of its `[workloads.NAME]`.
    pub fn workloads(&self) -> impl Iterator<Item = &WorkloadConfig> {
        self.workload.iter().chain(self.workloads.values())
    }

    pub fn has_workload(&self) -> bool {
        self.workloads().next().is_some()
    }

    pub(super) fn layout(&self) -> ExperimentHostList {
        let topology = self.network.as_ref().and_then(|network| network.transit_stub.as_ref());
        let stubs = topology.map(network::stub_names).unwrap_or_default();
        let workload = self.workloads().next().map(|workload| WorkloadHost { site: workload.site() });
        ExperimentHostList::new(&self.nodes, workload, &stubs)
    }

    /// The name of the table that holds the campaign, if the experiment is a campaign.
    pub(super) fn campaign_table(&self) -> Option<&'static str> {
        self.program.as_ref().map(|_| "program").or(self.machine.as_ref().map(|_| "machine"))
    }

    /// The length of the measured time, which is zero for a campaign.
    pub fn duration(&self) -> Duration {
        self.duration.map_or(Duration::ZERO, |time| time.0)
    }

    pub fn sensor_names(&self) -> Vec<&str> {
        self.sensors.keys().map(String::as_str).collect()
    }

    pub fn measure_names(&self) -> Vec<&str> {
        self.measures.keys().map(String::as_str).collect()
    }

    /// The port that the workloads send to, if the fault proxy speaks its protocol and there is only one such port.
    pub fn workload_port(&self) -> Option<u16> {
        let mut ports =
            self.workloads().filter(|workload| workload.proxy_protocol().is_some()).map(WorkloadConfig::port);
        ports.next().filter(|&first| ports.all(|port| port == first))
    }

    /// The ports that get a fault proxy before their nodes start.
    pub fn proxied_ports(&self, layout: &ExperimentHostList) -> ProxiedPorts {
        let endpoint = |workload: &WorkloadConfig| {
            let api_targets = if self.has_control_api { layout.resolve(workload.target()) } else { Vec::new() };
            let (port, protocol, tls) = (workload.port(), workload.proxy_protocol()?, workload.tls_settings());
            Some((ServiceEndpoint { port, protocol, tls }, api_targets))
        };
        let endpoints: Vec<_> = self.workloads().filter_map(endpoint).collect();
        faults::proxied_ports(&self.faults, layout, self.workload_port(), &endpoints)
    }

    /// Whether traffic goes through the network emulator. Otherwise it goes through the kernel's bridge.
    pub fn is_network_emulated(&self) -> bool {
        self.has_control_api
            || self.hosts.is_some()
            || self.network.is_some()
            || self.faults.iter().any(|fault| fault.kind.requirements().links.is_some())
    }

    /// Whether hosts have to send packets of the real size, where they would otherwise hand over 64 KiB at once.
    pub fn needs_segmentation(&self) -> bool {
        let ideal = LinkConditions::default();
        let network_is_per_packet = self.network.as_ref().is_some_and(|network| {
            network.over(ideal).is_per_packet() || network.links.iter().any(|link| link.over(ideal).is_per_packet())
        });
        let fault_is_per_packet =
            |fault: &ServiceFaultSpec| fault.kind.requirements().links.is_some_and(|links| links.is_per_packet);
        // A frame for another machine has to fit into a datagram.
        self.has_control_api
            || self.hosts.is_some()
            || network_is_per_packet
            || self.faults.iter().any(fault_is_per_packet)
    }
}
