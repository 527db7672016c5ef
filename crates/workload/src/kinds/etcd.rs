//! The `etcd` workload: a set or registers, through the JSON gateway of etcd's v3 API.

use crate::check_keys::WorkloadCheckKind;
use crate::driver::{WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Error, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::http::{build_request, round_trip};
use clients::stream::{BufferedTcpStream, malformed_response};
use proxy::ProxyProtocol;
use results::service::OperationAction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spec::{ExperimentKeyValidator, ValidationResult};
use std::io;
use std::rc::Rc;

/// A workload that keeps a set or registers in etcd.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct EtcdWorkload {
    /// How registers are read. The default is "linearizable".
    reads: Option<EtcdReadConsistency>,
}

/// The consistency that the `etcd` workload asks for when it reads a register.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum EtcdReadConsistency {
    /// A quorum confirms that the answer is current.
    Linearizable,
    /// The member answers from its own data, which may be stale.
    Serializable,
}

impl WorkloadKindBehavior for EtcdWorkload {
    fn default_port(&self, _: bool) -> u16 {
        2379
    }

    fn supported_checks(&self) -> &'static [WorkloadCheckKind] {
        use WorkloadCheckKind::*;
        &[Set, Register]
    }

    fn validate(&self, _: &ExperimentKeyValidator) -> ValidationResult {
        Ok(())
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Http)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let has_serializable_reads = self.reads == Some(EtcdReadConsistency::Serializable);
        let set_prefix = format!("faultload/set{}/", context.data_suffix);
        new_generator(EtcdDriver { context: context.clone(), set_prefix, has_serializable_reads }, context)
    }
}

/// Performs the operations of the `etcd` workload as requests to the JSON gateway.
struct EtcdDriver {
    context: WorkloadDriverContext,
    /// Each member of the set is stored as a key with this prefix, which ends with a slash.
    set_prefix: String,
    has_serializable_reads: bool,
}

/// Whether etcd gives this error before it proposes a request, or in place of applying it.
///
/// A proposal that has timed out, or whose leader has changed, can still be committed. "database space exceeded" is no
/// refusal either, since etcd applies the write that goes over the quota and then returns that error.
fn is_refusal(message: &str) -> bool {
    const REASONS: [&str; 5] =
        ["too many requests", "request is too large", "permission denied", "user name is empty", "invalid auth token"];
    message.strip_prefix("etcdserver: ").is_some_and(|reason| REASONS.contains(&reason))
}

/// Calls a method of etcd's key-value service. The inner error is the message of an error that etcd returned.
async fn call(stream: &mut BufferedTcpStream, method: &str, arguments: Value) -> io::Result<Result<Value, String>> {
    let request = build_request("POST", "etcd", &format!("/v3/kv/{method}"), &[], Some(&arguments.to_string()));
    let response = round_trip(stream, &request).await?;
    // A body that is not JSON becomes null, which has neither of the fields below.
    let reply: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    if response.status != 200 {
        return Ok(Err(reply["message"].as_str().map_or_else(|| format!("status {}", response.status), String::from)));
    }
    if reply["header"].is_object() { Ok(Ok(reply)) } else { Err(malformed_response("etcd's")) }
}

/// Encodes a key or a value for the gateway, which takes bytes as Base64.
fn encode(text: impl ToString) -> String {
    BASE64_STANDARD.encode(text.to_string())
}

/// Decodes one field, "key" or "value", of each entry in the reply to a range request. A field that is not Base64 is
/// returned as it came, and so shows up as wrong data.
fn entry_fields(reply: &Value, field: &str) -> impl Iterator<Item = String> {
    reply["kvs"].as_array().into_iter().flatten().map(move |entry| {
        let encoded = entry[field].as_str().unwrap_or_default();
        match BASE64_STANDARD.decode(encoded) {
            Ok(bytes) => String::from_utf8_lossy(&bytes).into(),
            Err(_) => format!("{encoded} (not Base64)"),
        }
    })
}

impl WorkloadProtocolDriver for EtcdDriver {
    type Connection = BufferedTcpStream;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        BufferedTcpStream::connect(self.context.server(node)).await
    }

    async fn is_usable(stream: &mut BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    async fn prepare(&self, stream: &mut BufferedTcpStream, _: usize) -> Result<Option<String>> {
        call(stream, "range", json!({"key": encode(&self.set_prefix)})).await?.map_err(Error::msg)?;
        Ok(None)
    }

    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let register = |key| encode(format!("faultload/register{}/{key}", self.context.data_suffix));
        let (method, arguments) = match action {
            OperationAction::Add(value) => ("put", json!({"key": encode(format!("{}{value}", self.set_prefix))})),
            OperationAction::Write { key, value } => ("put", json!({"key": register(key), "value": encode(value)})),
            OperationAction::Read { key, .. } => {
                ("range", json!({"key": register(key), "serializable": self.has_serializable_reads}))
            }
            OperationAction::Cas { key, from: Some(from), to, .. } => {
                let compare =
                    json!({"key": register(key), "target": "VALUE", "result": "EQUAL", "value": encode(from)});
                let put = json!({"request_put": {"key": register(key), "value": encode(to)}});
                ("txn", json!({"compare": [compare], "success": [put]}))
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(match call(stream, method, arguments).await? {
            Err(message) if is_refusal(&message) => WorkloadOperationResult::Rejected(message),
            Err(message) => WorkloadOperationResult::Indeterminate(message),
            Ok(reply) if matches!(action, OperationAction::Read { .. }) => {
                WorkloadOperationResult::from_register(entry_fields(&reply, "value").next().as_deref())
            }
            // The gateway leaves out a field that is false.
            Ok(reply) if matches!(action, OperationAction::Cas { .. }) && reply["succeeded"] != true => {
                WorkloadOperationResult::Declined
            }
            Ok(_) => WorkloadOperationResult::Success,
        })
    }

    async fn read_set(&self, stream: &mut BufferedTcpStream) -> Result<Vec<String>> {
        // The character after the slash is 0.
        let end = format!("{}0", self.set_prefix.trim_end_matches('/'));
        // This read is always linearizable, as a member that has just restarted may not have applied its whole log.
        let range = json!({"key": encode(&self.set_prefix), "range_end": encode(end), "keys_only": true});
        let reply = call(stream, "range", range).await?.map_err(Error::msg)?;
        Ok(entry_fields(&reply, "key").map(|key| key.strip_prefix(&self.set_prefix).unwrap_or(&key).into()).collect())
    }
}
