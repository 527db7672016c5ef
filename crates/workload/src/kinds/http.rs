//! The `http` workload: each response must have the status and the body that its node gave before any fault.

use crate::clients::http::{ReceivedHttpResponse, build_request, round_trip};
use crate::clients::stream::BufferedTcpStream;
use crate::driver::{
    FatalWorkloadSetupError, WorkloadDriverContext, WorkloadOperationFamily, WorkloadOperationResult,
    WorkloadProtocolDriver,
};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Result, bail, ensure};
use indexmap::IndexMap;
use proxy::ProxyProtocol;
use regex::bytes::Regex;
use results::service::OperationAction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;
use spec::{ExperimentKeyValidator, ValidationResult, require};
use std::borrow::Cow;
use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

/// The wait between two fault-free requests. It is over a second, so that a body with the time of day in it changes.
const BASELINE_INTERVAL: Duration = Duration::from_millis(1010);
/// How much of a server error's body is quoted when the workload cannot start.
const MAX_QUOTED_BYTES: usize = 100;

/// A workload of HTTP requests, whose responses are compared with those from before any fault.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct HttpWorkload {
    /// The paths that are requested, in turn. The default is "/".
    #[serde(default)]
    path: StringList,
    /// The method of each request. The default is GET.
    method: Option<String>,
    /// More headers for each request.
    #[serde(default)]
    headers: IndexMap<String, String>,
    /// The body of each request.
    body: Option<String>,
    /// Regular expressions for the parts of a response's body that are left out of the comparison.
    #[serde(default)]
    mask: StringList,
    /// The status of a right response. By default it is the status from before any fault, which must be below 400.
    status: Option<u16>,
}

/// Whether the text can be a method or the name of a header.
fn is_token(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

impl WorkloadKindBehavior for HttpWorkload {
    fn default_port(&self) -> u16 {
        80
    }

    fn operation_mix(&self) -> WorkloadOperationFamily {
        WorkloadOperationFamily::Requests
    }

    fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult {
        for path in self.path.iter() {
            validator.validate_request_path("workload/path", path)?;
        }
        require(self.method.as_deref().is_none_or(is_token), "workload/method", "a method is one word, such as POST")?;
        for (name, value) in &self.headers {
            require(
                is_token(name) && !value.chars().any(char::is_control),
                &format!("workload/headers/{name}"),
                "a header has a name of one word, and a value of one line",
            )?;
        }
        self.mask.iter().try_for_each(|mask| validator.validate_regex("workload/mask", Some(mask)))
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Http)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        new_generator(HttpWorkloadDriver::new(self, context)?, context)
    }
}

/// The response that a node gave for one path before any fault, which later responses must match.
#[derive(Clone)]
struct BaselineHttpResponse {
    status: u16,
    /// The masked body, or `None` if it varied between requests and so is not compared.
    body: Option<Vec<u8>>,
}

/// Sends the requests of the `http` workload, and compares each response with its baseline.
struct HttpWorkloadDriver {
    context: WorkloadDriverContext,
    paths: Vec<String>,
    required_status: Option<u16>,
    masks: Vec<Regex>,
    /// The encoded requests, indexed by host and then by path.
    requests: Vec<Vec<Vec<u8>>>,
    /// The baselines, indexed by host and then by path. A node that has not joined yet has none.
    baselines: RefCell<Vec<Vec<Option<BaselineHttpResponse>>>>,
}

impl HttpWorkloadDriver {
    fn new(keys: &HttpWorkload, context: &WorkloadDriverContext) -> Result<Self> {
        let paths = if keys.path.is_empty() { vec!["/".into()] } else { keys.path.to_vec() };
        let method = keys.method.as_deref().unwrap_or("GET").to_uppercase();
        let headers: Vec<_> = keys.headers.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
        let requests_for = |node| {
            let host = format!("{}:{}", context.node_name(node), context.port);
            paths.iter().map(|path| build_request(&method, &host, path, &headers, keys.body.as_deref())).collect()
        };
        let host_count = context.layout.hosts.len();
        Ok(Self {
            context: context.clone(),
            required_status: keys.status,
            masks: keys.mask.iter().map(|mask| Regex::new(mask)).collect::<Result<_, _>>()?,
            requests: (0..host_count).map(requests_for).collect(),
            baselines: RefCell::new(vec![vec![None; paths.len()]; host_count]),
            paths,
        })
    }

    /// Requests one path, and removes the masked parts from the response's body.
    async fn fetch(
        &self,
        stream: &mut BufferedTcpStream,
        node: usize,
        path: usize,
    ) -> io::Result<ReceivedHttpResponse> {
        let mut response = round_trip(stream, &self.requests[node][path]).await?;
        for mask in &self.masks {
            if let Cow::Owned(masked) = mask.replace_all(&response.body, b"") {
                response.body = masked;
            }
        }
        Ok(response)
    }

    /// Requests every path once, and reconnects if the server closes the connection in between.
    async fn fetch_all(&self, stream: &mut BufferedTcpStream, node: usize) -> io::Result<Vec<ReceivedHttpResponse>> {
        let mut responses = Vec::new();
        for path in 0..self.paths.len() {
            if !stream.is_usable() {
                *stream = self.connect(node).await?;
            }
            responses.push(self.fetch(stream, node, path).await?);
        }
        Ok(responses)
    }

    /// Chooses a baseline for a node that joined during the run. If the other nodes agree with each other, it must
    /// agree with them. Otherwise its own first response with the right status becomes its baseline.
    fn baseline_for_new_node(&self, path: usize, response: &ReceivedHttpResponse) -> Option<BaselineHttpResponse> {
        let baselines = self.baselines.borrow();
        let others: Vec<_> = baselines.iter().filter_map(|by_path| by_path[path].as_ref()).collect();
        let first = *others.first()?;
        if others.len() > 1 && others.iter().all(|other| other.body == first.body) {
            return Some(first.clone());
        }
        let body = first.body.is_some().then(|| response.body.clone());
        (first.status == response.status).then_some(BaselineHttpResponse { status: first.status, body })
    }
}

/// Judges a response against the baseline of its node and path.
fn compare(response: &ReceivedHttpResponse, baseline: Option<&BaselineHttpResponse>) -> WorkloadOperationResult {
    let Some(baseline) = baseline.filter(|baseline| baseline.status == response.status) else {
        let detail = format!("status {}", response.status);
        return if response.status >= 400 {
            WorkloadOperationResult::Rejected(detail)
        } else {
            WorkloadOperationResult::Wrong(detail)
        };
    };
    match &baseline.body {
        Some(expected) if *expected != response.body => {
            let offset = expected.iter().zip(&response.body).take_while(|(one, other)| one == other).count();
            WorkloadOperationResult::Wrong(format!("the body differs at byte {offset}"))
        }
        _ => WorkloadOperationResult::Success,
    }
}

impl WorkloadProtocolDriver for HttpWorkloadDriver {
    type Connection = BufferedTcpStream;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        BufferedTcpStream::connect(self.context.address(node)).await
    }

    async fn is_usable(stream: &mut BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    /// Learns the node's baselines from three rounds of requests.
    async fn prepare(&self, stream: &mut BufferedTcpStream, node: usize) -> Result<Option<String>> {
        let first_round = self.fetch_all(stream, node).await?;
        if let Some(ReceivedHttpResponse { status, body }) = first_round.iter().find(|response| response.status >= 500)
        {
            bail!("status {status}: {}", body[..body.len().min(MAX_QUOTED_BYTES)].escape_ascii());
        }
        // Only a body with two digits in a row can hold the time.
        if first_round.iter().any(|response| response.body.windows(2).any(|pair| pair.iter().all(u8::is_ascii_digit))) {
            tokio::time::sleep(BASELINE_INTERVAL).await;
        }
        let second_round = self.fetch_all(stream, node).await?;
        let third_round = self.fetch_all(stream, node).await?;
        let mut note = None;
        for (index, third) in third_round.into_iter().enumerate() {
            let (path, second, status) = (&self.paths[index], &second_round[index], third.status);
            ensure!(second.status == status && status < 500, "{path} gives status {} and then {status}", second.status);
            ensure!(
                self.required_status.map_or(status < 400, |required| required == status),
                FatalWorkloadSetupError(format!(
                    "{path} gives status {status}; if that is right, say status = {status}"
                ))
            );
            let is_steady = first_round[index] == *second && *second == third;
            if !is_steady {
                note = Some(format!(
                    "The body of {path} differs from one request to the next, so only its status is checked; mask what varies."
                ));
            }
            self.baselines.borrow_mut()[node][index] =
                Some(BaselineHttpResponse { status, body: is_steady.then_some(third.body) });
        }
        Ok(note)
    }

    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        node: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let OperationAction::Request(number) = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let path = number as usize % self.paths.len();
        let response = match self.fetch(stream, node, path).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                stream.is_closing = true;
                return Ok(WorkloadOperationResult::Wrong(error.to_string()));
            }
            response => response?,
        };
        if self.baselines.borrow()[node][path].is_none() {
            let baseline = self.baseline_for_new_node(path, &response);
            self.baselines.borrow_mut()[node][path] = baseline;
        }
        Ok(compare(&response, self.baselines.borrow()[node][path].as_ref()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(status: u16, body: &str, expected_body: Option<&str>) -> WorkloadOperationResult {
        let baseline = BaselineHttpResponse { status: 200, body: expected_body.map(Vec::from) };
        compare(&ReceivedHttpResponse { status, body: body.into() }, Some(&baseline))
    }

    #[test]
    fn only_the_baselines_status_and_body_are_a_success() {
        assert_eq!(judge(200, "hello", Some("hello")), WorkloadOperationResult::Success);
        assert_eq!(judge(200, "anything", None), WorkloadOperationResult::Success);
        assert_eq!(
            judge(200, "hel", Some("hello")),
            WorkloadOperationResult::Wrong("the body differs at byte 3".into())
        );
        assert_eq!(judge(204, "hello", Some("hello")), WorkloadOperationResult::Wrong("status 204".into()));
        assert_eq!(judge(503, "hello", Some("hello")), WorkloadOperationResult::Rejected("status 503".into()));
    }
}
