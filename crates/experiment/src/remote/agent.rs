//! An agent's side. It obeys the controller's cues, and reports in batches. When the controller is lost its stage
//! ends, and with that its nodes and all their faults.

use super::FrameTunnel;
use super::channel::AgentChannel;
use super::protocol::{AgentReport, ControllerMessage, RemoteAgentRequest};
use super::trigger_placement::RecordForwardingFilter;
use crate::faults::{self, ActiveFault};
use crate::file::ExperimentVariant;
use crate::runner::{NodeState, RunContextRef, RunPhase};
use crate::sensors;
use anyhow::{Context, Result};
use results::service::ExperimentRecord;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use std::cell::RefCell;
use std::fs::File;
use std::future::pending;
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval, sleep_until};

/// What a rule reads waits so long at most, for the rest of its batch.
const BATCH_INTERVAL: Duration = Duration::from_millis(50);
/// About so many bytes are fetched at a time.
const FETCH_PAGE_BYTES: usize = 256 << 10;
const SPOOL_ERROR: &str = "cannot keep samples and logs in the temporary directory";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum AgentPhase {
    SettingUp,
    SetUp,
    /// Its own rules are over, and their faults taken back.
    Done,
    /// They are dropped, however far they have come.
    Stopped,
}

/// By their host and their name.
type ActiveFaultMap = FxHashMap<(usize, (u64, usize)), ActiveFault>;

pub struct RemoteAgent {
    pub tunnel: Arc<dyn FrameTunnel>,
    channel: AgentChannel,
    outbox: Arc<Mutex<AgentOutbox>>,
    /// Where fetching has come to in what is kept.
    spool_reader: RefCell<BufReader<File>>,
    /// Of each host, as the controller is known to have it.
    reported_states: RefCell<Vec<Option<NodeState>>>,
    active_faults: RefCell<ActiveFaultMap>,
    phase: watch::Sender<AgentPhase>,
}

struct AgentOutbox {
    filter: RecordForwardingFilter,
    host_indices: FxHashMap<String, usize>,
    pending: Vec<AgentReport>,
    /// What stays here until the end, a line each.
    spool: BufWriter<File>,
}

impl AgentOutbox {
    fn enqueue(&mut self, record: &ExperimentRecord) -> Result<()> {
        let time = |seconds: f64| (seconds * 1e6).round() / 1e6;
        let (entry, is_due) = match record {
            ExperimentRecord::Sample { time_s, node, sensor, value } => (
                AgentReport::Sample(time(*time_s), self.host_indices[&**node], sensor.to_string(), *value),
                self.filter.sensors.iter().any(|name| *name == **sensor),
            ),
            ExperimentRecord::Log { time_s, node, line } => (
                AgentReport::Log(time(*time_s), self.host_indices[&**node], line.clone()),
                self.filter.forwards_all_logs,
            ),
            ExperimentRecord::Fault(row) => (AgentReport::FaultRow(row.clone().into()), true),
            ExperimentRecord::Note { text, fails } => (AgentReport::Note(text.clone(), *fails), true),
            _ => return Ok(()),
        };
        if is_due {
            self.pending.push(entry);
            return Ok(());
        }
        writeln!(self.spool, "{}", json!(entry)).context(SPOOL_ERROR)
    }
}

fn lock(outbox: &Mutex<AgentOutbox>) -> MutexGuard<'_, AgentOutbox> {
    outbox.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RemoteAgent {
    pub fn new(variant: &ExperimentVariant, line: UnixStream, tunnel: Arc<dyn FrameTunnel>) -> Result<Self> {
        let (file, hosts) = (tempfile::NamedTempFile::new()?, &variant.layout.hosts);
        let outbox = AgentOutbox {
            filter: RecordForwardingFilter::for_variant(variant)?,
            host_indices: hosts.iter().map(|host_info| host_info.name.clone()).zip(0..).collect(),
            pending: Vec::new(),
            spool: BufWriter::new(file.reopen()?),
        };
        Ok(Self {
            tunnel,
            channel: AgentChannel::new(line, variant.heartbeat_timeout()),
            outbox: Arc::new(outbox.into()),
            spool_reader: BufReader::new(file.into_file()).into(),
            reported_states: vec![Some(NodeState::default()); hosts.len()].into(),
            active_faults: RefCell::default(),
            phase: watch::Sender::new(AgentPhase::SettingUp),
        })
    }

    /// To be shown all that is recorded.
    pub fn record_observer(&self) -> impl Fn(&ExperimentRecord) + Send + Sync + use<> {
        let outbox = self.outbox.clone();
        move |record| {
            let mut outbox = lock(&outbox);
            if let Err(error) = outbox.enqueue(record) {
                outbox.pending.push(AgentReport::Failed(format!("{error:#}")));
            }
        }
    }

    /// Sends all that is due, so that the controller knows of it before it reads `last`.
    fn send_reports(&self, context: RunContextRef, last: impl IntoIterator<Item = AgentReport>) {
        let mut entries = std::mem::take(&mut lock(&self.outbox).pending);
        for (index, (node, told)) in context.nodes.iter().zip(&mut *self.reported_states.borrow_mut()).enumerate() {
            entries.extend(
                (told.replace(node.current_state()) != *told)
                    .then_some(AgentReport::NodeState(index, node.current_state())),
            );
        }
        entries.extend(context.announcements.take().into_iter().map(AgentReport::Announcement).chain(last));
        if !entries.is_empty() {
            self.channel.send(&entries);
        }
    }

    /// Until the controller has gone. A play that fails is reported, and its logs can still be fetched.
    pub async fn serve(&'static self, context: RunContextRef, run: impl Future<Output = Result<()>>) {
        // Rules go on hearing a log that has grown too long to be recorded.
        context.watch_logs(|node, line| {
            let AgentOutbox { filter: wanted, pending: due, .. } = &mut *lock(&self.outbox);
            due.extend(wanted.log_patterns.is_match(line).then(|| AgentReport::MatchedLogLine(node, line.into())));
            true
        });
        let run = async {
            tokio::select! {
                biased;
                () = self.wait_for_phase(AgentPhase::Stopped) => {}
                result = run => self.send_reports(context, result.err().map(|error| AgentReport::Failed(format!("{error:#}")))),
            }
            self.advance_phase(AgentPhase::Done);
            pending().await
        };
        let report = async {
            let mut ticks = interval(BATCH_INTERVAL);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                self.send_reports(context, None);
            }
        };
        tokio::select! {
            _ = self.channel.run(|message| self.handle_message(context, message)) => {}
            () = run => {}
            () = report => {}
        }
    }

    /// When its hosts are set up. It never ends but by an error, as the nodes can still fail.
    pub async fn run_faults(&self, context: RunContextRef) -> Result<()> {
        self.advance_phase(AgentPhase::SetUp);
        context.wait_for_phase(RunPhase::Measuring).await;
        faults::run_all(context).await?;
        self.advance_phase(AgentPhase::Done);
        pending().await
    }

    /// For a node that has failed before any fault that is known here.
    pub fn report_early_exit(&self, context: RunContextRef, reason: String) {
        self.send_reports(context, Some(AgentReport::EarlyExit(context.measured_s(), reason)));
    }

    fn handle_message(&'static self, context: RunContextRef, message: ControllerMessage) {
        match message {
            ControllerMessage::EnterPhase(phase) => context.enter_phase(phase),
            ControllerMessage::FirstFaultFired => context.firing_count.update(|count| count.max(1)),
            ControllerMessage::Stop => self.advance_phase(AgentPhase::Stopped),
            ControllerMessage::Request(number, call) => context.spawn(async move {
                let reply = self.handle_request(context, call).await.map_err(|error| format!("{error:#}"));
                self.send_reports(context, Some(AgentReport::Reply(number, reply)));
                Ok(())
            }),
        }
    }

    fn advance_phase(&self, phase: AgentPhase) {
        self.phase.send_modify(|now| *now = phase.max(*now));
    }

    async fn wait_for_phase(&self, phase: AgentPhase) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }

    async fn handle_request(&'static self, context: RunContextRef, call: RemoteAgentRequest) -> Result<Value> {
        self.wait_for_phase(AgentPhase::SetUp).await;
        match call {
            RemoteAgentRequest::ReadClock => {
                return Ok(json!([context.uptime_s(), super::agent_handle::unix_time_s()]));
            }
            RemoteAgentRequest::Flush => {}
            RemoteAgentRequest::StartNode(node) => context.start_node_and_wait(node).await?,
            RemoteAgentRequest::RunBeforeRunCommands => context.run_before_run_commands().await?,
            RemoteAgentRequest::StartSensors => sensors::start(context).await?,
            RemoteAgentRequest::StartMeasurement(age) => {
                context.set_measurement_start(context.instant_at_uptime(age));
                context.spawn(async move {
                    sleep_until(context.instant_at(Duration::ZERO)).await;
                    context.enter_phase(RunPhase::Measuring);
                    Ok(())
                })
            }
            RemoteAgentRequest::ExecuteStep { host, name, step } => {
                let known = self.active_faults.borrow_mut().remove(&(host, name));
                let mut active_fault = known.unwrap_or_else(|| ActiveFault::new(context, host, name));
                let done = active_fault.execute(*step).await;
                self.active_faults.borrow_mut().insert((host, name), active_fault);
                // The controller has foreseen what would come of it, perhaps wrongly.
                self.reported_states.borrow_mut()[host] = None;
                return Ok(done?.into());
            }
            RemoteAgentRequest::SetLinkRule(name, rule) => return Ok(context.switch()?.set_rule(name, rule).into()),
            RemoteAgentRequest::Finish => {
                self.wait_for_phase(AgentPhase::Done).await;
                context.wait_for_restarts().await;
                context.record_final_notes();
            }
            RemoteAgentRequest::FetchSpooled => {
                return Ok(self.send_spooled_page(context).context(SPOOL_ERROR)?.into());
            }
            RemoteAgentRequest::CountSentFrames => return Ok(json!(self.tunnel.sent_frames())),
            RemoteAgentRequest::CountLostFrames(sent) => return Ok(json!(self.tunnel.lost_frames(&sent))),
        }
        Ok(Value::Null)
    }

    /// Returns whether there is more.
    fn send_spooled_page(&self, context: RunContextRef) -> io::Result<bool> {
        lock(&self.outbox).spool.flush()?;
        let (mut kept, mut page) = (self.spool_reader.borrow_mut(), String::new());
        while page.len() < FETCH_PAGE_BYTES && kept.read_line(&mut page)? > 0 {}
        self.send_reports(context, page.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>()?);
        Ok(page.len() >= FETCH_PAGE_BYTES)
    }
}
