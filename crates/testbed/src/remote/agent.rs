//! An agent's side. It obeys the controller's cues, and reports in batches. When the controller is lost its stage
//! ends, and with that its nodes and all their faults.

use super::Tunnel;
use super::line::Line;
use super::protocol::{Call, Cue, Entry};
use super::rules::Wanted;
use crate::director::{Act, Shared, State};
use crate::faults::{self, Doing};
use crate::file::Variant;
use crate::sensors;
use anyhow::{Context, Result};
use results::service::Record;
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
const BATCH: Duration = Duration::from_millis(50);
/// About so many bytes are fetched at a time.
const PAGE: usize = 256 << 10;
const CANNOT_KEEP: &str = "cannot keep samples and logs in the temporary directory";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stand {
    SettingUp,
    SetUp,
    /// Its own rules are over, and their faults taken back.
    Done,
    /// They are dropped, however far they have come.
    Stopped,
}

/// By their host and their name.
type Doings = FxHashMap<(usize, (u64, usize)), Doing>;

pub struct Understudy {
    pub tunnel: Arc<dyn Tunnel>,
    line: Line,
    outbox: Arc<Mutex<Outbox>>,
    /// Where fetching has come to in what is kept.
    kept: RefCell<BufReader<File>>,
    /// Of each host, as the controller is known to have it.
    states: RefCell<Vec<Option<State>>>,
    doings: RefCell<Doings>,
    stand: watch::Sender<Stand>,
}

struct Outbox {
    wanted: Wanted,
    hosts: FxHashMap<String, usize>,
    due: Vec<Entry>,
    /// What stays here until the end, a line each.
    kept: BufWriter<File>,
}

impl Outbox {
    fn take(&mut self, record: &Record) -> Result<()> {
        let time = |seconds: f64| (seconds * 1e6).round() / 1e6;
        let (entry, is_due) = match record {
            Record::Sample { time_s, node, sensor, value } => (
                Entry::Sample(time(*time_s), self.hosts[&**node], sensor.to_string(), *value),
                self.wanted.sensors.iter().any(|name| *name == **sensor),
            ),
            Record::Log { time_s, node, line } => {
                (Entry::Log(time(*time_s), self.hosts[&**node], line.clone()), self.wanted.has_all_logs)
            }
            Record::Fault(row) => (Entry::Hit(row.clone().into()), true),
            Record::Note { text, fails } => (Entry::Note(text.clone(), *fails), true),
            _ => return Ok(()),
        };
        if is_due {
            self.due.push(entry);
            return Ok(());
        }
        writeln!(self.kept, "{}", json!(entry)).context(CANNOT_KEEP)
    }
}

fn lock(outbox: &Mutex<Outbox>) -> MutexGuard<'_, Outbox> {
    outbox.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Understudy {
    pub fn new(variant: &Variant, line: UnixStream, tunnel: Arc<dyn Tunnel>) -> Result<Self> {
        let (file, hosts) = (tempfile::NamedTempFile::new()?, &variant.layout.hosts);
        let outbox = Outbox {
            wanted: Wanted::of(variant)?,
            hosts: hosts.iter().map(|place| place.name.clone()).zip(0..).collect(),
            due: Vec::new(),
            kept: BufWriter::new(file.reopen()?),
        };
        Ok(Self {
            tunnel,
            line: Line::new(line, variant.patience()),
            outbox: Arc::new(outbox.into()),
            kept: BufReader::new(file.into_file()).into(),
            states: vec![Some(State::default()); hosts.len()].into(),
            doings: RefCell::default(),
            stand: watch::Sender::new(Stand::SettingUp),
        })
    }

    /// To be shown all that is recorded.
    pub fn tap(&self) -> impl Fn(&Record) + Send + Sync + use<> {
        let outbox = self.outbox.clone();
        move |record| {
            let mut outbox = lock(&outbox);
            if let Err(error) = outbox.take(record) {
                outbox.due.push(Entry::Failed(format!("{error:#}")));
            }
        }
    }

    /// Sends all that is due, so that the controller knows of it before it reads `last`.
    fn report(&self, stage: Shared, last: impl IntoIterator<Item = Entry>) {
        let mut entries = std::mem::take(&mut lock(&self.outbox).due);
        for (index, (node, told)) in stage.nodes.iter().zip(&mut *self.states.borrow_mut()).enumerate() {
            entries.extend((told.replace(node.now()) != *told).then_some(Entry::State(index, node.now())));
        }
        entries.extend(stage.news.take().into_iter().map(Entry::News).chain(last));
        if !entries.is_empty() {
            self.line.send(&entries);
        }
    }

    /// Until the controller has gone. A play that fails is reported, and its logs can still be fetched.
    pub async fn attend(&'static self, stage: Shared, play: impl Future<Output = Result<()>>) {
        // Rules go on hearing a log that has grown too long to be recorded.
        stage.watch_logs(|node, line| {
            let Outbox { wanted, due, .. } = &mut *lock(&self.outbox);
            due.extend(wanted.lines.is_match(line).then(|| Entry::Heard(node, line.into())));
            true
        });
        let play = async {
            tokio::select! {
                biased;
                () = self.until(Stand::Stopped) => {}
                played = play => self.report(stage, played.err().map(|error| Entry::Failed(format!("{error:#}")))),
            }
            self.reach(Stand::Done);
            pending().await
        };
        let report = async {
            let mut ticks = interval(BATCH);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                self.report(stage, None);
            }
        };
        tokio::select! {
            _ = self.line.carry(|cue| self.obey(stage, cue)) => {}
            () = play => {}
            () = report => {}
        }
    }

    /// When its hosts are set up. It never ends but by an error, as the nodes can still fail.
    pub async fn play(&self, stage: Shared) -> Result<()> {
        self.reach(Stand::SetUp);
        stage.until(Act::Measuring).await;
        faults::run_all(stage).await?;
        self.reach(Stand::Done);
        pending().await
    }

    /// For a node that has failed before any fault that is known here.
    pub fn report_early_end(&self, stage: Shared, reason: String) {
        self.report(stage, Some(Entry::EarlyEnd(stage.now(), reason)));
    }

    fn obey(&'static self, stage: Shared, cue: Cue) {
        match cue {
            Cue::Act(act) => stage.enter(act),
            Cue::Fired => stage.firings.update(|count| count.max(1)),
            Cue::Stop => self.reach(Stand::Stopped),
            Cue::Call(number, call) => stage.spawn(async move {
                let reply = self.answer(stage, call).await.map_err(|error| format!("{error:#}"));
                self.report(stage, Some(Entry::Reply(number, reply)));
                Ok(())
            }),
        }
    }

    fn reach(&self, stand: Stand) {
        self.stand.send_modify(|now| *now = stand.max(*now));
    }

    async fn until(&self, stand: Stand) {
        // The sender is this one's own, and so cannot be gone.
        let _ = self.stand.subscribe().wait_for(|now| *now >= stand).await;
    }

    async fn answer(&'static self, stage: Shared, call: Call) -> Result<Value> {
        self.until(Stand::SetUp).await;
        match call {
            Call::Clock => return Ok(json!([stage.age(), super::member::date()])),
            Call::Report => {}
            Call::BringUp(node) => stage.bring_up(node).await?,
            Call::RunPreludes => stage.run_preludes().await?,
            Call::StartSensors => sensors::start(stage).await?,
            Call::Begin(age) => {
                stage.set_origin(stage.instant_at_age(age));
                stage.spawn(async move {
                    sleep_until(stage.instant_of(Duration::ZERO)).await;
                    stage.enter(Act::Measuring);
                    Ok(())
                })
            }
            Call::Perform { host, name, step } => {
                let known = self.doings.borrow_mut().remove(&(host, name));
                let mut doing = known.unwrap_or_else(|| Doing::new(stage, host, name));
                let done = doing.perform(*step).await;
                self.doings.borrow_mut().insert((host, name), doing);
                // The controller has foreseen what would come of it, perhaps wrongly.
                self.states.borrow_mut()[host] = None;
                return Ok(done?.into());
            }
            Call::SetRule(name, rule) => return Ok(stage.switch()?.set_rule(name, rule).into()),
            Call::Finish => {
                self.until(Stand::Done).await;
                stage.await_comebacks().await;
                stage.note_the_end();
            }
            Call::Fetch => return Ok(self.fetch(stage).context(CANNOT_KEEP)?.into()),
            Call::Sent => return Ok(json!(self.tunnel.sent())),
            Call::Missed(sent) => return Ok(json!(self.tunnel.missed(&sent))),
        }
        Ok(Value::Null)
    }

    /// Returns whether there is more.
    fn fetch(&self, stage: Shared) -> io::Result<bool> {
        lock(&self.outbox).kept.flush()?;
        let (mut kept, mut page) = (self.kept.borrow_mut(), String::new());
        while page.len() < PAGE && kept.read_line(&mut page)? > 0 {}
        self.report(stage, page.lines().map(serde_json::from_str).collect::<Result<Vec<_>, _>>()?);
        Ok(page.len() >= PAGE)
    }
}
