//! `command`: the user's own client. Each process serves one node, and answers one JSON line with another.

use super::wire::Wire;
use super::{Driver, Reply, Setting};
use crate::host::Task;
use crate::host::protocol::Job;
use anyhow::{Context, Result, bail};
use results::service::Action;
use serde::Deserialize;
use serde_json::{Value, json};
use std::io;
use std::net::Ipv4Addr;
use tokio::net::TcpListener;

pub struct Command(pub Setting);

/// Dropping the task kills the process.
pub struct Client {
    wire: Wire,
    _task: Task,
}

/// As in Jepsen: it has happened, it has not, or there is no telling.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Type {
    Ok,
    Fail,
    #[serde(alias = "unknown")]
    Info,
    Wrong,
}

#[derive(Deserialize)]
struct Line {
    r#type: Type,
    #[serde(default)]
    value: Value,
    error: Option<String>,
}

async fn call(client: &mut Client, request: Value) -> io::Result<Line> {
    client.wire.send(format!("{request}\n").as_bytes()).await?;
    let line =
        client.wire.line().await.map_err(|_| io::Error::other("the client ended; the log of workload may say why"))?;
    serde_json::from_slice(line).map_err(|error| {
        let line = line[..line.len().min(100)].escape_ascii();
        io::Error::other(format!("the client printed `{line}`, and not a line such as {{\"type\": \"ok\"}}: {error}"))
    })
}

/// A number, or the text of one.
fn number(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

impl Driver for Command {
    type Connection = Client;
    const CONNECTIONS: usize = 8;

    async fn connect(&self, node: usize) -> io::Result<Client> {
        let (listener, address) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?, self.0.address(node));
        let variables = [
            ("TARGET", self.0.name(node).into()),
            ("TARGET_IP", address.ip().to_string()),
            ("TARGET_PORT", address.port().to_string()),
        ];
        let task = self.0.host.begin(Job::Client {
            command: self.0.workload.command.clone().unwrap_or_default(),
            port: listener.local_addr()?.port(),
            variables: variables.map(|(name, value)| (name.into(), value)).into(),
        });
        Ok(Client { wire: Wire::over(listener.accept().await?.0)?, _task: task })
    }

    fn is_usable(client: &Client) -> bool {
        client.wire.is_usable()
    }

    /// An operation that changes nothing shows that the client speaks the protocol.
    async fn prepare(&self, client: &mut Client, node: usize) -> Result<Option<String>> {
        let action = match super::checker_for(&self.0.workload) {
            Some(results::service::Check::Set) => return self.members(client).await.map(|_| None),
            Some(results::service::Check::Register) => Action::Read { key: 0, value: None },
            None => Action::Request(0),
        };
        match self.perform(client, node, action).await? {
            Reply::Done | Reply::Value(_) => Ok(None),
            Reply::Refused(why) | Reply::Doubtful(why) | Reply::Wrong(why) => bail!(why),
        }
    }

    async fn perform(&self, client: &mut Client, _: usize, action: Action) -> io::Result<Reply> {
        let request = match action {
            Action::Request(number) | Action::Named { number, .. } => json!({"f": "request", "value": number}),
            Action::Add(value) => json!({"f": "add", "value": value}),
            Action::Write { key, value } => json!({"f": "write", "key": key, "value": value}),
            Action::Read { key, .. } => json!({"f": "read", "key": key}),
        };
        let Line { r#type, value, error } = call(client, request).await?;
        let why = || error.unwrap_or("the client gave no reason".into());
        Ok(match r#type {
            Type::Ok if !matches!(action, Action::Read { .. }) => Reply::Done,
            Type::Ok if value.is_null() || number(&value).is_some() => Reply::Value(number(&value)),
            Type::Ok => Reply::Wrong(format!("the register holds {value}")),
            Type::Fail => Reply::Refused(why()),
            Type::Info => Reply::Doubtful(why()),
            Type::Wrong => Reply::Wrong(why()),
        })
    }

    async fn members(&self, client: &mut Client) -> Result<Vec<i64>> {
        match call(client, json!({"f": "members"})).await? {
            Line { r#type: Type::Ok, value, .. } => {
                let members = value.as_array().and_then(|members| members.iter().map(number).collect());
                members.context("the client's value for members is not a list of numbers")
            }
            Line { error, .. } => bail!(error.unwrap_or("the client could not read the members".into())),
        }
    }
}
