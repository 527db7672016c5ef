//! The `command` workload: the user's own client program. Each of its processes serves one node, reads one operation
//! as a JSON line on stdin, and answers with a JSON line on stdout.

use crate::check_keys::{WorkloadCheckKind, WorkloadOperationFamily, parse_consistency};
use crate::driver::{OPENING_BALANCE, WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Context, Result, anyhow, bail, ensure};
use clients::stream::BufferedTcpStream;
use node::NodeJobHandle;
use node::protocol::NodeAgentJob;
use results::service::{ConsistencyLevel, OperationAction, TransactionStep};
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
    /// The shell command of your client, which reads operations and prints answers as JSON lines.
    command: String,
    /// The isolation level that your client asks for, which it gets in the variable ISOLATION. Unless `consistency` is
    /// given, the append check is of the level with this name, or else of "serializable".
    isolation: Option<String>,
}

impl WorkloadKindBehavior for CommandWorkload {
    fn default_port(&self, _: bool) -> u16 {
        0
    }

    fn supported_checks(&self) -> &'static [WorkloadCheckKind] {
        use WorkloadCheckKind::*;
        &[Set, Register, Append, Bank, Counter, Queue, None]
    }

    fn supports_tls(&self) -> bool {
        false
    }

    fn validate(&self, _: &ExperimentKeyValidator) -> ValidationResult {
        Ok(())
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let is_needed = context.checks.consistency.is_none()
            && matches!(context.mix, WorkloadOperationFamily::ListTransactions { .. });
        let level = self
            .isolation
            .as_deref()
            .filter(|_| is_needed)
            .map_or(Ok(ConsistencyLevel::Serializable), parse_consistency);
        let driver = CommandWorkloadDriver {
            context: context.clone(),
            keys: self.clone(),
            claimed_consistency: level
                .map_err(|error| anyhow!("give consistency, since isolation names no level to check: {error}"))?,
            are_accounts_open: false.into(),
        };
        new_generator(driver, context)
    }
}

/// Performs the operations of the `command` workload by passing them to processes of the user's client.
struct CommandWorkloadDriver {
    context: WorkloadDriverContext,
    keys: CommandWorkload,
    claimed_consistency: ConsistencyLevel,
    /// Whether a target has opened the accounts of the bank check. The lock keeps two from doing so at once.
    are_accounts_open: tokio::sync::Mutex<bool>,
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

impl CommandClientReply {
    /// The result of the operation. `parse` reads the value of a success.
    fn into_result(
        self,
        parse: impl FnOnce(&Value) -> io::Result<WorkloadOperationResult>,
    ) -> io::Result<WorkloadOperationResult> {
        let reason = || self.error.unwrap_or("the client gave no reason".into());
        Ok(match self.r#type {
            CommandClientReplyType::Ok => parse(&self.value)?,
            CommandClientReplyType::Fail => WorkloadOperationResult::Rejected(reason()),
            CommandClientReplyType::Info => WorkloadOperationResult::Indeterminate(reason()),
            CommandClientReplyType::Wrong => WorkloadOperationResult::Wrong(reason()),
        })
    }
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

/// Reads a list of integers, for which null stands if it is empty.
fn parse_numbers(value: &Value) -> Option<Vec<i64>> {
    if value.is_null() { Some(Vec::new()) } else { value.as_array()?.iter().map(parse_number).collect() }
}

/// Reads the value with which the client has reported a success.
fn parse_answer(action: OperationAction, value: &Value) -> io::Result<WorkloadOperationResult> {
    use WorkloadOperationResult::{Balances, Declined, Messages, Success, Wrong};
    Ok(match action {
        OperationAction::Read { .. } | OperationAction::ReadCounter(_) => match parse_number(value) {
            None if !value.is_null() => Wrong(format!("the register holds {value}")),
            number => WorkloadOperationResult::Value(number),
        },
        OperationAction::Cas { .. } | OperationAction::Transfer { .. } if *value == false => Declined,
        OperationAction::ReadBalances => {
            let message = "the client's value for balances is no object such as {\"0\": 100}";
            let accounts = value.as_object().ok_or_else(|| io::Error::other(message))?.iter();
            let balances = accounts.map(|(account, balance)| Some((account.parse().ok()?, parse_number(balance))));
            balances.collect::<Option<_>>().map_or_else(|| Wrong(format!("the accounts are {value}")), Balances)
        }
        OperationAction::Dequeue { .. } => {
            let messages = parse_number(value).map(|message| vec![message]).or_else(|| parse_numbers(value));
            messages.map_or_else(|| Wrong(format!("the queue held {value}")), Messages)
        }
        _ => Success,
    })
}

/// Reads the triples with which the client has reported that a transaction of these steps has committed.
fn parse_lists(steps: &[TransactionStep], value: &Value) -> io::Result<WorkloadOperationResult> {
    let mismatch = || io::Error::other("the client's value for txn is not its triples, with the reads filled in");
    let mut lists = Vec::new();
    for (index, step) in steps.iter().enumerate() {
        let TransactionStep::Read { key, .. } = *step else { continue };
        let triple = value[index].as_array().filter(|triple| triple.len() == 3 && triple[0] == "r");
        let read = &triple.filter(|triple| parse_number(&triple[1]) == Some(key)).ok_or_else(mismatch)?[2];
        let Some(list) = parse_numbers(read) else {
            return Ok(WorkloadOperationResult::Wrong(format!("list {key} holds {read}")));
        };
        lists.push(list);
    }
    Ok(WorkloadOperationResult::Lists(lists))
}

impl CommandWorkloadDriver {
    /// Has one target open the accounts, and fails unless this one has them all.
    async fn open_accounts(&self, client: &mut WorkloadClientProcess, node: usize) -> Result<()> {
        let accounts = self.context.accounts();
        let mut are_open = self.are_accounts_open.lock().await;
        if !*are_open {
            let value = json!({"accounts": Value::from_iter(accounts.clone()), "balance": OPENING_BALANCE});
            let reply = client.call(json!({"f": "open", "value": value})).await?;
            reply.into_result(|_| Ok(WorkloadOperationResult::Success))?.require_success()?;
            *are_open = true;
        }
        let read = self.perform(client, node, OperationAction::ReadBalances).await?.require_success()?;
        let has_all = matches!(read, WorkloadOperationResult::Balances(all) if all.len() == accounts.count());
        ensure!(has_all, "balances does not give each of the accounts that were opened");
        Ok(())
    }
}

impl WorkloadProtocolDriver for CommandWorkloadDriver {
    type Connection = WorkloadClientProcess;
    const DEFAULT_CONNECTIONS: usize = 8;

    async fn connect(&self, node: usize) -> io::Result<WorkloadClientProcess> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = self.context.address(node);
        let mut variables = vec![
            ("TARGET".into(), self.context.node_name(node).into()),
            ("TARGET_IP".into(), address.ip().to_string()),
            ("TARGET_PORT".into(), address.port().to_string()),
        ];
        variables.extend(self.context.name.clone().map(|name| ("WORKLOAD".into(), name)));
        variables.extend(self.keys.isolation.clone().map(|level| ("ISOLATION".into(), level)));
        let port = listener.local_addr()?.port();
        let job =
            self.context.host.spawn_job(NodeAgentJob::Client { command: self.keys.command.clone(), port, variables });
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
            WorkloadOperationFamily::ListTransactions { .. } => {
                let read = TransactionStep::Read { key: self.context.key_offset.get(), list: None };
                return self.transact(client, &[read]).await?.require_success().map(|_| None);
            }
            WorkloadOperationFamily::BankTransfers { .. } => {
                return self.open_accounts(client, node).await.map(|()| None);
            }
            WorkloadOperationFamily::Registers { .. } => OperationAction::Read { key: 0, value: None },
            WorkloadOperationFamily::CounterIncrements => OperationAction::ReadCounter(None),
            WorkloadOperationFamily::QueueMessages { .. } => {
                OperationAction::Dequeue { key: self.context.key_offset.get(), limit: 1 }
            }
            WorkloadOperationFamily::Requests => OperationAction::Request(0),
        };
        self.perform(client, node, action).await?.require_success().map(|_| None)
    }

    async fn perform(
        &self,
        client: &mut WorkloadClientProcess,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let counter_key = self.context.key_offset.get();
        let request = match action {
            OperationAction::Request(number) => json!({"f": "request", "value": number}),
            OperationAction::Add(value) => json!({"f": "add", "value": value}),
            OperationAction::Write { key, value } => json!({"f": "write", "key": key, "value": value}),
            OperationAction::Read { key, .. } => json!({"f": "read", "key": key}),
            OperationAction::Cas { key, from, to, .. } => json!({"f": "cas", "key": key, "value": [from, to]}),
            OperationAction::Transfer { from, to, amount } => {
                json!({"f": "transfer", "value": {"from": from, "to": to, "amount": amount}})
            }
            OperationAction::ReadBalances => {
                json!({"f": "balances", "value": Value::from_iter(self.context.accounts())})
            }
            OperationAction::Increment(delta) => json!({"f": "increment", "key": counter_key, "value": delta}),
            OperationAction::ReadCounter(_) => json!({"f": "read", "key": counter_key}),
            OperationAction::Enqueue { key, value } => json!({"f": "enqueue", "key": key, "value": value}),
            OperationAction::Dequeue { key, limit } => json!({"f": "dequeue", "key": key, "limit": limit}),
            OperationAction::Custom { .. } | OperationAction::Transaction { .. } => {
                return Err(io::ErrorKind::Unsupported.into());
            }
        };
        client.call(request).await?.into_result(|value| parse_answer(action, value))
    }

    async fn transact(
        &self,
        client: &mut WorkloadClientProcess,
        steps: &[TransactionStep],
    ) -> io::Result<WorkloadOperationResult> {
        client.call(json!({"f": "txn", "value": steps})).await?.into_result(|value| parse_lists(steps, value))
    }

    fn claimed_consistency(&self) -> ConsistencyLevel {
        self.claimed_consistency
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
