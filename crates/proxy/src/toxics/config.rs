//! The types of toxic, and their settings.

use anyhow::{Result, ensure};
use interceptor::{PeerFilter, ProxyStreamDirection};
use rng::{SeededRng, derive_seed};
use serde_json::{Map, Value, json};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use strum::{EnumString, IntoStaticStr};
use tls::{CertificateFault, TlsTerminationSettings};

/// The type of a toxic, such as added latency or a bandwidth limit.
#[derive(Clone, Copy, Debug, PartialEq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ToxicKind {
    Latency,
    Bandwidth,
    SlowClose,
    Timeout,
    ResetPeer,
    Slicer,
    LimitData,
    PacketLoss,
    ConnectTimeout,
    TlsExpired,
    TlsWrongName,
    TlsUnknownAuthority,
    TlsStall,
    Noop,
}

impl ToxicKind {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Returns the names of the toxic's attributes, in the order of their values in a [`ToxicConfig`].
    pub fn attribute_names(self) -> &'static [&'static str] {
        match self {
            Self::Latency => &["latency", "jitter"],
            Self::Bandwidth => &["rate"],
            Self::SlowClose | Self::TlsStall => &["delay"],
            Self::Timeout | Self::ResetPeer => &["timeout"],
            Self::Slicer => &["average_size", "size_variation", "delay"],
            Self::LimitData => &["bytes"],
            Self::PacketLoss => &["loss_rate", "correlation"],
            Self::ConnectTimeout | Self::TlsExpired | Self::TlsWrongName | Self::TlsUnknownAuthority | Self::Noop => {
                &[]
            }
        }
    }

    /// Returns whether the toxic's attributes are probabilities. Otherwise they are whole numbers.
    pub fn has_probabilities(self) -> bool {
        self == Self::PacketLoss
    }

    pub fn is_tcp_only(self) -> bool {
        matches!(self, Self::SlowClose | Self::ResetPeer | Self::Slicer | Self::ConnectTimeout)
    }

    /// Returns whether the toxic acts on a connection's bytes. Otherwise it acts on how the connection is made.
    pub fn acts_on_bytes(self) -> bool {
        self != Self::ConnectTimeout && !self.acts_on_handshake()
    }

    pub fn acts_on_handshake(self) -> bool {
        self == Self::TlsStall || self.certificate_fault().is_some()
    }

    /// Returns what is wrong with the certificate that this toxic shows to clients, if it shows one.
    pub fn certificate_fault(self) -> Option<CertificateFault> {
        match self {
            Self::TlsExpired => Some(CertificateFault::Expired),
            Self::TlsWrongName => Some(CertificateFault::WrongName),
            Self::TlsUnknownAuthority => Some(CertificateFault::UnknownAuthority),
            _ => None,
        }
    }

    /// Checks that a proxy with these TLS settings can have the toxic.
    pub fn validate_for_tls(self, settings: Option<&TlsTerminationSettings>) -> Result<()> {
        ensure!(
            settings.is_some() || !self.acts_on_handshake(),
            "{} needs a proxy that was made with tls",
            self.name()
        );
        ensure!(
            !matches!(self, Self::TlsExpired | Self::TlsWrongName)
                || settings.is_some_and(TlsTerminationSettings::can_issue),
            "this fault's certificate has to come from an authority that the clients trust; \
            give tls.issuer and tls.issuer_key, or leave out tls.certificate"
        );
        Ok(())
    }
}

/// The settings of one toxic, which is a fault on a proxy's connections that does not depend on their protocol.
#[derive(Clone)]
pub struct ToxicConfig {
    pub name: String,
    pub kind: ToxicKind,
    pub direction: ProxyStreamDirection,
    /// The direction as the client spelled it, which the API echoes back.
    pub stream: String,
    /// The probability that the toxic applies to a connection.
    pub toxicity: f64,
    pub peers: PeerFilter,
    /// The values of the attributes that are whole numbers, in the order of [`ToxicKind::attribute_names`].
    pub attribute_values: [i64; 3],
    /// The values of the attributes that are probabilities, in the same order.
    pub probabilities: [f64; 2],
    /// The number of handshakes that a toxic of TLS has hit. All copies of the toxic share it.
    pub hits: Arc<AtomicU64>,
}

/// What decides which toxics a connection gets.
#[derive(Clone, Copy)]
pub struct ToxicSelectionKey {
    /// The seed of the connection's proxy.
    pub seed: u64,
    /// The connection's number among those of its proxy.
    pub connection_number: u64,
    pub peer: IpAddr,
}

/// Formats a number as Go does, which prints a whole one without a decimal point.
fn go_number(number: f64) -> Value {
    if number.fract() == 0.0 { json!(number as i64) } else { json!(number) }
}

impl ToxicConfig {
    /// Creates a downstream toxic for all connections, whose attributes are all 0.
    pub fn new(name: String, kind: ToxicKind) -> Self {
        let direction = ProxyStreamDirection::Out;
        Self {
            name,
            kind,
            direction,
            stream: direction.stream_name().into(),
            toxicity: 1.0,
            peers: PeerFilter::default(),
            attribute_values: [0; 3],
            probabilities: [0.0; 2],
            hits: Arc::default(),
        }
    }

    /// If the toxic applies to a connection, returns the generator for its random choices there. The answer is drawn
    /// from the key and the toxic's name alone, so it never changes between calls.
    pub fn select(&self, key: ToxicSelectionKey) -> Option<SeededRng> {
        let mut rng = SeededRng::new(derive_seed(key.seed, &self.name), key.connection_number);
        (rng.next_f64() < self.toxicity && self.peers.includes(key.peer)).then_some(rng)
    }

    pub fn count_hit(&self) {
        self.hits.fetch_add(1, Ordering::Relaxed);
    }

    pub fn hit_count(&self) -> u64 {
        self.hits.load(Ordering::Relaxed)
    }

    pub fn to_json(&self) -> Value {
        let Self { name, kind, stream, .. } = self;
        let value = |index: usize| match kind.has_probabilities() {
            true => go_number(self.probabilities[index]),
            false => self.attribute_values[index].into(),
        };
        let names = kind.attribute_names().iter().enumerate();
        let attributes: Map<_, _> = names.map(|(index, name)| (name.to_string(), value(index))).collect();
        let toxicity = go_number(self.toxicity);
        let mut description = json!({ "attributes": attributes, "name": name, "type": kind.name(), "stream": stream, "toxicity": toxicity });
        if !self.peers.networks().is_empty() {
            description["peers"] = json!(self.peers.networks());
        }
        if kind.acts_on_handshake() {
            description["hits"] = self.hit_count().into();
        }
        description
    }
}
