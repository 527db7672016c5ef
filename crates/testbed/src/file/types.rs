//! The tables and keys of an experiment file. These comments are also what editors show, through the JSON Schema.

use super::fault::Fault;
use super::values::{ConfigDuration, ScalarValue, StringList};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

/// Declares a table that has the keys of a link beside its own. `flatten` would lose the lines of mistakes.
macro_rules! with_link_keys {
    ($(#[$meta:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$meta])*
        pub struct $name {
            $($fields)*
            /// One way.
            pub delay: Option<$crate::file::values::ConfigDuration>,
            /// Each packet's delay is up to so much more or less. Packets stay in order.
            pub jitter: Option<$crate::file::values::ConfigDuration>,
            pub loss: Option<$crate::file::values::Fraction>,
            pub duplication: Option<$crate::file::values::Fraction>,
            /// So many packets are held back, and later ones overtake them.
            pub reordering: Option<$crate::file::values::Fraction>,
            /// So many packets get a bit flipped, which their checksum catches.
            pub corruption: Option<$crate::file::values::Fraction>,
            /// For each pair of hosts, each way.
            pub bandwidth: Option<$crate::file::values::Bandwidth>,
        }

        impl $name {
            /// `base`, with what this table sets in place of its own.
            pub fn over(&self, base: $crate::network::LinkConditions) -> $crate::network::LinkConditions {
                $crate::network::LinkConditions {
                    delay: self.delay.map_or(base.delay, |it| it.0),
                    jitter: self.jitter.map_or(base.jitter, |it| it.0),
                    loss: self.loss.map_or(base.loss, |it| it.0),
                    duplication: self.duplication.map_or(base.duplication, |it| it.0),
                    reordering: self.reordering.map_or(base.reordering, |it| it.0),
                    corruption: self.corruption.map_or(base.corruption, |it| it.0),
                    bandwidth: self.bandwidth.map(|it| it.0).or(base.bandwidth),
                    ..base
                }
            }
        }
    };
}
pub(super) use with_link_keys;

/// A faultload experiment: a service of nodes, or a campaign on one program.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExperimentConfig {
    pub name: Option<String>,
    /// The measured time, which starts when every node is ready.
    pub duration: Option<ConfigDuration>,
    pub seed: Option<u64>,
    /// SQL conditions on `summary`.
    #[serde(default)]
    pub expect: StringList,
    /// Environment variables of every command. Other values can name them too, as in "$RATE".
    #[serde(default)]
    #[expect(dead_code, reason = "they are read before the rest, in which they are then expanded")]
    pub vars: IndexMap<String, ScalarValue>,
    #[serde(default)]
    pub variants: IndexMap<String, VariantConfig>,
    /// How often the built-in sensors are read; 500ms by default.
    pub sample_every: Option<ConfigDuration>,
    /// One or more Compose files. Each service is a group of nodes.
    #[serde(default)]
    pub compose: StringList,
    #[serde(default)]
    pub nodes: IndexMap<String, NodeGroup>,
    pub hosts: Option<super::hosts::RemoteHostsConfig>,
    pub network: Option<NetworkConfig>,
    pub workload: Option<Workload>,
    #[serde(default)]
    pub sensors: IndexMap<String, SensorConfig>,
    #[serde(default)]
    pub faults: Vec<Fault>,
    /// For each Debian package, a program or a file that shows that it is installed.
    #[serde(default)]
    pub needs: IndexMap<String, String>,
    pub benchmark: Option<BenchmarkConfig>,
    /// More columns of `summary`, each an SQL query that gives one number when the run is over.
    #[serde(default)]
    pub measures: IndexMap<String, String>,
    /// When the faults that have a `weight` fire.
    pub faultload: Option<FaultloadSchedule>,
    /// Devices of this machine that the nodes get besides the harmless ones, such as "/dev/ttyUSB0".
    #[serde(default)]
    pub devices: StringList,
    /// A campaign, in place of nodes: `command`, a list of words, and the options of `inject`.
    pub program: Option<serde_json::Map<String, serde_json::Value>>,
    /// A campaign on a whole machine, in place of nodes.
    pub machine: Option<serde_json::Map<String, serde_json::Value>>,
    /// Faults may come from outside while it runs.
    #[serde(skip)]
    pub has_control_api: bool,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct VariantConfig {
    #[serde(default)]
    pub vars: IndexMap<String, ScalarValue>,
    /// In place of the file's.
    pub expect: Option<StringList>,
}

#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BenchmarkConfig {
    /// The nodes or groups that are being judged. No fault may be injected into their processes.
    pub target: StringList,
    /// This is no benchmark of the target as it was delivered, and faults may go inside it.
    #[serde(default)]
    pub internal: bool,
}

/// Slots at even intervals. Each weighted fault gets one, the rest go by weight, and the seed gives the order.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FaultloadSchedule {
    pub every: ConfigDuration,
    /// The first; after one interval by default.
    pub at: Option<ConfigDuration>,
    /// As many as fit by default.
    pub slots: Option<usize>,
}

/// Nodes that run the same command, or that are there already, named NAME-1, NAME-2 and so on.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeGroup {
    /// 1 by default.
    pub count: Option<usize>,
    /// So many more, which only a `join` or `churn` fault starts.
    #[serde(default)]
    pub spare: usize,
    /// Run by `sh` in $NODE_DIR. With `pid_file`, it is what starts the process again.
    #[serde(default)]
    pub command: String,
    /// In place of a command: running containers, by name or id.
    #[serde(default)]
    pub container: StringList,
    /// Running systemd units.
    #[serde(default)]
    pub unit: StringList,
    /// A running process, with all that descend from it.
    pub pid: Option<u32>,
    /// Files that each have the number of such a process.
    #[serde(default)]
    pub pid_file: StringList,
    /// The Compose service that it is.
    #[serde(skip)]
    pub service: Option<String>,
    /// Commands that are run before a node first starts.
    #[serde(default)]
    pub setup: StringList,
    /// Commands that are run when the workload has stored its data, just before time is measured. Such is a backup.
    #[serde(default)]
    pub before_run: StringList,
    /// Groups or nodes that have to be ready first.
    #[serde(default)]
    pub after: StringList,
    pub ready: Option<ReadinessProbe>,
    #[serde(default)]
    pub restart: RestartPolicy,
    /// 500ms by default.
    pub restart_delay: Option<ConfigDuration>,
    pub user: Option<String>,
    /// With several, the nodes are dealt out among them.
    #[serde(default)]
    pub site: StringList,
    /// Those of `[hosts]` that the nodes have to be on. With several, they are dealt out among them.
    #[serde(default)]
    pub host: StringList,
    /// The cores that each node needs of its host.
    pub cpu: Option<f64>,
    /// The memory that each node needs of its host, such as "2GiB".
    pub memory: Option<ScalarValue>,
}

/// A node is ready when all of these that are given hold.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadinessProbe {
    /// It takes TCP connections there.
    pub port: Option<u16>,
    /// This exits 0 on the node.
    pub command: Option<String>,
    /// A line of its log has matched this regular expression.
    pub log: Option<String>,
    /// 30s by default.
    pub timeout: Option<ConfigDuration>,
}

/// What happens when a node ends by itself, or by a `kill` without `for`.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RestartPolicy {
    #[default]
    Never,
    OnFailure,
    Always,
}

with_link_keys! {
    /// The links between any two hosts, the workload's included.
    #[derive(Clone, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct NetworkConfig {
        /// The delay from one site to another, and back unless that is given too: eu = { us = "40ms" }.
        #[serde(default)]
        pub latency: IndexMap<String, IndexMap<String, ConfigDuration>>,
        pub transit_stub: Option<TransitStubTopology>,
        /// Exceptions. A later one goes before an earlier one.
        #[serde(default)]
        pub links: Vec<LinkOverride>,
    }
}

with_link_keys! {
    #[derive(Clone, Deserialize, JsonSchema)]
    #[serde(deny_unknown_fields)]
    pub struct LinkOverride {
        /// Nodes, groups, sites or "workload".
        pub from: StringList,
        pub to: StringList,
        /// Otherwise the way back is the same.
        #[serde(default)]
        pub one_way: bool,
    }
}

/// A generated topology. Its sites are stub-1, stub-2 and so on, and hosts without a site are dealt out among them.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TransitStubTopology {
    /// Routers of the backbone.
    pub transits: usize,
    /// Sites on each of them.
    pub stubs: usize,
    /// The mean delay between neighbouring transit routers; 20ms by default.
    pub transit_delay: Option<ConfigDuration>,
    /// The mean delay from a site to its transit router; 5ms by default.
    pub stub_delay: Option<ConfigDuration>,
    /// Within a site; 1ms by default.
    pub local_delay: Option<ConfigDuration>,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkloadKind {
    Http,
    Redis,
    Etcd,
    Postgres,
    Command,
    Tpcc,
    Dht,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TpccDatabase {
    Postgres,
    Mariadb,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkloadCheckKind {
    /// Each acknowledged write must be there at the end.
    Set,
    /// Reads and writes must be linearizable.
    Register,
    /// For a `command` that only makes requests.
    None,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReadConsistency {
    Linearizable,
    Serializable,
}

/// The clients, on a host of their own.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub kind: WorkloadKind,
    /// Operations go round these nodes or groups, with no retries.
    pub target: StringList,
    /// By default the protocol's own.
    pub port: Option<u16>,
    /// Operations a second, whatever the answers; 100 by default.
    pub rate: Option<f64>,
    /// From when an operation is due; 1s by default.
    pub timeout: Option<ConfigDuration>,
    /// The most at once to each node; 512 by default, 32 for postgres and 8 for command.
    pub connections: Option<usize>,
    pub site: Option<String>,
    pub check: Option<WorkloadCheckKind>,
    /// How many registers there are; 4 by default.
    pub keys: Option<u32>,
    /// http: what is asked for, in turn; "/" by default.
    #[serde(default)]
    pub path: StringList,
    pub method: Option<String>,
    #[serde(default)]
    pub headers: IndexMap<String, String>,
    pub body: Option<String>,
    /// http: regular expressions for what is left out when bodies are compared.
    #[serde(default)]
    pub mask: StringList,
    /// redis: nodes that are asked which target is the master.
    #[serde(default)]
    pub sentinels: StringList,
    pub sentinel_port: Option<u16>,
    /// redis: the sentinels' name for the master; "mymaster" by default.
    pub master: Option<String>,
    /// etcd: serializable reads are answered by any member on its own.
    pub reads: Option<ReadConsistency>,
    /// postgres: both "postgres" by default.
    pub user: Option<String>,
    pub database: Option<String>,
    /// postgres and redis.
    pub password: Option<String>,
    /// A floating address in 10.77.0.0/16, in place of the targets' own.
    pub address: Option<std::net::Ipv4Addr>,
    /// http: the status of a right answer; by default any below 400 that it has before any fault.
    pub status: Option<u16>,
    /// tpcc: postgres by default.
    pub system: Option<TpccDatabase>,
    /// tpcc: 1 by default.
    pub warehouses: Option<u32>,
    /// tpcc: the share of the customers, orders and items that there are; all by default.
    pub scale: Option<super::values::Fraction>,
    /// dht: how many nodes look up each key at once; 3 by default.
    pub askers: Option<usize>,
    /// command: your own client, which speaks JSON lines.
    pub command: Option<String>,
}

/// A column of the `nodes` view. It has one of `command`, `port` and `log`.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SensorConfig {
    /// All by default.
    #[serde(default)]
    pub nodes: StringList,
    /// Runs on each node, and prints a number.
    pub command: Option<String>,
    /// Each node answers an HTTP request there with a number.
    pub port: Option<u16>,
    /// "/metrics" with `metric`, and otherwise "/", by default.
    pub path: Option<String>,
    /// The answer is in Prometheus's format, and the series with this name and these labels are summed.
    pub metric: Option<String>,
    /// A regular expression whose first group is the number in the output or the answer.
    pub pattern: Option<String>,
    /// A regular expression for log lines. The value is its first group, or else the count of matches.
    pub log: Option<String>,
    /// 1s by default.
    pub every: Option<ConfigDuration>,
    /// After so long without an answer the value is NULL; 2s by default.
    pub timeout: Option<ConfigDuration>,
}
