//! The secret with which a run's messages are signed. It travels only through ssh.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::Read;

/// The length of a signature in bytes.
pub const SIGNATURE_LEN: usize = 16;

/// The random key that authenticates one run's messages between machines, with keyed BLAKE3.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AgentMessageAuthKey([u8; 32]);

impl AgentMessageAuthKey {
    pub fn new() -> Result<Self> {
        let mut bytes = [0; 32];
        File::open("/dev/urandom")?.read_exact(&mut bytes)?;
        Ok(Self(bytes))
    }

    /// Signs the concatenation of `parts`.
    pub fn sign(&self, parts: &[&[u8]]) -> [u8; SIGNATURE_LEN] {
        let mut hasher = blake3::Hasher::new_keyed(&self.0);
        for part in parts {
            hasher.update(part);
        }
        let mut signature = [0; SIGNATURE_LEN];
        hasher.finalize_xof().fill(&mut signature);
        signature
    }

    /// Returns the payload of a message that starts with a valid signature of `context` and that payload. The
    /// comparison takes constant time.
    pub fn verify<'a>(&self, context: &[u8], message: &'a [u8]) -> Option<&'a [u8]> {
        let (signature, rest) = message.split_first_chunk()?;
        (u128::from_ne_bytes(*signature) == u128::from_ne_bytes(self.sign(&[context, rest]))).then_some(rest)
    }

    /// Derives a string that is unique to the run and to `purpose`, and that reveals nothing about the key.
    pub fn derive_token(&self, purpose: &str) -> String {
        format!("{:032x}", u128::from_le_bytes(self.sign(&[purpose.as_bytes()])))
    }
}
