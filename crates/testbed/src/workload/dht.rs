//! `dht`: lookups in a distributed hash table, through each node's HTTP gateway as OpenDHT has it.

use super::http::{exchange, request};
use super::wire::Wire;
use super::{Driver, Reply, Setting};
use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use dice::Dice;
use results::service::Action;
use sha1::{Digest, Sha1};
use std::io;
use std::time::Duration;

const STREAM: u64 = 1 << 57;

pub struct Dht {
    setting: Setting,
    /// Those that are there from the start.
    first_nodes: Vec<usize>,
    keys: usize,
}

impl Dht {
    pub fn new(setting: Setting) -> Self {
        let mut first_nodes = setting.layout.named(&setting.workload.target);
        first_nodes.retain(|&node| !setting.layout.hosts[node].is_spare);
        Self { first_nodes, keys: setting.workload.keys.unwrap_or(100) as usize, setting }
    }

    /// The path of its key, and its value in Base64. The key is the one that BitTorrent's table would give the value.
    fn entry(&self, index: usize) -> (String, String) {
        let value = format!("faultload {} {index}.", self.setting.seed);
        let key: String =
            Sha1::digest(format!("{}:{value}", value.len())).iter().map(|byte| format!("{byte:02x}")).collect();
        (format!("/{key}"), BASE64_STANDARD.encode(value))
    }
}

impl Driver for Dht {
    type Connection = Wire;
    const PATIENCE: Duration = Duration::from_secs(120);
    const SKIPS_DOWN_NODES: bool = true;

    async fn connect(&self, node: usize) -> io::Result<Wire> {
        Wire::connect(self.setting.address(node)).await
    }

    fn is_usable(wire: &Wire) -> bool {
        wire.is_usable()
    }

    /// The nodes share the storing of the values.
    async fn prepare(&self, wire: &mut Wire, node: usize) -> Result<Option<String>> {
        for index in (0..self.keys).filter(|index| self.first_nodes[index % self.first_nodes.len()] == node) {
            let (path, value) = self.entry(index);
            if !wire.is_usable() {
                *wire = self.connect(node).await?;
            }
            let stored =
                exchange(wire, &request("POST", "dht", &path, &[], Some(&format!(r#"{{"data":"{value}"}}"#)))).await?;
            ensure!(stored.status == 200, "storing a value gives status {}", stored.status);
        }
        Ok(None)
    }

    fn burst(&self) -> usize {
        self.setting.workload.askers.unwrap_or(3)
    }

    fn action(&self, number: u64) -> Option<Action> {
        Some(Action::Named { name: "lookup", number: number / self.burst() as u64, mark: None })
    }

    /// It is over at the first value, though some nodes would go on searching for more.
    async fn perform(&self, wire: &mut Wire, _: usize, action: Action) -> io::Result<Reply> {
        let Action::Named { number, .. } = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let (path, value) = self.entry(Dice::new(self.setting.seed, STREAM + number).below(self.keys as u64) as usize);
        wire.send(&request("GET", "dht", &path, &[("Connection", "close")], None)).await?;
        wire.is_closing = true;
        loop {
            let has_more = wire.try_fill().await?;
            let answer = String::from_utf8_lossy(wire.unread());
            match answer
                .split_once(r#""data":"#)
                .and_then(|(_, rest)| rest.trim_start().strip_prefix('"')?.split_once('"'))
            {
                Some((found, _)) if found == value => return Ok(Reply::Done),
                Some(_) => return Ok(Reply::Wrong("another value was found".into())),
                None if !has_more && answer.is_empty() => return Err(io::ErrorKind::ConnectionReset.into()),
                None if !has_more || answer.ends_with("\r\n0\r\n\r\n") => {
                    return Ok(Reply::Refused("not found".into()));
                }
                None => {}
            }
        }
    }

    async fn members(&self, _: &mut Wire) -> Result<Vec<i64>> {
        bail!("the dht workload keeps no set")
    }
}
