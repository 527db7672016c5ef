//! `message`: a rule of the proxy that stands in front of a node's port.

use super::{FaultStep, PlannedHit, possible_targets};
use crate::file::fault::{Fault, FaultKind, TrafficDirection};
use crate::file::types::ExperimentConfig;
use crate::file::{PROVISIONING_HINT, Validator};
use crate::runner::RunContext;
use anyhow::{Context, Result, ensure};
use proxy::{MessageRuleSpec, ProxyProtocol, ProxyTrafficStats, RuleHitCounts, StreamDirection};
use rng::SeededRng;
use serde::{Deserialize, Serialize};
use spec::ValidationResult;
use spec::layout::HostLayout;
use std::collections::BTreeMap;

#[rustfmt::skip]
pub const KEYS: [&str; 13] = [
    "port", "protocol", "action", "match", "direction", "peers", "nth", "first", "share", "delay", "code", "text", "close",
];

/// The protocol of each port that has a proxy, by host.
pub type ProxiedPorts = BTreeMap<usize, BTreeMap<u16, ProxyProtocol>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct MessageInterception {
    /// The workload's by default.
    port: Option<u16>,
    rule: MessageRuleSpec,
}

fn workload_endpoint(experiment: &ExperimentConfig) -> Option<(u16, ProxyProtocol)> {
    let workload = experiment.workload.as_ref()?;
    Some((workload.port(), workload.proxy_protocol()?))
}

fn target_port(fault: &Fault, experiment: &ExperimentConfig) -> Option<u16> {
    fault.port.or(workload_endpoint(experiment).map(|(port, _)| port))
}

/// Those that the file's faults could hit, and for faults from outside the workload's.
pub fn proxied_ports(experiment: &ExperimentConfig, layout: &HostLayout) -> ProxiedPorts {
    let (mut ports, usual) = (ProxiedPorts::new(), workload_endpoint(experiment));
    let mut add = |hosts: Vec<usize>, (port, protocol)| {
        for host in hosts {
            ports.entry(host).or_default().entry(port).or_insert(protocol);
        }
    };
    for fault in experiment.faults.iter().filter(|fault| fault.kind == FaultKind::Message && !fault.is_from_outside) {
        let port = target_port(fault, experiment);
        let protocol = fault.protocol.or(usual.filter(|usual| Some(usual.0) == port).map(|usual| usual.1));
        port.zip(protocol).into_iter().for_each(|port| add(possible_targets(fault, layout), port));
    }
    if let Some((workload, usual)) = experiment.workload.as_ref().zip(usual).filter(|_| experiment.has_control_api) {
        add(layout.resolve(workload.target()), usual);
    }
    ports
}

fn build_rule(fault: &Fault, layout: &HostLayout) -> MessageRuleSpec {
    MessageRuleSpec {
        name: String::new(),
        action: fault.action.unwrap_or_default(),
        direction: if fault.direction == TrafficDirection::Out { StreamDirection::Out } else { StreamDirection::In },
        matching: fault.matching.clone(),
        peers: layout.resolve(&fault.peers).into_iter().map(|host| layout.hosts[host].address.to_string()).collect(),
        nth: fault.nth,
        first: fault.first,
        share: fault.share.map(|share| share.0),
        delay: fault.delay.map(|delay| delay.0),
        code: fault.code.as_ref().map(ToString::to_string),
        text: fault.text.clone(),
        close: fault.close,
    }
}

pub fn validate(validator: &Validator, table: &str, fault: &Fault) -> ValidationResult {
    let key = |rest: &str| format!("{table}/{rest}");
    let (experiment, layout) = (validator.experiment, validator.layout);
    validator.require(fault.action.is_some(), table, "a message fault needs the key action, such as \"error\"")?;
    let is_both = fault.direction == TrafficDirection::Both && validator.has_key(table, "direction");
    validator.require(!is_both, &key("direction"), "direction is \"in\" for requests or \"out\" for replies")?;
    let message = "messages are struck on TCP ports; for datagrams use loss, delay and the other faults of links";
    validator.require(fault.protocol != Some(ProxyProtocol::Datagram), &key("protocol"), message)?;
    let port = target_port(fault, experiment).unwrap_or(0);
    validator.require(port != 0, &key("port"), "a message fault needs the port on which its target listens")?;
    let ports = proxied_ports(experiment, layout);
    for host in possible_targets(fault, layout) {
        let Some(name) = layout.nodes().get(host).map(|host_info| &host_info.name) else { continue };
        let Some(&protocol) = ports.get(&host).and_then(|ports| ports.get(&port)) else {
            let fix = match fault.is_from_outside {
                true => format!("has no proxy; {PROVISIONING_HINT}"),
                false => "needs its protocol: http, grpc, redis, postgres or giop".into(),
            };
            return validator.require(false, &key("port"), format!("port {port} of {name} {fix}"));
        };
        let message = format!("port {port} of {name} is taken to speak {} already", protocol.name());
        validator.require(fault.protocol.is_none_or(|given| given == protocol), &key("protocol"), message)?;
        build_rule(fault, layout)
            .validate(protocol)
            .or_else(|error| validator.require(false, table, error.to_string()))?;
    }
    Ok(())
}

pub fn plan(fault: &Fault, targets: &[usize], layout: &HostLayout, rng: &mut SeededRng) -> Vec<PlannedHit> {
    let hit = |&host: &usize| {
        // The proxy draws a rule's choices from its name.
        let rule = MessageRuleSpec { name: rng.below(u64::MAX).to_string(), ..build_rule(fault, layout) };
        let interception = Box::new(MessageInterception { port: fault.port, rule });
        PlannedHit {
            host,
            apply: FaultStep::Intercept(interception.clone()),
            undo: Some(FaultStep::StopIntercepting(interception)),
        }
    };
    targets.iter().map(hit).collect()
}

impl MessageInterception {
    fn port(&self, context: &RunContext) -> Result<String> {
        let usual = workload_endpoint(&context.variant.experiment).map(|(port, _)| port);
        Ok(self.port.or(usual).context("it has no port")?.to_string())
    }

    /// Gives the proxy's traffic so far.
    pub async fn install(mut self, context: &RunContext, host: usize) -> Result<ProxyTrafficStats> {
        // Among themselves, containers go by their own addresses.
        let is_peer =
            |&other: &usize| self.rule.peers.contains(&context.variant.layout.hosts[other].address.to_string());
        let own =
            (0..context.nodes.len()).filter(is_peer).flat_map(|other| context.nodes[other].addresses.borrow().clone());
        let own: Vec<_> = own.map(|address| address.addr().to_string()).collect();
        self.rule.peers.extend(own);
        let (engine, port) = (context.proxies.engine(host)?, self.port(context)?);
        Ok(engine.call(move |proxies| proxies.add_rule(&port, self.rule).and_then(|()| proxies.traffic(&port))).await?)
    }

    /// Gives the evidence, or fails if there is none.
    pub async fn remove(self, context: &RunContext, host: usize, before: ProxyTrafficStats) -> Result<String> {
        let (engine, port) = (context.proxies.engine(host)?, self.port(context)?);
        let (own, action) = (port.clone(), self.rule.action.name());
        let remove =
            engine.call(move |proxies| Ok((proxies.remove_rule(&own, &self.rule.name)?, proxies.traffic(&own)?)));
        let (RuleHitCounts { matched, hits, missed }, after) = remove.await?;
        let messages = after.messages - before.messages;
        let mut evidence =
            format!("{action} hit {hits} of {matched} matching messages, among {messages} on port {port}");
        if missed > 0 {
            evidence += &format!("; it could not be done to {missed} more");
        }
        if let unparsed @ 1.. = after.unparsed_bytes - before.unparsed_bytes {
            let unseen = format!(
                "{unparsed} bytes were not understood and passed untouched (TLS, replication or another protocol?)"
            );
            evidence += &format!("; {unseen}");
            if hits > 0 {
                context.recorder.note(format!("During a message fault on {}, {unseen}.", context.nodes[host].name));
            }
        } else if after.connections == 0 {
            evidence += "; no other host has connected to that port";
        }
        ensure!(hits > 0, "{evidence}");
        Ok(evidence)
    }
}
