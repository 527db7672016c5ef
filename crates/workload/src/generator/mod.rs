//! The load generator. It sends each operation when it is due, through a driver, and records what became of it.

mod exchange;
mod expected_data;
mod final_phase;
mod open_loop;
mod operation;
mod overload;
mod pacer;
mod planner;
mod register_rereads;
mod setup;
mod single_call;
mod state;

pub use final_phase::{FinalPhaseRequest, NodeDownCause, NodeEndState};

use crate::driver::{WorkloadDriverContext, WorkloadProtocolDriver};
use anyhow::Result;
use futures_util::future::LocalBoxFuture;
use state::LoadGenerator;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::Instant;

/// A step of the run that the experiment's runner asks the workload to carry out.
#[derive(Clone)]
pub enum WorkloadStepRequest {
    /// Prepares every target before the measured time, for example by creating tables.
    Prepare,
    /// Notes the data that the service has before the measured time, which the checks then leave out.
    ReadInitialData,
    /// Sends operations from `origin` for `duration`. It is done when the last operation has ended.
    Run { origin: Instant, duration: Duration },
    /// Waits for the service to settle after the faults, and records what each node holds.
    RunFinalPhase(FinalPhaseRequest),
}

/// A load generator whose driver's type is hidden, so that one thread can run any kind of workload.
pub trait DynLoadGenerator {
    /// Carries out one step of the run.
    fn execute(self: Rc<Self>, command: &WorkloadStepRequest) -> LocalBoxFuture<'_, Result<()>>;
}

/// Builds the load generator that sends its operations through `driver`.
pub fn new_generator(
    driver: impl WorkloadProtocolDriver,
    context: &WorkloadDriverContext,
) -> Result<Rc<dyn DynLoadGenerator>> {
    Ok(Rc::new(LoadGenerator::new(driver, context.clone())))
}

impl<D: WorkloadProtocolDriver> DynLoadGenerator for LoadGenerator<D> {
    fn execute(self: Rc<Self>, command: &WorkloadStepRequest) -> LocalBoxFuture<'_, Result<()>> {
        Box::pin(async move {
            match command {
                WorkloadStepRequest::Prepare => setup::prepare_targets(&self).await,
                WorkloadStepRequest::Run { origin, duration } => {
                    setup::record_check_parameters(&self);
                    open_loop::run(self, *origin, *duration).await
                }
                WorkloadStepRequest::ReadInitialData => setup::read_initial_data(&self).await,
                WorkloadStepRequest::RunFinalPhase(request) => final_phase::run(&self, request).await,
            }
        })
    }
}
