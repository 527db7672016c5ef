//! The `command` workload: the user's own client program. Each of its processes serves one node, reads one operation
//! as a JSON line on stdin, and answers with a JSON line on stdout.

use crate::clients::stream::BufferedTcpStream;
use crate::driver::{
    WorkloadCheckKind, WorkloadDriverContext, WorkloadOperationFamily, WorkloadOperationResult, WorkloadProtocolDriver,
    validate_key_count,
};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Context, Result, bail};
use node::NodeJobHandle;
use node::protocol::NodeAgentJob;
use results::service::OperationAction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use spec::{ExperimentKeyValidator, ValidationResult};
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use tokio::net::TcpListener;

/// How much of a malformed line from the client is quoted in the error.
const MAX_QUOTED_BYTES: usize = 100;

/// A workload whose operations are performed by a client program of your own.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct CommandWorkload {
    /// The consistency check that the operations are made for. The default is "set".
    check: Option<WorkloadCheckKind>,
    /// How many registers the register check uses. The default is 4.
    keys: Option<u32>,
    /// The shell command of your client, which reads operations and prints answers as JSON lines.
    command: String,
}

impl WorkloadKindBehavior for CommandWorkload {
    fn default_port(&self) -> u16 {
        0
    }

    fn operation_mix(&self) -> WorkloadOperationFamily {
        WorkloadOperationFamily::from_keys(self.check, self.keys)
    }

    fn validate(&self, _: &ExperimentKeyValidator) -> ValidationResult {
        validate_key_count(self.keys)
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        new_generator(CommandWorkloadDriver { context: context.clone(), command: self.command.clone() }, context)
    }
}

/// Performs the operations of the `command` workload by passing them to processes of the user's client.
struct CommandWorkloadDriver {
    context: WorkloadDriverContext,
    command: String,
}

/// One running process of the user's client program. Dropping it kills the process.
struct WorkloadClientProcess {
    /// A loopback connection whose other end is the process's stdin and stdout.
    stream: BufferedTcpStream,
    _job: NodeJobHandle,
}

/// How the user's client says that an operation ended. The first three names are Jepsen's.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum CommandClientReplyType {
    /// The operation happened.
    Ok,
    /// The operation did not happen.
    Fail,
    /// The operation may or may not have happened.
    #[serde(alias = "unknown")]
    Info,
    /// The service answered with wrong data.
    Wrong,
}

/// The JSON line with which the user's client answers one operation.
#[derive(Deserialize)]
struct CommandClientReply {
    r#type: CommandClientReplyType,
    #[serde(default)]
    value: Value,
    error: Option<String>,
}

impl WorkloadClientProcess {
    async fn call(&mut self, request: Value) -> io::Result<CommandClientReply> {
        self.stream.send(format!("{request}\n").as_bytes()).await?;
        let Ok(line) = self.stream.read_line().await else {
            return Err(io::Error::other("the client ended; the log of workload may say why"));
        };
        serde_json::from_slice(line).map_err(|error| {
            let line = line[..line.len().min(MAX_QUOTED_BYTES)].escape_ascii();
            io::Error::other(format!(
                "the client printed `{line}`, and not a line such as {{\"type\": \"ok\"}}: {error}"
            ))
        })
    }
}

/// Reads an integer that the client gave as a JSON number or as a string of digits.
fn parse_number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

impl WorkloadProtocolDriver for CommandWorkloadDriver {
    type Connection = WorkloadClientProcess;
    const DEFAULT_CONNECTIONS: usize = 8;

    async fn connect(&self, node: usize) -> io::Result<WorkloadClientProcess> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = self.context.address(node);
        let variables = vec![
            ("TARGET".into(), self.context.node_name(node).into()),
            ("TARGET_IP".into(), address.ip().to_string()),
            ("TARGET_PORT".into(), address.port().to_string()),
        ];
        let port = listener.local_addr()?.port();
        let job = self.context.host.spawn_job(NodeAgentJob::Client { command: self.command.clone(), port, variables });
        let (stream, _) = listener.accept().await?;
        Ok(WorkloadClientProcess { stream: BufferedTcpStream::new(stream)?, _job: job })
    }

    async fn is_usable(client: &mut WorkloadClientProcess) -> bool {
        client.stream.is_usable()
    }

    /// Sends an operation that changes no data, to show that the client speaks the protocol.
    async fn prepare(&self, client: &mut WorkloadClientProcess, node: usize) -> Result<Option<String>> {
        let action = match self.context.mix {
            WorkloadOperationFamily::SetAdditions => return self.read_set(client).await.map(|_| None),
            WorkloadOperationFamily::Registers { .. } => OperationAction::Read { key: 0, value: None },
            WorkloadOperationFamily::Requests => OperationAction::Request(0),
        };
        match self.perform(client, node, action).await? {
            WorkloadOperationResult::Success | WorkloadOperationResult::Value(_) => Ok(None),
            WorkloadOperationResult::Rejected(reason)
            | WorkloadOperationResult::Indeterminate(reason)
            | WorkloadOperationResult::Wrong(reason) => {
                bail!(reason)
            }
        }
    }

    async fn perform(
        &self,
        client: &mut WorkloadClientProcess,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let request = match action {
            OperationAction::Request(number) | OperationAction::Custom { number, .. } => {
                json!({"f": "request", "value": number})
            }
            OperationAction::Add(value) => json!({"f": "add", "value": value}),
            OperationAction::Write { key, value } => json!({"f": "write", "key": key, "value": value}),
            OperationAction::Read { key, .. } => json!({"f": "read", "key": key}),
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        let CommandClientReply { r#type, value, error } = client.call(request).await?;
        let reason = || error.unwrap_or("the client gave no reason".into());
        Ok(match r#type {
            CommandClientReplyType::Ok if !matches!(action, OperationAction::Read { .. }) => {
                WorkloadOperationResult::Success
            }
            CommandClientReplyType::Ok => match parse_number(&value) {
                None if !value.is_null() => WorkloadOperationResult::Wrong(format!("the register holds {value}")),
                number => WorkloadOperationResult::Value(number),
            },
            CommandClientReplyType::Fail => WorkloadOperationResult::Rejected(reason()),
            CommandClientReplyType::Info => WorkloadOperationResult::Indeterminate(reason()),
            CommandClientReplyType::Wrong => WorkloadOperationResult::Wrong(reason()),
        })
    }

    async fn read_set(&self, client: &mut WorkloadClientProcess) -> Result<Vec<String>> {
        let reply = client.call(json!({"f": "members"})).await?;
        if !matches!(reply.r#type, CommandClientReplyType::Ok) {
            bail!(reply.error.unwrap_or("the client could not read the members".into()));
        }
        let as_text = |member: &Value| match (parse_number(member), member) {
            (Some(number), _) => number.to_string(),
            (None, Value::String(text)) => text.clone(),
            (None, other) => other.to_string(),
        };
        let members = reply.value.as_array().context("the client's value for members is not a list")?;
        Ok(members.iter().map(as_text).collect())
    }
}
