//! `redis`: a set or registers, on given nodes or on the master that the sentinels name.

use super::stream::{BufferedTcpStream, malformed_response};
use super::{OperationResult, WorkloadDriver, WorkloadDriverConfig};
use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use results::service::OperationAction;
use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::time::timeout;

const SET_KEY: &str = "faultload:set";
pub const SENTINEL_PORT: u16 = 26379;
/// How long one sentinel, or one node at the end, gets to answer a question about roles.
const ROLE_QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// An error's text, or the strings and numbers of an answer with its nesting taken out.
type RedisReply = Result<Vec<Option<String>>, String>;

pub(super) async fn call(stream: &mut BufferedTcpStream, words: &[&str]) -> io::Result<RedisReply> {
    let encoded: String = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    stream.send(format!("*{}\r\n{encoded}", words.len()).as_bytes()).await?;
    let (mut items, mut left) = (Vec::new(), 1usize);
    while left > 0 {
        let line = String::from_utf8_lossy(stream.read_line().await?).into_owned();
        let (kind, rest) = line.split_at_checked(1).ok_or_else(|| malformed_response("RESP"))?;
        left -= 1;
        match (kind, rest.parse::<u32>()) {
            ("-", _) => return Ok(Err(rest.into())),
            ("+" | ":", _) => items.push(Some(rest.into())),
            ("$" | "*", _) if rest == "-1" => items.push(None),
            ("$", Ok(length)) => items.push(Some(
                String::from_utf8_lossy(&stream.read_exact(length as usize + 2).await?[..length as usize]).into(),
            )),
            ("*", Ok(count)) => left += count as usize,
            _ => return Err(malformed_response("RESP")),
        }
    }
    Ok(Ok(items))
}

pub struct RedisDriver {
    config: WorkloadDriverConfig,
    sentinels: Vec<usize>,
    /// As the sentinels last said. It is asked for again after each error.
    master: Cell<Option<usize>>,
    /// Which sentinel is asked next.
    next_sentinel: Cell<usize>,
}

impl RedisDriver {
    pub fn new(config: WorkloadDriverConfig) -> Self {
        Self {
            sentinels: config.layout.resolve(&config.workload.sentinels),
            master: Cell::new(None),
            next_sentinel: Cell::new(0),
            config,
        }
    }

    async fn query_sentinel(&self, sentinel: usize) -> io::Result<usize> {
        let WorkloadDriverConfig { workload, layout, .. } = &self.config;
        let address =
            SocketAddr::from((layout.hosts[sentinel].address, workload.sentinel_port.unwrap_or(SENTINEL_PORT)));
        let name = workload.master.as_deref().unwrap_or("mymaster");
        let answer =
            call(&mut BufferedTcpStream::connect(address).await?, &["SENTINEL", "get-master-addr-by-name", name])
                .await?;
        let named = answer.map_err(io::Error::other)?.into_iter().next().flatten();
        let found = named.and_then(|named| {
            layout.hosts.iter().position(|host| host.name == named || host.address.to_string() == named)
        });
        found.ok_or_else(|| {
            io::Error::other(format!("{} knows no node as the master {name}", self.config.name(sentinel)))
        })
    }

    async fn is_master(&self, node: usize) -> Result<bool> {
        let role =
            timeout(ROLE_QUERY_TIMEOUT, async { call(&mut self.connect(node).await?, &["ROLE"]).await }).await??;
        Ok(role.or_else(|error| bail!(error))?.first().is_some_and(|role| role.as_deref() == Some("master")))
    }
}

impl WorkloadDriver for RedisDriver {
    type Connection = BufferedTcpStream;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        let mut stream = BufferedTcpStream::connect(self.config.address(node)).await?;
        if let Some(password) = &self.config.workload.password {
            call(&mut stream, &["AUTH", password]).await?.map_err(io::Error::other)?;
        }
        Ok(stream)
    }

    fn is_usable(stream: &BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    async fn prepare(&self, stream: &mut BufferedTcpStream, _: usize) -> Result<Option<String>> {
        call(stream, &["EXISTS", SET_KEY]).await?.or_else(|error| bail!(error)).map(|_| None)
    }

    async fn route(&self, node: usize) -> io::Result<usize> {
        if self.sentinels.is_empty() {
            return Ok(node);
        }
        let mut master = self.master.get().ok_or_else(|| io::Error::other("no sentinel answers"));
        for _ in 0..self.sentinels.len() {
            if master.is_err() {
                let sentinel =
                    self.sentinels[self.next_sentinel.replace(self.next_sentinel.get() + 1) % self.sentinels.len()];
                master = timeout(ROLE_QUERY_TIMEOUT, self.query_sentinel(sentinel)).await.unwrap_or(master);
            }
        }
        master.inspect(|&master| self.master.set(Some(master)))
    }

    fn on_failure(&self, node: usize) {
        self.master.set(self.master.get().filter(|&master| master != node));
    }

    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        _: usize,
        action: OperationAction,
    ) -> io::Result<OperationResult> {
        let register = |key| format!("faultload:register:{key}");
        let answer = match action {
            OperationAction::Add(value) => call(stream, &["SADD", SET_KEY, &value.to_string()]).await?,
            OperationAction::Write { key, value } => call(stream, &["SET", &register(key), &value.to_string()]).await?,
            OperationAction::Read { key, .. } => call(stream, &["GET", &register(key)]).await?,
            OperationAction::Request(_) | OperationAction::Custom { .. } => call(stream, &["PING"]).await?,
        };
        Ok(match (answer, action) {
            (Err(error), _) => OperationResult::Rejected(error),
            (Ok(items), OperationAction::Read { .. }) => {
                OperationResult::from_register(items.into_iter().next().flatten().as_deref())
            }
            (Ok(_), _) => OperationResult::Success,
        })
    }

    /// A master that was cut off keeps its role for a while after healing, with writes that it is about to drop.
    async fn authoritative_nodes(&self, running: &[usize]) -> Result<Vec<usize>> {
        let roles = try_join_all(running.iter().map(|&node| self.is_master(node))).await?;
        let masters: Vec<_> =
            running.iter().zip(roles).filter_map(|(&node, is_master)| is_master.then_some(node)).collect();
        ensure!(self.sentinels.is_empty() || masters.len() == 1, "{} nodes claim to be the master", masters.len());
        Ok(if masters.is_empty() { running.into() } else { masters })
    }

    async fn read_set(&self, stream: &mut BufferedTcpStream) -> Result<Vec<i64>> {
        let members = call(stream, &["SMEMBERS", SET_KEY]).await?.or_else(|error| bail!(error))?;
        Ok(members.into_iter().filter_map(|member| member?.parse().ok()).collect())
    }
}
