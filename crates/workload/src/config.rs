//! The `[workload]` table of an experiment file, or one of its `[workloads.NAME]` tables.

use crate::check_keys::{ConsistencyCheckKeys, WorkloadOperationFamily};
use crate::common_keys::CommonWorkloadKeys;
use crate::control::WorkloadControl;
use crate::kinds::WorkloadKind;
use proxy::ProxyProtocol;
use results::service::ConsistencyCheckKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use spec::{ConfigError, ConfigTable, ExperimentKeyValidator, ValidationResult, keys_of, require, require_at_most};
use tls::TlsClientSettings;

/// The rate of a workload that gives none, in operations a second.
const DEFAULT_RATE: f64 = 100.0;
/// The most workloads in an experiment. Each has a thread.
const MAX_WORKLOADS: usize = 64;
/// A workload's name becomes part of the names of tables, which PostgreSQL limits to 63 bytes.
const MAX_NAME_BYTES: usize = 40;

/// Clients that put load on the service. They run on a host of their own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct WorkloadConfig {
    /// The NAME of `[workloads.NAME]`, or `None` for `[workload]`.
    #[serde(skip)]
    pub(crate) name: Option<String>,
    #[serde(flatten)]
    pub(crate) kind: WorkloadKind,
    #[serde(flatten)]
    pub(crate) checks: ConsistencyCheckKeys,
    #[serde(flatten)]
    pub(crate) common: CommonWorkloadKeys,
}

impl WorkloadConfig {
    /// Reads a workload's table, so that an error has the position of its key.
    pub fn from_table(name: Option<String>, mut table: ConfigTable) -> Result<Self, ConfigError> {
        let shared_keys = [keys_of::<CommonWorkloadKeys>(), keys_of::<ConsistencyCheckKeys>()].concat();
        let kind = WorkloadKind::extract(&mut table, &shared_keys, describe_kind)?;
        Ok(Self { name, kind, checks: table.extract()?, common: table.extract()? })
    }

    /// Finds the mistakes in an experiment's workloads that reading their tables cannot, such as a target that is no node.
    pub fn validate_all(workloads: &[&Self], validator: &ExperimentKeyValidator) -> ValidationResult {
        require_at_most(MAX_WORKLOADS, "workloads", workloads.len())?;
        for (index, workload) in workloads.iter().enumerate() {
            workload.validate(&workloads[..index], validator).map_err(|error| error.within(&workload.table_path()))?;
        }
        Ok(())
    }

    fn validate(&self, earlier: &[&Self], validator: &ExperimentKeyValidator) -> ValidationResult {
        if let Some(name) = &self.name {
            let is_plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'));
            let message = format!("a workload's name has 1 to {MAX_NAME_BYTES} small letters, digits, - and _");
            require(is_plain && (1..=MAX_NAME_BYTES).contains(&name.len()), "", message)?;
        }
        self.common.validate(validator)?;
        self.checks.validate(&describe_kind(self.kind.name()), self.kind.supported_checks())?;
        let message = format!("{} has no use for tls; leave it out", describe_kind(self.kind.name()));
        require(self.common.tls.is_none() || self.kind.supports_tls(), "tls", message)?;
        self.kind.validate(validator)?;

        let targets = validator.layout.resolve(self.target());
        for other in earlier {
            require(other.site() == self.site(), "site", "all workloads run on one host, so they need the same site")?;
            let message = "two workloads have names that differ only in - and _, and would share their data";
            require(other.data_suffix() != self.data_suffix(), "", message)?;
            let shares_target = validator.layout.resolve(other.target()).iter().any(|node| targets.contains(node));
            let are_tpcc = [self, other].iter().all(|workload| matches!(workload.kind, WorkloadKind::Tpcc(_)));
            require(!(are_tpcc && shares_target), "target", "two tpcc workloads on one node would share their tables")?;
        }
        Ok(())
    }

    /// The NAME of `[workloads.NAME]`, or `None` for `[workload]`.
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// The value of the key `kind`.
    pub fn kind_name(&self) -> &'static str {
        self.kind.name()
    }

    /// The path of the workload's table in the file.
    pub fn table_path(&self) -> String {
        self.name().map_or("workload".into(), |name| format!("workloads/{name}"))
    }

    /// What is added to the names of the workload's tables and keys, so that several workloads can share a server.
    pub(crate) fn data_suffix(&self) -> String {
        self.name().map(|name| format!("_{}", name.replace('-', "_"))).unwrap_or_default()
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
        self.common.port.unwrap_or(self.kind.default_port(self.common.tls_settings().is_some()))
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

    /// The settings of TLS, if the workload uses it.
    pub fn tls_settings(&self) -> Option<TlsClientSettings> {
        self.common.tls_settings()
    }

    pub(crate) fn operation_mix(&self) -> WorkloadOperationFamily {
        self.kind.fixed_operation_mix().unwrap_or(self.checks.operation_mix())
    }

    /// The check that is applied to the recorded operations after the run, if there is one.
    pub fn consistency_check(&self) -> Option<ConsistencyCheckKind> {
        self.operation_mix().consistency_check()
    }
}

fn describe_kind(kind: &str) -> String {
    format!("the {kind} workload")
}

impl WorkloadControl {
    /// The state at the start of a run: the file's rates, every node down, and all but the spare ones members.
    pub fn new<'a>(workloads: impl Iterator<Item = &'a WorkloadConfig>, layout: &ExperimentHostList) -> Self {
        let rates = workloads.map(|workload| (workload.name.clone(), workload.common.rate.unwrap_or(DEFAULT_RATE)));
        Self::with_rates(rates.collect(), layout)
    }
}
