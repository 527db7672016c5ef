//! One agent, as the controller has it. Its nodes' states are mirrored, so that the rest of the director sees all alike.

use super::AgentConnection;
use super::channel::{AgentChannel, ChannelTrafficStats};
use super::protocol::{AgentReport, ControllerMessage, RemoteAgentRequest};
use crate::runner::{RunContext, RunContextRef, RunPhase};
use anyhow::{Result, anyhow};
use results::service::{self, ExperimentRecord};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::cell::{Cell, OnceCell, RefCell};
use std::time::{Duration, SystemTime};
use tokio::sync::{oneshot, watch};

/// The quickest of so many readings of a clock counts.
const CLOCK_SAMPLES: usize = 8;

pub struct RemoteAgentHandle {
    pub name: String,
    machine: usize,
    cores: f64,
    memory: u64,
    /// One way.
    delay: Duration,
    pub channel: AgentChannel,
    next_request_id: Cell<u64>,
    pending_replies: RefCell<FxHashMap<u64, oneshot::Sender<Result<Value, String>>>>,
    /// At the start.
    pub clock_offset: Cell<Option<AgentClockOffset>>,
    /// What its clock has gained since then, in seconds.
    clock_drift: Cell<Option<f64>>,
    /// Its traffic when the measured time began, and when that ended.
    traffic_snapshots: [OnceCell<ChannelTrafficStats>; 2],
    /// The run's id for each firing of its own.
    firing_ids: RefCell<FxHashMap<u64, u64>>,
    /// Why the run cannot go on, if it has said so.
    pub failure: Cell<Option<String>>,
    /// When it was last heard, if it is lost.
    pub lost_at_s: watch::Sender<Option<f64>>,
}

/// How far a machine's clocks are ahead of the controller's, in seconds.
#[derive(Clone, Copy, Default)]
pub struct AgentClockOffset {
    pub uptime_s: f64,
    wall_clock_s: f64,
    /// The most by which both can be off.
    pub uncertainty_s: f64,
}

pub fn unix_time_s() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl RemoteAgentHandle {
    pub fn new(
        AgentConnection { machine, name, socket: line, cores, memory }: AgentConnection,
        delay: Duration,
        heartbeat_timeout: Duration,
    ) -> Self {
        let (calls, waiting, reading, drift, traffic, firings, failure, lost_s) = Default::default();
        let line = AgentChannel::new(line, heartbeat_timeout);
        Self {
            name,
            machine,
            cores,
            memory,
            delay,
            channel: line,
            next_request_id: calls,
            pending_replies: waiting,
            clock_offset: reading,
            clock_drift: drift,
            traffic_snapshots: traffic,
            firing_ids: firings,
            failure,
            lost_at_s: lost_s,
        }
    }

    /// Never ends if the machine is lost, as the run is then about to.
    pub async fn request<T: DeserializeOwned>(&self, call: RemoteAgentRequest) -> Result<T> {
        let (number, (sender, reply)) =
            (self.next_request_id.replace(self.next_request_id.get() + 1), oneshot::channel());
        self.pending_replies.borrow_mut().insert(number, sender);
        self.channel.send(&ControllerMessage::Request(number, call));
        Ok(serde_json::from_value(reply.await?.map_err(|reason| anyhow!("on {}: {reason}", self.name))?)?)
    }

    pub async fn measure_clock_offset(&self, context: &RunContext) -> Result<AgentClockOffset> {
        let mut best = AgentClockOffset { uptime_s: 0.0, wall_clock_s: 0.0, uncertainty_s: f64::MAX };
        for _ in 0..CLOCK_SAMPLES {
            let (sent, today) = (context.uptime_s(), unix_time_s());
            let (age, date): (f64, f64) = self.request(RemoteAgentRequest::ReadClock).await?;
            let error = (context.uptime_s() - sent) / 2.0;
            if error < best.uncertainty_s {
                best = AgentClockOffset {
                    uptime_s: age - sent - error,
                    wall_clock_s: date - today - error,
                    uncertainty_s: error,
                };
            }
        }
        Ok(best)
    }

    pub fn handle_reports(&self, context: RunContextRef, entries: Vec<AgentReport>) {
        let (ahead, mut records) = (self.clock_offset.get().map_or(0.0, |reading| reading.uptime_s), Vec::new());
        let name = |node: usize| context.nodes[node].name.clone();
        for entry in entries {
            match entry {
                AgentReport::Reply(number, reply) => {
                    drop(self.pending_replies.borrow_mut().remove(&number).map(|it| it.send(reply)))
                }
                AgentReport::NodeState(node, state) => {
                    let was_ready = context.nodes[node].state.send_replace(state).is_ready;
                    if !state.is_member || (state.is_ready && !was_ready) {
                        context.workload_control.set_member(node, state.is_member);
                    }
                    context.workload_control.set_is_up(node, state.is_ready && !state.is_terminating());
                }
                AgentReport::Sample(time, node, sensor, value) => records.push(ExperimentRecord::Sample {
                    time_s: time - ahead,
                    node: name(node),
                    sensor: sensor.into(),
                    value,
                }),
                AgentReport::Log(time, node, line) => {
                    records.push(ExperimentRecord::Log { time_s: time - ahead, node: name(node), line })
                }
                AgentReport::MatchedLogLine(node, line) => context.notify_log_watchers(node, &line),
                AgentReport::FaultRow(hit) => {
                    records.push(ExperimentRecord::Fault(self.to_controller_row(context, *hit)))
                }
                AgentReport::Note(text, fails) => records.push(ExperimentRecord::Note { text, fails }),
                AgentReport::Announcement(line) => context.announcements.borrow_mut().push(line),
                AgentReport::EarlyExit(time_s, reason) => {
                    let error = anyhow!("on {}: {reason}", self.name);
                    context.spawn(super::agent_pool::fail_unless_fault_before(context, time_s, error))
                }
                AgentReport::Failed(reason) => {
                    let text = format!("on {}: {reason}", self.name);
                    self.failure.set(Some(text.clone()));
                    context.fail(anyhow!(text))
                }
            }
        }
        context.recorder.record_all(records);
    }

    fn to_controller_row(&self, context: &RunContext, hit: service::FaultRecord) -> service::FaultRecord {
        let id = *self.firing_ids.borrow_mut().entry(hit.id).or_insert_with(|| context.next_firing_id());
        let evidence = hit.evidence.map(|evidence| format!("{evidence}; fired on {}", self.name));
        service::FaultRecord { id, evidence, ..hit }
    }

    /// Gives `None` if the machine is lost first.
    pub async fn unless_lost<T>(&self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let mut lost_s = self.lost_at_s.subscribe();
        tokio::select! {
            biased;
            _ = lost_s.wait_for(Option::is_some) => Ok(None),
            done = work => done.map(Some),
        }
    }

    /// Fetches what it has kept, and reads its clock again.
    pub async fn fetch_results(&self, context: &RunContext) -> Result<()> {
        while self.request(RemoteAgentRequest::FetchSpooled).await? {}
        let last = self.measure_clock_offset(context).await?;
        self.clock_drift.set(self.clock_offset.get().map(|first| last.uptime_s - first.uptime_s));
        Ok(())
    }

    /// Only the first count in the measured time is kept, and the first after it.
    pub fn snapshot_traffic(&self, phase: RunPhase) {
        self.traffic_snapshots[usize::from(phase > RunPhase::Measuring)].get_or_init(|| self.channel.traffic.get());
    }

    pub fn node_names(&self, context: &RunContext) -> String {
        let own = context.variant.layout.nodes().iter().filter(|host_info| host_info.machine == self.machine);
        own.map(|host_info| &*host_info.name).collect::<Vec<_>>().join(", ")
    }

    pub fn record_machine(&self, context: &RunContext) {
        let (first, millis) = (self.clock_offset.get(), |seconds: f64| 1e3 * seconds);
        let measured = self.traffic_snapshots[0].get().zip(self.traffic_snapshots[1].get());
        context.recorder.record(ExperimentRecord::RemoteHost(service::RemoteHostRecord {
            name: self.name.clone(),
            nodes: self.node_names(context),
            cores: self.cores,
            memory: self.memory,
            delay_ms: millis(self.delay.as_secs_f64()),
            clock_offset_ms: first.map(|first| millis(first.wall_clock_s)),
            clock_error_ms: first.map(|first| millis(first.uncertainty_s)),
            clock_drift_ms: self.clock_drift.get().map(millis),
            control_messages: measured.map(|(before, after)| after.messages - before.messages),
            control_bytes: measured.map(|(before, after)| after.bytes - before.bytes),
            total_bytes: self.channel.traffic.get().bytes,
            lost_s: *self.lost_at_s.borrow(),
        }));
    }
}
