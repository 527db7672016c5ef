//! The `dht` workload: lookups in a distributed hash table, through an HTTP gateway like OpenDHT's on each node.

use crate::check_keys::{WorkloadOperationFamily, validate_key_count};
use crate::driver::{WorkloadDriverContext, WorkloadOperationResult, WorkloadProtocolDriver};
use crate::generator::{DynLoadGenerator, new_generator};
use crate::kind::WorkloadKindBehavior;
use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clients::http::{build_request, round_trip};
use clients::stream::BufferedTcpStream;
use results::service::OperationAction;
use rng::SeededRng;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha1::{Digest, Sha1};
use spec::{ExperimentKeyValidator, ValidationResult, require};
use std::io;
use std::rc::Rc;
use std::time::Duration;

/// The first of the random streams from which lookups draw their keys, one stream for each lookup.
const RNG_STREAM: u64 = 1 << 57;
/// The end of an HTTP body in chunked encoding.
const LAST_CHUNK: &str = "\r\n0\r\n\r\n";

/// A workload that stores values in a distributed hash table before the run, and then looks them up.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct DhtWorkload {
    /// How many values are stored. The default is 100.
    keys: Option<u32>,
    /// How many nodes look up the same key at once. The default is 3.
    askers: Option<usize>,
}

impl WorkloadKindBehavior for DhtWorkload {
    fn default_port(&self, _: bool) -> u16 {
        8080
    }

    fn fixed_operation_mix(&self) -> Option<WorkloadOperationFamily> {
        Some(WorkloadOperationFamily::Requests)
    }

    fn validate(&self, _: &ExperimentKeyValidator) -> ValidationResult {
        validate_key_count(self.keys)?;
        require(self.askers.is_none_or(|count| (1..=100).contains(&count)), "askers", "askers is from 1 to 100")
    }

    fn generator(&self, context: &WorkloadDriverContext) -> Result<Rc<dyn DynLoadGenerator>> {
        let mut initial_nodes = context.layout.resolve(&context.keys.target);
        initial_nodes.retain(|&node| !context.layout.hosts[node].is_spare);
        let driver = DhtDriver {
            context: context.clone(),
            initial_nodes,
            entry_count: self.keys.unwrap_or(100) as usize,
            askers: self.askers.unwrap_or(3),
        };
        new_generator(driver, context)
    }
}

/// Performs the stores and the lookups of the `dht` workload.
struct DhtDriver {
    context: WorkloadDriverContext,
    /// The targets that run from the start, which leaves out the spare ones.
    initial_nodes: Vec<usize>,
    entry_count: usize,
    askers: usize,
}

/// One key and value that the `dht` workload stores in the hash table.
struct DhtEntry {
    /// The key, as the path of an HTTP request.
    path: String,
    base64_value: String,
}

impl DhtDriver {
    /// The entry with this index. Its key is the SHA-1 of the bencoded value, as BitTorrent's DHT requires.
    fn entry(&self, index: usize) -> DhtEntry {
        let value = format!("faultload {} {index}.", self.context.seed);
        let hash = Sha1::digest(format!("{}:{value}", value.len()));
        let key: String = hash.iter().map(|byte| format!("{byte:02x}")).collect();
        DhtEntry { path: format!("/{key}"), base64_value: BASE64_STANDARD.encode(value) }
    }
}

/// Finds the first complete `"data"` string in a gateway's response, which may not have arrived whole yet.
fn first_value(response: &str) -> Option<&str> {
    let (_, rest) = response.split_once(r#""data":"#)?;
    let (value, _) = rest.trim_start().strip_prefix('"')?.split_once('"')?;
    Some(value)
}

impl WorkloadProtocolDriver for DhtDriver {
    type Connection = BufferedTcpStream;
    const SETUP_TIMEOUT: Duration = Duration::from_secs(120);
    const SKIPS_DOWN_NODES: bool = true;

    async fn connect(&self, node: usize) -> io::Result<BufferedTcpStream> {
        BufferedTcpStream::connect(self.context.server(node)).await
    }

    async fn is_usable(stream: &mut BufferedTcpStream) -> bool {
        stream.is_usable()
    }

    /// Stores this node's share of the entries.
    async fn prepare(&self, stream: &mut BufferedTcpStream, node: usize) -> Result<Option<String>> {
        for index in (0..self.entry_count).filter(|index| self.initial_nodes[index % self.initial_nodes.len()] == node)
        {
            let DhtEntry { path, base64_value } = self.entry(index);
            if !stream.is_usable() {
                *stream = self.connect(node).await?;
            }
            let request = build_request("POST", "dht", &path, &[], Some(&format!(r#"{{"data":"{base64_value}"}}"#)));
            let status = round_trip(stream, &request).await?.status;
            ensure!(status == 200, "storing a value gives status {status}");
        }
        Ok(None)
    }

    fn burst_size(&self) -> u32 {
        self.askers as u32
    }

    fn custom_action(&self, number: u64) -> Option<OperationAction> {
        Some(OperationAction::Custom { name: "lookup", number: number / self.askers as u64, mark: None })
    }

    /// Looks up one key. The lookup ends at the first value found, although some gateways go on searching for more.
    async fn perform(
        &self,
        stream: &mut BufferedTcpStream,
        _: usize,
        action: OperationAction,
    ) -> io::Result<WorkloadOperationResult> {
        let OperationAction::Custom { number, .. } = action else { return Err(io::ErrorKind::Unsupported.into()) };
        let index = SeededRng::new(self.context.seed, RNG_STREAM + number).below(self.entry_count as u64);
        let entry = self.entry(index as usize);
        stream.send(&build_request("GET", "dht", &entry.path, &[("Connection", "close")], None)).await?;
        stream.is_closing = true;
        loop {
            let has_more = stream.try_fill().await?;
            let response = String::from_utf8_lossy(stream.unread());
            match first_value(&response) {
                Some(found) if found == entry.base64_value => return Ok(WorkloadOperationResult::Success),
                Some(_) => return Ok(WorkloadOperationResult::Wrong("another value was found".into())),
                None if !has_more && response.is_empty() => return Err(io::ErrorKind::ConnectionReset.into()),
                None if !has_more || response.ends_with(LAST_CHUNK) => {
                    return Ok(WorkloadOperationResult::Rejected("not found".into()));
                }
                None => {}
            }
        }
    }
}
