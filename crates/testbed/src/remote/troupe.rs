//! The controller's side. It mirrors the states of the nodes, so that the rest of the director sees them all alike.

use super::line::{Line, Traffic};
use super::protocol::{Call, Cue, Entry, Hit, Part};
use super::{Agent, CONTROLLER, Fleet, Tunnel};
use crate::director::{Act, Script, Shared, Stage};
use crate::network::{self, Rule};
use anyhow::{Result, anyhow};
use futures_util::future::{join_all, try_join_all};
use results::service::{self, Record};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io::{PipeReader, Read};
use std::sync::Arc;
use std::time::{Duration, SystemTime};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep_until};

/// The quickest of so many readings of a clock counts.
const READINGS: usize = 8;

pub struct Troupe {
    pub tunnel: Arc<dyn Tunnel>,
    /// By machine.
    members: BTreeMap<usize, Member>,
    notes: Vec<String>,
    /// Gets a byte when the user interrupts.
    interruption: PipeReader,
}

struct Member {
    name: String,
    cores: f64,
    memory: u64,
    /// One way.
    delay: Duration,
    line: Line,
    calls: Cell<u64>,
    waiting: RefCell<FxHashMap<u64, oneshot::Sender<Result<Value, String>>>>,
    /// At the start.
    reading: OnceCell<Reading>,
    /// Its traffic when the measured time began, and when that ended.
    traffic: [OnceCell<Traffic>; 2],
    /// The run's id for each firing of its own.
    firings: RefCell<FxHashMap<u64, u64>>,
    is_lost: watch::Sender<bool>,
}

/// How far a machine's clocks are ahead of the controller's, in seconds.
#[derive(Clone, Copy)]
struct Reading {
    age: f64,
    date: f64,
    /// The most by which both can be off.
    error: f64,
}

pub fn date() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Member {
    /// Never ends if the machine is lost, as the run is then about to.
    async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        let (number, (sender, reply)) = (self.calls.replace(self.calls.get() + 1), oneshot::channel());
        self.waiting.borrow_mut().insert(number, sender);
        self.line.send(&Cue::Call(number, call));
        Ok(serde_json::from_value(reply.await?.map_err(|reason| anyhow!("on {}: {reason}", self.name))?)?)
    }

    async fn read_clock(&self, stage: &Stage) -> Result<Reading> {
        let mut best = Reading { age: 0.0, date: 0.0, error: f64::MAX };
        for _ in 0..READINGS {
            let (sent, today) = (stage.age(), date());
            let (age, date): (f64, f64) = self.ask(Call::Clock).await?;
            let error = (stage.age() - sent) / 2.0;
            if error < best.error {
                best = Reading { age: age - sent - error, date: date - today - error, error };
            }
        }
        Ok(best)
    }

    fn hear(&self, stage: Shared, entries: Vec<Entry>) {
        let (ahead, mut records) = (self.reading.get().map_or(0.0, |reading| reading.age), Vec::new());
        let name = |node: usize| stage.nodes[node].name.clone();
        for entry in entries {
            match entry {
                Entry::Reply(number, reply) => drop(self.waiting.borrow_mut().remove(&number).map(|it| it.send(reply))),
                Entry::State(node, state) => {
                    let was_ready = stage.nodes[node].state.send_replace(state).is_ready;
                    if state.is_ready && !was_ready {
                        stage.control.set_member(node, true);
                    }
                    stage.control.set_up(node, state.is_ready && !state.is_doomed());
                }
                Entry::Sample(time, node, sensor, value) => records.push(Record::Sample {
                    time_s: time - ahead,
                    node: name(node),
                    sensor: sensor.into(),
                    value,
                }),
                Entry::Log(time, node, line) => {
                    records.push(Record::Log { time_s: time - ahead, node: name(node), line })
                }
                Entry::Heard(node, line) => stage.show_log_line(node, &line),
                Entry::Hit(hit) => records.push(Record::Fault(self.row_of(stage, *hit))),
                Entry::Note(text, fails) => records.push(Record::Note { text, fails }),
                Entry::News(line) => stage.news.borrow_mut().push(line),
                Entry::Failed(reason) => stage.fail(anyhow!("on {}: {reason}", self.name)),
            }
        }
        stage.recorder.record_all(records);
    }

    fn row_of(&self, stage: &Stage, hit: Hit) -> service::Fault {
        let Hit { id, hit, name, kind, corrective, node, start_s, end_s, applied, evidence, undo } = hit;
        let id = *self.firings.borrow_mut().entry(id).or_insert_with(|| stage.next_firing());
        let evidence = evidence.map(|evidence| format!("{evidence}; fired on {}", self.name));
        service::Fault { id, hit, name, kind: kind.name(), corrective, node, start_s, end_s, applied, evidence, undo }
    }

    /// Fetches what it has kept, and reads its clock again.
    async fn gather(&self, stage: &Stage) -> Option<Reading> {
        let (mut is_lost, fetch) = (self.is_lost.subscribe(), async {
            while self.ask(Call::Fetch).await.ok()? {}
            self.read_clock(stage).await.ok()
        });
        tokio::select! {
            reading = fetch => reading,
            _ = is_lost.wait_for(|is_lost| *is_lost) => None,
        }
    }

    fn lost_at(&self, stage: &Stage) -> Option<f64> {
        let heard = self.line.last_heard.get().saturating_duration_since(stage.instant_of(Duration::ZERO));
        let has_begun = *stage.act.borrow() > Act::Starting;
        self.is_lost.borrow().then_some(if has_begun { heard.as_secs_f64() } else { 0.0 })
    }
}

impl Troupe {
    /// Gives each agent its part. The variant has been spread over the fleet.
    pub fn new(
        Fleet { agents, machine_of, delays, tunnel, notes }: Fleet,
        script: Script,
        interruption: PipeReader,
    ) -> Self {
        let Script { file, variant, seed, .. } = script;
        let enrol = |Agent { machine, name, line, cores, memory }| {
            let line = Line::new(line, variant.patience());
            line.send(&Part {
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
            let (calls, waiting, reading, traffic, firings, is_lost) = Default::default();
            let delay = delays[CONTROLLER][machine];
            (machine, Member { name, cores, memory, delay, line, calls, waiting, reading, traffic, firings, is_lost })
        };
        let mut troupe = Self { tunnel, members: agents.into_iter().map(enrol).collect(), notes, interruption };
        troupe.notes.extend(network::excess_delay(variant, seed, &delays));
        troupe
    }

    /// Hears the agents while the play lasts, and then fetches what they have, however it has ended.
    pub async fn attend(&'static self, stage: Shared, play: impl Future<Output = Result<()>>) -> Result<()> {
        for member in self.members.values() {
            stage.spawn(async move {
                let how = member.line.carry(|entries| member.hear(stage, entries)).await;
                member.is_lost.send_replace(true);
                let (name, time) = (&member.name, member.lost_at(stage).unwrap_or_default());
                let text = format!(
                    "The host {name} was lost at {time:.1} s: {how:#}. That is a fault of the testbed, not of the \
                    service. The other hosts' data is kept, but no later operation, and nothing is judged"
                );
                stage.recorder.object(format!("{text}."));
                Err(anyhow!(text))
            });
        }
        let (mut interruption, (tell, interrupted)) = (self.interruption.try_clone()?, oneshot::channel());
        std::thread::Builder::new().spawn(move || interruption.read(&mut [0]).map(|_| tell.send(())))?;
        let ended = tokio::select! {
            played = play => played,
            _ = interrupted => Err(anyhow!("")),
        };
        self.enter(Act::Healing);
        let readings = join_all(self.members.values().map(|member| member.gather(stage))).await;
        self.members.iter().zip(readings).for_each(|((&machine, member), last)| describe(stage, machine, member, last));
        // One that is lost only now has taken its samples with it.
        let lost = self.members.values().find(|member| *member.is_lost.borrow());
        ended.and(lost.map_or(Ok(()), |it| {
            Err(anyhow!("the host {} was lost at the end, which is a fault of the testbed", it.name))
        }))
    }

    /// Returns when all the agents have set up their hosts, and their clocks are known.
    pub async fn meet(&self, stage: &Stage) -> Result<()> {
        self.notes.iter().for_each(|note| stage.recorder.note(note.clone()));
        let nodes =
            self.members.iter().map(|(&machine, member)| format!("{} has {}", member.name, nodes_on(stage, machine)));
        stage.recorder.note(format!("The nodes are on other hosts: {}.", nodes.collect::<Vec<_>>().join("; ")));
        let read = async |member: &Member| member.read_clock(stage).await.map(|it| member.reading.set(it).ok());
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
        let reading = |member: &Member| member.reading.get().map_or((0.0, 0.0), |it| (it.age, it.error));
        let lead = 0.05 + 4.0 * self.members.values().map(|member| reading(member).1).fold(0.0, f64::max);
        let (origin, age) = (Instant::now() + Duration::from_secs_f64(lead), stage.age() + lead);
        try_join_all(self.members.values().map(|member| member.ask::<()>(Call::Begin(age + reading(member).0))))
            .await?;
        sleep_until(origin).await;
        Ok(origin)
    }

    pub fn enter(&self, act: Act) {
        for member in self.members.values() {
            member.traffic[usize::from(act > Act::Measuring)].get_or_init(|| member.line.traffic.get());
            member.line.send(&Cue::Act(act));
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

fn nodes_on(stage: &Stage, machine: usize) -> String {
    let own = stage.variant.layout.nodes().iter().filter(|place| place.machine == machine);
    own.map(|place| &*place.name).collect::<Vec<_>>().join(", ")
}

fn describe(stage: &Stage, machine: usize, member: &Member, last: Option<Reading>) {
    let (first, millis) = (member.reading.get(), |seconds: f64| 1e3 * seconds);
    let measured = member.traffic[0].get().zip(member.traffic[1].get());
    stage.recorder.record(Record::Machine(service::Machine {
        name: member.name.clone(),
        nodes: nodes_on(stage, machine),
        cores: member.cores,
        memory: member.memory,
        delay_ms: millis(member.delay.as_secs_f64()),
        clock_offset_ms: first.map(|first| millis(first.date)),
        clock_error_ms: first.map(|first| millis(first.error)),
        clock_drift_ms: first.zip(last).map(|(first, last)| millis(last.age - first.age)),
        control_messages: measured.map(|(before, after)| after.messages - before.messages),
        control_bytes: measured.map(|(before, after)| after.bytes - before.bytes),
        total_bytes: member.line.traffic.get().bytes,
        lost_s: member.lost_at(stage),
    }));
}
