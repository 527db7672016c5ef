//! A remote agent's side of a run across several machines. The agent carries out the controller's requests, fires the
//! faults that concern its own nodes alone, and reports in batches. If the controller is lost, the agent's run ends,
//! and with it the nodes and all their faults.

mod outbox;

use crate::file::ExperimentVariant;
use crate::injection::{ActiveHostFault, FaultScheduler};
use crate::nodes::{HostUserCommands, NodeExitBeforeAnyFault, NodeLifecycleState, RunNodeHandles, restart_check};
use crate::run::{ExperimentRunContext, ServiceRunPhase};
use crate::sensors;
use crate::wire::{
    AgentClockReading, AgentToControllerMessage, ApplyOrUndo, ControllerMessage, RemoteAgentChannel, RemoteAgentRequest,
};
use anyhow::Result;
use faults::{HostFaultFiringId, PlannedHostFault, ServiceFaultPrimitives, ServiceFaultSpec};
use network::EthernetFrameTunnel;
use outbox::RemoteAgentOutbox;
use results::service::ServiceEventRecord;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};
use std::cell::RefCell;
use std::future::pending;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval, sleep_until};

/// The longest that a report waits for the rest of its batch.
const BATCH_INTERVAL: Duration = Duration::from_millis(50);

/// How far a remote agent has come with its part of a run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RemoteAgentPhase {
    SettingUp,
    /// The hosts are set up, so requests can be served.
    SetUp,
    /// The faults that the agent fires itself are over and undone.
    Done,
    /// The controller has ended the run, and the agent's own faults are abandoned however far they have come.
    Stopped,
}

/// A remote agent's connections to the other machines. They are made before the run enters its sandbox.
pub struct ControllerLink {
    /// The number of the agent's machine.
    pub machine: usize,
    pub tunnel: Arc<dyn EthernetFrameTunnel>,
    channel: RemoteAgentChannel,
    outbox: RemoteAgentOutbox,
}

impl ControllerLink {
    pub fn new(
        variant: &ExperimentVariant,
        machine: usize,
        socket: UnixStream,
        tunnel: Arc<dyn EthernetFrameTunnel>,
    ) -> Result<Self> {
        let channel = RemoteAgentChannel::new(socket, variant.heartbeat_timeout());
        Ok(Self { machine, tunnel, channel, outbox: RemoteAgentOutbox::new(variant)? })
    }

    /// The callback through which the recorder has to pass every record, so that it reaches the controller.
    pub fn record_observer(&self) -> impl Fn(&ServiceEventRecord) + Send + Sync + use<> {
        let outbox = self.outbox.clone();
        move |record| outbox.add_record(record)
    }
}

/// Runs one machine's part of an experiment on behalf of the controller.
pub struct RemoteAgentRunner {
    link: Box<ControllerLink>,
    scheduler: Rc<FaultScheduler>,
    /// The state of each node as the controller is known to have it.
    reported_states: RefCell<Vec<Option<NodeLifecycleState>>>,
    /// The hits that the controller has had applied here, and may yet want undone.
    active_hits: RefCell<FxHashMap<HostFaultFiringId, ActiveHostFault>>,
    phase: watch::Sender<RemoteAgentPhase>,
}

impl RemoteAgentRunner {
    pub fn new(link: Box<ControllerLink>, scheduler: Rc<FaultScheduler>) -> Self {
        Self {
            link,
            reported_states: vec![Some(NodeLifecycleState::default()); scheduler.injector.nodes.len()].into(),
            scheduler,
            active_hits: RefCell::default(),
            phase: watch::Sender::new(RemoteAgentPhase::SettingUp),
        }
    }

    fn nodes(&self) -> &Rc<RunNodeHandles> {
        &self.scheduler.injector.nodes
    }

    fn run(&self) -> &Rc<ExperimentRunContext> {
        &self.nodes().run
    }

    /// Serves the controller while `work` runs, and until the controller has gone. If `work` fails, that is reported,
    /// and the logs can still be fetched.
    pub async fn serve(
        self: &Rc<Self>,
        work: impl Future<Output = Result<()>>,
        mut early_exits: mpsc::UnboundedReceiver<NodeExitBeforeAnyFault>,
    ) {
        // Triggers must go on seeing a log that has grown too long to be recorded.
        let outbox = self.link.outbox.clone();
        self.nodes().watch_logs(move |node, line| {
            outbox.add_if_awaited(node.index, line);
            true
        });
        let work = async {
            tokio::select! {
                biased;
                () = self.wait_for_phase(RemoteAgentPhase::Stopped) => {}
                outcome = work => {
                    self.send_reports(outcome.err().map(|error| AgentToControllerMessage::Failed(format!("{error:#}"))))
                }
            }
            self.advance_phase(RemoteAgentPhase::Done);
            pending().await
        };
        let report = async {
            let mut ticks = interval(BATCH_INTERVAL);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    _ = ticks.tick() => self.send_reports(None),
                    Some(NodeExitBeforeAnyFault { time_s, message }) = early_exits.recv() => {
                        self.send_reports(Some(AgentToControllerMessage::EarlyExit { time_s, message }))
                    }
                }
            }
        };
        tokio::select! {
            // There is nobody left to tell how the controller was lost.
            _ = self.link.channel.run(|message| self.handle_message(message)) => {}
            () = work => {}
            () = report => {}
        }
    }

    /// Opens the agent to requests, and fires its own faults. It is called once the hosts are set up, and returns only
    /// with an error, since nodes can still fail after the last fault.
    pub async fn run_faults(&self) -> Result<()> {
        self.advance_phase(RemoteAgentPhase::SetUp);
        self.run().clock.wait_for_phase(ServiceRunPhase::Measuring).await;
        self.scheduler.run_all().await?;
        self.advance_phase(RemoteAgentPhase::Done);
        pending().await
    }

    /// Sends all that is due as one batch, which ends with `last` so that the controller knows the rest before that.
    fn send_reports(&self, last: impl IntoIterator<Item = AgentToControllerMessage>) {
        let mut reports = self.link.outbox.take_pending();
        for (node, reported) in self.nodes().iter().zip(&mut *self.reported_states.borrow_mut()) {
            let state = node.current_state();
            if reported.replace(state) != Some(state) {
                reports.push(AgentToControllerMessage::NodeState(node.index, state));
            }
        }
        reports.extend(self.run().take_announcements().into_iter().map(AgentToControllerMessage::Announcement));
        reports.extend(last);
        if !reports.is_empty() {
            self.link.channel.send(&reports);
        }
    }

    fn advance_phase(&self, phase: RemoteAgentPhase) {
        self.phase.send_modify(|current| *current = phase.max(*current));
    }

    async fn wait_for_phase(&self, phase: RemoteAgentPhase) {
        // Waiting fails only without a sender, and `self` holds that.
        let _ = self.phase.subscribe().wait_for(|current| *current >= phase).await;
    }

    fn handle_message(self: &Rc<Self>, message: ControllerMessage) {
        match message {
            ControllerMessage::EnterPhase(phase) => self.run().clock.enter_phase(phase),
            ControllerMessage::FirstFaultFired => self.run().firings.note_remote_firing(),
            ControllerMessage::Stop => self.advance_phase(RemoteAgentPhase::Stopped),
            ControllerMessage::Request(id, request) => {
                let agent = self.clone();
                tokio::task::spawn_local(async move {
                    let reply = agent.handle_request(request).await.map_err(|error| format!("{error:#}"));
                    agent.send_reports(Some(AgentToControllerMessage::Reply(id, reply)));
                });
            }
        }
    }

    async fn handle_request(&self, request: RemoteAgentRequest) -> Result<Value> {
        self.wait_for_phase(RemoteAgentPhase::SetUp).await;
        let injector = &self.scheduler.injector;
        Ok(match request {
            RemoteAgentRequest::ReadClock => json!(AgentClockReading::now(self.run())),
            RemoteAgentRequest::Flush => Value::Null,
            RemoteAgentRequest::StartNode(node) => self.nodes().start_and_wait(node).await?.into(),
            RemoteAgentRequest::StartNodeForFault { host, may_fail } => {
                let outcome = injector.start_node(host, may_fail).await;
                self.report_state_again(host);
                outcome?.into()
            }
            RemoteAgentRequest::RunBeforeWorkload(host) => {
                HostUserCommands::of(&self.run().variant, host).run_before_workload(&self.nodes()[host]).await?.into()
            }
            RemoteAgentRequest::RunVerify(host) => {
                json!(HostUserCommands::of(&self.run().variant, host).run_verify(&self.nodes()[host]).await)
            }
            RemoteAgentRequest::RunBeforeRunCommands => self.nodes().run_before_run_commands().await?.into(),
            RemoteAgentRequest::StartSensors => sensors::start(self.nodes()).await?.into(),
            RemoteAgentRequest::StartMeasurement { uptime_s } => {
                self.schedule_measurement(uptime_s);
                Value::Null
            }
            RemoteAgentRequest::ExecuteStep { id, fault, hit, step } => {
                self.execute_step(id, &fault, hit, step).await?.into()
            }
            RemoteAgentRequest::SetLinkRule(id, rule) => injector.set_local_link_rule(id, rule)?.into(),
            RemoteAgentRequest::Finish => {
                self.wait_for_phase(RemoteAgentPhase::Done).await;
                restart_check::wait_for_restarts(self.run(), self.nodes()).await;
                self.nodes().record_notes();
                injector.network.note_overflow(&self.run().recorder);
                Value::Null
            }
            RemoteAgentRequest::FetchSpooled => {
                let page = self.link.outbox.next_spooled_page()?;
                self.send_reports(page.reports);
                page.is_full.into()
            }
            RemoteAgentRequest::CountSentFrames => json!(self.link.tunnel.sent_frames()),
            RemoteAgentRequest::CountLostFrames(sent) => json!(self.link.tunnel.lost_frames(&sent)),
        })
    }

    /// Makes the measured time begin when this machine's uptime has the given value.
    fn schedule_measurement(&self, uptime_s: f64) {
        let run = self.run().clone();
        let start = run.clock.instant_at_uptime(uptime_s);
        run.set_measurement_start(start);
        tokio::task::spawn_local(async move {
            sleep_until(start).await;
            run.clock.enter_phase(ServiceRunPhase::Measuring);
        });
    }

    /// Applies or undoes a hit of one of the controller's faults, and returns the evidence.
    async fn execute_step(
        &self,
        id: HostFaultFiringId,
        fault: &ServiceFaultSpec,
        plan: PlannedHostFault,
        step: ApplyOrUndo,
    ) -> Result<String> {
        let injector = &self.scheduler.injector;
        let host = plan.host;
        let known = self.active_hits.borrow_mut().remove(&id);
        let mut hit = known.map_or_else(|| injector.prepare(fault, id, plan), Ok)?;
        let outcome = injector.execute(fault, &mut hit, step).await;
        if step == ApplyOrUndo::Apply && hit.effect.undo_plan().is_some() {
            self.active_hits.borrow_mut().insert(id, hit);
        }
        self.report_state_again(host);
        outcome
    }

    /// Makes the next batch carry a node's state even if it has not changed. The controller has updated its copy ahead
    /// of a fault's step, perhaps wrongly.
    fn report_state_again(&self, host: usize) {
        self.reported_states.borrow_mut()[host] = None;
    }
}
