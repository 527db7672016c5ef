//! How a fault chooses the hosts that it hits.

use crate::context::NodeStatus;
use crate::requirements::{EligibleHosts, FaultRequirements};
use anyhow::{Result, ensure};
use rng::SeededRng;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use spec::values::{StringList, TargetNodeCountOrShare};
use std::fmt;

/// The conditions by which a fault chooses its nodes each time it fires.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NodeSelector {
    /// The groups or nodes to choose from; all nodes by default.
    #[serde(default, alias = "nodes", alias = "node")]
    pub group: StringList,
    /// Keeps only the nodes at these sites.
    #[serde(default)]
    pub site: StringList,
    /// Keeps only the nodes that meet this SQL condition on the `nodes` view.
    #[serde(rename = "where")]
    pub condition: Option<String>,
    /// How many of the remaining nodes are picked at random; all by default.
    pub pick: Option<TargetNodeCountOrShare>,
}

impl NodeSelector {
    /// The hosts that match `group` and `site`, whatever their state.
    pub fn candidates(&self, layout: &ExperimentHostList) -> Vec<usize> {
        let mut hosts = layout.resolve_or_all_nodes(&self.group);
        if !self.site.is_empty() {
            let at_site = layout.resolve(&self.site);
            hosts.retain(|host| at_site.contains(host));
        }
        hosts
    }

    /// The query for the names of the nodes that meet `where`, if there is such a condition.
    pub fn query(&self) -> Option<String> {
        let condition = self.condition.as_ref()?.trim_end_matches([';', ' ']);
        // The line break ends a comment in the condition.
        Some(format!("SELECT node FROM nodes WHERE ({condition}\n)"))
    }
}

/// The value of a fault's `target`: a table of conditions, or just the names for its `group`.
#[derive(Clone, Serialize)]
pub struct FaultTargetSelector(pub NodeSelector);

impl JsonSchema for FaultTargetSelector {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Target".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<StringList>(), generator.subschema_for::<NodeSelector>()] })
    }
}

// An untagged enum would hide the mistakes inside the table.
impl<'de> Deserialize<'de> for FaultTargetSelector {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(FaultTargetVisitor).map(Self)
    }
}

/// Deserialises a fault's `target` from a name, a list of names or a table.
struct FaultTargetVisitor;

impl<'de> Visitor<'de> for FaultTargetVisitor {
    type Value = NodeSelector;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("a name, a list of names, or a table such as { group = \"web\", pick = 1 }")
    }

    fn visit_str<E>(self, name: &str) -> Result<NodeSelector, E> {
        Ok(NodeSelector { group: StringList(vec![name.into()]), ..Default::default() })
    }

    fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<NodeSelector, A::Error> {
        let names = Vec::deserialize(SeqAccessDeserializer::new(names))?;
        if names.is_empty() {
            return Err(serde::de::Error::invalid_length(0, &self));
        }
        Ok(NodeSelector { group: StringList(names), ..Default::default() })
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<NodeSelector, A::Error> {
        NodeSelector::deserialize(MapAccessDeserializer::new(table))
    }
}

/// Chooses the hosts for one firing of a fault. The caller takes the [`candidates`](Self::candidates), keeps those
/// that meet the target's SQL condition, and lets this [`pick`](Self::pick) among them.
pub struct FaultTargetHostChooser<'a> {
    pub selector: Option<&'a NodeSelector>,
    pub requirements: FaultRequirements<'a>,
    pub layout: &'a ExperimentHostList,
}

impl FaultTargetHostChooser<'_> {
    /// The hosts to choose from. `cause` holds the hosts whose log line or fault fired this one. They stand in for a
    /// missing target.
    pub fn candidates(&self, cause: Option<Vec<usize>>) -> Vec<usize> {
        let workload_host = self.layout.workload_host();
        if self.requirements.eligible_hosts == EligibleHosts::Workload {
            return workload_host.into_iter().collect();
        }
        match (self.selector, cause) {
            (Some(selector), _) => selector.candidates(self.layout),
            (None, Some(mut hosts)) => {
                if self.requirements.eligible_hosts != EligibleHosts::AnyHost {
                    hosts.retain(|&host| Some(host) != workload_host);
                }
                hosts
            }
            (None, None) => NodeSelector::default().candidates(self.layout),
        }
    }

    /// Keeps the hosts whose state suits the fault, and picks among them at random. Fails if too few are left.
    pub fn pick(
        &self,
        mut hosts: Vec<usize>,
        status_of: impl Fn(usize) -> NodeStatus,
        rng: &mut SeededRng,
    ) -> Result<Vec<usize>> {
        let eligible = self.requirements.eligible_hosts;
        let pick = self.selector.and_then(|selector| selector.pick).or(self.requirements.default_pick);
        hosts.retain(|&host| {
            let status = status_of(host);
            match eligible {
                EligibleHosts::RunningNode => status.is_running && !status.is_terminating,
                EligibleHosts::AbsentNode => !status.is_member,
                // A fault can name a spare node, but never picks one.
                EligibleHosts::AnyNode | EligibleHosts::AnyHost | EligibleHosts::Workload => {
                    status.is_member || pick.is_none() || Some(host) == self.layout.workload_host()
                }
            }
        });
        let wanted_state = if eligible == EligibleHosts::AbsentNode { "away" } else { "running" };
        let available = hosts.len();
        let count = pick.map_or(available, |pick| pick.resolve(available));
        ensure!(available > 0, "no node of its target was {wanted_state}");
        ensure!(count <= available, "it picks {count} nodes, and only {available} of its target were {wanted_state}");
        let mut picked = rng.sample(hosts, count);
        picked.sort();
        Ok(picked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};
    use spec::layout::WorkloadHost;
    use std::collections::BTreeSet;

    /// The hosts are web-1 (eu), web-2 (us), web-3 (eu), the spare web-4 (us), db-1 (eu) and the workload.
    fn layout() -> ExperimentHostList {
        let groups = json!({ "web": { "count": 3, "spare": 1, "site": ["eu", "us"] }, "db": { "site": "eu" } });
        ExperimentHostList::new(&serde_json::from_value(groups).unwrap(), Some(WorkloadHost { site: None }), &[])
    }

    /// web-2 is down, web-3 is being ended, and web-4 has not joined.
    fn status_of(host: usize) -> NodeStatus {
        NodeStatus {
            is_running: [0, 2, 4].contains(&host),
            is_terminating: host == 2,
            is_member: ![3, 5].contains(&host),
            ..NodeStatus::default()
        }
    }

    fn choose(
        eligible_hosts: EligibleHosts,
        target: Value,
        cause: Option<Vec<usize>>,
        seed: u64,
    ) -> Result<Vec<usize>> {
        let target: Option<FaultTargetSelector> = serde_json::from_value(target).unwrap();
        let chooser = FaultTargetHostChooser {
            selector: target.as_ref().map(|target| &target.0),
            requirements: FaultRequirements { eligible_hosts, ..FaultRequirements::default() },
            layout: &layout(),
        };
        chooser.pick(chooser.candidates(cause), status_of, &mut SeededRng::new(seed, 0))
    }

    #[test]
    fn each_kind_gets_the_hosts_whose_state_suits_it() {
        let of_web = |eligible| choose(eligible, json!("web"), None, 0).unwrap();
        assert_eq!(of_web(EligibleHosts::AnyNode), [0, 1, 2, 3]);
        assert_eq!(of_web(EligibleHosts::RunningNode), [0]);
        assert_eq!(of_web(EligibleHosts::AbsentNode), [3]);
        assert_eq!(choose(EligibleHosts::Workload, Value::Null, Some(vec![0]), 0).unwrap(), [5]);
    }

    #[test]
    fn a_site_narrows_the_group_and_no_target_is_all_nodes_without_the_workload() {
        let in_europe = json!({ "group": "web", "site": "eu" });
        assert_eq!(choose(EligibleHosts::AnyNode, in_europe, None, 0).unwrap(), [0, 2]);
        assert_eq!(choose(EligibleHosts::AnyHost, Value::Null, None, 0).unwrap(), [0, 1, 2, 3, 4]);
    }

    #[test]
    fn the_cause_of_a_firing_stands_in_only_for_a_missing_target() {
        assert_eq!(choose(EligibleHosts::AnyNode, Value::Null, Some(vec![1, 5]), 0).unwrap(), [1]);
        assert_eq!(choose(EligibleHosts::AnyHost, Value::Null, Some(vec![1, 5]), 0).unwrap(), [1, 5]);
        assert_eq!(choose(EligibleHosts::AnyNode, json!("db"), Some(vec![1]), 0).unwrap(), [4]);
    }

    #[test]
    fn a_pick_follows_the_seed_and_reaches_every_member_but_no_spare() {
        let pick = |seed| choose(EligibleHosts::AnyNode, json!({ "group": "web", "pick": 2 }), None, seed).unwrap();
        assert_eq!(pick(7), pick(7));
        let pairs: BTreeSet<_> = (0..50).map(pick).collect();
        assert_eq!(Vec::from_iter(pairs), [[0, 1], [0, 2], [1, 2]]);
    }

    #[test]
    fn too_few_suitable_nodes_are_an_error() {
        let error = |eligible, target| choose(eligible, target, None, 0).unwrap_err().to_string();
        assert_eq!(error(EligibleHosts::RunningNode, json!("web-2")), "no node of its target was running");
        assert_eq!(error(EligibleHosts::AbsentNode, json!("db")), "no node of its target was away");
        assert_eq!(
            error(EligibleHosts::RunningNode, json!({ "group": "web", "pick": 2 })),
            "it picks 2 nodes, and only 1 of its target were running"
        );
    }
}
