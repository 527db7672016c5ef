//! Sends operations when they are due, and records what becomes of each.

use super::pace::{Alarm, Pace};
use super::strain::{Reading, Strain};
use super::{Driver, Order, Orders, Reply, Setting, checker_for};
use crate::file::values::or_millis;
use anyhow::{Context, Result, anyhow, bail};
use dice::Dice;
use futures_util::future::join_all;
use results::service::{Action, Check, Mode, Operation, Outcome, Record};
use std::cell::{Cell, RefCell};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use tokio::sync::Semaphore;
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const STREAM: u64 = 1 << 60;
/// So many operations are sent before the answers to others are looked at.
const BATCH: usize = 64;
/// The rate is looked at, and the record passed on, at least this often.
const TICK: Duration = Duration::from_millis(10);
/// An operation that is sent later than this has been held up by the generator.
const TARDY: f64 = 0.02;
/// In seconds. To set a timer for less takes longer than to wait.
const SHORTEST_SLEEP: f64 = 20e-6;
/// How long a service that is ready may take to answer at the start, and to settle at the end.
const START_UP: Duration = Duration::from_secs(20);
const SETTLING: Duration = Duration::from_secs(60);

const RETRY: Duration = Duration::from_millis(100);

/// The connections to one node.
struct Pool<C> {
    name: Arc<str>,
    idle: RefCell<Vec<C>>,
    permits: Semaphore,
}

/// Is in a count until it is dropped, as an operation may be at any wait.
struct Counted<'a>(&'a Cell<u64>);

impl<'a> Counted<'a> {
    fn among(count: &'a Cell<u64>) -> Self {
        count.update(|count| count + 1);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

pub struct Generator<D: Driver> {
    driver: D,
    setting: Setting,
    targets: Vec<usize>,
    timeout: Duration,
    /// What the service sees added to each member and key, to keep them apart from those of earlier runs.
    offset: i64,
    /// One for each host.
    pools: Vec<Pool<D::Connection>>,
    under_way: Cell<usize>,
    /// Those of them that have no connection yet.
    backlog: Cell<u64>,
    answers: Cell<u64>,
    /// Those that have not been passed on yet.
    records: RefCell<Vec<Record>>,
}

impl<D: Driver> Generator<D> {
    pub async fn serve(driver: D, setting: Setting, orders: &mut Orders) -> Result<()> {
        let connections = setting.workload.connections.unwrap_or(D::CONNECTIONS);
        let pool =
            |name: &str| Pool { name: name.into(), idle: RefCell::default(), permits: Semaphore::new(connections) };
        let outlives_run = setting.layout.hosts.iter().any(|host| host.existing.is_some());
        let offset = if outlives_run { UNIX_EPOCH.elapsed()?.as_micros() as i64 } else { 0 };
        // Operations borrow it for as long as the process lives.
        let this: &'static Self = Box::leak(Box::new(Self {
            driver,
            offset,
            targets: setting.layout.named(&setting.workload.target),
            timeout: or_millis(setting.workload.timeout, 1000),
            pools: setting
                .layout
                .hosts
                .iter()
                .map(|host| pool(&setting.workload.address.map_or(host.name.clone(), |it| it.to_string())))
                .collect(),
            setting,
            under_way: Cell::new(0),
            backlog: Cell::new(0),
            answers: Cell::new(0),
            records: RefCell::default(),
        }));
        while let Some((order, reply)) = orders.recv().await {
            let _ = reply.send(match order {
                Order::Prepare => this.prepare().await,
                Order::Run { origin, duration } => this.run(origin, duration.as_secs_f64()).await,
                Order::Inspect { running } => this.inspect(&running).await,
            });
        }
        Ok(())
    }

    async fn connection(&self, node: usize) -> io::Result<D::Connection> {
        let idle = std::iter::from_fn(|| self.pools[node].idle.borrow_mut().pop()).find(D::is_usable);
        if let Some(connection) = idle { Ok(connection) } else { self.driver.connect(node).await }
    }

    /// Tries something on a node, once, outside the measured time.
    async fn attempt<T>(&self, node: usize, work: impl AsyncFnOnce(&mut D::Connection) -> Result<T>) -> Result<T> {
        let attempt = async {
            let mut connection = self
                .connection(node)
                .await
                .with_context(|| format!("cannot connect to {}", self.setting.address(node)))?;
            let done = work(&mut connection).await?;
            self.pools[node].idle.borrow_mut().push(connection);
            Ok(done)
        };
        let done =
            timeout(D::PATIENCE, attempt).await.unwrap_or_else(|_| Err(anyhow!("no answer within {:?}", D::PATIENCE)));
        done.with_context(|| self.setting.name(node).to_owned())
    }

    async fn prepare(&self) -> Result<()> {
        let first: Vec<_> = self.targets.iter().copied().filter(|&node| self.setting.control.is_member(node)).collect();
        let prepare =
            async |node| self.attempt(node, async |connection| self.driver.prepare(connection, node).await).await;
        let prepare_all = async || {
            self.driver.route(first[0]).await?;
            join_all(first.iter().copied().map(&prepare)).await.into_iter().collect::<Result<Vec<_>>>()
        };
        let notes =
            persevere(START_UP, prepare_all).await.context("the workload gets no good answer even without a fault")?;
        notes.into_iter().flatten().take(1).for_each(|note| self.setting.recorder.note(note));
        if self.offset != 0 && checker_for(&self.setting.workload).is_some() {
            self.setting
                .recorder
                .note(format!("In the service, {} is added to the workload's members and keys.", self.offset));
        }
        Ok(())
    }

    async fn run(&'static self, origin: Instant, duration: f64) -> Result<()> {
        let (Setting { control, workload, recorder, .. }, mut alarm) = (&self.setting, Alarm::new()?);
        let burst = self.driver.burst();
        let (mut pace, mut dice, check) =
            (Pace::new(control.rate() / burst as f64), Dice::new(self.setting.seed, STREAM), checker_for(workload));
        let (mut turn, mut sent, mut tardy, mut unsent, mut passed_on) = (0, 0u64, 0, 0, origin);
        let (mut strain, mut has_slept) = (Strain::default(), true);
        while origin.elapsed().as_secs_f64() < duration || pace.next() + 1e-9 < duration {
            let now = origin.elapsed().as_secs_f64();
            pace.set_rate(now, control.rate() / burst as f64);
            // These would time out by the generator's fault, and the service must not be blamed for that.
            unsent += burst as u64 * pace.skip_before((now - self.timeout.as_secs_f64() / 2.0).min(duration));
            let backlog = self.backlog.get();
            if let Some(count) =
                strain.note(Reading { time: now, sent, answers: self.answers.get(), backlog }, has_slept)
            {
                // So would those behind a backlog of its own making.
                let wait = backlog as f64 / control.rate();
                tardy += if wait > TARDY { count } else { 0 };
                unsent +=
                    burst as u64 * pace.skip_before((now + wait - self.timeout.as_secs_f64() / 4.0).min(duration));
            }
            for due in std::iter::from_fn(|| pace.take_before(now.min(duration)))
                .take(BATCH)
                .flat_map(|due| std::iter::repeat_n(due, burst))
            {
                let (key, value) = (dice.below(workload.keys.unwrap_or(4).into()) as i64, sent as i64 + 1);
                let action = self.driver.action(sent).unwrap_or_else(|| match check {
                    None => Action::Request(sent / self.targets.len() as u64),
                    Some(Check::Set) => Action::Add(value),
                    Some(Check::Register) if dice.chance(0.5) => Action::Write { key, value },
                    Some(Check::Register) => Action::Read { key, value: None },
                });
                let mut next_turn = || {
                    turn += 1;
                    self.targets[(turn - 1) % self.targets.len()]
                };
                let node = (0..self.targets.len())
                    .map(|_| next_turn())
                    .find(|&node| control.is_member(node) && (!D::SKIPS_DOWN_NODES || control.is_up(node)));
                (sent, tardy) = (sent + 1, tardy + u64::from(now - due > TARDY));
                self.under_way.set(self.under_way.get() + 1);
                spawn_local(self.operate(origin, due, node, action));
            }
            if passed_on.elapsed() >= TICK {
                recorder.record_all(self.records.take());
                passed_on = Instant::now();
            }
            let wait = (pace.next() - origin.elapsed().as_secs_f64()).min(TICK.as_secs_f64());
            has_slept = wait >= SHORTEST_SLEEP;
            if has_slept { alarm.sleep(Duration::from_secs_f64(wait)).await? } else { yield_now().await }
        }
        while self.under_way.get() > 0 {
            sleep(TICK).await;
        }
        recorder.record_all(self.records.take());
        // A machine that is shared stalls now and then, and a few that are late mean no more than that.
        let tardy = tardy.min(sent);
        let kept_up = unsent == 0 && tardy * 20 <= sent;
        recorder.record(Record::Pace { unsent, kept_up });
        if !kept_up {
            recorder.note(format!(
                "The workload could not keep up with its rate: {unsent} operations were not sent, and about {tardy} of the {sent} \
                 that were went out over {:.0} ms late. Latencies include that delay; lower the rate.",
                1e3 * TARDY
            ));
        }
        Ok(())
    }

    async fn operate(&self, origin: Instant, start_s: f64, turn: Option<usize>, asked: Action) {
        let (due, node, sent) = (origin + Duration::from_secs_f64(start_s), Cell::new(turn), Cell::new(None));
        let mut attempt = pin!(async {
            let routed = self.driver.route(turn.ok_or_else(|| io::Error::other("every target has left"))?).await?;
            node.set(Some(routed));
            let waiting = Counted::among(&self.backlog);
            let _permit = self.pools[routed].permits.acquire().await;
            drop(waiting);
            let mut connection = self.connection(routed).await?;
            sent.set(Some(origin.elapsed().as_secs_f64()));
            let reply = self.driver.perform(&mut connection, routed, shifted(asked, self.offset)).await?;
            self.pools[routed].idle.borrow_mut().push(connection);
            self.answers.update(|count| count + 1);
            Ok::<_, io::Error>(reply)
        });
        let answer = timeout_at(due + self.timeout, &mut attempt).await.ok();
        // After a stall an answer can be seen later than the timeout, and the checker must not take it for earlier.
        let latency = if answer.is_some() { due.elapsed() } else { self.timeout };
        if !matches!(answer, Some(Ok(Reply::Done | Reply::Value(_)))) {
            node.get().into_iter().for_each(|node| self.driver.note_failure(node));
        }
        // A read that ends in an error has changed nothing, whatever the error.
        let (mut action, is_harmless) =
            (asked, matches!(asked, Action::Read { .. } | Action::Named { mark: None, .. }));
        let (outcome, mode, detail) = match answer {
            Some(Ok(Reply::Done)) => (Outcome::Ok, None, None),
            Some(Ok(Reply::Value(found))) => {
                if let Action::Read { value, .. } = &mut action {
                    *value = found;
                }
                (Outcome::Ok, None, None)
            }
            Some(Ok(Reply::Wrong(how))) => (Outcome::Wrong, Some(Mode::Wrong), Some(how)),
            Some(Ok(Reply::Refused(why))) => (Outcome::Failed, Some(Mode::Error), Some(why)),
            Some(Ok(Reply::Doubtful(why))) => {
                (if is_harmless { Outcome::Failed } else { Outcome::Unknown }, Some(Mode::Error), Some(why))
            }
            Some(Err(error)) => {
                let may_have_happened = sent.get().is_some() && !is_harmless;
                (
                    if may_have_happened { Outcome::Unknown } else { Outcome::Failed },
                    Some(Mode::Error),
                    Some(error.to_string()),
                )
            }
            None if sent.get().is_none() => {
                (Outcome::Failed, Some(Mode::NoAnswer), Some("no connection in time".into()))
            }
            None => {
                // The client has given up. The answer is still waited for, to tell a late one from none.
                let later = timeout((2 * self.timeout).min(Duration::from_secs(2)), attempt).await;
                let is_late = matches!(later, Ok(Ok(Reply::Done | Reply::Value(_))));
                (Outcome::Unknown, Some(if is_late { Mode::Late } else { Mode::NoAnswer }), Some("timed out".into()))
            }
        };
        let (node, latency_ms) = (node.get().map(|node| self.pools[node].name.clone()), 1e3 * latency.as_secs_f64());
        let operation = Operation { start_s, sent_s: sent.get(), latency_ms, node, outcome, mode, action, detail };
        self.records.borrow_mut().push(Record::Operation(operation));
        self.setting.control.count(outcome == Outcome::Ok);
        self.under_way.set(self.under_way.get() - 1);
    }

    /// A write survives if any node that is to be believed has it.
    async fn inspect(&self, running: &[bool]) -> Result<()> {
        if checker_for(&self.setting.workload) != Some(Check::Set) {
            return Ok(());
        }
        let targets: Vec<_> = self.targets.iter().copied().filter(|&node| running[node]).collect();
        let read_all = async || {
            let read = async |node| self.attempt(node, async |connection| self.driver.members(connection).await).await;
            let sets = join_all(self.driver.authorities(&targets).await?.into_iter().map(&read)).await;
            sets.into_iter().collect::<Result<Vec<_>>>().map(|sets| sets.concat())
        };
        let members = async {
            if targets.is_empty() { bail!("no target is running") } else { persevere(SETTLING, read_all).await }
        };
        let members = members.await;
        if let (Ok(_), Some(&node)) = (&members, targets.first()) {
            match self.attempt(node, async |connection| self.driver.violations(connection).await).await {
                Ok(found) => {
                    found.into_iter().for_each(|found| self.setting.recorder.record(Record::Violations(found)))
                }
                Err(error) => self.setting.recorder.note(format!("The data could not be checked: {error:#}.")),
            }
        }
        match members {
            Ok(members) => {
                let own =
                    members.into_iter().filter(|&member| member >= self.offset).map(|member| member - self.offset);
                self.setting.recorder.record(Record::Survivors(own.collect()))
            }
            Err(error) => self.setting.recorder.note(format!("Lost writes could not be counted: {error:#}.")),
        }
        Ok(())
    }
}

fn shifted(mut action: Action, offset: i64) -> Action {
    if let Action::Add(number)
    | Action::Write { key: number, .. }
    | Action::Read { key: number, .. }
    | Action::Named { mark: Some(number), .. } = &mut action
    {
        *number += offset;
    }
    action
}

/// Tries again until it succeeds, or gives the last error when the time is up.
async fn persevere<T>(limit: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(error) if start.elapsed() < limit && !error.is::<super::Hopeless>() => sleep(RETRY).await,
            done => return done,
        }
    }
}
