//! `command`: the user's own client. Each process serves one node, and answers one JSON line with another.

use super::stream::BufferedTcpStream;
use super::{OperationResult, WorkloadDriver, WorkloadDriverConfig};
use anyhow::{Context, Result, bail};
use node::NodeJobHandle;
use node::protocol::NodeJob;
use results::service::OperationAction;
use serde::Deserialize;
use serde_json::{Value, json};
use std::io;
use std::net::Ipv4Addr;
use tokio::net::TcpListener;

pub struct CommandDriver(pub WorkloadDriverConfig);

/// Dropping the task kills the process.
pub struct ClientProcess {
    stream: BufferedTcpStream,
    _task: NodeJobHandle,
}

/// As in Jepsen: it has happened, it has not, or there is no telling.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ClientReplyType {
    Ok,
    Fail,
    #[serde(alias = "unknown")]
    Info,
    Wrong,
}

#[derive(Deserialize)]
struct ClientReply {
    r#type: ClientReplyType,
    #[serde(default)]
    value: Value,
    error: Option<String>,
}

async fn call(client: &mut ClientProcess, request: Value) -> io::Result<ClientReply> {
    client.stream.send(format!("{request}\n").as_bytes()).await?;
    let line = client
        .stream
        .read_line()
        .await
        .map_err(|_| io::Error::other("the client ended; the log of workload may say why"))?;
    serde_json::from_slice(line).map_err(|error| {
        let line = line[..line.len().min(100)].escape_ascii();
        io::Error::other(format!("the client printed `{line}`, and not a line such as {{\"type\": \"ok\"}}: {error}"))
    })
}

/// A number, or the text of one.
fn parse_number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

impl WorkloadDriver for CommandDriver {
    type Connection = ClientProcess;
    const DEFAULT_CONNECTIONS: usize = 8;

    async fn connect(&self, node: usize) -> io::Result<ClientProcess> {
        let (listener, address) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, self.0.address(node));
        let variables = [
            ("TARGET", self.0.name(node).into()),
            ("TARGET_IP", address.ip().to_string()),
            ("TARGET_PORT", address.port().to_string()),
        ];
        let task = self.0.host.spawn_job(NodeJob::Client {
            command: self.0.workload.command.clone().unwrap_or_default(),
            port: listener.local_addr()?.port(),
            variables: variables.map(|(name, value)| (name.into(), value)).into(),
        });
        Ok(ClientProcess { stream: BufferedTcpStream::new(listener.accept().await?.0)?, _task: task })
    }

    fn is_usable(client: &ClientProcess) -> bool {
        client.stream.is_usable()
    }

    /// An operation that changes nothing shows that the client speaks the protocol.
    async fn prepare(&self, client: &mut ClientProcess, node: usize) -> Result<Option<String>> {
        let action = match super::checker_for(&self.0.workload) {
            Some(results::service::ConsistencyCheck::Set) => return self.read_set(client).await.map(|_| None),
            Some(results::service::ConsistencyCheck::Register) => OperationAction::Read { key: 0, value: None },
            None => OperationAction::Request(0),
        };
        match self.perform(client, node, action).await? {
            OperationResult::Success | OperationResult::Value(_) => Ok(None),
            OperationResult::Rejected(why) | OperationResult::Indeterminate(why) | OperationResult::Wrong(why) => {
                bail!(why)
            }
        }
    }

    async fn perform(
        &self,
        client: &mut ClientProcess,
        _: usize,
        action: OperationAction,
    ) -> io::Result<OperationResult> {
        let request = match action {
            OperationAction::Request(number) | OperationAction::Custom { number, .. } => {
                json!({"f": "request", "value": number})
            }
            OperationAction::Add(value) => json!({"f": "add", "value": value}),
            OperationAction::Write { key, value } => json!({"f": "write", "key": key, "value": value}),
            OperationAction::Read { key, .. } => json!({"f": "read", "key": key}),
        };
        let ClientReply { r#type, value, error } = call(client, request).await?;
        let why = || error.unwrap_or("the client gave no reason".into());
        Ok(match r#type {
            ClientReplyType::Ok if !matches!(action, OperationAction::Read { .. }) => OperationResult::Success,
            ClientReplyType::Ok if value.is_null() || parse_number(&value).is_some() => {
                OperationResult::Value(parse_number(&value))
            }
            ClientReplyType::Ok => OperationResult::Wrong(format!("the register holds {value}")),
            ClientReplyType::Fail => OperationResult::Rejected(why()),
            ClientReplyType::Info => OperationResult::Indeterminate(why()),
            ClientReplyType::Wrong => OperationResult::Wrong(why()),
        })
    }

    async fn read_set(&self, client: &mut ClientProcess) -> Result<Vec<i64>> {
        match call(client, json!({"f": "members"})).await? {
            ClientReply { r#type: ClientReplyType::Ok, value, .. } => {
                let members = value.as_array().and_then(|members| members.iter().map(parse_number).collect());
                members.context("the client's value for members is not a list of numbers")
            }
            ClientReply { error, .. } => bail!(error.unwrap_or("the client could not read the members".into())),
        }
    }
}
