//! The error with which the engine refuses a request.

use std::fmt;

const BAD_BODY_PREFIX: &str = "bad request body: ";

/// A refused request to the proxy, with the HTTP status that Toxiproxy gives in the same case.
#[derive(Debug)]
pub struct HttpApiError {
    pub status: u16,
    pub text: String,
    /// The offset in `text` at which the reason starts, after any prefix that applies only to HTTP requests.
    reason_start: usize,
}

impl HttpApiError {
    pub fn new(status: u16, text: impl fmt::Display) -> Self {
        Self { status, text: format!("{text:#}"), reason_start: 0 }
    }

    pub(crate) fn bad_request_body(reason: impl fmt::Display) -> Self {
        Self { status: 400, text: format!("{BAD_BODY_PREFIX}{reason}"), reason_start: BAD_BODY_PREFIX.len() }
    }

    /// Returns the message without any mention of a request body, for errors in the config file.
    pub(crate) fn reason(&self) -> &str {
        &self.text[self.reason_start..]
    }
}

impl fmt::Display for HttpApiError {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        self.text.fmt(output)
    }
}

impl std::error::Error for HttpApiError {}
