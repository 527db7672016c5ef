//! Reads the files that a client's TLS settings name, and explains why a certificate was refused.

use crate::authority::CertificateAuthority;
use crate::pem::{PemFile, crypto_provider};
use crate::settings::TlsClientSettings;
use crate::verifier::PinningCertificateVerifier;
use anyhow::{Context, Result, anyhow, bail};
use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{AlertDescription, CertificateError, ClientConfig, RootCertStore};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

/// All that a client needs to make TLS connections.
pub struct TlsClient {
    pub config: Arc<ClientConfig>,
    /// The trusted certificates, or `None` if any certificate is accepted. This and `identity` are for libraries that
    /// build their own configuration.
    pub authorities: Option<Vec<CertificateDer<'static>>>,
    /// The client's certificate chain and its private key, both in PEM.
    pub identity: Option<[Vec<u8>; 2]>,
    /// The name that the user expects in the servers' certificates, if the settings give one.
    pub server_name: Option<String>,
}

/// What a client accepts besides what its settings say.
#[derive(Default)]
pub(crate) struct AdditionalTrust {
    /// Authorities, or certificates of servers.
    pub certificates: Vec<CertificateDer<'static>>,
    /// The names of a server that is reached by its address.
    pub names: Vec<ServerName<'static>>,
}

impl TlsClient {
    /// Reads the files of the settings. Their relative paths start at `directory`. The client also trusts the authority
    /// of the fault proxies, if there is one.
    pub fn load(
        settings: &TlsClientSettings,
        directory: &Path,
        proxies: Option<&CertificateAuthority>,
    ) -> Result<Self> {
        let certificates = proxies.map(|authority| authority.chain.clone()).unwrap_or_default();
        Self::load_table("tls", settings, directory, AdditionalTrust { certificates, names: Vec::new() })
    }

    /// Loads settings that error messages call `table`.
    pub(crate) fn load_table(
        table: &str,
        settings: &TlsClientSettings,
        directory: &Path,
        additional: AdditionalTrust,
    ) -> Result<Self> {
        let read = |key: &str, path| PemFile::read(format!("{table}.{key}"), &directory.join(path));
        let provider = crypto_provider();
        let mut pinned = additional.certificates;
        if let Some(path) = settings.authority.as_ref().filter(|_| settings.verify != Some(false)) {
            pinned.extend(read("authority", path)?.certificates()?);
        }
        let mut authorities = match (settings.verify, &settings.authority) {
            (Some(false), _) => None,
            (_, Some(_)) => Some(pinned.clone()),
            (_, None) => Some([pinned.clone(), rustls_native_certs::load_native_certs().certs].concat()),
        };
        let mut chain_verifier = None;
        if let Some(authorities) = &mut authorities {
            let mut roots = RootCertStore::empty();
            authorities.retain(|certificate| roots.add(certificate.clone()).is_ok());
            let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
            let message =
                format!("{table}: there is no usable authority to trust; name a PEM file in {table}.authority");
            chain_verifier = Some(verifier.map_err(|_| anyhow!(message))?);
        }
        let algorithms = provider.signature_verification_algorithms;
        let verifier = PinningCertificateVerifier { pinned, chain_verifier, other_names: additional.names, algorithms };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let (config, identity) = match (&settings.certificate, &settings.key) {
            (None, None) => (builder.with_no_client_auth(), None),
            (Some(chain), Some(key)) => {
                let (chain, key) = (read("certificate", chain)?, read("key", key)?);
                let config = builder.with_client_auth_cert(chain.certificates()?, key.private_key()?);
                let config = config.with_context(|| format!("{table}.certificate and {table}.key cannot be used"))?;
                (config, Some([chain.bytes, key.bytes]))
            }
            _ => bail!("{table}.certificate and {table}.key must be given together"),
        };
        let client = Self { config: config.into(), authorities, identity, server_name: settings.server_name.clone() };
        client.server_name_for("localhost").with_context(|| format!("{table}.server_name"))?;
        Ok(client)
    }

    /// The name that the certificate of this host must have.
    pub fn server_name_for(&self, host: &str) -> io::Result<ServerName<'static>> {
        let name = self.server_name.as_deref().unwrap_or(host);
        ServerName::try_from(name.to_owned()).map_err(|_| io::Error::other(format!("{name:?} is no name of a host")))
    }
}

/// A TLS handshake that failed because of the settings, so that trying again is of no use.
#[derive(Debug)]
pub struct TlsHandshakeRefusal(String);

impl fmt::Display for TlsHandshakeRefusal {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(output)
    }
}

impl Error for TlsHandshakeRefusal {}

/// Finds an error of a type among an error and its causes. An `io::Error` hides the error that it wraps from `source`.
fn find_cause<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    let cause = |error: &&'a (dyn Error + 'static)| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as &(dyn Error + 'static)),
        None => (*error).source(),
    };
    std::iter::successors(Some(error), cause).find_map(|error| error.downcast_ref())
}

/// Says how to mend the settings in `table`, if they are the cause of a client's error.
pub(crate) fn advice_for(error: &rustls::Error, table: &str) -> Option<String> {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    Some(match error {
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            format!("set {table}.server_name to one of the certificate's alternative names")
        }
        rustls::Error::InvalidCertificate(_) => {
            format!("name the PEM file of the server's authority in {table}.authority, or set {table}.verify = false")
        }
        rustls::Error::AlertReceived(AlertDescription::CertificateRequired) => {
            format!("give the client's certificate in {table}.certificate and {table}.key")
        }
        rustls::Error::InvalidMessage(_) => "does the server speak TLS on this port?".into(),
        _ => return None,
    })
}

impl TlsHandshakeRefusal {
    /// If a connection failed because of the TLS settings, returns an error that says how to mend them.
    pub fn explain(error: &(dyn Error + 'static)) -> Option<io::Error> {
        let cause: &rustls::Error = find_cause(error)?;
        Some(io::Error::other(Self(format!("TLS: {cause}; {}", advice_for(cause, "tls")?))))
    }

    /// Whether the error, or one of its causes, is such a refusal.
    pub fn is_cause_of(error: &(dyn Error + 'static)) -> bool {
        find_cause::<Self>(error).is_some()
    }
}
