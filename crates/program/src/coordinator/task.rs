//! A shard that runs on a cluster. It keeps no file: its rows go to stdout, which the cluster keeps as its log, and a
//! [`Collector`](super::Collector) reads them there.

use super::manifest::CampaignManifest;
use super::{FaultDispatcher, ProfiledGoldenRun, acquire_cgroup_lease, initial_setup, program, workers};
use crate::find_input;
use anyhow::{Context, Result, bail, ensure};
use campaign::CampaignShard;
use models::CampaignSpec;
use results::InjectionRecord;
use serde::{Deserialize, Serialize};
use std::io;
use std::io::Write;
use std::ops::Range;
use std::time::{Duration, Instant};
use tracer::SerializableOsString;

/// What all the tasks of a job are told.
#[derive(Serialize, Deserialize)]
pub(super) struct ShardAssignment {
    pub version: String,
    pub source: CampaignSource,
    pub workers: Option<usize>,
    /// One for each task, with the ids from which it is to take its own.
    pub shards: Vec<(CampaignShard, Vec<Range<u64>>)>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum CampaignSource {
    /// Nobody has made the golden run yet. Paths are the task's own, from its working directory.
    Spec(Box<CampaignSpec>, Duration),
    /// With its fingerprint.
    Manifest(Box<CampaignManifest>, String),
}

/// A line of a task's log. Each stands on its own, as a cluster may drop the start of a long log.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum TaskLogMessage {
    Profiled(Box<CampaignManifest>),
    /// With the fingerprint of their campaign.
    Rows(String, Vec<InjectionRecord>),
}

fn write_message(message: &TaskLogMessage) -> Result<()> {
    let line = serde_json::to_string(message)? + "\n";
    io::stdout().write_all(line.as_bytes()).context("cannot write to the task's log")
}

/// Carries out the task with this index, from 0. Returns false if it was interrupted.
pub fn serve_task(assignment: &str, index: usize) -> Result<bool> {
    let (started, own) = (Instant::now(), env!("CARGO_PKG_VERSION"));
    let other_version = || format!("the task's faultload, {own}, is not the one that submitted it; install that one");
    let ShardAssignment { version, source, workers, shards } =
        serde_json::from_str(assignment).with_context(other_version)?;
    ensure!(version == own, other_version());
    let (shard, ids) = shards.get(index).with_context(|| format!("the job has no task {index}"))?;
    let cores = workers::assign_cores(workers)?;
    let (setup, profiled, fingerprint, lease) = match source {
        CampaignSource::Spec(mut spec, golden_timeout) => {
            spec.directory = SerializableOsString::new(std::env::current_dir()?);
            spec.stdin = spec.stdin.map(|path| find_input(path.path()).map(SerializableOsString::new)).transpose()?;
            let (program, lease) = (program::find(&spec)?, acquire_cgroup_lease(&spec)?);
            let setup = initial_setup(*spec, program, Vec::new(), golden_timeout, &lease, cores.len());
            let profiled = ProfiledGoldenRun::new(&setup, cores[0])?;
            let manifest = CampaignManifest::new(&setup, &profiled, None);
            write_message(&TaskLogMessage::Profiled(manifest.clone().into()))?;
            (setup, profiled, manifest.fingerprint(), lease)
        }
        CampaignSource::Manifest(manifest, fingerprint) => {
            ensure!(manifest.is_cpu_compatible(), "{}", super::manifest::CPU_MISMATCH_MESSAGE);
            let lease = acquire_cgroup_lease(&manifest.spec)?;
            let setup = manifest.worker_setup(manifest.hidden.clone(), manifest.golden_timeout, &lease, cores.len());
            let profiled = ProfiledGoldenRun::new(&setup, cores[0])?;
            if let Some(why) = manifest.golden_mismatch(&profiled) {
                bail!("this host does not repeat the campaign's golden run: {why}");
            }
            (setup, ProfiledGoldenRun { plan: manifest.plan, ..profiled }, fingerprint, lease)
        }
    };
    let end = profiled.plan.total + 1;
    let ids: Vec<_> = ids.iter().map(|ids| ids.start.min(end)..ids.end.min(end)).collect();
    let mut left = shard.count_in(&ids);
    FaultDispatcher { setup, profiled, cores, started, lease }.inject(
        *shard,
        &ids,
        |_, _| {},
        |rows, _| {
            left -= rows.len() as u64;
            write_message(&TaskLogMessage::Rows(fingerprint.clone(), rows))
        },
    )?;
    Ok(left == 0)
}
