//! Puts a schedule's steps into words.

use super::{Moment, NodeEvent, Schedule, SearchSpace, Target, Trigger};
use faults::NodeLifeEvent;
use results::service::DiskOperationKind;

/// Writes milliseconds as a time of an experiment file, such as `250ms` or `1.5s`.
pub fn format_ms(milliseconds: u32) -> String {
    if milliseconds < 1000 { format!("{milliseconds}ms") } else { format!("{}s", f64::from(milliseconds) / 1000.0) }
}

fn describe_moment(space: &SearchSpace, Moment { group, event }: &Moment) -> String {
    let node = match &space.groups[*group].nodes[..] {
        [only] => only.clone(),
        _ => space.groups[*group].name.as_ref().map_or("a node".into(), |name| format!("a node of {name}")),
    };
    match event {
        NodeEvent::Life(NodeLifeEvent::Start) => format!("{node} starts"),
        NodeEvent::Life(NodeLifeEvent::Ready) => format!("{node} is ready"),
        NodeEvent::Life(NodeLifeEvent::Exit) => format!("{node} ends"),
        NodeEvent::Election => format!("{node} becomes the leader"),
        NodeEvent::Log(pattern) => format!("{node} logs /{pattern}/"),
        NodeEvent::Disk(operation, path) => {
            let verb = match operation {
                DiskOperationKind::Write => "has written to",
                DiskOperationKind::Sync => "is about to sync",
                DiskOperationKind::Rename => "has renamed a file to",
                DiskOperationKind::Truncate => "has truncated",
                DiskOperationKind::Remove => "has removed",
            };
            format!("{node} {verb} {}", path.as_deref().unwrap_or("any file"))
        }
    }
}

/// Describes one step, as in `at 1.5s: partition of the leader of db, for 3s`.
pub fn describe_step(space: &SearchSpace, schedule: &Schedule, index: usize) -> String {
    let step = &schedule.0[index];
    let mut text = match &step.trigger {
        Trigger::Time => format!("at {}", format_ms(step.start_ms)),
        Trigger::Follows => format!("{} after that", format_ms(schedule.follow_wait_ms(index))),
        Trigger::Moment { moment, wait_ms, operations_later: count @ 1.., .. } => {
            let operations = humanize::pluralize(f64::from(*count), "file operation");
            let wait = if *wait_ms > 0 { format!(" and {}", format_ms(*wait_ms)) } else { String::new() };
            format!("{operations}{wait} after {}", describe_moment(space, moment))
        }
        Trigger::Moment { moment, wait_ms: 0, .. } => format!("when {}", describe_moment(space, moment)),
        Trigger::Moment { moment, wait_ms, .. } => {
            format!("{} after {}", format_ms(*wait_ms), describe_moment(space, moment))
        }
    };
    text += &format!(": {}", step.action.fault.kind());
    if !step.action.keys.is_empty() {
        text += &format!(" ({})", Vec::from_iter(step.action.keys.lines()).join(", "));
    }
    let group = &space.groups[step.group];
    let name = group.name.as_deref().unwrap_or("the service");
    let target = match step.target {
        _ if group.nodes.len() == 1 => group.nodes[0].clone(),
        Target::Node(node) => group.nodes[node].clone(),
        Target::Leader if group.leader_sensor.is_some() => format!("the leader of {name}"),
        Target::Leader => format!("the busiest node of {name}"),
        Target::Follower if group.leader_sensor.is_some() => format!("a follower of {name}"),
        Target::Follower => format!("a node of {name} other than the busiest"),
        Target::Pick(count) => format!("{} of {name}", humanize::pluralize(count as f64, "random node")),
        Target::All => format!("all nodes of {name}"),
        Target::Cause if space.hit_count(schedule, index) > 1 => "the same nodes".into(),
        Target::Cause => "that node".into(),
    };
    if step.action.fault.has_target() {
        text += &format!(" on {target}");
    }
    if step.action.fault.has_length() {
        text += &format!(", for {}", format_ms(step.length_ms));
    }
    text
}
