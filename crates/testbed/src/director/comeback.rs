//! Whether nodes that are started again, by a fault or by their policy, really come back.

use super::node::State;
use super::stage::Stage;
use crate::file::values::or_millis;
use crate::host::describe_status;
use futures_util::future::join_all;
use results::service::Record;
use std::time::Duration;
use tokio::time::{sleep_until, timeout_at};

/// A node without `ready` has started if it lasts this long.
pub const PROBATION: Duration = Duration::from_secs(1);

impl Stage {
    /// To be called when a node has ended by itself, with its state before that.
    pub(super) fn count_failed_start(&self, index: usize, before: State, status: i32) {
        let (node, Some(since)) = (&self.nodes[index], before.restarted) else { return };
        let has_ready = self.group_of(index).ready.is_some();
        let has_failed = if has_ready { !before.is_ready } else { status != 0 && since.elapsed() < PROBATION };
        node.state.send_modify(|state| state.failed_starts = if has_failed { state.failed_starts + 1 } else { 0 });
        if node.now().failed_starts == 1 {
            let (how, time) = (describe_status(status), self.now());
            self.recorder.note(node.with_log(&format!("ended with {how} as it started again at {time:.1} s")));
        }
    }

    /// At the end of the run, waits for the nodes that are still starting. One that cannot fails the run.
    pub async fn await_comebacks(&self) {
        join_all((0..self.variant.layout.nodes().len()).map(|index| self.await_comeback(index))).await;
    }

    async fn await_comeback(&self, index: usize) {
        let (node, group, first) = (&self.nodes[index], self.group_of(index), self.nodes[index].now());
        let Some(since) = first.restarted.filter(|_| first.is_member && !first.was_ended_by_fault) else { return };
        let limit = or_millis(group.ready.as_ref().and_then(|ready| ready.timeout), 30_000);
        // What kept it from starting may have been lifted only now, so its policy gets another try.
        let last_try = first.failed_starts + 1 + u32::from(first.is_running);
        loop {
            let is_settled =
                |it: &State| it.is_ready || (!it.is_running && (!it.will_restart || it.failed_starts >= last_try));
            let has_settled =
                timeout_at(node.now().restarted.unwrap_or(since) + limit, node.until(is_settled)).await.is_ok();
            let state = node.now();
            if state.is_ready && group.ready.is_none() {
                tokio::select! {
                    () = sleep_until(state.restarted.unwrap_or(since) + PROBATION) => return,
                    () = node.until(|it| !it.is_running) => if node.now().failed_starts > 0 { continue } else { return },
                }
            }
            let why = match state {
                State { is_ready: true, .. } => return,
                State { is_running: true, .. } if !has_settled => format!("was not ready within {limit:?}"),
                State { failed_starts: 0, .. } => return,
                State { status, .. } => format!("ended with {}", describe_status(status)),
            };
            let text = format!("A node could not start again: {}", node.with_log(&why));
            return self.recorder.record(Record::Note { text, fails: !state.may_fail });
        }
    }
}
