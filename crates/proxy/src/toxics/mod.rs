//! Toxiproxy's toxics: faults that act on a stream of bytes without parsing it.

mod chain;
mod stage;
#[cfg(test)]
mod tests;

pub use chain::{ByteStreamEvent, ToxicChain};

use crate::direction::StreamDirection;
use serde_json::{Map, Value, json};

/// The type of a Toxiproxy toxic, such as added latency or a bandwidth limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToxicKind {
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
const KINDS: [(ToxicKind, &str, &[&str]); 8] = [
    (ToxicKind::Latency, "latency", &["latency", "jitter"]),
    (ToxicKind::Bandwidth, "bandwidth", &["rate"]),
    (ToxicKind::SlowClose, "slow_close", &["delay"]),
    (ToxicKind::Timeout, "timeout", &["timeout"]),
    (ToxicKind::ResetPeer, "reset_peer", &["timeout"]),
    (ToxicKind::Slicer, "slicer", &["average_size", "size_variation", "delay"]),
    (ToxicKind::LimitData, "limit_data", &["bytes"]),
    (ToxicKind::Noop, "noop", &[]),
];

impl ToxicKind {
    pub fn from_name(name: &str) -> Option<Self> {
        KINDS.iter().find(|(_, known, _)| *known == name).map(|(kind, ..)| *kind)
    }

    pub fn name(self) -> &'static str {
        KINDS[self as usize].1
    }

    pub fn attribute_names(self) -> &'static [&'static str] {
        KINDS[self as usize].2
    }

    pub fn is_tcp_only(self) -> bool {
        matches!(self, Self::SlowClose | Self::ResetPeer | Self::Slicer)
    }
}

/// The settings of one toxic, which is a Toxiproxy fault on a proxy's byte streams.
#[derive(Clone)]
pub struct ToxicConfig {
    pub name: String,
    pub kind: ToxicKind,
    pub direction: StreamDirection,
    /// The direction as the client spelled it, which the API echoes back.
    pub stream: String,
    /// The probability that the toxic applies to a connection.
    pub toxicity: f64,
    /// The values of the toxic's attributes, in the order of [`ToxicKind::attribute_names`].
    pub attribute_values: [i64; 3],
}

impl ToxicConfig {
    pub fn to_json(&self) -> Value {
        let named = self.kind.attribute_names().iter().zip(self.attribute_values);
        let attributes: Map<_, _> = named.map(|(name, value)| (name.to_string(), value.into())).collect();
        // Go prints a whole number without a decimal point.
        let toxicity = if self.toxicity.fract() == 0.0 { json!(self.toxicity as i64) } else { json!(self.toxicity) };
        let Self { name, kind, stream, .. } = self;
        json!({ "attributes": attributes, "name": name, "type": kind.name(), "stream": stream, "toxicity": toxicity })
    }
}
