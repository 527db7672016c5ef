//! The steps of a run that surround its measured time: the workloads' start, the user's commands, and the final phase.

use crate::controller::RemoteAgentPool;
use crate::file::ExperimentVariant;
use crate::injection::FaultScheduler;
use crate::nodes::{HostUserCommands, NodeHandle, RunNodeHandles};
use crate::run::NodeProxies;
use crate::wire::RemoteAgentRequest;
use anyhow::{Context, Result};
use faults::ServiceFaultKind;
use futures_util::future::try_join_all;
use results::service::{ServiceEventRecord, VerifyCommandOutcome, VerifyCommandRecord};
use std::os::fd::OwnedFd;
use std::path::Path;
use workload::{NodeDownCause, NodeEndState, WorkloadHandle, WorkloadStartContext, WorkloadStepRequest};

/// The threads of a run's workloads, each with the name that the file gives it.
pub struct RunningWorkloads(Vec<(Option<String>, WorkloadHandle)>);

impl RunningWorkloads {
    /// Starts a thread for each workload, in the `network` namespace of their host. `directory` is the experiment's.
    pub fn start(
        nodes: &RunNodeHandles,
        network: Option<OwnedFd>,
        directory: &Path,
        proxies: &NodeProxies,
    ) -> Result<Self> {
        let run = &nodes.run;
        let Some((network, host)) = network.zip(run.layout().workload_host()) else { return Ok(Self(Vec::new())) };
        let mut handles = Vec::new();
        for workload in run.variant.experiment.workloads() {
            let context = WorkloadStartContext {
                workload: workload.clone(),
                layout: run.layout().clone(),
                host: nodes[host].agent.clone(),
                directory: directory.into(),
                proxy_authority: proxies.authority.clone(),
                seed: run.seed,
                control: run.workload.clone(),
                recorder: run.recorder.clone(),
            };
            handles.push((workload.name().map(String::from), WorkloadHandle::start(context, network.try_clone()?)?));
        }
        Ok(Self(handles))
    }

    /// Has every workload carry out a step, and waits until all are done.
    pub async fn execute(&self, step: WorkloadStepRequest) -> Result<()> {
        let execute = async |(name, handle): &(Option<String>, WorkloadHandle)| {
            let outcome = handle.execute(step.clone()).await;
            match name {
                Some(name) => outcome.with_context(|| format!("workload {name}")),
                None => outcome,
            }
        };
        try_join_all(self.0.iter().map(&execute)).await.map(drop)
    }
}

/// Whether commands can be run on a host: it is the workload's, or its node is running.
fn is_available(nodes: &RunNodeHandles, host: &NodeHandle) -> bool {
    host.index >= nodes.run.variant.node_count() || host.current_state().is_running
}

/// Runs the `before_workload` commands on one host after another, with the workload's host last. Several nodes that
/// created one schema at the same time would collide.
pub async fn run_before_workload(nodes: &RunNodeHandles, pool: Option<&RemoteAgentPool>) -> Result<()> {
    let variant = &nodes.run.variant;
    for host in nodes.iter().filter(|host| is_available(nodes, host)) {
        let commands = HostUserCommands::of(variant, host.index);
        match pool.and_then(|pool| pool.agent_of(host.index, &variant.layout)) {
            _ if commands.before_workload.is_empty() => {}
            Some(agent) => agent.request(RemoteAgentRequest::RunBeforeWorkload(host.index)).await?,
            None => commands.run_before_workload(host).await?,
        }
    }
    Ok(())
}

/// Whether the service can rightly have data before the workload begins. Otherwise its nodes start empty, and whatever
/// the workload has not written was invented, even if it is there from the start.
pub fn may_have_initial_data(variant: &ExperimentVariant) -> bool {
    let has_commands = |host| !HostUserCommands::of(variant, host).before_workload.is_empty();
    let mut groups = variant.experiment.nodes.values();
    groups.any(|group| group.is_external() || !group.setup.is_empty() || !group.before_run.is_empty())
        || (0..variant.layout.hosts.len()).any(has_commands)
}

/// Runs the `verify` commands on every host that is available, and records how they have ended.
pub async fn run_verify(nodes: &RunNodeHandles, pool: Option<&RemoteAgentPool>) -> Result<()> {
    let run = &nodes.run;
    let layout = run.layout();
    let verify = async |host: &NodeHandle| {
        let commands = HostUserCommands::of(&run.variant, host.index);
        if commands.verify.is_empty() {
            return Ok(Vec::new());
        }
        if !is_available(nodes, host) {
            let place = &layout.hosts[host.index];
            let mut group = nodes.iter().filter(|other| layout.hosts[other.index].group == place.group);
            // The group's first node reports it if the commands have run on none.
            let is_unchecked = place.number_in_group == 1 && !group.any(|other| is_available(nodes, other));
            return Ok(Vec::from_iter(is_unchecked.then(|| VerifyCommandRecord {
                node: place.group.clone(),
                outcome: VerifyCommandOutcome::Unfinished,
                ending: "no node of that group is running".into(),
                output: String::new(),
            })));
        }
        match pool.and_then(|pool| pool.agent_of(host.index, layout)) {
            Some(agent) => agent.request(RemoteAgentRequest::RunVerify(host.index)).await,
            None => Ok(commands.run_verify(host).await),
        }
    };
    let records = try_join_all(nodes.iter().map(&verify)).await?;
    run.recorder.record_all(records.into_iter().flatten().map(ServiceEventRecord::Verification).collect());
    Ok(())
}

/// Finds the state of each node, once the faults are lifted and the restarts are over.
pub async fn node_end_states(scheduler: &FaultScheduler) -> Result<Vec<NodeEndState>> {
    let run = scheduler.run();
    let hits = run.recorder.query("SELECT DISTINCT node, kind FROM faults WHERE applied").await?;
    let faults = scheduler.registry.all();
    let end_state = |node: &NodeHandle| {
        let state = node.current_state();
        let was_hit_by = |test: fn(&ServiceFaultKind) -> bool| {
            let rows = || (0..hits.rows.len()).filter(|&row| hits.text(row, "node") == Some(&*node.name));
            let mut kinds = faults.iter().map(|entry| &entry.fault.kind).filter(|kind| test(kind));
            kinds.any(|kind| rows().any(|row| hits.text(row, "kind") == Some(kind.name())))
        };
        let cause = if state.generation == 0 {
            return NodeEndState::NeverStarted;
        } else if !state.is_member {
            NodeDownCause::Left
        } else if state.is_running || state.will_restart {
            return NodeEndState::Running;
        } else if state.was_ended_by_fault || was_hit_by(|kind| matches!(kind, ServiceFaultKind::Oom(_))) {
            NodeDownCause::Killed
        } else {
            NodeDownCause::Exited { status: state.exit_status, is_excused: was_hit_by(may_crash_correct_node) }
        };
        NodeEndState::Down { cause, since_s: state.ended_at_s }
    };
    Ok(scheduler.injector.nodes[..run.variant.node_count()].iter().map(end_state).collect())
}

/// Whether a correct program may end by itself under this kind of fault. It may not under faults of the network and
/// the clock, nor after it has been paused or started again.
fn may_crash_correct_node(kind: &ServiceFaultKind) -> bool {
    use ServiceFaultKind::{Churn, Join, Kill, Leave, Pause, PowerLoss, Restart, Stop};
    let requirements = kind.requirements();
    let acts_from_outside = requirements.links.is_some() || requirements.proxy.is_some() || requirements.skews_clock;
    let only_interrupts =
        matches!(kind, Pause(_) | Kill(_) | Stop(_) | Restart(_) | PowerLoss(_) | Leave(_) | Join(_) | Churn(_));
    !acts_from_outside && !only_interrupts
}
