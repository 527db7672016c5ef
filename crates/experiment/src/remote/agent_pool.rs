//! The controller's side: what it does with all the agents together.

use super::agent_handle::RemoteAgentHandle;
use super::protocol::{AgentAssignment, ControllerMessage, RemoteAgentRequest};
use super::{AgentConnection, CONTROLLER, DeployedAgents, FrameTunnel, host_failures};
use crate::runner::{RunConfig, RunContext, RunContextRef, RunPhase};
use anyhow::{Error, Result, anyhow};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use network::LinkFaultRule;
use serde::de::DeserializeOwned;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io::{PipeReader, Read};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

/// NATS drops a client for which 64 MiB are waiting, so only so many hosts are fetched from at once.
const MAX_CONCURRENT_FETCHES: usize = 32;

pub struct AgentPool {
    pub tunnel: Arc<dyn FrameTunnel>,
    /// By machine.
    pub(super) agents: BTreeMap<usize, RemoteAgentHandle>,
    /// The first fault of the testbed itself, in words.
    pub(super) testbed_failure: OnceCell<String>,
    notes: Vec<String>,
    /// Gets a byte when the user interrupts.
    interrupt_pipe: PipeReader,
}

impl AgentPool {
    /// Gives each agent its part. The variant has been spread over the fleet.
    pub fn new(
        DeployedAgents { agents, placement, delays, tunnel, mut notes }: DeployedAgents,
        config: RunConfig,
        interruption: PipeReader,
    ) -> Self {
        let RunConfig { file, variant, seed, .. } = config;
        let register = |agent: AgentConnection| {
            let machine = agent.machine;
            let handle = RemoteAgentHandle::new(agent, delays[CONTROLLER][machine], variant.heartbeat_timeout());
            handle.channel.send(&AgentAssignment {
                path: file.path().into(),
                text: file.text().into(),
                directory: file.directory.clone(),
                variant: variant.name.clone(),
                vars: variant.portable_vars(),
                seed,
                has_control_api: variant.experiment.has_control_api,
                machine,
                placement: placement.clone(),
                delays: delays[machine].clone(),
            });
            (machine, handle)
        };
        notes.extend(network::excess_delay_warning(
            variant.experiment.network.as_ref(),
            &variant.layout,
            seed,
            &delays,
        ));
        Self {
            tunnel,
            agents: agents.into_iter().map(register).collect(),
            testbed_failure: OnceCell::new(),
            notes,
            interrupt_pipe: interruption,
        }
    }

    /// Hears the agents while the play lasts, and then fetches what they have, however it has ended.
    pub async fn serve(&'static self, context: RunContextRef, run: impl Future<Output = Result<()>>) -> Result<()> {
        for handle in self.agents.values() {
            context.spawn(async move {
                let how = handle.channel.run(|entries| handle.handle_reports(context, entries)).await;
                self.mark_lost(context, handle, handle.channel.last_received.get(), &format!("{how:#}"));
                Err(how)
            });
        }
        let (mut interruption, (tell, interrupted)) = (self.interrupt_pipe.try_clone()?, oneshot::channel());
        std::thread::Builder::new().spawn(move || interruption.read(&mut [0]).map(|_| tell.send(())))?;
        let ended = tokio::select! {
            result = run => result,
            _ = interrupted => Err(anyhow!("")),
        };
        for handle in self.agents.values() {
            handle.snapshot_traffic(RunPhase::Recovering);
            handle.channel.send(&ControllerMessage::Stop);
            host_failures::note_silence(context, handle);
        }
        let fetches =
            stream::iter(self.agents.values()).map(|handle| handle.unless_lost(handle.fetch_results(context)));
        let gathered: Vec<_> = fetches.buffer_unordered(MAX_CONCURRENT_FETCHES).collect().await;
        let counted = self.check_frame_loss(context).await;
        self.agents.values().for_each(|handle| handle.record_machine(context));
        // Whatever else has gone wrong may have come of that.
        let loss = self.testbed_failure.get().map_or(Ok(()), |text| Err(anyhow!(text.clone())));
        loss.and(ended).and(gathered.into_iter().try_for_each(|fetched| fetched.map(drop))).and(counted)
    }

    /// Returns when all the agents have set up their hosts, and their clocks are known.
    pub async fn sync_clocks(&self, context: &RunContext) -> Result<()> {
        self.notes.iter().for_each(|note| context.recorder.note(note.clone()));
        let nodes = self.agents.values().map(|handle| format!("{} has {}", handle.name, handle.node_names(context)));
        context.recorder.note(format!("The nodes are on other hosts: {}.", nodes.collect::<Vec<_>>().join("; ")));
        let read = async |handle: &RemoteAgentHandle| {
            handle.measure_clock_offset(context).await.map(|it| handle.clock_offset.set(Some(it)))
        };
        try_join_all(self.agents.values().map(&read)).await.map(drop)
    }

    pub async fn request<T: DeserializeOwned>(&self, machine: usize, call: RemoteAgentRequest) -> Result<T> {
        self.agents[&machine].request(call).await
    }

    pub async fn request_all(&self, call: impl Fn() -> RemoteAgentRequest) -> Result<()> {
        try_join_all(self.agents.values().map(|handle| handle.request::<()>(call()))).await.map(drop)
    }

    /// The barrier: sets one moment for all, a little ahead, and returns when that has come.
    pub async fn start_measurement(&self, context: &RunContext) -> Result<Instant> {
        let start = Instant::now();
        self.request_all(|| RemoteAgentRequest::Flush).await?;
        let lead = Duration::from_millis(50) + 2 * start.elapsed();
        let (origin, age) = (Instant::now() + lead, context.uptime_s() + lead.as_secs_f64());
        let own_age = |handle: &RemoteAgentHandle| age + handle.clock_offset.get().unwrap_or_default().uptime_s;
        try_join_all(
            self.agents
                .values()
                .map(|handle| handle.request::<()>(RemoteAgentRequest::StartMeasurement(own_age(handle)))),
        )
        .await?;
        sleep_until(origin).await;
        Ok(origin)
    }

    pub fn enter_phase(&self, phase: RunPhase) {
        for handle in self.agents.values() {
            handle.snapshot_traffic(phase);
            handle.channel.send(&ControllerMessage::EnterPhase(phase));
            if phase == RunPhase::Measuring {
                handle.channel.longest_silence.take();
            }
        }
    }

    pub fn notify_first_firing(&self) {
        self.agents.values().for_each(|handle| handle.channel.send(&ControllerMessage::FirstFaultFired));
    }

    /// A frame meets its conditions on the machine that sends it. Returns how many the rule's paths have had there.
    pub async fn set_link_rule(
        &self,
        context: &RunContext,
        name: (u64, usize),
        rule: &LinkFaultRule,
        is_imposed: bool,
    ) -> Result<u64> {
        let mut by_machine = BTreeMap::<usize, LinkFaultRule>::new();
        for &path in &rule.paths {
            let own = || LinkFaultRule { paths: Default::default(), conditions: rule.conditions };
            by_machine.entry(context.variant.layout.hosts[path.0].machine).or_insert_with(own).paths.insert(path);
        }
        by_machine.remove(&CONTROLLER);
        let set = |(machine, own)| {
            self.request::<u64>(machine, RemoteAgentRequest::SetLinkRule(name, is_imposed.then_some(own)))
        };
        Ok(try_join_all(by_machine.into_iter().map(set)).await?.into_iter().sum())
    }
}

/// For a node that has ended at `time_s`. Its agent knew of no fault, but one on another machine may have been quicker
/// than the word of it.
pub async fn fail_unless_fault_before(context: RunContextRef, time_s: f64, error: Error) -> Result<()> {
    let Some(pool) = context.role.agent_pool() else { return Err(error) };
    pool.request_all(|| RemoteAgentRequest::Flush).await?;
    let uncertainty =
        pool.agents.values().filter_map(|handle| Some(handle.clock_offset.get()?.uncertainty_s)).fold(0.0, f64::max);
    let sql = format!("SELECT 1 FROM faults WHERE start_s <= {} LIMIT 1", time_s + 2.0 * uncertainty);
    if context.recorder.query(&sql).await?.rows.is_empty() { Err(error) } else { Ok(()) }
}
