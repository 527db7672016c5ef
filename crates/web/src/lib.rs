//! The HTTP server and client behind the proxy's API, the control API, the web page and HTTP sensors.

#![forbid(unsafe_code)]

pub mod client;
mod message;
mod server;
mod token;

pub use message::{HttpRequest, HttpResponse, TEXT_PLAIN};
pub use server::{serve, serve_with_filter};
pub use token::HttpAuthToken;
