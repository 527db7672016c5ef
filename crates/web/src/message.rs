//! The requests that the HTTP server passes to its handler, and the responses that the handler returns.

use serde_json::Value;

pub const TEXT_PLAIN: &str = "text/plain; charset=utf-8";

/// An HTTP request that has been read in full and decoded.
pub struct HttpRequest {
    pub method: String,
    /// The percent-decoded segments of the path.
    pub path: Vec<String>,
    /// The decoded names and values of the query string, in order.
    pub query: Vec<(String, String)>,
    /// The token from an `Authorization: Bearer` header.
    pub bearer: Option<String>,
    pub body: Vec<u8>,
}

impl HttpRequest {
    /// Returns the value of the first query parameter with this name.
    pub fn query_param(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }
}

/// An HTTP response with a text body.
pub struct HttpResponse {
    pub status: u16,
    pub content_type: &'static str,
    pub body: String,
}

impl HttpResponse {
    pub fn json(status: u16, value: Value) -> Self {
        Self { status, content_type: "application/json", body: value.to_string() }
    }

    pub fn text(status: u16, body: impl Into<String>) -> Self {
        Self { status, content_type: TEXT_PLAIN, body: body.into() }
    }
}
