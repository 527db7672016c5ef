//! Reads the certificates and keys that settings name.

use anyhow::{Context, Result, anyhow, ensure};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

/// More than any bundle of authorities. It keeps a path such as `/dev/zero` from filling the memory.
const MAX_PEM_BYTES: u64 = 16 << 20;

pub fn crypto_provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, which a test's traffic does not need")]
    rustls::crypto::ring::default_provider().into()
}

/// A PEM file, with the setting that names it for the sake of error messages.
pub struct PemFile {
    setting: String,
    pub bytes: Vec<u8>,
}

impl PemFile {
    /// Reads a file, without the byte order mark that some editors put first.
    pub fn read(setting: String, path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_PEM_BYTES).read_to_end(&mut bytes));
        read.with_context(|| format!("{setting}: cannot read {}", path.display()))?;
        Ok(Self { setting, bytes: bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).into() })
    }

    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let certificates =
            CertificateDer::pem_slice_iter(&self.bytes).collect::<Result<Vec<_>, _>>().unwrap_or_default();
        ensure!(!certificates.is_empty(), "{}: the file has no certificate in PEM format", self.setting);
        Ok(certificates)
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(&self.bytes)
            .map_err(|_| anyhow!("{}: the file has no unencrypted private key in PEM format", self.setting))
    }
}
