//! The trait that each kind of workload implements on the struct of its keys.

use crate::check_keys::{WorkloadCheckKind, WorkloadOperationFamily};
use crate::driver::WorkloadDriverContext;
use crate::generator::DynLoadGenerator;
use anyhow::Result;
use proxy::ProxyProtocol;
use spec::{ExperimentKeyValidator, ValidationResult};
use std::rc::Rc;

/// What an experiment needs to know about one kind of workload, and the way to start its driver.
pub trait WorkloadKindBehavior {
    /// The port that this kind's servers usually listen on, or 0 if there is no such port.
    fn default_port(&self, uses_tls: bool) -> u16;

    /// The values that the key `check` may have. A kind that has none gives a fixed mix of operations instead.
    fn supported_checks(&self) -> &'static [WorkloadCheckKind] {
        &[]
    }

    /// Which operations the generator sends, for a kind in which the key `check` does not decide that.
    fn fixed_operation_mix(&self) -> Option<WorkloadOperationFamily> {
        None
    }

    fn supports_tls(&self) -> bool {
        true
    }

    /// Finds mistakes in this kind's own keys. The path of a key starts within the workload's table.
    fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult;

    /// The protocol in which the fault proxy can read this kind's messages, for `message` faults.
    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        None
    }

    /// The names and the port of the nodes that the clients connect to besides the targets, such as Redis's sentinels.
    fn other_servers(&self) -> Option<(&[String], u16)> {
        None
    }

    /// Builds this kind's driver, and wraps it in a load generator with
    /// [`new_generator`](crate::generator::new_generator).
    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>>;
}
