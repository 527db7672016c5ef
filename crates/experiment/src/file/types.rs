//! The tables and keys of an experiment file. These comments are also what editors show, through the JSON Schema.

use super::fault::Fault;
use indexmap::IndexMap;
use network::NetworkConfig;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::NodeGroup;
use spec::values::{ConfigDuration, ScalarValue, StringList};
use workload::Workload;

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
