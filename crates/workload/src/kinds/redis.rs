//! The `redis` workload: a set, registers, a counter or queues, on the given nodes or on the master that the sentinels name.

use crate::check_keys::WorkloadCheckKind;
use crate::driver::{WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Error, Result, ensure};
use clients::ServerEndpoint;
use clients::resp::{call, is_refusal};
use clients::stream::BufferedTcpStream;
use futures_util::future::try_join_all;
use proxy::ProxyProtocol;
use results::service::OperationAction;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::values::StringList;
use spec::{ExperimentKeyValidator, ValidationResult};
use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;
use tokio::time::timeout;

/// Sets a register to the second argument if it holds the first, and returns whether it did.
const CAS_SCRIPT: &str =
    "if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end redis.call('SET', KEYS[1], ARGV[2]) return 1";
const DEFAULT_SENTINEL_PORT: u16 = 26379;
/// How long a sentinel gets to name the master.
const SENTINEL_QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// A workload that keeps a set, registers, a counter or queues in Redis.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct RedisWorkload {
    /// The server's password.
    password: Option<String>,
    /// The nodes that run Redis Sentinel. Operations then go to the target that they name as the master.
    #[serde(default)]
    sentinels: StringList,
    /// The port that the sentinels listen on. The default is 26379.
    sentinel_port: Option<u16>,
    /// The name by which the sentinels know the master. The default is "mymaster".
    master: Option<String>,
}

impl RedisWorkload {
    fn sentinel_port(&self) -> u16 {
        self.sentinel_port.unwrap_or(DEFAULT_SENTINEL_PORT)
    }
}

impl WorkloadKindBehavior for RedisWorkload {
    fn default_port(&self, _: bool) -> u16 {
        6379
    }

    fn supported_checks(&self) -> &'static [WorkloadCheckKind] {
        use WorkloadCheckKind::*;
        &[Set, Register, Counter, Queue]
    }

    fn validate(&self, validator: &ExperimentKeyValidator) -> ValidationResult {
        validator.validate_host_names("sentinels", &self.sentinels, false)
    }

    fn proxy_protocol(&self) -> Option<ProxyProtocol> {
        Some(ProxyProtocol::Redis)
    }

    fn other_servers(&self) -> Option<(&[String], u16)> {
        Some((&self.sentinels, self.sentinel_port()))
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let driver = RedisDriver {
            context: context.clone(),
            keys: self.clone(),
            sentinels: context.layout.resolve(&self.sentinels),
            master: Cell::new(None),
            sentinel_queries: Cell::new(0),
        };
        new_generator(driver, context)
    }
}

/// Performs the operations of the `redis` workload, and follows the master through failovers.
struct RedisDriver {
    context: WorkloadDriverContext,
    keys: RedisWorkload,
    sentinels: Vec<usize>,
    /// The master that the sentinels last named. It is forgotten when an operation on it fails.
    master: Cell<Option<usize>>,
    /// How often a sentinel has been asked for the master. They are asked in turn.
    sentinel_queries: Cell<usize>,
}

impl RedisDriver {
    fn set_key(&self) -> String {
        format!("faultload:set{}", self.context.data_suffix)
    }

    /// The name of one of the workload's registers, counters or queues.
    fn key(&self, content: &str, key: i64) -> String {
        format!("faultload:{content}{}:{key}", self.context.data_suffix)
    }

    /// Asks one sentinel which node is the master.
    async fn query_sentinel(&self, sentinel: usize) -> io::Result<usize> {
        let hosts = &self.context.layout.hosts;
        let master_name = self.keys.master.as_deref().unwrap_or("mymaster");
        let address = (hosts[sentinel].address, self.keys.sentinel_port()).into();
        let mut stream =
            BufferedTcpStream::connect(ServerEndpoint { address, ..self.context.server(sentinel) }).await?;
        let reply = call(&mut stream, &["SENTINEL", "get-master-addr-by-name", master_name]).await?;
        let address = reply.map_err(io::Error::other)?.into_iter().next().flatten();
        let master = address.and_then(|address| {
            hosts.iter().position(|host| host.name == address || host.address.to_string() == address)
        });
        master.ok_or_else(|| {
            io::Error::other(format!("{} knows no node as the master {master_name}", hosts[sentinel].name))
        })
    }

    async fn is_master(&self, node: usize) -> Result<bool> {
        let reply = call(&mut self.connect(node).await?, &["ROLE"]).await?.map_err(Error::msg)?;
        Ok(reply.first().is_some_and(|role| role.as_deref() == Some("master")))
    }
}

impl WorkloadProtocolDriver for RedisDriver {
    type Connection = BufferedTcpStream;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        let mut stream = BufferedTcpStream::connect(self.context.server(node)).await?;
        if let Some(password) = &self.keys.password {
            call(&mut stream, &["AUTH", password]).await?.map_err(io::Error::other)?;
        }
        Ok(stream)
    }

    async fn is_usable(stream: &mut BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    async fn prepare(&self, stream: &mut BufferedTcpStream, _: usize) -> Result<Option<String>> {
        call(stream, &["EXISTS", &self.set_key()]).await?.map_err(Error::msg)?;
        Ok(None)
    }

    async fn route(&self, node: usize) -> io::Result<usize> {
        if self.sentinels.is_empty() {
            return Ok(node);
        }
        if let Some(master) = self.master.get() {
            return Ok(master);
        }
        let mut last_error = io::Error::other("no sentinel answers");
        for _ in 0..self.sentinels.len() {
            let turn = self.sentinel_queries.replace(self.sentinel_queries.get() + 1);
            match timeout(SENTINEL_QUERY_TIMEOUT, self.query_sentinel(self.sentinels[turn % self.sentinels.len()]))
                .await
            {
                Ok(Ok(master)) => {
                    self.master.set(Some(master));
                    return Ok(master);
                }
                Ok(Err(error)) => last_error = error,
                Err(_timed_out) => {}
            }
        }
        Err(last_error)
    }

    fn on_failure(&self, node: usize) {
        if self.master.get() == Some(node) {
            self.master.set(None);
        }
    }

    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let register = |key| self.key("register", key);
        let counter = || self.key("counter", self.context.key_offset.get());
        let reply = match action {
            OperationAction::Add(value) => call(stream, &["SADD", &self.set_key(), &value.to_string()]).await?,
            OperationAction::Write { key, value } => call(stream, &["SET", &register(key), &value.to_string()]).await?,
            OperationAction::Read { key, .. } => call(stream, &["GET", &register(key)]).await?,
            OperationAction::Cas { key, from: Some(from), to, .. } => {
                call(stream, &["EVAL", CAS_SCRIPT, "1", &register(key), &from.to_string(), &to.to_string()]).await?
            }
            OperationAction::Increment(delta) => call(stream, &["INCRBY", &counter(), &delta.to_string()]).await?,
            OperationAction::ReadCounter(_) => call(stream, &["GET", &counter()]).await?,
            OperationAction::Enqueue { key, value } => {
                call(stream, &["RPUSH", &self.key("queue", key), &value.to_string()]).await?
            }
            OperationAction::Dequeue { key, limit } => {
                call(stream, &["LPOP", &self.key("queue", key), &limit.to_string()]).await?
            }
            _ => return Err(io::ErrorKind::Unsupported.into()),
        };
        Ok(match reply {
            Err(message) if is_refusal(&message) => WorkloadOperationResult::Rejected(message),
            Err(message) => WorkloadOperationResult::Indeterminate(message),
            Ok(items) if matches!(action, OperationAction::Read { .. } | OperationAction::ReadCounter(_)) => {
                WorkloadOperationResult::from_register(items.into_iter().next().flatten().as_deref())
            }
            Ok(items) if matches!(action, OperationAction::Cas { .. }) && items == [Some("0".into())] => {
                WorkloadOperationResult::Declined
            }
            Ok(items) if matches!(action, OperationAction::Dequeue { .. }) => {
                match items.iter().flatten().map(|message| message.parse()).collect() {
                    Ok(messages) => WorkloadOperationResult::Messages(messages),
                    Err(_) => WorkloadOperationResult::Wrong(format!("the queue held {items:?}")),
                }
            }
            Ok(_) => WorkloadOperationResult::Success,
        })
    }

    fn is_coordinator(&self, node: usize) -> bool {
        self.sentinels.contains(&node)
    }

    /// With sentinels, returns the master, and fails unless there is just one. A master that was cut off keeps its role
    /// for a while after the partition heals, and holds writes that it is about to drop.
    async fn authoritative_nodes(&self, running: &[usize]) -> Result<Vec<usize>> {
        if self.sentinels.is_empty() {
            return Ok(running.into());
        }
        let roles = try_join_all(running.iter().map(|&node| self.is_master(node))).await?;
        let masters: Vec<_> =
            running.iter().zip(roles).filter_map(|(&node, is_master)| is_master.then_some(node)).collect();
        ensure!(masters.len() == 1, "{} nodes claim to be the master", masters.len());
        Ok(masters)
    }

    async fn read_set(&self, stream: &mut BufferedTcpStream) -> Result<Vec<String>> {
        let members = call(stream, &["SMEMBERS", &self.set_key()]).await?.map_err(Error::msg)?;
        Ok(members.into_iter().map(Option::unwrap_or_default).collect())
    }
}
