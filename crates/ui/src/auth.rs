//! Who gets in. Any page in the user's browser can send requests to loopback, and so can any user of the machine.

use hyper::header::{HOST, HeaderMap, ORIGIN};
use hyper::http::uri::Authority;
use web::{AuthToken, HttpRequest};

/// Addresses hold the token, so they must not be passed on or kept, and no other page may frame these.
pub const SECURITY_HEADERS: &[(&str, &str)] = &[
    ("referrer-policy", "same-origin"),
    ("cache-control", "no-store"),
    ("content-security-policy", "frame-ancestors 'none'"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
];

/// A foreign name in `Host` has been made to resolve to loopback. Any port will do, for the sake of SSH tunnels.
pub fn rejection_reason(headers: &HeaderMap) -> Option<&'static str> {
    let host = headers.get(HOST).map_or(&[][..], |host| host.as_bytes());
    let is_loopback = |host: Authority| {
        !host.as_str().contains('@')
            && ["127.0.0.1", "localhost", "[::1]"].iter().any(|own| host.host().eq_ignore_ascii_case(own))
    };
    if !Authority::try_from(host).is_ok_and(is_loopback) {
        Some("Host not allowed; use 127.0.0.1 or localhost\n")
    } else if headers.get_all(ORIGIN).iter().any(|origin| origin.as_bytes().strip_prefix(b"http://") != Some(host)) {
        Some("Requests from other pages are not allowed\n")
    } else {
        None
    }
}

/// A cookie would go to every port of the machine, so links carry the token. What changes anything needs it in a
/// header, which no form and no link can set.
pub fn is_authorized(request: &HttpRequest, token: &AuthToken) -> bool {
    let in_address = request.query_param("token").filter(|_| request.method == "GET");
    request.bearer.as_deref().or(in_address).is_some_and(|given| token.matches(given))
}
