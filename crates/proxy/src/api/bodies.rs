//! The bodies of API requests, which are also the entries of the config file. As in Toxiproxy, whose JSON parser is
//! Go's, keys are case-insensitive and a null value counts as absent.

use crate::engine::{ProxyApiError, ProxySpec};
use crate::toxics::{ToxicConfig, ToxicKind};
use interceptor::{MessageRuleSpec, ProxyProtocol, ProxyStreamDirection};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};

/// The reason why the JSON of a proxy, toxic or rule is malformed.
#[derive(Debug)]
pub struct MalformedProxyApiBodyError(String);

impl MalformedProxyApiBodyError {
    fn new(reason: impl fmt::Display) -> Self {
        Self(reason.to_string())
    }
}

impl fmt::Display for MalformedProxyApiBodyError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(output)
    }
}

impl std::error::Error for MalformedProxyApiBodyError {}

impl From<MalformedProxyApiBodyError> for ProxyApiError {
    fn from(reason: MalformedProxyApiBodyError) -> Self {
        Self::new(400, format!("bad request body: {reason}"))
    }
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
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, MalformedProxyApiBodyError> {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let value = serde_json::from_slice(body).map_err(MalformedProxyApiBodyError::new)?;
    serde_json::from_value(normalize_json(value)).map_err(MalformedProxyApiBodyError::new)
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
    /// The proxy's toxics. Only the config file's are applied, since API clients send back the list they were given.
    #[serde(default)]
    pub toxics: Vec<Value>,
    #[serde(default)]
    pub rules: Vec<Value>,
    /// Keys that are not settings of a proxy. The config file's loader warns about them.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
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
                format!("there is no protocol {name}; there are tcp, udp, http, grpc, redis, postgres and giop")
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

    /// Validates an API request that creates a proxy. Such a request cannot include faults: toxics are ignored with a
    /// warning, and rules are refused.
    pub fn validate_create_request(&self, location: &str) -> Result<(), ProxyApiError> {
        self.validate(location)?;
        if !self.toxics.is_empty() {
            warn(&format!("the proxy {:?} is made without its toxics, as in Toxiproxy", self.name));
        }
        self.validate_no_rules()
    }

    pub fn validate_no_rules(&self) -> Result<(), ProxyApiError> {
        if self.rules.is_empty() {
            Ok(())
        } else {
            Err(MalformedProxyApiBodyError::new("add rules one by one, with POST /proxies/NAME/rules").into())
        }
    }

    /// Resolves the `listen` address, if one was given. This may block on DNS, so the engine's thread must not call it.
    pub fn listen_address(&self) -> Result<Option<SocketAddr>, ProxyApiError> {
        self.listen.as_deref().map(resolve_listen_address).transpose()
    }

    pub fn to_spec(&self) -> Result<ProxySpec, ProxyApiError> {
        Ok(ProxySpec {
            name: self.name.clone(),
            listen: resolve_listen_address(self.listen.as_deref().unwrap_or_default())?,
            upstream: self.upstream.clone().unwrap_or_default(),
            protocol: self.protocol.and_then(|name| name.0),
            is_transparent: false,
        })
    }
}

/// A toxic as it is described in an API request or in the config file.
#[derive(Deserialize)]
#[serde(expecting = "a toxic, such as {\"type\": \"latency\", \"attributes\": {\"latency\": 100}}")]
pub struct ToxicRequestBody {
    name: Option<String>,
    #[serde(default, rename = "type")]
    kind: String,
    stream: Option<String>,
    toxicity: Option<f64>,
    #[serde(default)]
    attributes: Map<String, Value>,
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
        let kind = ToxicKind::from_name(&self.kind).ok_or(ProxyApiError::new(400, "invalid toxic type"))?;
        let name = self.name.clone().filter(|name| !name.is_empty()).unwrap_or(format!("{}_{stream}", self.kind));
        Ok(ToxicConfig { name, kind, direction, stream, toxicity: 1.0, attribute_values: [0; 3] })
    }

    /// Returns `toxic` with the attributes and the toxicity that this body gives.
    pub fn apply_to(&self, mut toxic: ToxicConfig) -> Result<ToxicConfig, MalformedProxyApiBodyError> {
        let known = toxic.kind.attribute_names();
        for (name, value) in &self.attributes {
            match known.iter().position(|known| known == name) {
                Some(index) => {
                    toxic.attribute_values[index] = value
                        .as_i64()
                        .ok_or(MalformedProxyApiBodyError::new(format!("{name} must be a whole number")))?
                }
                // Toxiproxy accepts unknown attributes, so its users' tests may send them.
                None => warn(&format!("the toxic {:?} ignores {name:?}; it has {}", toxic.name, known.join(", "))),
            }
        }
        Ok(ToxicConfig { toxicity: self.toxicity.unwrap_or(toxic.toxicity), ..toxic })
    }
}

/// Prints a warning on stderr. A failure to write is ignored, since a closed stderr is no reason to stop the proxy.
pub fn warn(text: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "faultload: {text}");
}

/// Parses a rule, and names it after its action and direction if it has no name.
pub fn parse_rule(body: &[u8]) -> Result<MessageRuleSpec, MalformedProxyApiBodyError> {
    let mut spec: MessageRuleSpec = parse(body)?;
    if spec.name.is_empty() {
        spec.name =
            format!("{}_{}", spec.action.name(), if spec.direction == ProxyStreamDirection::In { "in" } else { "out" });
    }
    Ok(spec)
}
