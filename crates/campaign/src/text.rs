//! Paths, arguments and variables, which need not be UTF-8.

use serde::{Deserialize, Serialize};
use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

/// Stored as a string where it is one, and as bytes otherwise.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Text(OsString);

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    Unicode(String),
    Bytes(Vec<u8>),
}

impl Text {
    pub fn new(text: impl Into<OsString>) -> Self {
        Self(text.into())
    }

    pub fn path(&self) -> &Path {
        Path::new(&self.0)
    }
}

impl Deref for Text {
    type Target = OsStr;

    fn deref(&self) -> &OsStr {
        &self.0
    }
}

impl From<Stored> for Text {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::Unicode(text) => Self(text.into()),
            Stored::Bytes(bytes) => Self(OsString::from_vec(bytes)),
        }
    }
}

impl From<Text> for Stored {
    fn from(text: Text) -> Self {
        text.0.into_string().map_or_else(|bytes| Self::Bytes(bytes.into_vec()), Self::Unicode)
    }
}
