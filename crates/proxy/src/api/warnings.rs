//! What the API says about the parts of a request that it does not act on.
//!
//! Toxiproxy drops such parts without a word, so its users' requests have them, and refusing them is not the default.

use crate::engine::ProxyApiError;
use serde_json::Value;
use std::io::Write;

/// Prints a warning on stderr. A failure to write is ignored, since a closed stderr is no reason to stop the proxy.
pub fn print_warning(text: &str) {
    let _ = writeln!(std::io::stderr(), "faultload: {text}");
}

/// The warnings about one request.
pub struct RequestWarnings {
    /// Whether a warning refuses the request.
    is_strict: bool,
    texts: Vec<String>,
}

impl RequestWarnings {
    pub fn new(is_strict: bool) -> Self {
        Self { is_strict, texts: Vec::new() }
    }

    /// Prints a warning and keeps it for the response, or in strict mode returns it as an error.
    pub fn add(&mut self, text: String) -> Result<(), ProxyApiError> {
        if self.is_strict {
            return Err(ProxyApiError::new(400, format!("{text} (refused because of --strict)")));
        }
        print_warning(&text);
        self.texts.push(text);
        Ok(())
    }

    /// Warns that `owner`, such as a toxic, ignores a field, and names the fields that it has.
    pub fn add_unknown(&mut self, owner: &str, field: &str, known: &[&str]) -> Result<(), ProxyApiError> {
        let known = if known.is_empty() { "none".into() } else { known.join(", ") };
        self.add(format!("{owner} ignores {field:?}; it has {known}"))
    }

    /// Adds the warnings to the JSON object of a response, if there are any.
    pub fn attach_to(&self, mut response: Value) -> Value {
        if !self.texts.is_empty() {
            response["warnings"] = self.texts.clone().into();
        }
        response
    }
}
