//! The `message` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::families::links::TargetTrafficDirection;
use crate::hit::PlannedHostFault;
use crate::kind::{
    FaultConfigError, FaultKeyResult, FaultKindValidationContext, PROVISIONING_HINT, ServiceFaultBehavior, require,
};
use crate::requirements::{FaultRequirements, RequiredProxyEndpoint};
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use proxy::{
    MessageFaultAction, MessageMatchPatterns, MessageRuleSpec, ProxyProtocol, ProxyRuleHitCounts, ProxyStreamDirection,
    ProxyTrafficStats,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::layout::ExperimentHostList;
use spec::values::{ConfigDuration, Fraction, ScalarValue, StringList};

/// A fault that acts on single requests or replies, through a rule of the fault proxy in front of a node's port.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct MessageFault {
    /// The TCP port on which the target listens; the workload's by default.
    port: Option<u16>,
    /// The protocol on the port: http, grpc, redis, postgres, mysql or giop. On the workload's port, the default is the
    /// workload's protocol.
    #[schemars(with = "Option<String>", example = &"redis")]
    protocol: Option<ProxyProtocol>,
    /// What happens to a message: delay, drop, lose-reply, duplicate, reorder, corrupt, error or bogus.
    #[schemars(with = "Option<String>", example = &"drop")]
    action: Option<MessageFaultAction>,
    /// Patterns for the fields of the messages to hit, such as { command = "SET", key = "user:*" }.
    #[serde(default, rename = "match")]
    matching: MessageMatchPatterns,
    /// Whether requests (`in`, the default) or replies (`out`) are hit.
    direction: Option<TargetTrafficDirection>,
    /// The hosts whose connections are affected; all by default.
    #[serde(default)]
    peers: StringList,
    /// Hits only the Nth message that matches.
    nth: Option<u64>,
    /// Hits only the first N messages that match.
    first: Option<u64>,
    /// The fraction of the matching messages that are hit; all by default.
    share: Option<Fraction>,
    /// How long a message is held back.
    delay: Option<ConfigDuration>,
    /// The code of the error that the action `error` answers with.
    code: Option<ScalarValue>,
    /// The text of the error, or of the bogus message.
    text: Option<String>,
    /// If true, the connection is closed after a message that is dropped or lost.
    #[serde(default)]
    close: bool,
}

impl MessageFault {
    /// The proxy's rule. The proxy seeds the rule's random choices with its name.
    fn rule(&self, name: String, peer_addresses: Vec<String>) -> MessageRuleSpec {
        let is_for_replies = self.direction == Some(TargetTrafficDirection::Out);
        MessageRuleSpec {
            name,
            action: self.action.unwrap_or_default(),
            direction: if is_for_replies { ProxyStreamDirection::Out } else { ProxyStreamDirection::In },
            matching: self.matching.clone(),
            peers: peer_addresses,
            nth: self.nth,
            first: self.first,
            share: self.share.map(|share| share.0),
            delay: self.delay.map(|delay| delay.0),
            code: self.code.as_ref().map(ToString::to_string),
            text: self.text.clone(),
            close: self.close,
        }
    }

    /// The peers' addresses in the experiment's network.
    fn peer_addresses(&self, layout: &ExperimentHostList) -> Vec<String> {
        layout.resolve(&self.peers).into_iter().map(|host| layout.hosts[host].address.to_string()).collect()
    }
}

impl ServiceFaultBehavior for MessageFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements {
            proxy: Some(RequiredProxyEndpoint { port: self.port, protocol: self.protocol }),
            ..FaultRequirements::default()
        }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.validate_peers(&self.peers)?;
        require(self.action.is_some(), "", "a message fault needs the key action, such as \"error\"")?;
        let has_one_direction = self.direction != Some(TargetTrafficDirection::Both);
        require(has_one_direction, "direction", "direction is \"in\" for requests or \"out\" for replies")?;
        let message = "message faults apply to TCP ports; for datagrams use loss, delay and the other faults of links";
        require(self.protocol != Some(ProxyProtocol::Datagram), "protocol", message)?;
        let port = self.port.or(validator.workload_port).unwrap_or(0);
        require(port != 0, "port", "a message fault needs the port on which its target listens")?;
        let layout = validator.keys.layout;
        let rule = self.rule(String::new(), self.peer_addresses(layout));
        for host in validator.possible_targets {
            // The workload's host is refused later, with the rest of the target.
            let Some(name) = layout.nodes().get(*host).map(|node| &node.name) else { continue };
            let Some(&protocol) = validator.proxied_ports.get(host).and_then(|ports| ports.get(&port)) else {
                let problem = if validator.is_from_api {
                    format!("has no proxy; {PROVISIONING_HINT}")
                } else {
                    "needs its protocol: http, grpc, redis, postgres, mysql or giop".into()
                };
                return Err(FaultConfigError::new("port", format!("port {port} of {name} {problem}")));
            };
            let message = format!("port {port} of {name} is taken to speak {} already", protocol.name());
            require(self.protocol.is_none_or(|given| given == protocol), "protocol", message)?;
            rule.validate(protocol).map_err(|error| FaultConfigError::new("", error.to_string()))?;
        }
        Ok(())
    }

    fn effect(&self, hit: &PlannedHostFault) -> FaultKeyResult<Box<dyn FaultApplier>> {
        let traffic_before = ProxyTrafficStats::default();
        Ok(Box::new(MessageFaultApplier { keys: self.clone(), rule_name: hit.seed.to_string(), traffic_before }))
    }
}

/// The effect that adds a rule to a node's fault proxy. Its undo fails if the rule hit no message.
struct MessageFaultApplier {
    keys: MessageFault,
    rule_name: String,
    /// The proxy's counters at the moment when the rule was added.
    traffic_before: ProxyTrafficStats,
}

impl MessageFaultApplier {
    /// The name of the proxy, which is the port that it stands in front of.
    fn proxy_name(&self, hit: &HostFaultContext) -> Result<String> {
        Ok(self.keys.port.or(hit.run.workload_port()).context("it has no port")?.to_string())
    }
}

#[async_trait(?Send)]
impl FaultApplier for MessageFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let layout = hit.run.layout();
        let mut peers = self.keys.peer_addresses(layout);
        // Among themselves, containers use the addresses of their own networks.
        for peer in layout.resolve(&self.keys.peers) {
            peers.extend(hit.run.external_addresses(peer).iter().map(ToString::to_string));
        }
        let rule = self.keys.rule(self.rule_name.clone(), peers);
        let engine = hit.run.proxies(hit.host)?;
        let proxy = self.proxy_name(hit)?;
        let added = engine.call(move |proxies| proxies.add_rule(&proxy, rule).and_then(|()| proxies.traffic(&proxy)));
        self.traffic_before = added.await?;
        Ok(String::new())
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::with_evidence("remove the proxy's rule"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let engine = hit.run.proxies(hit.host)?;
        let port = self.proxy_name(hit)?;
        let proxy = port.clone();
        let rule_name = self.rule_name.clone();
        let removed =
            engine.call(move |proxies| Ok((proxies.remove_rule(&proxy, &rule_name)?, proxies.traffic(&proxy)?)));
        let (ProxyRuleHitCounts { matched, hits, missed }, traffic) = removed.await?;

        let action = self.keys.action.unwrap_or_default().name();
        let messages = traffic.messages - self.traffic_before.messages;
        let mut evidence =
            format!("{action} hit {hits} of {matched} matching messages, among {messages} on port {port}");
        if missed > 0 {
            evidence += &format!("; it could not be done to {missed} more");
        }
        let unparsed_bytes = traffic.unparsed_bytes - self.traffic_before.unparsed_bytes;
        if unparsed_bytes > 0 {
            let warning = format!(
                "{unparsed_bytes} bytes were not understood and passed untouched \
                (TLS, replication or another protocol?)"
            );
            evidence += &format!("; {warning}");
            if hits > 0 {
                hit.run.recorder().note(format!("During a message fault on {}, {warning}.", hit.node_name()));
            }
        } else if traffic.connections == 0 {
            evidence += "; no other host has connected to that port";
        }
        ensure!(hits > 0, "{evidence}");
        Ok(evidence)
    }
}
