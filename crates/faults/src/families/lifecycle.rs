//! What the faults that end and start nodes have in common.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, FaultApplyOrUndoScope, UndoPlan};
use crate::requirements::{FaultRequirements, WhenFaultStartsNode};
use anyhow::Result;
use async_trait::async_trait;
use node::protocol::NodeAgentJob;
use spec::values::ConfigDuration;
use std::time::Duration;

/// How long a node gets to end by itself after `SIGTERM`, if the fault has no `grace`.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);

pub fn grace_or_default(grace: Option<ConfigDuration>) -> Duration {
    grace.map_or(DEFAULT_GRACE, |time| time.0)
}

/// The requirements of a fault that ends a running node, and starts it again when it is undone.
pub fn termination_profile() -> FaultRequirements<'static> {
    FaultRequirements {
        may_end_node: true,
        starts_node: WhenFaultStartsNode::OnUndo,
        ..FaultRequirements::for_running_node()
    }
}

/// The requirements of a fault that makes a running node leave the service.
pub fn departure_profile() -> FaultRequirements<'static> {
    FaultRequirements { changes_service: true, needs_sandbox: true, ..FaultRequirements::for_running_node() }
}

/// The effect that ends a node, and starts it again when it is undone.
pub struct NodeTerminationFaultApplier {
    /// How long the node gets after `SIGTERM`. Without it, the node is killed at once.
    pub grace: Option<Duration>,
    /// Whether the node's restart policy may bring it back.
    pub may_restart: bool,
}

#[async_trait(?Send)]
impl FaultApplier for NodeTerminationFaultApplier {
    fn scope(&self) -> FaultApplyOrUndoScope {
        FaultApplyOrUndoScope::EndsNode
    }

    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.end_node(self.grace, self.may_restart).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::start_node())
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.start_node().await
    }
}

/// Takes the node off the workload's list, ends it and empties its directory. Returns the evidence.
pub async fn remove_node(hit: &HostFaultContext, grace: Option<Duration>) -> Result<String> {
    hit.run.workload().set_member(hit.host, false);
    let evidence = if hit.status().is_running {
        hit.excuse_if_node_died(hit.run.terminate_node(hit.host, grace, false).await).await?
    } else {
        "it was down already".into()
    };
    hit.run.decommission_node(hit.host).await?;
    Ok(evidence)
}

/// Stops the node if it is running, runs the `repair` command if there is one, and starts the node. With `may_fail`,
/// a node that does not come up does not fail the run.
pub async fn restart_node(
    hit: &HostFaultContext,
    grace: Duration,
    repair: Option<&str>,
    may_fail: bool,
) -> Result<String> {
    if hit.status().is_running {
        hit.excuse_if_node_died(hit.run.terminate_node(hit.host, Some(grace), false).await).await?;
    }
    if let Some(command) = repair {
        hit.run_job(NodeAgentJob::LoggedShell(command.into())).await?;
    }
    hit.run.start_node(hit.host, may_fail).await
}
