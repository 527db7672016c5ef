//! The error with which the engine refuses a request.

use std::fmt;

/// A refused request to the proxy, with the HTTP status that Toxiproxy gives in the same case.
#[derive(Debug)]
pub struct ProxyApiError {
    pub status: u16,
    pub text: String,
}

impl ProxyApiError {
    pub fn new(status: u16, text: impl fmt::Display) -> Self {
        Self { status, text: format!("{text:#}") }
    }
}

impl fmt::Display for ProxyApiError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(output)
    }
}

impl std::error::Error for ProxyApiError {}
