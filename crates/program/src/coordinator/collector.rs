//! Keeps the results file of a campaign whose faults are injected elsewhere, by [tasks](super::task).

use super::destination::CampaignDestination;
use super::manifest::CampaignManifest;
use super::task::{CampaignSource, ShardAssignment, TaskLogMessage};
use super::{CampaignJob, PreparedCampaign};
use anyhow::{Context, Result, ensure};
use campaign::CampaignShard;
use results::{InjectionRecord, ResultsFile};
use std::ops::Range;
use std::time::Instant;

/// A task that is sent to fill gaps also repeats up to so many faults between two, which keeps its assignment short.
const MAX_REPEATED_FAULTS: u64 = 50;

pub struct ShardCollector {
    job: CampaignJob,
    shard_count: u64,
    destination: CampaignDestination,
    /// From the first golden run on.
    shard_progress: Option<ShardProgress>,
}

struct ShardProgress {
    file: ResultsFile,
    manifest: CampaignManifest,
    fingerprint: String,
    /// By id.
    is_missing: Vec<bool>,
    /// By shard, from 0.
    missing_per_shard: Vec<u64>,
    uncommitted: Vec<InjectionRecord>,
    last_commit: Instant,
}

impl ShardProgress {
    fn new(file: ResultsFile, manifest: CampaignManifest, shards: u64) -> Result<Self> {
        let total = manifest.plan.total;
        let (mut is_missing, mut missing) = (vec![false; total as usize + 1], vec![0; shards as usize]);
        for id in file.missing_ids(total)?.into_iter().flatten() {
            is_missing[id as usize] = true;
            missing[CampaignShard::for_id(id, shards).number as usize - 1] += 1;
        }
        let (fingerprint, uncommitted, committed) = (manifest.fingerprint(), Vec::new(), Instant::now());
        Ok(Self {
            file,
            manifest,
            fingerprint,
            is_missing,
            missing_per_shard: missing,
            uncommitted,
            last_commit: committed,
        })
    }

    fn missing_ranges(&self, shard: CampaignShard) -> Vec<Range<u64>> {
        let (mut gaps, all) = (Vec::<Range<u64>>::new(), 1..self.is_missing.len() as u64);
        for id in shard.ids_in(std::slice::from_ref(&all)).filter(|&id| self.is_missing[id as usize]) {
            match gaps.last_mut().filter(|last| id - last.end < MAX_REPEATED_FAULTS * shard.count) {
                Some(last) => last.end = id + 1,
                None => gaps.push(id..id + 1),
            }
        }
        gaps
    }
}

impl ShardCollector {
    /// For tasks that see this machine's files. The golden run is made here, so that mistakes show before any queue.
    pub fn with_shared_files(job: CampaignJob, shards: u64) -> Result<Self> {
        let mut collector = Self::empty(job, shards)?;
        let PreparedCampaign { file, .. } = PreparedCampaign::new(collector.job.clone(), || {})?;
        let manifest = CampaignManifest::load(&file)?;
        collector.shard_progress = Some(ShardProgress::new(file, manifest, shards)?);
        Ok(collector)
    }

    /// For tasks that have files of their own. The first of them to report gives the golden run.
    pub fn without_shared_files(job: CampaignJob, shards: u64) -> Result<Self> {
        let mut collector = Self::empty(job, shards)?;
        let spec = &collector.job.spec;
        let is_same = |it: &models::CampaignSpec| {
            let is_same_input = match (&it.stdin, &spec.stdin) {
                (Some(whole), Some(given)) => whole.path().file_name() == given.path().file_name(),
                (whole, given) => whole == given,
            };
            is_same_input
                && *spec
                    == models::CampaignSpec {
                        directory: spec.directory.clone(),
                        stdin: spec.stdin.clone(),
                        ..it.clone()
                    }
        };
        if let Some((mut file, manifest)) = collector.destination.find_resumable_by(is_same)?.into_iter().next() {
            file.lock_for_writing()?;
            collector.shard_progress = Some(ShardProgress::new(file, manifest, shards)?);
        }
        Ok(collector)
    }

    fn empty(job: CampaignJob, shards: u64) -> Result<Self> {
        crate::validate_spec(&job.spec)?;
        job.spec.ensure_shardable()?;
        super::workers::assign_cores(job.workers)?;
        let program = job.spec.command.first().context("no program was given")?;
        Ok(Self {
            destination: CampaignDestination::new(&job, program.path())?,
            job,
            shard_count: shards,
            shard_progress: None,
        })
    }

    /// The same for the same campaign in the same `place`, and fit for a name.
    pub fn campaign_id(&self, place: &str) -> String {
        let CampaignJob { spec, out, .. } = &self.job;
        let all = serde_json::json!([spec, out.as_ref().map(|path| path.to_string_lossy()), self.shard_count, place]);
        blake3::hash(all.to_string().as_bytes()).to_hex()[..10].to_owned()
    }

    pub fn shard_count(&self) -> u64 {
        self.shard_count
    }

    /// How many faults the shard with this number still has to inject, if that is known.
    pub fn missing_count(&self, number: u64) -> Option<u64> {
        self.shard_progress.as_ref().map(|shard_progress| shard_progress.missing_per_shard[number as usize - 1])
    }

    /// How many faults have their rows, and how many there are.
    pub fn progress(&self) -> Option<(u64, u64)> {
        let ShardProgress { manifest, missing_per_shard: missing, .. } = self.shard_progress.as_ref()?;
        Some((manifest.plan.total - missing.iter().sum::<u64>(), manifest.plan.total))
    }

    /// For [`serve_task`](super::serve_task), whose index is one into `numbers`.
    pub fn assignment(&self, numbers: &[u64]) -> Result<String> {
        let (CampaignJob { spec, golden_timeout, workers, .. }, shard_progress) =
            (&self.job, self.shard_progress.as_ref());
        let unknown = || CampaignSource::Spec(spec.clone().into(), *golden_timeout);
        let ids = |shard| {
            shard_progress.map_or_else(
                || Vec::from_iter(std::iter::once(1..u64::MAX)),
                |shard_progress| shard_progress.missing_ranges(shard),
            )
        };
        let shards = numbers.iter().map(|&number| CampaignShard { number, count: self.shard_count });
        Ok(serde_json::to_string(&ShardAssignment {
            version: env!("CARGO_PKG_VERSION").into(),
            source: shard_progress.map_or_else(unknown, |shard_progress| {
                CampaignSource::Manifest(shard_progress.manifest.clone().into(), shard_progress.fingerprint.clone())
            }),
            workers: *workers,
            shards: shards.map(|shard| (shard, ids(shard))).collect(),
        })?)
    }

    /// Takes a line of a task's log, in any order and any number of times. Rows that came of another golden run are
    /// left out, so their shard is still lacking. Returns false for a line that is meant for people.
    pub fn handle_log_line(&mut self, line: &str) -> Result<bool> {
        match (serde_json::from_str(line), &mut self.shard_progress) {
            (Err(_), _) => return Ok(line.starts_with("{\"")),
            (Ok(TaskLogMessage::Profiled(manifest)), None) => {
                let file = self.destination.create(&manifest.to_campaign_record(&self.job.variant)?)?;
                self.shard_progress = Some(ShardProgress::new(file, *manifest, self.shard_count)?);
            }
            (Ok(TaskLogMessage::Rows(fingerprint, rows)), Some(shard_progress))
                if fingerprint == shard_progress.fingerprint =>
            {
                for row in rows {
                    ensure!(
                        (1..=shard_progress.manifest.plan.total).contains(&row.id),
                        "a task reports a fault {}",
                        row.id
                    );
                    if std::mem::take(&mut shard_progress.is_missing[row.id as usize]) {
                        shard_progress.missing_per_shard
                            [CampaignShard::for_id(row.id, self.shard_count).number as usize - 1] -= 1;
                        shard_progress.uncommitted.push(row);
                    }
                }
            }
            (Ok(_), _) => {}
        }
        Ok(true)
    }

    pub fn commit(&mut self) -> Result<()> {
        let Some(shard_progress) =
            self.shard_progress.as_mut().filter(|shard_progress| !shard_progress.uncommitted.is_empty())
        else {
            return Ok(());
        };
        let spent = std::mem::replace(&mut shard_progress.last_commit, Instant::now()).elapsed();
        shard_progress.file.add_injections(&std::mem::take(&mut shard_progress.uncommitted), spent)
    }

    /// There is none before the first golden run.
    pub fn into_file(self) -> Option<ResultsFile> {
        self.shard_progress.map(|shard_progress| shard_progress.file)
    }
}
