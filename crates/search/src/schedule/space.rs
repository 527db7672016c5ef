//! The schedules that a search may run on one service.

use super::catalogue::{BRIDGE, FaultFamily, HALVES, PARTITIONS_FROM_OTHERS, SearchFault};
use super::{FaultAction, NodeEvent, Schedule, Step, Target, Trigger};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// How long a node still counts as down after its fault has ended, in milliseconds.
const RECOVERY_MS: u32 = 1000;

/// A set of nodes that a step can hit: a group of the experiment, or all groups together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetGroup {
    /// The names by which a fault's `target` selects the nodes.
    pub names: Vec<String>,
    pub nodes: Vec<String>,
    /// The name of the experiment's group, unless this is all groups together.
    pub name: Option<String>,
    /// The sensor that is 1 on the leader.
    pub leader_sensor: Option<String>,
    /// The most nodes that may be down at once, if that is bounded.
    pub max_down: Option<usize>,
    pub is_workload_target: bool,
    /// Whether `on_disk` can watch the nodes.
    pub has_watchable_disks: bool,
    /// The faults that can be applied to the nodes.
    pub actions: Vec<FaultAction>,
}

/// The faults, the targets and the bounds of a search.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SearchSpace {
    pub groups: Vec<TargetGroup>,
    /// The number of nodes that start, including those that are never hit.
    pub node_count: usize,
    /// Whether some nodes that are never hit may be external.
    pub has_other_external_nodes: bool,
    pub max_faults: usize,
    pub max_length_ms: u32,
    /// The kinds that were to be used and apply to no node, each with the reason.
    pub inapplicable: BTreeMap<String, String>,
}

impl FaultAction {
    /// The fewest nodes that the fault needs, if it is a partition that splits its targets.
    pub fn nodes_to_split(&self) -> Option<usize> {
        match (self.fault.name, self.keys.as_str()) {
            ("partition", HALVES) => Some(2),
            ("partition", BRIDGE) => Some(3),
            _ => None,
        }
    }

    /// Whether the fault needs some node that is not among its targets.
    pub fn needs_other_nodes(&self) -> bool {
        self.fault.name == "partition" && PARTITIONS_FROM_OTHERS.contains(&self.keys.as_str())
    }
}

impl TargetGroup {
    /// The largest number of nodes that is less than half.
    pub fn minority(&self) -> usize {
        (self.nodes.len() - 1) / 2
    }

    /// The plainest variant of a kind of fault, if it applies to these nodes.
    pub fn action_named(&self, name: &str) -> Option<&FaultAction> {
        self.actions.iter().find(|action| action.fault.name == name)
    }
}

impl SearchSpace {
    /// The kinds of fault that apply to some node.
    pub fn faults(&self) -> impl Iterator<Item = SearchFault> {
        SearchFault::all().filter(|fault| self.groups.iter().any(|group| group.action_named(fault.name).is_some()))
    }

    /// The index of the experiment's group that has this node.
    pub fn group_of(&self, node: &str) -> Option<usize> {
        self.groups.iter().position(|group| group.nodes.iter().any(|name| name == node))
    }

    /// The number of nodes that a step hits.
    pub fn hit_count(&self, schedule: &Schedule, index: usize) -> usize {
        let step = &schedule.0[index];
        match step.target {
            Target::Cause if step.trigger == Trigger::Follows => self.hit_count(schedule, index - 1),
            Target::Node(_) | Target::Leader | Target::Follower | Target::Cause => 1,
            Target::Pick(count) => count,
            Target::All => self.groups[step.group].nodes.len(),
        }
    }

    /// Whether a schedule makes a valid experiment, and keeps within the user's bounds.
    pub fn permits(&self, schedule: &Schedule) -> bool {
        let steps = &schedule.0;
        let has = |test: fn(SearchFault) -> bool| steps.iter().any(|step| test(step.action.fault));
        steps.len() <= self.max_faults
            && !(has(SearchFault::traces_node) && has(|fault| fault.family == FaultFamily::Clock))
            && (0..steps.len()).all(|index| self.permits_step(schedule, index))
            && (0..steps.len()).all(|index| self.keeps_enough_nodes_up(schedule, index))
    }

    fn permits_step(&self, schedule: &Schedule, index: usize) -> bool {
        let step = &schedule.0[index];
        let Some(group) = self.groups.get(step.group) else { return false };
        let previous = index.checked_sub(1).map(|before| &schedule.0[before]);
        let group_of_cause = match (&step.trigger, previous) {
            (Trigger::Time, _) => None,
            (Trigger::Follows, Some(previous)) if previous.start_ms <= step.start_ms => {
                let hits_own_targets = previous.action.fault.has_target() && previous.action.nodes_to_split().is_none();
                hits_own_targets.then_some(previous.group)
            }
            (Trigger::Follows, _) => return false,
            (Trigger::Moment { moment, from_ms, wait_ms, .. }, _) => {
                let can_watch = self.groups.get(moment.group).is_some_and(|watched| match moment.event {
                    NodeEvent::Election => watched.leader_sensor.is_some(),
                    NodeEvent::Disk(..) => watched.has_watchable_disks,
                    NodeEvent::Life(_) | NodeEvent::Log(_) => true,
                });
                if !can_watch || from_ms + wait_ms > step.start_ms {
                    return false;
                }
                Some(moment.group)
            }
        };
        let size = group.nodes.len();
        let is_valid_target = match step.target {
            Target::Node(node) => node < size,
            Target::Leader | Target::Follower => size > 1 && group.name.is_some(),
            Target::Pick(count) => (1..size).contains(&count),
            Target::All => true,
            Target::Cause => group_of_cause == Some(step.group) && self.may_leave_target_out(step),
        };
        is_valid_target
            && group.actions.contains(&step.action)
            && (1..=self.max_length_ms).contains(&step.length_ms)
            && step.action.nodes_to_split().is_none_or(|needed| step.target == Target::All && size >= needed)
            && !(step.action.needs_other_nodes() && self.hit_count(schedule, index) == self.node_count)
    }

    /// Whether a step may go without a `target`. It is then checked as one that could hit any node.
    fn may_leave_target_out(&self, step: &Step) -> bool {
        step.action.fault.name != "join"
            && !self.has_other_external_nodes
            && self.groups.iter().all(|group| group.actions.contains(&step.action))
    }

    /// Whether the group of a step stays within `max_down` at the step's start, however the run's events turn out.
    fn keeps_enough_nodes_up(&self, schedule: &Schedule, index: usize) -> bool {
        let Some(max_down) = self.groups[schedule.0[index].group].max_down else { return true };
        let start = schedule.earliest_ms(index);
        let nodes_down = |other: usize| {
            let step = &schedule.0[other];
            let first = schedule.earliest_ms(other);
            // A step that waits for an event may fire at any time.
            let may_be_active = first <= start
                && (first != step.start_ms || start <= step.end_ms() + step.action.fault.grace_ms() + RECOVERY_MS);
            if !may_be_active || step.group != schedule.0[index].group || !step.action.fault.takes_node_down() {
                return 0;
            }
            let hit = self.hit_count(schedule, other);
            if step.action.nodes_to_split().is_some() { hit / 2 } else { hit }
        };
        (0..schedule.0.len()).map(nodes_down).sum::<usize>() <= max_down
    }
}
