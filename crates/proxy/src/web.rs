//! A small HTTP server for APIs that programs use and web pages must not.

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
use std::io;
use std::net::{IpAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

const LARGEST_BODY: usize = 4 << 20;
pub const TEXT: &str = "text/plain; charset=utf-8";

pub struct Request {
    pub method: String,
    /// The parts between the slashes, decoded.
    pub path: Vec<String>,
    pub bearer: Option<String>,
    pub body: Vec<u8>,
}

pub struct Response {
    pub status: u16,
    pub content_type: &'static str,
    pub body: String,
}

impl Response {
    pub fn json(status: u16, value: Value) -> Self {
        Self { status, content_type: "application/json", body: value.to_string() }
    }

    pub fn text(status: u16, body: impl Into<String>) -> Self {
        Self { status, content_type: TEXT, body: body.into() }
    }
}

/// A page can send requests to loopback, and can read the answers if its own name is made to resolve there.
fn objection(headers: &HeaderMap, own_name: Option<&str>) -> Option<&'static str> {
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

async fn receive(request: hyper::Request<Incoming>, own_name: Option<&str>) -> Result<Request, Response> {
    let (head, body) = request.into_parts();
    if let Some(objection) = objection(&head.headers, own_name) {
        return Err(Response::text(403, objection));
    }
    let body = Limited::new(body, LARGEST_BODY).collect().await;
    let body = body.map_err(|_| Response::text(413, "The body is cut short, or over 4 MiB\n"))?.to_bytes().into();
    let path = head.uri.path().split('/').skip(1).map(|part| percent_decode_str(part).decode_utf8_lossy().into());
    let bearer = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    Ok(Request { method: head.method.to_string(), path: path.collect(), bearer: bearer.map(Into::into), body })
}

fn reply(Response { status, content_type, body }: Response) -> hyper::http::Result<hyper::Response<Full<Bytes>>> {
    hyper::Response::builder().status(status).header(CONTENT_TYPE, content_type).body(body.into())
}

/// Answers for ever, in tasks of the current `LocalSet`. On loopback, the only host name that is taken besides
/// `localhost` is `name`.
pub async fn serve(
    listener: TcpListener,
    name: &str,
    answer: impl AsyncFn(Request) -> Response + 'static,
) -> io::Result<Infallible> {
    let name = listener.local_addr()?.ip().is_loopback().then(|| name.to_owned());
    listener.set_nonblocking(true)?;
    let (listener, shared) = (tokio::net::TcpListener::from_std(listener)?, Rc::new((name, answer)));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Most likely there is no descriptor to spare just now.
            tokio::time::sleep(Duration::from_millis(20)).await;
            continue;
        };
        let shared = shared.clone();
        tokio::task::spawn_local(async move {
            let (name, answer) = &*shared;
            let service = service_fn(async |request| match receive(request, name.as_deref()).await {
                Ok(request) => reply(answer(request).await),
                Err(refusal) => reply(refusal),
            });
            let mut server = http1::Builder::new();
            // Clients keep idle connections in pools, and not all of them try again if one has been closed.
            server.header_read_timeout(None).half_close(true).title_case_headers(true);
            server.serve_connection(TokioIo::new(stream), service).await
        });
    }
}
