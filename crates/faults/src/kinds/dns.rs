//! The `dns` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior, require};
use crate::requirements::{EligibleHosts, FaultRequirements};
use anyhow::{Context, Result};
use async_trait::async_trait;
use dns::{DnsFaultAction, DnsFaultRule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, Fraction, StringList};
use std::net::{IpAddr, Ipv4Addr};

/// What goes wrong in the lookup of a name.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum DnsLookupProblem {
    /// The server says that the name does not exist (NXDOMAIN).
    #[serde(alias = "nxdomain", alias = "NXDOMAIN")]
    NoSuchName,
    /// The server says that it has failed (SERVFAIL).
    #[serde(alias = "servfail", alias = "SERVFAIL")]
    ServerFailure,
    /// The server does not answer.
    #[serde(alias = "timeout")]
    NoAnswer,
    /// The server answers after `delay`.
    Delay,
    /// The server answers with `address`.
    WrongAddress,
}

/// A fault that spoils the lookups of names which a host makes.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DnsFault {
    /// What goes wrong. It may be left out if there is a `delay` or an `address`.
    problem: Option<DnsLookupProblem>,
    /// Globs for the names whose lookups are hit; all by default.
    #[serde(default)]
    names: StringList,
    /// How long an answer is delayed.
    delay: Option<ConfigDuration>,
    /// The IP address that the names are given, or the name of a node whose address they are given.
    address: Option<String>,
    /// The fraction of the queries for those names that are hit; all by default.
    share: Option<Fraction>,
}

impl DnsFault {
    fn problem(&self) -> FaultKeyResult<DnsLookupProblem> {
        use DnsLookupProblem::{Delay, WrongAddress};
        let implied = self.delay.and(Some(Delay)).or(self.address.as_ref().and(Some(WrongAddress)));
        let message =
            "a dns fault needs the key problem: no-such-name, server-failure, no-answer, delay or wrong-address";
        let problem = self.problem.or(implied).ok_or(FaultConfigError::new("", message))?;
        require(self.delay.is_some() == (problem == Delay), "delay", "the key delay goes with the problem delay")?;
        let message = "the key address goes with the problem wrong-address";
        require(self.address.is_some() == (problem == WrongAddress), "address", message).and(Ok(problem))
    }

    /// Builds the rule, in which `address` stands for the key of that name.
    fn rule(&self, address: IpAddr, seed: u64) -> FaultKeyResult<DnsFaultRule> {
        let action = match self.problem()? {
            DnsLookupProblem::NoSuchName => DnsFaultAction::NoSuchName,
            DnsLookupProblem::ServerFailure => DnsFaultAction::ServerFailure,
            DnsLookupProblem::NoAnswer => DnsFaultAction::NoAnswer,
            DnsLookupProblem::Delay => DnsFaultAction::Delay(self.delay.map(|delay| delay.0).unwrap_or_default()),
            DnsLookupProblem::WrongAddress => DnsFaultAction::Address(address),
        };
        let names = if self.names.is_empty() { vec!["*".into()] } else { self.names.to_vec() };
        Ok(DnsFaultRule { names, action, share: self.share.map_or(1.0, |share| share.0), seed })
    }
}

impl ServiceFaultBehavior for DnsFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { eligible_hosts: EligibleHosts::AnyHost, spoils_dns: true, ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        let names = self.rule(Ipv4Addr::UNSPECIFIED.into(), 0)?.compile_names();
        names.map_err(|error| FaultConfigError::new("names", error.to_string()))?;
        match self.address.as_ref().filter(|address| address.parse::<IpAddr>().is_err()) {
            Some(node) => Ok(validator.keys.validate_host_names("address", std::slice::from_ref(node), true)?),
            None => Ok(()),
        }
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        Ok(Box::new(DnsFaultApplier { keys: self.clone(), seed: hit.seed }))
    }
}

/// The effect that adds a rule to a host's DNS server. Its undo fails if the rule hit no query.
struct DnsFaultApplier {
    keys: DnsFault,
    seed: u64,
}

/// Returns the address at which the host that is hit reaches the node with this name.
fn address_of(name: &str, hit: &HostFaultContext) -> Result<IpAddr> {
    let layout = hit.run.layout();
    let node = *layout.resolve(&[name.into()]).first().with_context(|| format!("there is no node {name}"))?;
    // Among themselves, containers use the addresses of their own networks.
    let own_address = hit.run.external_addresses(node).into_iter().find(IpAddr::is_ipv4);
    Ok(own_address.filter(|_| layout.hosts[hit.host].external.is_some()).unwrap_or(layout.hosts[node].address.into()))
}

#[async_trait(?Send)]
impl FaultApplier for DnsFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let address = match &self.keys.address {
            Some(given) => given.parse().or_else(|_| address_of(given, hit))?,
            None => Ipv4Addr::UNSPECIFIED.into(),
        };
        hit.agent().set_dns_rule(hit.id.firing, Some(self.keys.rule(address, self.seed)?)).await
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::with_evidence("remove the rule from its DNS server"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        hit.agent().set_dns_rule(hit.id.firing, None).await
    }
}
