//! Decides whether a client accepts a server's certificate.

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{DigitallySignedStruct, Error, SignatureScheme};
use std::sync::Arc;

/// Accepts a certificate that an authority has signed for the server's name, or one that the user has given itself.
///
/// The second is needed because `openssl req -x509` marks a self-signed certificate as an authority's, and the usual
/// verification never lets a server use such a certificate.
#[derive(Debug)]
pub struct PinningCertificateVerifier {
    pub pinned: Vec<CertificateDer<'static>>,
    /// The usual verification, or `None` if any certificate is accepted.
    pub chain_verifier: Option<Arc<WebPkiServerVerifier>>,
    /// The names that the certificate of a server which is reached by its address may have in place of that address.
    pub other_names: Vec<ServerName<'static>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for PinningCertificateVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match &self.chain_verifier {
            Some(verifier) if !self.pinned.iter().any(|pinned| pinned[..] == certificate[..]) => {
                let verify = |name| verifier.verify_server_cert(certificate, intermediates, name, ocsp_response, now);
                let mut other_names = self.other_names.iter().filter(|_| matches!(name, ServerName::IpAddress(_)));
                verify(name).or_else(|error| other_names.find_map(|other| verify(other).ok()).ok_or(error))
            }
            _ => Ok(ServerCertVerified::assertion()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
