//! An HTTP/1.1 client for requests that are encoded once and sent many times.

use crate::stream::{BufferedTcpStream, malformed_response};
use std::io;

const MAX_HEADERS: usize = 128;

/// The status, the media type and the body of an HTTP response that the workload received.
#[derive(Clone, PartialEq)]
pub struct ReceivedHttpResponse {
    pub status: u16,
    /// The `Content-Type` in lower case and without its parameters, or empty if there is none.
    pub media_type: String,
    pub body: Vec<u8>,
}

/// The name, in lower case, and the value of each header of a response.
pub type HttpHeaderList = Vec<(String, String)>;

/// How the end of an HTTP response's body is marked.
enum HttpBodyFraming {
    Length(usize),
    Chunks,
    UntilClose,
}

/// What the status line and the headers of an HTTP response say.
struct HttpResponseHead {
    status: u16,
    media_type: String,
    framing: HttpBodyFraming,
    /// The number of bytes up to the start of the body.
    length: usize,
    /// Whether the server will close the connection after this response.
    closes_connection: bool,
}

/// Whether the text can be a method or the name of a header.
pub fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Whether a header can be sent: it has a name of one word, and a value of one line.
pub fn is_valid_header(name: &str, value: &str) -> bool {
    is_token(name) && !value.chars().any(char::is_control)
}

/// Whether a method, in capitals, is one that HTTP defines as changing nothing.
pub fn is_safe_method(method: &str) -> bool {
    matches!(method, "GET" | "HEAD" | "OPTIONS" | "TRACE")
}

/// Encodes a request. It adds `Host`, unless `headers` has that, and `Content-Length` where one is needed.
pub fn build_request(method: &str, host: &str, path: &str, headers: &[(&str, &str)], body: Option<&str>) -> Vec<u8> {
    let mut request = format!("{method} {path} HTTP/1.1\r\n");
    if !headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("host")) {
        request += &format!("Host: {host}\r\n");
    }
    if body.is_some() || matches!(method, "POST" | "PUT" | "PATCH") {
        request += &format!("Content-Length: {}\r\n", body.map_or(0, str::len));
    }
    for (name, value) in headers {
        request += &format!("{name}: {value}\r\n");
    }
    (request + "\r\n" + body.unwrap_or_default()).into()
}

/// Parses the head of a response, and copies its headers to `list`. Returns `None` if it is not complete yet.
fn parse_head(bytes: &[u8], list: Option<&mut HttpHeaderList>) -> io::Result<Option<HttpResponseHead>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = response.parse(bytes).map_err(|_| malformed_response("HTTP"))? else {
        return Ok(None);
    };
    if let Some(list) = list {
        let copy = |header: &httparse::Header| {
            (header.name.to_ascii_lowercase(), String::from_utf8_lossy(header.value).into_owned())
        };
        *list = response.headers.iter().map(copy).collect();
    }
    let header = |name: &str| {
        response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
    };
    let has_token = |name, wanted: &str| {
        let mut tokens = header(name).unwrap_or_default().split(|&byte| byte == b',');
        tokens.any(|token| token.trim_ascii().eq_ignore_ascii_case(wanted.as_bytes()))
    };
    let status = response.code.unwrap_or_default();
    let framing = if matches!(status, ..200 | 204 | 304) {
        HttpBodyFraming::Length(0)
    } else if has_token("transfer-encoding", "chunked") {
        HttpBodyFraming::Chunks
    } else if let Some(digits) = header("content-length") {
        let body_length = str::from_utf8(digits).ok().and_then(|digits| digits.trim().parse().ok());
        HttpBodyFraming::Length(body_length.ok_or_else(|| malformed_response("HTTP"))?)
    } else {
        HttpBodyFraming::UntilClose
    };
    let is_http_1_0 = response.version == Some(0);
    let closes_connection = has_token("connection", "close") || (is_http_1_0 && !has_token("connection", "keep-alive"));
    let media_type = header("content-type").and_then(|value| value.split(|&byte| byte == b';').next());
    let media_type = String::from_utf8_lossy(media_type.unwrap_or_default().trim_ascii()).to_ascii_lowercase();
    Ok(Some(HttpResponseHead { status, media_type, framing, length, closes_connection }))
}

/// Reads the head of the final response, and skips interim ones such as 100 Continue.
async fn read_head(
    stream: &mut BufferedTcpStream,
    mut headers: Option<&mut HttpHeaderList>,
) -> io::Result<HttpResponseHead> {
    loop {
        let Some(head) = parse_head(stream.unread(), headers.as_deref_mut())? else {
            stream.fill().await?;
            continue;
        };
        stream.read_exact(head.length).await?;
        stream.is_closing = head.closes_connection;
        if head.status >= 200 {
            return Ok(head);
        }
    }
}

async fn read_chunked_body(stream: &mut BufferedTcpStream) -> io::Result<Vec<u8>> {
    let mut body = Vec::new();
    loop {
        let size_line = str::from_utf8(stream.read_line().await?).ok();
        let size = size_line.and_then(|line| usize::from_str_radix(line.split(';').next()?.trim(), 16).ok());
        let size = size.ok_or_else(|| malformed_response("HTTP"))?;
        if size == 0 {
            // Trailers follow the last chunk, up to an empty line.
            while !stream.read_line().await?.is_empty() {}
            return Ok(body);
        }
        body.extend(stream.read_exact(size).await?);
        stream.read_line().await?;
    }
}

/// Sends a request from [`build_request`] and reads the whole response.
pub async fn round_trip(stream: &mut BufferedTcpStream, request: &[u8]) -> io::Result<ReceivedHttpResponse> {
    round_trip_with_headers(stream, request, None).await
}

/// Like [`round_trip`], and copies the response's headers to `headers`.
pub async fn round_trip_with_headers(
    stream: &mut BufferedTcpStream,
    request: &[u8],
    headers: Option<&mut HttpHeaderList>,
) -> io::Result<ReceivedHttpResponse> {
    stream.send(request).await?;
    let head = read_head(stream, headers).await?;
    let body = match head.framing {
        _ if request.starts_with(b"HEAD ") => Vec::new(),
        HttpBodyFraming::Length(length) => stream.read_exact(length).await?.into(),
        HttpBodyFraming::Chunks => read_chunked_body(stream).await?,
        HttpBodyFraming::UntilClose => {
            while stream.try_fill().await? {}
            stream.is_closing = true;
            stream.unread().into()
        }
    };
    Ok(ReceivedHttpResponse { status: head.status, media_type: head.media_type, body })
}
