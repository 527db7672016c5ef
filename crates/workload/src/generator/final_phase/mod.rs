//! The final phase of a run. Once the faults are lifted, it waits for the service to settle, and records what each node
//! holds. The checks in the `results` crate judge that record afterwards.

mod probes;
mod request;
mod settling;

pub use request::{FinalPhaseRequest, NodeDownCause, NodeEndState};

use super::single_call::with_connection;
use super::state::LoadGenerator;
use crate::driver::WorkloadProtocolDriver;
use anyhow::Result;
use node::describe_status;
use probes::FinalPhaseProber;
use results::service::{FinalNodeRecord, FinalNodeStatus, FinalStateRecord, NodeWorkloadData, ServiceEventRecord};
use settling::{FinalTargetObservation, FinalWriteState, ServiceSettlingWait};
use tokio::time::Instant;

/// Waits for the service to settle, and records its final state and the violations of its data's invariants.
pub async fn run<D: WorkloadProtocolDriver>(generator: &LoadGenerator<D>, request: &FinalPhaseRequest) -> Result<()> {
    let keys = &generator.context.keys;
    // A connection that a fault has broken unnoticed would cost a whole timeout.
    for pool in &generator.pools {
        pool.idle.take();
    }
    let is_running = |&node: &usize| matches!(request.nodes[node], NodeEndState::Running);
    let nodes: Vec<_> = match keys.address {
        // A floating address is a single target, whichever node has it now.
        Some(_) => generator.targets.iter().copied().take(1).collect(),
        None => generator.targets.iter().copied().filter(is_running).collect(),
    };
    let settle = keys.settle(request.duration);
    let prober = FinalPhaseProber::new(generator, request.origin).await?;
    let ServiceSettlingWait { mut targets, write, role_error, .. } =
        ServiceSettlingWait::run(prober, &nodes, settle).await?;
    generator.driver.conclude(request.origin).await?;

    let answering: Vec<_> = targets.iter().filter(|target| target.read.is_some()).map(|target| target.node).collect();
    record_broken_invariants(generator, &answering, request.origin).await;
    targets.retain(|target| target.read.is_some() || answering.is_empty() || !D::SKIPS_DOWN_NODES);
    let targets = targets.into_iter().map(|target| target_record(generator, target));
    let down_nodes = request.nodes.iter().enumerate().filter_map(|(node, state)| down_record(generator, node, state));
    generator.context.recorder.record(ServiceEventRecord::FinalState(FinalStateRecord {
        nodes: targets.chain(down_nodes).collect(),
        replicated: keys.replicated,
        settle_s: settle.as_secs_f64(),
        write_error: if let FinalWriteState::Refused(error) = write { Some(error) } else { None },
        role_error,
    }));
    Ok(())
}

/// Checks the invariants on each of `nodes`, and records what this and any earlier check have found.
async fn record_broken_invariants<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    nodes: &[usize],
    origin: Instant,
) {
    let LoadGenerator { driver, context, .. } = generator;
    if !driver.has_invariants() {
        return;
    }
    let mut is_complete = !nodes.is_empty();
    for &node in nodes {
        let check = async |connection: &mut D::Connection| driver.check_invariants(connection, node).await;
        if let Err(error) = with_connection(generator, node, D::SETUP_TIMEOUT, check).await {
            context.recorder.note_inconclusive(format!("The data's invariants could not be checked: {error:#}."));
            is_complete = false;
        }
    }
    let violations = driver.invariant_violations(origin);
    if is_complete || violations.count > 0 {
        context.recorder.record(ServiceEventRecord::Violations(violations));
    }
}

fn target_record<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    target: FinalTargetObservation,
) -> FinalNodeRecord {
    let (status, detail) = match target.read {
        Some(_) => (FinalNodeStatus::Answered, None),
        None if target.has_taken_write => (FinalNodeStatus::Unreadable, target.error),
        None => (FinalNodeStatus::Unresponsive, target.error),
    };
    let (data, read_s) = target.read.unzip();
    FinalNodeRecord {
        node: generator.pools[target.node].name.to_string(),
        status,
        is_target: true,
        may_hold_data: true,
        down_s: None,
        read_s,
        data: data.unwrap_or(NodeWorkloadData::None),
        detail,
    }
}

/// Describes a node that is down, unless it is no target and has merely done its work.
fn down_record<D: WorkloadProtocolDriver>(
    generator: &LoadGenerator<D>,
    node: usize,
    state: &NodeEndState,
) -> Option<FinalNodeRecord> {
    let NodeEndState::Down { cause, since_s } = state else { return None };
    let is_target = generator.context.keys.address.is_none() && generator.targets.contains(&node);
    let (status, detail) = match *cause {
        NodeDownCause::Killed => (FinalNodeStatus::Killed, None),
        NodeDownCause::Left => (FinalNodeStatus::Left, None),
        NodeDownCause::Exited { status: 0, .. } if !is_target => return None,
        NodeDownCause::Exited { status, is_excused } => {
            let detail = format!("it ended by itself with {}, and nothing restarts it", describe_status(status));
            let status =
                if is_target && !is_excused { FinalNodeStatus::Unresponsive } else { FinalNodeStatus::Crashed };
            (status, Some(detail))
        }
    };
    Some(FinalNodeRecord {
        node: generator.context.node_name(node).into(),
        status,
        is_target,
        may_hold_data: status != FinalNodeStatus::Left && (is_target || !generator.driver.is_coordinator(node)),
        down_s: Some(*since_s),
        read_s: None,
        data: NodeWorkloadData::None,
        detail,
    })
}
