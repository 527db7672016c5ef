//! Runs one shard as a task of a batch job. A task has no results file. It writes its rows to stdout, which the cluster
//! keeps as the task's log, and a [`ShardCollector`](crate::ShardCollector) reads them there.

use crate::backend::{BatchBackend, GoldenRunContext};
use crate::dispatch::CampaignDispatchJob;
use crate::manifest::{self, CampaignManifest};
use crate::task_protocol::{
    BatchJobAssignment, BatchTaskAssignment, BatchTaskCampaignSpec, BatchTaskLogMessage, VERSION,
};
use anyhow::{Context, Result, ensure};
use std::io::{self, Write};
use std::time::Instant;

/// Whether a batch task injected all the faults that it was assigned.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TaskCompletion {
    Finished,
    Interrupted,
}

fn write_to_log(message: &BatchTaskLogMessage<impl CampaignManifest>) -> Result<()> {
    io::stdout().write_all(message.to_line()?.as_bytes()).context("cannot write to the task's log")
}

/// Runs the task with the given index, counting from 0, of the batch job that `assignment` describes.
pub fn serve_task<Backend: BatchBackend>(assignment: &str, index: usize) -> Result<TaskCompletion> {
    let started = Instant::now();
    let other_version =
        || format!("the task's faultload, {VERSION}, is not the one that submitted it; install that one");
    let BatchJobAssignment::<Backend, Backend::Manifest> { version, source, tasks } =
        serde_json::from_str(assignment).with_context(other_version)?;
    ensure!(version == VERSION, other_version());
    let BatchTaskAssignment { shard, ids } =
        tasks.get(index).with_context(|| format!("the job has no task {index}"))?;
    let (golden_run, manifest, fingerprint) = match source {
        BatchTaskCampaignSpec::Settings(backend) => {
            let backend = backend.resolve_paths_in_task()?;
            let context = GoldenRunContext { hidden_paths: Vec::new(), is_shard: true };
            let golden_run = backend.make_golden_run(backend.acquire_resources()?, context)?;
            let manifest = backend.plan(&golden_run)?;
            write_to_log(&BatchTaskLogMessage::Profiled(manifest.clone()))?;
            let fingerprint = manifest::fingerprint(&manifest);
            (golden_run, manifest, fingerprint)
        }
        BatchTaskCampaignSpec::Planned { manifest, fingerprint, workers } => {
            (Backend::repeat_golden_run(&manifest, workers)?, manifest, fingerprint)
        }
    };
    // An assignment that was made before the campaign was planned has a range without an upper limit.
    let end = manifest.fault_count() + 1;
    let ids = ids.iter().map(|range| range.start.min(end)..range.end.min(end)).collect();
    let dispatcher =
        CampaignDispatchJob { injector: Backend::injector(golden_run, manifest)?, shard: *shard, ids, started };
    let mut remaining = dispatcher.fault_count();
    dispatcher.run(
        |_| {},
        |rows, _| {
            remaining -= rows.len() as u64;
            write_to_log(&BatchTaskLogMessage::<Backend::Manifest>::Rows { fingerprint: fingerprint.clone(), rows })
        },
    )?;
    Ok(if remaining == 0 { TaskCompletion::Finished } else { TaskCompletion::Interrupted })
}
