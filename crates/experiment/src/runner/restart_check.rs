//! Whether nodes that are started again, by a fault or by their policy, really come back.

use super::context::RunContext;
use super::node_state::NodeState;
use futures_util::future::join_all;
use node::describe_status;
use results::service::ExperimentRecord;
use spec::values::duration_or_millis;
use std::time::Duration;
use tokio::time::{sleep_until, timeout_at};

/// A node without `ready` has started if it lasts this long.
pub const MIN_UPTIME: Duration = Duration::from_secs(1);

impl RunContext {
    /// To be called when a node has ended by itself, with its state before that.
    pub(super) fn count_failed_start(&self, index: usize, before: NodeState, status: i32) {
        let (node, Some(since)) = (&self.nodes[index], before.restarted_at) else { return };
        let has_ready = self.group_of(index).ready.is_some();
        let has_failed = if has_ready { !before.is_ready } else { status != 0 && since.elapsed() < MIN_UPTIME };
        node.state.send_modify(|state| state.failed_starts = if has_failed { state.failed_starts + 1 } else { 0 });
        if node.current_state().failed_starts == 1 {
            let (how, time) = (describe_status(status), self.measured_s());
            self.recorder.note(node.message_with_log(&format!("ended with {how} as it started again at {time:.1} s")));
        }
    }

    /// At the end of the run, waits for the nodes that are still starting. One that cannot fails the run.
    pub async fn wait_for_restarts(&self) {
        join_all((0..self.variant.layout.nodes().len()).map(|index| self.wait_for_restart(index))).await;
    }

    async fn wait_for_restart(&self, index: usize) {
        let (node, group, first) = (&self.nodes[index], self.group_of(index), self.nodes[index].current_state());
        let Some(since) = first.restarted_at.filter(|_| first.is_member && !first.was_ended_by_fault) else { return };
        let limit = duration_or_millis(group.ready.as_ref().and_then(|ready| ready.timeout), 30_000);
        // What kept it from starting may have been lifted only now, so its policy gets another try.
        let last_try = first.failed_starts + 1 + u32::from(first.is_running);
        loop {
            let is_settled =
                |it: &NodeState| it.is_ready || (!it.is_running && (!it.will_restart || it.failed_starts >= last_try));
            let has_settled =
                timeout_at(node.current_state().restarted_at.unwrap_or(since) + limit, node.wait_for_state(is_settled))
                    .await
                    .is_ok();
            let state = node.current_state();
            if state.is_ready && group.ready.is_none() {
                tokio::select! {
                    () = sleep_until(state.restarted_at.unwrap_or(since) + MIN_UPTIME) => return,
                    () = node.wait_for_state(|it| !it.is_running) => if node.current_state().failed_starts > 0 { continue } else { return },
                }
            }
            let why = match state {
                NodeState { is_ready: true, .. } => return,
                NodeState { is_running: true, .. } if !has_settled => format!("was not ready within {limit:?}"),
                NodeState { failed_starts: 0, .. } => return,
                NodeState { exit_status: status, .. } => format!("ended with {}", describe_status(status)),
            };
            let text = format!("A node could not start again: {}", node.message_with_log(&why));
            return self.recorder.record(ExperimentRecord::Note { text, fails: !state.may_fail_to_start });
        }
    }
}
