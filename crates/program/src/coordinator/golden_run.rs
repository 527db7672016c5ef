//! Has the first worker make a program's golden run, on the host resources that the campaign holds.

use super::inputs::GoldenRunInputFingerprints;
use super::workers::{self, WorkerHandle};
use crate::plan::CampaignPlan;
use crate::worker::protocol::{GoldenProfile, WorkerSetup};
use anyhow::{Result, anyhow};
use models::{ProgramCampaignSpec, ResourceLimitKind};
use sandbox::cgroup::{CgroupDir, CgroupLease};
use std::os::fd::OwnedFd;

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

/// A program's golden run, with the worker that made it and is ready to inject faults.
pub struct GoldenRunWithWorker {
    pub worker: WorkerHandle,
    pub setup: WorkerSetup,
    pub profile: GoldenProfile,
    pub plan: CampaignPlan,
    pub inputs: GoldenRunInputFingerprints,
}

impl GoldenRunWithWorker {
    /// Starts a worker on the first core, and has it make the golden run. The worker can later serve gdb on
    /// `debugger_socket`.
    pub fn make(setup: WorkerSetup, resources: &WorkerResources, debugger_socket: Option<OwnedFd>) -> Result<Self> {
        let mut worker = WorkerHandle::start(debugger_socket)?;
        let (profile, plan) = worker.connection.prepare(&setup, None, resources.cores[0])?;
        let inputs =
            GoldenRunInputFingerprints::read(profile.inputs.iter().chain([&setup.program]), &profile.related_files)?;
        Ok(Self { worker, setup, profile, plan, inputs })
    }
}

/// A program's golden run, together with the cores and cgroups that the rest of the campaign will use.
pub struct GoldenRunWithResources {
    pub profiled: GoldenRunWithWorker,
    /// The cores and cgroups. They are the last field, so that they are released after the worker has ended.
    pub resources: WorkerResources,
}
