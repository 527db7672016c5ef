//! Has the first worker make a program's golden run, on the host resources that the campaign holds.

use super::inputs::GoldenRunInputFingerprints;
use super::workers::{self, WorkerHandle};
use crate::plan::CampaignPlan;
use crate::worker::protocol::{GoldenProfile, WorkerRequest, WorkerSetup};
use anyhow::{Context, Result, anyhow};
use models::{ProgramCampaignSpec, ResourceLimitKind};
use sandbox::cgroup::{CgroupDir, CgroupLease};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// The CPU cores and cgroups that a campaign's workers run on.
pub struct WorkerResources {
    /// The core that each worker is pinned to.
    pub cores: Vec<usize>,
    /// The lease on the cgroups. Dropping it waits for them to empty, so the workers must be dropped first.
    lease: Option<CgroupLease>,
}

impl WorkerResources {
    /// Assigns cores to the workers, and leases cgroups if the campaign limits memory or CPU time. To get cgroups, it
    /// may re-execute faultload in a systemd scope.
    pub fn acquire(spec: &ProgramCampaignSpec, workers: Option<usize>) -> Result<Self> {
        Ok(Self { lease: acquire_cgroup_lease(spec)?, cores: workers::assign_cores(workers)? })
    }

    pub fn cgroups(&self) -> Vec<CgroupDir> {
        self.lease.iter().flat_map(|lease| lease.dirs.clone()).collect()
    }
}

fn acquire_cgroup_lease(spec: &ProgramCampaignSpec) -> Result<Option<CgroupLease>> {
    let controllers: Vec<_> = spec.limited_resources().into_iter().filter_map(ResourceLimitKind::controller).collect();
    if controllers.is_empty() {
        return Ok(None);
    }
    sandbox::cgroup::reexec_in_systemd_scope(&controllers);
    let lease = CgroupLease::acquire(&controllers).map_err(|error| {
        anyhow!("limits on memory and cpu cannot be had here: {error}, or give --resources heap,disk,descriptors")
    })?;
    Ok(Some(lease))
}

/// Returns a descriptor of the spool for a worker, if there is a spool.
pub fn share_spool(spool: Option<&File>) -> Result<Option<OwnedFd>> {
    Ok(spool.map(File::try_clone).transpose()?.map(OwnedFd::from))
}

/// A program's golden run, with the worker that made it and is ready to inject faults.
pub struct GoldenRunWithWorker {
    pub worker: WorkerHandle,
    pub setup: WorkerSetup,
    pub profile: GoldenProfile,
    pub plan: CampaignPlan,
    pub inputs: GoldenRunInputFingerprints,
    /// The temporary file with the bytes that a recorded run has written, if the campaign explores crashes.
    pub spool: Option<File>,
}

impl GoldenRunWithWorker {
    /// Starts a worker on the first core, and has it make the golden run. The worker can later serve gdb on
    /// `debugger_socket`.
    pub fn make(setup: WorkerSetup, resources: &WorkerResources, debugger_socket: Option<OwnedFd>) -> Result<Self> {
        let spool = setup.spec.explores_crashes().then(tempfile::tempfile).transpose();
        let spool = spool.context("cannot make a temporary file in $TMPDIR")?;
        let mut worker = WorkerHandle::start(share_spool(spool.as_ref())?.or(debugger_socket))?;
        let (profile, plan) = worker.connection.prepare(&setup, None, resources.cores[0])?;
        let inputs =
            GoldenRunInputFingerprints::read(profile.inputs.iter().chain([&setup.program]), &profile.related_files)?;
        Ok(Self { worker, setup, profile, plan, inputs, spool })
    }

    /// If the campaign explores crashes, makes the stored `plan` use this run's spool, and has the worker adopt it.
    pub fn adopt_crash_plan(&mut self, plan: &mut CampaignPlan) -> Result<()> {
        let (Some(stored), Some(fresh), Some(spool)) = (&mut plan.crash, self.plan.crash.take(), &self.spool) else {
            return Ok(());
        };
        Arc::make_mut(stored).move_to_spool(&fresh, spool)?;
        self.worker.connection.request(&WorkerRequest::AdoptCrashPlan(stored.clone())).map(drop)
    }
}

/// A program's golden run, together with the cores and cgroups that the rest of the campaign will use.
pub struct GoldenRunWithResources {
    pub profiled: GoldenRunWithWorker,
    /// The cores and cgroups. They are the last field, so that they are released after the worker has ended.
    pub resources: WorkerResources,
}
