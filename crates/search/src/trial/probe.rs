//! Finds out which faults apply to which nodes, by checking a small experiment for each.

use super::template::{ExperimentTemplate, RenderOptions};
use crate::schedule::catalogue::SearchFault;
use crate::schedule::{FaultAction, Moment, NodeEvent, Schedule, SearchSpace, Step, Target, TargetGroup, Trigger};
use anyhow::{Result, anyhow, bail, ensure};
use experiment::{ExperimentFile, ExperimentPurpose, NodeGroupOutline};
use results::service::DiskOperationKind;
use spec::ExperimentFileError;
use std::collections::BTreeMap;

const DEFAULT_MAX_FAULTS: usize = 5;
const DEFAULT_MAX_LENGTH_MS: u32 = 10_000;

/// Checks experiments against the rules of a file, and against what this machine offers.
struct ScheduleChecker<'a> {
    file: &'a ExperimentFile,
    template: &'a ExperimentTemplate,
    space: &'a SearchSpace,
}

impl ScheduleChecker<'_> {
    /// Returns why a run of this schedule could not start, if it could not.
    fn check(&self, schedule: &Schedule) -> Result<(), String> {
        let text = self.template.render(self.space, schedule, RenderOptions::default());
        let path = self.file.source.path.clone();
        let loaded = ExperimentFile::from_text(path, &text, &self.template.environment, ExperimentPurpose::Run);
        // The line of a mistake would be one of a file that the user never sees.
        loaded.and_then(|file| experiment::check_host_requirements(&file)).map_err(|error| {
            error.downcast_ref::<ExperimentFileError>().map_or(format!("{error:#}"), |located| located.message.clone())
        })
    }

    /// Returns the variants of a fault that can be applied to a group, or why there is none.
    fn applicable_actions(&self, group: usize, fault: SearchFault) -> Result<Vec<FaultAction>, String> {
        let members = &self.space.groups[group];
        let own_keys =
            self.template.own_faults.iter().filter(|(kind, _)| fault.variants.is_empty() && kind == fault.name);
        let keys = fault.variants.iter().map(|keys| keys.to_string()).chain(own_keys.map(|(_, keys)| keys.clone()));
        let has_enough_nodes = |action: &FaultAction| {
            action.nodes_to_split().is_none_or(|needed| members.nodes.len() >= needed)
                && (!action.needs_other_nodes() || self.space.node_count > 1)
        };
        let actions: Vec<_> = keys.map(|keys| FaultAction { fault, keys }).filter(has_enough_nodes).collect();
        if actions.is_empty() {
            return Err("a search cannot make up its keys; give the file one such fault as an example".into());
        }
        if members.max_down == Some(0) && fault.takes_node_down() {
            return Err("max_down lets no node of its group be down".into());
        }
        if matches!(fault.kind(), "message" | "tls") && !members.is_workload_target {
            return Err("only the workload's own messages are hit".into());
        }
        let step = |action: &FaultAction| {
            let target = if action.nodes_to_split().is_some() { Target::All } else { Target::Node(0) };
            Step { action: action.clone(), group, target, trigger: Trigger::Time, start_ms: 0, length_ms: 100 }
        };
        let Err(reason) = self.check(&Schedule(actions.iter().map(step).collect())) else { return Ok(actions) };
        let is_valid = |action: &FaultAction| actions.len() > 1 && self.check(&Schedule(vec![step(action)])).is_ok();
        Some(Vec::from_iter(actions.iter().filter(|action| is_valid(action)).cloned()))
            .filter(|valid| !valid.is_empty())
            .ok_or(reason)
    }

    fn can_watch_disks(&self, group: usize) -> bool {
        let moment = Moment { group, event: NodeEvent::Disk(DiskOperationKind::Sync, None) };
        let Some(fault) = SearchFault::named("pause") else { return false };
        let (action, trigger) = (
            FaultAction { fault, keys: String::new() },
            Trigger::Moment { moment, from_ms: 0, wait_ms: 0, operations_later: 0 },
        );
        self.check(&Schedule(vec![Step {
            action,
            group,
            target: Target::Node(0),
            trigger,
            start_ms: 0,
            length_ms: 100,
        }]))
        .is_ok()
    }
}

fn target_group(outline: NodeGroupOutline) -> TargetGroup {
    let NodeGroupOutline { name, nodes, is_whole, max_down, leader_sensor, is_workload_target, .. } = outline;
    TargetGroup {
        names: if is_whole { vec![name.clone()] } else { nodes.clone() },
        nodes,
        name: Some(name),
        leader_sensor,
        max_down,
        is_workload_target,
        has_watchable_disks: false,
        actions: Vec::new(),
    }
}

/// Makes one group of all the others, for faults such as a power loss of the whole service.
fn union_of(groups: &[TargetGroup]) -> TargetGroup {
    let applies_to_all = |action: &&FaultAction| groups.iter().all(|group| group.actions.contains(action));
    TargetGroup {
        names: groups.iter().flat_map(|group| group.names.clone()).collect(),
        nodes: groups.iter().flat_map(|group| group.nodes.clone()).collect(),
        name: None,
        leader_sensor: None,
        max_down: None,
        is_workload_target: false,
        has_watchable_disks: groups.iter().all(|group| group.has_watchable_disks),
        actions: groups[0]
            .actions
            .iter()
            .filter(applies_to_all)
            .filter(|action| action.fault.name != "join")
            .cloned()
            .collect(),
    }
}

/// Works out the space of a search on this machine. It fails if a fault that the user has named applies to no node.
/// To get cgroups, it may execute faultload again in a systemd scope.
pub fn probe_space(
    file: &ExperimentFile,
    template: &ExperimentTemplate,
    fault_names: &[String],
) -> Result<SearchSpace> {
    let outline = file.variants[0].outline();
    let config = outline.config;
    let searched_nodes: usize = outline.groups.iter().map(|group| group.nodes.len()).sum();
    let mut space = SearchSpace {
        has_other_external_nodes: outline.is_exclusive && searched_nodes < outline.starting_nodes,
        groups: outline.groups.into_iter().map(target_group).collect(),
        node_count: outline.starting_nodes,
        max_faults: config.max_faults.unwrap_or(DEFAULT_MAX_FAULTS),
        max_length_ms: config.max_length.map_or(DEFAULT_MAX_LENGTH_MS, |time| time.0.as_millis() as u32),
        inapplicable: BTreeMap::new(),
    };
    let mut groups = space.groups.clone();
    let checker = ScheduleChecker { file, template, space: &space };
    checker.check(&Schedule::default()).map_err(|reason| anyhow!(reason))?;
    let mut inapplicable = BTreeMap::new();
    for fault in SearchFault::select(fault_names)? {
        let mut reasons = Vec::new();
        for (index, group) in groups.iter_mut().enumerate() {
            match checker.applicable_actions(index, fault) {
                Ok(actions) => group.actions.extend(actions),
                Err(reason) => reasons.push(reason),
            }
        }
        if let Some(reason) = reasons.first().filter(|_| reasons.len() == groups.len()) {
            if SearchFault::split_names(fault_names).any(|name| name == fault.name) {
                bail!("the fault {} cannot be searched here: {reason}", fault.name);
            }
            inapplicable.insert(fault.name.to_owned(), reason.clone());
        }
    }
    for (index, group) in groups.iter_mut().enumerate() {
        group.has_watchable_disks = checker.can_watch_disks(index);
    }
    ensure!(
        groups.iter().any(|group| !group.actions.is_empty()),
        "no fault applies to any node; check the bounds in [search]"
    );
    if groups.len() > 1 && config.max_down.is_none() {
        groups.push(union_of(&groups));
    }
    (space.groups, space.inapplicable) = (groups, inapplicable);
    Ok(space)
}
