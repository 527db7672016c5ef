//! Keeps passwords and tokens out of what faultload stores and prints.
//!
//! [`KnownSecrets`] collects the secrets of a run from its variables, command line and files. The [`SecretRedactor`]
//! made from them replaces each in any text, also where it is cut off, escaped, or encoded as base64 or hexadecimal.
//! It replaces passwords in URLs, `Authorization` headers and well-known kinds of token without having been told them.
//!
//! Replacing a password such as "postgres" everywhere would garble names, and the gaps would give it away. How widely a
//! secret is replaced therefore depends on how likely it is to occur by chance.

#![forbid(unsafe_code)]

mod discovery;
mod escapes;
mod known;
mod names;
mod redactor;
mod search;
mod shapes;
#[cfg(test)]
mod tests;

pub use known::{KnownSecrets, is_secret};
pub use names::is_secret_name;
pub use redactor::{REDACTED, SecretRedactor};
