//! Access control for the web page.
//!
//! Listening on loopback is not enough: any page in the user's browser can send requests there, and so can any user of
//! the machine. A request therefore needs the access token, a loopback `Host` and no foreign `Origin`.

use hyper::header::{HOST, HeaderMap, ORIGIN};
use hyper::http::uri::Authority;
use web::{HttpAuthToken, HttpRequest};

/// The headers of every response. Addresses hold the access token, so browsers must not pass them on or cache them,
/// and no other site may frame or embed the pages.
pub const SECURITY_HEADERS: &[(&str, &str)] = &[
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
    ("content-security-policy", "frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

/// Returns why a request's `Host` or `Origin` header is refused, if it is. A foreign host name means DNS rebinding.
/// Any port is accepted, so that SSH tunnels work.
pub fn rejection_reason(headers: &HeaderMap) -> Option<&'static str> {
    let host = headers.get(HOST).map_or(&[][..], |host| host.as_bytes());
    let is_loopback = |host: Authority| {
        !host.as_str().contains('@')
            && ["127.0.0.1", "localhost", "[::1]"].iter().any(|name| host.host().eq_ignore_ascii_case(name))
    };
    if !Authority::try_from(host).is_ok_and(is_loopback) {
        Some("Host not allowed; use 127.0.0.1 or localhost\n")
    } else if headers.get_all(ORIGIN).iter().any(|origin| origin.as_bytes().strip_prefix(b"http://") != Some(host)) {
        Some("Requests from other pages are not allowed\n")
    } else {
        None
    }
}

/// Returns whether a request carries the access token. A GET may have it in the address, since a cookie would be sent
/// to every port of the machine. Other methods need it in a header, which no form and no link can set.
pub fn is_authorized(request: &HttpRequest, token: &HttpAuthToken) -> bool {
    let in_address = request.query_param("token").filter(|_| request.method == "GET");
    request.bearer.as_deref().or(in_address).is_some_and(|given| token.matches(given))
}
