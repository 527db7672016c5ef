//! What the controller does with all remote agents together.

use super::agent_handle::{RemoteAgentConnection, RemoteAgentHandle};
use super::host_failures::{self, AgentsByMachine, FirstRemoteHostFailure};
use crate::file::{ExperimentFile, ExperimentVariant};
use crate::nodes::{NodeExitBeforeAnyFault, RunNodeHandles};
use crate::run::{ExperimentRunContext, ServiceRunPhase, unless_interrupted};
use crate::wire::{AgentAssignment, ControllerMessage, RemoteAgentRequest};
use anyhow::{Result, ensure};
use faults::HostFaultFiringId;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use network::{EthernetFrameTunnel, LinkFaultRule};
use serde::de::DeserializeOwned;
use spec::layout::{CONTROLLER, ExperimentHostList};
use std::collections::BTreeMap;
use std::io::PipeReader;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

/// The most agents whose results are fetched at once. NATS drops a client for which 64 MiB are waiting.
const MAX_CONCURRENT_FETCHES: usize = 32;
/// How far ahead the start of the measured time is set, besides two round trips to the agents.
const START_MARGIN: Duration = Duration::from_millis(50);

/// The remote agents that have been started for a run, and the placement of the hosts on their machines.
pub struct DeployedAgents {
    pub agents: Vec<RemoteAgentConnection>,
    /// The number of the machine that each host of the layout is on.
    pub placement: Vec<usize>,
    /// The real one-way delays, by the sending and then the receiving machine.
    pub delays: Vec<Vec<Duration>>,
    pub tunnel: Arc<dyn EthernetFrameTunnel>,
    /// Notes about the deployment, for the results.
    pub notes: Vec<String>,
}

/// The controller's connections to all remote agents of a run.
pub struct RemoteAgentPool {
    pub tunnel: Arc<dyn EthernetFrameTunnel>,
    agents: AgentsByMachine,
    testbed_failure: FirstRemoteHostFailure,
    notes: Vec<String>,
    /// The pipe that gets a byte when the user interrupts the run.
    interrupt_pipe: PipeReader,
}

impl RemoteAgentPool {
    /// Queues each agent's assignment. The variant's layout must have its machines assigned.
    pub fn new(
        deployed: DeployedAgents,
        file: &ExperimentFile,
        variant: &ExperimentVariant,
        seed: u64,
        interrupt_pipe: PipeReader,
    ) -> Self {
        let DeployedAgents { agents: connections, placement, delays, tunnel, mut notes } = deployed;
        let mut agents = AgentsByMachine::new();
        for connection in connections {
            let machine = connection.machine;
            let agent = RemoteAgentHandle::new(connection, delays[CONTROLLER][machine], variant.heartbeat_timeout());
            agent.channel.send(&AgentAssignment {
                variant: file.to_portable(variant),
                seed,
                has_control_api: variant.experiment.has_control_api,
                machine,
                placement: placement.clone(),
                delays: delays[machine].clone(),
            });
            agents.insert(machine, agent);
        }
        let network = variant.experiment.network.as_ref();
        notes.extend(network::excess_delay_warning(network, &variant.layout, seed, &delays));
        Self { tunnel, agents, testbed_failure: FirstRemoteHostFailure::default(), notes, interrupt_pipe }
    }

    /// Handles the agents' reports while `phases` runs, and then fetches their results, however the run has ended.
    pub async fn serve(
        self: &Rc<Self>,
        nodes: &Rc<RunNodeHandles>,
        phases: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let run = &nodes.run;
        for &machine in self.agents.keys() {
            run.spawn(self.clone().listen_until_lost(machine, nodes.clone()));
        }
        let outcome = unless_interrupted(&self.interrupt_pipe, phases).await;
        for agent in self.agents.values() {
            agent.snapshot_traffic(ServiceRunPhase::Recovering);
            agent.channel.send(&ControllerMessage::Stop);
            host_failures::note_silence(run, agent);
        }
        let fetches = stream::iter(self.agents.values()).map(|agent| agent.unless_lost(agent.fetch_results(run)));
        let fetched: Vec<_> = fetches.buffer_unordered(MAX_CONCURRENT_FETCHES).collect().await;
        let frames_checked = self.testbed_failure.check_frame_loss(run, &self.agents, &*self.tunnel).await;
        for agent in self.agents.values() {
            agent.record_machine(run);
        }
        // A lost machine is reported first, since any other error may have come of it.
        self.testbed_failure.check()?;
        outcome?;
        fetched.into_iter().collect::<Result<Vec<_>>>()?;
        frames_checked
    }

    /// Handles one agent's reports. It returns only when the agent is lost, with an error that says how.
    async fn listen_until_lost(self: Rc<Self>, machine: usize, nodes: Rc<RunNodeHandles>) -> Result<()> {
        let run = &nodes.run;
        let agent = &self.agents[&machine];
        let on_reports = |reports| {
            for early_exit in agent.handle_reports(&nodes, reports) {
                run.spawn(self.clone().fail_unless_fault_came_first(run.clone(), early_exit));
            }
        };
        let how = agent.channel.run(on_reports).await;
        self.testbed_failure.mark_lost(run, agent, agent.channel.last_received.get(), &format!("{how:#}"));
        Err(how)
    }

    /// Judges the failure of a node whose agent knew of no fault. A fault on another machine may have been quicker
    /// than the news of it.
    async fn fail_unless_fault_came_first(
        self: Rc<Self>,
        run: Rc<ExperimentRunContext>,
        exit: NodeExitBeforeAnyFault,
    ) -> Result<()> {
        self.request_all(|| RemoteAgentRequest::Flush).await?;
        let offsets = self.agents.values().filter_map(|agent| agent.clock_offset.get());
        let uncertainty_s = offsets.map(|offset| offset.uncertainty_s).fold(0.0, f64::max);
        let sql = format!("SELECT 1 FROM faults WHERE start_s <= {} LIMIT 1", exit.time_s + 2.0 * uncertainty_s);
        ensure!(!run.recorder.query(&sql).await?.rows.is_empty(), exit.message);
        Ok(())
    }

    /// Waits until all agents have set up their hosts, and measures their clocks. It also records where the nodes are.
    pub async fn sync_clocks(&self, run: &ExperimentRunContext) -> Result<()> {
        for note in &self.notes {
            run.recorder.note(note.clone());
        }
        let placement: Vec<_> =
            self.agents.values().map(|agent| format!("{} has {}", agent.name, agent.node_names(run))).collect();
        run.recorder.note(format!("The nodes are on other hosts: {}.", placement.join("; ")));
        let measure = async |agent: &RemoteAgentHandle| {
            agent.clock_offset.set(Some(agent.measure_clock_offset(run).await?));
            Ok(())
        };
        try_join_all(self.agents.values().map(&measure)).await.map(drop)
    }

    /// The agent that runs a host, unless the host is on the controller.
    pub fn agent_of(&self, host: usize, layout: &ExperimentHostList) -> Option<&RemoteAgentHandle> {
        let machine = layout.hosts[host].machine;
        (machine != CONTROLLER).then(|| &self.agents[&machine])
    }

    async fn request<T: DeserializeOwned>(&self, machine: usize, request: RemoteAgentRequest) -> Result<T> {
        self.agents[&machine].request(request).await
    }

    /// Sends the same request to every agent, and waits for all replies.
    pub async fn request_all(&self, request: impl Fn() -> RemoteAgentRequest) -> Result<()> {
        try_join_all(self.agents.values().map(|agent| agent.request::<()>(request()))).await.map(drop)
    }

    /// Agrees with all agents on one instant, a little ahead, at which the measured time begins. It returns that
    /// instant once it has come.
    pub async fn start_measurement(&self, run: &ExperimentRunContext) -> Result<Instant> {
        let asked_at = Instant::now();
        self.request_all(|| RemoteAgentRequest::Flush).await?;
        let lead = START_MARGIN + 2 * asked_at.elapsed();
        let start = Instant::now() + lead;
        let start_uptime_s = run.clock.uptime_s() + lead.as_secs_f64();
        let requests = self.agents.values().map(|agent| {
            let uptime_s = start_uptime_s + agent.clock_offset.get().unwrap_or_default().uptime_s;
            agent.request::<()>(RemoteAgentRequest::StartMeasurement { uptime_s })
        });
        try_join_all(requests).await?;
        sleep_until(start).await;
        Ok(start)
    }

    /// Tells all agents that the run has entered a phase.
    pub fn enter_phase(&self, phase: ServiceRunPhase) {
        for agent in self.agents.values() {
            agent.snapshot_traffic(phase);
            agent.channel.send(&ControllerMessage::EnterPhase(phase));
            if phase == ServiceRunPhase::Measuring {
                // A silence before the measured time does not affect the results.
                agent.channel.longest_silence.take();
            }
        }
    }

    /// Tells all agents that a fault has fired, after which a node's failure is a result and not an error.
    pub fn notify_first_firing(&self) {
        for agent in self.agents.values() {
            agent.channel.send(&ControllerMessage::FirstFaultFired);
        }
    }

    /// Adds or removes a link rule on the agents' machines. A frame meets its conditions on the machine that sends it,
    /// so each gets only the paths that start there. Returns how many frames those paths have carried.
    pub async fn set_link_rule(
        &self,
        layout: &ExperimentHostList,
        id: HostFaultFiringId,
        rule: &LinkFaultRule,
        is_active: bool,
    ) -> Result<u64> {
        let mut rules = BTreeMap::<usize, LinkFaultRule>::new();
        for &(sender, receiver) in &rule.paths {
            let empty_rule = || LinkFaultRule { paths: Default::default(), ..rule.clone() };
            rules.entry(layout.hosts[sender].machine).or_insert_with(empty_rule).paths.insert((sender, receiver));
        }
        rules.remove(&CONTROLLER);
        let requests = rules.into_iter().map(|(machine, rule)| {
            self.request::<u64>(machine, RemoteAgentRequest::SetLinkRule(id, is_active.then_some(rule)))
        });
        Ok(try_join_all(requests).await?.into_iter().sum())
    }
}
