//! The `http` workload: each response must have the status, the media type and the body that its node gave before any
//! fault, apart from the parts of the body that vary by themselves.

use crate::check_keys::WorkloadOperationFamily;
use crate::driver::{FatalWorkloadSetupError, WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Result, bail, ensure};
use bodies::{BodyBaseline, BodyCheckConclusion, BodyObservation, FaultTimes, WrongAnswerSeries};
use clients::http::{ReceivedHttpResponse, build_request, is_safe_method, is_token, is_valid_header, round_trip};
use clients::stream::BufferedTcpStream;
use indexmap::IndexMap;
use proxy::ProxyProtocol;
use regex::bytes::Regex;
use results::service::{OperationAction, ServiceEventRecord};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;
use spec::{ExperimentKeyValidator, ValidationResult, require};
use std::borrow::Cow;
use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::{Instant, sleep};

/// The wait between two fault-free requests. It is over a second, so that a body with the time of day in it changes.
const BASELINE_INTERVAL: Duration = Duration::from_millis(1010);
/// How many more answers are collected from a node whose body varies, and the time after which no more are asked for.
const LEARNING_ROUNDS: usize = 21;
const LEARNING_TIME: Duration = Duration::from_secs(2);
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

pub(super) fn default_port(uses_tls: bool) -> u16 {
    if uses_tls { 443 } else { 80 }
}

impl WorkloadKindBehavior for HttpWorkload {
    fn default_port(&self, uses_tls: bool) -> u16 {
        default_port(uses_tls)
    }

    fn fixed_operation_mix(&self) -> Option<WorkloadOperationFamily> {
        Some(WorkloadOperationFamily::Requests)
    }

    fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult {
        for path in self.path.iter() {
            validator.validate_request_path("path", path)?;
        }
        require(self.method.as_deref().is_none_or(is_token), "method", "a method is one word, such as POST")?;
        for (name, value) in &self.headers {
            require(
                is_valid_header(name, value),
                &format!("headers/{name}"),
                "a header has a name of one word, and a value of one line",
            )?;
        }
        self.mask.iter().try_for_each(|mask| validator.validate_regex("mask", Some(mask)))
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Http)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        new_generator(HttpWorkloadDriver::new(self, context)?, context)
    }
}

/// The response that a node gave for one path before any fault, which later responses must match.
struct BaselineHttpResponse {
    status: u16,
    /// The media type, or `None` if it varied between requests.
    media_type: Option<String>,
    body: BodyBaseline,
}

/// Sends the requests of the `http` workload, and compares each response with its baseline.
struct HttpWorkloadDriver {
    context: WorkloadDriverContext,
    paths: Vec<String>,
    required_status: Option<u16>,
    masks: Vec<Regex>,
    /// Whether the method is one that HTTP defines as changing nothing.
    is_method_safe: bool,
    /// The names and addresses of the hosts, any of which a body may give as the one that served it.
    node_names: Rc<[String]>,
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
            let host = context.http_host(node);
            paths.iter().map(|path| build_request(&method, &host, path, &headers, keys.body.as_deref())).collect()
        };
        let host_count = context.layout.hosts.len();
        Ok(Self {
            context: context.clone(),
            required_status: keys.status,
            masks: keys.mask.iter().map(|mask| Regex::new(mask)).collect::<Result<_, _>>()?,
            requests: (0..host_count).map(requests_for).collect(),
            is_method_safe: is_safe_method(&method),
            node_names: context
                .layout
                .hosts
                .iter()
                .flat_map(|host| [host.name.clone(), host.address.to_string()])
                .collect(),
            baselines: RefCell::new((0..host_count).map(|_| paths.iter().map(|_| None).collect()).collect()),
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
        let others_agree = others.len() > 1 && others.iter().all(|other| first.body.agrees_with(&other.body));
        (others_agree || first.status == response.status).then(|| BaselineHttpResponse {
            status: first.status,
            media_type: first.media_type.clone(),
            body: first.body.for_new_node((!others_agree).then_some(&response.body)),
        })
    }

    /// Requests every path three times, and more often if a body varies. Returns the responses by path.
    async fn collect_samples(
        &self,
        stream: &mut BufferedTcpStream,
        node: usize,
    ) -> Result<Vec<Vec<ReceivedHttpResponse>>> {
        let first_round = self.fetch_all(stream, node).await?;
        if let Some(ReceivedHttpResponse { status, body, .. }) =
            first_round.iter().find(|response| response.status >= 500)
        {
            bail!("status {status}: {}", body[..body.len().min(MAX_QUOTED_BYTES)].escape_ascii());
        }
        // Only a body with a digit can hold the time.
        if first_round.iter().any(|response| response.body.iter().any(u8::is_ascii_digit)) {
            sleep(BASELINE_INTERVAL).await;
        }
        let mut samples: Vec<_> = first_round.into_iter().map(|response| vec![response]).collect();
        let start = Instant::now();
        for round in 0..2 + LEARNING_ROUNDS {
            let is_steady = samples.iter().all(|responses| responses.iter().all(|response| *response == responses[0]));
            if round >= 2 && (is_steady || start.elapsed() > LEARNING_TIME) {
                break;
            }
            for (responses, response) in samples.iter_mut().zip(self.fetch_all(stream, node).await?) {
                responses.push(response);
            }
        }
        Ok(samples)
    }

    fn learn_baseline(&self, path: &str, mut responses: Vec<ReceivedHttpResponse>) -> Result<BaselineHttpResponse> {
        let (earlier, status) = (responses[1].status, responses[2].status);
        ensure!(earlier == status && status < 500, "{path} gives status {earlier} and then {status}");
        ensure!(
            self.required_status.map_or(status < 400, |required| required == status),
            FatalWorkloadSetupError(format!("{path} gives status {status}; if that is right, say status = {status}"))
        );
        responses.retain(|response| response.status == status);
        let media_type = &responses[0].media_type;
        Ok(BaselineHttpResponse {
            status,
            media_type: responses.iter().all(|response| response.media_type == *media_type).then(|| media_type.clone()),
            body: BodyBaseline::learn(
                responses.into_iter().map(|response| response.body).collect(),
                self.node_names.clone(),
            ),
        })
    }

    /// Reads when the faults started and ended. `origin` is the start of the measured time.
    async fn fault_times(&self, origin: Instant) -> Result<FaultTimes> {
        let sql = "SELECT max(0.0, start_s) AS time_s FROM faults UNION SELECT max(0.0, end_s) FROM faults WHERE end_s NOTNULL";
        let table = self.context.recorder.query(sql).await?;
        let seconds = (0..table.rows.len()).filter_map(|row| table.number(row, "time_s"));
        Ok(FaultTimes(seconds.map(|seconds| origin + Duration::from_secs_f64(seconds)).collect()))
    }
}

/// Judges a response that has another status than its baseline. RFC 9110 says of a status from 400 to 499, of 501 and
/// of 505 that the request was not carried out. After any other error, such as a gateway's timeout, it may have been.
pub(super) fn judge_unexpected_status(status: u16, is_method_safe: bool, detail: String) -> WorkloadOperationResult {
    match status {
        ..400 => WorkloadOperationResult::Wrong(detail),
        400..=499 | 501 | 505 => WorkloadOperationResult::Rejected(detail),
        _ if is_method_safe => WorkloadOperationResult::Rejected(detail),
        _ => WorkloadOperationResult::Indeterminate(detail),
    }
}

impl WorkloadProtocolDriver for HttpWorkloadDriver {
    type Connection = BufferedTcpStream;

    fn distinct_requests(&self) -> u64 {
        self.paths.len() as u64
    }

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        BufferedTcpStream::connect(self.context.server(node)).await
    }

    async fn is_usable(stream: &mut BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    /// Learns the node's baselines.
    async fn prepare(&self, stream: &mut BufferedTcpStream, node: usize) -> Result<Option<String>> {
        for (index, responses) in self.collect_samples(stream, node).await?.into_iter().enumerate() {
            self.baselines.borrow_mut()[node][index] = Some(self.learn_baseline(&self.paths[index], responses)?);
        }
        Ok(None)
    }

    /// Judges the values that changed during the run, and says what was not or could not be checked.
    async fn conclude(&self, origin: Instant) -> Result<()> {
        let has_changes =
            self.baselines.borrow().iter().flatten().flatten().any(|baseline| !baseline.body.histories.is_empty());
        let faults = if has_changes { self.fault_times(origin).await? } else { FaultTimes(Vec::new()) };
        let WorkloadDriverContext { recorder, keys, .. } = &self.context;
        let baselines = self.baselines.borrow();
        for (index, path) in self.paths.iter().enumerate() {
            let bodies =
                baselines.iter().enumerate().filter_map(|(node, by_path)| Some((node, &by_path[index].as_ref()?.body)));
            let conclusion = BodyCheckConclusion::new(&bodies.collect::<Vec<_>>(), &faults);
            if let Some(note) = conclusion.note_on_varying_parts(path) {
                recorder.note(note);
            }
            if let Some(note) = conclusion.note_on_unchecked_parts(path) {
                recorder.note_inconclusive(note);
            }
            for WrongAnswerSeries { node, requests, detail } in conclusion.wrong_answers {
                let node = keys.address.is_none().then(|| self.context.node_name(node).into());
                recorder.record(ServiceEventRecord::AnswersFoundWrong { node, requests, detail });
            }
        }
        Ok(())
    }

    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        node: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let OperationAction::Request(number) = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let path = number as usize % self.paths.len();
        let sent = Instant::now();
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
        let mut baselines = self.baselines.borrow_mut();
        let Some(baseline) = baselines[node][path].as_mut().filter(|baseline| baseline.status == response.status)
        else {
            return Ok(judge_unexpected_status(
                response.status,
                self.is_method_safe,
                format!("status {}", response.status),
            ));
        };
        if let Some(expected) = baseline.media_type.as_ref().filter(|expected| **expected != response.media_type) {
            let detail = format!("the media type is {:?} in place of {expected:?}", response.media_type);
            return Ok(WorkloadOperationResult::Wrong(detail));
        }
        let is_before_faults = !self.context.control.may_have_faults();
        let observation =
            BodyObservation { body: &response.body, request: number, period: sent..Instant::now(), is_before_faults };
        Ok(baseline
            .body
            .check(&observation)
            .map_or_else(WorkloadOperationResult::Wrong, |()| WorkloadOperationResult::Success))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_changes_data_has_failed_only_if_its_status_says_that_it_was_not_carried_out() {
        use WorkloadOperationResult::{Indeterminate, Rejected, Wrong};
        let judge = |status, is_safe| judge_unexpected_status(status, is_safe, format!("status {status}"));
        assert_eq!(judge(204, true), Wrong("status 204".into()));
        assert_eq!(judge(504, true), Rejected("status 504".into()));
        assert_eq!(judge(504, false), Indeterminate("status 504".into()));
        assert_eq!(judge(429, false), Rejected("status 429".into()));
    }
}
