//! `dht`: lookups in a distributed hash table, through each node's HTTP gateway as OpenDHT has it.

use super::http::{build_request, round_trip};
use super::stream::BufferedTcpStream;
use super::{OperationResult, WorkloadDriver, WorkloadDriverConfig};
use anyhow::{Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use results::service::OperationAction;
use rng::SeededRng;
use sha1::{Digest, Sha1};
use std::io;
use std::time::Duration;

const RNG_STREAM: u64 = 1 << 57;

pub struct DhtDriver {
    config: WorkloadDriverConfig,
    /// Those that are there from the start.
    initial_nodes: Vec<usize>,
    keys: usize,
}

impl DhtDriver {
    pub fn new(config: WorkloadDriverConfig) -> Self {
        let mut first_nodes = config.layout.resolve(&config.workload.target);
        first_nodes.retain(|&node| !config.layout.hosts[node].is_spare);
        Self { initial_nodes: first_nodes, keys: config.workload.keys.unwrap_or(100) as usize, config }
    }

    /// The path of its key, and its value in Base64. The key is the one that BitTorrent's table would give the value.
    fn entry(&self, index: usize) -> (String, String) {
        let value = format!("faultload {} {index}.", self.config.seed);
        let key: String =
            Sha1::digest(format!("{}:{value}", value.len())).iter().map(|byte| format!("{byte:02x}")).collect();
        (format!("/{key}"), BASE64_STANDARD.encode(value))
    }
}

impl WorkloadDriver for DhtDriver {
    type Connection = BufferedTcpStream;
    const SETUP_TIMEOUT: Duration = Duration::from_secs(120);
    const SKIPS_DOWN_NODES: bool = true;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        BufferedTcpStream::connect(self.config.address(node)).await
    }

    fn is_usable(stream: &BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    /// The nodes share the storing of the values.
    async fn prepare(&self, stream: &mut BufferedTcpStream, node: usize) -> Result<Option<String>> {
        for index in (0..self.keys).filter(|index| self.initial_nodes[index % self.initial_nodes.len()] == node) {
            let (path, value) = self.entry(index);
            if !stream.is_usable() {
                *stream = self.connect(node).await?;
            }
            let stored = round_trip(
                stream,
                &build_request("POST", "dht", &path, &[], Some(&format!(r#"{{"data":"{value}"}}"#))),
            )
            .await?;
            ensure!(stored.status == 200, "storing a value gives status {}", stored.status);
        }
        Ok(None)
    }

    fn burst_size(&self) -> usize {
        self.config.workload.askers.unwrap_or(3)
    }

    fn custom_action(&self, number: u64) -> Option<OperationAction> {
        Some(OperationAction::Custom { name: "lookup", number: number / self.burst_size() as u64, mark: None })
    }

    /// It is over at the first value, though some nodes would go on searching for more.
    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        _: usize,
        action: OperationAction,
    ) -> io::Result<OperationResult> {
        let OperationAction::Custom { number, .. } = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let (path, value) =
            self.entry(SeededRng::new(self.config.seed, RNG_STREAM + number).below(self.keys as u64) as usize);
        stream.send(&build_request("GET", "dht", &path, &[("Connection", "close")], None)).await?;
        stream.is_closing = true;
        loop {
            let has_more = stream.try_fill().await?;
            let answer = String::from_utf8_lossy(stream.unread());
            match answer
                .split_once(r#""data":"#)
                .and_then(|(_, rest)| rest.trim_start().strip_prefix('"')?.split_once('"'))
            {
                Some((found, _)) if found == value => return Ok(OperationResult::Success),
                Some(_) => return Ok(OperationResult::Wrong("another value was found".into())),
                None if !has_more && answer.is_empty() => return Err(io::ErrorKind::ConnectionReset.into()),
                None if !has_more || answer.ends_with("\r\n0\r\n\r\n") => {
                    return Ok(OperationResult::Rejected("not found".into()));
                }
                None => {}
            }
        }
    }

    async fn read_set(&self, _: &mut BufferedTcpStream) -> Result<Vec<i64>> {
        bail!("the dht workload keeps no set")
    }
}
