//! A small HTTP server, by default for APIs that programs use and web pages must not.

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, ORIGIN, USER_AGENT};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use serde_json::Value;
use std::convert::Infallible;
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

const MAX_BODY_BYTES: usize = 4 << 20;
pub const TEXT_PLAIN: &str = "text/plain; charset=utf-8";

pub struct HttpRequest {
    pub method: String,
    /// The parts between the slashes, decoded.
    pub path: Vec<String>,
    /// The names and values after the question mark, decoded.
    pub query: Vec<(String, String)>,
    pub bearer: Option<String>,
    pub body: Vec<u8>,
}

impl HttpRequest {
    pub fn query_param(&self, name: &str) -> Option<&str> {
        self.query.iter().find(|(known, _)| known == name).map(|(_, value)| &**value)
    }
}

/// A secret that a client has to show.
#[derive(Clone)]
pub struct AuthToken(String);

impl AuthToken {
    pub fn new() -> io::Result<Self> {
        let mut secret = [0; 16];
        File::open("/dev/urandom")?.read_exact(&mut secret)?;
        Ok(Self(format!("{:032x}", u128::from_ne_bytes(secret))))
    }

    /// In a time that does not tell where they differ.
    pub fn matches(&self, given: &str) -> bool {
        let differences = given.bytes().zip(self.0.bytes()).fold(0, |seen, (one, other)| seen | one ^ other);
        given.len() == self.0.len() && differences == 0
    }
}

impl fmt::Display for AuthToken {
    fn fmt(&self, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&self.0)
    }
}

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

/// A page can send requests to loopback, and can read the answers if its own name is made to resolve there.
fn rejection_reason(headers: &HeaderMap, own_name: Option<&str>) -> Option<&'static str> {
    let is_own = |host: Authority| {
        let name = host.host().to_ascii_lowercase();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name == "localhost"
            || own_name.is_none_or(|own| name.eq_ignore_ascii_case(own))
    };
    if headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/")) {
        Some("User agent not allowed\n")
    } else if headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site") {
        Some("Requests from web pages are not allowed\n")
    } else if headers.get(HOST).is_some_and(|host| !Authority::try_from(host.as_bytes()).is_ok_and(is_own)) {
        Some("Host not allowed; use localhost or an address\n")
    } else {
        None
    }
}

async fn read_request(
    request: hyper::Request<Incoming>,
    filter: impl Fn(&HeaderMap) -> Option<&'static str>,
) -> Result<HttpRequest, HttpResponse> {
    let (head, body) = request.into_parts();
    if let Some(reason) = filter(&head.headers) {
        return Err(HttpResponse::text(403, reason));
    }
    let body = Limited::new(body, MAX_BODY_BYTES).collect().await;
    let body = body.map_err(|_| HttpResponse::text(413, "The body is cut short, or over 4 MiB\n"))?.to_bytes().into();
    let path = head.uri.path().split('/').skip(1).map(|part| percent_decode_str(part).decode_utf8_lossy().into());
    let bearer = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let decoded = |text: &str| percent_decode_str(&text.replace('+', " ")).decode_utf8_lossy().into_owned();
    let pairs = head.uri.query().unwrap_or_default().split('&').filter_map(|pair| pair.split_once('='));
    let query = pairs.map(|(name, value)| (decoded(name), decoded(value))).collect();
    Ok(HttpRequest {
        method: head.method.to_string(),
        path: path.collect(),
        query,
        bearer: bearer.map(Into::into),
        body,
    })
}

fn build_response(
    HttpResponse { status, content_type, body }: HttpResponse,
    headers: &[(&str, &str)],
) -> hyper::http::Result<hyper::Response<Full<Bytes>>> {
    let head = hyper::Response::builder().status(status).header(CONTENT_TYPE, content_type);
    headers.iter().fold(head, |head, &(name, value)| head.header(name, value)).body(body.into())
}

/// Answers for ever, in tasks of the current `LocalSet`. On loopback, the only host name that is taken besides
/// `localhost` is `name`.
pub async fn serve(
    listener: TcpListener,
    name: &str,
    handler: impl AsyncFn(HttpRequest) -> HttpResponse + 'static,
) -> io::Result<Infallible> {
    let name = listener.local_addr()?.ip().is_loopback().then(|| name.to_owned());
    serve_with_filter(listener, move |headers| rejection_reason(headers, name.as_deref()), &[], handler).await
}

/// The same, but it is `gate` that gives the reason to refuse a request. Every answer gets the `headers`.
pub async fn serve_with_filter(
    listener: TcpListener,
    filter: impl Fn(&HeaderMap) -> Option<&'static str> + 'static,
    headers: &'static [(&str, &str)],
    handler: impl AsyncFn(HttpRequest) -> HttpResponse + 'static,
) -> io::Result<Infallible> {
    listener.set_nonblocking(true)?;
    let (listener, shared) = (tokio::net::TcpListener::from_std(listener)?, Rc::new((filter, handler)));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely there is no descriptor to spare just now.
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let shared = shared.clone();
        tokio::task::spawn_local(async move {
            let (filter, handler) = &*shared;
            let service = service_fn(async |request| match read_request(request, filter).await {
                Ok(request) => build_response(handler(request).await, headers),
                Err(api_error) => build_response(api_error, headers),
            });
            let mut server = http1::Builder::new();
            // Clients keep idle connections in pools, and not all of them try again if one has been closed.
            server.header_read_timeout(None).half_close(true).title_case_headers(true);
            server.serve_connection(TokioIo::new(stream), service).await
        });
    }
}
