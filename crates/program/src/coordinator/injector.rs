//! Injects a program's faults by sending them to sandboxed worker processes.

use super::golden_run::{GoldenRunWithResources, GoldenRunWithWorker, WorkerResources, share_spool};
use super::inputs::GoldenRunInputFingerprints;
use super::locations;
use super::workers::{WorkerConnection, WorkerHandle, WorkerProcess};
use crate::plan::{CampaignPlan, InjectionRequest};
use crate::worker::protocol::{GoldenProfile, WorkerInjectionResult, WorkerRequest, WorkerSetup};
use anyhow::{Context, Result};
use campaign::{CampaignFaultInjector, CampaignWorkerPool};
use results::InjectionRecord;
use stacks::Symbolizer;
use std::fs::File;
use std::iter;

/// Faults go out in passes of this many for each worker, and each pass is sorted by injection point. A worker then
/// goes through the golden run only once a pass, and every finished pass is a sample of the whole run.
const FAULTS_PER_PASS: usize = 500;
/// The cost of a fault apart from running the rest of the program, as a share of a whole run.
const FAULT_OVERHEAD: f64 = 0.1;
/// The share of the run that comes after the average fault.
const AVERAGE_RUN_AFTER_FAULT: f64 = 0.5;

/// Sends the planned faults of a program's campaign to its worker processes.
pub struct ProgramCampaignInjector {
    /// The worker that made the golden run, until it joins the pool.
    first_worker: Option<WorkerHandle>,
    setup: WorkerSetup,
    profile: GoldenProfile,
    plan: CampaignPlan,
    inputs: GoldenRunInputFingerprints,
    spool: Option<File>,
    /// The cores and cgroups. They are the last field, so that they are released after the worker has ended.
    resources: WorkerResources,
}

/// One dispatching thread's connection to its worker process.
pub struct PooledWorker {
    connection: WorkerConnection,
    /// The core for a worker that still has to be prepared. The worker that made the golden run has none.
    prepare_on_core: Option<usize>,
}

impl ProgramCampaignInjector {
    pub(super) fn new(golden_run: GoldenRunWithResources, plan: CampaignPlan) -> Self {
        let GoldenRunWithResources {
            profiled: GoldenRunWithWorker { worker, setup, profile, inputs, spool, .. },
            resources,
        } = golden_run;
        Self { first_worker: Some(worker), setup, profile, plan, inputs, spool, resources }
    }
}

impl CampaignFaultInjector for ProgramCampaignInjector {
    type Request = InjectionRequest;
    type Report = Box<WorkerInjectionResult>;
    type Worker = PooledWorker;
    type PoolGuard = Vec<WorkerProcess>;

    fn start_workers(&mut self, fault_count: u64) -> Result<CampaignWorkerPool<PooledWorker, Vec<WorkerProcess>>> {
        let mut pool = CampaignWorkerPool { workers: Vec::new(), guard: Vec::new() };
        let mut add = |WorkerHandle { process, connection }, prepare_on_core| {
            pool.workers.push(PooledWorker { connection, prepare_on_core });
            pool.guard.push(process);
        };
        add(self.first_worker.take().context("the workers have been started already")?, None);
        for &core in self.resources.cores.iter().take(fault_count as usize).skip(1) {
            add(WorkerHandle::start(share_spool(self.spool.as_ref())?)?, Some(core));
        }
        Ok(pool)
    }

    fn prepare_worker(&self, worker: &mut PooledWorker) -> Result<()> {
        if let Some(core) = worker.prepare_on_core {
            worker.connection.prepare(&self.setup, Some(&self.profile), core)?;
            if let Some(plan) = &self.plan.crash {
                worker.connection.request(&WorkerRequest::AdoptCrashPlan(plan.clone()))?;
            }
        }
        Ok(())
    }

    fn requests(&self, mut ids: impl Iterator<Item = u64> + Send) -> impl Iterator<Item = InjectionRequest> + Send {
        let pass_length = FAULTS_PER_PASS * self.resources.cores.len();
        let passes = iter::from_fn(move || {
            let mut pass: Vec<_> = ids.by_ref().take(pass_length).map(|id| self.plan.request_for(id)).collect();
            pass.sort_by_key(|request| (request.model, request.moment));
            (!pass.is_empty()).then_some(pass)
        });
        passes.flatten()
    }

    fn inject(&self, worker: &mut PooledWorker, request: InjectionRequest) -> Result<Box<WorkerInjectionResult>> {
        worker.connection.request_report(&WorkerRequest::Inject(request))
    }

    fn row_builder(&self) -> impl FnMut(Box<WorkerInjectionResult>) -> InjectionRecord {
        let mut symbolizer = Symbolizer::default();
        move |report| locations::row_with_location(&report, &mut symbolizer)
    }

    fn relative_cost(&self, id: u64) -> f64 {
        let run_after_fault = match self.profile.instructions {
            Some(instructions) => self.plan.fraction_of_run_after(&self.plan.request_for(id), instructions),
            // In timed mode every fault takes a whole run, so all cost the same.
            None => AVERAGE_RUN_AFTER_FAULT,
        };
        (FAULT_OVERHEAD + run_after_fault) / (FAULT_OVERHEAD + AVERAGE_RUN_AFTER_FAULT)
    }

    fn ensure_inputs_unchanged(&self) -> Result<()> {
        self.inputs.ensure_unchanged()
    }
}
