//! The certificate authorities that sign the certificates which the fault proxy makes.

use crate::pem::{PemFile, crypto_provider};
use anyhow::{Context, Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use std::ops::Range;
use time::{Duration, OffsetDateTime};

/// The days, counted from now, on which a generated authority is valid. They leave room for a node's skewed clock.
const AUTHORITY_DAYS: Range<i64> = -3650..3650;
/// The most bytes that X.509 allows in a common name.
const MAX_COMMON_NAME_BYTES: usize = 64;
const PEM_BYTES_PER_LINE: usize = 48;

/// An authority with its private key, which is never written anywhere.
pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    /// The authority's certificate, followed by those that have signed it.
    pub(crate) chain: Vec<CertificateDer<'static>>,
    /// The certificate in PEM format, if the authority was generated.
    pem: Option<String>,
}

fn parameters(common_name: &str, names: Vec<String>, days: Range<i64>) -> Result<CertificateParams> {
    let mut parameters = CertificateParams::new(names)?;
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, common_name);
    parameters.not_before = OffsetDateTime::now_utc() + Duration::days(days.start);
    parameters.not_after = OffsetDateTime::now_utc() + Duration::days(days.end);
    Ok(parameters)
}

impl CertificateAuthority {
    /// Makes a new root authority with this name and a random key.
    pub fn generate(name: &str) -> Result<Self> {
        let key = KeyPair::generate()?;
        let mut parameters = parameters(name, Vec::new(), AUTHORITY_DAYS)?;
        parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = parameters.self_signed(&key)?;
        Ok(Self { issuer: Issuer::new(parameters, key), pem: Some(certificate.pem()), chain: vec![certificate.into()] })
    }

    /// Takes an authority of the user's.
    pub(crate) fn from_files(certificate: &PemFile, key: &PemFile) -> Result<Self> {
        let (chain, key) = (certificate.certificates()?, key.private_key()?);
        CertifiedKey::from_der(chain.clone(), key.clone_key(), &crypto_provider())
            .context("tls.issuer and tls.issuer_key cannot be used")?;
        let key = KeyPair::try_from(&key).map_err(|_| {
            anyhow!("tls.issuer_key: convert it to PKCS #8, with: openssl pkcs8 -topk8 -nocrypt -in FILE")
        })?;
        let issuer = Issuer::from_ca_cert_der(&chain[0], key).context("tls.issuer cannot be used")?;
        Ok(Self { issuer, chain, pem: None })
    }

    /// Returns the certificate of a generated authority, which is what clients have to trust, in PEM format.
    pub fn certificate_pem(&self) -> &str {
        self.pem.as_deref().unwrap_or_default()
    }

    /// Returns this authority's certificate, followed by the machine's authorities and by those that the proxies trust,
    /// in PEM format. A client that trusts them all reaches the same servers as before, with or without a proxy.
    pub fn bundle_with<'a>(&self, trusted: impl Iterator<Item = &'a CertificateDer<'static>>) -> String {
        let mut others = rustls_native_certs::load_native_certs().certs;
        others.extend(trusted.cloned());
        others.sort_by(|one, other| one[..].cmp(other));
        others.dedup();
        let encode = |certificate: &CertificateDer| {
            let lines: String =
                certificate.chunks(PEM_BYTES_PER_LINE).map(|line| STANDARD.encode(line) + "\n").collect();
            format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
        };
        self.chain.iter().chain(&others).map(encode).collect()
    }

    /// Makes a server's certificate for these names and addresses, which is valid on `days`, counted from now.
    pub(crate) fn issue(&self, names: Vec<String>, days: Range<i64>) -> Result<CertifiedKey> {
        let key = KeyPair::generate()?;
        let common_name = names.iter().find(|name| name.len() <= MAX_COMMON_NAME_BYTES).cloned().unwrap_or_default();
        let mut parameters = parameters(&common_name, names, days)?;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.use_authority_key_identifier_extension = true;
        let mut chain = vec![parameters.signed_by(&key, &self.issuer)?.into()];
        // The user's authority may be an intermediate one, which clients do not have.
        if self.pem.is_none() {
            chain.extend(self.chain.iter().cloned());
        }
        Ok(CertifiedKey::from_der(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()), &crypto_provider())?)
    }
}
