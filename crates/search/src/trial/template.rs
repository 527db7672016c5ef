//! Writes a schedule as an experiment file: the user's own file, with other faults and another duration.

use crate::schedule::{NodeEvent, Schedule, SearchSpace, Step, Target, TargetGroup, Trigger, describe_step, format_ms};
use anyhow::{Context, Result};
use experiment::ExperimentFile;
use faults::NodeLifeEvent;
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, TableLike, value};

/// The top-level keys that are about the user's own faults, or that each run sets for itself.
const DROPPED_KEYS: [&str; 9] =
    ["faults", "faultload", "expect", "variants", "search", "measures", "must_affect_workload", "duration", "seed"];
/// The keys that a search takes over from the user's own faults of kinds that it cannot make up.
const OWN_FAULT_KEYS: [&str; 6] = ["command", "undo", "path", "replace", "with", "grace"];

/// The user's experiment without its faults, expectations and variants.
pub struct ExperimentTemplate {
    document: DocumentMut,
    /// The variables that the file takes from the environment, as their values are not to be written down.
    pub environment: Vec<(String, String)>,
    /// The kind and the keys of each fault that the user's file had.
    pub own_faults: Vec<(String, String)>,
    /// The groups in which nothing would start a node that has crashed.
    groups_without_restart: Vec<String>,
}

/// How a schedule is written.
#[derive(Clone, Copy, Default)]
pub struct RenderOptions<'a> {
    pub seed: u64,
    /// The `duration`, in place of the one that the schedule needs.
    pub duration_ms: Option<u32>,
    /// The workloads' `settle`, in place of the file's.
    pub settle_ms: Option<u32>,
    /// The comment at the top of a file that is for the user. Such a file's last fault is not optional, so that a run
    /// in which the schedule did not get that far is inconclusive.
    pub heading: Option<&'a str>,
}

/// Lists the tables at a key, whether they are written as `[[key]]` or in an inline array.
fn tables_in(item: &Item) -> Vec<&dyn TableLike> {
    match item {
        Item::ArrayOfTables(tables) => tables.iter().map(|table| table as &dyn TableLike).collect(),
        _ => item
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|one| Some(one.as_inline_table()? as &dyn TableLike))
            .collect(),
    }
}

fn own_fault(table: &dyn TableLike) -> Option<(String, String)> {
    let line = |key: &&str| Some(format!("{key} = {}", table.get(key)?.as_value()?.clone().decorated("", "")));
    Some((table.get("kind")?.as_str()?.into(), Vec::from_iter(OWN_FAULT_KEYS.iter().filter_map(line)).join("\n")))
}

fn for_each_workload(document: &mut DocumentMut, mut change: impl FnMut(&mut dyn TableLike)) {
    for (key, item) in document.iter_mut() {
        match (key.get(), item.as_table_like_mut()) {
            ("workload", Some(workload)) => change(workload),
            ("workloads", Some(named)) => {
                named.iter_mut().filter_map(|(_, one)| one.as_table_like_mut()).for_each(&mut change)
            }
            _ => {}
        }
    }
}

fn names_value(names: &[String]) -> toml_edit::Value {
    match names {
        [only] => only.into(),
        _ => Array::from_iter(names).into(),
    }
}

/// The SQL condition on the `nodes` view that selects the leader of a group, or else its other nodes.
fn leader_condition(group: &TargetGroup, is_leader: bool) -> String {
    let name = group.name.as_deref().unwrap_or_default();
    match (&group.leader_sensor, is_leader) {
        (Some(sensor), true) => format!("`{sensor}` = 1"),
        (Some(sensor), false) => format!("`{sensor}` IS NOT 1"),
        // A leader sends each write to all its followers.
        (None, _) => format!(
            "bytes_out {} (SELECT max(bytes_out) FROM nodes WHERE node_group = '{name}')",
            if is_leader { "=" } else { "<" }
        ),
    }
}

fn target_value(group: &TargetGroup, step: &Step) -> Option<toml_edit::Value> {
    let selector = |names: &[String], condition: Option<String>, count: usize| {
        let mut table = InlineTable::from_iter([("group", names_value(names))]);
        table.extend(condition.map(|condition| ("where", condition)));
        table.insert("pick", (count as i64).into());
        Some(table.into())
    };
    match step.target {
        _ if !step.action.fault.has_target() => None,
        _ if step.action.fault.name == "join" => selector(group.name.as_slice(), None, 1),
        Target::Cause => None,
        Target::Node(node) => Some(group.nodes[node].as_str().into()),
        Target::Leader => selector(&group.names, Some(leader_condition(group, true)), 1),
        Target::Follower => selector(&group.names, Some(leader_condition(group, false)), 1),
        Target::Pick(count) => selector(&group.names, None, count),
        // Without `pick`, a churn would hit only one node.
        Target::All if step.action.fault.name == "churn" => selector(&group.names, None, group.nodes.len()),
        Target::All => Some(names_value(&group.names)),
    }
}

/// The `name` of a step's fault, by which its rows are found.
pub fn step_name(index: usize) -> String {
    format!("fault-{}", index + 1)
}

fn add_trigger(table: &mut Table, space: &SearchSpace, schedule: &Schedule, index: usize) {
    let wait_ms = match &schedule.0[index].trigger {
        Trigger::Time => {
            table["at"] = value(format_ms(schedule.0[index].start_ms));
            0
        }
        Trigger::Follows => {
            table["on_fault"] = value(step_name(index - 1));
            schedule.follow_wait_ms(index)
        }
        Trigger::Moment { moment, from_ms, wait_ms, operations_later } => {
            let watched = &space.groups[moment.group];
            table["at"] = value(format_ms(*from_ms));
            let (key, text) = match &moment.event {
                NodeEvent::Life(NodeLifeEvent::Start) => ("on_node", "start"),
                NodeEvent::Life(NodeLifeEvent::Ready) => ("on_node", "ready"),
                NodeEvent::Life(NodeLifeEvent::Exit) => ("on_node", "exit"),
                NodeEvent::Election => ("on_change", watched.leader_sensor.as_deref().unwrap_or_default()),
                NodeEvent::Log(pattern) => ("on_log", pattern.as_str()),
                NodeEvent::Disk(operation, _) => ("on_disk", operation.name()),
            };
            table[key] = value(text);
            if let NodeEvent::Disk(_, Some(path)) = &moment.event {
                table["disk_path"] = value(path);
            }
            if *operations_later > 0 {
                table["operations_later"] = value(i64::from(*operations_later));
            }
            table[if key == "on_log" { "log_nodes" } else { "on_nodes" }] = value(names_value(&watched.names));
            *wait_ms
        }
    };
    if wait_ms > 0 {
        table["wait"] = value(format_ms(wait_ms));
    }
}

fn render_step(space: &SearchSpace, schedule: &Schedule, index: usize, is_optional: bool) -> String {
    let step = &schedule.0[index];
    let mut table = Table::new();
    table["name"] = value(step_name(index));
    table.extend(target_value(&space.groups[step.group], step).map(|target| ("target", target)));
    add_trigger(&mut table, space, schedule, index);
    // A command without an undo has no end.
    let can_end =
        step.action.fault.name != "command" || step.action.keys.lines().any(|line| line.starts_with("undo ="));
    if step.action.fault.has_length() && can_end {
        table["for"] = value(format_ms(step.length_ms));
    }
    if is_optional {
        table["optional"] = value(true);
    }
    let keys: String = step.action.keys.lines().flat_map(|line| [line, "\n"]).collect();
    let description = humanize::escape_control(&describe_step(space, schedule, index));
    format!("\n# {description}\n[[faults]]\nkind = \"{}\"\n{keys}{table}", step.action.fault.kind())
}

impl ExperimentTemplate {
    /// Makes the template for the first variant of a file. `settings` are the variables of the command line.
    pub fn new(file: &ExperimentFile, settings: &[(String, String)]) -> Result<Self> {
        let variant = &file.variants[0];
        let mut document: DocumentMut = file.text().parse()?;
        let own_faults = document.get("faults").map(tables_in).into_iter().flatten().filter_map(own_fault).collect();
        let chosen =
            document.get("variants").and_then(|variants| variants.get(&variant.name)).cloned().unwrap_or_default();
        document.retain(|key, _| !DROPPED_KEYS.contains(&key));
        // The comments at the top are about the faults that have just gone.
        for (mut key, _) in document.iter_mut() {
            key.leaf_decor_mut().clear();
        }
        for_each_workload(&mut document, |workload| drop(workload.remove("expect")));
        document["name"] = value(&file.name);
        document["directory"] =
            value(file.directory.to_str().context("the experiment's directory has a name that is not UTF-8")?);
        if let Some(allow) = chosen.get("allow") {
            document["allow"] = allow.clone();
        }

        let of_variant = chosen.get("vars").and_then(Item::as_table_like).into_iter().flat_map(TableLike::iter);
        // A comment after a value has no place in an inline table.
        let bare =
            |(name, item): (&str, &Item)| Some((name.to_owned(), value(item.as_value()?.clone().decorated(" ", ""))));
        let mut vars: Vec<_> = of_variant.filter_map(bare).collect();
        let mut environment = Vec::new();
        for (name, text) in settings {
            // A `$` in the file would be expanded, and that of a setting is not.
            let stays_outside = file.redactor.redact_variable(name, text) != *text || text.contains('$');
            vars.push((name.clone(), value(if stays_outside { format!("${{{name}}}") } else { text.clone() })));
            environment.extend(stays_outside.then(|| (name.clone(), text.clone())));
        }
        for (name, item) in vars {
            document.entry("vars").or_insert_with(toml_edit::table)[&name] = item;
        }
        let groups = variant.outline().groups.into_iter();
        let groups_without_restart =
            groups.filter(|group| group.lacks_restart_policy).map(|group| group.name).collect();
        Ok(Self { document, environment, own_faults, groups_without_restart })
    }

    /// The experiment without faults, which with the search's options identifies the search.
    pub fn base_text(&self) -> String {
        self.document.to_string()
    }

    /// Writes the experiment file for a schedule.
    pub fn render(&self, space: &SearchSpace, schedule: &Schedule, options: RenderOptions) -> String {
        let mut document = self.document.clone();
        document["duration"] = value(format_ms(options.duration_ms.unwrap_or(schedule.duration_ms())));
        document["seed"] = value(options.seed as i64);
        if let Some(settle_ms) = options.settle_ms {
            for_each_workload(&mut document, |workload| drop(workload.insert("settle", value(format_ms(settle_ms)))));
        }
        // A correct program may exit when its disk fails, and is then restarted by its supervisor.
        for step in schedule.0.iter().filter(|step| step.action.fault.needs_restart_policy()) {
            let hit = &space.groups[step.group].name;
            for name in self.groups_without_restart.iter().filter(|name| hit.as_ref().is_none_or(|hit| hit == *name)) {
                document["nodes"][name]["restart"] = value("on-failure");
            }
        }
        let heading = options.heading.into_iter().flat_map(str::lines).map(|line| format!("# {line}\n"));
        let last = schedule.0.len().saturating_sub(1);
        // A fault on several nodes may find one down from an earlier fault, which would fail the run if it were required.
        let is_last_required = options.heading.is_some() && (last == 0 || space.hit_count(schedule, last) == 1);
        let steps =
            (0..schedule.0.len()).map(|index| render_step(space, schedule, index, !is_last_required || index < last));
        heading.chain([document.to_string()]).chain(steps).collect()
    }
}
