//! Serialisation of paths, arguments and environment variables, which need not be UTF-8.

use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

/// An `OsString` that is serialised as a string if it is valid UTF-8, and as bytes otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "OsStringRepr", into = "OsStringRepr")]
pub struct SerializableOsString(OsString);

/// The serialised form of a [`SerializableOsString`].
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum OsStringRepr {
    Unicode(String),
    Bytes(Vec<u8>),
}

impl SerializableOsString {
    pub fn new(text: impl Into<OsString>) -> Self {
        Self(text.into())
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl Deref for SerializableOsString {
    type Target = OsStr;

    fn deref(&self) -> &OsStr {
        &self.0
    }
}

impl From<OsStringRepr> for SerializableOsString {
    fn from(stored: OsStringRepr) -> Self {
        match stored {
            OsStringRepr::Unicode(text) => Self(text.into()),
            OsStringRepr::Bytes(bytes) => Self(OsString::from_vec(bytes)),
        }
    }
}

impl From<SerializableOsString> for OsStringRepr {
    fn from(text: SerializableOsString) -> Self {
        text.0.into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Unicode)
    }
}
