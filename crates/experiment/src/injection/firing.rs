//! One firing of a fault, from the choice of its targets to its undo, with a row in the results for each host it hits.

use super::injector::{ActiveHostFault, ServiceFaultInjector};
use super::registry::RegisteredRunFault;
use crate::nodes::NodeHandle;
use crate::run::ServiceRunPhase;
use crate::wire::ApplyOrUndo;
use anyhow::{Result, anyhow, ensure};
use faults::{FaultApplyOrUndoScope, HostFaultFiringId, PlannedHostFault, UndoPlan, format_hosts, join_evidence};
use futures_util::future::join_all;
use results::service::{ServiceEventRecord, ServiceFaultRecord};
use rng::SeededRng;
use std::rc::Rc;
use tokio::sync::{broadcast, mpsc};
use tokio::time::{Instant, sleep};

/// The news that a fault has been applied, for the faults that follow it with `on_fault`.
#[derive(Clone)]
pub struct FaultAppliedEvent {
    /// The fault's index in the registry.
    pub index: usize,
    pub hosts: Vec<usize>,
}

/// A firing of a fault that is about to begin.
pub struct PendingFaultFiring {
    pub injector: Rc<ServiceFaultInjector>,
    pub entry: Rc<RegisteredRunFault>,
    /// The hosts whose log line or fault has fired this one, if the trigger is of that sort.
    pub cause: Option<Vec<usize>>,
    /// The firing's own stream of random numbers.
    pub rng: SeededRng,
    pub applied_faults: broadcast::Sender<FaultAppliedEvent>,
    /// A token that is dropped as soon as the faults that come `after` this one can go ahead.
    pub unsettled: mpsc::Sender<()>,
}

impl PendingFaultFiring {
    /// Carries out the firing. It returns when the fault has been undone, which for one without `for` is at the end
    /// of the run.
    pub async fn fire(mut self) {
        let planned = self.plan().await;
        let Self { injector, entry, applied_faults, unsettled, .. } = self;
        let run = injector.run();
        let fault = &entry.fault;
        let hits = match planned {
            Ok(hits) => hits,
            Err(error) => {
                let time_s = run.clock.measured_s();
                let text = format!("{} found nothing to hit at {time_s:.1} s: {error}.", fault.display_name());
                return entry.record_failure(&run.recorder, text);
            }
        };
        let firing = run.firings.next_id();
        let hosts: Vec<_> = hits.iter().map(|hit| hit.host).collect();
        let host_names = format_hosts(&hosts, run.layout());
        run.announce(format!("{} {host_names}", fault.kind.name()));
        let begun_at = Instant::now();
        let applying = (0..).zip(hits).map(|(index, hit)| {
            ActiveHostFaultWithRecord::apply(&injector, &entry, HostFaultFiringId { firing, index }, hit)
        });
        let mut hits: Vec<_> = join_all(applying).await.into_iter().flatten().collect();
        entry.status.send_modify(|status| status.firing_ids.push(firing));
        if hits.iter().any(|hit| hit.row.applied) {
            // Sending fails if no fault is listening, which is usual.
            let _ = applied_faults.send(FaultAppliedEvent { index: entry.index, hosts });
        }

        let requirements = fault.kind.requirements();
        if let Some(length) = fault.length().or(requirements.default_length) {
            let remaining =
                if requirements.length_includes_apply { length.saturating_sub(begun_at.elapsed()) } else { length };
            tokio::select! {
                () = sleep(remaining) => run.announce(format!("{} of {host_names} ends", fault.kind.name())),
                () = entry.wait_for_cancellation() => {}
                () = run.clock.wait_for_phase(ServiceRunPhase::Recovering) => {}
            }
            for hit in &mut hits {
                hit.fail_if_restarted_early();
            }
            join_all(hits.iter_mut().map(|hit| hit.undo(UndoReason::FaultIsOver))).await;
        } else {
            drop(unsettled);
            join_all(hits.iter_mut().map(ActiveHostFaultWithRecord::hold_until_end)).await;
        }
        if requirements.is_void_on_down_node() && !hits.iter().any(|hit| hit.active.context.has_node_run()) {
            for hit in hits.iter_mut().filter(|hit| hit.row.applied) {
                hit.row.applied = false;
                hit.record_outcome(Err(anyhow!("the node was down all the time")), "showed no evidence");
            }
        }
    }

    /// Chooses the fault's targets as the run now stands, and plans its hits. Fails if no host is left to hit.
    async fn plan(&mut self) -> Result<Vec<PlannedHostFault>> {
        let nodes = &self.injector.nodes;
        let run = &nodes.run;
        let fault = &self.entry.fault;
        let chooser = fault.target_chooser(run.layout());
        let mut hosts = chooser.candidates(self.cause.take());
        if let Some(selector) = fault.selector()
            && let (Some(condition), Some(query)) = (&selector.condition, selector.query())
        {
            let table = run.recorder.query(&query).await?;
            hosts.retain(|&host| (0..table.rows.len()).any(|row| table.text(row, "node") == Some(&*nodes[host].name)));
            ensure!(!hosts.is_empty(), "where = {condition:?} matched no node");
        }
        let targets = chooser.pick(hosts, |host| nodes[host].current_state().status(), &mut self.rng)?;
        fault.plan(&targets, run.layout(), &mut self.rng)
    }
}

/// Why a fault is being undone.
#[derive(Clone, Copy, PartialEq)]
enum UndoReason {
    /// The fault's `for` is over or cut short, or the fault was cancelled.
    FaultIsOver,
    /// The fault was to last, and the run is over. Its row then keeps no end time.
    RunIsOver,
}

/// One hit of a fault, together with its row in the `faults` view.
struct ActiveHostFaultWithRecord<'a> {
    injector: &'a ServiceFaultInjector,
    entry: &'a RegisteredRunFault,
    active: ActiveHostFault,
    undo_plan: Option<UndoPlan>,
    row: ServiceFaultRecord,
    /// Whether an external node's undo journal holds the user's undo command.
    is_undo_journalled: bool,
}

impl<'a> ActiveHostFaultWithRecord<'a> {
    /// Records a hit with its undo, applies it, and records the outcome. If the hit's effect cannot even be built, that
    /// is recorded as a failure, and there is no hit.
    async fn apply(
        injector: &'a Rc<ServiceFaultInjector>,
        entry: &'a RegisteredRunFault,
        id: HostFaultFiringId,
        plan: PlannedHostFault,
    ) -> Option<Self> {
        let run = injector.run();
        let fault = &entry.fault;
        let node = injector.nodes[plan.host].name.to_string();
        let active = match injector.prepare(fault, id, plan) {
            Ok(active) => active,
            Err(error) => {
                let text = format!("{} could not be applied on {node}: {error:#}.", fault.display_name());
                entry.record_failure(&run.recorder, text);
                return None;
            }
        };
        let undo_plan = active.effect.undo_plan();
        let row = ServiceFaultRecord {
            id: id.firing,
            hit: id.index,
            name: fault.common.name.clone(),
            kind: fault.kind.name().into(),
            corrective: fault.common.corrective,
            node,
            start_s: run.clock.measured_s(),
            end_s: None,
            applied: false,
            evidence: None,
            undo: undo_plan.as_ref().map(|plan| plan.description.clone()),
        };
        let mut hit = Self { injector, entry, active, undo_plan, row, is_undo_journalled: false };
        hit.record_row();
        let outcome = match hit.journal_undo().await {
            Ok(()) => injector.execute(fault, &mut hit.active, ApplyOrUndo::Apply).await,
            Err(error) => Err(error),
        };
        hit.row.applied = outcome.is_ok();
        // A fault that cannot be undone is over at once.
        hit.row.end_s = hit.undo_plan.is_none().then(|| run.clock.measured_s());
        hit.record_outcome(outcome, "could not be applied");
        Some(hit)
    }

    fn node(&self) -> &'a NodeHandle {
        &self.injector.nodes[self.active.context.host]
    }

    /// Whether the fault keeps its node down, as its undo is to start the node.
    fn keeps_node_down(&self) -> bool {
        self.undo_plan.as_ref().is_some_and(|plan| plan.scope == FaultApplyOrUndoScope::StartsNode)
    }

    /// Has an external node, which outlives the run, journal the user's undo command in case the run never gets to it.
    async fn journal_undo(&mut self) -> Result<()> {
        let is_external = self.injector.run().layout().hosts[self.node().index].external.is_some();
        let command = self.undo_plan.as_ref().and_then(|plan| plan.user_command.clone());
        if is_external && command.is_some() {
            self.is_undo_journalled = true;
            self.node().agent.journal_undo_command(self.row.id, command).await?;
        }
        Ok(())
    }

    async fn clear_journalled_undo(&mut self) {
        if std::mem::take(&mut self.is_undo_journalled) {
            // This fails only if the host is gone, and the run is about to end with that error.
            let _ = self.node().agent.journal_undo_command(self.row.id, None).await;
        }
    }

    /// Keeps a fault without `for` until the run ends or it is cancelled. A fault that has ended a node is also over
    /// when something else starts the node.
    async fn hold_until_end(&mut self) {
        let run = self.injector.run();
        let has_ended_node = self.row.applied && self.keeps_node_down();
        let generation = self.active.context.status_before.generation;
        let restarted = self.node().wait_for_state(|state| state.generation != generation && state.is_running);
        tokio::select! {
            () = run.clock.wait_for_phase(ServiceRunPhase::Recovering) => self.undo(UndoReason::RunIsOver).await,
            () = self.entry.wait_for_cancellation() => self.undo(UndoReason::FaultIsOver).await,
            () = restarted, if has_ended_node => {
                self.row.end_s = Some(run.clock.measured_s());
                self.record_row();
            }
        }
    }

    /// Fails the fault if its node was started while it should have stayed down. A systemd socket or a supervisor can
    /// do that to an external node.
    fn fail_if_restarted_early(&mut self) {
        if let Some(restart) = self.node().current_state().unexpected_restart
            && restart.generation == self.active.context.status_before.generation + 1
            && self.keeps_node_down()
        {
            let error =
                anyhow!("something else started it at {:.1} s; turn that off, or leave out for", restart.time_s);
            self.record_outcome(Err(error), "did not last");
        }
    }

    async fn undo(&mut self, reason: UndoReason) {
        let is_needed = |plan: &UndoPlan| {
            // A command that has failed may have done part of its work.
            let has_acted = self.row.applied || plan.user_command.is_some();
            has_acted && (reason == UndoReason::FaultIsOver || plan.runs_at_end)
        };
        let Some(plan) = self.undo_plan.take().filter(is_needed) else { return self.clear_journalled_undo().await };
        let outcome = self.injector.execute(&self.entry.fault, &mut self.active, ApplyOrUndo::Undo).await;
        // After a failed undo the journal keeps the command, so that it is tried again when the run ends.
        if outcome.is_ok() || !self.row.applied {
            self.clear_journalled_undo().await;
        }
        self.row.end_s = (reason == UndoReason::FaultIsOver).then(|| self.injector.run().clock.measured_s());
        if plan.gives_evidence {
            self.row.applied &= outcome.is_ok();
            self.record_outcome(outcome, "showed no evidence");
        } else {
            self.record_outcome(outcome, "could not be taken back");
        }
    }

    /// Adds the outcome of a step to the row's evidence. If the step has failed, this records a failure of the fault,
    /// with `failure` as the predicate of its sentence.
    fn record_outcome(&mut self, outcome: Result<String>, failure: &str) {
        let evidence = outcome.unwrap_or_else(|error| {
            let text = format!("{} {failure} on {}: {error:#}.", self.entry.fault.display_name(), self.row.node);
            self.entry.record_failure(&self.injector.run().recorder, text);
            format!("{failure}: {error:#}")
        });
        self.row.evidence = Some(join_evidence(self.row.evidence.take().into_iter().chain([evidence])));
        self.record_row();
    }

    /// Writes the row, in place of its earlier version.
    fn record_row(&self) {
        self.injector.run().recorder.record(ServiceEventRecord::Fault(self.row.clone()));
    }
}
