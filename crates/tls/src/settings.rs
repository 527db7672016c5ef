//! The key `tls`, which is a flag or a table.

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;

/// How a client checks the server, and proves who it is itself. A relative path starts at the experiment's directory.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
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

/// How the fault proxy ends its clients' TLS, and starts its own to the server. By default it makes its certificates
/// with an authority of its own. A relative path starts at the experiment's directory.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TlsTerminationSettings {
    /// A PEM file with the certificate chain that clients are shown, such as the server's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub certificate: Option<PathBuf>,
    /// A PEM file with the private key of `certificate`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<PathBuf>,
    /// A PEM file with an authority that the clients trust, which signs the certificates that the proxy makes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer: Option<PathBuf>,
    /// A PEM file with the private key of `issuer`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub issuer_key: Option<PathBuf>,
    /// More names and addresses for the certificates that the proxy makes, for clients that do not say which they want.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// How the proxy checks the server, or false if the server does not speak TLS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<TlsClientKey>,
}

impl TlsTerminationSettings {
    /// Whether clients have to trust the proxy's own authority.
    pub fn uses_own_authority(&self) -> bool {
        self.certificate.is_none() && self.issuer.is_none()
    }

    /// Whether an authority that the clients trust can sign certificates with other dates or names.
    pub fn can_issue(&self) -> bool {
        self.certificate.is_none() || self.issuer.is_some()
    }

    /// The settings of the connection to the server, or `None` if that has no TLS.
    pub fn upstream_settings(&self) -> Option<TlsClientSettings> {
        self.upstream.as_ref().map_or(Some(TlsClientSettings::default()), TlsKey::settings)
    }
}

/// Whether TLS is used: true, false, or a table of settings.
#[derive(Clone, PartialEq, Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "FlagOr{T}")]
pub enum TlsKey<T> {
    Flag(bool),
    Settings(T),
}

pub type TlsClientKey = TlsKey<TlsClientSettings>;
pub type TlsTerminationKey = TlsKey<TlsTerminationSettings>;

impl<T: Clone + Default> TlsKey<T> {
    /// The settings, or `None` if TLS is off.
    pub fn settings(&self) -> Option<T> {
        match self {
            Self::Flag(is_on) => is_on.then(T::default),
            Self::Settings(settings) => Some(settings.clone()),
        }
    }
}

/// Reads a [`TlsKey`]. A derived untagged enum would not say which key of the table is wrong.
struct TlsKeyVisitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for TlsKeyVisitor<T> {
    type Value = TlsKey<T>;

    fn expecting(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str("true, false or a table of TLS settings")
    }

    fn visit_bool<E: Error>(self, is_on: bool) -> Result<TlsKey<T>, E> {
        Ok(TlsKey::Flag(is_on))
    }

    /// A flag that comes from a variable is text.
    fn visit_str<E: Error>(self, text: &str) -> Result<TlsKey<T>, E> {
        text.parse().map(TlsKey::Flag).map_err(|_| E::invalid_value(Unexpected::Str(text), &self))
    }

    fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<TlsKey<T>, A::Error> {
        T::deserialize(MapAccessDeserializer::new(table)).map(TlsKey::Settings)
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TlsKey<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TlsKeyVisitor(PhantomData))
    }
}
