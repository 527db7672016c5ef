//! `http`: each answer must have the status and the body that the node gave before any fault.

use super::wire::{Wire, garbled};
use super::{Driver, Hopeless, Reply, Setting};
use crate::file::types::Workload;
use crate::file::{Checker, Verdict};
use anyhow::{Result, bail, ensure};
use regex::bytes::Regex;
use results::service::Action;
use std::borrow::Cow;
use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

/// Between two looks at the fault-free answer, so that one which has the time of day in it differs.
const A_SECOND: Duration = Duration::from_millis(1010);

#[derive(Clone, PartialEq)]
pub struct Response {
    pub status: u16,
    pub body: Vec<u8>,
}

enum Framing {
    Length(usize),
    Chunks,
    UntilClose,
}

pub fn request(method: &str, host: &str, path: &str, headers: &[(&str, &str)], body: Option<&str>) -> Vec<u8> {
    let has_host = headers.iter().any(|(name, _)| name.eq_ignore_ascii_case("host"));
    let length =
        body.map(|body| body.len().to_string()).or(matches!(method, "POST" | "PUT" | "PATCH").then(|| "0".into()));
    let own = [("Host", Some(host).filter(|_| !has_host)), ("Content-Length", length.as_deref())];
    let all = own.into_iter().filter_map(|(name, value)| Some((name, value?))).chain(headers.iter().copied());
    let lines: String = all.map(|(name, value)| format!("{name}: {value}\r\n")).collect();
    format!("{method} {path} HTTP/1.1\r\n{lines}\r\n{}", body.unwrap_or_default()).into()
}

/// The status, how the body ends, the length of the head, and whether the server will close. `None` if more is to come.
fn head(bytes: &[u8]) -> io::Result<Option<(u16, Framing, usize, bool)>> {
    let mut headers = [httparse::EMPTY_HEADER; 128];
    let mut response = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(length) = response.parse(bytes).map_err(|_| garbled("HTTP"))? else {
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
        _ if matches!(status, ..200 | 204 | 304) => Framing::Length(0),
        _ if says("transfer-encoding", "chunked") => Framing::Chunks,
        Some(digits) => Framing::Length(
            str::from_utf8(digits).ok().and_then(|digits| digits.trim().parse().ok()).ok_or_else(|| garbled("HTTP"))?,
        ),
        None => Framing::UntilClose,
    };
    Ok(Some((
        status,
        framing,
        length,
        says("connection", "close") || (response.version == Some(0) && !says("connection", "keep-alive")),
    )))
}

pub async fn exchange(wire: &mut Wire, request: &[u8]) -> io::Result<Response> {
    wire.send(request).await?;
    let (status, framing) = loop {
        let Some((status, framing, length, is_closing)) =
            (if wire.unread().is_empty() { None } else { head(wire.unread())? })
        else {
            wire.fill().await?;
            continue;
        };
        wire.take(length).await?;
        wire.is_closing = is_closing;
        if status >= 200 {
            break (status, if request.starts_with(b"HEAD ") { Framing::Length(0) } else { framing });
        }
    };
    let mut body = Vec::new();
    match framing {
        Framing::Length(length) => body.extend(wire.take(length).await?),
        Framing::UntilClose => {
            while wire.try_fill().await? {}
            body.extend(wire.unread());
            wire.is_closing = true;
        }
        Framing::Chunks => loop {
            let size = str::from_utf8(wire.line().await?)
                .ok()
                .and_then(|line| usize::from_str_radix(line.split(';').next()?.trim(), 16).ok());
            let size @ 1.. = size.ok_or_else(|| garbled("HTTP"))? else {
                while !wire.line().await?.is_empty() {}
                break;
            };
            body.extend(wire.take(size).await?);
            wire.line().await?;
        },
    }
    Ok(Response { status, body })
}

/// For a sensor, which runs on the node and so can fall back on a port that only its loopback has.
pub fn fetch(address: SocketAddr, path: &str) -> Result<String> {
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(async {
        let mut wire = match Wire::connect(address).await {
            Ok(wire) => wire,
            Err(_) => Wire::connect((std::net::Ipv4Addr::LOCALHOST, address.port()).into()).await?,
        };
        let Response { status, body } =
            exchange(&mut wire, &request("GET", &address.to_string(), path, &[], None)).await?;
        ensure!(status < 300, "status {status}");
        Ok(String::from_utf8_lossy(&body).into_owned())
    })
}

/// What a node gave without a fault. The body is left out if it differed from one time to the next.
#[derive(Clone)]
struct Expected {
    status: u16,
    body: Option<Vec<u8>>,
}

pub struct Http {
    setting: Setting,
    masks: Vec<Regex>,
    /// For each host, and each path.
    requests: Vec<Vec<Vec<u8>>>,
    expected: RefCell<Vec<Vec<Option<Expected>>>>,
}

impl Http {
    pub fn new(setting: Setting) -> Result<Self> {
        let Workload { path, method, headers, body, mask, .. } = &setting.workload;
        let paths = if path.is_empty() { &["/".to_owned()][..] } else { path };
        let (method, headers) = (
            method.as_deref().unwrap_or("GET").to_uppercase(),
            headers.iter().map(|(name, value)| (&**name, &**value)),
        );
        let headers: Vec<_> = headers.collect();
        let for_node = |node| {
            let host = format!("{}:{}", setting.name(node), setting.address(node).port());
            paths.iter().map(|path| request(&method, &host, path, &headers, body.as_deref())).collect()
        };
        let (requests, expected) = (
            (0..setting.layout.hosts.len()).map(for_node).collect(),
            vec![vec![None; paths.len()]; setting.layout.hosts.len()],
        );
        let masks = mask.iter().map(|mask| Regex::new(mask)).collect::<Result<_, _>>()?;
        Ok(Self { masks, requests, expected: expected.into(), setting })
    }

    async fn get(&self, wire: &mut Wire, node: usize, path: usize) -> io::Result<Response> {
        let mut response = exchange(wire, &self.requests[node][path]).await?;
        for mask in &self.masks {
            if let Cow::Owned(masked) = mask.replace_all(&response.body, b"") {
                response.body = masked;
            }
        }
        Ok(response)
    }

    /// A node that joins later has no fault-free answer. It must agree with the others if those agree with each other,
    /// and otherwise with its own first good answer.
    fn expect_of_newcomer(&self, node: usize, path: usize, first: &Response) {
        let mut expected = self.expected.borrow_mut();
        let known: Vec<_> = expected.iter().filter_map(|paths| paths[path].clone()).collect();
        let is_common = known.len() > 1 && known.iter().all(|other| other.body == known[0].body);
        expected[node][path] =
            known.first().filter(|model| is_common || model.status == first.status).map(|model| match is_common {
                true => model.clone(),
                false => Expected { status: model.status, body: model.body.as_ref().map(|_| first.body.clone()) },
            });
    }
}

impl Driver for Http {
    type Connection = Wire;

    async fn connect(&self, node: usize) -> io::Result<Wire> {
        Wire::connect(self.setting.address(node)).await
    }

    fn is_usable(wire: &Wire) -> bool {
        wire.is_usable()
    }

    async fn prepare(&self, wire: &mut Wire, node: usize) -> Result<Option<String>> {
        let (paths, mut note) = (self.requests[node].len(), None);
        let mut look = async || {
            let mut all = Vec::new();
            for path in 0..paths {
                if !wire.is_usable() {
                    *wire = self.connect(node).await?;
                }
                all.push(self.get(wire, node, path).await?);
            }
            Ok::<_, io::Error>(all)
        };
        let first = look().await?;
        if let Some(Response { status, body }) = first.iter().find(|response| response.status >= 500) {
            bail!("status {status}: {}", body[..body.len().min(100)].escape_ascii());
        }
        // Only a body with digits can hold the time.
        if first.iter().any(|response| response.body.windows(2).any(|pair| pair.iter().all(u8::is_ascii_digit))) {
            tokio::time::sleep(A_SECOND).await;
        }
        let (second, third) = (look().await?, look().await?);
        for (path, (first, (second, third))) in first.into_iter().zip(second.into_iter().zip(third)).enumerate() {
            let name = self.setting.workload.path.get(path).map_or("/", String::as_str);
            ensure!(
                second.status == third.status && third.status < 500,
                "{name} gives status {} and then {}",
                second.status,
                third.status
            );
            let is_steady = first == second && second == third;
            let wanted = self.setting.workload.status;
            ensure!(
                wanted.map_or(third.status < 400, |wanted| wanted == third.status),
                Hopeless(format!("{name} gives status {0}; if that is right, say status = {0}", third.status))
            );
            if !is_steady {
                note = Some(format!(
                    "The body of {name} differs from one request to the next, so only its status is checked; mask what varies."
                ));
            }
            self.expected.borrow_mut()[node][path] =
                Some(Expected { status: third.status, body: is_steady.then_some(third.body) });
        }
        Ok(note)
    }

    async fn perform(&self, wire: &mut Wire, node: usize, action: Action) -> io::Result<Reply> {
        let Action::Request(number) = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let path = number as usize % self.requests[node].len();
        let response = match self.get(wire, node, path).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                wire.is_closing = true;
                return Ok(Reply::Wrong(error.to_string()));
            }
            response => response?,
        };
        if self.expected.borrow()[node][path].is_none() {
            self.expect_of_newcomer(node, path, &response);
        }
        Ok(match &self.expected.borrow()[node][path] {
            Some(Expected { status, body }) if *status == response.status => {
                match body.as_ref().filter(|body| **body != response.body) {
                    Some(body) => Reply::Wrong(format!(
                        "the body differs at byte {}",
                        body.iter().zip(&response.body).take_while(|(one, other)| one == other).count()
                    )),
                    None => Reply::Done,
                }
            }
            _ if response.status >= 400 => Reply::Refused(format!("status {}", response.status)),
            _ => Reply::Wrong(format!("status {}", response.status)),
        })
    }

    async fn members(&self, _: &mut Wire) -> Result<Vec<i64>> {
        bail!("the http workload keeps no set")
    }
}

pub fn check(checker: &Checker, workload: &Workload) -> Verdict {
    let is_token =
        |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
    workload.path.iter().try_for_each(|path| checker.request_path("workload/path", path))?;
    checker.require(
        workload.method.as_deref().is_none_or(is_token),
        "workload/method",
        "a method is one word, such as POST",
    )?;
    for (name, value) in &workload.headers {
        let is_valid = is_token(name) && !value.chars().any(char::is_control);
        checker.require(
            is_valid,
            &format!("workload/headers/{name}"),
            "a header has a name of one word, and a value of one line",
        )?;
    }
    workload.mask.iter().try_for_each(|mask| checker.pattern("workload/mask", Some(mask)))
}
