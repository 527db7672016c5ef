//! Faults of the testbed itself, for which the service must not be blamed: a host that is lost or stands still, and a
//! real network that drops frames.

use super::member::Member;
use super::protocol::Call;
use super::{CONTROLLER, Missed, Sent, Troupe};
use crate::director::{Act, Stage};
use anyhow::Result;
use futures_util::future::try_join_all;
use serde::de::DeserializeOwned;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::time::Instant;

/// Twice the longest time between heartbeats.
const NOTABLE_SILENCE: Duration = Duration::from_secs(2);

/// In the measured time, or 0 before that.
fn time_of(stage: &Stage, instant: Instant) -> f64 {
    let time = instant.saturating_duration_since(stage.instant_of(Duration::ZERO));
    if *stage.act.borrow() > Act::Starting { time.as_secs_f64() } else { 0.0 }
}

pub fn note_silence(stage: &Stage, member: &Member) {
    if let Some((silence, end)) = member.line.longest_silence.get().filter(|(it, _)| *it > NOTABLE_SILENCE) {
        stage.recorder.note(format!(
            "Nothing was heard from the host {} for {silence:.1?}, until {:.1} s. What went wrong in that time may be \
            a fault of the testbed.",
            member.name,
            time_of(stage, end)
        ));
    }
}

impl Troupe {
    pub(super) fn lose(&self, stage: &Stage, member: &Member, since: Instant, how: &str) {
        let time = time_of(stage, since);
        member.lost_s.send_replace(Some(time));
        // One that gives up has said why.
        let text = member.failure.take().unwrap_or_else(|| {
            let text = format!(
                "host {} was lost at {time:.1} s: {how}. That is a fault of the testbed, not of the service. The \
                other hosts' data is kept, but no later operation, and nothing is judged",
                member.name
            );
            stage.recorder.note(format!("The {text}."));
            format!("the {text}")
        });
        self.loss.get_or_init(|| text);
    }

    /// The answers of those that are not lost, by machine.
    async fn ask_those_left<T: DeserializeOwned>(&self, call: impl Fn(usize) -> Call) -> Result<BTreeMap<usize, T>> {
        let ask = async |(&machine, member): (&usize, &Member)| {
            anyhow::Ok(member.unless_lost(member.ask(call(machine))).await?.map(|answer| (machine, answer)))
        };
        Ok(try_join_all(self.members.iter().map(&ask)).await?.into_iter().flatten().collect())
    }

    /// Compares what each machine has sent with what has come. An outage loses the host that most outages were at.
    pub(super) async fn count_frames(&self, stage: &Stage) -> Result<()> {
        let own = self.tunnel.sent();
        let mut sent: BTreeMap<_, BTreeMap<usize, Sent>> = self.ask_those_left(|_| Call::Sent).await?;
        sent.insert(CONTROLLER, own);
        let sent_to = |to| sent.iter().filter_map(|(&from, all)| Some((from, *all.get(&to)?))).collect();
        let mut missed: BTreeMap<_, Missed> = self.ask_those_left(|to| Call::Missed(sent_to(to))).await?;
        missed.insert(CONTROLLER, self.tunnel.missed(&sent_to(CONTROLLER)));
        if let frames @ 1.. = missed.values().map(|it| it.frames).sum::<u64>() {
            stage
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
        let worst = outages.into_iter().max_by_key(|(_, all)| all.len()).filter(|_| self.loss.get().is_none());
        if let Some((machine, (age, other))) = worst.and_then(|(machine, all)| Some((machine, all.into_iter().max()?)))
        {
            let other = self.members.get(&other).map_or("this machine", |member| &member.name);
            let how = format!("the real network between it and {other} let no UDP through for a time");
            self.members[&machine].failure.take();
            self.lose(stage, &self.members[&machine], Instant::now() - age, &how);
        }
        Ok(())
    }
}
