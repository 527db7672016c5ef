//! The HTTP server and client behind the proxy's API, the control API, the web page and HTTP sensors.

#![forbid(unsafe_code)]

pub mod client;
mod server;

pub use server::{AuthToken, HttpRequest, HttpResponse, TEXT_PLAIN, serve, serve_with_filter};
