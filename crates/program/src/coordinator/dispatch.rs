//! Hands out the faults, and commits the rows as they come.

use super::workers::{WorkerConnection, WorkerHandle};
use super::{FaultDispatcher, ProfiledGoldenRun, locations};
use crate::worker::protocol::WorkerRequest;
use anyhow::Result;
use campaign::CampaignShard;
use results::InjectionRecord;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::RecvTimeoutError;
use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};
use std::{iter, mem, thread};
use tracer::objects::ElfCache;

/// Faults go out in passes of this many a worker, each sorted by moment. A pilot goes through the program once a
/// pass, and a campaign that is cut short has sampled the whole of the run in all its passes but the last.
const FAULTS_PER_PASS: usize = 500;
const COMMIT_INTERVAL: Duration = Duration::from_millis(250);
/// What a fault costs besides the rest of the run, as a share of the run.
const FAULT_OVERHEAD: f64 = 0.1;

impl FaultDispatcher {
    /// Injects the shard's own among these ids, until all is done or the user interrupts. `commit` gets the rows a few
    /// at a time, with how long they took. For `progress` see [`Prepared::run`](super::Prepared::run).
    pub(super) fn inject(
        self,
        shard: CampaignShard,
        ids: &[Range<u64>],
        mut progress: impl FnMut(u64, f64),
        mut commit: impl FnMut(Vec<InjectionRecord>, Duration) -> Result<()>,
    ) -> Result<()> {
        let Self { lease: _lease, setup, profiled, cores, started } = self;
        let (ProfiledGoldenRun { worker: first_worker, golden, plan, inputs }, remaining) =
            (profiled, shard.count_in(ids));
        let interrupted = linux::process::catch_interrupts()?;
        let others =
            cores.iter().take(remaining as usize).skip(1).map(|&core| Ok((WorkerHandle::start(None)?, Some(core))));
        let workers = iter::once(Ok((first_worker, None))).chain(others).collect::<Result<Vec<_>>>()?;
        let mut ids = shard.ids_in(ids);
        let passes = iter::from_fn(|| {
            let mut pass: Vec<_> =
                ids.by_ref().take(FAULTS_PER_PASS * cores.len()).map(|id| plan.request_for(id)).collect();
            pass.sort_by_key(|request| (request.model, request.moment));
            (!pass.is_empty()).then_some(pass)
        });
        let queue = Mutex::new(passes.flatten());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let (sender, rows) = mpsc::sync_channel(FAULTS_PER_PASS);
        thread::scope(|scope| {
            // Both are dropped on every way out, which is what ends the threads.
            let (mut processes, rows) = (Vec::new(), rows);
            for (WorkerHandle { process, connection }, core) in workers {
                processes.push(process);
                let (sender, setup, golden) = (sender.clone(), &setup, &golden);
                scope.spawn(move || {
                    let work = |mut connection: WorkerConnection| {
                        core.map(|core| connection.prepare(setup, Some(golden), core)).transpose()?;
                        while let Some(request) = next() {
                            sender.send(Ok(Box::new(connection.request_report(&WorkerRequest::Inject(request))?)))?;
                        }
                        Ok(())
                    };
                    work(connection).or_else(|error| sender.send(Err(error)))
                });
            }
            drop(sender);
            let (objects, mut batch, mut committed, mut done, mut work) =
                (ElfCache::default(), Vec::new(), started, 0, 0.0);
            loop {
                let end = match rows.recv_timeout(COMMIT_INTERVAL / 4) {
                    Ok(Ok(report)) => {
                        work += FAULT_OVERHEAD
                            + plan.fraction_of_run_after(&plan.request_for(report.row.id), golden.instructions);
                        done += 1;
                        progress(done, work / (remaining as f64 * (FAULT_OVERHEAD + 0.5)));
                        batch.push(locations::row_with_location(&report, &objects));
                        (done == remaining).then_some(Ok(()))
                    }
                    Ok(Err(error)) => Some(Err(error)),
                    Err(error) => (error == RecvTimeoutError::Disconnected).then_some(Ok(())),
                };
                let end = if interrupted.load(Ordering::Relaxed) { Some(Ok(())) } else { end };
                if end.is_some() || committed.elapsed() >= COMMIT_INTERVAL {
                    inputs.ensure_unchanged()?;
                    if !batch.is_empty() {
                        commit(mem::take(&mut batch), mem::replace(&mut committed, Instant::now()).elapsed())?;
                    }
                }
                if let Some(end) = end {
                    return end;
                }
            }
        })
    }
}
