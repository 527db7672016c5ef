//! `etcd`: a set or registers, through the JSON gateway of the v3 API.

use super::http::{Response, exchange, request};
use super::wire::{Wire, garbled};
use super::{Driver, Reply, Setting};
use crate::file::types::Reads;
use anyhow::{Result, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use results::service::Action;
use serde_json::{Value, json};
use std::io;

/// Each member is a key that starts so. The second is the first that does not.
const SET: [&str; 2] = ["faultload/set/", "faultload/set0"];

pub struct Etcd(pub Setting);

/// The answer, or the text of etcd's error.
async fn call(wire: &mut Wire, method: &str, arguments: Value) -> io::Result<Result<Value, String>> {
    let request = request("POST", "etcd", &format!("/v3/kv/{method}"), &[], Some(&arguments.to_string()));
    let Response { status, body } = exchange(wire, &request).await?;
    let answer = serde_json::from_slice::<Value>(&body);
    if status != 200 {
        return Ok(Err(answer
            .ok()
            .and_then(|answer| Some(answer["message"].as_str()?.into()))
            .unwrap_or(format!("status {status}"))));
    }
    answer.ok().filter(|answer| answer["header"].is_object()).map(Ok).ok_or_else(|| garbled("etcd's"))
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

impl Driver for Etcd {
    type Connection = Wire;

    async fn connect(&self, node: usize) -> io::Result<Wire> {
        Wire::connect(self.0.address(node)).await
    }

    fn is_usable(wire: &Wire) -> bool {
        wire.is_usable()
    }

    async fn prepare(&self, wire: &mut Wire, _: usize) -> Result<Option<String>> {
        call(wire, "range", json!({"key": encode(SET[0])})).await?.or_else(|error| bail!(error)).map(|_| None)
    }

    async fn perform(&self, wire: &mut Wire, _: usize, action: Action) -> io::Result<Reply> {
        let (register, serializable) =
            (|key| encode(format!("faultload/register/{key}")), self.0.workload.reads == Some(Reads::Serializable));
        let (method, arguments) = match action {
            Action::Add(value) => ("put", json!({"key": encode(format!("{}{value}", SET[0]))})),
            Action::Write { key, value } => ("put", json!({"key": register(key), "value": encode(value)})),
            Action::Read { key, .. } => ("range", json!({"key": register(key), "serializable": serializable})),
            Action::Request(_) | Action::Named { .. } => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(match call(wire, method, arguments).await? {
            // A proposal that has timed out, or whose leader has changed, can still be committed.
            Err(error) => Reply::Doubtful(error),
            Ok(answer) if method == "range" => Reply::of_register(fields(&answer, "value").next().as_deref()),
            Ok(_) => Reply::Done,
        })
    }

    async fn members(&self, wire: &mut Wire) -> Result<Vec<i64>> {
        // Never serializable, as a member that has just restarted may not have applied all that it has.
        let range = json!({"key": encode(SET[0]), "range_end": encode(SET[1]), "keys_only": true});
        let answer = call(wire, "range", range).await?.or_else(|error| bail!(error))?;
        Ok(fields(&answer, "key").filter_map(|key| key.strip_prefix(SET[0])?.parse().ok()).collect())
    }
}
