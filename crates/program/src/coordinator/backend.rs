//! Implements the campaign framework's back end for a program.

use super::golden_run::{GoldenRunWithResources, GoldenRunWithWorker, WorkerResources};
use super::injector::ProgramCampaignInjector;
use super::manifest::{CPU_MISMATCH_MESSAGE, ProgramCampaignManifest};
use super::piped_input::InheritedStdin;
use super::workers::WorkerHandle;
use super::{environment, executable, workers};
use crate::redaction::{self, CampaignSecrets};
use crate::worker::protocol::WorkerSetup;
use anyhow::{Result, bail, ensure};
use campaign::{BatchBackend, CampaignBackend, GoldenRunContext};
use models::{CliOptionError, ProgramCampaignSpec};
use outcome::validate_spec;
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
    /// The exit status that the golden run must have.
    pub golden_status: u8,
    /// Whether input was piped to the command that submitted the campaign to tasks which cannot get that input.
    pub has_unsent_stdin: bool,
}

/// The executable that a campaign's command names, and the cores and cgroups to run it on.
pub struct ProgramBackendResources {
    executable: PathBuf,
    workers: WorkerResources,
}

impl ProgramCampaignBackend {
    /// Makes what is piped or redirected to faultload the program's input, if the program reads any and has no other.
    pub fn with_inherited_stdin(mut self) -> Result<Self> {
        if self.spec.stdin.is_none()
            && let Some(input) = InheritedStdin::find()?
            && self.reads_stdin()?
            && let Some(saved) = input.save(self.golden_timeout)?
        {
            self.spec.stdin = Some(SerializableOsString::new(saved.path));
            self.spec.is_stdin_piped = saved.is_copy;
        }
        Ok(self)
    }

    /// Prepares the settings for tasks that run in a container image, and so have neither this process's standard
    /// input nor its environment.
    pub fn prepare_for_image(&mut self) -> Result<()> {
        ensure!(
            CampaignSecrets::new(&self.spec).conceal_spec(&self.spec)? == self.spec,
            "the command has a secret from the environment, which would be written into the Job and the results; give \
             the pods that variable with --job-patch, and use it in `sh -c`"
        );
        self.has_unsent_stdin = self.spec.stdin.is_none() && InheritedStdin::find()?.is_some();
        Ok(())
    }

    /// Makes a trial run, and returns whether the program reads its standard input.
    fn reads_stdin(&self) -> Result<bool> {
        validate_spec(&self.spec)?;
        // This may execute faultload anew, and so must come before any input is consumed.
        let resources = self.acquire_resources()?;
        let setup = self.worker_setup(&resources, Vec::new());
        WorkerHandle::start(None)?.connection.try_stdin(setup, resources.workers.cores[0])
    }

    fn worker_setup(&self, resources: &ProgramBackendResources, hidden: Vec<PathBuf>) -> WorkerSetup {
        WorkerSetup {
            spec: self.spec.clone(),
            program: SerializableOsString::new(&resources.executable),
            environment: environment::current(&self.spec),
            hidden: hidden.into_iter().map(SerializableOsString::new).collect(),
            golden_timeout: self.golden_timeout,
            golden_status: Some(self.golden_status),
            is_stdin_trial: false,
            conditions: None,
            cgroups: resources.workers.cgroups(),
            workers: resources.workers.cores.len(),
        }
    }
}

impl CampaignBackend for ProgramCampaignBackend {
    type Manifest = ProgramCampaignManifest;
    type Resources = ProgramBackendResources;
    type GoldenRun = GoldenRunWithResources;
    type Injector = ProgramCampaignInjector;

    const OTHER_SETTINGS_MESSAGE: &str = "holds another campaign: its command, directory, input or options differ";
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
        manifest.has_spec(&manifest.meaning_of(&self.spec))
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
        let setup = self.worker_setup(&resources, context.hidden_paths);
        let resources = resources.workers;
        Ok(GoldenRunWithResources { profiled: GoldenRunWithWorker::make(setup, &resources, None)?, resources })
    }

    fn resume_conflict(
        &self,
        golden_run: &mut GoldenRunWithResources,
        manifest: &ProgramCampaignManifest,
    ) -> Option<String> {
        let GoldenRunWithResources { profiled, resources } = golden_run;
        let manifest = match manifest.revealed(&self.spec.variables) {
            Ok(manifest) => manifest,
            Err(error) => return Some(format!("cannot be resumed: {error:#}")),
        };
        if let Some(mismatch) = manifest.environment_mismatch(&profiled.setup) {
            return Some(format!("holds another campaign: {mismatch}"));
        }
        let spec = manifest.meaning_of(&self.spec);
        if spec != profiled.setup.spec {
            match GoldenRunWithWorker::make(WorkerSetup { spec, ..profiled.setup.clone() }, resources, None) {
                Ok(repeated) => *profiled = repeated,
                Err(error) => return Some(format!("cannot be resumed: {error:#}")),
            }
        }
        let mismatch = manifest.golden_mismatch(profiled)?;
        // A manifest of format 1 lets the environment variables differ. They move the stack, which changes the
        // instruction count but not the results, so the golden run is tried again with the stored ones. If that fails,
        // the mismatch stands. A campaign that began in timed mode also stays there, even if exact mode could now run it.
        if manifest.has_same_results(profiled) || manifest.timed_mode_reason().is_some() {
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
        // This is checked only for a new campaign, because one of format 1 goes on as it began.
        if let Some(reason) = &golden_run.profiled.profile.tolerance_refusal {
            bail!(CliOptionError::sentence("--tolerance", reason));
        }
        ProgramCampaignManifest::new(&golden_run.profiled)
    }

    fn injector(
        mut golden_run: GoldenRunWithResources,
        manifest: ProgramCampaignManifest,
    ) -> Result<ProgramCampaignInjector> {
        // The stored plan is the one that counts, since in timed mode no two golden runs list quite the same calls.
        let mut plan = redaction::reveal(&manifest.plan, &golden_run.profiled.setup.spec.variables)?;
        golden_run.profiled.adopt_crash_plan(&mut plan)?;
        Ok(ProgramCampaignInjector::new(golden_run, plan))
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
        let (own, stored) = (&manifest.meaning_of(&self.spec), &manifest.spec);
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
        ensure!(
            !self.has_unsent_stdin || !self.reads_stdin()?,
            "the program reads its standard input, but what is piped to faultload does not reach the pods; name a file \
             in the image with --stdin, or give --stdin /dev/null"
        );
        Ok(self)
    }

    fn repeat_golden_run(manifest: &ProgramCampaignManifest, workers: Option<usize>) -> Result<GoldenRunWithResources> {
        let manifest = manifest.revealed(&Default::default())?;
        ensure!(manifest.is_cpu_compatible(), CPU_MISMATCH_MESSAGE);
        let mut lost = manifest.lost_variables();
        lost.retain(|name| environment::must_reach_tasks(name));
        ensure!(
            lost.is_empty(),
            "this task does not have the campaign's values of these variables: {}",
            lost.join(", ")
        );
        let resources = WorkerResources::acquire(&manifest.spec, workers)?;
        let setup = manifest.worker_setup(manifest.hidden.clone(), manifest.golden_timeout, &resources);
        let profiled = GoldenRunWithWorker::make(setup, &resources, None)?;
        if let Some(mismatch) = manifest.golden_mismatch(&profiled) {
            bail!("this host does not repeat the campaign's golden run: {mismatch}");
        }
        Ok(GoldenRunWithResources { profiled, resources })
    }
}
