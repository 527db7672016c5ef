//! Reads the files that a client's TLS settings name, and explains why a certificate was refused.

use crate::settings::TlsClientSettings;
use crate::verifier::PinningCertificateVerifier;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::client::WebPkiServerVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs, io};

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

/// Reads a PEM file, without the byte order mark that some editors put first. `key` is the setting that names it.
fn read_pem(key: &str, path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).with_context(|| format!("tls.{key}: cannot read {}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into())
}

fn parse_certificates(key: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().unwrap_or_default();
    ensure!(!certificates.is_empty(), "tls.{key}: the file has no certificate in PEM format");
    Ok(certificates)
}

impl TlsClient {
    /// Reads the files of the settings. Their relative paths start at `directory`.
    pub fn load(settings: &TlsClientSettings, directory: &Path) -> Result<Self> {
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, which a test's traffic does not need")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        let mut authorities = match (settings.verify, &settings.authority) {
            (Some(false), _) => None,
            (_, Some(path)) => Some(parse_certificates("authority", &read_pem("authority", &directory.join(path))?)?),
            (_, None) => Some(rustls_native_certs::load_native_certs().certs),
        };
        let mut chain_verifier = None;
        if let Some(authorities) = &mut authorities {
            authorities.retain(|certificate| roots.add(certificate.clone()).is_ok());
            let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
            let message = "tls: there is no usable authority to trust; name a PEM file in tls.authority";
            chain_verifier = Some(verifier.map_err(|_| anyhow!(message))?);
        }
        let verifier = PinningCertificateVerifier {
            pinned: settings.authority.as_ref().and(authorities.clone()).unwrap_or_default(),
            chain_verifier,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let (config, identity) = match (&settings.certificate, &settings.key) {
            (None, None) => (builder.with_no_client_auth(), None),
            (Some(chain), Some(key)) => {
                let chain = read_pem("certificate", &directory.join(chain))?;
                let key = read_pem("key", &directory.join(key))?;
                let parsed_key = PrivateKeyDer::from_pem_slice(&key)
                    .map_err(|_| anyhow!("tls.key: the file has no unencrypted private key in PEM format"))?;
                let config = builder.with_client_auth_cert(parse_certificates("certificate", &chain)?, parsed_key);
                (config.context("tls.certificate and tls.key cannot be used")?, Some([chain, key]))
            }
            _ => bail!("tls.certificate and tls.key must be given together"),
        };
        let client = Self { config: config.into(), authorities, identity, server_name: settings.server_name.clone() };
        client.server_name_for("localhost").context("tls.server_name")?;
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

impl TlsHandshakeRefusal {
    /// If a connection failed because of the TLS settings, returns an error that says how to mend them.
    pub fn explain(error: &(dyn Error + 'static)) -> Option<io::Error> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let cause: &rustls::Error = find_cause(error)?;
        let advice = match cause {
            rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
                "set tls.server_name to one of the certificate's alternative names"
            }
            rustls::Error::InvalidCertificate(_) => {
                "name the PEM file of the server's authority in tls.authority, or set tls.verify = false"
            }
            rustls::Error::InvalidMessage(_) => "does the server speak TLS on this port?",
            _ => return None,
        };
        Some(io::Error::other(Self(format!("TLS: {cause}; {advice}"))))
    }

    /// Whether the error, or one of its causes, is such a refusal.
    pub fn is_cause_of(error: &(dyn Error + 'static)) -> bool {
        find_cause::<Self>(error).is_some()
    }
}
