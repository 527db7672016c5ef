//! The `[nodes.NAME]` tables of an experiment file.

use crate::values::{ConfigDuration, ScalarValue, StringList};
use schemars::JsonSchema;
use serde::Deserialize;

/// A group of nodes, named NAME-1, NAME-2 and so on. They run the same command, or are existing containers, units or
/// processes.
#[derive(Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeGroupConfig {
    /// How many nodes start with the experiment. The default is 1.
    pub count: Option<usize>,
    /// How many more nodes the group has, which stay down until a `join` or `churn` fault starts them.
    #[serde(default)]
    pub spare: usize,
    /// The command that `sh` runs in $NODE_DIR to start a node. With `pid_file`, it restarts the process.
    #[serde(default)]
    pub command: String,
    /// The names or ids of running Docker containers that are the group's nodes, in place of a command.
    #[serde(default)]
    pub container: StringList,
    /// The running systemd units that are the group's nodes, in place of a command.
    #[serde(default)]
    pub unit: StringList,
    /// The id of a running process that, with its descendants, is the group's one node.
    pub pid: Option<u32>,
    /// Files that each hold the id of a running process which is one of the group's nodes.
    #[serde(default)]
    pub pid_file: StringList,
    /// The name of the Compose service that the group stands for, if it does.
    #[serde(skip)]
    pub service: Option<String>,
    /// Commands that are run before a node first starts.
    #[serde(default)]
    pub setup: StringList,
    /// Commands that run on each node in turn once all are ready, before the workload connects. They can create a schema.
    #[serde(default)]
    pub before_workload: StringList,
    /// Commands, such as a backup, that run after the workload has stored its data and before the measured time.
    #[serde(default)]
    pub before_run: StringList,
    /// Commands that run on each running node at the end of the run. One that fails is a safety violation.
    #[serde(default)]
    pub verify: StringList,
    /// How long each `verify` command may take before the run is inconclusive. The default is 1m.
    pub verify_timeout: Option<ConfigDuration>,
    /// The groups or nodes that must be ready before this group starts.
    #[serde(default)]
    pub after: StringList,
    /// How to tell that a node has finished starting.
    pub ready: Option<ReadinessProbe>,
    /// Whether a node that ends is started again. The default is "never".
    #[serde(default)]
    pub restart: RestartPolicy,
    /// The wait before a node is started again. The default is 500ms.
    pub restart_delay: Option<ConfigDuration>,
    /// The user that the group's commands run as.
    pub user: Option<String>,
    /// The site of the nodes in the emulated network. With several sites, the nodes are assigned to them in turn.
    #[serde(default)]
    pub site: StringList,
    /// The machine in `[hosts]` that the nodes must run on. With several, the nodes are assigned to them in turn.
    #[serde(default)]
    pub host: StringList,
    /// How many cores each node needs, for choosing among the machines in `[hosts]`.
    pub cpu: Option<f64>,
    /// How much memory each node needs, such as "2GiB", for choosing among the machines in `[hosts]`.
    pub memory: Option<ScalarValue>,
}

/// The conditions under which a node has finished starting. All that are given must hold.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadinessProbe {
    /// The node accepts TCP connections on this port.
    pub port: Option<u16>,
    /// This command exits with status 0 on the node.
    pub command: Option<String>,
    /// A line of the node's log has matched this regular expression.
    pub log: Option<String>,
    /// How long a node may take to become ready. The default is 30s.
    pub timeout: Option<ConfigDuration>,
}

/// Whether a node is started again when it ends by itself, or is ended by a `kill` fault without `for`.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RestartPolicy {
    #[default]
    Never,
    OnFailure,
    Always,
}

impl NodeGroupConfig {
    /// Whether the group's nodes exist outside the experiment, as containers, units or processes.
    pub fn is_external(&self) -> bool {
        self.is_managed() || self.pid.is_some() || !self.pid_file.is_empty()
    }

    /// Whether Docker or systemd starts and stops the group's nodes.
    pub fn is_managed(&self) -> bool {
        self.service.is_some() || !self.container.is_empty() || !self.unit.is_empty()
    }

    /// What the file alone tells about the group's external nodes, or `None` if the nodes are not external.
    pub fn external_traits(&self) -> Option<ExternalNodeConstraints> {
        let cannot_restart = !self.is_managed() && self.command.trim().is_empty();
        let is_compose_service = self.service.is_some();
        self.is_external().then_some(ExternalNodeConstraints {
            cannot_restart,
            is_compose_service,
            ..ExternalNodeConstraints::default()
        })
    }
}

/// The properties of an external node that rule out some kinds of fault. Most are known only once the node is found.
#[derive(Clone, Copy, Default)]
pub struct ExternalNodeConstraints {
    /// The node is a container of the experiment's Compose project.
    pub is_compose_service: bool,
    /// The node uses the network namespace of the machine or of another node.
    pub shares_network: bool,
    /// No manager or command is known that could start the node again.
    pub cannot_restart: bool,
    /// The node is a container that Docker removes when it stops.
    pub is_auto_removed: bool,
    /// Docker or systemd starts the node again when it fails.
    pub restarts_on_failure: bool,
    /// The node is a process inside a container, and the file names the process and not the container.
    pub is_in_container: bool,
}
