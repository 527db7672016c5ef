//! The `[search]` table, and the outline of a service from which `faultload search` makes up schedules.

use super::config::ExperimentConfig;
use super::variant::ExperimentVariant;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::values::{ConfigDuration, ScalarValue, StringList};
use spec::{ExperimentKeyValidator, RestartPolicy, ValidationResult, require};
use std::time::Duration;

const MAX_FAULTS_IN_SCHEDULE: usize = 20;
const MIN_FAULT_LENGTH: Duration = Duration::from_millis(100);
const MAX_FAULT_LENGTH: Duration = Duration::from_secs(3600);
/// The names by which a sensor is known to be 1 on the leader.
const LEADER_SENSOR_NAMES: [&str; 6] = ["leader", "is_leader", "master", "is_master", "primary", "is_primary"];

/// The bounds within which `faultload search` makes up schedules of faults. `faultload run` ignores them.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SearchConfig {
    /// The kinds of fault to use. The word "default" stands for all that a correct service must survive.
    #[serde(default)]
    pub faults: StringList,
    /// The nodes, groups or sites that faults may hit; all by default.
    #[serde(default)]
    pub nodes: StringList,
    /// The most nodes of a group that may be down or cut off at once: a number, or "minority". By default all may.
    pub max_down: Option<MaxNodesDown>,
    /// The most faults in one schedule; 5 by default.
    pub max_faults: Option<usize>,
    /// The longest that one fault lasts; 10s by default. It should be well above the service's time to fail over.
    pub max_length: Option<ConfigDuration>,
    /// The sensor that is 1 on a group's leader. By default it is one named leader, master or primary.
    pub leader: Option<String>,
}

/// How many nodes of a group may be down at once: a number, or "minority".
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "ScalarValue")]
pub enum MaxNodesDown {
    Count(usize),
    Minority,
}

impl TryFrom<ScalarValue> for MaxNodesDown {
    type Error = String;

    fn try_from(given: ScalarValue) -> Result<Self, String> {
        match given.to_string().trim() {
            word if word.eq_ignore_ascii_case("minority") => Ok(Self::Minority),
            text => text.parse().map(Self::Count).map_err(|_| format!("{given} is neither a count nor \"minority\"")),
        }
    }
}

impl SearchConfig {
    pub(super) fn validate(&self, experiment: &ExperimentConfig, keys: &ExperimentKeyValidator) -> ValidationResult {
        keys.validate_host_names("search/nodes", &self.nodes, false)?;
        require(
            self.max_faults.is_none_or(|count| (1..=MAX_FAULTS_IN_SCHEDULE).contains(&count)),
            "search/max_faults",
            format!("max_faults is from 1 to {MAX_FAULTS_IN_SCHEDULE}"),
        )?;
        require(
            self.max_length.is_none_or(|time| (MIN_FAULT_LENGTH..=MAX_FAULT_LENGTH).contains(&time.0)),
            "search/max_length",
            "max_length is from 100ms to 1h",
        )?;
        let sensors = experiment.sensors.keys().map(String::as_str);
        self.leader.iter().try_for_each(|name| keys.require_one_of("search/leader", "sensor", name, sensors.clone()))
    }
}

/// What a search needs to know about the service of an experiment.
pub struct ServiceOutline {
    pub config: SearchConfig,
    /// The groups that have a node which faults may hit.
    pub groups: Vec<NodeGroupOutline>,
    /// The number of nodes that start with the experiment, whether or not faults may hit them.
    pub starting_nodes: usize,
    /// Whether a workload or a `verify` command judges the service.
    pub has_check: bool,
    /// Whether a run uses something outside its sandbox, such as a container, which two runs must not share.
    pub is_exclusive: bool,
    /// The shortest time that a workload waits for the service to settle.
    pub settle: Duration,
}

/// What a search needs to know about one group of nodes.
pub struct NodeGroupOutline {
    pub name: String,
    /// The nodes that start with the experiment, and that faults may hit.
    pub nodes: Vec<String>,
    /// Whether the group has no other nodes than those.
    pub is_whole: bool,
    /// The most nodes that may be down at once, if that is bounded.
    pub max_down: Option<usize>,
    /// The sensor that is 1 on the group's leader.
    pub leader_sensor: Option<String>,
    pub is_workload_target: bool,
    /// Whether a node that crashes stays down, and a `restart` policy could change that.
    pub lacks_restart_policy: bool,
}

impl ExperimentVariant {
    pub fn outline(&self) -> ServiceOutline {
        let Self { experiment, layout, .. } = self;
        let config = experiment.search.clone().unwrap_or_default();
        let allowed = layout.resolve_or_all_nodes(&config.nodes);
        let is_leader_sensor = |name: &str| match &config.leader {
            Some(leader) => name == leader,
            None => LEADER_SENSOR_NAMES.contains(&name.to_lowercase().as_str()),
        };
        let mut groups = Vec::new();
        for (name, group) in &experiment.nodes {
            let all = layout.resolve(std::slice::from_ref(name));
            let starting: Vec<_> = all.iter().copied().filter(|&node| !layout.hosts[node].is_spare).collect();
            let hit: Vec<_> = starting.iter().copied().filter(|node| allowed.contains(node)).collect();
            let includes_group =
                |names: &[String]| layout.resolve_or_all_nodes(names).iter().any(|node| hit.contains(node));
            let mut sensors = experiment.sensors.iter();
            let leader = sensors.find(|(name, sensor)| is_leader_sensor(name) && includes_group(&sensor.nodes));
            groups.push(NodeGroupOutline {
                name: name.clone(),
                nodes: hit.iter().map(|&node| layout.hosts[node].name.clone()).collect(),
                is_whole: hit.len() == all.len(),
                max_down: config.max_down.map(|bound| match bound {
                    MaxNodesDown::Count(count) => count,
                    MaxNodesDown::Minority => starting.len().saturating_sub(1) / 2,
                }),
                leader_sensor: leader.map(|(name, _)| name.clone()),
                is_workload_target: experiment.workloads().any(|workload| includes_group(workload.target())),
                lacks_restart_policy: !group.is_external() && group.restart == RestartPolicy::Never,
            });
        }
        groups.retain(|group| !group.nodes.is_empty());
        let settles = experiment.workloads().map(|workload| workload.common_keys().settle(Duration::ZERO));
        ServiceOutline {
            groups,
            starting_nodes: layout.nodes().iter().filter(|node| !node.is_spare).count(),
            has_check: experiment.has_workload() || experiment.nodes.values().any(|group| !group.verify.is_empty()),
            is_exclusive: experiment.hosts.is_some()
                || !experiment.devices.is_empty()
                || experiment.nodes.values().any(|group| group.is_external()),
            settle: settles.min().unwrap_or_default(),
            config,
        }
    }
}
