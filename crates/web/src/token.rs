//! The bearer token that protects an API.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};

/// A random 128-bit secret that HTTP clients must present to be served.
#[derive(Clone)]
pub struct HttpAuthToken(String);

impl HttpAuthToken {
    pub fn new() -> io::Result<Self> {
        let mut secret = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut secret)?;
        Ok(Self(format!("{:032x}", u128::from_ne_bytes(secret))))
    }

    /// Compares a presented token with this one in constant time, so that timing does not reveal where they differ.
    pub fn matches(&self, given: &str) -> bool {
        let differences = given.bytes().zip(self.0.bytes()).fold(0, |seen, (one, other)| seen | one ^ other);
        given.len() == self.0.len() && differences == 0
    }
}

impl fmt::Display for HttpAuthToken {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&self.0)
    }
}
