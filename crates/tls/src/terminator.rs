//! The configurations with which the fault proxy stands between a TLS client and its server.

use crate::authority::CertificateAuthority;
use crate::client::{AdditionalTrust, TlsClient, advice_for};
use crate::pem::{PemFile, crypto_provider};
use crate::settings::{TlsClientSettings, TlsTerminationSettings};
use anyhow::{Context, Result, bail};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConnection, ServerConfig};
use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

const UPSTREAM_TABLE: &str = "tls.upstream";
/// The days, counted from now, on which a certificate is valid. Some clients refuse one that is valid for longer.
const VALID_DAYS: Range<i64> = -365..365;
const EXPIRED_DAYS: Range<i64> = -365..-1;
/// The only name in a certificate for the wrong name. No host can have it.
const WRONG_NAME: &str = "wrong-name.faultload.invalid";
/// The most certificates that are kept. Clients choose the names, so there could be any number.
const MAX_CACHED_CERTIFICATES: usize = 1024;

/// What is wrong with a certificate that a client is shown on purpose. All else about it is right.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CertificateFault {
    Expired,
    WrongName,
    UnknownAuthority,
}

/// The surroundings of a proxy that ends TLS.
pub struct TlsTerminationContext<'a> {
    /// The directory at which relative paths start.
    pub directory: &'a Path,
    /// The authority that signs certificates unless the settings name another.
    pub own_authority: Arc<CertificateAuthority>,
    /// The names and addresses by which clients may know the proxy.
    pub names: Vec<String>,
    /// Whether clients take the proxy for the server itself, so that the server must have the name that they ask for.
    pub is_transparent: bool,
}

/// What decides the content of a certificate: the name that the client has asked for, and a fault.
type CertificateRequest = (String, Option<CertificateFault>);

/// All that a proxy needs to end its clients' TLS and to start its own to the server.
pub struct TlsTerminator {
    pub settings: TlsTerminationSettings,
    provider: Arc<CryptoProvider>,
    /// The user's certificate, if there is one.
    certificate: Option<Arc<CertifiedKey>>,
    issuer: Arc<CertificateAuthority>,
    names: Vec<String>,
    issued: Mutex<HashMap<CertificateRequest, Arc<CertifiedKey>>>,
    upstream: Option<TlsClient>,
    /// The clients, by address, for which the proxy connects to the server with other settings than `upstream`.
    upstream_by_client: HashMap<IpAddr, TlsClient>,
    is_transparent: bool,
}

impl PartialEq for TlsTerminator {
    fn eq(&self, other: &Self) -> bool {
        self.settings == other.settings
    }
}

/// Reads the files of two settings that belong together, such as a certificate and its key.
fn read_pair(directory: &Path, settings: [(&str, &Option<PathBuf>); 2]) -> Result<Option<[PemFile; 2]>> {
    let read = |key, path| PemFile::read(format!("tls.{key}"), &directory.join(path));
    match settings {
        [(first, Some(first_path)), (second, Some(second_path))] => {
            Ok(Some([read(first, first_path)?, read(second, second_path)?]))
        }
        [(_, None), (_, None)] => Ok(None),
        [(first, _), (second, _)] => bail!("tls.{first} and tls.{second} must be given together"),
    }
}

impl TlsTerminator {
    /// Reads the files of the settings.
    pub fn load(settings: TlsTerminationSettings, context: TlsTerminationContext) -> Result<Self> {
        let TlsTerminationContext { directory, own_authority, mut names, is_transparent } = context;
        let provider = crypto_provider();
        let certificate = match read_pair(directory, [("certificate", &settings.certificate), ("key", &settings.key)])?
        {
            Some([chain, key]) => {
                let pair = CertifiedKey::from_der(chain.certificates()?, key.private_key()?, &provider);
                Some(Arc::new(pair.context("tls.certificate and tls.key cannot be used")?))
            }
            None => None,
        };
        let issuer = match read_pair(directory, [("issuer", &settings.issuer), ("issuer_key", &settings.issuer_key)])? {
            Some([certificate, key]) => Arc::new(CertificateAuthority::from_files(&certificate, &key)?),
            None => own_authority,
        };
        let parse = |name: &String| ServerName::try_from(name.clone()).ok();
        if let Some(name) = settings.names.iter().find(|name| parse(name).is_none()) {
            bail!("tls.names: {name:?} is neither the name of a host nor an address");
        }
        names.retain(|name| parse(name).is_some());
        names.extend(settings.names.iter().cloned());
        let upstream = settings.upstream_settings();
        let mut terminator = Self {
            settings,
            provider,
            certificate,
            issuer,
            names,
            issued: Mutex::default(),
            upstream: None,
            upstream_by_client: HashMap::new(),
            is_transparent,
        };
        terminator.upstream = upstream.map(|upstream| terminator.load_upstream(&upstream, directory)).transpose()?;
        Ok(terminator)
    }

    fn load_upstream(&self, upstream: &TlsClientSettings, directory: &Path) -> Result<TlsClient> {
        let mut additional = AdditionalTrust::default();
        // The server is likely to have the proxy's certificate, or one from the same authority.
        if upstream.authority.is_none() {
            additional.certificates.extend(self.certificate.iter().map(|pair| pair.cert[0].clone()));
            additional.certificates.extend(self.issuer.chain.iter().cloned());
        }
        if self.is_transparent && upstream.server_name.is_none() {
            additional.names = self.names.iter().cloned().flat_map(ServerName::try_from).collect();
        }
        TlsClient::load_table(UPSTREAM_TABLE, upstream, directory, additional)
    }

    /// Makes the proxy connect to the server with these settings on behalf of one client.
    pub fn set_upstream_for(&mut self, client: IpAddr, upstream: &TlsClientSettings, directory: &Path) -> Result<()> {
        self.upstream_by_client.insert(client, self.load_upstream(upstream, directory)?);
        Ok(())
    }

    /// Whether the connection to the server has TLS too.
    pub fn has_upstream_tls(&self) -> bool {
        self.upstream.is_some()
    }

    /// The certificates by which the server is verified.
    pub fn upstream_authorities(&self) -> impl Iterator<Item = &CertificateDer<'static>> {
        self.upstream.iter().flat_map(|upstream| upstream.authorities.iter().flatten())
    }

    /// Begins the handshake with the server at `host`, unless that has no TLS. `wanted_name` and `protocols` are what the
    /// `client` has asked for by SNI and ALPN.
    pub fn connect(
        &self,
        host: &str,
        client: Option<IpAddr>,
        wanted_name: Option<&str>,
        protocols: Vec<Vec<u8>>,
    ) -> Result<Option<ClientConnection>> {
        let Some(upstream) = &self.upstream else { return Ok(None) };
        let upstream = client.and_then(|client| self.upstream_by_client.get(&client)).unwrap_or(upstream);
        let name = upstream.server_name_for(wanted_name.filter(|_| self.is_transparent).unwrap_or(host))?;
        Ok(Some(ClientConnection::new_with_alpn(upstream.config.clone(), name, protocols)?))
    }

    /// Returns the configuration for a client that knows the proxy as `name`, and agrees to an application `protocol`.
    pub fn server_config(
        &self,
        name: String,
        protocol: Option<Vec<u8>>,
        fault: Option<CertificateFault>,
    ) -> Result<ServerConfig> {
        let certificate = SingleCertAndKey::from(self.certificate_for((name, fault))?);
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(certificate));
        config.alpn_protocols = protocol.into_iter().collect();
        // A client that resumed a session would see no certificate, and so no fault in one.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    fn certificate_for(&self, request: CertificateRequest) -> Result<Arc<CertifiedKey>> {
        let (name, fault) = &request;
        let mut issued = self.issued.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(certificate) = self.certificate.as_ref().filter(|_| fault.is_none()).or(issued.get(&request)) {
            return Ok(certificate.clone());
        }
        let names = std::iter::once(name).chain(self.names.iter().filter(|other| *other != name)).cloned().collect();
        let certificate = Arc::new(match fault {
            None => self.issuer.issue(names, VALID_DAYS),
            Some(CertificateFault::Expired) => self.issuer.issue(names, EXPIRED_DAYS),
            Some(CertificateFault::WrongName) => self.issuer.issue(vec![WRONG_NAME.into()], VALID_DAYS),
            Some(CertificateFault::UnknownAuthority) => {
                CertificateAuthority::generate("faultload unknown authority")?.issue(names, VALID_DAYS)
            }
        }?);
        if issued.len() >= MAX_CACHED_CERTIFICATES {
            issued.clear();
        }
        issued.insert(request, certificate.clone());
        Ok(certificate)
    }

    /// Describes an error of TLS with the server, and how to mend the settings if they are its cause.
    pub fn explain_upstream_error(error: &rustls::Error) -> String {
        let advice = advice_for(error, UPSTREAM_TABLE).map(|advice| format!("; {advice}")).unwrap_or_default();
        format!("TLS with the server failed: {error}{advice}")
    }

    /// Describes an error of TLS with a client.
    pub fn explain_client_error(&self, error: &rustls::Error) -> String {
        let trusted =
            if self.settings.uses_own_authority() { "the proxy's authority" } else { "the proxy's certificate" };
        format!("TLS with a client failed: {error}; does the client trust {trusted}?")
    }
}
