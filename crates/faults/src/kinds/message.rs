//! The `message` fault.

use crate::context::HostFaultContext;
use crate::effect::{FaultApplier, UndoPlan};
use crate::families::links::TargetTrafficDirection;
use crate::families::proxies;
use crate::hit::PlannedHostFault;
use crate::kind::{FaultConfigError, FaultKeyResult, FaultKindValidationContext, ServiceFaultBehavior, require};
use crate::requirements::{FaultRequirements, RequiredProxyEndpoint};
use anyhow::{Result, ensure};
use async_trait::async_trait;
use proxy::{
    MessageFaultAction, MessageMatchPatterns, MessageRuleSpec, ProxyProtocol, ProxyRuleHitCounts, ProxyStreamDirection,
    ProxyTrafficStats,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::{ConfigDuration, Fraction, ScalarValue, StringList};
use tls::TlsTerminationKey;

/// A fault that acts on single requests or replies, through a rule of the fault proxy in front of a node's port.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct MessageFault {
    /// The TCP port on which the target listens; the workload's by default.
    port: Option<u16>,
    /// The protocol on the port: http, grpc, redis, postgres, mysql or giop. On the workload's port, the default is the
    /// workload's protocol.
    #[schemars(with = "Option<String>", example = &"redis")]
    protocol: Option<ProxyProtocol>,
    /// Whether the proxy decrypts TLS: true, or a table of settings. On the workload's port, the default is whether the
    /// workload uses TLS.
    tls: Option<TlsTerminationKey>,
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

    fn endpoint(&self) -> RequiredProxyEndpoint<'_> {
        RequiredProxyEndpoint { port: self.port, protocol: self.protocol, tls: self.tls.as_ref(), needs_tls: false }
    }
}

impl ServiceFaultBehavior for MessageFault {
    fn requirements(&self) -> FaultRequirements<'_> {
        FaultRequirements { proxy: Some(self.endpoint()), ..FaultRequirements::default() }
    }

    fn validate(&self, validator: &FaultKindValidationContext) -> FaultKeyResult {
        validator.validate_peers(&self.peers)?;
        require(self.action.is_some(), "", "a message fault needs the key action, such as \"error\"")?;
        let has_one_direction = self.direction != Some(TargetTrafficDirection::Both);
        require(has_one_direction, "direction", "direction is \"in\" for requests or \"out\" for replies")?;
        let rule = self.rule(String::new(), Vec::new());
        proxies::validate(self.endpoint(), validator, |proxied, place| {
            let message = format!("{place} needs its protocol: http, grpc, redis, postgres, mysql or giop");
            let protocol = proxied.protocol.ok_or(FaultConfigError::new("port", message))?;
            rule.validate(protocol).map_err(|error| FaultConfigError::new("", error.to_string()))
        })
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

#[async_trait(?Send)]
impl FaultApplier for MessageFaultApplier {
    async fn apply(&mut self, hit: &HostFaultContext) -> Result<String> {
        let rule = self.keys.rule(self.rule_name.clone(), proxies::peer_addresses(&self.keys.peers, hit));
        let engine = hit.run.proxies(hit.host)?;
        let proxy = proxies::proxy_name(self.keys.port, hit)?;
        let added = engine.call(move |proxies| proxies.add_rule(&proxy, rule).and_then(|()| proxies.traffic(&proxy)));
        self.traffic_before = added.await?;
        Ok(String::new())
    }

    fn undo_plan(&self) -> Option<UndoPlan> {
        Some(UndoPlan::with_evidence("remove the proxy's rule"))
    }

    async fn undo(&mut self, hit: &HostFaultContext) -> Result<String> {
        let engine = hit.run.proxies(hit.host)?;
        let port = proxies::proxy_name(self.keys.port, hit)?;
        let proxy = port.clone();
        let rule_name = self.rule_name.clone();
        let removed = engine.call(move |proxies| {
            Ok((proxies.remove_rule(&proxy, &rule_name)?, proxies.traffic(&proxy)?, proxies.tls_error(&proxy)?))
        });
        let (ProxyRuleHitCounts { matched, hits, missed }, traffic, tls_error) = removed.await?;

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
                (TLS without tls = true, replication or another protocol?)"
            );
            evidence += &format!("; {warning}");
            if hits > 0 {
                hit.run.recorder().note(format!("During a message fault on {}, {warning}.", hit.node_name()));
            }
        } else if traffic.connections == 0 {
            evidence += "; no other host has connected to that port";
        }
        if let Some(error) = tls_error.filter(|_| hits == 0) {
            evidence += &format!("; {error}");
        }
        ensure!(hits > 0, "{evidence}");
        Ok(evidence)
    }
}
