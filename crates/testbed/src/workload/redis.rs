//! `redis`: a set or registers, on given nodes or on the master that the sentinels name.

use super::wire::{Wire, garbled};
use super::{Driver, Reply, Setting};
use anyhow::{Result, bail, ensure};
use futures_util::future::try_join_all;
use results::service::Action;
use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::time::timeout;

const SET: &str = "faultload:set";
pub const SENTINEL_PORT: u16 = 26379;
/// How long one sentinel, or one node at the end, gets to answer a question about roles.
const PATIENCE: Duration = Duration::from_secs(1);

/// An error's text, or the strings and numbers of an answer with its nesting taken out.
type Answer = Result<Vec<Option<String>>, String>;

pub(super) async fn call(wire: &mut Wire, words: &[&str]) -> io::Result<Answer> {
    let encoded: String = words.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    wire.send(format!("*{}\r\n{encoded}", words.len()).as_bytes()).await?;
    let (mut items, mut left) = (Vec::new(), 1usize);
    while left > 0 {
        let line = String::from_utf8_lossy(wire.line().await?).into_owned();
        let (kind, rest) = line.split_at_checked(1).ok_or_else(|| garbled("RESP"))?;
        left -= 1;
        match (kind, rest.parse::<u32>()) {
            ("-", _) => return Ok(Err(rest.into())),
            ("+" | ":", _) => items.push(Some(rest.into())),
            ("$" | "*", _) if rest == "-1" => items.push(None),
            ("$", Ok(length)) => items
                .push(Some(String::from_utf8_lossy(&wire.take(length as usize + 2).await?[..length as usize]).into())),
            ("*", Ok(count)) => left += count as usize,
            _ => return Err(garbled("RESP")),
        }
    }
    Ok(Ok(items))
}

pub struct Redis {
    setting: Setting,
    sentinels: Vec<usize>,
    /// As the sentinels last said. It is asked for again after each error.
    master: Cell<Option<usize>>,
    /// Which sentinel is asked next.
    turn: Cell<usize>,
}

impl Redis {
    pub fn new(setting: Setting) -> Self {
        Self {
            sentinels: setting.layout.named(&setting.workload.sentinels),
            master: Cell::new(None),
            turn: Cell::new(0),
            setting,
        }
    }

    async fn ask_sentinel(&self, sentinel: usize) -> io::Result<usize> {
        let Setting { workload, layout, .. } = &self.setting;
        let address =
            SocketAddr::from((layout.hosts[sentinel].address, workload.sentinel_port.unwrap_or(SENTINEL_PORT)));
        let name = workload.master.as_deref().unwrap_or("mymaster");
        let answer = call(&mut Wire::connect(address).await?, &["SENTINEL", "get-master-addr-by-name", name]).await?;
        let named = answer.map_err(io::Error::other)?.into_iter().next().flatten();
        let found = named.and_then(|named| {
            layout.hosts.iter().position(|host| host.name == named || host.address.to_string() == named)
        });
        found.ok_or_else(|| {
            io::Error::other(format!("{} knows no node as the master {name}", self.setting.name(sentinel)))
        })
    }

    async fn is_master(&self, node: usize) -> Result<bool> {
        let role = timeout(PATIENCE, async { call(&mut self.connect(node).await?, &["ROLE"]).await }).await??;
        Ok(role.or_else(|error| bail!(error))?.first().is_some_and(|role| role.as_deref() == Some("master")))
    }
}

impl Driver for Redis {
    type Connection = Wire;

    async fn connect(&self, node: usize) -> io::Result<Wire> {
        let mut wire = Wire::connect(self.setting.address(node)).await?;
        if let Some(password) = &self.setting.workload.password {
            call(&mut wire, &["AUTH", password]).await?.map_err(io::Error::other)?;
        }
        Ok(wire)
    }

    fn is_usable(wire: &Wire) -> bool {
        wire.is_usable()
    }

    async fn prepare(&self, wire: &mut Wire, _: usize) -> Result<Option<String>> {
        call(wire, &["EXISTS", SET]).await?.or_else(|error| bail!(error)).map(|_| None)
    }

    async fn route(&self, node: usize) -> io::Result<usize> {
        if self.sentinels.is_empty() {
            return Ok(node);
        }
        let mut master = self.master.get().ok_or_else(|| io::Error::other("no sentinel answers"));
        for _ in 0..self.sentinels.len() {
            if master.is_err() {
                let sentinel = self.sentinels[self.turn.replace(self.turn.get() + 1) % self.sentinels.len()];
                master = timeout(PATIENCE, self.ask_sentinel(sentinel)).await.unwrap_or(master);
            }
        }
        master.inspect(|&master| self.master.set(Some(master)))
    }

    fn note_failure(&self, node: usize) {
        self.master.set(self.master.get().filter(|&master| master != node));
    }

    async fn perform(&self, wire: &mut Wire, _: usize, action: Action) -> io::Result<Reply> {
        let register = |key| format!("faultload:register:{key}");
        let answer = match action {
            Action::Add(value) => call(wire, &["SADD", SET, &value.to_string()]).await?,
            Action::Write { key, value } => call(wire, &["SET", &register(key), &value.to_string()]).await?,
            Action::Read { key, .. } => call(wire, &["GET", &register(key)]).await?,
            Action::Request(_) | Action::Named { .. } => call(wire, &["PING"]).await?,
        };
        Ok(match (answer, action) {
            (Err(error), _) => Reply::Refused(error),
            (Ok(items), Action::Read { .. }) => Reply::of_register(items.into_iter().next().flatten().as_deref()),
            (Ok(_), _) => Reply::Done,
        })
    }

    /// A master that was cut off keeps its role for a while after healing, with writes that it is about to drop.
    async fn authorities(&self, running: &[usize]) -> Result<Vec<usize>> {
        let roles = try_join_all(running.iter().map(|&node| self.is_master(node))).await?;
        let masters: Vec<_> =
            running.iter().zip(roles).filter_map(|(&node, is_master)| is_master.then_some(node)).collect();
        ensure!(self.sentinels.is_empty() || masters.len() == 1, "{} nodes claim to be the master", masters.len());
        Ok(if masters.is_empty() { running.into() } else { masters })
    }

    async fn members(&self, wire: &mut Wire) -> Result<Vec<i64>> {
        let members = call(wire, &["SMEMBERS", SET]).await?.or_else(|error| bail!(error))?;
        Ok(members.into_iter().filter_map(|member| member?.parse().ok()).collect())
    }
}
