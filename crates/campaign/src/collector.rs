//! Keeps the results file of a campaign whose faults are injected elsewhere, by the tasks of a batch job.

use crate::backend::BatchBackend;
use crate::destination::{CampaignDestination, ResumableResultsFile};
use crate::job::CampaignRunConfig;
use crate::manifest::{self, CampaignManifest};
use crate::prepared::PreparedCampaign;
use crate::shard::CampaignShard;
use crate::task_protocol::{
    BatchJobAssignment, BatchTaskAssignment, BatchTaskCampaignSpec, BatchTaskLogMessage, DecodedBatchTaskLogLine,
    VERSION,
};
use anyhow::{Result, ensure};
use results::{InjectionRecord, ResultsFile};
use std::ops::Range;
use std::time::Instant;
use std::{mem, slice};

/// Two gaps in a shard's rows are assigned as one range if fewer than this many finished faults lie between them. The
/// task injects those again, but its assignment stays short.
const MAX_REPEATED_FAULTS: u64 = 50;
const CAMPAIGN_ID_HEX_DIGITS: usize = 10;

/// Writes the rows from the logs of a batch job's tasks to the results file, and tracks which faults are missing.
pub struct ShardCollector<Backend: BatchBackend> {
    job: CampaignRunConfig<Backend>,
    shard_count: u64,
    destination: CampaignDestination<Backend>,
    /// The results so far, or `None` until the first golden run is known.
    results: Option<BatchJobResultsFile<Backend::Manifest>>,
}

/// The number of a campaign's faults that have a row, and the number that are planned.
#[derive(Clone, Copy)]
pub struct FaultsDoneAndPlanned {
    pub done: u64,
    pub total: u64,
}

/// Whether a line in a batch task's log was written for the collector or for people.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BatchTaskLogLineKind {
    Message,
    Text,
}

/// The results file of a batch job, with an index of the faults that have no row yet.
struct BatchJobResultsFile<Manifest> {
    file: ResultsFile,
    manifest: Manifest,
    fingerprint: String,
    /// Whether each fault still lacks its row, indexed by fault id.
    is_missing: Vec<bool>,
    /// The number of missing rows in each shard, indexed by the shard's number minus one.
    missing_per_shard: Vec<u64>,
    uncommitted: Vec<InjectionRecord>,
    last_commit: Instant,
}

fn shard_index(id: u64, shard_count: usize) -> usize {
    CampaignShard::for_id(id, shard_count as u64).number as usize - 1
}

impl<Manifest: CampaignManifest> BatchJobResultsFile<Manifest> {
    fn new(file: ResultsFile, manifest: Manifest, shard_count: u64) -> Result<Self> {
        let total = manifest.fault_count();
        let mut is_missing = vec![false; total as usize + 1];
        let mut missing_per_shard = vec![0; shard_count as usize];
        for id in file.missing_ids(total)?.into_iter().flatten() {
            is_missing[id as usize] = true;
            missing_per_shard[shard_index(id, shard_count as usize)] += 1;
        }
        Ok(Self {
            file,
            fingerprint: manifest::fingerprint(&manifest),
            manifest,
            is_missing,
            missing_per_shard,
            uncommitted: Vec::new(),
            last_commit: Instant::now(),
        })
    }

    /// Returns ranges of fault ids that cover all the missing rows of a shard.
    fn missing_ranges(&self, shard: CampaignShard) -> Vec<Range<u64>> {
        let all_ids = 1..self.is_missing.len() as u64;
        let mut ranges = Vec::<Range<u64>>::new();
        for id in shard.ids_in(slice::from_ref(&all_ids)).filter(|&id| self.is_missing[id as usize]) {
            match ranges.last_mut() {
                Some(last) if id - last.end < MAX_REPEATED_FAULTS * shard.count => last.end = id + 1,
                _ => ranges.push(id..id + 1),
            }
        }
        ranges
    }

    /// Queues a row for the next commit, unless its fault already has one.
    fn add_row(&mut self, row: InjectionRecord) -> Result<()> {
        ensure!((1..=self.manifest.fault_count()).contains(&row.id), "a task reports a fault {}", row.id);
        if mem::take(&mut self.is_missing[row.id as usize]) {
            let index = shard_index(row.id, self.missing_per_shard.len());
            self.missing_per_shard[index] -= 1;
            self.uncommitted.push(row);
        }
        Ok(())
    }
}

impl<Backend: BatchBackend> ShardCollector<Backend> {
    /// Creates a collector for tasks that see this machine's files. The golden run is made here, so that mistakes show
    /// before anything waits in a queue.
    pub fn with_shared_files(job: CampaignRunConfig<Backend>, shard_count: u64) -> Result<Self> {
        let mut collector = Self::without_results(job, shard_count)?;
        let file = PreparedCampaign::new(&collector.job, || {})?.into_file();
        let manifest = Backend::Manifest::load(&file)?;
        collector.results = Some(BatchJobResultsFile::new(file, manifest, shard_count)?);
        Ok(collector)
    }

    /// Creates a collector for tasks that have their own file system. Unless the campaign is resumed, it adopts the
    /// golden run of the first task that reports one.
    pub fn without_shared_files(job: CampaignRunConfig<Backend>, shard_count: u64) -> Result<Self> {
        let mut collector = Self::without_results(job, shard_count)?;
        let backend = &collector.job.backend;
        let candidates = collector.destination.find_resumable(|manifest| backend.has_same_remote_settings(manifest))?;
        if let Some(ResumableResultsFile { mut file, manifest }) = candidates.into_iter().next() {
            file.lock_for_writing()?;
            collector.results = Some(BatchJobResultsFile::new(file, manifest, shard_count)?);
        }
        Ok(collector)
    }

    fn without_results(job: CampaignRunConfig<Backend>, shard_count: u64) -> Result<Self> {
        job.backend.validate(true)?;
        job.backend.requested_workers()?;
        Ok(Self { destination: CampaignDestination::new(&job)?, job, shard_count, results: None })
    }

    /// Returns a short hash for naming batch jobs. It is the same whenever the same campaign is run in the same
    /// `environment`, such as a container image.
    pub fn campaign_id(&self, environment: &str) -> String {
        let out = self.job.out.as_ref().map(|path| path.to_string_lossy());
        let identity = serde_json::json!([self.job.backend.identifying_settings(), out, self.shard_count, environment]);
        blake3::hash(identity.to_string().as_bytes()).to_hex()[..CAMPAIGN_ID_HEX_DIGITS].to_owned()
    }

    pub fn shard_count(&self) -> u64 {
        self.shard_count
    }

    /// Returns the number of faults that a shard still has to inject, or `None` before the first golden run.
    pub fn missing_count(&self, shard_number: u64) -> Option<u64> {
        Some(self.results.as_ref()?.missing_per_shard[shard_number as usize - 1])
    }

    /// Returns how many faults are done and planned, or `None` before the first golden run.
    pub fn progress(&self) -> Option<FaultsDoneAndPlanned> {
        let results = self.results.as_ref()?;
        let total = results.manifest.fault_count();
        Some(FaultsDoneAndPlanned { done: total - results.missing_per_shard.iter().sum::<u64>(), total })
    }

    /// Serialises the assignment for [`serve_task`](crate::serve_task), with one task for each of `shard_numbers`.
    pub fn assignment(&self, shard_numbers: &[u64]) -> Result<String> {
        let source = match &self.results {
            Some(results) => BatchTaskCampaignSpec::Planned {
                manifest: &results.manifest,
                fingerprint: results.fingerprint.clone(),
                workers: self.job.backend.requested_workers()?,
            },
            None => BatchTaskCampaignSpec::Settings(&self.job.backend),
        };
        let task = |&number: &u64| {
            let shard = CampaignShard { number, count: self.shard_count };
            let ids = match &self.results {
                Some(results) => results.missing_ranges(shard),
                None => vec![Range { start: 1, end: u64::MAX }],
            };
            BatchTaskAssignment { shard, ids }
        };
        let tasks = shard_numbers.iter().map(task).collect();
        Ok(serde_json::to_string(&BatchJobAssignment { version: VERSION.into(), source, tasks })?)
    }

    /// Processes one line of a task's log. Lines may come in any order and any number of times.
    ///
    /// Rows that are damaged or that come from a different golden run are dropped. Their faults then still count as
    /// missing, so they are assigned again.
    pub fn handle_log_line(&mut self, line: &str) -> Result<BatchTaskLogLineKind> {
        let message = match DecodedBatchTaskLogLine::<Backend::Manifest>::decode(line) {
            DecodedBatchTaskLogLine::Message(message) => message,
            DecodedBatchTaskLogLine::DamagedMessage => return Ok(BatchTaskLogLineKind::Message),
            DecodedBatchTaskLogLine::Text => return Ok(BatchTaskLogLineKind::Text),
        };
        match (message, &mut self.results) {
            (BatchTaskLogMessage::Profiled(manifest), None) => {
                let file = self.destination.create(&manifest)?;
                self.results = Some(BatchJobResultsFile::new(file, manifest, self.shard_count)?);
            }
            (BatchTaskLogMessage::Rows { fingerprint, rows }, Some(results)) if fingerprint == results.fingerprint => {
                for row in rows {
                    results.add_row(row)?;
                }
            }
            (BatchTaskLogMessage::Profiled(_) | BatchTaskLogMessage::Rows { .. }, _) => {}
        }
        Ok(BatchTaskLogLineKind::Message)
    }

    /// Writes the rows that have arrived since the last commit to the results file.
    pub fn commit(&mut self) -> Result<()> {
        let Some(results) = self.results.as_mut().filter(|results| !results.uncommitted.is_empty()) else {
            return Ok(());
        };
        let duration = mem::replace(&mut results.last_commit, Instant::now()).elapsed();
        results.file.add_injections(&mem::take(&mut results.uncommitted), duration)
    }

    /// Returns the results file, which does not exist before the first golden run.
    pub fn into_file(self) -> Option<ResultsFile> {
        self.results.map(|results| results.file)
    }
}
