//! Implements the campaign framework's back end for a program.

use super::golden_run::{GoldenRunWithResources, GoldenRunWithWorker, WorkerResources};
use super::injector::ProgramCampaignInjector;
use super::manifest::{CPU_MISMATCH_MESSAGE, ProgramCampaignManifest};
use super::{environment, executable, workers};
use crate::outcome::validate_spec;
use crate::worker::protocol::WorkerSetup;
use anyhow::{Result, bail, ensure};
use campaign::{BatchBackend, CampaignBackend, GoldenRunContext};
use models::ProgramCampaignSpec;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tracer::SerializableOsString;

/// The settings of a fault injection campaign on one program. Only `spec` affects the rows.
#[derive(Clone, Serialize, Deserialize)]
pub struct ProgramCampaignBackend {
    pub spec: ProgramCampaignSpec,
    /// The number of worker processes, or `None` for one on each core.
    pub workers: Option<usize>,
    /// The longest time that a run without a fault may take.
    pub golden_timeout: Duration,
}

/// The executable that a campaign's command names, and the cores and cgroups to run it on.
pub struct ProgramBackendResources {
    executable: PathBuf,
    workers: WorkerResources,
}

impl CampaignBackend for ProgramCampaignBackend {
    type Manifest = ProgramCampaignManifest;
    type Resources = ProgramBackendResources;
    type GoldenRun = GoldenRunWithResources;
    type Injector = ProgramCampaignInjector;

    const OTHER_SETTINGS_MESSAGE: &str = "holds another campaign: its command, directory or options differ";
    const DURATION_INCLUDES_GOLDEN_RUN: bool = true;

    fn validate(&self, is_sharded: bool) -> Result<()> {
        validate_spec(&self.spec)?;
        if is_sharded {
            self.spec.ensure_shardable()?;
        }
        Ok(())
    }

    fn results_name(&self) -> String {
        let program_name = self.spec.command.first().and_then(|program| program.path().file_name());
        program_name.unwrap_or_default().to_string_lossy().into_owned()
    }

    fn ensure_not_input(&self, out: &Path) -> Result<()> {
        let canonical_out = out.canonicalize()?;
        // The program need not exist on this machine if the campaign runs in a container image.
        let executable = executable::find(&self.spec).ok();
        let words = self.spec.command.iter().chain(&self.spec.stdin).map(SerializableOsString::path);
        let is_out = |path: &Path| path.canonicalize().is_ok_and(|path| path == canonical_out);
        let is_used = words.chain(executable.as_deref()).any(is_out);
        ensure!(!is_used, "--out: the program uses {}; choose another name", out.display());
        Ok(())
    }

    fn has_same_settings(&self, manifest: &ProgramCampaignManifest) -> bool {
        manifest.spec == self.spec
    }

    fn acquire_resources(&self) -> Result<ProgramBackendResources> {
        let executable = executable::find(&self.spec)?;
        Ok(ProgramBackendResources { executable, workers: WorkerResources::acquire(&self.spec, self.workers)? })
    }

    fn make_golden_run(
        &self,
        resources: ProgramBackendResources,
        context: GoldenRunContext,
    ) -> Result<GoldenRunWithResources> {
        let ProgramBackendResources { executable, workers: resources } = resources;
        let setup = WorkerSetup {
            spec: self.spec.clone(),
            program: SerializableOsString::new(executable),
            environment: environment::current(&self.spec),
            hidden: context.hidden_paths.into_iter().map(SerializableOsString::new).collect(),
            golden_timeout: self.golden_timeout,
            conditions: None,
            cgroups: resources.cgroups(),
            workers: resources.cores.len(),
        };
        Ok(GoldenRunWithResources { profiled: GoldenRunWithWorker::make(setup, &resources, None)?, resources })
    }

    fn resume_conflict(
        &self,
        golden_run: &mut GoldenRunWithResources,
        manifest: &ProgramCampaignManifest,
    ) -> Option<String> {
        let GoldenRunWithResources { profiled, resources } = golden_run;
        let mismatch = manifest.golden_mismatch(profiled)?;
        // Another shell has other environment variables. They move the stack, which changes the instruction count but
        // not the results, so the golden run is tried again with the stored ones. If that fails, the mismatch stands.
        if manifest.has_same_results(profiled) {
            let setup = manifest.worker_setup(profiled.setup.hidden.clone(), self.golden_timeout, resources);
            if let Ok(repeated) = GoldenRunWithWorker::make(setup, resources, None)
                && manifest.golden_mismatch(&repeated).is_none()
            {
                *profiled = repeated;
                return None;
            }
        }
        Some(format!("holds another campaign: {mismatch}"))
    }

    fn plan(&self, golden_run: &GoldenRunWithResources) -> Result<ProgramCampaignManifest> {
        Ok(ProgramCampaignManifest::new(&golden_run.profiled))
    }

    fn injector(golden_run: GoldenRunWithResources, manifest: ProgramCampaignManifest) -> ProgramCampaignInjector {
        // The stored plan is the one that counts, since in timed mode no two golden runs list quite the same calls.
        ProgramCampaignInjector::new(golden_run, manifest.plan)
    }
}

impl BatchBackend for ProgramCampaignBackend {
    fn identifying_settings(&self) -> serde_json::Value {
        serde_json::json!(self.spec)
    }

    fn requested_workers(&self) -> Result<Option<usize>> {
        workers::assign_cores(self.workers)?;
        Ok(self.workers)
    }

    fn has_same_remote_settings(&self, manifest: &ProgramCampaignManifest) -> bool {
        let (own, stored) = (&self.spec, &manifest.spec);
        let has_same_stdin = match (&stored.stdin, &own.stdin) {
            (Some(resolved), Some(given)) => resolved.path().file_name() == given.path().file_name(),
            (resolved, given) => resolved == given,
        };
        has_same_stdin
            && *own
                == ProgramCampaignSpec { directory: own.directory.clone(), stdin: own.stdin.clone(), ..stored.clone() }
    }

    fn resolve_paths_in_task(mut self) -> Result<Self> {
        self.spec.directory = SerializableOsString::new(std::env::current_dir()?);
        if let Some(stdin) = &mut self.spec.stdin {
            *stdin = SerializableOsString::new(executable::find_input(stdin.path())?);
        }
        Ok(self)
    }

    fn repeat_golden_run(manifest: &ProgramCampaignManifest, workers: Option<usize>) -> Result<GoldenRunWithResources> {
        ensure!(manifest.is_cpu_compatible(), CPU_MISMATCH_MESSAGE);
        let resources = WorkerResources::acquire(&manifest.spec, workers)?;
        let setup = manifest.worker_setup(manifest.hidden.clone(), manifest.golden_timeout, &resources);
        let profiled = GoldenRunWithWorker::make(setup, &resources, None)?;
        if let Some(mismatch) = manifest.golden_mismatch(&profiled) {
            bail!("this host does not repeat the campaign's golden run: {mismatch}");
        }
        Ok(GoldenRunWithResources { profiled, resources })
    }
}
