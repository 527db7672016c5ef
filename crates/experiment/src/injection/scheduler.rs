//! Watches the triggers of a run's faults, and fires them.

use super::collisions::{FaultRandomness, HitCollisionTracker};
use super::firing::{FaultAppliedEvent, PendingFaultFiring};
use super::injector::ServiceFaultInjector;
use super::node_events;
use super::registry::{RegisteredRunFault, RunFaultRegistry};
use crate::run::{ExperimentRunContext, ServiceRunPhase};
use crate::trigger_placement::trigger_machine;
use anyhow::{Context, Result};
use faults::{FaultScheduleProgress, ServiceFaultSpec, ServiceFaultTrigger};
use futures_util::future::try_join_all;
use regex::Regex;
use results::Value;
use rng::SeededRng;
use std::rc::Rc;
use std::time::Duration;
use tokio::sync::{broadcast, mpsc};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

/// How often the queries of `when` and `until` are run.
const SQL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How many firings of other faults a fault with `on_fault` can fall behind.
const MAX_APPLIED_BACKLOG: usize = 4096;

/// Fires the faults of a run when their triggers say so.
pub struct FaultScheduler {
    pub injector: Rc<ServiceFaultInjector>,
    pub registry: RunFaultRegistry,
    collisions: Rc<HitCollisionTracker>,
    applied_faults: broadcast::Sender<FaultAppliedEvent>,
    /// The number of this machine, if the run is spread over several. Each machine then fires only some faults.
    machine: Option<usize>,
}

impl FaultScheduler {
    /// Registers the faults of the file.
    pub fn new(injector: Rc<ServiceFaultInjector>, machine: Option<usize>) -> Self {
        let registry = RunFaultRegistry::default();
        let faults = &injector.run().variant.experiment.faults;
        for (fault, randomness) in faults.iter().zip(FaultRandomness::of_all(faults, injector.run().layout())) {
            registry.add(fault.clone(), randomness);
        }
        Self {
            injector,
            registry,
            collisions: Rc::default(),
            applied_faults: broadcast::Sender::new(MAX_APPLIED_BACKLOG),
            machine,
        }
    }

    pub fn run(&self) -> &ExperimentRunContext {
        self.injector.run()
    }

    /// Runs the faults of the file. It returns when all faults, including those from the control API, are undone.
    pub async fn run_all(&self) -> Result<()> {
        let file_faults = self.registry.all().into_iter().filter(|entry| !entry.fault.origin.is_api);
        try_join_all(file_faults.map(|entry| self.run_fault(entry))).await?;
        // More faults can come through the control API until the measured time is over.
        self.run().clock.wait_for_phase(ServiceRunPhase::Draining).await;
        for entry in self.registry.all() {
            entry.wait_for_status(|status| status.is_done).await;
        }
        Ok(())
    }

    /// Registers a fault from the control API, and runs it in the background.
    pub fn add(self: &Rc<Self>, fault: ServiceFaultSpec) -> Rc<RegisteredRunFault> {
        let randomness = FaultRandomness::of_api_fault(&fault);
        let entry = self.registry.add(fault, randomness);
        let scheduler = self.clone();
        let added = entry.clone();
        self.run().spawn(async move { scheduler.run_fault(added).await });
        entry
    }

    /// Fires one fault as often as its schedule says, and reports it if the schedule was not met. It returns when all
    /// the fault's firings are undone.
    async fn run_fault(&self, entry: Rc<RegisteredRunFault>) -> Result<()> {
        let run = self.run();
        let fault = &entry.fault;
        if self.machine.is_some_and(|machine| machine != trigger_machine(fault, &run.variant)) {
            entry.status.send_modify(|status| status.is_done = true);
            return Ok(());
        }
        let mut watch = FaultTriggerWatcher {
            scheduler: self,
            entry: &entry,
            progress: FaultScheduleProgress::default(),
            firings: JoinSet::new(),
        };
        tokio::select! {
            biased;
            () = run.clock.wait_for_phase(ServiceRunPhase::Draining) => {}
            () = entry.wait_for_cancellation() => {}
            outcome = watch.run_until_settled() => {
                outcome.with_context(|| fault.display_name())?;
                entry.status.send_modify(|status| status.is_settled = watch.progress.firings > 0);
            }
        }
        let FaultTriggerWatcher { progress, firings, .. } = watch;
        let is_settled = |name: &str| self.registry.find(name).is_some_and(|other| other.status.borrow().is_settled);
        let is_cancelled = entry.status.borrow().is_cancelled;
        if !is_cancelled && let Some(shortfall) = fault.schedule.shortfall(progress, is_settled) {
            let text = format!("{} {shortfall}.", fault.display_name());
            let never_came_due = progress.firings == 0 && !progress.has_met_until;
            if never_came_due && (entry.randomness.has_random_times || self.follows_collided_fault(fault)) {
                run.recorder.note(text);
            } else {
                entry.record_failure(&run.recorder, text);
            }
        }
        firings.join_all().await;
        entry.sum_up_misses(&run.recorder);
        entry.status.send_modify(|status| {
            status.is_done = true;
            status.is_settled |= status.is_cancelled && progress.firings > 0;
        });
        Ok(())
    }

    /// Whether `fault` has an `on_fault` whose fault has come to nothing in a collision by chance.
    fn follows_collided_fault(&self, fault: &ServiceFaultSpec) -> bool {
        let followed = fault.schedule.trigger.followed_fault().and_then(|name| self.registry.find(name));
        followed.is_some_and(|other| other.status.borrow().collisions > 0)
    }

    /// Finds a fault that another one waits for.
    fn find_fault(&self, name: &str) -> Result<Rc<RegisteredRunFault>> {
        self.registry.find(name).with_context(|| format!("there is no fault with the name {name}"))
    }
}

/// Follows the trigger of one fault, and holds the tasks of the firings that it has begun.
struct FaultTriggerWatcher<'a> {
    scheduler: &'a FaultScheduler,
    entry: &'a Rc<RegisteredRunFault>,
    progress: FaultScheduleProgress,
    firings: JoinSet<()>,
}

impl FaultTriggerWatcher<'_> {
    /// Fires the fault as often as it is to. It returns when every firing that has a `for` is over, and every other one
    /// has been applied.
    async fn run_until_settled(&mut self) -> Result<()> {
        let scheduler = self.scheduler;
        let run = scheduler.run();
        let ServiceFaultSpec { schedule, origin, .. } = &self.entry.fault;
        let mut applied_faults = scheduler.applied_faults.subscribe();
        let mut start = run.clock.instant_at(schedule.at.unwrap_or_default());
        if origin.is_api {
            start = start.max(Instant::now());
        }
        sleep_until(start).await;
        if let Some(name) = &schedule.after {
            scheduler.find_fault(name)?.wait_for_status(|status| status.is_settled).await;
            start = Instant::now();
        }
        if schedule.has_explicit_start() {
            // Firings of the followed fault from before the start do not count.
            applied_faults = applied_faults.resubscribe();
        }

        let (unsettled, mut all_settled) = mpsc::channel(1);
        let fire_all = self.fire_repeatedly(start, applied_faults, unsettled);
        self.progress.has_met_until = match &schedule.until {
            None => fire_all.await.map(|()| false)?,
            Some(sql) => {
                // Nothing fires if the query is true from the start.
                let fire_unless_met =
                    async { if is_query_true(run, sql).await? { Ok(true) } else { fire_all.await.map(|()| false) } };
                tokio::select! {
                    biased;
                    met = wait_for_query(run, sql, true) => met.map(|()| true)?,
                    met = fire_unless_met => met?,
                }
            }
        };
        // Nothing is ever sent, so this returns once every firing has dropped its token.
        all_settled.recv().await;
        Ok(())
    }

    /// Waits for the trigger and begins a firing, until the fault has fired as often as it may.
    async fn fire_repeatedly(
        &mut self,
        start: Instant,
        mut applied_faults: broadcast::Receiver<FaultAppliedEvent>,
        unsettled: mpsc::Sender<()>,
    ) -> Result<()> {
        let Self { scheduler, entry, .. } = *self;
        let run = scheduler.run();
        let schedule = &entry.fault.schedule;
        // Stream 0 gives the intervals, and each firing has the stream of its number.
        let rng_stream = |number: u64| SeededRng::new(run.seed, (entry.index as u64) << 32 | number);
        let mut interval_rng = rng_stream(0);
        let mut logging_nodes = self.watch_logs()?;
        let slots = self.slot_times();
        let max_firings = match &slots {
            Some(slots) => Some(slots.len() as u64),
            None => schedule.max_firings(),
        };
        let mut next_time = start;
        while max_firings.is_none_or(|max| self.progress.firings < max) {
            let is_first = self.progress.firings == 0;
            if !is_first || schedule.starts_with_interval() {
                next_time += schedule.trigger.draw_interval(&mut interval_rng);
                sleep_until(next_time).await;
            }
            if let Some(slots) = &slots {
                sleep_until(run.clock.instant_at(slots[self.progress.firings as usize])).await;
            }
            let nodes = &scheduler.injector.nodes;
            let mut held_operation = None;
            let cause = match &schedule.trigger {
                ServiceFaultTrigger::OnFault(follow_up) => {
                    Some(next_hosts_hit_by(scheduler.find_fault(&follow_up.fault)?.index, &mut applied_faults).await?)
                }
                ServiceFaultTrigger::OnLog(_) | ServiceFaultTrigger::OnMark(_) => {
                    logging_nodes.recv().await.map(|node| vec![node])
                }
                ServiceFaultTrigger::OnNode(trigger) => Some(vec![node_events::next_life_event(nodes, trigger).await]),
                ServiceFaultTrigger::OnChange(trigger) => {
                    Some(vec![node_events::next_sensor_change(nodes, trigger).await?])
                }
                ServiceFaultTrigger::OnDisk(trigger) => {
                    let wait = schedule.wait.unwrap_or_default();
                    let (node, handle) = node_events::next_disk_operation(nodes, trigger, wait).await?;
                    held_operation = Some(handle);
                    Some(vec![node])
                }
                ServiceFaultTrigger::When(query) => {
                    if !is_first {
                        wait_for_query(run, &query.sql, false).await?;
                    }
                    wait_for_query(run, &query.sql, true).await?;
                    None
                }
                ServiceFaultTrigger::Once
                | ServiceFaultTrigger::Every(_)
                | ServiceFaultTrigger::Random(_)
                | ServiceFaultTrigger::Slots(_) => None,
            };
            if let Some(wait) = schedule.wait {
                sleep(wait).await;
            }
            self.progress.firings += 1;
            let firing = PendingFaultFiring {
                injector: scheduler.injector.clone(),
                collisions: scheduler.collisions.clone(),
                entry: entry.clone(),
                cause,
                held_operation,
                rng: rng_stream(self.progress.firings),
                applied_faults: scheduler.applied_faults.clone(),
                unsettled: unsettled.clone(),
            };
            self.firings.spawn_local(firing.fire());
        }
        Ok(())
    }

    /// The times of the fault's slots in the faultload, if it has a weight.
    fn slot_times(&self) -> Option<Vec<Duration>> {
        let run = self.scheduler.run();
        let experiment = &run.variant.experiment;
        self.entry.fault.schedule.trigger.weight()?;
        Some(experiment.faultload.as_ref()?.firing_times(
            &experiment.faults,
            self.entry.index,
            experiment.duration(),
            run.seed,
        ))
    }

    /// Returns a receiver for the nodes whose log lines match the fault's trigger from now on. A match that comes while
    /// another is still waiting to be received is merged into that one.
    fn watch_logs(&self) -> Result<mpsc::Receiver<usize>> {
        let (sender, logging_nodes) = mpsc::channel(1);
        let trigger = &self.entry.fault.schedule.trigger;
        if let (Some(pattern), Some(names)) = (trigger.log_pattern(), trigger.watched_nodes()) {
            let pattern = Regex::new(&pattern)?;
            let watched = self.scheduler.run().layout().resolve_or_all_nodes(names);
            self.scheduler.injector.nodes.watch_logs(move |node, line| {
                if watched.contains(&node.index) && pattern.is_match(line) {
                    // The channel is full if a match is waiting, and closed if the fault will not fire again.
                    let _ = sender.try_send(node.index);
                }
                !sender.is_closed()
            });
        }
        Ok(logging_nodes)
    }
}

/// Waits until the fault with this index has been applied, and returns the hosts that it hit.
async fn next_hosts_hit_by(
    index: usize,
    applied_faults: &mut broadcast::Receiver<FaultAppliedEvent>,
) -> Result<Vec<usize>> {
    loop {
        let applied = applied_faults.recv().await.context("the faults that it follows come faster than its wait")?;
        if applied.index == index {
            return Ok(applied.hosts);
        }
    }
}

/// Whether the first cell of a query's result is neither NULL nor zero. A result without rows is false.
async fn is_query_true(run: &ExperimentRunContext, sql: &str) -> Result<bool> {
    let table = run.recorder.query_of_user(sql).await?;
    let first_cell = table.rows.first().and_then(|row| row.first());
    Ok(!matches!(first_cell, None | Some(Value::Null | Value::Integer(0) | Value::Real(0.0))))
}

/// Polls a query until it is as true or false as `wanted`.
async fn wait_for_query(run: &ExperimentRunContext, sql: &str, wanted: bool) -> Result<()> {
    while is_query_true(run, sql).await? != wanted {
        sleep(SQL_POLL_INTERVAL).await;
    }
    Ok(())
}
