//! A small HTTP/1.1 server. By default it serves APIs for programs, and refuses requests from web pages.

use crate::message::{HttpRequest, HttpResponse};
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, ORIGIN, USER_AGENT};
use hyper::http::uri::Authority;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, TcpListener};
use std::rc::Rc;
use std::time::Duration;

const MAX_BODY_BYTES: usize = 4 << 20;
/// How long the server waits after `accept` has failed.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(20);

/// Returns why a request is refused, if it seems to come from a browser or names a foreign host. A web page can send
/// requests to loopback, and with DNS rebinding it can read the answers too.
fn rejection_reason(headers: &HeaderMap, allowed_name: Option<&str>) -> Option<&'static str> {
    let is_allowed_host = |host: Authority| {
        let name = host.host().to_ascii_lowercase();
        name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
            || name == "localhost"
            || allowed_name.is_none_or(|allowed| name.eq_ignore_ascii_case(allowed))
    };
    if headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"Mozilla/")) {
        Some("User agent not allowed\n")
    } else if headers.contains_key(ORIGIN) || headers.contains_key("sec-fetch-site") {
        Some("Requests from web pages are not allowed\n")
    } else if headers.get(HOST).is_some_and(|host| !Authority::try_from(host.as_bytes()).is_ok_and(is_allowed_host)) {
        Some("Host not allowed; use localhost or an address\n")
    } else {
        None
    }
}

/// Reads and decodes a request. If the request is refused, the error is the response to send.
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

/// Serves an API for ever, in tasks of the current `LocalSet`, and refuses requests from web pages. A listener on
/// loopback accepts only an IP address, `localhost` or `name` in the `Host` header.
pub async fn serve(
    listener: TcpListener,
    name: &str,
    handler: impl AsyncFn(HttpRequest) -> HttpResponse + 'static,
) -> io::Result<Infallible> {
    let name = listener.local_addr()?.ip().is_loopback().then(|| name.to_owned());
    serve_with_filter(listener, move |headers| rejection_reason(headers, name.as_deref()), &[], handler).await
}

/// Serves requests for ever, in tasks of the current `LocalSet`. A request for which `filter` returns a reason is
/// refused with status 403. Every response gets the extra `headers`.
pub async fn serve_with_filter(
    listener: TcpListener,
    filter: impl Fn(&HeaderMap) -> Option<&'static str> + 'static,
    headers: &'static [(&str, &str)],
    handler: impl AsyncFn(HttpRequest) -> HttpResponse + 'static,
) -> io::Result<Infallible> {
    listener.set_nonblocking(true)?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    let shared = Rc::new((filter, handler));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // The likeliest cause is a shortage of file descriptors, which passes.
            tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let shared = shared.clone();
        tokio::task::spawn_local(async move {
            let (filter, handler) = &*shared;
            let service = service_fn(async |request| match read_request(request, filter).await {
                Ok(request) => build_response(handler(request).await, headers),
                Err(refusal) => build_response(refusal, headers),
            });
            let mut server = http1::Builder::new();
            // Clients keep idle connections in pools, and not all of them try again if one has been closed.
            server.header_read_timeout(None).half_close(true).title_case_headers(true);
            server.serve_connection(TokioIo::new(stream), service).await
        });
    }
}
