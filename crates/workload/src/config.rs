//! The `[workload]` table of an experiment file.

use crate::common_keys::CommonWorkloadKeys;
use crate::control::WorkloadControl;
use crate::kinds::WorkloadKind;
use proxy::ProxyProtocol;
use results::service::ConsistencyCheckKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use spec::{ConfigError, ConfigTable, ExperimentKeyValidator, ValidationResult, keys_of};

/// The rate of a workload that gives none, in operations a second.
const DEFAULT_RATE: f64 = 100.0;

/// The clients that put load on the service. They run on a host of their own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct WorkloadConfig {
    #[serde(flatten)]
    pub(crate) kind: WorkloadKind,
    #[serde(flatten)]
    pub(crate) common: CommonWorkloadKeys,
}

impl WorkloadConfig {
    /// Reads the `[workload]` table, so that an error has the position of its key.
    pub fn from_table(mut table: ConfigTable) -> Result<Self, ConfigError> {
        let describe = |kind: &str| format!("the {kind} workload");
        let kind = WorkloadKind::extract(&mut table, keys_of::<CommonWorkloadKeys>(), describe)?;
        Ok(Self { kind, common: table.extract()? })
    }

    /// Finds the mistakes that reading the table cannot, such as a target that is no node.
    pub fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult {
        self.common.validate(validator)?;
        self.kind.validate(validator)
    }

    /// The keys that every kind of workload has.
    pub fn common_keys(&self) -> &CommonWorkloadKeys {
        &self.common
    }

    /// The names of the nodes or groups that receive the operations.
    pub fn target(&self) -> &[String] {
        &self.common.target
    }

    /// The site of the workload's host in the emulated network.
    pub fn site(&self) -> Option<&String> {
        self.common.site.as_ref()
    }

    /// The port that the targets listen on, or 0 if neither the file nor the kind gives one.
    pub fn port(&self) -> u16 {
        self.common.port.unwrap_or(self.kind.default_port())
    }

    /// The ports on which the workload's clients connect to `host`.
    pub fn ports_on(&self, host: usize, layout: &ExperimentHostList) -> impl Iterator<Item = u16> {
        let servers = [(self.target(), self.port())].into_iter().chain(self.kind.other_servers());
        servers.filter(move |(names, port)| *port != 0 && layout.resolve(names).contains(&host)).map(|(_, port)| port)
    }

    /// The protocol in which the fault proxy can read the workload's messages, if there is one.
    pub fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        self.kind.proxy_protocol()
    }

    /// The check that is applied to the recorded operations after the run, if there is one.
    pub fn consistency_check(&self) -> Option<ConsistencyCheckKind> {
        self.kind.operation_mix().consistency_check()
    }
}

impl WorkloadControl {
    /// The state at the start of a run: the file's rate, every node down, and all but the spare ones members.
    pub fn new(workload: Option<&WorkloadConfig>, layout: &ExperimentHostList) -> Self {
        Self::with_rate(workload.and_then(|workload| workload.common.rate).unwrap_or(DEFAULT_RATE), layout)
    }
}
