//! One hit of a fault on one host, and its row in the results, which lasts for as long as the hit really acts.

use super::collisions::{HitCollisionRecord, HitCollisionTracker};
use super::injector::{ActiveHostFault, ServiceFaultInjector};
use super::registry::RegisteredRunFault;
use crate::nodes::{NodeHandle, NodeLifecycleState};
use crate::run::ServiceRunPhase;
use crate::wire::ApplyOrUndo;
use anyhow::{Result, anyhow};
use faults::{
    EligibleHosts, FaultApplyOrUndoScope, FaultEndingEvent, HostFaultFiringId, PlannedHostFault, UndoPlan,
    join_evidence,
};
use results::service::{ServiceEventRecord, ServiceFaultRecord};
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep_until, timeout};

/// How long after a node's processes have ended the news may take to arrive.
const EXIT_REPORT_DELAY: Duration = Duration::from_secs(2);

/// Why a fault is being undone.
#[derive(Clone, Copy, PartialEq)]
enum UndoReason {
    /// The fault's `for` is over or cut short, or the fault was cancelled.
    FaultIsOver,
    /// The fault was to last, and the run is over. Its row then keeps no end time.
    RunIsOver,
    /// Something has happened to the node after which the fault no longer acts.
    Overtaken,
}

/// A way in which a step of a hit goes wrong.
#[derive(Clone, Copy, PartialEq)]
enum HitFailure {
    NotApplied,
    /// The hit was in force, but nothing shows that it had an effect.
    NoEvidence,
    /// Something that the experiment does not control has ended the hit early.
    DidNotLast,
    NotUndone,
}

impl HitFailure {
    /// The predicate of the sentence that reports the failure.
    fn predicate(self) -> &'static str {
        match self {
            Self::NotApplied => "could not be applied",
            Self::NoEvidence => "showed no evidence",
            Self::DidNotLast => "did not last",
            Self::NotUndone => "could not be taken back",
        }
    }
}

/// One hit of a fault, together with its row in the `faults` view.
pub struct ActiveHostFaultWithRecord<'a> {
    injector: &'a ServiceFaultInjector,
    entry: &'a RegisteredRunFault,
    active: ActiveHostFault,
    undo_plan: Option<UndoPlan>,
    row: ServiceFaultRecord,
    /// Whether an external node's undo journal holds the user's undo command.
    is_undo_journalled: bool,
    /// The hit's record of collisions, until the hit is over.
    collisions: Option<Rc<HitCollisionRecord>>,
    /// Whether the node was down or still starting when the hit began, although the fault is not one that starts it.
    was_node_unready: bool,
}

impl<'a> ActiveHostFaultWithRecord<'a> {
    /// Records a hit with its undo, applies it, and records the outcome. If the hit's effect cannot even be built, that
    /// is recorded as a failure, and there is no hit.
    pub async fn apply(
        injector: &'a Rc<ServiceFaultInjector>,
        collisions: &HitCollisionTracker,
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
            required: !fault.common.optional,
            node,
            start_s: run.clock.measured_s(),
            end_s: None,
            applied: false,
            evidence: None,
            undo: undo_plan.as_ref().map(|plan| plan.description.clone()),
        };
        let host = active.context.host;
        let was_node_unready = host < run.variant.node_count()
            && fault.kind.requirements().eligible_hosts != EligibleHosts::AbsentNode
            && !injector.nodes[host].current_state().is_ready;
        let collisions = Some(collisions.add(fault, host));
        let mut hit =
            Self { injector, entry, active, undo_plan, row, is_undo_journalled: false, collisions, was_node_unready };
        hit.record_row();
        let outcome = match hit.journal_undo().await {
            Ok(()) => injector.execute(fault, &mut hit.active, ApplyOrUndo::Apply).await,
            Err(error) => Err(error),
        };
        hit.row.applied = outcome.is_ok();
        if !hit.row.applied
            && entry.randomness.may_collide
            && fault.kind.requirements().eligible_hosts == EligibleHosts::RunningNode
        {
            // The node may be dying of an earlier fault, in which case its agent is about to say so.
            let exit = hit.node().wait_for_exit(hit.active.context.status_before.generation);
            hit.was_node_unready |= timeout(EXIT_REPORT_DELAY, exit).await.is_ok();
        }
        // A fault that cannot be undone is over at once.
        hit.row.end_s = hit.undo_plan.is_none().then(|| run.clock.measured_s());
        hit.record_outcome(outcome, HitFailure::NotApplied);
        if !hit.row.applied || hit.undo_plan.is_none() {
            hit.collisions = None;
        }
        Some(hit)
    }

    pub fn is_applied(&self) -> bool {
        self.row.applied
    }

    /// Whether the node has been running at any time since the hit began.
    pub fn has_node_run(&self) -> bool {
        self.active.context.has_node_run()
    }

    /// Records that the hit has had no effect, because its node was down all the time.
    pub fn mark_void(&mut self) {
        if std::mem::take(&mut self.row.applied) {
            self.record_outcome(Err(anyhow!("the node was down all the time")), HitFailure::NoEvidence);
        }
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

    /// Keeps the hit in force until the `deadline` of its `for`, the end of the run, its cancellation, or an event in
    /// the node's life after which it no longer acts. Then undoes it.
    pub async fn hold_and_undo(&mut self, deadline: Option<Instant>) {
        let reason = self.hold(deadline).await;
        if deadline.is_some() {
            self.fail_if_restarted_early();
        }
        if reason == UndoReason::Overtaken {
            self.row.end_s = Some(self.injector.run().clock.measured_s());
            self.record_row();
        }
        self.undo(reason).await;
        self.collisions = None;
    }

    async fn hold(&mut self, deadline: Option<Instant>) -> UndoReason {
        let (run, entry, node) = (self.injector.run(), self.entry, self.node());
        let ended_by = self.undo_plan.as_ref().and_then(|plan| plan.ended_by).filter(|_| self.row.applied);
        let generation_before = self.active.context.status_before.generation;
        let once_applied = node.current_state();
        let is_overtaken = |state: &NodeLifecycleState| match ended_by {
            None => false,
            Some(FaultEndingEvent::NodeStarts) => {
                state.generation > once_applied.generation
                    || (state.is_running && state.generation != generation_before)
            }
            Some(FaultEndingEvent::NodeExits) => {
                !state.is_running || state.is_terminating() || state.generation != generation_before
            }
            Some(FaultEndingEvent::NodeLeaves) => state.left_at_s != once_applied.left_at_s,
        };
        let time_is_up = async || match deadline {
            Some(deadline) => sleep_until(deadline).await,
            None => pending().await,
        };
        let can_lapse = self.row.applied
            && self.undo_plan.is_some()
            && entry.fault.kind.requirements().lapses_at_external_restart();
        let mut last_lapse = once_applied.lapse_after_restart;
        loop {
            tokio::select! {
                biased;
                () = node.wait_for_state(is_overtaken), if ended_by.is_some() => return UndoReason::Overtaken,
                () = time_is_up() => return UndoReason::FaultIsOver,
                () = entry.wait_for_cancellation() => return UndoReason::FaultIsOver,
                () = run.clock.wait_for_phase(ServiceRunPhase::Recovering) => {
                    return if deadline.is_some() { UndoReason::FaultIsOver } else { UndoReason::RunIsOver };
                }
                () = node.wait_for_state(|state| state.lapse_after_restart != last_lapse), if can_lapse => {}
            }
            last_lapse = node.current_state().lapse_after_restart;
            if let Some(lapse) = last_lapse {
                self.add_evidence(format!(
                    "it lapsed from the restart at {:.2} s to {:.2} s",
                    lapse.start_s, lapse.end_s
                ));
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
            self.record_outcome(Err(error), HitFailure::DidNotLast);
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
        if reason == UndoReason::FaultIsOver {
            self.row.end_s = Some(self.injector.run().clock.measured_s());
        }
        if plan.gives_evidence {
            self.row.applied &= outcome.is_ok();
            self.record_outcome(outcome, HitFailure::NoEvidence);
        } else {
            self.record_outcome(outcome, HitFailure::NotUndone);
        }
    }

    /// Adds the outcome of a step to the row's evidence. If the step has failed, this records that as `failure`.
    fn record_outcome(&mut self, outcome: Result<String>, failure: HitFailure) {
        let evidence = outcome.unwrap_or_else(|error| {
            let Self { entry, injector, .. } = *self;
            let (recorder, predicate) = (&injector.run().recorder, failure.predicate());
            let text = format!("{} {predicate} on {}: {error:#}.", entry.fault.display_name(), self.row.node);
            let has_collided =
                self.was_node_unready || self.collisions.as_ref().is_some_and(|record| record.has_collided());
            match failure {
                HitFailure::NotApplied | HitFailure::NoEvidence if has_collided => {
                    entry.record_collision(recorder, text)
                }
                HitFailure::NoEvidence => entry.record_miss(recorder, text),
                // Files come and go, and an earlier firing may have deleted them for good.
                HitFailure::NotApplied if entry.fault.kind.requirements().edits_files => {
                    entry.record_miss(recorder, text)
                }
                HitFailure::NotApplied | HitFailure::DidNotLast | HitFailure::NotUndone => {
                    entry.record_failure(recorder, text)
                }
            }
            format!("{predicate}: {error:#}")
        });
        self.add_evidence(evidence);
    }

    fn add_evidence(&mut self, evidence: String) {
        self.row.evidence = Some(join_evidence(self.row.evidence.take().into_iter().chain([evidence])));
        self.record_row();
    }

    /// Writes the row, in place of its earlier version.
    fn record_row(&self) {
        self.injector.run().recorder.record(ServiceEventRecord::Fault(self.row.clone()));
    }
}
