//! A client of a running experiment's control API.

use anyhow::{Context, Result, bail};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Method, StatusCode, Uri};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::path::Path;
use std::time::Duration;
use tokio::net::TcpStream;
use web::client::{self, Request};

/// The timeout for reading state. It is short because nothing answers between two variants.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// The timeout for injecting or lifting a fault, which may take as long as a node takes to start.
const ACTION_TIMEOUT: Duration = Duration::from_secs(120);

/// The progress of a running experiment, as the control API's `GET /status` gives it.
#[derive(Deserialize)]
pub struct ExperimentProgress {
    /// The phase of the run: `starting`, `measuring` or `finishing`.
    pub state: String,
    /// The measured time so far, or `None` while the nodes are starting.
    pub time_s: Option<f64>,
    pub duration_s: f64,
    pub operations: u64,
    pub ok: u64,
    pub nodes: Vec<ControlApiNodeEntry>,
}

/// An entry in a control API response that names a node.
#[derive(Deserialize)]
pub struct ControlApiNodeEntry {
    pub node: String,
}

/// The state of one fault of a running experiment, as the control API gives it.
#[derive(Deserialize)]
pub struct ControlApiFaultStatus {
    pub number: u32,
    pub kind: String,
    pub name: Option<String>,
    /// Whether the fault came through the control API, and not from the experiment file.
    pub from_outside: bool,
    pub state: LiveFaultProgress,
    /// The reasons why the fault could not be applied or undone.
    pub failures: Vec<String>,
    /// The nodes that the fault has hit. Only [`ControlApiClient::fault`] fills this in.
    #[serde(default)]
    pub hits: Vec<ControlApiNodeEntry>,
}

/// How far a fault of a running experiment has got.
#[derive(Clone, Copy, PartialEq, Deserialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum LiveFaultProgress {
    Waiting,
    Fired,
    Over,
}

/// The body with which the control API refuses a request.
#[derive(Deserialize)]
struct ControlApiErrorBody {
    error: String,
}

/// An HTTP client of one run's control API, with the address and the token from the run's control file.
#[derive(Deserialize)]
pub struct ControlApiClient {
    url: String,
    token: String,
}

impl ControlApiClient {
    pub fn from_control_file(control_file: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&std::fs::read(control_file)?)?)
    }

    pub async fn status(&self) -> Result<ExperimentProgress> {
        self.request(Method::GET, "/status", String::new()).await
    }

    /// Lists all of the run's faults, without the nodes that they have hit.
    pub async fn faults(&self) -> Result<Vec<ControlApiFaultStatus>> {
        self.request(Method::GET, "/faults", String::new()).await
    }

    pub async fn fault(&self, number: u32) -> Result<ControlApiFaultStatus> {
        self.request(Method::GET, &format!("/faults/{number}"), String::new()).await
    }

    /// Injects a fault that is given by the keys of an experiment file, and returns the API's answer unchanged.
    pub async fn add_fault(&self, keys: &Value) -> Result<Value> {
        self.request(Method::POST, "/faults", keys.to_string()).await
    }

    /// Lifts a fault that was added through the API, and returns the API's answer unchanged.
    pub async fn remove_fault(&self, number: u32) -> Result<Value> {
        self.request(Method::DELETE, &format!("/faults/{number}"), String::new()).await
    }

    /// Makes one request. If the run refuses it, the error holds the run's own message.
    async fn request<T: DeserializeOwned>(&self, method: Method, path: &str, body: String) -> Result<T> {
        let timeout = if method == Method::GET { READ_TIMEOUT } else { ACTION_TIMEOUT };
        let url: Uri = self.url.parse()?;
        let address = url.authority().context("the control file has no address")?.as_str();
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(HOST, address)
            .header(AUTHORIZATION, format!("Bearer {}", self.token))
            .body(body)?;
        let exchange = async { client::send(TcpStream::connect(address).await?, request).await };
        let response = match tokio::time::timeout(timeout, exchange).await.map_err(Into::into).flatten() {
            Err(error) if client::is_closed_early(&error) => bail!("the run has ended"),
            response => response.context("the run does not answer")?,
        };
        if response.status() != StatusCode::OK {
            match serde_json::from_slice(response.body()) {
                Ok(ControlApiErrorBody { error }) => bail!(error),
                Err(_) => bail!("the run has refused"),
            }
        }
        Ok(serde_json::from_slice(response.body())?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;
    use web::{HttpRequest, HttpResponse};

    fn listen() -> (TcpListener, ControlApiClient) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        (listener, ControlApiClient { url, token: "secret".into() })
    }

    fn block_on<T>(work: impl Future<Output = T>) -> T {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        tokio::task::LocalSet::new().block_on(&runtime, work)
    }

    #[test]
    fn a_request_carries_the_token_and_a_refusal_keeps_the_message_of_the_run() {
        let (listener, client) = listen();
        let handler = async |request: HttpRequest| match &*request.method {
            "POST" => HttpResponse::json(200, json!([request.bearer, String::from_utf8(request.body).unwrap()])),
            _ => HttpResponse::json(404, json!({"error": "there is no such fault"})),
        };
        block_on(async {
            tokio::task::spawn_local(web::serve(listener, "localhost", handler));
            let answer = client.add_fault(&json!({"kind": "kill"})).await.unwrap();
            assert_eq!(answer, json!(["secret", r#"{"kind":"kill"}"#]));
            assert_eq!(client.remove_fault(7).await.unwrap_err().to_string(), "there is no such fault");
        });
    }

    #[test]
    fn a_run_that_hangs_up_without_an_answer_has_ended() {
        let (listener, client) = listen();
        let server = std::thread::spawn(move || {
            let request = BufReader::new(listener.accept().unwrap().0);
            request.lines().map(Result::unwrap).find(String::is_empty)
        });
        assert_eq!(block_on(client.remove_fault(1)).unwrap_err().to_string(), "the run has ended");
        server.join().unwrap();
    }
}
