//! The bodies of API requests, which are also the entries of the config file. As in Toxiproxy, whose JSON parser is
//! Go's, keys are case-insensitive and a null value counts as absent.

use super::warnings::RequestWarnings;
use crate::engine::{ProxyApiError, ProxySpec};
use crate::toxics::{ToxicConfig, ToxicKind};
use interceptor::{MessageRuleSpec, PeerFilter, ProxyProtocol, ProxyStreamDirection};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::Path;
use std::sync::Arc;
use tls::{CertificateAuthority, TlsTerminationContext, TlsTerminationKey, TlsTerminator};

const PROXY_FIELDS: [&str; 8] = ["name", "listen", "upstream", "enabled", "protocol", "tls", "toxics", "rules"];
const TOXIC_FIELDS: [&str; 6] = ["name", "type", "stream", "toxicity", "peers", "attributes"];
/// The fields that responses add to the settings, here or in Toxiproxy. Clients send them back, which is no mistake.
const OUTPUT_FIELDS: [&str; 5] = ["traffic", "tls_error", "hits", "warnings", "logger"];

/// The names that every certificate of the proxy has, since a client may come through a port that Docker forwards.
const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

/// Returns the error for JSON that does not describe a proxy, a toxic or a rule.
pub fn malformed(reason: impl fmt::Display) -> ProxyApiError {
    ProxyApiError::new(400, format!("bad request body: {reason}"))
}

/// Lowercases every key and removes every null field, at all depths.
fn normalize_json(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(normalize_json).collect(),
        Value::Object(fields) => {
            let given = fields.into_iter().filter(|(_, value)| !value.is_null());
            given.map(|(key, value)| (key.to_lowercase(), normalize_json(value))).collect()
        }
        other => other,
    }
}

/// Parses a JSON body as leniently as Toxiproxy does, and accepts a byte order mark.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> serde_json::Result<T> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    serde_json::from_value(normalize_json(serde_json::from_slice(body)?))
}

/// Parses the body of an API request.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ProxyApiError> {
    parse_json(body).map_err(malformed)
}

/// A proxy as it is described in an API request or in the config file.
#[derive(Deserialize)]
#[serde(expecting = "a proxy, such as {\"name\": \"db\", \"upstream\": \"localhost:5432\"}")]
pub struct ProxyDefinition {
    #[serde(default)]
    pub name: String,
    pub listen: Option<String>,
    pub upstream: Option<String>,
    pub enabled: Option<bool>,
    pub protocol: Option<ProxyProtocolSetting>,
    pub tls: Option<TlsTerminationKey>,
    #[serde(default)]
    pub toxics: Vec<Value>,
    #[serde(default)]
    pub rules: Vec<Value>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// A proxy that is to be created, with its faults.
pub struct NewProxy {
    pub spec: ProxySpec,
    /// Whether the proxy is to listen, if the request says.
    pub enabled: Option<bool>,
    pub toxics: Vec<ToxicConfig>,
    pub rules: Vec<MessageRuleSpec>,
}

/// The `protocol` key of a proxy, where `None` stands for plain TCP.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct ProxyProtocolSetting(pub Option<ProxyProtocol>);

impl TryFrom<String> for ProxyProtocolSetting {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        match &*name.to_lowercase() {
            "" | "tcp" => Ok(Self(None)),
            known => serde_json::from_value(known.into()).map(Self).map_err(|_| {
                format!("there is no protocol {name}; there are tcp, udp, http, grpc, redis, postgres, mysql and giop")
            }),
        }
    }
}

/// Resolves a proxy's `listen` setting. An empty one means a free loopback port, and `:PORT` means every interface, as
/// it does in Go.
fn resolve_listen_address(listen: &str) -> Result<SocketAddr, ProxyApiError> {
    let whole = match listen.trim() {
        "" => "127.0.0.1:0".into(),
        port if port.starts_with(':') => format!("0.0.0.0{port}"),
        other => other.to_owned(),
    };
    let first = whole.to_socket_addrs().ok().and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    first.ok_or(ProxyApiError::new(500, format!("listen {listen}: no such address; write one such as 127.0.0.1:26379")))
}

impl ProxyDefinition {
    /// Checks that a new proxy has a name and an upstream. `location` ends the error message, to say which of several
    /// proxies is meant.
    pub fn validate(&self, location: &str) -> Result<(), ProxyApiError> {
        let missing = |field| Err(ProxyApiError::new(400, format!("missing required field: {field}{location}")));
        match (&*self.name, self.upstream.as_deref()) {
            ("", _) => missing("name"),
            (_, None | Some("")) => missing("upstream"),
            _ => Ok(()),
        }
    }

    /// Warns about each field that a proxy does not have.
    pub fn check_fields(&self, name: &str, warnings: &mut RequestWarnings) -> Result<(), ProxyApiError> {
        let mut unknown = self.unknown.keys().filter(|key| !OUTPUT_FIELDS.contains(&key.as_str()));
        unknown.try_for_each(|key| warnings.add_unknown(&format!("the proxy {name:?}"), key, &PROXY_FIELDS))
    }

    /// Resolves the `listen` address, if one was given. This may block on DNS, so the engine's thread must not call it.
    pub fn listen_address(&self) -> Result<Option<SocketAddr>, ProxyApiError> {
        self.listen.as_deref().map(resolve_listen_address).transpose()
    }

    /// Builds the proxy with its faults. This may block too. Relative paths start at `directory`.
    pub fn to_new_proxy(
        &self,
        authority: &Arc<CertificateAuthority>,
        directory: &Path,
        warnings: &mut RequestWarnings,
    ) -> Result<NewProxy, ProxyApiError> {
        self.check_fields(&self.name, warnings)?;
        let to_toxic = |toxic: &Value| {
            let body = ToxicRequestBody::deserialize(toxic).map_err(malformed)?;
            body.apply_to(body.to_toxic()?, warnings)
        };
        let to_rule = |rule: &Value| MessageRuleSpec::deserialize(rule).map(with_default_name).map_err(malformed);
        let load = |settings| {
            let names = LOOPBACK_NAMES.map(String::from).into();
            let context =
                TlsTerminationContext { directory, own_authority: authority.clone(), names, is_transparent: false };
            TlsTerminator::load(settings, context).map(Arc::new).map_err(|error| ProxyApiError::new(400, error))
        };
        Ok(NewProxy {
            toxics: self.toxics.iter().map(to_toxic).collect::<Result<_, _>>()?,
            rules: self.rules.iter().map(to_rule).collect::<Result<_, _>>()?,
            enabled: self.enabled,
            spec: ProxySpec {
                name: self.name.clone(),
                listen: resolve_listen_address(self.listen.as_deref().unwrap_or_default())?,
                upstream: self.upstream.clone().unwrap_or_default(),
                protocol: self.protocol.and_then(|name| name.0),
                is_transparent: false,
                tls: self.tls.as_ref().and_then(TlsTerminationKey::settings).map(load).transpose()?,
                prints_tls_errors: true,
            },
        })
    }
}

/// A toxic as it is described in an API request or in the config file.
#[derive(Deserialize)]
#[serde(expecting = "a toxic, such as {\"type\": \"latency\", \"attributes\": {\"latency\": 100}}")]
pub struct ToxicRequestBody {
    #[serde(default)]
    name: String,
    #[serde(default, rename = "type")]
    kind: String,
    stream: Option<String>,
    toxicity: Option<f64>,
    peers: Option<Vec<String>>,
    #[serde(default)]
    attributes: Map<String, Value>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

impl ToxicRequestBody {
    /// Builds the toxic with default attributes and toxicity. [`Self::apply_to`] sets those afterwards, because
    /// Toxiproxy checks them last.
    pub fn to_toxic(&self) -> Result<ToxicConfig, ProxyApiError> {
        let stream = self.stream.clone().unwrap_or(ProxyStreamDirection::Out.stream_name().into());
        let direction = ProxyStreamDirection::BOTH
            .into_iter()
            .find(|direction| direction.stream_name().eq_ignore_ascii_case(&stream));
        let direction =
            direction.ok_or(ProxyApiError::new(400, "stream was invalid, can be either upstream or downstream"))?;
        let kind: ToxicKind = self.kind.parse().map_err(|_| ProxyApiError::new(400, "invalid toxic type"))?;
        let name = if self.name.is_empty() { format!("{}_{stream}", self.kind) } else { self.name.clone() };
        Ok(ToxicConfig { direction, stream, ..ToxicConfig::new(name, kind) })
    }

    /// Returns `toxic` with the attributes, the toxicity and the peers that this body gives.
    pub fn apply_to(
        &self,
        mut toxic: ToxicConfig,
        warnings: &mut RequestWarnings,
    ) -> Result<ToxicConfig, ProxyApiError> {
        let (owner, known) = (format!("the toxic {:?}", toxic.name), toxic.kind.attribute_names());
        for field in self.unknown.keys().filter(|key| !OUTPUT_FIELDS.contains(&key.as_str())) {
            warnings.add_unknown(&owner, field, &TOXIC_FIELDS)?;
        }
        let stream = self.stream.as_deref().unwrap_or_default();
        for (field, given, fixed) in [
            ("name", &*self.name, &*toxic.name),
            ("type", &self.kind, toxic.kind.name()),
            ("stream", stream, &toxic.stream),
        ] {
            if !given.is_empty() && !given.eq_ignore_ascii_case(fixed) {
                warnings
                    .add(format!("{owner} keeps its {field}; to change that, delete the toxic and add it again"))?;
            }
        }
        let mut read_probability = |name: &str, probability: f64| {
            if !(0.0..=1.0).contains(&probability) {
                warnings.add(format!(
                    "{owner} takes its {name} for {}, since that is from 0 to 1",
                    probability.clamp(0.0, 1.0)
                ))?;
            }
            Ok::<_, ProxyApiError>(probability)
        };
        toxic.toxicity = self.toxicity.map_or(Ok(toxic.toxicity), |given| read_probability("toxicity", given))?;
        for (index, name) in known.iter().enumerate() {
            let Some(value) = self.attributes.get(*name) else { continue };
            if toxic.kind.has_probabilities() {
                let given = value.as_f64().ok_or(malformed(format!("{name} must be a number from 0 to 1")))?;
                toxic.probabilities[index] = read_probability(name, given)?;
            } else {
                toxic.attribute_values[index] =
                    value.as_i64().ok_or(malformed(format!("{name} must be a whole number")))?;
            }
        }
        for name in self.attributes.keys().filter(|name| !known.contains(&name.as_str())) {
            warnings.add_unknown(&owner, name, known)?;
        }
        if let Some(peers) = &self.peers {
            toxic.peers = PeerFilter::parse(peers).map_err(malformed)?;
        }
        Ok(toxic)
    }
}

/// Names a rule after its action and direction if it has no name.
pub fn with_default_name(mut spec: MessageRuleSpec) -> MessageRuleSpec {
    if spec.name.is_empty() {
        spec.name =
            format!("{}_{}", spec.action.name(), if spec.direction == ProxyStreamDirection::In { "in" } else { "out" });
    }
    spec
}
