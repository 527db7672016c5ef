//! The workload: an open loop of operations, on a thread of its own in the network of the workload's host.
//!
//! A kind of workload is one file with a [`Driver`]. Pace, connections, timeouts and the record are the [`generator`]'s.

#![forbid(unsafe_code)]

mod command;
mod config;
mod control;
mod dht;
mod etcd;
#[cfg(test)]
mod fuzzing;
mod generator;
mod http;
mod mysql;
mod overload;
mod pacer;
mod postgres;
mod redis;
mod stream;
mod tpcc;

pub use config::{ReadConsistency, TpccDatabase, Workload, WorkloadCheckKind, WorkloadKind};
pub use control::{RateChange, WorkloadControl};

use anyhow::{Context, Result};
use generator::LoadGenerator;
use linux::process;
use node::NodeAgentClient;
use results::service;
use results::service::{OperationAction, ResultsRecorder};
use spec::layout::HostLayout;
use spec::{KeyValidator, ValidationResult};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

/// What a service says to an operation.
pub enum OperationResult {
    Success,
    /// To a read. `None` if the register is empty.
    Value(Option<i64>),
    /// An error after which the operation is known not to have happened.
    Rejected(String),
    /// An error after which it may have.
    Indeterminate(String),
    Wrong(String),
}

impl OperationResult {
    fn from_register(text: Option<&str>) -> Self {
        text.map(str::parse)
            .transpose()
            .map_or_else(|_| Self::Wrong(format!("the register holds {:?}", text.unwrap_or_default())), Self::Value)
    }
}

/// An error before the measured time that trying again will not mend.
#[derive(Debug)]
struct PermanentError(String);

impl std::fmt::Display for PermanentError {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.0.fmt(output)
    }
}

/// Speaks one protocol. Nodes are known by their index among the hosts. After an I/O error, or when a future is
/// dropped, the connection is not used again.
pub(crate) trait WorkloadDriver: 'static {
    type Connection;
    /// The most at once to each node, unless the file says.
    const DEFAULT_CONNECTIONS: usize = 512;
    /// For each try at a step outside the measured time.
    const SETUP_TIMEOUT: Duration = Duration::from_secs(10);
    /// Whether its users are on the nodes, so that one which is down asks nothing.
    const SKIPS_DOWN_NODES: bool = false;

    /// How many operations are due together.
    fn burst_size(&self) -> usize {
        1
    }

    /// The operation with this number, if the driver has its own in place of those of a set or a register.
    fn custom_action(&self, _number: u64) -> Option<OperationAction> {
        None
    }

    async fn connect(&self, node: usize) -> io::Result<Self::Connection>;

    /// Whether one that has been idle can still be used.
    fn is_usable(connection: &Self::Connection) -> bool;

    async fn perform(
        &self,
        connection: &mut Self::Connection,
        node: usize,
        action: OperationAction,
    ) -> io::Result<OperationResult>;

    /// All the members of the set, as the node has it.
    async fn read_set(&self, connection: &mut Self::Connection) -> Result<Vec<i64>>;

    /// Each rule that the data has to obey, with how many rows break it. `None` if there are no such rules.
    async fn violations(&self, _connection: &mut Self::Connection) -> Result<Option<Vec<(String, u64)>>> {
        Ok(None)
    }

    /// Is tried on each target before time is measured, until it succeeds on all. May give a note.
    async fn prepare(&self, _connection: &mut Self::Connection, _node: usize) -> Result<Option<String>> {
        Ok(None)
    }

    /// Where an operation goes whose turn is `node`'s.
    async fn route(&self, node: usize) -> io::Result<usize> {
        Ok(node)
    }

    /// An operation on the node has not succeeded.
    fn on_failure(&self, _node: usize) {}

    /// Which of the running targets hold the truth at the end. Fails while that is not settled.
    async fn authoritative_nodes(&self, running: &[usize]) -> Result<Vec<usize>> {
        Ok(running.into())
    }
}

/// What a driver is made from.
#[derive(Clone)]
pub struct WorkloadDriverConfig {
    pub workload: Workload,
    pub layout: HostLayout,
    /// The workload's own.
    pub host: NodeAgentClient,
    pub seed: u64,
    pub control: Arc<WorkloadControl>,
    pub recorder: ResultsRecorder,
}

impl Workload {
    pub fn from_table(table: spec::ConfigTable) -> Result<Self, spec::ConfigError> {
        table.deserialize()
    }

    pub fn target(&self) -> &[String] {
        &self.target
    }

    pub fn site(&self) -> Option<&String> {
        self.site.as_ref()
    }

    pub fn proxy_protocol(&self) -> Option<proxy::ProxyProtocol> {
        match self.kind {
            WorkloadKind::Http | WorkloadKind::Etcd => Some(proxy::ProxyProtocol::Http),
            WorkloadKind::Redis => Some(proxy::ProxyProtocol::Redis),
            WorkloadKind::Postgres => Some(proxy::ProxyProtocol::Postgres),
            WorkloadKind::Command | WorkloadKind::Tpcc | WorkloadKind::Dht => None,
        }
    }

    pub fn consistency_check(&self) -> Option<service::ConsistencyCheck> {
        checker_for(self)
    }

    pub fn validate(&self, validator: &KeyValidator) -> ValidationResult {
        validate(validator, self)
    }

    pub fn port(&self) -> u16 {
        let of_database = if self.system == Some(TpccDatabase::Mariadb) { 3306 } else { 5432 };
        self.port.unwrap_or([80, 6379, 2379, 5432, 0, of_database, 8080][self.kind as usize])
    }

    /// Those of a host that the clients connect to.
    pub fn ports_on(&self, host: usize, layout: &HostLayout) -> impl Iterator<Item = u16> {
        let sentinel_port = self.sentinel_port.unwrap_or(redis::SENTINEL_PORT);
        let all = [(&self.target, self.port()), (&self.sentinels, sentinel_port)];
        all.into_iter().filter(move |(names, port)| *port != 0 && layout.resolve(names).contains(&host)).map(|it| it.1)
    }
}

impl WorkloadDriverConfig {
    fn address(&self, node: usize) -> SocketAddr {
        (self.workload.address.unwrap_or(self.layout.hosts[node].address), self.workload.port()).into()
    }

    fn name(&self, node: usize) -> &str {
        &self.layout.hosts[node].name
    }
}

pub enum WorkloadCommand {
    Prepare,
    /// Is carried out when the last operation has ended.
    Run {
        origin: Instant,
        duration: Duration,
    },
    /// Reads what the checker needs at the end. With whether each host is running.
    ReadFinalState {
        running: Vec<bool>,
    },
}

type WorkloadCommandReceiver = mpsc::UnboundedReceiver<(WorkloadCommand, oneshot::Sender<Result<()>>)>;

/// The way to the workload's thread.
pub struct WorkloadHandle(mpsc::UnboundedSender<(WorkloadCommand, oneshot::Sender<Result<()>>)>);

impl WorkloadHandle {
    pub fn start(config: WorkloadDriverConfig, network: OwnedFd) -> Result<Self> {
        let (sender, mut commands) = mpsc::unbounded_channel();
        std::thread::Builder::new().name("workload".into()).spawn(move || {
            if let (Err(error), Some((_, reply))) =
                (run_workload_thread(config, network, &mut commands), commands.blocking_recv())
            {
                let _ = reply.send(Err(error));
            }
        })?;
        Ok(Self(sender))
    }

    pub async fn execute(&self, command: WorkloadCommand) -> Result<()> {
        let (reply, done) = oneshot::channel();
        let _ = self.0.send((command, reply));
        done.await.context("the workload has failed")?
    }
}

fn run_workload_thread(
    config: WorkloadDriverConfig,
    network: OwnedFd,
    commands: &mut WorkloadCommandReceiver,
) -> Result<()> {
    process::enter_network_namespace(network).context("cannot enter the workload's host")?;
    let (runtime, own) = (tokio::runtime::Builder::new_current_thread().enable_all().build()?, config.clone());
    tokio::task::LocalSet::new().block_on(&runtime, async {
        match config.workload.kind {
            WorkloadKind::Http => LoadGenerator::serve(http::HttpDriver::new(own)?, config, commands).await,
            WorkloadKind::Redis => LoadGenerator::serve(redis::RedisDriver::new(own), config, commands).await,
            WorkloadKind::Etcd => LoadGenerator::serve(etcd::EtcdDriver(own), config, commands).await,
            WorkloadKind::Postgres => LoadGenerator::serve(postgres::PostgresDriver(own), config, commands).await,
            WorkloadKind::Dht => LoadGenerator::serve(dht::DhtDriver::new(own), config, commands).await,
            WorkloadKind::Tpcc => LoadGenerator::serve(tpcc::TpccDriver::new(own), config, commands).await,
            WorkloadKind::Command => LoadGenerator::serve(command::CommandDriver(own), config, commands).await,
        }
    })
}

pub fn checker_for(workload: &Workload) -> Option<service::ConsistencyCheck> {
    match workload.check.unwrap_or(if matches!(workload.kind, WorkloadKind::Http | WorkloadKind::Dht) {
        WorkloadCheckKind::None
    } else {
        WorkloadCheckKind::Set
    }) {
        WorkloadCheckKind::Set => Some(service::ConsistencyCheck::Set),
        WorkloadCheckKind::Register => Some(service::ConsistencyCheck::Register),
        WorkloadCheckKind::None => None,
    }
}

pub fn validate(validator: &KeyValidator, workload: &Workload) -> ValidationResult {
    let (name, own): (_, &[&str]) = match workload.kind {
        WorkloadKind::Http => ("http", &["path", "method", "headers", "body", "mask", "status"]),
        WorkloadKind::Tpcc => ("tpcc", &["system", "warehouses", "scale", "user", "database", "password"]),
        WorkloadKind::Dht => ("dht", &["keys", "askers"]),
        WorkloadKind::Redis => ("redis", &["check", "keys", "password", "sentinels", "sentinel_port", "master"]),
        WorkloadKind::Etcd => ("etcd", &["check", "keys", "reads"]),
        WorkloadKind::Postgres => ("postgres", &["check", "keys", "user", "database", "password"]),
        WorkloadKind::Command => ("command", &["check", "keys", "command"]),
    };
    let common = ["kind", "target", "port", "rate", "timeout", "connections", "site", "address"];
    validator.require_only_keys("workload", &format!("the {name} workload"), &[&common, own].concat())?;
    validator.validate_host_names("workload/target", &workload.target, false)?;
    let has_first =
        validator.layout.resolve(&workload.target).iter().any(|&node| !validator.layout.hosts[node].is_spare);
    validator.require(has_first, "workload/target", "the workload needs a target that is there from the start")?;
    validator.validate_host_names("workload/sentinels", &workload.sentinels, false)?;
    let is_sane = |rate| rate > 0.0 && rate <= control::MAX_RATE;
    validator.require(
        workload.rate.is_none_or(is_sane),
        "workload/rate",
        "the rate is above 0 and at most 10 million a second",
    )?;
    validator.require(
        workload.timeout.is_none_or(|time| !time.0.is_zero()),
        "workload/timeout",
        "no answer comes in no time",
    )?;
    validator.require(
        workload.connections.is_none_or(|count| (1..=20_000).contains(&count)),
        "workload/connections",
        "connections is from 1 to 20000",
    )?;
    validator.require(workload.keys != Some(0), "workload/keys", "keys is from 1")?;
    validator.require(
        workload.askers.is_none_or(|count| (1..=100).contains(&count)),
        "workload/askers",
        "askers is from 1 to 100",
    )?;
    validator.require(
        workload.warehouses.is_none_or(|count| (1..=1000).contains(&count)),
        "workload/warehouses",
        "warehouses is from 1 to 1000",
    )?;
    validator.require(workload.scale.is_none_or(|share| share.0 >= 0.01), "workload/scale", "scale is from 1% up")?;
    validator.require(
        workload.password.is_none() || workload.system != Some(TpccDatabase::Mariadb),
        "workload/password",
        "on mariadb the user can have no password",
    )?;
    validator.require(
        workload.address.is_none_or(|it| it.octets()[..2] == [10, 77]),
        "workload/address",
        "the hosts' network is 10.77.0.0/16; take an address such as 10.77.200.1",
    )?;
    let is_command = workload.kind == WorkloadKind::Command;
    validator.require(
        !is_command || workload.command.is_some(),
        "workload",
        "the command workload needs the key command",
    )?;
    validator.require(
        is_command || workload.check != Some(WorkloadCheckKind::None),
        "workload/check",
        "this workload's check is set or register",
    )?;
    http::validate(validator, workload)
}
