//! Takes a campaign from its job to a results file that is ready for rows, and then runs it.

use crate::backend::{CampaignBackend, GoldenRunContext};
use crate::destination::{CampaignDestination, ResumableResultsFile};
use crate::dispatch::{CampaignDispatchJob, DispatchProgress};
use crate::job::CampaignRunConfig;
use crate::manifest::CampaignManifest;
use crate::shard::CampaignShard;
use anyhow::Result;
use results::ResultsFile;
use std::time::Instant;

/// A campaign whose golden run has been made and whose results file has been created or reopened.
pub struct PreparedCampaign<Backend: CampaignBackend> {
    file: ResultsFile,
    planned: u64,
    dispatcher: CampaignDispatchJob<Backend::Injector>,
}

impl<Backend: CampaignBackend> PreparedCampaign<Backend> {
    /// Makes the golden run, and only then creates or reopens the results file.
    ///
    /// The process must have only one thread until `on_start` is called, which happens before the golden run.
    pub fn new(job: &CampaignRunConfig<Backend>, on_start: impl FnOnce()) -> Result<Self> {
        let preparation_start = Instant::now();
        let backend = &job.backend;
        backend.validate(job.shard.is_some())?;
        let resources = backend.acquire_resources()?;
        on_start();
        let destination = CampaignDestination::new(job)?;
        if destination.is_explicit() {
            // A file that holds something else is refused before the golden run, which can take long.
            destination.find_resumable(|manifest| backend.has_same_settings(manifest))?;
        }
        let context = GoldenRunContext { hidden_paths: destination.hidden_paths(), is_shard: job.shard.is_some() };
        let mut golden_run = backend.make_golden_run(resources, context)?;
        let (file, manifest) = match resume(backend, &destination, &mut golden_run)? {
            Some(ResumableResultsFile { file, manifest }) => (file, manifest),
            None => {
                let manifest = backend.plan(&golden_run)?;
                (destination.create(&manifest)?, manifest)
            }
        };
        let shard = job.shard.unwrap_or(CampaignShard::WHOLE);
        let total = manifest.fault_count();
        let dispatcher = CampaignDispatchJob {
            shard,
            ids: file.missing_ids(total)?,
            injector: Backend::injector(golden_run, manifest)?,
            started: if Backend::DURATION_INCLUDES_GOLDEN_RUN { preparation_start } else { Instant::now() },
        };
        Ok(Self { file, planned: shard.fault_count(total), dispatcher })
    }

    /// Injects the missing faults until all are done or the user interrupts, and reports progress after each fault.
    pub fn run(self, on_progress: impl FnMut(DispatchProgress)) -> Result<ResultsFile> {
        let Self { mut file, dispatcher, .. } = self;
        dispatcher.run(on_progress, |rows, duration| file.add_injections(&rows, duration))?;
        Ok(file)
    }

    /// Returns the number of faults that the results file will have when it is complete.
    pub fn planned(&self) -> u64 {
        self.planned
    }

    /// Returns the number of faults that are still to be injected.
    pub fn remaining(&self) -> u64 {
        self.dispatcher.fault_count()
    }

    pub fn file(&self) -> &ResultsFile {
        &self.file
    }

    /// Releases the golden run without injecting anything, and keeps the results file.
    pub(crate) fn into_file(self) -> ResultsFile {
        self.file
    }
}

/// Finds a stored campaign that fits the golden run, and locks its file for writing.
fn resume<Backend: CampaignBackend>(
    backend: &Backend,
    destination: &CampaignDestination<Backend>,
    golden_run: &mut Backend::GoldenRun,
) -> Result<Option<ResumableResultsFile<Backend::Manifest>>> {
    for mut candidate in destination.find_resumable(|manifest| backend.has_same_settings(manifest))? {
        let locked = match backend.resume_conflict(golden_run, &candidate.manifest) {
            Some(conflict) => Err(destination.conflict_error(&conflict)),
            None => candidate.file.lock_for_writing(),
        };
        match locked {
            Ok(()) => return Ok(Some(candidate)),
            Err(error) if destination.is_explicit() => return Err(error),
            // The user did not ask for this file, so an older one or a new one will do.
            Err(_) => {}
        }
    }
    Ok(None)
}
