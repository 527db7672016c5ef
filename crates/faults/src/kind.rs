//! The trait that each kind of fault implements.

use crate::effect::FaultApplier;
use crate::hit::{FiringWithChosenTargets, PlannedHostFault};
use crate::requirements::{FaultRequirements, ProxiedPorts};
use anyhow::Result;
use network::EmulatedNetworkConfig;
use spec::ExperimentKeyValidator;
use std::fmt;

/// The advice for a fault from the control API that needs something which must be set up before the nodes start.
pub const PROVISIONING_HINT: &str =
    "to have it ready, give the file such a fault with optional = true and an at that is past the end";

/// The behaviour of one kind of fault in a service. It is implemented by the struct that holds the kind's keys.
pub trait ServiceFaultBehavior {
    /// Says which hosts the fault can hit, and what it needs.
    fn requirements(&self) -> FaultRequirements<'_>;

    /// Checks the keys as far as [`effect`](Self::effect) does not, such as against the rest of the experiment.
    fn validate(&self, _validator: &FaultKindValidationContext) -> FaultKeyResult {
        Ok(())
    }

    /// Decides what a firing does to each host. By default each target gets one hit.
    fn plan(&self, mut firing: FiringWithChosenTargets) -> Result<Vec<PlannedHostFault>> {
        Ok(firing.targets.iter().map(|&host| firing.hit(host)).collect())
    }

    /// Builds the effect of one hit, and does nothing yet. Validation calls this too, to report mistakes in the keys.
    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>>;
}

/// A mistake in a fault's table.
#[derive(Debug)]
pub struct FaultConfigError {
    /// The key that is wrong. It is empty if the mistake is in the table as a whole.
    pub key: String,
    pub message: String,
}

/// The outcome of reading or checking some of a fault's keys.
pub type FaultKeyResult<T = ()> = Result<T, FaultConfigError>;

impl FaultConfigError {
    pub fn new(key: &str, message: impl Into<String>) -> Self {
        Self { key: key.into(), message: message.into() }
    }
}

impl fmt::Display for FaultConfigError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&self.message)
    }
}

impl std::error::Error for FaultConfigError {}

impl From<spec::ConfigKeyValidationError> for FaultConfigError {
    fn from(error: spec::ConfigKeyValidationError) -> Self {
        Self { key: error.key, message: error.message }
    }
}

/// Fails with a mistake at `key` unless the condition holds.
pub fn require(holds: bool, key: &str, message: impl Into<String>) -> FaultKeyResult {
    if holds { Ok(()) } else { Err(FaultConfigError::new(key, message)) }
}

/// What a kind may consult when it checks its keys. Keys are named as within the fault's own table.
pub struct FaultKindValidationContext<'a> {
    /// The checks of names, patterns and SQL that all tables share.
    pub keys: &'a ExperimentKeyValidator<'a>,
    /// The value of the fault's `kind`.
    pub kind_name: &'static str,
    /// The hosts that the fault could come to hit.
    pub possible_targets: &'a [usize],
    /// Whether the fault was sent to a running experiment through the control API.
    pub is_from_api: bool,
    pub network: Option<&'a EmulatedNetworkConfig>,
    /// The devices that the experiment gives its nodes, besides the harmless ones that all have.
    pub devices: &'a [String],
    /// The port that the workload sends to, if the proxy speaks its protocol.
    pub workload_port: Option<u16>,
    pub proxied_ports: &'a ProxiedPorts,
    /// Whether the nodes run on other machines.
    pub has_remote_hosts: bool,
}

impl FaultKindValidationContext<'_> {
    /// Fails unless a key that the kind cannot do without was given.
    pub fn require_key(&self, is_given: bool, key: &str) -> FaultKeyResult {
        require(is_given, "", format!("this {} fault needs the key {key}", self.kind_name))
    }

    /// Checks the key `peers`, which names nodes, groups, sites or the workload.
    pub fn validate_peers(&self, peers: &[String]) -> FaultKeyResult {
        Ok(self.keys.validate_host_names("peers", peers, true)?)
    }
}
