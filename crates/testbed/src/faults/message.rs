//! `message`: a rule of the proxy that stands in front of a node's port.

use super::{Hit, Step, reach};
use crate::director::Stage;
use crate::file::fault::{Direction, Fault, Kind};
use crate::file::types::{Experiment, WorkloadKind};
use crate::file::{Checker, HOW_TO_PREPARE, Verdict};
use crate::layout::Layout;
use anyhow::{Context, Result, ensure};
use dice::Dice;
use proxy::{Counts, Protocol, RuleSpec, Traffic, Way};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[rustfmt::skip]
pub const KEYS: [&str; 13] = [
    "port", "protocol", "action", "match", "direction", "peers", "nth", "first", "share", "delay", "code", "text", "close",
];

/// The protocol of each port that has a proxy, by host.
pub type Ports = BTreeMap<usize, BTreeMap<u16, Protocol>>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Interception {
    /// The workload's by default.
    port: Option<u16>,
    rule: RuleSpec,
}

fn of_workload(experiment: &Experiment) -> Option<(u16, Protocol)> {
    let workload = experiment.workload.as_ref()?;
    let protocol = match workload.kind {
        WorkloadKind::Http | WorkloadKind::Etcd => Protocol::Http,
        WorkloadKind::Redis => Protocol::Redis,
        WorkloadKind::Postgres => Protocol::Postgres,
        _ => return None,
    };
    Some((workload.port(), protocol))
}

fn port_of(fault: &Fault, experiment: &Experiment) -> Option<u16> {
    fault.port.or(of_workload(experiment).map(|(port, _)| port))
}

/// Those that the file's faults could hit, and for faults from outside the workload's.
pub fn fronted_ports(experiment: &Experiment, layout: &Layout) -> Ports {
    let (mut ports, usual) = (Ports::new(), of_workload(experiment));
    let mut add = |hosts: Vec<usize>, (port, protocol)| {
        for host in hosts {
            ports.entry(host).or_default().entry(port).or_insert(protocol);
        }
    };
    for fault in experiment.faults.iter().filter(|fault| fault.kind == Kind::Message && !fault.is_from_outside) {
        let port = port_of(fault, experiment);
        let protocol = fault.protocol.or(usual.filter(|usual| Some(usual.0) == port).map(|usual| usual.1));
        port.zip(protocol).into_iter().for_each(|port| add(reach(fault, layout), port));
    }
    if let Some((workload, usual)) = experiment.workload.as_ref().zip(usual).filter(|_| experiment.is_controlled) {
        add(layout.named(&workload.target), usual);
    }
    ports
}

fn rule_of(fault: &Fault, layout: &Layout) -> RuleSpec {
    RuleSpec {
        name: String::new(),
        action: fault.action.unwrap_or_default(),
        direction: if fault.direction == Direction::Out { Way::Out } else { Way::In },
        matching: fault.matching.clone(),
        peers: layout.named(&fault.peers).into_iter().map(|host| layout.hosts[host].address.to_string()).collect(),
        nth: fault.nth,
        first: fault.first,
        share: fault.share.map(|share| share.0),
        delay: fault.delay.map(|delay| delay.0),
        code: fault.code.as_ref().map(ToString::to_string),
        text: fault.text.clone(),
        close: fault.close,
    }
}

pub fn check(checker: &Checker, table: &str, fault: &Fault) -> Verdict {
    let (key, Checker { experiment, layout, .. }) = (|rest: &str| format!("{table}/{rest}"), checker);
    checker.require(fault.action.is_some(), table, "a message fault needs the key action, such as \"error\"")?;
    let is_both = fault.direction == Direction::Both && checker.has_key(table, "direction");
    checker.require(!is_both, &key("direction"), "direction is \"in\" for requests or \"out\" for replies")?;
    let message = "messages are struck on TCP ports; for datagrams use loss, delay and the other faults of links";
    checker.require(fault.protocol != Some(Protocol::Datagram), &key("protocol"), message)?;
    let port = port_of(fault, experiment).unwrap_or(0);
    checker.require(port != 0, &key("port"), "a message fault needs the port on which its target listens")?;
    let ports = fronted_ports(experiment, layout);
    for host in reach(fault, layout) {
        let Some(name) = layout.nodes().get(host).map(|place| &place.name) else { continue };
        let Some(&protocol) = ports.get(&host).and_then(|ports| ports.get(&port)) else {
            let fix = match fault.is_from_outside {
                true => format!("has no proxy; {HOW_TO_PREPARE}"),
                false => "needs its protocol: http, grpc, redis, postgres or giop".into(),
            };
            return checker.require(false, &key("port"), format!("port {port} of {name} {fix}"));
        };
        let message = format!("port {port} of {name} is taken to speak {} already", protocol.name());
        checker.require(fault.protocol.is_none_or(|given| given == protocol), &key("protocol"), message)?;
        rule_of(fault, layout).check(protocol).or_else(|error| checker.require(false, table, error.to_string()))?;
    }
    Ok(())
}

pub fn plan(fault: &Fault, targets: &[usize], layout: &Layout, dice: &mut Dice) -> Vec<Hit> {
    let hit = |&host: &usize| {
        // The proxy draws a rule's choices from its name.
        let rule = RuleSpec { name: dice.below(u64::MAX).to_string(), ..rule_of(fault, layout) };
        let interception = Box::new(Interception { port: fault.port, rule });
        Hit { host, apply: Step::Intercept(interception.clone()), undo: Some(Step::StopIntercepting(interception)) }
    };
    targets.iter().map(hit).collect()
}

impl Interception {
    fn port(&self, stage: &Stage) -> Result<String> {
        let usual = of_workload(&stage.variant.experiment).map(|(port, _)| port);
        Ok(self.port.or(usual).context("it has no port")?.to_string())
    }

    /// Gives the proxy's traffic so far.
    pub async fn begin(mut self, stage: &Stage, host: usize) -> Result<Traffic> {
        // Among themselves, containers go by their own addresses.
        let is_peer = |&other: &usize| self.rule.peers.contains(&stage.variant.layout.hosts[other].address.to_string());
        let own =
            (0..stage.nodes.len()).filter(is_peer).flat_map(|other| stage.nodes[other].addresses.borrow().clone());
        let own: Vec<_> = own.map(|address| address.addr().to_string()).collect();
        self.rule.peers.extend(own);
        let (engine, port) = (stage.fronts.engine(host)?, self.port(stage)?);
        Ok(engine.call(move |proxies| proxies.add_rule(&port, self.rule).and_then(|()| proxies.traffic(&port))).await?)
    }

    /// Gives the evidence, or fails if there is none.
    pub async fn end(self, stage: &Stage, host: usize, before: Traffic) -> Result<String> {
        let (engine, port) = (stage.fronts.engine(host)?, self.port(stage)?);
        let (own, action) = (port.clone(), self.rule.action.name());
        let remove =
            engine.call(move |proxies| Ok((proxies.remove_rule(&own, &self.rule.name)?, proxies.traffic(&own)?)));
        let (Counts { matched, hits, missed }, after) = remove.await?;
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
                stage.recorder.note(format!("During a message fault on {}, {unseen}.", stage.nodes[host].name));
            }
        } else if after.connections == 0 {
            evidence += "; no other host has connected to that port";
        }
        ensure!(hits > 0, "{evidence}");
        Ok(evidence)
    }
}
