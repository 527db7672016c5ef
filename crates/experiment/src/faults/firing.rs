//! One firing of a fault, from its targets to its undo, with a row in the results for each host that it hits.

use super::step::ActiveFault;
use super::{PlannedHit, links, plan, targets};
use crate::file::fault::{Fault, FaultKind};
use crate::runner::{RunContextRef, RunPhase};
use anyhow::Result;
use futures_util::future::join_all;
use results::service::{self, ExperimentRecord};
use rng::SeededRng;
use std::time::Duration;
use tokio::time::sleep;

/// As messages name it.
pub fn display_name(fault: &Fault, index: usize) -> String {
    let kind = fault.kind.name();
    let origin = if fault.is_from_outside { "from outside" } else { "of the file" };
    fault.name.as_ref().map_or(format!("Fault {} {origin} ({kind})", fault.position.unwrap_or(index) + 1), |name| {
        format!("The fault {name} ({kind})")
    })
}

/// Ends when the fault is over, or if it is to last, when the run is. `settled` is called as soon as whatever comes
/// after the fault can go ahead.
pub async fn fire(
    context: RunContextRef,
    index: usize,
    cause: Option<Vec<usize>>,
    mut rng: SeededRng,
    settled: impl FnOnce(),
) {
    let entry = context.faults.get(index);
    let fault = &entry.fault;
    let planned = async {
        plan(fault, &targets::choose(context, fault, cause, &mut rng).await?, &context.variant.layout, &mut rng)
    };
    let hits = match planned.await {
        Ok(hits) => hits,
        Err(error) => {
            let text = format!(
                "{} found nothing to hit at {:.1} s: {error}.",
                display_name(fault, index),
                context.measured_s()
            );
            entry.record_failure(&context.recorder, text);
            return settled();
        }
    };
    let id = context.next_firing_id();
    let hit_hosts: Vec<_> = hits.iter().map(|hit| hit.host).collect();
    let hosts = links::format_hosts(&hit_hosts, &context.variant.layout);
    context.announce(format!("{} {hosts}", fault.kind.name()));
    let begun = tokio::time::Instant::now();
    let mut active = join_all(
        hits.into_iter().enumerate().map(|(hit, planned)| RecordedFaultHit::apply(context, index, (id, hit), planned)),
    )
    .await;
    entry.status.send_modify(|status| status.firing_ids.push(id));
    if active.iter().any(|hit| hit.row.applied) {
        // Mostly no other fault is listening.
        let _ = context.applied_faults.send((index, hit_hosts));
    }
    // A node that churns is replaced at once, unless it is to stay away for a time.
    let length = fault.length.map(|time| time.0).or((fault.kind == FaultKind::Churn).then_some(Duration::ZERO));
    let Some(length) = length else {
        settled();
        join_all(active.iter_mut().map(RecordedFaultHit::hold_until_end)).await;
        return fail_if_no_node_ran(&mut active);
    };
    // A command may take up some of that time itself.
    let length = if fault.kind == FaultKind::Command { length.saturating_sub(begun.elapsed()) } else { length };
    tokio::select! {
        () = sleep(length) => context.announce(format!("{} of {hosts} ends", fault.kind.name())),
        () = entry.wait_for_status(|status| status.is_cancelled) => {}
        () = context.wait_for_phase(RunPhase::Recovering) => {}
    }
    active.iter_mut().for_each(RecordedFaultHit::fail_if_restarted_early);
    join_all(active.iter_mut().map(|hit| hit.undo(true))).await;
    fail_if_no_node_ran(&mut active);
    settled();
}

/// A limit, a disk or a clock can be put on a node that is down, but then hits nothing unless that starts.
fn fail_if_no_node_ran(hits: &mut [RecordedFaultHit]) {
    let waits_for_node = |fault: &Fault| {
        super::needs_node_features(fault) || matches!(fault.kind, FaultKind::OpenFiles | FaultKind::Device)
    };
    if !hits.iter().any(|hit| hit.active_fault.has_node_run()) {
        for hit in hits
            .iter_mut()
            .filter(|hit| hit.row.applied && waits_for_node(&hit.context.faults.get(hit.fault_index).fault))
        {
            hit.row.applied = false;
            hit.record_outcome(Err(anyhow::anyhow!("the node was down all the time")), "showed no evidence");
        }
    }
}

struct RecordedFaultHit {
    context: RunContextRef,
    /// Of the fault in the roster.
    fault_index: usize,
    row: service::FaultRecord,
    active_fault: ActiveFault,
    undo: Option<super::FaultStep>,
}

impl RecordedFaultHit {
    async fn apply(
        context: RunContextRef,
        index: usize,
        (id, hit): (u64, usize),
        PlannedHit { host, apply, undo }: PlannedHit,
    ) -> Self {
        let fault = &context.faults.get(index).fault;
        let row = service::FaultRecord {
            id,
            hit,
            name: fault.name.clone(),
            kind: fault.kind.name().into(),
            corrective: fault.corrective,
            node: context.nodes[host].name.to_string(),
            start_s: context.measured_s(),
            end_s: None,
            applied: false,
            evidence: None,
            undo: undo.as_ref().and_then(|undo| serde_json::to_string(undo).ok()),
        };
        context.recorder.record(ExperimentRecord::Fault(row.clone()));
        let mut active =
            Self { context, fault_index: index, row, active_fault: ActiveFault::new(context, host, (id, hit)), undo };
        let done = async {
            active.active_fault.register_undo(active.undo.as_ref()).await?;
            active.active_fault.execute(apply).await
        };
        let done = done.await;
        active.row.applied = done.is_ok();
        // What cannot be taken back is over at once.
        active.row.end_s = active.undo.is_none().then(|| context.measured_s());
        active.record_outcome(done, "could not be applied");
        active
    }

    /// To the end of the run, unless it has ended a node and something else starts that again.
    async fn hold_until_end(&mut self) {
        let has_ended_node = self.row.applied && matches!(self.undo, Some(super::FaultStep::Start));
        tokio::select! {
            () = self.context.wait_for_phase(RunPhase::Recovering) => self.undo(false).await,
            () = self.context.faults.get(self.fault_index).wait_for_status(|status| status.is_cancelled) => self.undo(true).await,
            () = self.active_fault.wait_for_node_restart(), if has_ended_node => {
                self.row.end_s = Some(self.context.measured_s());
                self.context.recorder.record(ExperimentRecord::Fault(self.row.clone()));
            }
        }
    }

    /// A socket of systemd's or a supervisor can start a node that was there already.
    fn fail_if_restarted_early(&mut self) {
        if let Some(time) =
            self.active_fault.unexpected_restart_s().filter(|_| matches!(self.undo, Some(super::FaultStep::Start)))
        {
            let why = anyhow::anyhow!("something else started it at {time:.1} s; turn that off, or leave out for");
            self.record_outcome(Err(why), "did not last");
        }
    }

    async fn undo(&mut self, was_temporary: bool) {
        // A command that has failed may have done a part of its work.
        let has_acted = self.row.applied || self.context.faults.get(self.fault_index).fault.kind == FaultKind::Command;
        let wanted = self.undo.take().filter(|undo| has_acted && (was_temporary || undo.must_run_at_end()));
        let Some(undo) = wanted else { return self.active_fault.unregister_undo().await };
        let is_evidence = undo.provides_evidence();
        let done = self.active_fault.execute(undo).await;
        if done.is_ok() || !self.row.applied {
            self.active_fault.unregister_undo().await;
        }
        self.row.end_s = was_temporary.then(|| self.context.measured_s());
        self.row.applied &= done.is_ok() || !is_evidence;
        self.record_outcome(done, if is_evidence { "showed no evidence" } else { "could not be taken back" });
    }

    fn record_outcome(&mut self, done: Result<String>, failure: &str) {
        let (entry, row) = (self.context.faults.get(self.fault_index), &mut self.row);
        if let Err(error) = &done {
            let text =
                format!("{} {failure} on {}: {error:#}.", display_name(&entry.fault, self.fault_index), row.node);
            entry.record_failure(&self.context.recorder, text);
        }
        let output = done.unwrap_or_else(|error| format!("{failure}: {error:#}"));
        let parts: Vec<_> = row.evidence.take().into_iter().chain([output]).filter(|part| !part.is_empty()).collect();
        row.evidence = Some(parts.join("; "));
        self.context.recorder.record(ExperimentRecord::Fault(row.clone()));
    }
}
