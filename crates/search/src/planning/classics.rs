//! The few schedules that any tester would try first.

use crate::schedule::{Moment, NodeEvent, Schedule, SearchSpace, Step, Target, Trigger};
use results::service::DiskOperationKind;

/// How long a node is down if only its recovery is to be tested, in milliseconds.
pub const BRIEF_MS: u32 = 200;
/// How long a sync is held up before the power fails, in milliseconds.
const SYNC_HOLD_MS: u32 = 100;

/// Lists a crash and a power loss of each whole group, and a long outage of its leader. The faults fire at `start_ms`.
pub fn classic_schedules(space: &SearchSpace, start_ms: u32) -> Vec<Schedule> {
    let mut schedules = Vec::new();
    let long_ms = space.max_length_ms * 3 / 5;
    for (group, members) in space.groups.iter().enumerate().filter(|(_, members)| members.is_workload_target) {
        let leader = if members.nodes.len() > 1 { Target::Leader } else { Target::All };
        let moment = Moment { group, event: NodeEvent::Disk(DiskOperationKind::Sync, None) };
        let before_sync = Trigger::Moment { moment, from_ms: start_ms, wait_ms: SYNC_HOLD_MS, operations_later: 0 };
        for (name, target, trigger, length_ms) in [
            ("kill", Target::All, Trigger::Time, BRIEF_MS),
            ("power-loss", Target::All, Trigger::Time, BRIEF_MS),
            ("power-loss", Target::All, before_sync, BRIEF_MS),
            ("partition", leader, Trigger::Time, long_ms),
            ("kill", leader, Trigger::Time, long_ms),
            ("pause", leader, Trigger::Time, long_ms),
        ] {
            let Some(action) = members.action_named(name).cloned() else { continue };
            let start_ms = if trigger == Trigger::Time { start_ms } else { start_ms + 5 * SYNC_HOLD_MS };
            schedules.push(Schedule(vec![Step { action, group, target, trigger, start_ms, length_ms }]));
        }
    }
    schedules.retain(|schedule| space.permits(schedule));
    schedules
}
