//! Starts and ends the nodes of a run, and reacts to what their agents report.

use super::handle::{FaultLapse, NodeHandle, NodeLifecycleState, PendingNodeKill, UnexpectedRestart};
use super::log_cap::KeptLogLine;
use super::{external, log_readers, readiness, restart_check, samples};
use crate::run::ExperimentRunContext;
use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use node::protocol::{NodeAgentEvent, NodeAgentJob};
use node::{NodeAgentClient, describe_status};
use regex::Regex;
use results::service::ServiceEventRecord;
use spec::RestartPolicy;
use spec::values::duration_or_millis;
use std::cell::RefCell;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

/// The statuses with which a shell ends if it cannot execute a command, or cannot find it.
const COMMAND_NOT_RUN: [i32; 2] = [126, 127];
/// How long an agent may take to report the exit of a node whose processes are gone.
const MAX_EXIT_REPORT_DELAY: Duration = Duration::from_secs(2);

/// A callback that is shown each line of each node's log, until it returns false.
type LogWatcher = Box<dyn FnMut(&NodeHandle, &str) -> bool>;

/// The failure of a remote agent's node before any fault that the agent knows of. The controller decides whether a
/// fault on another machine came first.
pub struct NodeExitBeforeAnyFault {
    /// When the node ended, in seconds of measured time.
    pub time_s: f64,
    pub message: String,
}

/// All hosts of a run, by their index in the layout. Its methods act on the nodes on this machine.
pub struct RunNodeHandles {
    pub run: Rc<ExperimentRunContext>,
    handles: Vec<NodeHandle>,
    log_watchers: RefCell<Vec<LogWatcher>>,
    /// Where a remote agent sends early exits. Elsewhere they end the run at once.
    early_exits: Option<mpsc::UnboundedSender<NodeExitBeforeAnyFault>>,
}

fn log_record(node: &NodeHandle, KeptLogLine { time_s, text }: KeptLogLine) -> ServiceEventRecord {
    ServiceEventRecord::Log { time_s, node: node.name.clone(), line: text }
}

impl Deref for RunNodeHandles {
    type Target = [NodeHandle];

    fn deref(&self) -> &[NodeHandle] {
        &self.handles
    }
}

impl RunNodeHandles {
    /// Takes the client of each host's node agent, in the order of the layout.
    pub fn new(
        run: Rc<ExperimentRunContext>,
        agents: Vec<NodeAgentClient>,
        early_exits: Option<mpsc::UnboundedSender<NodeExitBeforeAnyFault>>,
    ) -> Self {
        let hosts = run.layout().hosts.iter().zip(agents).enumerate();
        let handles = hosts
            .map(|(index, (host, agent))| NodeHandle::new(index, &host.name, agent, run.layout().hosts.len()))
            .collect();
        Self { run, handles, log_watchers: RefCell::default(), early_exits }
    }

    /// Shows `watcher` each later line of each node's log, until it returns false.
    pub fn watch_logs(&self, watcher: impl FnMut(&NodeHandle, &str) -> bool + 'static) {
        self.log_watchers.borrow_mut().push(Box::new(watcher));
    }

    /// Shows a line of a node's log to all watchers.
    pub fn notify_log_watchers(&self, index: usize, line: &str) {
        self.log_watchers.borrow_mut().retain_mut(|watcher| watcher(&self[index], line));
    }

    /// Leaves notes in the results about nodes that have ended by themselves or logged too much.
    pub fn record_notes(&self) {
        self.record_log_ends();
        for note in self.iter().flat_map(|node| node.log_tail.borrow().notes(&node.name)) {
            self.run.recorder.note(note);
        }
    }

    /// Records the end of each log that has outgrown its cap, and says what is missing.
    fn record_log_ends(&self) {
        for node in self.iter() {
            let mut cap = node.log_cap.borrow_mut();
            self.run.recorder.record_all(cap.take_tail().into_iter().map(|line| log_record(node, line)).collect());
            if let Some(note) = cap.note(&node.name) {
                self.run.recorder.note(note);
            }
        }
    }

    /// Reacts to an event that a node's agent has reported.
    pub fn handle_event(self: &Rc<Self>, index: usize, event: NodeAgentEvent) {
        match event {
            NodeAgentEvent::Log(text) => self.handle_log(&self[index], &text),
            NodeAgentEvent::Exited(status) => self.handle_exit(index, status),
            NodeAgentEvent::Restarted { was_kept_down } => {
                tokio::task::spawn_local(self.clone().handle_external_restart(index, was_kept_down));
            }
        }
    }

    fn handle_log(&self, node: &NodeHandle, text: &str) {
        let time_s = self.run.clock.uptime_s();
        let mut records = Vec::new();
        let omissions_before = node.log_cap.borrow().omissions;
        for line in text.lines() {
            self.notify_log_watchers(node.index, line);
            node.log_tail.borrow_mut().push(line);
            records.extend(node.log_cap.borrow_mut().admit(time_s, line).map(|kept| log_record(node, kept)));
        }
        self.run.recorder.record_all(records);
        let counts = node.deferred_log_counts.take();
        if !counts.is_empty() {
            samples::record_samples(
                &self.run,
                node,
                counts.iter().map(|(sensor, count)| (sensor.as_str(), Some(*count))),
            );
        }
        let omissions = node.log_cap.borrow().omissions;
        for reason in log_readers::reasons_for_doubt(&self.run.variant, &node.name, omissions_before, omissions) {
            self.run.recorder.note_inconclusive(reason);
        }
    }

    fn handle_exit(self: &Rc<Self>, index: usize, status: i32) {
        let run = &self.run;
        let node = &self[index];
        let before = node.current_state();
        let was_ended_by_fault = before.is_terminating();
        node.state.send_replace(NodeLifecycleState {
            is_running: false,
            is_ready: false,
            pause_count: 0,
            ended_at_s: run.clock.measured_s(),
            exit_status: status,
            was_ended_by_fault,
            termination: None,
            ..before
        });
        samples::record_up_or_down(run, node);

        let may_restart = before.termination.is_none_or(|termination| termination.may_restart);
        let policy_restarts = may_restart
            && match run.variant.group_of(index).restart {
                RestartPolicy::Never => false,
                RestartPolicy::OnFailure => status != 0,
                RestartPolicy::Always => true,
            };
        let manager_restarts = may_restart && status != 0 && readiness::is_restarted_by_manager(&run.variant, index);
        node.state.send_modify(|state| state.will_restart = policy_restarts || manager_restarts);
        run.workload.set_is_up(index, false);
        if !was_ended_by_fault && run.clock.has_measurement_begun() {
            restart_check::count_failed_start(run, node, before, status);
            node.log_tail.borrow_mut().add_exit(run.clock.measured_s(), status);
            run.announce(format!("{} ended by itself with {}", node.name, describe_status(status)));
        }

        let is_manager_retrying_first_start = manager_restarts && !run.clock.has_measurement_begun();
        if policy_restarts {
            run.spawn(self.clone().restart_by_policy(index, before.generation));
        } else if !was_ended_by_fault && status != 0 && !is_manager_retrying_first_start {
            self.fail_if_no_fault_explains_exit(node, before, status);
        }
    }

    /// Ends the run if a node has failed before any fault, or its command could not be run at all. Whatever was
    /// measured from then on would belong to another experiment than the one that was asked for.
    fn fail_if_no_fault_explains_exit(&self, node: &NodeHandle, before: NodeLifecycleState, status: i32) {
        let run = &self.run;
        let could_not_run = before.generation == 1 && COMMAND_NOT_RUN.contains(&status);
        if run.firings.has_any_fired() && !could_not_run {
            return;
        }
        let when = match (before.is_ready, run.firings.has_any_fired()) {
            (false, _) => "before it was ready",
            (true, false) => "before any fault",
            (true, true) => "as its command could not be run",
        };
        let message = node.message_with_log(&format!("ended with {} {when}", describe_status(status)));
        match &self.early_exits {
            Some(early_exits) if !could_not_run && run.clock.has_measurement_begun() => {
                // Sending fails only if the agent has lost its controller, and the run is over.
                let _ = early_exits.send(NodeExitBeforeAnyFault { time_s: run.clock.measured_s(), message });
            }
            _ => run.spawn(async move { Err(anyhow!(message)) }),
        }
    }

    /// Starts a node after its group's `restart_delay`, unless a fault has started it or made it leave by then.
    async fn restart_by_policy(self: Rc<Self>, index: usize, ended_generation: u64) -> Result<()> {
        sleep(duration_or_millis(self.run.variant.group_of(index).restart_delay, 500)).await;
        let _lifecycle = self[index].lifecycle_lock.lock().await;
        let state = self[index].current_state();
        if state.generation == ended_generation && state.is_member {
            self.start(index).await?;
        }
        Ok(())
    }

    /// Takes over an external node that its manager or its owner has started again.
    async fn handle_external_restart(self: Rc<Self>, index: usize, was_kept_down: bool) {
        let node = &self[index];
        let state = node.current_state();
        if state.is_running {
            return;
        }
        if was_kept_down {
            let restart = UnexpectedRestart { generation: state.generation + 1, time_s: self.run.clock.measured_s() };
            node.state.send_modify(|state| state.unexpected_restart = Some(restart));
        }
        self.run.announce(format!("{} was started again", node.name));
        if let Err(error) = self.start(index).await {
            self.run.recorder.note_failure(format!("{error:#}."));
        }
    }

    /// Starts a node, after its `setup` commands if its directory is new. It does not wait until the node is ready.
    pub async fn start(self: &Rc<Self>, index: usize) -> Result<()> {
        let run = &self.run;
        let node = &self[index];
        let group = run.variant.group_of(index);
        node.state.send_modify(|state| {
            state.is_member = true;
            state.generation += 1;
            state.was_ended_by_fault = false;
            state.restarted_at = run.clock.has_measurement_begun().then(Instant::now);
            state.will_restart = true;
        });
        self.set_up_directory(node).await?;
        node.state.send_modify(|state| {
            state.is_set_up = true;
            state.is_running = true;
            state.has_logged_ready = false;
        });
        if let Some(pattern) = group.ready.as_ref().and_then(|ready| ready.log.as_ref()) {
            let pattern = Regex::new(pattern)?;
            self.watch_logs(move |node, line| {
                let is_ready_line = node.index == index && pattern.is_match(line);
                if is_ready_line {
                    node.state.send_modify(|state| state.has_logged_ready = true);
                }
                !is_ready_line
            });
        }
        let started = node.agent.start(group.command.clone()).await;
        node.state.send_modify(|state| state.is_running &= started.is_ok());
        if let Some(start) = started.with_context(|| format!("cannot start {}", node.name))? {
            let start_s = run.clock.measured_s() - start.uptime_s;
            external::update_routes(run, self, node, start.addresses).await?;
            let lapse =
                run.clock.has_measurement_begun().then(|| FaultLapse { start_s, end_s: run.clock.measured_s() });
            node.state.send_modify(|state| state.lapse_after_restart = lapse);
        }
        samples::record_up_or_down(run, node);
        tokio::task::spawn_local(self.clone().mark_when_ready(index, node.current_state().generation));
        Ok(())
    }

    /// Starts a node, and waits until it is ready.
    pub async fn start_and_wait(self: &Rc<Self>, index: usize) -> Result<()> {
        self.start(index).await?;
        readiness::wait_until_ready(&self.run.variant, &self[index]).await
    }

    /// Runs the group's `setup` commands, unless they have run in the node's current directory.
    async fn set_up_directory(&self, node: &NodeHandle) -> Result<()> {
        let variant = &self.run.variant;
        // The state is read anew each time, since two faults can start a node at the same moment.
        let is_set_up = || node.current_state().is_set_up;
        for command in variant.group_of(node.index).setup.iter().filter(|_| !is_set_up()) {
            let outcome = node.agent.spawn_job(NodeAgentJob::LoggedShell(command.clone())).wait().await;
            outcome.map_err(|error| anyhow!(node.message_with_log(&format!("could not be set up: {error}"))))?;
        }
        let disk = || faults::node_features(&variant.experiment.faults, &variant.layout, node.index).disk;
        if !is_set_up() && disk().is_some_and(|disk| disk.loses_power) {
            // A real machine was set up long before it loses power.
            let synced = node.agent.spawn_job(NodeAgentJob::Sync).wait().await;
            synced.with_context(|| format!("cannot sync the disk of {}", node.name))?;
        }
        Ok(())
    }

    /// Probes one generation of a node, and offers the node to the workload once it is ready.
    async fn mark_when_ready(self: Rc<Self>, index: usize, generation: u64) {
        let node = &self[index];
        tokio::select! {
            biased;
            () = node.wait_for_exit(generation) => return,
            () = readiness::probe_until_ready(&self.run.variant, node) => {}
        }
        node.state.send_modify(|state| state.is_ready = true);
        self.run.workload.set_member(index, true);
        self.run.workload.set_is_up(index, true);
    }

    /// Notes that a fault is about to end a node on any machine, so that no other fault picks it.
    pub fn mark_terminating(&self, index: usize, may_restart: bool) {
        self[index].state.send_modify(|state| state.termination = Some(PendingNodeKill { may_restart }));
        self.run.workload.set_is_up(index, false);
    }

    /// Kills a node, after `SIGTERM` and a wait if there is a `grace`. Returns what became of it, as evidence.
    pub async fn terminate(
        self: &Rc<Self>,
        index: usize,
        grace: Option<Duration>,
        may_restart: bool,
    ) -> Result<String> {
        let before = self[index].current_state();
        self.mark_terminating(index, may_restart);
        let outcome = self.signal_and_wait(index, before.generation, grace, may_restart).await;
        let now = self[index].current_state();
        if outcome.is_ok() || now.generation != before.generation {
            return outcome;
        }
        if before.is_running && !now.is_running && self.run.layout().hosts[index].external.is_none() {
            // The node ended by itself just ahead of the signal, so its restart policy has to apply after all.
            self[index].state.send_replace(NodeLifecycleState { termination: None, ..before });
            self.handle_exit(index, now.exit_status);
        } else {
            // The mark must not outlive a failure, or no other fault could hit the node again.
            self[index].state.send_modify(|state| state.termination = None);
            self.run.workload.set_is_up(index, now.is_ready);
        }
        outcome
    }

    async fn signal_and_wait(
        &self,
        index: usize,
        generation: u64,
        grace: Option<Duration>,
        may_restart: bool,
    ) -> Result<String> {
        let node = &self[index];
        if !may_restart && self.run.layout().hosts[index].external.is_some() {
            node.agent.keep_down().await?;
        }
        let processes = if let Some(grace) = grace {
            let processes = node.signal(libc::SIGTERM).await?;
            let evidence = || {
                let status = describe_status(node.current_state().exit_status);
                format!("{processes} got SIGTERM, and it ended with {status}")
            };
            // A paused node would not act on SIGTERM. This fails if the node has ended already, which is the aim.
            let _ = node.signal(libc::SIGCONT).await;
            if timeout(grace, node.wait_for_exit(generation)).await.is_ok() {
                return Ok(evidence());
            }
            let killed = node.signal(libc::SIGKILL).await;
            // A node that ends just as its grace does leaves nothing to kill, and the fault has still ended it.
            if killed.is_err() && timeout(MAX_EXIT_REPORT_DELAY, node.wait_for_exit(generation)).await.is_ok() {
                return Ok(evidence());
            }
            killed?
        } else {
            node.signal(libc::SIGKILL).await?
        };
        node.wait_for_exit(generation).await;
        Ok(match grace {
            Some(grace) => format!("{processes} killed, {grace:?} after SIGTERM"),
            None => format!("{processes} killed"),
        })
    }

    /// Takes a node that has ended out of the service, and deletes all that it has stored.
    pub async fn decommission(&self, index: usize) -> Result<()> {
        self[index].state.send_modify(|state| {
            state.is_member = false;
            state.is_set_up = false;
            state.left_at_s = self.run.clock.measured_s();
        });
        self[index].agent.wipe().await
    }

    /// Runs the `before_run` commands of the running nodes. It is called once the workload has stored its data.
    pub async fn run_before_run_commands(&self) -> Result<()> {
        let run_commands = async |index: usize| {
            let node = &self[index];
            for command in self.run.variant.group_of(index).before_run.iter() {
                if node.current_state().is_running
                    && let Err(error) = node.agent.spawn_job(NodeAgentJob::LoggedShell(command.clone())).wait().await
                {
                    return Err(anyhow!(node.message_with_log(&format!("failed in before_run with {error}"))));
                }
            }
            Ok(())
        };
        try_join_all(self.run.layout().local_nodes().map(&run_commands)).await.map(drop)
    }
}
