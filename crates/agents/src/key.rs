//! A run's secret, with which its messages are signed. It travels only by ssh.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Read;

/// The length of a signature.
pub const SIGNATURE_LEN: usize = 16;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct SigningKey([u8; 32]);

impl SigningKey {
    pub fn new() -> Result<Self> {
        let mut bytes = [0; 32];
        File::open("/dev/urandom")?.read_exact(&mut bytes)?;
        Ok(Self(bytes))
    }

    pub fn sign(&self, parts: &[&[u8]]) -> [u8; SIGNATURE_LEN] {
        let (mut hasher, mut signature) = (blake3::Hasher::new_keyed(&self.0), [0; SIGNATURE_LEN]);
        parts.iter().fold(&mut hasher, |hasher, part| hasher.update(part)).finalize_xof().fill(&mut signature);
        signature
    }

    /// What follows the signature, if that is of `context` and the rest. It takes the same time wherever one differs.
    pub fn verify<'a>(&self, context: &[u8], message: &'a [u8]) -> Option<&'a [u8]> {
        let (signature, rest) = message.split_first_chunk()?;
        (u128::from_ne_bytes(*signature) == u128::from_ne_bytes(self.sign(&[context, rest]))).then_some(rest)
    }

    /// Text that is the run's own, and tells nothing of the key.
    pub fn derive_token(&self, purpose: &str) -> String {
        format!("{:032x}", u128::from_le_bytes(self.sign(&[purpose.as_bytes()])))
    }
}
