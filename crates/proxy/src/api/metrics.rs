//! The counters behind `GET /metrics`, in Prometheus's text format. The two byte counters have Toxiproxy's names and
//! labels.

use crate::engine::ProxyRegistry;
use interceptor::{ProxyRuleHitCounts, ProxyStreamDirection, ProxyTrafficStats};
use std::fmt::Write;

/// A Prometheus counter: its name, its help text, and the function that reads its value from a `T`.
type PrometheusCounter<T> = (&'static str, &'static str, fn(T) -> u64);

const BYTE_COUNTERS: [PrometheusCounter<(ProxyTrafficStats, ProxyStreamDirection)>; 2] = [
    ("received_bytes", "Bytes read.", |(traffic, direction)| traffic.received[direction]),
    ("sent_bytes", "Bytes written.", |(traffic, direction)| traffic.sent[direction]),
];

const PROXY_COUNTERS: [PrometheusCounter<ProxyTrafficStats>; 8] = [
    ("connections", "Clients accepted.", |traffic| traffic.connections),
    ("failed_dials", "Clients for which the upstream could not be reached.", |traffic| traffic.failed_dials),
    ("messages", "Requests and replies that were understood.", |traffic| traffic.messages),
    ("unparsed_connections", "Connections that stopped being understood.", |traffic| traffic.unparsed_connections),
    ("unparsed_bytes", "Bytes that passed without being understood.", |traffic| traffic.unparsed_bytes),
    ("lost_datagrams", "Datagrams that were lost though no fault asked for it.", |traffic| traffic.lost_datagrams),
    ("tls_connections", "Clients whose TLS handshake was completed.", |traffic| traffic.tls_connections),
    ("tls_failures", "Connections that TLS ended though no fault asked for it.", |traffic| traffic.tls_failures),
];

const RULE_COUNTERS: [PrometheusCounter<ProxyRuleHitCounts>; 3] = [
    ("matched", "Messages that fitted the rule.", |counts| counts.matched),
    ("hits", "Messages to which the rule's action was done.", |counts| counts.hits),
    ("missed", "Messages that the rule chose and could not act on.", |counts| counts.missed),
];

fn format_labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect::<Vec<_>>().join(",")
}

/// Formats one metric family for each counter, with a sample for each row. A row is its formatted labels and its data.
fn format_families<T: Copy>(prefix: &str, counters: &[PrometheusCounter<T>], rows: &[(String, T)]) -> String {
    let mut text = String::new();
    for (name, help, value) in counters {
        let name = format!("{prefix}_{name}_total");
        // Writing to a `String` cannot fail.
        let _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} counter");
        text.extend(rows.iter().map(|(labels, row)| format!("{name}{{{labels}}} {}\n", value(*row))));
    }
    text
}

/// Formats the counters of every proxy and rule.
pub fn render(proxies: &ProxyRegistry) -> String {
    let mut byte_rows = Vec::new();
    let mut proxy_rows = Vec::new();
    let mut rule_rows = Vec::new();
    for proxy in proxies.iter() {
        let name = ("proxy", &*proxy.spec.name);
        let listener = proxy.spec.listen.to_string();
        for direction in ProxyStreamDirection::BOTH {
            let pairs = [
                ("direction", direction.stream_name()),
                ("listener", &listener),
                name,
                ("upstream", &proxy.spec.upstream),
            ];
            byte_rows.push((format_labels(&pairs), (proxy.traffic, direction)));
        }
        proxy_rows.push((format_labels(&[name]), proxy.traffic));
        for rule in &proxy.rules {
            let pairs = [name, ("rule", &rule.spec.name), ("action", rule.spec.action.name())];
            rule_rows.push((format_labels(&pairs), rule.counts.get()));
        }
    }
    format_families("toxiproxy_proxy", &BYTE_COUNTERS, &byte_rows)
        + &format_families("faultload_proxy", &PROXY_COUNTERS, &proxy_rows)
        + &format_families("faultload_rule", &RULE_COUNTERS, &rule_rows)
}
