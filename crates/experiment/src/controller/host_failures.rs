//! Failures of the testbed itself, for which the service must not be blamed: a machine that is lost or stands still,
//! and a real network that drops frames.

use super::agent_handle::RemoteAgentHandle;
use crate::run::ExperimentRunContext;
use crate::wire::{AgentChannelSilence, RemoteAgentRequest};
use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use network::{EthernetFrameTunnel, RealNetworkLossReport, TunnelSentFrameCount};
use serde::de::DeserializeOwned;
use spec::layout::CONTROLLER;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

/// The silence of an agent that deserves a note. It is twice the longest time between heartbeats.
const SILENCE_WARNING_THRESHOLD: Duration = Duration::from_secs(2);

/// The remote agents of a run, by the number of their machine.
pub type AgentsByMachine = BTreeMap<usize, RemoteAgentHandle>;

/// The measured time at an instant, in seconds. It is 0 before the measured time has begun.
fn measured_s_at(run: &ExperimentRunContext, instant: Instant) -> f64 {
    if !run.clock.has_measurement_begun() {
        return 0.0;
    }
    instant.saturating_duration_since(run.clock.instant_at(Duration::ZERO)).as_secs_f64()
}

/// Leaves a note in the results if the agent has been silent for long, without being lost.
pub fn note_silence(run: &ExperimentRunContext, agent: &RemoteAgentHandle) {
    let Some(AgentChannelSilence { length, ended_at }) = agent.channel.longest_silence.get() else { return };
    if length > SILENCE_WARNING_THRESHOLD {
        run.recorder.note(format!(
            "Nothing was heard from the host {} for {length:.1?}, until {:.1} s. What went wrong in that time may be \
            a fault of the testbed.",
            agent.name,
            measured_s_at(run, ended_at)
        ));
    }
}

/// Remembers the first loss of a machine, which explains whatever else goes wrong in the run.
#[derive(Default)]
pub struct FirstRemoteHostFailure(OnceCell<String>);

impl FirstRemoteHostFailure {
    /// Fails with the message of the first loss, if there has been one.
    pub fn check(&self) -> Result<()> {
        match self.0.get() {
            Some(message) => bail!(message.clone()),
            None => Ok(()),
        }
    }

    /// Records that an agent has been lost since an instant.
    pub fn mark_lost(&self, run: &ExperimentRunContext, agent: &RemoteAgentHandle, since: Instant, how: &str) {
        let time_s = measured_s_at(run, since);
        agent.lost_at_s.send_replace(Some(time_s));
        // An agent that gives up has reported why.
        let message = agent.failure.take().unwrap_or_else(|| {
            let text = format!(
                "host {} was lost at {time_s:.1} s: {how}. That is a fault of the testbed, not of the service. The \
                other hosts' data is kept, but no later operation, and nothing is judged",
                agent.name
            );
            run.recorder.note(format!("The {text}."));
            format!("the {text}")
        });
        self.0.get_or_init(|| message);
    }

    /// Compares the frames that each machine has sent with those that have arrived. If the real network has had
    /// outages, the machine that was involved in most of them counts as lost.
    pub async fn check_frame_loss(
        &self,
        run: &ExperimentRunContext,
        agents: &AgentsByMachine,
        tunnel: &dyn EthernetFrameTunnel,
    ) -> Result<()> {
        let losses = count_lost_frames(agents, tunnel).await?;
        let frames: u64 = losses.values().map(|loss| loss.frames).sum();
        if frames > 0 {
            run.recorder
                .note(format!("The real network between the hosts lost {frames} frames that no fault asked for."));
        }
        if self.0.get().is_none()
            && let Some((machine, UnplannedNetworkOutage { age, peer })) = worst_outage(&losses)
        {
            let peer = agents.get(&peer).map_or("this machine", |agent| &agent.name);
            let how = format!("the real network between it and {peer} let no UDP through for a time");
            // Whatever failure the agent has reported came of the outage.
            agents[&machine].failure.take();
            self.mark_lost(run, &agents[&machine], Instant::now() - age, &how);
        }
        Ok(())
    }
}

/// Sends a request to each agent, and returns the replies of those that are not lost, by machine.
async fn request_reachable<T: DeserializeOwned>(
    agents: &AgentsByMachine,
    request_for: impl Fn(usize) -> RemoteAgentRequest,
) -> Result<BTreeMap<usize, T>> {
    let ask = async |(&machine, agent): (&usize, &RemoteAgentHandle)| {
        let reply = agent.unless_lost(agent.request(request_for(machine))).await?;
        anyhow::Ok(reply.map(|reply| (machine, reply)))
    };
    Ok(try_join_all(agents.iter().map(&ask)).await?.into_iter().flatten().collect())
}

/// Finds the frames that each machine, including the controller, should have received and has not.
async fn count_lost_frames(
    agents: &AgentsByMachine,
    tunnel: &dyn EthernetFrameTunnel,
) -> Result<BTreeMap<usize, RealNetworkLossReport>> {
    let sent_by_controller = tunnel.sent_frames();
    let mut sent: BTreeMap<_, BTreeMap<usize, TunnelSentFrameCount>> =
        request_reachable(agents, |_| RemoteAgentRequest::CountSentFrames).await?;
    sent.insert(CONTROLLER, sent_by_controller);
    let sent_to =
        |receiver| sent.iter().filter_map(|(&sender, counts)| Some((sender, *counts.get(&receiver)?))).collect();
    let mut losses = request_reachable(agents, |machine| RemoteAgentRequest::CountLostFrames(sent_to(machine))).await?;
    losses.insert(CONTROLLER, tunnel.lost_frames(&sent_to(CONTROLLER)));
    Ok(losses)
}

/// A period in which the real network let nothing through between a machine and one of its peers.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct UnplannedNetworkOutage {
    /// How long ago the outage began.
    age: Duration,
    peer: usize,
}

/// The agent's machine that was involved in most outages, with the earliest of them.
fn worst_outage(losses: &BTreeMap<usize, RealNetworkLossReport>) -> Option<(usize, UnplannedNetworkOutage)> {
    let mut outages = BTreeMap::<usize, Vec<UnplannedNetworkOutage>>::new();
    for (&receiver, loss) in losses {
        for &(sender, age) in &loss.outages {
            outages.entry(sender).or_default().push(UnplannedNetworkOutage { age, peer: receiver });
            outages.entry(receiver).or_default().push(UnplannedNetworkOutage { age, peer: sender });
        }
    }
    outages.remove(&CONTROLLER);
    let (machine, outages) = outages.into_iter().max_by_key(|(_, outages)| outages.len())?;
    Some((machine, outages.into_iter().max()?))
}
