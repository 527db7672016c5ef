//! The `cpu-load` fault.

use crate::effect::FaultApplier;
use crate::families::limits::{NodeLimitFaultApplier, StressorFaultApplier, parse_limit};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultKeyResult, ServiceFaultBehavior, require};
use crate::requirements::FaultRequirements;
use node::LimitedResource;
use node::protocol::NodeAgentJob;
use sandbox::cgroup::CgroupController;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::ScalarValue;

const DEFAULT_WORKERS: usize = 8;
const MAX_WORKERS: usize = 1000;

/// A fault that starts busy threads, which compete with a node for a share of a core.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CpuLoadFault {
    /// The share of a core that the node and the threads have between them; 100% by default.
    limit: Option<ScalarValue>,
    /// How many threads compete with the node; 8 by default.
    workers: Option<usize>,
}

impl ServiceFaultBehavior for CpuLoadFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { cgroup_controller: Some(CgroupController::Cpu), ..FaultRequirements::default() }
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let resource = LimitedResource::Cgroup(CgroupController::Cpu);
        let cores = self.limit.as_ref().map_or(Ok(1.0), |limit| parse_limit(resource, "limit", limit))?;
        let threads = self.workers.unwrap_or(DEFAULT_WORKERS);
        require((1..=MAX_WORKERS).contains(&threads), "workers", format!("workers is from 1 to {MAX_WORKERS}"))?;
        Ok(Box::new(StressorFaultApplier::new(
            NodeLimitFaultApplier::constant(resource, cores),
            NodeAgentJob::BurnCpu { threads },
            None,
        )))
    }
}
