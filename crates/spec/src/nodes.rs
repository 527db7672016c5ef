//! The `[nodes.NAME]` tables of an experiment file.

use crate::layout::ExternalNodeTraits;
use crate::values::{ConfigDuration, ScalarValue, StringList};
use schemars::JsonSchema;
use serde::Deserialize;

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

impl NodeGroup {
    pub fn is_external(&self) -> bool {
        self.is_managed() || self.pid.is_some() || !self.pid_file.is_empty()
    }

    /// By Docker or by systemd.
    pub fn is_managed(&self) -> bool {
        self.service.is_some() || !self.container.is_empty() || !self.unit.is_empty()
    }

    /// As far as the file tells.
    pub fn external_traits(&self) -> Option<ExternalNodeTraits> {
        let stays_down = !self.is_managed() && self.command.trim().is_empty();
        self.is_external().then_some(ExternalNodeTraits { cannot_restart: stays_down, ..ExternalNodeTraits::default() })
    }
}
