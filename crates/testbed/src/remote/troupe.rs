//! The controller's side: what it does with all the agents together.

use super::member::Member;
use super::protocol::{Call, Cue, Part};
use super::{Agent, CONTROLLER, Fleet, Tunnel, losses};
use crate::director::{Act, Script, Shared, Stage};
use crate::network::{self, Rule};
use anyhow::{Error, Result, anyhow};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, stream};
use serde::de::DeserializeOwned;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io::{PipeReader, Read};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

/// NATS drops a client for which 64 MiB are waiting, so only so many hosts are fetched from at once.
const FETCHES: usize = 32;

pub struct Troupe {
    pub tunnel: Arc<dyn Tunnel>,
    /// By machine.
    pub(super) members: BTreeMap<usize, Member>,
    /// The first fault of the testbed itself, in words.
    pub(super) loss: OnceCell<String>,
    notes: Vec<String>,
    /// Gets a byte when the user interrupts.
    interruption: PipeReader,
}

impl Troupe {
    /// Gives each agent its part. The variant has been spread over the fleet.
    pub fn new(
        Fleet { agents, machine_of, delays, tunnel, mut notes }: Fleet,
        script: Script,
        interruption: PipeReader,
    ) -> Self {
        let Script { file, variant, seed, .. } = script;
        let enrol = |agent: Agent| {
            let machine = agent.machine;
            let member = Member::new(agent, delays[CONTROLLER][machine], variant.patience());
            member.line.send(&Part {
                path: file.path().into(),
                text: file.text().into(),
                directory: file.directory.clone(),
                variant: variant.name.clone(),
                vars: variant.portable_vars(),
                seed,
                is_controlled: variant.experiment.is_controlled,
                machine,
                machine_of: machine_of.clone(),
                delays: delays[machine].clone(),
            });
            (machine, member)
        };
        notes.extend(network::excess_delay(variant, seed, &delays));
        Self { tunnel, members: agents.into_iter().map(enrol).collect(), loss: OnceCell::new(), notes, interruption }
    }

    /// Hears the agents while the play lasts, and then fetches what they have, however it has ended.
    pub async fn attend(&'static self, stage: Shared, play: impl Future<Output = Result<()>>) -> Result<()> {
        for member in self.members.values() {
            stage.spawn(async move {
                let how = member.line.carry(|entries| member.hear(stage, entries)).await;
                self.lose(stage, member, member.line.last_heard.get(), &format!("{how:#}"));
                Err(how)
            });
        }
        let (mut interruption, (tell, interrupted)) = (self.interruption.try_clone()?, oneshot::channel());
        std::thread::Builder::new().spawn(move || interruption.read(&mut [0]).map(|_| tell.send(())))?;
        let ended = tokio::select! {
            played = play => played,
            _ = interrupted => Err(anyhow!("")),
        };
        for member in self.members.values() {
            member.count_traffic(Act::Healing);
            member.line.send(&Cue::Stop);
            losses::note_silence(stage, member);
        }
        let fetches = stream::iter(self.members.values()).map(|member| member.unless_lost(member.gather(stage)));
        let gathered: Vec<_> = fetches.buffer_unordered(FETCHES).collect().await;
        let counted = self.count_frames(stage).await;
        self.members.values().for_each(|member| member.describe(stage));
        // Whatever else has gone wrong may have come of that.
        let loss = self.loss.get().map_or(Ok(()), |text| Err(anyhow!(text.clone())));
        loss.and(ended).and(gathered.into_iter().try_for_each(|fetched| fetched.map(drop))).and(counted)
    }

    /// Returns when all the agents have set up their hosts, and their clocks are known.
    pub async fn meet(&self, stage: &Stage) -> Result<()> {
        self.notes.iter().for_each(|note| stage.recorder.note(note.clone()));
        let nodes = self.members.values().map(|member| format!("{} has {}", member.name, member.nodes(stage)));
        stage.recorder.note(format!("The nodes are on other hosts: {}.", nodes.collect::<Vec<_>>().join("; ")));
        let read = async |member: &Member| member.read_clock(stage).await.map(|it| member.reading.set(Some(it)));
        try_join_all(self.members.values().map(&read)).await.map(drop)
    }

    pub async fn ask<T: DeserializeOwned>(&self, machine: usize, call: Call) -> Result<T> {
        self.members[&machine].ask(call).await
    }

    pub async fn ask_all(&self, call: impl Fn() -> Call) -> Result<()> {
        try_join_all(self.members.values().map(|member| member.ask::<()>(call()))).await.map(drop)
    }

    /// The barrier: sets one moment for all, a little ahead, and returns when that has come.
    pub async fn begin(&self, stage: &Stage) -> Result<Instant> {
        let start = Instant::now();
        self.ask_all(|| Call::Report).await?;
        let lead = Duration::from_millis(50) + 2 * start.elapsed();
        let (origin, age) = (Instant::now() + lead, stage.age() + lead.as_secs_f64());
        let own_age = |member: &Member| age + member.reading.get().unwrap_or_default().age;
        try_join_all(self.members.values().map(|member| member.ask::<()>(Call::Begin(own_age(member))))).await?;
        sleep_until(origin).await;
        Ok(origin)
    }

    pub fn enter(&self, act: Act) {
        for member in self.members.values() {
            member.count_traffic(act);
            member.line.send(&Cue::Act(act));
            if act == Act::Measuring {
                member.line.longest_silence.take();
            }
        }
    }

    pub fn tell_of_first_firing(&self) {
        self.members.values().for_each(|member| member.line.send(&Cue::Fired));
    }

    /// A frame meets its conditions on the machine that sends it. Returns how many the rule's paths have had there.
    pub async fn set_rule(&self, stage: &Stage, name: (u64, usize), rule: &Rule, is_imposed: bool) -> Result<u64> {
        let mut by_machine = BTreeMap::<usize, Rule>::new();
        for &path in &rule.paths {
            let own = || Rule { paths: Default::default(), conditions: rule.conditions };
            by_machine.entry(stage.variant.layout.hosts[path.0].machine).or_insert_with(own).paths.insert(path);
        }
        by_machine.remove(&CONTROLLER);
        let set = |(machine, own)| self.ask::<u64>(machine, Call::SetRule(name, is_imposed.then_some(own)));
        Ok(try_join_all(by_machine.into_iter().map(set)).await?.into_iter().sum())
    }
}

/// For a node that has ended at `time_s`. Its agent knew of no fault, but one on another machine may have been quicker
/// than the word of it.
pub async fn fail_unless_fault_before(stage: Shared, time_s: f64, error: Error) -> Result<()> {
    let Some(troupe) = stage.role.troupe() else { return Err(error) };
    troupe.ask_all(|| Call::Report).await?;
    let doubt = troupe.members.values().filter_map(|member| Some(member.reading.get()?.error)).fold(0.0, f64::max);
    let sql = format!("SELECT 1 FROM faults WHERE start_s <= {} LIMIT 1", time_s + 2.0 * doubt);
    if stage.recorder.query(&sql).await?.rows.is_empty() { Err(error) } else { Ok(()) }
}
