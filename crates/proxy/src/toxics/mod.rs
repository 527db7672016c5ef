//! Toxiproxy's toxics, which work on a stream of bytes without understanding it.

mod chain;
mod stage;
#[cfg(test)]
mod tests;

pub use chain::{Chain, Item};

use crate::way::Way;
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Latency,
    Bandwidth,
    SlowClose,
    Timeout,
    ResetPeer,
    Slicer,
    LimitData,
    Noop,
}

/// Each with its name and those of its attributes, in the order of `Kind`.
const KINDS: [(Kind, &str, &[&str]); 8] = [
    (Kind::Latency, "latency", &["latency", "jitter"]),
    (Kind::Bandwidth, "bandwidth", &["rate"]),
    (Kind::SlowClose, "slow_close", &["delay"]),
    (Kind::Timeout, "timeout", &["timeout"]),
    (Kind::ResetPeer, "reset_peer", &["timeout"]),
    (Kind::Slicer, "slicer", &["average_size", "size_variation", "delay"]),
    (Kind::LimitData, "limit_data", &["bytes"]),
    (Kind::Noop, "noop", &[]),
];

impl Kind {
    pub fn named(name: &str) -> Option<Self> {
        KINDS.iter().find(|(_, known, _)| *known == name).map(|(kind, ..)| *kind)
    }

    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    pub fn attributes(self) -> &'static [&'static str] {
        KINDS[self as usize].2
    }

    pub fn needs_a_stream(self) -> bool {
        matches!(self, Self::SlowClose | Self::ResetPeer | Self::Slicer)
    }
}

#[derive(Clone)]
pub struct Toxic {
    pub name: String,
    pub kind: Kind,
    pub way: Way,
    /// The way, as it was spelt.
    pub stream: String,
    /// The share of connections that get it.
    pub toxicity: f64,
    /// In the order of the kind's attributes.
    pub values: [i64; 3],
}

impl Toxic {
    pub fn describe(&self) -> Value {
        let named = self.kind.attributes().iter().zip(self.values);
        let attributes: Map<_, _> = named.map(|(name, value)| (name.to_string(), value.into())).collect();
        // As Go prints it.
        let toxicity = if self.toxicity.fract() == 0.0 { json!(self.toxicity as i64) } else { json!(self.toxicity) };
        let Self { name, kind, stream, .. } = self;
        json!({ "attributes": attributes, "name": name, "type": kind.name(), "stream": stream, "toxicity": toxicity })
    }
}
