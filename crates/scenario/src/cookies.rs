//! The cookies of one pass through a scenario, as in RFC 6265. A pass talks to one server, so domains are ignored.

use std::time::SystemTime;

#[derive(Clone)]
struct Cookie {
    name: String,
    value: String,
    path: String,
}

/// The cookies that a server has set, and has not removed since.
#[derive(Clone, Default)]
pub struct CookieJar(Vec<Cookie>);

fn without_query(target: &str) -> &str {
    target.split('?').next().unwrap_or(target)
}

/// Whether a cookie's `Expires` has passed. Servers write that date with spaces or with hyphens.
fn has_passed(date: &str) -> bool {
    let parsed = httpdate::parse_http_date(date).or_else(|_| httpdate::parse_http_date(&date.replace('-', " ")));
    parsed.is_ok_and(|time| time <= SystemTime::now())
}

impl CookieJar {
    /// Obeys a `Set-Cookie` header in the reply to a request for `target`.
    pub fn store(&mut self, header: &str, target: &str) {
        let mut pairs = header.split(';').map(|pair| pair.split_once('=').unwrap_or(("", pair)));
        let Some((name, value)) = pairs.next().filter(|_| !header.contains(char::is_control)) else { return };
        let attribute = |wanted: &str| {
            pairs.clone().rfind(|(name, _)| name.trim().eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim())
        };
        let directory = without_query(target).rsplit_once('/').map_or("", |(directory, _)| directory);
        let default_path = if directory.is_empty() { "/" } else { directory };
        let path = attribute("path").filter(|path| path.starts_with('/')).unwrap_or(default_path);
        let is_expired = match attribute("max-age").and_then(|seconds| seconds.parse::<i64>().ok()) {
            Some(seconds) => seconds <= 0,
            None => attribute("expires").is_some_and(has_passed),
        };
        let cookie = Cookie { name: name.trim().into(), value: value.trim().into(), path: path.into() };
        self.0.retain(|old| (&old.name, &old.path) != (&cookie.name, &cookie.path));
        if !is_expired && !cookie.name.is_empty() {
            self.0.push(cookie);
            self.0.sort_by_key(|cookie| std::cmp::Reverse(cookie.path.len()));
        }
    }

    /// The pairs of name and value for the `Cookie` header of a request for `target`.
    pub fn pairs_for(&self, target: &str) -> impl Iterator<Item = String> {
        let applies = |cookie: &&Cookie| {
            let rest = without_query(target).strip_prefix(&cookie.path);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/') || cookie.path.ends_with('/'))
        };
        self.0.iter().filter(applies).map(|cookie| format!("{}={}", cookie.name, cookie.value))
    }
}
