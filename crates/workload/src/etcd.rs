//! `etcd`: a set or registers, through the JSON gateway of the v3 API.

use super::http::{HttpResponse, build_request, round_trip};
use super::stream::{BufferedTcpStream, malformed_response};
use super::{OperationResult, WorkloadDriver, WorkloadDriverConfig};
use crate::ReadConsistency;
use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use results::service::OperationAction;
use serde_json::{Value, json};
use std::io;

/// Each member is a key that starts so. The second is the first that does not.
const SET_KEY_RANGE: [&str; 2] = ["faultload/set/", "faultload/set0"];

pub struct EtcdDriver(pub WorkloadDriverConfig);

/// The answer, or the text of etcd's error.
async fn call(stream: &mut BufferedTcpStream, method: &str, arguments: Value) -> io::Result<Result<Value, String>> {
    let request = build_request("POST", "etcd", &format!("/v3/kv/{method}"), &[], Some(&arguments.to_string()));
    let HttpResponse { status, body } = round_trip(stream, &request).await?;
    let answer = serde_json::from_slice::<Value>(&body);
    if status != 200 {
        return Ok(Err(answer
            .ok()
            .and_then(|answer| Some(answer["message"].as_str()?.into()))
            .unwrap_or(format!("status {status}"))));
    }
    answer.ok().filter(|answer| answer["header"].is_object()).map(Ok).ok_or_else(|| malformed_response("etcd's"))
}

fn encode(text: impl ToString) -> String {
    BASE64_STANDARD.encode(text.to_string())
}

/// One field of each entry in the answer to a range.
fn fields(answer: &Value, field: &str) -> impl Iterator<Item = String> {
    let decode =
        move |entry: &Value| BASE64_STANDARD.decode(entry[field].as_str().unwrap_or_default()).unwrap_or_default();
    answer["kvs"].as_array().into_iter().flatten().map(move |entry| String::from_utf8_lossy(&decode(entry)).into())
}

impl WorkloadDriver for EtcdDriver {
    type Connection = BufferedTcpStream;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        BufferedTcpStream::connect(self.0.address(node)).await
    }

    fn is_usable(stream: &BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    async fn prepare(&self, stream: &mut BufferedTcpStream, _: usize) -> Result<Option<String>> {
        call(stream, "range", json!({"key": encode(SET_KEY_RANGE[0])}))
            .await?
            .or_else(|error| bail!(error))
            .map(|_| None)
    }

    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        _: usize,
        action: OperationAction,
    ) -> io::Result<OperationResult> {
        let (register, serializable) = (
            |key| encode(format!("faultload/register/{key}")),
            self.0.workload.reads == Some(ReadConsistency::Serializable),
        );
        let (method, arguments) = match action {
            OperationAction::Add(value) => ("put", json!({"key": encode(format!("{}{value}", SET_KEY_RANGE[0]))})),
            OperationAction::Write { key, value } => ("put", json!({"key": register(key), "value": encode(value)})),
            OperationAction::Read { key, .. } => ("range", json!({"key": register(key), "serializable": serializable})),
            OperationAction::Request(_) | OperationAction::Custom { .. } => {
                return Err(io::ErrorKind::Unsupported.into());
            }
        };
        Ok(match call(stream, method, arguments).await? {
            // A proposal that has timed out, or whose leader has changed, can still be committed.
            Err(error) => OperationResult::Indeterminate(error),
            Ok(answer) if method == "range" => {
                OperationResult::from_register(fields(&answer, "value").next().as_deref())
            }
            Ok(_) => OperationResult::Success,
        })
    }

    async fn read_set(&self, stream: &mut BufferedTcpStream) -> Result<Vec<i64>> {
        // Never serializable, as a member that has just restarted may not have applied all that it has.
        let range = json!({"key": encode(SET_KEY_RANGE[0]), "range_end": encode(SET_KEY_RANGE[1]), "keys_only": true});
        let answer = call(stream, "range", range).await?.or_else(|error| bail!(error))?;
        Ok(fields(&answer, "key").filter_map(|key| key.strip_prefix(SET_KEY_RANGE[0])?.parse().ok()).collect())
    }
}
