//! The keys of `[workload]` that every kind of workload has.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, StringList};
use spec::{ExperimentKeyValidator, ValidationResult, require};
use std::net::Ipv4Addr;
use std::time::Duration;
use tls::{TlsClientKey, TlsClientSettings};

/// The highest rate of a workload, in operations a second.
pub const MAX_RATE: f64 = 1e7;
const MAX_BURST: u32 = 10_000;
const MAX_CONNECTIONS: usize = 20_000;
/// The least default of `settle`. Redis Sentinel takes 12 s to demote an old master on an idle machine.
const MIN_DEFAULT_SETTLE: Duration = Duration::from_secs(30);
/// The greatest default of `settle`, which is the longest that Linux waits before it sends a TCP segment again.
const MAX_DEFAULT_SETTLE: Duration = Duration::from_secs(120);

/// The keys of `[workload]` that do not depend on its kind: where the load goes, and how heavy it is.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CommonWorkloadKeys {
    /// The nodes or groups that receive the operations, in turn. A failed operation is not retried.
    pub target: StringList,
    /// The port that the targets listen on. The default is the protocol's usual port.
    pub port: Option<u16>,
    /// How many operations are sent each second, whether or not they are answered. The default is 100.
    pub rate: Option<f64>,
    /// How many operations are due at the same moment. The default is 8 for transactions and for the checks that need
    /// operations to overlap, and otherwise 1.
    pub burst: Option<u32>,
    /// Whether the connections use TLS: true, or a table of settings. The default is false.
    pub tls: Option<TlsClientKey>,
    /// How long an operation may take, without its wait for a free connection. The default is 1s, for each step of a
    /// scenario.
    pub timeout: Option<ConfigDuration>,
    /// The most connections to each node. The default is 512, or 32 for postgres and mysql, 10 for tpcc and 8 for command.
    pub connections: Option<usize>,
    /// The site of the workload's host in the emulated network.
    pub site: Option<String>,
    /// A floating address in 10.77.0.0/16 to connect to, in place of the targets' own addresses.
    pub address: Option<Ipv4Addr>,
    /// How long the targets get, once the faults are lifted, to answer, to agree and to hold every acknowledged write.
    /// The default is the experiment's duration, but from 30s to 2m.
    pub settle: Option<ConfigDuration>,
    /// Whether each target must end with all the data. If false, a write may be on any one of them. If true, a write
    /// that only a dead node may have is lost. By default the targets must agree.
    pub replicated: Option<bool>,
    /// SQL conditions on this workload's row of the `workloads` view, which must hold for the run to pass.
    #[serde(default)]
    pub expect: StringList,
    /// Commands that run once on the workload's host before the workload connects, for example to create a schema.
    #[serde(default)]
    pub before_workload: StringList,
    /// Commands that run once on the workload's host at the end of the run. One that fails is a safety violation.
    #[serde(default)]
    pub verify: StringList,
    /// How long each `verify` command may take before the run is inconclusive. The default is 1m.
    pub verify_timeout: Option<ConfigDuration>,
}

impl CommonWorkloadKeys {
    /// How long the service may take to settle after a run of this length. TCP backs off for about as long as an outage
    /// has lasted, so the default grows with the run.
    pub fn settle(&self, duration: Duration) -> Duration {
        self.settle.map_or(duration.clamp(MIN_DEFAULT_SETTLE, MAX_DEFAULT_SETTLE), |time| time.0)
    }

    /// The settings of TLS, if the workload uses it.
    pub(crate) fn tls_settings(&self) -> Option<TlsClientSettings> {
        self.tls.as_ref()?.settings()
    }

    pub(crate) fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult {
        let layout = validator.layout;
        validator.validate_host_names("target", &self.target, false)?;
        require(
            layout.resolve(&self.target).iter().any(|&node| !layout.hosts[node].is_spare),
            "target",
            "the workload needs a target that is there from the start",
        )?;
        require(
            self.rate.is_none_or(|rate| rate > 0.0 && rate <= MAX_RATE),
            "rate",
            "the rate is above 0 and at most 10 million a second",
        )?;
        require(
            self.burst.is_none_or(|count| (1..=MAX_BURST).contains(&count)),
            "burst",
            format!("burst is from 1 to {MAX_BURST}"),
        )?;
        validator.validate_verify("", &self.verify, self.verify_timeout)?;
        require(self.timeout.is_none_or(|time| !time.0.is_zero()), "timeout", "no answer comes in no time")?;
        require(
            self.connections.is_none_or(|count| (1..=MAX_CONNECTIONS).contains(&count)),
            "connections",
            format!("connections is from 1 to {MAX_CONNECTIONS}"),
        )?;
        require(
            self.address.is_none_or(|address| address.octets()[..2] == [10, 77]),
            "address",
            "the hosts' network is 10.77.0.0/16; take an address such as 10.77.200.1",
        )
    }
}
