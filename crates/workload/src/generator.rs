//! Sends operations when they are due, and records what becomes of each.

use super::overload::{GeneratorSample, OverloadDetector};
use super::pacer::{HighResolutionTimer, RatePacer};
use super::{
    OperationResult, WorkloadCommand, WorkloadCommandReceiver, WorkloadDriver, WorkloadDriverConfig, checker_for,
};
use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::join_all;
use results::service::{
    ConsistencyCheck, ExperimentRecord, FailureMode, OperationAction, OperationOutcome, OperationRecord,
};
use rng::SeededRng;
use spec::values::duration_or_millis;
use std::cell::{Cell, RefCell};
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};
use tokio::sync::Semaphore;
use tokio::task::{spawn_local, yield_now};
use tokio::time::{Instant, sleep, timeout, timeout_at};

const RNG_STREAM: u64 = 1 << 60;
/// So many operations are sent before the answers to others are looked at.
const BATCH: usize = 64;
/// The rate is looked at, and the record passed on, at least this often.
const TICK: Duration = Duration::from_millis(10);
/// An operation that is sent later than this has been held up by the generator.
const LATE_THRESHOLD_SECONDS: f64 = 0.02;
/// In seconds. To set a timer for less takes longer than to wait.
const MIN_SLEEP_SECONDS: f64 = 20e-6;
/// How long a service that is ready may take to answer at the start, and to settle at the end.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(20);
const SETTLE_TIMEOUT: Duration = Duration::from_secs(60);

const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// The connections to one node.
struct ConnectionPool<C> {
    name: Arc<str>,
    idle: RefCell<Vec<C>>,
    permits: Semaphore,
}

/// Is in a count until it is dropped, as an operation may be at any wait.
struct CounterGuard<'a>(&'a Cell<u64>);

impl<'a> CounterGuard<'a> {
    fn new(count: &'a Cell<u64>) -> Self {
        count.update(|count| count + 1);
        Self(count)
    }
}

impl Drop for CounterGuard<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

pub struct LoadGenerator<D: WorkloadDriver> {
    driver: D,
    config: WorkloadDriverConfig,
    targets: Vec<usize>,
    timeout: Duration,
    /// What the service sees added to each member and key, to keep them apart from those of earlier runs.
    key_offset: i64,
    /// One for each host.
    pools: Vec<ConnectionPool<D::Connection>>,
    in_flight: Cell<usize>,
    /// Those of them that have no connection yet.
    backlog: Cell<u64>,
    responses: Cell<u64>,
    /// Those that have not been passed on yet.
    records: RefCell<Vec<ExperimentRecord>>,
}

impl<D: WorkloadDriver> LoadGenerator<D> {
    pub async fn serve(driver: D, config: WorkloadDriverConfig, commands: &mut WorkloadCommandReceiver) -> Result<()> {
        let connections = config.workload.connections.unwrap_or(D::DEFAULT_CONNECTIONS);
        let pool = |name: &str| ConnectionPool {
            name: name.into(),
            idle: RefCell::default(),
            permits: Semaphore::new(connections),
        };
        let outlives_run = config.layout.hosts.iter().any(|host| host.external.is_some());
        let offset = if outlives_run { UNIX_EPOCH.elapsed()?.as_micros() as i64 } else { 0 };
        // Operations borrow it for as long as the process lives.
        let this: &'static Self = Box::leak(Box::new(Self {
            driver,
            key_offset: offset,
            targets: config.layout.resolve(&config.workload.target),
            timeout: duration_or_millis(config.workload.timeout, 1000),
            pools: config
                .layout
                .hosts
                .iter()
                .map(|host| pool(&config.workload.address.map_or(host.name.clone(), |it| it.to_string())))
                .collect(),
            config,
            in_flight: Cell::new(0),
            backlog: Cell::new(0),
            responses: Cell::new(0),
            records: RefCell::default(),
        }));
        while let Some((command, reply)) = commands.recv().await {
            let _ = reply.send(match command {
                WorkloadCommand::Prepare => this.prepare().await,
                WorkloadCommand::Run { origin, duration } => this.run(origin, duration.as_secs_f64()).await,
                WorkloadCommand::ReadFinalState { running } => this.read_final_state(&running).await,
            });
        }
        Ok(())
    }

    async fn connection(&self, node: usize) -> io::Result<D::Connection> {
        let idle = std::iter::from_fn(|| self.pools[node].idle.borrow_mut().pop()).find(D::is_usable);
        if let Some(connection) = idle { Ok(connection) } else { self.driver.connect(node).await }
    }

    /// Tries something on a node, once, outside the measured time.
    async fn with_connection<T>(
        &self,
        node: usize,
        work: impl AsyncFnOnce(&mut D::Connection) -> Result<T>,
    ) -> Result<T> {
        let attempt = async {
            let mut connection = self
                .connection(node)
                .await
                .with_context(|| format!("cannot connect to {}", self.config.address(node)))?;
            let done = work(&mut connection).await?;
            self.pools[node].idle.borrow_mut().push(connection);
            Ok(done)
        };
        let done = timeout(D::SETUP_TIMEOUT, attempt)
            .await
            .unwrap_or_else(|_| Err(anyhow!("no answer within {:?}", D::SETUP_TIMEOUT)));
        done.with_context(|| self.config.name(node).to_owned())
    }

    async fn prepare(&self) -> Result<()> {
        let first: Vec<_> = self.targets.iter().copied().filter(|&node| self.config.control.is_member(node)).collect();
        let prepare = async |node| {
            self.with_connection(node, async |connection| self.driver.prepare(connection, node).await).await
        };
        let prepare_all = async || {
            self.driver.route(first[0]).await?;
            join_all(first.iter().copied().map(&prepare)).await.into_iter().collect::<Result<Vec<_>>>()
        };
        let notes = retry_until_timeout(STARTUP_TIMEOUT, prepare_all)
            .await
            .context("the workload gets no good answer even without a fault")?;
        notes.into_iter().flatten().take(1).for_each(|note| self.config.recorder.note(note));
        if self.key_offset != 0 && checker_for(&self.config.workload).is_some() {
            self.config
                .recorder
                .note(format!("In the service, {} is added to the workload's members and keys.", self.key_offset));
        }
        Ok(())
    }

    async fn run(&'static self, origin: Instant, duration: f64) -> Result<()> {
        let (WorkloadDriverConfig { control, workload, recorder, .. }, mut timer) =
            (&self.config, HighResolutionTimer::new()?);
        let burst = self.driver.burst_size();
        let (mut pacer, mut rng, check) = (
            RatePacer::new(control.rate() / burst as f64),
            SeededRng::new(self.config.seed, RNG_STREAM),
            checker_for(workload),
        );
        let (mut turn, mut sent, mut late, mut unsent, mut last_flush) = (0, 0u64, 0, 0, origin);
        let (mut overload, mut has_slept) = (OverloadDetector::default(), true);
        while origin.elapsed().as_secs_f64() < duration || pacer.next_due() + 1e-9 < duration {
            let now = origin.elapsed().as_secs_f64();
            pacer.set_rate(now, control.rate() / burst as f64);
            // These would time out by the generator's fault, and the service must not be blamed for that.
            unsent += burst as u64 * pacer.skip_before((now - self.timeout.as_secs_f64() / 2.0).min(duration));
            let backlog = self.backlog.get();
            if let Some(count) = overload
                .update(GeneratorSample { time: now, sent, responses: self.responses.get(), backlog }, has_slept)
            {
                // So would those behind a backlog of its own making.
                let wait = backlog as f64 / control.rate();
                late += if wait > LATE_THRESHOLD_SECONDS { count } else { 0 };
                unsent +=
                    burst as u64 * pacer.skip_before((now + wait - self.timeout.as_secs_f64() / 4.0).min(duration));
            }
            for due in std::iter::from_fn(|| pacer.take_before(now.min(duration)))
                .take(BATCH)
                .flat_map(|due| std::iter::repeat_n(due, burst))
            {
                let (key, value) = (rng.below(workload.keys.unwrap_or(4).into()) as i64, sent as i64 + 1);
                let action = self.driver.custom_action(sent).unwrap_or_else(|| match check {
                    None => OperationAction::Request(sent / self.targets.len() as u64),
                    Some(ConsistencyCheck::Set) => OperationAction::Add(value),
                    Some(ConsistencyCheck::Register) if rng.chance(0.5) => OperationAction::Write { key, value },
                    Some(ConsistencyCheck::Register) => OperationAction::Read { key, value: None },
                });
                let mut next_turn = || {
                    turn += 1;
                    self.targets[(turn - 1) % self.targets.len()]
                };
                let node = (0..self.targets.len())
                    .map(|_| next_turn())
                    .find(|&node| control.is_member(node) && (!D::SKIPS_DOWN_NODES || control.is_up(node)));
                (sent, late) = (sent + 1, late + u64::from(now - due > LATE_THRESHOLD_SECONDS));
                self.in_flight.set(self.in_flight.get() + 1);
                spawn_local(self.run_operation(origin, due, node, action));
            }
            if last_flush.elapsed() >= TICK {
                recorder.record_all(self.records.take());
                last_flush = Instant::now();
            }
            let wait = (pacer.next_due() - origin.elapsed().as_secs_f64()).min(TICK.as_secs_f64());
            has_slept = wait >= MIN_SLEEP_SECONDS;
            if has_slept { timer.sleep(Duration::from_secs_f64(wait)).await? } else { yield_now().await }
        }
        while self.in_flight.get() > 0 {
            sleep(TICK).await;
        }
        recorder.record_all(self.records.take());
        // A machine that is shared stalls now and then, and a few that are late mean no more than that.
        let late = late.min(sent);
        let kept_up = unsent == 0 && late * 20 <= sent;
        recorder.record(ExperimentRecord::WorkloadPace { unsent, kept_up });
        if !kept_up {
            recorder.note(format!(
                "The workload could not keep up with its rate: {unsent} operations were not sent, and about {late} of the {sent} \
                 that were went out over {:.0} ms late. Latencies include that delay; lower the rate.",
                1e3 * LATE_THRESHOLD_SECONDS
            ));
        }
        Ok(())
    }

    async fn run_operation(&self, origin: Instant, start_s: f64, turn: Option<usize>, requested: OperationAction) {
        let (due, node, sent) = (origin + Duration::from_secs_f64(start_s), Cell::new(turn), Cell::new(None));
        let mut attempt = pin!(async {
            let routed = self.driver.route(turn.ok_or_else(|| io::Error::other("every target has left"))?).await?;
            node.set(Some(routed));
            let waiting = CounterGuard::new(&self.backlog);
            let _permit = self.pools[routed].permits.acquire().await;
            drop(waiting);
            let mut connection = self.connection(routed).await?;
            sent.set(Some(origin.elapsed().as_secs_f64()));
            let reply =
                self.driver.perform(&mut connection, routed, with_key_offset(requested, self.key_offset)).await?;
            self.pools[routed].idle.borrow_mut().push(connection);
            self.responses.update(|count| count + 1);
            Ok::<_, io::Error>(reply)
        });
        let answer = timeout_at(due + self.timeout, &mut attempt).await.ok();
        // After a stall an answer can be seen later than the timeout, and the checker must not take it for earlier.
        let latency = if answer.is_some() { due.elapsed() } else { self.timeout };
        if !matches!(answer, Some(Ok(OperationResult::Success | OperationResult::Value(_)))) {
            node.get().into_iter().for_each(|node| self.driver.on_failure(node));
        }
        // A read that ends in an error has changed nothing, whatever the error.
        let (mut action, is_harmless) =
            (requested, matches!(requested, OperationAction::Read { .. } | OperationAction::Custom { mark: None, .. }));
        let (outcome, mode, detail) = match answer {
            Some(Ok(OperationResult::Success)) => (OperationOutcome::Ok, None, None),
            Some(Ok(OperationResult::Value(found))) => {
                if let OperationAction::Read { value, .. } = &mut action {
                    *value = found;
                }
                (OperationOutcome::Ok, None, None)
            }
            Some(Ok(OperationResult::Wrong(how))) => (OperationOutcome::Wrong, Some(FailureMode::Wrong), Some(how)),
            Some(Ok(OperationResult::Rejected(why))) => (OperationOutcome::Failed, Some(FailureMode::Error), Some(why)),
            Some(Ok(OperationResult::Indeterminate(why))) => (
                if is_harmless { OperationOutcome::Failed } else { OperationOutcome::Unknown },
                Some(FailureMode::Error),
                Some(why),
            ),
            Some(Err(error)) => {
                let may_have_happened = sent.get().is_some() && !is_harmless;
                (
                    if may_have_happened { OperationOutcome::Unknown } else { OperationOutcome::Failed },
                    Some(FailureMode::Error),
                    Some(error.to_string()),
                )
            }
            None if sent.get().is_none() => {
                (OperationOutcome::Failed, Some(FailureMode::NoAnswer), Some("no connection in time".into()))
            }
            None => {
                // The client has given up. The answer is still waited for, to tell a late one from none.
                let later = timeout((2 * self.timeout).min(Duration::from_secs(2)), attempt).await;
                let is_late = matches!(later, Ok(Ok(OperationResult::Success | OperationResult::Value(_))));
                (
                    OperationOutcome::Unknown,
                    Some(if is_late { FailureMode::Late } else { FailureMode::NoAnswer }),
                    Some("timed out".into()),
                )
            }
        };
        let (node, latency_ms) = (node.get().map(|node| self.pools[node].name.clone()), 1e3 * latency.as_secs_f64());
        let operation =
            OperationRecord { start_s, sent_s: sent.get(), latency_ms, node, outcome, mode, action, detail };
        self.records.borrow_mut().push(ExperimentRecord::Operation(operation));
        self.config.control.count_operation(outcome == OperationOutcome::Ok);
        self.in_flight.set(self.in_flight.get() - 1);
    }

    /// A write survives if any node that is to be believed has it.
    async fn read_final_state(&self, running: &[bool]) -> Result<()> {
        if checker_for(&self.config.workload) != Some(ConsistencyCheck::Set) {
            return Ok(());
        }
        let targets: Vec<_> = self.targets.iter().copied().filter(|&node| running[node]).collect();
        let read_all = async || {
            let read = async |node| {
                self.with_connection(node, async |connection| self.driver.read_set(connection).await).await
            };
            let sets = join_all(self.driver.authoritative_nodes(&targets).await?.into_iter().map(&read)).await;
            sets.into_iter().collect::<Result<Vec<_>>>().map(|sets| sets.concat())
        };
        let members = async {
            if targets.is_empty() {
                bail!("no target is running")
            } else {
                retry_until_timeout(SETTLE_TIMEOUT, read_all).await
            }
        };
        let members = members.await;
        if let (Ok(_), Some(&node)) = (&members, targets.first()) {
            match self.with_connection(node, async |connection| self.driver.violations(connection).await).await {
                Ok(found) => {
                    found.into_iter().for_each(|found| self.config.recorder.record(ExperimentRecord::Violations(found)))
                }
                Err(error) => self.config.recorder.note(format!("The data could not be checked: {error:#}.")),
            }
        }
        match members {
            Ok(members) => {
                let own = members
                    .into_iter()
                    .filter(|&member| member >= self.key_offset)
                    .map(|member| member - self.key_offset);
                self.config.recorder.record(ExperimentRecord::FinalSetMembers(own.collect()))
            }
            Err(error) => self.config.recorder.note(format!("Lost writes could not be counted: {error:#}.")),
        }
        Ok(())
    }
}

fn with_key_offset(mut action: OperationAction, offset: i64) -> OperationAction {
    if let OperationAction::Add(number)
    | OperationAction::Write { key: number, .. }
    | OperationAction::Read { key: number, .. }
    | OperationAction::Custom { mark: Some(number), .. } = &mut action
    {
        *number += offset;
    }
    action
}

/// Tries again until it succeeds, or gives the last error when the time is up.
async fn retry_until_timeout<T>(limit: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let start = Instant::now();
    loop {
        match attempt().await {
            Err(error) if start.elapsed() < limit && !error.is::<super::PermanentError>() => {
                sleep(RETRY_INTERVAL).await
            }
            done => return done,
        }
    }
}
