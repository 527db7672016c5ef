//! Faults of the testbed itself, for which the service must not be blamed: a host that is lost or stands still, and a
//! real network that drops frames.

use super::agent_handle::RemoteAgentHandle;
use super::protocol::RemoteAgentRequest;
use super::{AgentPool, CONTROLLER, FrameLossReport, SentFrameCount};
use crate::runner::{RunContext, RunPhase};
use anyhow::Result;
use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

/// Twice the longest time between heartbeats.
const SILENCE_WARNING_THRESHOLD: Duration = Duration::from_secs(2);

/// In the measured time, or 0 before that.
fn measured_s_at(context: &RunContext, instant: Instant) -> f64 {
    let time = instant.saturating_duration_since(context.instant_at(Duration::ZERO));
    if *context.phase.borrow() > RunPhase::Starting { time.as_secs_f64() } else { 0.0 }
}

pub fn note_silence(context: &RunContext, handle: &RemoteAgentHandle) {
    if let Some((silence, end)) = handle.channel.longest_silence.get().filter(|(it, _)| *it > SILENCE_WARNING_THRESHOLD)
    {
        context.recorder.note(format!(
            "Nothing was heard from the host {} for {silence:.1?}, until {:.1} s. What went wrong in that time may be \
            a fault of the testbed.",
            handle.name,
            measured_s_at(context, end)
        ));
    }
}

impl AgentPool {
    pub(super) fn mark_lost(&self, context: &RunContext, handle: &RemoteAgentHandle, since: Instant, how: &str) {
        let time = measured_s_at(context, since);
        handle.lost_at_s.send_replace(Some(time));
        // One that gives up has said why.
        let text = handle.failure.take().unwrap_or_else(|| {
            let text = format!(
                "host {} was lost at {time:.1} s: {how}. That is a fault of the testbed, not of the service. The \
                other hosts' data is kept, but no later operation, and nothing is judged",
                handle.name
            );
            context.recorder.note(format!("The {text}."));
            format!("the {text}")
        });
        self.testbed_failure.get_or_init(|| text);
    }

    /// The answers of those that are not lost, by machine.
    async fn request_reachable<T: DeserializeOwned>(
        &self,
        call: impl Fn(usize) -> RemoteAgentRequest,
    ) -> Result<BTreeMap<usize, T>> {
        let ask = async |(&machine, handle): (&usize, &RemoteAgentHandle)| {
            anyhow::Ok(handle.unless_lost(handle.request(call(machine))).await?.map(|answer| (machine, answer)))
        };
        Ok(try_join_all(self.agents.iter().map(&ask)).await?.into_iter().flatten().collect())
    }

    /// Compares what each machine has sent with what has come. An outage loses the host that most outages were at.
    pub(super) async fn check_frame_loss(&self, context: &RunContext) -> Result<()> {
        let own = self.tunnel.sent_frames();
        let mut sent: BTreeMap<_, BTreeMap<usize, SentFrameCount>> =
            self.request_reachable(|_| RemoteAgentRequest::CountSentFrames).await?;
        sent.insert(CONTROLLER, own);
        let sent_to = |to| sent.iter().filter_map(|(&from, all)| Some((from, *all.get(&to)?))).collect();
        let mut missed: BTreeMap<_, FrameLossReport> =
            self.request_reachable(|to| RemoteAgentRequest::CountLostFrames(sent_to(to))).await?;
        missed.insert(CONTROLLER, self.tunnel.lost_frames(&sent_to(CONTROLLER)));
        if let frames @ 1.. = missed.values().map(|it| it.frames).sum::<u64>() {
            context
                .recorder
                .note(format!("The real network between the hosts lost {frames} frames that no fault asked for."));
        }
        let mut outages = BTreeMap::<usize, Vec<(Duration, usize)>>::new();
        for (&to, &(from, age)) in missed.iter().flat_map(|(to, it)| it.outages.iter().map(move |outage| (to, outage)))
        {
            outages.entry(from).or_default().push((age, to));
            outages.entry(to).or_default().push((age, from));
        }
        outages.remove(&CONTROLLER);
        let worst =
            outages.into_iter().max_by_key(|(_, all)| all.len()).filter(|_| self.testbed_failure.get().is_none());
        if let Some((machine, (age, other))) = worst.and_then(|(machine, all)| Some((machine, all.into_iter().max()?)))
        {
            let other = self.agents.get(&other).map_or("this machine", |handle| &handle.name);
            let how = format!("the real network between it and {other} let no UDP through for a time");
            self.agents[&machine].failure.take();
            self.mark_lost(context, &self.agents[&machine], Instant::now() - age, &how);
        }
        Ok(())
    }
}
