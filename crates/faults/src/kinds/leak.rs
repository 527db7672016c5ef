//! The `leak` fault.

use crate::effect::{FaultApplier, FaultEndingEvent};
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

/// The lowest limit, in bytes. The node's head start as the out-of-memory killer's victim is as large as the limit,
/// and has to outweigh the process that leaks.
const MIN_LIMIT: f64 = (24 << 20) as f64;
/// How long the leak takes to reach the limit if the fault has no `speed`.
const DEFAULT_SECONDS_TO_LIMIT: f64 = 5.0;

/// A fault that limits a node's memory, and leaks memory beside the node until the kernel kills one of its processes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeMemoryLeakFault {
    /// The memory limit, of 24MiB or more.
    limit: ScalarValue,
    /// The bytes that leak per second; by default the limit is reached in 5s.
    speed: Option<ScalarValue>,
}

impl ServiceFaultBehavior for NodeMemoryLeakFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        let cgroup_controller = Some(CgroupController::Memory);
        FaultRequirements { cgroup_controller, may_end_node: true, ..FaultRequirements::for_running_node() }
    }

    fn effect(&self, _: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let resource = LimitedResource::Cgroup(CgroupController::Memory);
        let limit = parse_limit(resource, "limit", &self.limit)?;
        let message = "under 24MiB the kernel may kill the leak and not the node; use more, or oom";
        require(limit >= MIN_LIMIT, "limit", message)?;
        let bytes_per_second = match &self.speed {
            Some(speed) => parse_limit(LimitedResource::Transfer, "speed", speed)?,
            None => limit / DEFAULT_SECONDS_TO_LIMIT,
        };
        let leak = NodeAgentJob::LeakMemory { bytes_per_second };
        let limit = NodeLimitFaultApplier::constant(resource, limit);
        // A real leak ends with the program that has it.
        Ok(Box::new(StressorFaultApplier::new(limit, leak, Some(FaultEndingEvent::NodeExits))))
    }
}
