//! Hands out the faults, and commits the rows as they come.

use super::workers::{Link, Worker};
use super::{Crew, Survey, places};
use crate::Shard;
use crate::objects::Objects;
use crate::worker::protocol::Request;
use anyhow::Result;
use results::Injection;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{iter, mem, thread};

/// Faults go out in passes of this many a worker, each sorted by moment. A pilot goes through the program once a
/// pass, and a campaign that is cut short has sampled the whole of the run in all its passes but the last.
const PASS: usize = 500;
const COMMIT_EVERY: Duration = Duration::from_millis(250);
/// What a fault costs besides the rest of the run, as a share of the run.
const OVERHEAD: f64 = 0.1;

impl Crew {
    /// Injects the shard's own among these ids, until all is done or the user interrupts. `commit` gets the rows a few
    /// at a time, with how long they took. For `progress` see [`Prepared::run`](super::Prepared::run).
    pub(super) fn inject(
        self,
        shard: Shard,
        ids: &[Range<u64>],
        mut progress: impl FnMut(u64, f64),
        mut commit: impl FnMut(Vec<Injection>, Duration) -> Result<()>,
    ) -> Result<()> {
        let Self { lease: _lease, setup, survey, cores, started } = self;
        let (Survey { worker: surveyor, golden, plan, inputs }, remaining) = (survey, shard.count_in(ids));
        let interrupted = linux::process::catch_interrupts()?;
        let others = cores.iter().take(remaining as usize).skip(1).map(|&core| Ok((Worker::start(None)?, Some(core))));
        let workers = iter::once(Ok((surveyor, None))).chain(others).collect::<Result<Vec<_>>>()?;
        let mut ids = shard.ids_in(ids);
        let passes = iter::from_fn(|| {
            let mut pass: Vec<_> = ids.by_ref().take(PASS * cores.len()).map(|id| plan.order(id)).collect();
            pass.sort_by_key(|order| (order.model, order.moment));
            (!pass.is_empty()).then_some(pass)
        });
        let queue = Mutex::new(passes.flatten());
        let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
        let (sender, rows) = mpsc::sync_channel(PASS);
        thread::scope(|scope| {
            // Both are dropped on every way out, which is what ends the threads.
            let (mut processes, rows) = (Vec::new(), rows);
            for (Worker { process, link }, core) in workers {
                processes.push(process);
                let (sender, setup, golden) = (sender.clone(), &setup, &golden);
                scope.spawn(move || {
                    let work = |mut link: Link| {
                        core.map(|core| link.prepare(setup, Some(golden), core)).transpose()?;
                        while let Some(order) = next() {
                            sender.send(Ok(Box::new(link.report(&Request::Inject(order))?)))?;
                        }
                        Ok(())
                    };
                    work(link).or_else(|error| sender.send(Err(error)))
                });
            }
            drop(sender);
            let (objects, mut batch, mut committed, mut done, mut work) =
                (Objects::default(), Vec::new(), started, 0, 0.0);
            loop {
                let end = match rows.recv_timeout(COMMIT_EVERY / 4) {
                    Ok(Ok(report)) => {
                        work += OVERHEAD + plan.share_after(&plan.order(report.row.id), golden.instructions);
                        done += 1;
                        progress(done, work / (remaining as f64 * (OVERHEAD + 0.5)));
                        batch.push(places::located(&report, &objects));
                        (done == remaining).then_some(Ok(()))
                    }
                    Ok(Err(error)) => Some(Err(error)),
                    Err(error) => (error == RecvTimeoutError::Disconnected).then_some(Ok(())),
                };
                let end = if interrupted.load(Ordering::Relaxed) { Some(Ok(())) } else { end };
                if end.is_some() || committed.elapsed() >= COMMIT_EVERY {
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
