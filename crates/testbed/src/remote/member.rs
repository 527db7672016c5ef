//! One agent, as the controller has it. Its nodes' states are mirrored, so that the rest of the director sees all alike.

use super::Agent;
use super::line::{Line, Traffic};
use super::protocol::{Call, Cue, Entry};
use crate::director::{Act, Shared, Stage};
use anyhow::{Result, anyhow};
use results::service::{self, Record};
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::cell::{Cell, OnceCell, RefCell};
use std::time::{Duration, SystemTime};
use tokio::sync::{oneshot, watch};

/// The quickest of so many readings of a clock counts.
const READINGS: usize = 8;

pub struct Member {
    pub name: String,
    machine: usize,
    cores: f64,
    memory: u64,
    /// One way.
    delay: Duration,
    pub line: Line,
    calls: Cell<u64>,
    waiting: RefCell<FxHashMap<u64, oneshot::Sender<Result<Value, String>>>>,
    /// At the start.
    pub reading: Cell<Option<Reading>>,
    /// What its clock has gained since then, in seconds.
    drift: Cell<Option<f64>>,
    /// Its traffic when the measured time began, and when that ended.
    traffic: [OnceCell<Traffic>; 2],
    /// The run's id for each firing of its own.
    firings: RefCell<FxHashMap<u64, u64>>,
    /// Why the run cannot go on, if it has said so.
    pub failure: Cell<Option<String>>,
    /// When it was last heard, if it is lost.
    pub lost_s: watch::Sender<Option<f64>>,
}

/// How far a machine's clocks are ahead of the controller's, in seconds.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub age: f64,
    date: f64,
    /// The most by which both can be off.
    pub error: f64,
}

pub fn date() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

impl Member {
    pub fn new(Agent { machine, name, line, cores, memory }: Agent, delay: Duration, patience: Duration) -> Self {
        let (calls, waiting, reading, drift, traffic, firings, failure, lost_s) = Default::default();
        let line = Line::new(line, patience);
        Self {
            name,
            machine,
            cores,
            memory,
            delay,
            line,
            calls,
            waiting,
            reading,
            drift,
            traffic,
            firings,
            failure,
            lost_s,
        }
    }

    /// Never ends if the machine is lost, as the run is then about to.
    pub async fn ask<T: DeserializeOwned>(&self, call: Call) -> Result<T> {
        let (number, (sender, reply)) = (self.calls.replace(self.calls.get() + 1), oneshot::channel());
        self.waiting.borrow_mut().insert(number, sender);
        self.line.send(&Cue::Call(number, call));
        Ok(serde_json::from_value(reply.await?.map_err(|reason| anyhow!("on {}: {reason}", self.name))?)?)
    }

    pub async fn read_clock(&self, stage: &Stage) -> Result<Reading> {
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

    pub fn hear(&self, stage: Shared, entries: Vec<Entry>) {
        let (ahead, mut records) = (self.reading.get().map_or(0.0, |reading| reading.age), Vec::new());
        let name = |node: usize| stage.nodes[node].name.clone();
        for entry in entries {
            match entry {
                Entry::Reply(number, reply) => drop(self.waiting.borrow_mut().remove(&number).map(|it| it.send(reply))),
                Entry::State(node, state) => {
                    let was_ready = stage.nodes[node].state.send_replace(state).is_ready;
                    if !state.is_member || (state.is_ready && !was_ready) {
                        stage.control.set_member(node, state.is_member);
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
                Entry::EarlyEnd(time_s, reason) => {
                    let error = anyhow!("on {}: {reason}", self.name);
                    stage.spawn(super::troupe::fail_unless_fault_before(stage, time_s, error))
                }
                Entry::Failed(reason) => {
                    let text = format!("on {}: {reason}", self.name);
                    self.failure.set(Some(text.clone()));
                    stage.fail(anyhow!(text))
                }
            }
        }
        stage.recorder.record_all(records);
    }

    fn row_of(&self, stage: &Stage, hit: service::Fault) -> service::Fault {
        let id = *self.firings.borrow_mut().entry(hit.id).or_insert_with(|| stage.next_firing());
        let evidence = hit.evidence.map(|evidence| format!("{evidence}; fired on {}", self.name));
        service::Fault { id, evidence, ..hit }
    }

    /// Gives `None` if the machine is lost first.
    pub async fn unless_lost<T>(&self, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        let mut lost_s = self.lost_s.subscribe();
        tokio::select! {
            biased;
            _ = lost_s.wait_for(Option::is_some) => Ok(None),
            done = work => done.map(Some),
        }
    }

    /// Fetches what it has kept, and reads its clock again.
    pub async fn gather(&self, stage: &Stage) -> Result<()> {
        while self.ask(Call::Fetch).await? {}
        let last = self.read_clock(stage).await?;
        self.drift.set(self.reading.get().map(|first| last.age - first.age));
        Ok(())
    }

    /// Only the first count in the measured time is kept, and the first after it.
    pub fn count_traffic(&self, act: Act) {
        self.traffic[usize::from(act > Act::Measuring)].get_or_init(|| self.line.traffic.get());
    }

    pub fn nodes(&self, stage: &Stage) -> String {
        let own = stage.variant.layout.nodes().iter().filter(|place| place.machine == self.machine);
        own.map(|place| &*place.name).collect::<Vec<_>>().join(", ")
    }

    pub fn describe(&self, stage: &Stage) {
        let (first, millis) = (self.reading.get(), |seconds: f64| 1e3 * seconds);
        let measured = self.traffic[0].get().zip(self.traffic[1].get());
        stage.recorder.record(Record::Machine(service::Machine {
            name: self.name.clone(),
            nodes: self.nodes(stage),
            cores: self.cores,
            memory: self.memory,
            delay_ms: millis(self.delay.as_secs_f64()),
            clock_offset_ms: first.map(|first| millis(first.date)),
            clock_error_ms: first.map(|first| millis(first.error)),
            clock_drift_ms: self.drift.get().map(millis),
            control_messages: measured.map(|(before, after)| after.messages - before.messages),
            control_bytes: measured.map(|(before, after)| after.bytes - before.bytes),
            total_bytes: self.line.traffic.get().bytes,
            lost_s: *self.lost_s.borrow(),
        }));
    }
}
