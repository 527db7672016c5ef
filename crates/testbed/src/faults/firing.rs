//! One firing of a fault, from its targets to its undo, with a row in the results for each host that it hits.

use super::step::Doing;
use super::{Hit, links, plan, targets};
use crate::director::{Act, Shared};
use crate::file::fault::{Fault, Kind};
use anyhow::Result;
use dice::Dice;
use futures_util::future::join_all;
use results::service::{self, Record};
use std::time::Duration;
use tokio::time::sleep;

/// As messages name it.
pub fn title(fault: &Fault, index: usize) -> String {
    let kind = fault.kind.name();
    let origin = if fault.is_from_outside { "from outside" } else { "of the file" };
    fault.name.as_ref().map_or(format!("Fault {} {origin} ({kind})", fault.position.unwrap_or(index) + 1), |name| {
        format!("The fault {name} ({kind})")
    })
}

/// Ends when the fault is over, or if it is to last, when the run is. `settled` is called as soon as whatever comes
/// after the fault can go ahead.
pub async fn fire(stage: Shared, index: usize, cause: Option<Vec<usize>>, mut dice: Dice, settled: impl FnOnce()) {
    let entry = stage.roster.get(index);
    let fault = &entry.fault;
    let planned = async {
        plan(fault, &targets::choose(stage, fault, cause, &mut dice).await?, &stage.variant.layout, &mut dice)
    };
    let hits = match planned.await {
        Ok(hits) => hits,
        Err(error) => {
            let text = format!("{} found nothing to hit at {:.1} s: {error}.", title(fault, index), stage.now());
            entry.complain(&stage.recorder, text);
            return settled();
        }
    };
    let id = stage.next_firing();
    let victims: Vec<_> = hits.iter().map(|hit| hit.host).collect();
    let hosts = links::listed(&victims, &stage.variant.layout);
    stage.announce(format!("{} {hosts}", fault.kind.name()));
    let begun = tokio::time::Instant::now();
    let mut active =
        join_all(hits.into_iter().enumerate().map(|(hit, planned)| Active::apply(stage, index, (id, hit), planned)))
            .await;
    entry.standing.send_modify(|standing| standing.firings.push(id));
    if active.iter().any(|hit| hit.row.applied) {
        // Mostly no other fault is listening.
        let _ = stage.begun.send((index, victims));
    }
    // A node that churns is replaced at once, unless it is to stay away for a time.
    let length = fault.length.map(|time| time.0).or((fault.kind == Kind::Churn).then_some(Duration::ZERO));
    let Some(length) = length else {
        settled();
        join_all(active.iter_mut().map(Active::last)).await;
        return require_a_running_node(&mut active);
    };
    // A command may take up some of that time itself.
    let length = if fault.kind == Kind::Command { length.saturating_sub(begun.elapsed()) } else { length };
    tokio::select! {
        () = sleep(length) => stage.announce(format!("{} of {hosts} ends", fault.kind.name())),
        () = entry.until(|standing| standing.is_lifted) => {}
        () = stage.until(Act::Healing) => {}
    }
    active.iter_mut().for_each(Active::require_no_escape);
    join_all(active.iter_mut().map(|hit| hit.undo(true))).await;
    require_a_running_node(&mut active);
    settled();
}

/// A limit, a disk or a clock can be put on a node that is down, but then hits nothing unless that starts.
fn require_a_running_node(hits: &mut [Active]) {
    let waits_for_node =
        |fault: &Fault| super::needs_equipment(fault) || matches!(fault.kind, Kind::OpenFiles | Kind::Device);
    if !hits.iter().any(|hit| hit.doing.has_node_run()) {
        for hit in
            hits.iter_mut().filter(|hit| hit.row.applied && waits_for_node(&hit.stage.roster.get(hit.index).fault))
        {
            hit.row.applied = false;
            hit.note(Err(anyhow::anyhow!("the node was down all the time")), "showed no evidence");
        }
    }
}

struct Active {
    stage: Shared,
    /// Of the fault in the roster.
    index: usize,
    row: service::Fault,
    doing: Doing,
    undo: Option<super::Step>,
}

impl Active {
    async fn apply(stage: Shared, index: usize, (id, hit): (u64, usize), Hit { host, apply, undo }: Hit) -> Self {
        let fault = &stage.roster.get(index).fault;
        let row = service::Fault {
            id,
            hit,
            name: fault.name.clone(),
            kind: fault.kind.name().into(),
            corrective: fault.corrective,
            node: stage.nodes[host].name.to_string(),
            start_s: stage.now(),
            end_s: None,
            applied: false,
            evidence: None,
            undo: undo.as_ref().and_then(|undo| serde_json::to_string(undo).ok()),
        };
        stage.recorder.record(Record::Fault(row.clone()));
        let mut active = Self { stage, index, row, doing: Doing::new(stage, host, (id, hit)), undo };
        let done = async {
            active.doing.pledge(active.undo.as_ref()).await?;
            active.doing.perform(apply).await
        };
        let done = done.await;
        active.row.applied = done.is_ok();
        // What cannot be taken back is over at once.
        active.row.end_s = active.undo.is_none().then(|| stage.now());
        active.note(done, "could not be applied");
        active
    }

    /// To the end of the run, unless it has ended a node and something else starts that again.
    async fn last(&mut self) {
        let has_ended_node = self.row.applied && matches!(self.undo, Some(super::Step::Start));
        tokio::select! {
            () = self.stage.until(Act::Healing) => self.undo(false).await,
            () = self.stage.roster.get(self.index).until(|standing| standing.is_lifted) => self.undo(true).await,
            () = self.doing.until_node_is_back(), if has_ended_node => {
                self.row.end_s = Some(self.stage.now());
                self.stage.recorder.record(Record::Fault(self.row.clone()));
            }
        }
    }

    /// A socket of systemd's or a supervisor can start a node that was there already.
    fn require_no_escape(&mut self) {
        if let Some(time) = self.doing.escape_s().filter(|_| matches!(self.undo, Some(super::Step::Start))) {
            let why = anyhow::anyhow!("something else started it at {time:.1} s; turn that off, or leave out for");
            self.note(Err(why), "did not last");
        }
    }

    async fn undo(&mut self, was_temporary: bool) {
        // A command that has failed may have done a part of its work.
        let has_acted = self.row.applied || self.stage.roster.get(self.index).fault.kind == Kind::Command;
        let wanted = self.undo.take().filter(|undo| has_acted && (was_temporary || undo.is_needed_at_the_end()));
        let Some(undo) = wanted else { return self.doing.redeem().await };
        let is_evidence = undo.gives_the_evidence();
        let done = self.doing.perform(undo).await;
        if done.is_ok() || !self.row.applied {
            self.doing.redeem().await;
        }
        self.row.end_s = was_temporary.then(|| self.stage.now());
        self.row.applied &= done.is_ok() || !is_evidence;
        self.note(done, if is_evidence { "showed no evidence" } else { "could not be taken back" });
    }

    fn note(&mut self, done: Result<String>, failure: &str) {
        let (entry, row) = (self.stage.roster.get(self.index), &mut self.row);
        if let Err(error) = &done {
            let text = format!("{} {failure} on {}: {error:#}.", title(&entry.fault, self.index), row.node);
            entry.complain(&self.stage.recorder, text);
        }
        let said = done.unwrap_or_else(|error| format!("{failure}: {error:#}"));
        let parts: Vec<_> = row.evidence.take().into_iter().chain([said]).filter(|part| !part.is_empty()).collect();
        row.evidence = Some(parts.join("; "));
        self.stage.recorder.record(Record::Fault(row.clone()));
    }
}
