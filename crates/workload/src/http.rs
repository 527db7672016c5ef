//! `http`: each answer must have the status and the body that the node gave before any fault.

use super::stream::{BufferedTcpStream, malformed_response};
use super::{OperationResult, PermanentError, WorkloadDriver, WorkloadDriverConfig};
use crate::Workload;
use anyhow::{Result, bail, ensure};
use regex::bytes::Regex;
use results::service::OperationAction;
use spec::{KeyValidator, ValidationResult};
use std::borrow::Cow;
use std::cell::RefCell;
use std::io;
use std::time::Duration;

/// Between two looks at the fault-free answer, so that one which has the time of day in it differs.
const BASELINE_INTERVAL: Duration = Duration::from_millis(1010);

#[derive(Clone, PartialEq)]
pub struct HttpResponse {
    pub status: u16,
    pub body: Vec<u8>,
}

enum BodyFraming {
    Length(usize),
    Chunks,
    UntilClose,
}

pub fn build_request(method: &str, host: &str, path: &str, headers: &[(&str, &str)], body: Option<&str>) -> Vec<u8> {
    let has_host = headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("host"));
    let length =
        body.map(|body| body.len().to_string()).or(matches!(method, "POST" | "PUT" | "PATCH").then(|| "0".into()));
    let own = [("Host", Some(host).filter(|_| !has_host)), ("Content-Length", length.as_deref())];
    let all = own.into_iter().filter_map(|(name, value)| Some((name, value?))).chain(headers.iter().copied());
    let lines: String = all.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("{method} {path} HTTP/1.1\r\n{lines}\r\n{}", body.unwrap_or_default()).into()
}

/// The status, how the body ends, the length of the head, and whether the server will close. `None` if more is to come.
fn parse_head(bytes: &[u8]) -> io::Result<Option<(u16, BodyFraming, usize, bool)>> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = response.parse(bytes).map_err(|_| malformed_response("HTTP"))? else {
        return Ok(None);
    };
    let header = |name: &str| {
        response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name)).map(|header| header.value)
    };
    let says = |name, word: &str| {
        header(name).is_some_and(|value| {
            value.split(|&byte| byte == b',').any(|it| it.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
        })
    };
    let status = response.code.unwrap_or_default();
    let framing = match header("content-length") {
        _ if matches!(status, ..200 | 204 | 304) => BodyFraming::Length(0),
        _ if says("transfer-encoding", "chunked") => BodyFraming::Chunks,
        Some(digits) => BodyFraming::Length(
            str::from_utf8(digits)
                .ok()
                .and_then(|digits| digits.trim().parse().ok())
                .ok_or_else(|| malformed_response("HTTP"))?,
        ),
        None => BodyFraming::UntilClose,
    };
    Ok(Some((
        status,
        framing,
        length,
        says("connection", "close") || (response.version == Some(0) && !says("connection", "keep-alive")),
    )))
}

pub async fn round_trip(stream: &mut BufferedTcpStream, request: &[u8]) -> io::Result<HttpResponse> {
    stream.send(request).await?;
    let (status, framing) = loop {
        let Some((status, framing, length, is_closing)) =
            (if stream.unread().is_empty() { None } else { parse_head(stream.unread())? })
        else {
            stream.fill().await?;
            continue;
        };
        stream.read_exact(length).await?;
        stream.is_closing = is_closing;
        if status >= 200 {
            break (status, if request.starts_with(b"HEAD ") { BodyFraming::Length(0) } else { framing });
        }
    };
    let mut body = Vec::new();
    match framing {
        BodyFraming::Length(length) => body.extend(stream.read_exact(length).await?),
        BodyFraming::UntilClose => {
            while stream.try_fill().await? {}
            body.extend(stream.unread());
            stream.is_closing = true;
        }
        BodyFraming::Chunks => loop {
            let size = str::from_utf8(stream.read_line().await?)
                .ok()
                .and_then(|line| usize::from_str_radix(line.split(';').next()?.trim(), 16).ok());
            let size @ 1.. = size.ok_or_else(|| malformed_response("HTTP"))? else {
                while !stream.read_line().await?.is_empty() {}
                break;
            };
            body.extend(stream.read_exact(size).await?);
            stream.read_line().await?;
        },
    }
    Ok(HttpResponse { status, body })
}

/// What a node gave without a fault. The body is left out if it differed from one time to the next.
#[derive(Clone)]
struct BaselineResponse {
    status: u16,
    body: Option<Vec<u8>>,
}

pub struct HttpDriver {
    config: WorkloadDriverConfig,
    masks: Vec<Regex>,
    /// For each host, and each path.
    requests: Vec<Vec<Vec<u8>>>,
    expected: RefCell<Vec<Vec<Option<BaselineResponse>>>>,
}

impl HttpDriver {
    pub fn new(config: WorkloadDriverConfig) -> Result<Self> {
        let Workload { path, method, headers, body, mask, .. } = &config.workload;
        let paths = if path.is_empty() { &["/".to_owned()][..] } else { path };
        let (method, headers) = (
            method.as_deref().unwrap_or("GET").to_uppercase(),
            headers.iter().map(|(name, value)| (&**name, &**value)),
        );
        let headers: Vec<_> = headers.collect();
        let for_node = |node| {
            let host = format!("{}:{}", config.name(node), config.address(node).port());
            paths.iter().map(|path| build_request(&method, &host, path, &headers, body.as_deref())).collect()
        };
        let (requests, expected) = (
            (0..config.layout.hosts.len()).map(for_node).collect(),
            vec![vec![None; paths.len()]; config.layout.hosts.len()],
        );
        let masks = mask.iter().map(|mask| Regex::new(mask)).collect::<Result<_, _>>()?;
        Ok(Self { masks, requests, expected: expected.into(), config })
    }

    async fn get(&self, stream: &mut BufferedTcpStream, node: usize, path: usize) -> io::Result<HttpResponse> {
        let mut response = round_trip(stream, &self.requests[node][path]).await?;
        for mask in &self.masks {
            if let Cow::Owned(masked) = mask.replace_all(&response.body, b"") {
                response.body = masked;
            }
        }
        Ok(response)
    }

    /// A node that joins later has no fault-free answer. It must agree with the others if those agree with each other,
    /// and otherwise with its own first good answer.
    fn set_baseline_for_new_node(&self, node: usize, path: usize, first: &HttpResponse) {
        let mut expected = self.expected.borrow_mut();
        let known: Vec<_> = expected.iter().filter_map(|paths| paths[path].clone()).collect();
        let is_common = known.len() > 1 && known.iter().all(|other| other.body == known[0].body);
        expected[node][path] =
            known.first().filter(|model| is_common || model.status == first.status).map(|model| match is_common {
                true => model.clone(),
                false => {
                    BaselineResponse { status: model.status, body: model.body.as_ref().map(|_| first.body.clone()) }
                }
            });
    }
}

impl WorkloadDriver for HttpDriver {
    type Connection = BufferedTcpStream;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        BufferedTcpStream::connect(self.config.address(node)).await
    }

    fn is_usable(stream: &BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    async fn prepare(&self, stream: &mut BufferedTcpStream, node: usize) -> Result<Option<String>> {
        let (paths, mut note) = (self.requests[node].len(), None);
        let mut look = async || {
            let mut all = Vec::new();
            for path in 0..paths {
                if !stream.is_usable() {
                    *stream = self.connect(node).await?;
                }
                all.push(self.get(stream, node, path).await?);
            }
            Ok::<_, io::Error>(all)
        };
        let first = look().await?;
        if let Some(HttpResponse { status, body }) = first.iter().find(|response| response.status >= 500) {
            bail!("status {status}: {}", body[..body.len().min(100)].escape_ascii());
        }
        // Only a body with digits can hold the time.
        if first.iter().any(|response| response.body.windows(2).any(|pair| pair.iter().all(u8::is_ascii_digit))) {
            tokio::time::sleep(BASELINE_INTERVAL).await;
        }
        let (second, third) = (look().await?, look().await?);
        for (path, (first, (second, third))) in first.into_iter().zip(second.into_iter().zip(third)).enumerate() {
            let name = self.config.workload.path.get(path).map_or("/", String::as_str);
            ensure!(
                second.status == third.status && third.status < 500,
                "{name} gives status {} and then {}",
                second.status,
                third.status
            );
            let is_steady = first == second && second == third;
            let wanted = self.config.workload.status;
            ensure!(
                wanted.map_or(third.status < 400, |wanted| wanted == third.status),
                PermanentError(format!("{name} gives status {0}; if that is right, say status = {0}", third.status))
            );
            if !is_steady {
                note = Some(format!(
                    "The body of {name} differs from one request to the next, so only its status is checked; mask what varies."
                ));
            }
            self.expected.borrow_mut()[node][path] =
                Some(BaselineResponse { status: third.status, body: is_steady.then_some(third.body) });
        }
        Ok(note)
    }

    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        node: usize,
        action: OperationAction,
    ) -> io::Result<OperationResult> {
        let OperationAction::Request(number) = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let path = number as usize % self.requests[node].len();
        let response = match self.get(stream, node, path).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                stream.is_closing = true;
                return Ok(OperationResult::Wrong(error.to_string()));
            }
            response => response?,
        };
        if self.expected.borrow()[node][path].is_none() {
            self.set_baseline_for_new_node(node, path, &response);
        }
        Ok(match &self.expected.borrow()[node][path] {
            Some(BaselineResponse { status, body }) if *status == response.status => {
                match body.as_ref().filter(|body| **body != response.body) {
                    Some(body) => OperationResult::Wrong(format!(
                        "the body differs at byte {}",
                        body.iter().zip(&response.body).take_while(|(one, other)| one == other).count()
                    )),
                    None => OperationResult::Success,
                }
            }
            _ if response.status >= 400 => OperationResult::Rejected(format!("status {}", response.status)),
            _ => OperationResult::Wrong(format!("status {}", response.status)),
        })
    }

    async fn read_set(&self, _: &mut BufferedTcpStream) -> Result<Vec<i64>> {
        bail!("the http workload keeps no set")
    }
}

pub fn validate(validator: &KeyValidator, workload: &Workload) -> ValidationResult {
    let is_token =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    workload.path.iter().try_for_each(|path| validator.validate_request_path("workload/path", path))?;
    validator.require(
        workload.method.as_deref().is_none_or(is_token),
        "workload/method",
        "a method is one word, such as POST",
    )?;
    for (name, value) in &workload.headers {
        let is_valid = is_token(name) && !value.chars().any(char::is_control);
        validator.require(
            is_valid,
            &format!("workload/headers/{name}"),
            "a header has a name of one word, and a value of one line",
        )?;
    }
    workload.mask.iter().try_for_each(|mask| validator.validate_regex("workload/mask", Some(mask)))
}
