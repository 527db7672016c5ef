//! The types of toxic, and their settings.

use interceptor::ProxyStreamDirection;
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

impl ToxicKind {
    const ALL: [Self; 8] = [
        Self::Latency,
        Self::Bandwidth,
        Self::SlowClose,
        Self::Timeout,
        Self::ResetPeer,
        Self::Slicer,
        Self::LimitData,
        Self::Noop,
    ];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Bandwidth => "bandwidth",
            Self::SlowClose => "slow_close",
            Self::Timeout => "timeout",
            Self::ResetPeer => "reset_peer",
            Self::Slicer => "slicer",
            Self::LimitData => "limit_data",
            Self::Noop => "noop",
        }
    }

    /// Returns the names of the toxic's attributes, in the order of [`ToxicConfig::attribute_values`].
    pub fn attribute_names(self) -> &'static [&'static str] {
        match self {
            Self::Latency => &["latency", "jitter"],
            Self::Bandwidth => &["rate"],
            Self::SlowClose => &["delay"],
            Self::Timeout | Self::ResetPeer => &["timeout"],
            Self::Slicer => &["average_size", "size_variation", "delay"],
            Self::LimitData => &["bytes"],
            Self::Noop => &[],
        }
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
    pub direction: ProxyStreamDirection,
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
