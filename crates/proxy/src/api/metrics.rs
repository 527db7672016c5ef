//! Counters in Prometheus's text format. The two of bytes have Toxiproxy's names and labels.

use crate::engine::{Proxies, Traffic};
use crate::rules::Counts;
use crate::way::Way;
use std::fmt::Write;

/// A name, its help, and how to get its value.
type Counter<T> = (&'static str, &'static str, fn(T) -> u64);

const OF_BYTES: [Counter<(Traffic, Way)>; 2] = [
    ("received_bytes", "Bytes read.", |(traffic, way)| traffic.received[way]),
    ("sent_bytes", "Bytes written.", |(traffic, way)| traffic.sent[way]),
];

const OF_PROXIES: [Counter<Traffic>; 6] = [
    ("connections", "Clients accepted.", |it| it.connections),
    ("failed_dials", "Clients for which the upstream could not be reached.", |it| it.failed_dials),
    ("messages", "Requests and replies that were understood.", |it| it.messages),
    ("unparsed_connections", "Connections that stopped being understood.", |it| it.unparsed_connections),
    ("unparsed_bytes", "Bytes that passed without being understood.", |it| it.unparsed_bytes),
    ("lost_datagrams", "Datagrams that were lost though no fault asked for it.", |it| it.lost_datagrams),
];

const OF_RULES: [Counter<Counts>; 3] = [
    ("matched", "Messages that fitted the rule.", |it| it.matched),
    ("hits", "Messages to which the rule's action was done.", |it| it.hits),
    ("missed", "Messages that the rule chose and could not act on.", |it| it.missed),
];

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect::<Vec<_>>().join(",")
}

fn families<T: Copy>(prefix: &str, counters: &[Counter<T>], rows: &[(String, T)]) -> String {
    let mut text = String::new();
    for (name, help, value) in counters {
        let name = format!("{prefix}_{name}_total");
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} counter");
        text.extend(rows.iter().map(|(labels, row)| format!("{name}{{{labels}}} {}\n", value(*row))));
    }
    text
}

pub fn render(proxies: &Proxies) -> String {
    let (mut of_bytes, mut of_proxies, mut of_rules) = (Vec::new(), Vec::new(), Vec::new());
    for proxy in proxies.each() {
        let (name, listener) = (("proxy", &*proxy.spec.name), proxy.spec.listen.to_string());
        for way in Way::BOTH {
            let pairs =
                [("direction", way.stream()), ("listener", &listener), name, ("upstream", &proxy.spec.upstream)];
            of_bytes.push((labels(&pairs), (proxy.traffic, way)));
        }
        of_proxies.push((labels(&[name]), proxy.traffic));
        for rule in &proxy.rules {
            let pairs = [name, ("rule", &rule.spec.name), ("action", rule.spec.action.name())];
            of_rules.push((labels(&pairs), rule.counts.get()));
        }
    }
    families("toxiproxy_proxy", &OF_BYTES, &of_bytes)
        + &families("faultload_proxy", &OF_PROXIES, &of_proxies)
        + &families("faultload_rule", &OF_RULES, &of_rules)
}
