//! Hands out a campaign's faults to its workers, and commits their rows as they arrive.
//!
//! Each worker has a thread that takes the next request from a shared queue. The calling thread turns the reports into
//! rows and commits them in batches. On Ctrl-C or on a worker's error it commits the rows that it has, and stops.

use crate::backend::{CampaignFaultInjector, CampaignWorkerPool};
use crate::shard::CampaignShard;
use anyhow::Result;
use results::InjectionRecord;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{RecvTimeoutError, SyncSender};
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{mem, thread};

const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
/// How long the committing thread waits for a report before it checks for an interrupt or a due commit.
const POLL_INTERVAL: Duration = Duration::from_micros(62_500);
/// The number of reports that may wait for the committing thread before the workers block.
const REPORT_QUEUE_LENGTH: usize = 500;

/// How far a running campaign has got, not counting the faults that were done before it was resumed.
#[derive(Clone, Copy, Default)]
pub struct DispatchProgress {
    pub faults_done: u64,
    /// The estimated share of the work that those faults were. The estimate can exceed 1.
    pub fraction_done: f64,
}

/// A set of faults to inject, and the injector that does it.
pub struct CampaignDispatchJob<Injector> {
    pub injector: Injector,
    pub shard: CampaignShard,
    /// The ranges of fault ids that are left to dispatch. Only the ids that belong to `shard` are injected.
    pub ids: Vec<Range<u64>>,
    /// The time from which the duration of the first batch of rows is measured.
    pub started: Instant,
}

/// Injects faults from the queue until it is empty, or until nobody receives the reports any more.
fn run_worker<Injector: CampaignFaultInjector>(
    injector: &Injector,
    mut worker: Injector::Worker,
    next_request: impl Fn() -> Option<Injector::Request>,
    reports: &SyncSender<Result<Injector::Report>>,
) -> Result<()> {
    injector.prepare_worker(&mut worker)?;
    while let Some(request) = next_request() {
        if reports.send(Ok(injector.inject(&mut worker, request)?)).is_err() {
            break;
        }
    }
    Ok(())
}

impl<Injector: CampaignFaultInjector> CampaignDispatchJob<Injector> {
    /// Returns the number of faults that [`run`](Self::run) injects if it is not interrupted.
    pub fn fault_count(&self) -> u64 {
        self.shard.count_in(&self.ids)
    }

    /// Injects the faults until all are done or the user interrupts. `commit` gets the rows in batches, each with the
    /// time that has passed since the batch before it.
    pub fn run(
        mut self,
        mut on_progress: impl FnMut(DispatchProgress),
        mut commit: impl FnMut(Vec<InjectionRecord>, Duration) -> Result<()>,
    ) -> Result<()> {
        let fault_count = self.fault_count();
        let interrupted = linux::process::catch_interrupts()?;
        let CampaignWorkerPool { workers, guard } = self.injector.start_workers(fault_count)?;
        let injector = &self.injector;
        let queue = Mutex::new(injector.requests(self.shard.ids_in(&self.ids)));
        let next_request = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        thread::scope(|scope| {
            // The guard and the receiver are dropped on every way out of the scope, which is what ends the threads.
            let _guard = guard;
            let (sender, reports) = mpsc::sync_channel(REPORT_QUEUE_LENGTH);
            for worker in workers {
                let sender = sender.clone();
                scope.spawn(move || {
                    if let Err(error) = run_worker(injector, worker, next_request, &sender) {
                        // Sending fails only if the campaign has already ended, for a reason of its own.
                        let _ = sender.send(Err(error));
                    }
                });
            }
            drop(sender);

            let mut build_row = injector.row_builder();
            let mut progress = DispatchProgress::default();
            let mut batch = Vec::new();
            let mut last_commit = self.started;
            loop {
                let mut result = match reports.recv_timeout(POLL_INTERVAL) {
                    Ok(Ok(report)) => {
                        let row = build_row(report);
                        progress.faults_done += 1;
                        progress.fraction_done += injector.relative_cost(row.id) / fault_count as f64;
                        on_progress(progress);
                        batch.push(row);
                        (progress.faults_done == fault_count).then_some(Ok(()))
                    }
                    Ok(Err(error)) => Some(Err(error)),
                    Err(RecvTimeoutError::Disconnected) => Some(Ok(())),
                    Err(RecvTimeoutError::Timeout) => None,
                };
                if interrupted.load(Ordering::Relaxed) {
                    // An interrupt can make a worker fail. Its fault gets no row, so resuming injects it again.
                    result = Some(Ok(()));
                }
                if result.is_some() || last_commit.elapsed() >= COMMIT_INTERVAL {
                    injector.ensure_inputs_unchanged()?;
                    if !batch.is_empty() {
                        commit(mem::take(&mut batch), mem::replace(&mut last_commit, Instant::now()).elapsed())?;
                    }
                }
                if let Some(result) = result {
                    return result;
                }
            }
        })
    }
}
