//! The life of a node: set-up, start, readiness, end and restart.

use super::context::{RunContext, RunContextRef, RunPhase};
use super::log_tail::LogTail;
use crate::file::ExperimentVariant;
use crate::remote::{MachineRole, RemoteAgentRequest};
use crate::sensors;
use anyhow::{Context, Result, anyhow, bail};
use node::protocol::{NodeAgentEvent, NodeAgentRequest, NodeAgentResponse, NodeJob};
use node::{NodeAgentClient, describe_status};
use regex::Regex;
use results::service::ExperimentRecord;
use serde::{Deserialize, Serialize};
use spec::values::duration_or_millis;
use spec::{NodeGroup, RestartPolicy};
use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const PROBE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeState {
    pub is_running: bool,
    pub is_ready: bool,
    /// It has started or joined, and has not left.
    pub is_member: bool,
    /// How often it has been started.
    pub generation: u64,
    /// How many faults hold it paused.
    pub pause_count: u32,
    /// When it last left, in seconds.
    pub left_at_s: f64,
    /// How it last ended, as a shell would say.
    pub exit_status: i32,
    pub was_ended_by_fault: bool,
    /// When it was last started, if that was not at the beginning.
    #[serde(skip)]
    pub restarted_at: Option<tokio::time::Instant>,
    /// In a row.
    pub failed_starts: u32,
    /// Its policy is about to start it.
    pub will_restart: bool,
    /// A fault has started it with what is meant to be wrong.
    pub may_fail_to_start: bool,
    /// The life that something else last began while a fault was keeping it down, and when, in seconds.
    pub unexpected_restart: Option<(u64, f64)>,
    is_set_up: bool,
    /// A fault is ending it, and says whether the restart policy may then bring it back.
    terminating: Option<bool>,
    has_logged_ready: bool,
}

impl NodeState {
    pub fn is_terminating(&self) -> bool {
        self.terminating.is_some()
    }
}

pub struct NodeHandle {
    pub name: Arc<str>,
    pub host: NodeAgentClient,
    pub state: watch::Sender<NodeState>,
    /// Those that a node has in its own networks, if it was there already.
    pub addresses: RefCell<Vec<ipnet::IpNet>>,
    log_tail: RefCell<LogTail>,
}

impl NodeHandle {
    pub fn new(name: &str, host: NodeAgentClient) -> Self {
        let (state, addresses, log_tail) = Default::default();
        Self { name: name.into(), host, state, addresses, log_tail }
    }

    pub fn current_state(&self) -> NodeState {
        *self.state.borrow()
    }

    pub async fn wait_for_state(&self, holds: impl FnMut(&NodeState) -> bool) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.state.subscribe().wait_for(holds).await;
    }

    /// A message about the node, followed by the end of its log.
    pub fn message_with_log(&self, message: &str) -> String {
        format!("{} {message}; {}", self.name, self.log_tail.borrow().format_tail())
    }

    pub fn notes(&self) -> impl Iterator<Item = String> + use<> {
        self.log_tail.borrow().notes(&self.name)
    }
}

impl RunContext {
    pub(super) fn group_of(&self, node: usize) -> &NodeGroup {
        &self.variant.experiment.nodes[&self.variant.layout.hosts[node].group]
    }

    pub(super) fn handle_node_event(&'static self, index: usize, event: NodeAgentEvent) {
        match event {
            NodeAgentEvent::Log(text) => self.handle_log(index, &text),
            NodeAgentEvent::Exited(status) => self.handle_exit(index, status),
            NodeAgentEvent::Restarted { was_kept_down } => {
                self.spawn(self.handle_external_restart(index, was_kept_down))
            }
            NodeAgentEvent::Reply(..) => {}
        }
    }

    fn handle_log(&self, index: usize, text: &str) {
        let (node, time_s, mut records) = (&self.nodes[index], self.uptime_s(), Vec::new());
        for line in text.lines() {
            self.notify_log_watchers(index, line);
            if node.log_tail.borrow_mut().push(line) {
                records.push(ExperimentRecord::Log { time_s, node: node.name.clone(), line: line.into() });
            }
        }
        self.recorder.record_all(records);
    }

    fn handle_exit(&'static self, index: usize, status: i32) {
        let (node, group) = (&self.nodes[index], self.group_of(index));
        let (before, was_ended_by_fault) = (node.current_state(), node.current_state().terminating.is_some());
        node.state.send_replace(NodeState {
            is_running: false,
            is_ready: false,
            pause_count: 0,
            exit_status: status,
            was_ended_by_fault,
            terminating: None,
            ..before
        });
        sensors::record_node_state(self, index);
        let restarts = before.terminating.unwrap_or(true)
            && (group.restart == RestartPolicy::Always || (group.restart == RestartPolicy::OnFailure && status != 0));
        let is_managers_turn = before.terminating.unwrap_or(true) && status != 0 && self.is_restarted_by_manager(index);
        node.state.send_modify(|state| state.will_restart = restarts || is_managers_turn);
        self.workload_control.set_is_up(index, false);
        if before.terminating.is_none() && *self.phase.borrow() > RunPhase::Starting {
            self.count_failed_start(index, before, status);
            node.log_tail.borrow_mut().exits.push((self.measured_s(), status));
            self.announce(format!("{} ended by itself with {}", node.name, describe_status(status)));
        }
        let could_not_run = before.generation == 1 && matches!(status, 126 | 127);
        if restarts {
            self.spawn(async move {
                sleep(duration_or_millis(group.restart_delay, 500)).await;
                // A fault may have started it, or have made it leave.
                if node.current_state().generation == before.generation && node.current_state().is_member {
                    self.start_node(index).await
                } else {
                    Ok(())
                }
            });
        } else if before.terminating.is_none()
            && status != 0
            && !(is_managers_turn && *self.phase.borrow() == RunPhase::Starting)
            && (self.firing_count.get() == 0 || could_not_run)
        {
            // Whatever was measured from here on would be of another experiment than the one that was asked for.
            let when = match (before.is_ready, self.firing_count.get()) {
                (false, _) => "before it was ready",
                (true, 0) => "before any fault",
                (true, _) => "as its command could not be run",
            };
            let reason = node.message_with_log(&format!("ended with {} {when}", describe_status(status)));
            match &self.role {
                MachineRole::Agent(agent) if !could_not_run && *self.phase.borrow() > RunPhase::Starting => {
                    agent.report_early_exit(self, reason)
                }
                _ => self.spawn(async move { Err(anyhow!(reason)) }),
            }
        }
    }

    /// Does not wait until it is ready.
    pub async fn start_node(&'static self, index: usize) -> Result<()> {
        let (node, group) = (&self.nodes[index], self.group_of(index));
        node.state.send_modify(|state| {
            (state.is_member, state.generation, state.was_ended_by_fault) = (true, state.generation + 1, false);
            state.restarted_at = (*self.phase.borrow() > RunPhase::Starting).then(tokio::time::Instant::now);
            state.will_restart = true;
        });
        for command in group.setup.iter().filter(|_| !node.current_state().is_set_up) {
            let done = node.host.spawn_job(NodeJob::LoggedShell(command.clone())).wait().await;
            done.or_else(|error| bail!(node.message_with_log(&format!("could not be set up: {error}"))))?;
        }
        let ExperimentVariant { experiment, layout, .. } = &self.variant;
        if !node.current_state().is_set_up
            && crate::faults::node_features(&experiment.faults, layout, index).disk.is_some_and(|disk| disk.loses_power)
        {
            // A machine was set up long before it loses power.
            node.host
                .spawn_job(NodeJob::Sync)
                .wait()
                .await
                .with_context(|| format!("cannot sync the disk of {}", node.name))?;
        }
        node.state
            .send_modify(|state| (state.is_set_up, state.is_running, state.has_logged_ready) = (true, true, false));
        if let Some(pattern) =
            group.ready.as_ref().and_then(|ready| ready.log.as_ref()).map(|pattern| Regex::new(pattern)).transpose()?
        {
            self.watch_logs(move |other, line| {
                let matches = other == index && pattern.is_match(line);
                !node.state.send_if_modified(|state| {
                    state.has_logged_ready |= matches;
                    matches
                })
            });
        }
        let started = node.host.request(NodeAgentRequest::Start(group.command.clone())).await;
        node.state.send_modify(|state| state.is_running &= started.is_ok());
        if let NodeAgentResponse::Addresses(addresses) =
            started.with_context(|| format!("cannot start {}", node.name))?
        {
            self.update_routes(index, addresses).await?;
        }
        sensors::record_node_state(self, index);
        let generation = node.current_state().generation;
        self.spawn(async move {
            tokio::select! {
                biased;
                () = node.wait_for_state(|state| !state.is_running || state.generation != generation) => {}
                () = self.probe_readiness(index) => {
                    node.state.send_modify(|state| state.is_ready = true);
                    self.workload_control.set_member(index, true);
                    self.workload_control.set_is_up(index, true);
                }
            }
            Ok(())
        });
        Ok(())
    }

    /// Ends when the node is ready.
    async fn probe_readiness(&self, index: usize) {
        let (node, Some(ready)) = (&self.nodes[index], &self.group_of(index).ready) else { return };
        node.wait_for_state(|state| ready.log.is_none() || state.has_logged_ready).await;
        let by_port =
            ready.port.map(|port| NodeJob::AwaitPort((self.variant.layout.hosts[index].address, port).into()));
        for job in by_port.into_iter().chain(ready.command.clone().map(NodeJob::Shell)) {
            // A command may hang on a server that is half started.
            while !matches!(timeout(Duration::from_secs(10), node.host.spawn_job(job.clone()).wait()).await, Ok(Ok(_)))
            {
                sleep(PROBE_INTERVAL).await;
            }
        }
    }

    /// Fails if the node, which has been started, ends for good or takes too long.
    async fn wait_for_ready(&self, index: usize) -> Result<()> {
        let (node, group) = (&self.nodes[index], self.group_of(index));
        let Some(ready) = &group.ready else { return Ok(()) };
        let limit = duration_or_millis(ready.timeout, 30_000);
        let comes_back = group.restart != RestartPolicy::Never || self.is_restarted_by_manager(index);
        if timeout(limit, node.wait_for_state(|state| state.is_ready || !(state.is_running || comes_back)))
            .await
            .is_ok()
        {
            let NodeState { is_ready, exit_status: status, .. } = node.current_state();
            return if is_ready {
                Ok(())
            } else {
                bail!(node.message_with_log(&format!("ended with {} before it was ready", describe_status(status))))
            };
        }
        let mut why = String::new();
        if let Some(port) = ready.port {
            let local = node.host.spawn_job(NodeJob::AwaitPort((std::net::Ipv4Addr::LOCALHOST, port).into())).wait();
            let own =
                node.host.spawn_job(NodeJob::AwaitPort((self.variant.layout.hosts[index].address, port).into())).wait();
            why = match tokio::join!(timeout(4 * PROBE_INTERVAL, local), timeout(4 * PROBE_INTERVAL, own)) {
                (_, Ok(_)) => why,
                (Ok(_), _) => {
                    format!(": it listens on port {port} of its loopback only, and has to on $NODE_IP or 0.0.0.0")
                }
                _ => format!(": nothing listens on port {port}"),
            };
        }
        if let Some(command) = ready.command.clone().filter(|_| why.is_empty())
            && let Ok(Err(error)) =
                timeout(Duration::from_secs(2), node.host.spawn_job(NodeJob::Shell(command)).wait()).await
        {
            why = format!(": its ready command gives {error}");
        }
        bail!(node.message_with_log(&format!("was not ready within {limit:?}{why}")))
    }

    pub async fn signal_node(&self, index: usize, signal: i32) -> Result<String> {
        let count = self.nodes[index].host.request(NodeAgentRequest::Signal(signal)).await?.text();
        Ok(format!("{count} process{}", if count == "1" { "" } else { "es" }))
    }

    /// A fault is about to end the node, so no other is to pick it.
    pub fn mark_terminating(&self, index: usize, may_restart: bool) {
        self.nodes[index].state.send_modify(|state| state.terminating = Some(may_restart));
        self.workload_control.set_is_up(index, false);
    }

    /// Kills a node, if it has not ended within `grace` after `SIGTERM`. Says what became of it.
    pub async fn terminate_node(&self, index: usize, grace: Option<Duration>, may_restart: bool) -> Result<String> {
        let (node, generation) = (&self.nodes[index], self.nodes[index].current_state().generation);
        self.mark_terminating(index, may_restart);
        if !may_restart && self.variant.layout.hosts[index].external.is_some() {
            node.host.request(NodeAgentRequest::KeepDown).await?;
        }
        let has_ended = || node.wait_for_state(|state| !state.is_running || state.generation != generation);
        if let Some(grace) = grace {
            let processes = self.signal_node(index, libc::SIGTERM).await?;
            // One that is paused would not get it. It may be gone already.
            let _ = self.signal_node(index, libc::SIGCONT).await;
            if timeout(grace, has_ended()).await.is_ok() {
                return Ok(format!(
                    "{processes} got SIGTERM, and it ended with {}",
                    describe_status(node.current_state().exit_status)
                ));
            }
        }
        let processes = self.signal_node(index, libc::SIGKILL).await?;
        has_ended().await;
        Ok(format!("{processes} killed{}", grace.map(|grace| format!(", {grace:?} after SIGTERM")).unwrap_or_default()))
    }

    /// Takes a node that has ended out of the service, with all that it has stored.
    pub async fn decommission_node(&self, index: usize) -> Result<()> {
        let node = &self.nodes[index];
        node.state.send_modify(|state| {
            (state.is_member, state.is_set_up, state.left_at_s) = (false, false, self.measured_s())
        });
        node.host.request(NodeAgentRequest::Wipe).await.map(drop)
    }

    /// When the workload has stored its data.
    pub async fn run_before_run_commands(&self) -> Result<()> {
        let run = async |index: usize| {
            let node = &self.nodes[index];
            for command in self.group_of(index).before_run.iter().filter(|_| node.current_state().is_running) {
                let done = node.host.spawn_job(NodeJob::LoggedShell(command.clone())).wait().await;
                done.or_else(|error| bail!(node.message_with_log(&format!("failed in before_run with {error}"))))?;
            }
            Ok(())
        };
        futures_util::future::try_join_all(self.variant.layout.local_nodes().map(&run)).await.map(drop)
    }

    pub async fn start_node_and_wait(self: RunContextRef, index: usize) -> Result<()> {
        self.start_node(index).await?;
        self.wait_for_ready(index).await
    }

    pub(super) async fn start_all_nodes(self: RunContextRef) -> Result<()> {
        let layout = &self.variant.layout;
        let bring_up = |index: usize| async move {
            for other in
                layout.resolve(&self.group_of(index).after).into_iter().filter(|&other| !layout.hosts[other].is_spare)
            {
                // One that has done its work and ended is as good as ready.
                self.nodes[other]
                    .wait_for_state(|state| {
                        state.is_ready || (state.is_set_up && !state.is_running && state.exit_status == 0)
                    })
                    .await;
            }
            match self.agent_for(index) {
                Some((pool, machine)) => pool.request(machine, RemoteAgentRequest::StartNode(index)).await,
                None => self.start_node_and_wait(index).await,
            }
        };
        let first = (0..layout.nodes().len()).filter(|&index| !layout.hosts[index].is_spare);
        futures_util::future::try_join_all(first.map(bring_up)).await.map(drop)
    }
}
