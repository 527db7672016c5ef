//! Checks that nodes which are started again, by a fault or by their restart policy, really come back.

use super::external::MAX_MANAGER_BACKOFF;
use super::handle::{NodeHandle, NodeLifecycleState};
use super::readiness::ready_timeout;
use crate::run::ExperimentRunContext;
use futures_util::future::join_all;
use node::describe_status;
use results::service::{NoteEffect, ServiceEventRecord};
use std::time::Duration;
use tokio::time::{sleep_until, timeout, timeout_at};

/// How long a node without `ready` has to stay up for its start to count as successful.
const MIN_UPTIME: Duration = Duration::from_secs(1);

/// Updates the count of failed starts when a node has ended by itself. `before` is its state just before the exit.
pub(super) fn count_failed_start(
    run: &ExperimentRunContext,
    node: &NodeHandle,
    before: NodeLifecycleState,
    status: i32,
) {
    let Some(restarted_at) = before.restarted_at else { return };
    let has_probe = run.variant.group_of(node.index).ready.is_some();
    let has_failed = if has_probe { !before.is_ready } else { status != 0 && restarted_at.elapsed() < MIN_UPTIME };
    node.state.send_modify(|state| state.failed_starts = if has_failed { state.failed_starts + 1 } else { 0 });
    if node.current_state().failed_starts == 1 {
        let status = describe_status(status);
        let time_s = run.clock.measured_s();
        run.recorder.note(node.message_with_log(&format!("ended with {status} as it started again at {time_s:.1} s")));
    }
}

/// Waits at the end of the run for the nodes that are still starting. A node that cannot start fails the run, unless a
/// fault has misconfigured it.
pub async fn wait_for_restarts(run: &ExperimentRunContext, hosts: &[NodeHandle]) {
    let check = async |node: &NodeHandle| {
        wait_for_pending_restart(run, node).await;
        if let Some(failure) = restart_failure(run, node).await {
            let text = format!("A node could not start again: {}", node.message_with_log(&failure));
            let effect =
                if node.current_state().may_fail_to_start { NoteEffect::None } else { NoteEffect::CannotRestart };
            run.recorder.record(ServiceEventRecord::Note { text, effect });
        }
    };
    join_all(hosts[..run.variant.node_count()].iter().map(&check)).await;
}

/// Waits until a node of this machine that is down has been started again, if its restart policy or its manager is
/// about to do that.
async fn wait_for_pending_restart(run: &ExperimentRunContext, node: &NodeHandle) {
    let has_final_phase = run.variant.experiment.has_workload() || !run.variant.group_of(node.index).verify.is_empty();
    if !has_final_phase || !run.layout().is_local(node.index) {
        return;
    }
    let generation = node.current_state().generation;
    let started = node.wait_for_state(|state| {
        state.is_running || state.generation != generation || !state.will_restart || !state.is_member
    });
    let delay = run.variant.group_of(node.index).restart_delay.map_or(Duration::ZERO, |time| time.0);
    // The final phase reports a node that is still down after this.
    let _ = timeout(delay + MAX_MANAGER_BACKOFF, started).await;
}

/// Waits until a node's restart has succeeded or failed, and says how it has failed.
async fn restart_failure(run: &ExperimentRunContext, node: &NodeHandle) -> Option<String> {
    let group = run.variant.group_of(node.index);
    let initial = node.current_state();
    let restarted_at = initial.restarted_at.filter(|_| initial.is_member && !initial.was_ended_by_fault)?;
    let last_start = || node.current_state().restarted_at.unwrap_or(restarted_at);
    let limit = ready_timeout(group);
    // What kept the node from starting may have been undone only now, so its restart policy gets another try.
    let max_failed_starts = initial.failed_starts + 1 + u32::from(initial.is_running);
    let has_given_up = |state: &NodeLifecycleState| {
        !state.is_running && (!state.will_restart || state.failed_starts >= max_failed_starts)
    };
    loop {
        let settled = node.wait_for_state(|state| state.is_ready || has_given_up(state));
        let has_timed_out = timeout_at(last_start() + limit, settled).await.is_err();
        let state = node.current_state();
        if !state.is_ready {
            if state.is_running && has_timed_out {
                return Some(format!("was not ready within {limit:?}"));
            }
            return (state.failed_starts > 0).then(|| format!("ended with {}", describe_status(state.exit_status)));
        }
        if group.ready.is_some() {
            return None;
        }
        // A node without a probe is ready at once, and has yet to show that it stays up.
        tokio::select! {
            () = sleep_until(last_start() + MIN_UPTIME) => return None,
            () = node.wait_for_state(|state| !state.is_running) => {}
        }
        if node.current_state().failed_starts == 0 {
            return None;
        }
    }
}
