//! The controller's view of one remote agent. The states of the agent's nodes are mirrored on the controller, so that
//! the rest of the run sees local and remote nodes alike.

use crate::nodes::{NodeExitBeforeAnyFault, NodeLifecycleState, RunNodeHandles};
use crate::run::{ExperimentRunContext, ServiceRunPhase};
use crate::wire::{
    AgentChannelTrafficStats, AgentClockReading, AgentToControllerMessage, ControllerMessage, RemoteAgentChannel,
    RemoteAgentRequest,
};
use anyhow::{Result, anyhow};
use results::service::{RemoteHostRecord, ServiceEventRecord, ServiceFaultRecord};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::cell::{Cell, OnceCell, RefCell};
use std::os::unix::net::UnixStream;
use std::time::Duration;
use tokio::sync::{oneshot, watch};

/// How many times a remote clock is read. The reading with the shortest round trip counts.
const CLOCK_SAMPLES: usize = 8;

/// The connection to a remote agent that has been started, with what is known of its machine.
pub struct RemoteAgentConnection {
    /// The machine's number, from 1.
    pub machine: usize,
    pub name: String,
    pub socket: UnixStream,
    pub cores: f64,
    /// The machine's available memory, in bytes.
    pub memory: u64,
}

/// How far a remote machine's clocks are ahead of the controller's.
#[derive(Clone, Copy, Default)]
pub struct AgentClockOffset {
    pub uptime_s: f64,
    wall_clock_s: f64,
    /// The most by which either offset can be wrong.
    pub uncertainty_s: f64,
}

/// Sends the controller's requests to one remote agent, and records what the agent reports.
pub struct RemoteAgentHandle {
    pub name: String,
    machine: usize,
    cores: f64,
    memory: u64,
    /// The real one-way delay from the controller to the agent.
    delay: Duration,
    pub channel: RemoteAgentChannel,
    next_request_id: Cell<u64>,
    pending_replies: RefCell<FxHashMap<u64, oneshot::Sender<Result<Value, String>>>>,
    /// The offset of the agent's clocks at the start of the run.
    pub clock_offset: Cell<Option<AgentClockOffset>>,
    /// How much the agent's clock has gained by the end of the run.
    clock_drift_s: Cell<Option<f64>>,
    traffic_before_measurement: OnceCell<AgentChannelTrafficStats>,
    traffic_after_measurement: OnceCell<AgentChannelTrafficStats>,
    /// The run's id for each of the agent's own firings, by the agent's id.
    firing_ids: RefCell<FxHashMap<u64, u64>>,
    /// Why the run cannot go on, if the agent has reported that.
    pub failure: Cell<Option<String>>,
    /// When the agent was last heard, in seconds of measured time, if it is lost.
    pub lost_at_s: watch::Sender<Option<f64>>,
}

impl RemoteAgentHandle {
    pub fn new(connection: RemoteAgentConnection, delay: Duration, heartbeat_timeout: Duration) -> Self {
        let RemoteAgentConnection { machine, name, socket, cores, memory } = connection;
        Self {
            name,
            machine,
            cores,
            memory,
            delay,
            channel: RemoteAgentChannel::new(socket, heartbeat_timeout),
            next_request_id: Cell::new(0),
            pending_replies: RefCell::default(),
            clock_offset: Cell::new(None),
            clock_drift_s: Cell::new(None),
            traffic_before_measurement: OnceCell::new(),
            traffic_after_measurement: OnceCell::new(),
            firing_ids: RefCell::default(),
            failure: Cell::new(None),
            lost_at_s: watch::Sender::new(None),
        }
    }

    /// Sends a request, and waits for its reply. If the agent is lost this never returns, but the run then ends.
    pub async fn request<T: DeserializeOwned>(&self, request: RemoteAgentRequest) -> Result<T> {
        let id = self.next_request_id.get();
        self.next_request_id.set(id + 1);
        let (sender, reply) = oneshot::channel();
        self.pending_replies.borrow_mut().insert(id, sender);
        self.channel.send(&ControllerMessage::Request(id, request));
        let value = reply.await?.map_err(|reason| anyhow!("on {}: {reason}", self.name))?;
        Ok(serde_json::from_value(value)?)
    }

    /// Awaits `work`, or returns `None` if the agent is lost first.
    pub async fn unless_lost<T>(&self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let mut lost_at_s = self.lost_at_s.subscribe();
        tokio::select! {
            biased;
            _ = lost_at_s.wait_for(Option::is_some) => Ok(None),
            outcome = work => outcome.map(Some),
        }
    }

    /// Measures the offset of the agent's clocks, as NTP does: a reading counts as made halfway through its round
    /// trip.
    pub async fn measure_clock_offset(&self, run: &ExperimentRunContext) -> Result<AgentClockOffset> {
        let mut best = AgentClockOffset { uncertainty_s: f64::MAX, ..AgentClockOffset::default() };
        for _ in 0..CLOCK_SAMPLES {
            let sent = AgentClockReading::now(run);
            let remote: AgentClockReading = self.request(RemoteAgentRequest::ReadClock).await?;
            let one_way_s = (run.clock.uptime_s() - sent.uptime_s) / 2.0;
            if one_way_s < best.uncertainty_s {
                best = AgentClockOffset {
                    uptime_s: remote.uptime_s - sent.uptime_s - one_way_s,
                    wall_clock_s: remote.unix_time_s - sent.unix_time_s - one_way_s,
                    uncertainty_s: one_way_s,
                };
            }
        }
        Ok(best)
    }

    /// Acts on one batch of the agent's reports. Early exits are returned, since judging them takes all agents.
    pub fn handle_reports(
        &self,
        nodes: &RunNodeHandles,
        reports: Vec<AgentToControllerMessage>,
    ) -> Vec<NodeExitBeforeAnyFault> {
        let run = &nodes.run;
        let ahead_s = self.clock_offset.get().map_or(0.0, |offset| offset.uptime_s);
        let mut records = Vec::new();
        let mut early_exits = Vec::new();
        for report in reports {
            match report {
                AgentToControllerMessage::Reply(id, reply) => {
                    if let Some(requester) = self.pending_replies.borrow_mut().remove(&id) {
                        // The requester may have stopped waiting.
                        let _ = requester.send(reply);
                    }
                }
                AgentToControllerMessage::NodeState(node, state) => mirror_node_state(nodes, node, state),
                AgentToControllerMessage::Sample(uptime_s, node, sensor, value) => {
                    records.push(ServiceEventRecord::Sample {
                        time_s: uptime_s - ahead_s,
                        node: nodes[node].name.clone(),
                        sensor: sensor.into(),
                        value,
                    })
                }
                AgentToControllerMessage::Log(uptime_s, node, line) => {
                    let node = nodes[node].name.clone();
                    records.push(ServiceEventRecord::Log { time_s: uptime_s - ahead_s, node, line });
                }
                AgentToControllerMessage::MatchedLogLine(node, line) => nodes.notify_log_watchers(node, &line),
                AgentToControllerMessage::FaultRow(row) => {
                    records.push(ServiceEventRecord::Fault(self.adopt_fault_row(run, *row)))
                }
                AgentToControllerMessage::Note { text, effect } => {
                    records.push(ServiceEventRecord::Note { text, effect })
                }
                AgentToControllerMessage::Announcement(line) => run.relay_announcement(line),
                AgentToControllerMessage::EarlyExit { time_s, message } => {
                    early_exits
                        .push(NodeExitBeforeAnyFault { time_s, message: format!("on {}: {message}", self.name) });
                }
                AgentToControllerMessage::Failed(reason) => {
                    let message = format!("on {}: {reason}", self.name);
                    self.failure.set(Some(message.clone()));
                    run.fail(anyhow!(message));
                }
            }
        }
        run.recorder.record_all(records);
        early_exits
    }

    /// Gives the row of a fault that the agent has fired an id of the whole run, and says where it was fired.
    fn adopt_fault_row(&self, run: &ExperimentRunContext, row: ServiceFaultRecord) -> ServiceFaultRecord {
        let id = *self.firing_ids.borrow_mut().entry(row.id).or_insert_with(|| run.firings.next_id());
        let evidence = row.evidence.map(|evidence| format!("{evidence}; fired on {}", self.name));
        ServiceFaultRecord { id, evidence, ..row }
    }

    /// Fetches the samples and logs that the agent has kept, and measures how far its clock has drifted.
    pub async fn fetch_results(&self, run: &ExperimentRunContext) -> Result<()> {
        while self.request::<bool>(RemoteAgentRequest::FetchSpooled).await? {}
        let last = self.measure_clock_offset(run).await?;
        self.clock_drift_s.set(self.clock_offset.get().map(|first| last.uptime_s - first.uptime_s));
        Ok(())
    }

    /// Remembers the channel's traffic as the run enters a phase, to find the traffic during the measured time.
    pub fn snapshot_traffic(&self, phase: ServiceRunPhase) {
        let snapshot = if phase > ServiceRunPhase::Measuring {
            &self.traffic_after_measurement
        } else {
            &self.traffic_before_measurement
        };
        snapshot.get_or_init(|| self.channel.traffic.get());
    }

    /// Lists the nodes on the agent's machine.
    pub fn node_names(&self, run: &ExperimentRunContext) -> String {
        let nodes = run.layout().nodes().iter().filter(|node| node.machine == self.machine);
        nodes.map(|node| &*node.name).collect::<Vec<_>>().join(", ")
    }

    /// Records the agent's machine in the results.
    pub fn record_machine(&self, run: &ExperimentRunContext) {
        let millis = |seconds: f64| 1e3 * seconds;
        let offset = self.clock_offset.get();
        let traffic = self.traffic_before_measurement.get().zip(self.traffic_after_measurement.get());
        run.recorder.record(ServiceEventRecord::RemoteHost(RemoteHostRecord {
            name: self.name.clone(),
            nodes: self.node_names(run),
            cores: self.cores,
            memory: self.memory,
            delay_ms: millis(self.delay.as_secs_f64()),
            clock_offset_ms: offset.map(|offset| millis(offset.wall_clock_s)),
            clock_error_ms: offset.map(|offset| millis(offset.uncertainty_s)),
            clock_drift_ms: self.clock_drift_s.get().map(millis),
            control_messages: traffic.map(|(before, after)| after.messages - before.messages),
            control_bytes: traffic.map(|(before, after)| after.bytes - before.bytes),
            total_bytes: self.channel.traffic.get().bytes,
            lost_s: *self.lost_at_s.borrow(),
        }));
    }
}

/// Takes over the state of a remote node, and tells the workload whether to use the node.
fn mirror_node_state(nodes: &RunNodeHandles, node: usize, state: NodeLifecycleState) {
    let workload = &nodes.run.workload;
    let was_ready = nodes[node].state.send_replace(state).is_ready;
    // A node that joins gets operations only once it is ready.
    if !state.is_member || (state.is_ready && !was_ready) {
        workload.set_member(node, state.is_member);
    }
    workload.set_is_up(node, state.is_ready && !state.is_terminating());
}
