//! The key `tls`, which is a flag or a table.

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use std::fmt;
use std::path::PathBuf;

/// How a client checks the server, and proves who it is itself. A relative path starts at the experiment's directory.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsClientSettings {
    /// A PEM file with the authorities to trust, or with the server's own certificate. The default is the machine's
    /// authorities.
    pub authority: Option<PathBuf>,
    /// The name that the server's certificate must have. The default is the node's name.
    pub server_name: Option<String>,
    /// If false, any certificate is accepted. The default is true.
    pub verify: Option<bool>,
    /// A PEM file with the client's certificate chain, if the server asks for one.
    pub certificate: Option<PathBuf>,
    /// A PEM file with the private key of `certificate`.
    pub key: Option<PathBuf>,
}

/// Whether a client uses TLS: true, false, or a table of settings.
#[derive(Clone, Serialize, JsonSchema)]
#[serde(untagged)]
pub enum TlsClientKey {
    Flag(bool),
    Settings(TlsClientSettings),
}

impl TlsClientKey {
    /// The settings, or `None` if TLS is off.
    pub fn settings(&self) -> Option<TlsClientSettings> {
        match self {
            Self::Flag(is_on) => is_on.then(TlsClientSettings::default),
            Self::Settings(settings) => Some(settings.clone()),
        }
    }
}

/// Reads a [`TlsClientKey`]. A derived untagged enum would not say which key of the table is wrong.
struct TlsClientKeyVisitor;

impl<'de> Visitor<'de> for TlsClientKeyVisitor {
    type Value = TlsClientKey;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("true, false or a table such as { authority = \"ca.pem\" }")
    }

    fn visit_bool<E: Error>(self, is_on: bool) -> Result<TlsClientKey, E> {
        Ok(TlsClientKey::Flag(is_on))
    }

    /// A flag that comes from a variable is text.
    fn visit_str<E: Error>(self, text: &str) -> Result<TlsClientKey, E> {
        text.parse().map(TlsClientKey::Flag).map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<TlsClientKey, A::Error> {
        TlsClientSettings::deserialize(MapAccessDeserializer::new(table)).map(TlsClientKey::Settings)
    }
}

impl<'de> Deserialize<'de> for TlsClientKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TlsClientKeyVisitor)
    }
}
