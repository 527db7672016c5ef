//! One firing of a fault, from the choice of its targets to its undo, with a row in the results for each host it hits.

use super::collisions::HitCollisionTracker;
use super::injector::ServiceFaultInjector;
use super::recorded_hit::ActiveHostFaultWithRecord;
use super::registry::RegisteredRunFault;
use anyhow::Result;
use faults::{HostFaultFiringId, PlannedHostFault, format_hosts};
use futures_util::future::join_all;
use node::DiskWatchHandle;
use rng::SeededRng;
use std::future::pending;
use std::rc::Rc;
use tokio::sync::{broadcast, mpsc};
use tokio::time::{Instant, sleep_until};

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
    pub collisions: Rc<HitCollisionTracker>,
    pub entry: Rc<RegisteredRunFault>,
    /// The hosts whose event or fault has fired this one, if the trigger is of that sort.
    pub cause: Option<Vec<usize>>,
    /// The file operation that has fired the fault, which waits until the fault is applied.
    pub held_operation: Option<DiskWatchHandle>,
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
        let Some(hits) = self.plan().await else { return };
        let Self { injector, collisions, entry, applied_faults, unsettled, held_operation, .. } = self;
        let run = injector.run();
        let fault = &entry.fault;
        let firing = run.firings.next_id();
        run.workload.note_fault();
        let hosts: Vec<_> = hits.iter().map(|hit| hit.host).collect();
        let host_names = format_hosts(&hosts, run.layout());
        run.announce(format!("{} {host_names}", fault.kind.name()));
        let begun_at = Instant::now();
        let applying = (0..).zip(hits).map(|(index, hit)| {
            ActiveHostFaultWithRecord::apply(&injector, &collisions, &entry, HostFaultFiringId { firing, index }, hit)
        });
        let mut hits: Vec<_> = join_all(applying).await.into_iter().flatten().collect();
        drop(held_operation);
        entry.status.send_modify(|status| status.firing_ids.push(firing));
        if hits.iter().any(ActiveHostFaultWithRecord::is_applied) {
            // Sending fails if no fault is listening, which is usual.
            let _ = applied_faults.send(FaultAppliedEvent { index: entry.index, hosts });
        }

        let requirements = fault.kind.requirements();
        let counted_from = if requirements.length_includes_apply { begun_at } else { Instant::now() };
        let deadline = fault.length().or(requirements.default_length).map(|length| counted_from + length);
        // The faults that come after one without `for` need not wait for its end.
        let _unsettled = deadline.is_some().then_some(unsettled);
        let announce_end = async {
            if let Some(deadline) = deadline {
                sleep_until(deadline).await;
                run.announce(format!("{} of {host_names} ends", fault.kind.name()));
            }
            pending().await
        };
        tokio::select! {
            biased;
            () = announce_end => {}
            _ = join_all(hits.iter_mut().map(|hit| hit.hold_and_undo(deadline))) => {}
        }
        if requirements.is_void_on_down_node() && !hits.iter().any(ActiveHostFaultWithRecord::has_node_run) {
            hits.iter_mut().for_each(ActiveHostFaultWithRecord::mark_void);
        }
        let was_applied = hits.iter().any(ActiveHostFaultWithRecord::is_applied);
        entry.status.send_modify(|status| status.applied_firings += u64::from(was_applied));
    }

    /// Chooses the fault's targets as the run now stands, and plans its hits. If no host is left to hit, this records
    /// why, and returns `None`.
    async fn plan(&mut self) -> Option<Vec<PlannedHostFault>> {
        let nodes = &self.injector.nodes;
        let run = &nodes.run;
        let fault = &self.entry.fault;
        let describe = |reason: String| {
            format!("{} found nothing to hit at {:.1} s: {reason}.", fault.display_name(), run.clock.measured_s())
        };
        let chooser = fault.target_chooser(run.layout());
        let mut hosts = chooser.candidates(self.cause.take());
        if let Some(selector) = fault.selector()
            && let (Some(condition), Some(query)) = (&selector.condition, selector.query())
        {
            let answer = run.recorder.query_of_user(&query).await;
            let table =
                answer.map_err(|error| self.entry.record_failure(&run.recorder, describe(error.to_string()))).ok()?;
            hosts.retain(|&host| (0..table.rows.len()).any(|row| table.text(row, "node") == Some(&*nodes[host].name)));
            if hosts.is_empty() {
                let text = describe(format!("where = {condition:?} matched no node"));
                // A fault on any node can be why there is no leader, for example.
                if self.collisions.has_any() {
                    self.entry.record_collision(&run.recorder, text);
                } else {
                    self.entry.record_miss(&run.recorder, text);
                }
                return None;
            }
        }
        let targets = chooser.pick(hosts, |host| nodes[host].current_state().status(), &mut self.rng);
        let hits: Result<_> = targets.and_then(|targets| fault.plan(&targets, run.layout(), &mut self.rng));
        hits.map_err(|error| self.entry.record_collision(&run.recorder, describe(error.to_string()))).ok()
    }
}
