//! The workload: an open loop of operations, on a thread of its own in the network of the workload's host.
//!
//! A kind of workload is one file with a [`Driver`]. Pace, connections, timeouts and the record are the [`generator`]'s.

mod command;
mod control;
mod etcd;
mod generator;
mod http;
mod pace;
mod postgres;
mod redis;
mod wire;

pub use control::{Change, Control};
pub use http::fetch;

use crate::director::{Recorder, Stage};
use crate::file::types::{Check, Workload, WorkloadKind};
use crate::file::{Checker, Verdict};
use crate::host::Host;
use crate::layout::Layout;
use anyhow::{Context, Result};
use generator::Generator;
use linux::process::{self, Pid};
use results::service::{self, Action};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

/// What a service says to an operation.
pub enum Reply {
    Done,
    /// To a read. `None` if the register is empty.
    Value(Option<i64>),
    /// An error after which the operation is known not to have happened.
    Refused(String),
    /// An error after which it may have.
    Doubtful(String),
    Wrong(String),
}

impl Reply {
    fn of_register(text: Option<&str>) -> Self {
        text.map(str::parse)
            .transpose()
            .map_or_else(|_| Self::Wrong(format!("the register holds {:?}", text.unwrap_or_default())), Self::Value)
    }
}

/// Speaks one protocol. Nodes are known by their index among the hosts. After an I/O error, or when a future is
/// dropped, the connection is not used again.
pub trait Driver: 'static {
    type Connection;
    /// The most at once to each node, unless the file says.
    const CONNECTIONS: usize = 512;

    async fn connect(&self, node: usize) -> io::Result<Self::Connection>;

    /// Whether one that has been idle can still be used.
    fn is_usable(connection: &Self::Connection) -> bool;

    async fn perform(&self, connection: &mut Self::Connection, node: usize, action: Action) -> io::Result<Reply>;

    /// All the members of the set, as the node has it.
    async fn members(&self, connection: &mut Self::Connection) -> Result<Vec<i64>>;

    /// Is tried on each target before time is measured, until it succeeds on all. May give a note.
    async fn prepare(&self, _connection: &mut Self::Connection, _node: usize) -> Result<Option<String>> {
        Ok(None)
    }

    /// Where an operation goes whose turn is `node`'s.
    async fn route(&self, node: usize) -> io::Result<usize> {
        Ok(node)
    }

    /// An operation on the node has not succeeded.
    fn note_failure(&self, _node: usize) {}

    /// Which of the running targets hold the truth at the end. Fails while that is not settled.
    async fn authorities(&self, running: &[usize]) -> Result<Vec<usize>> {
        Ok(running.into())
    }
}

/// What a driver is made from.
#[derive(Clone)]
pub struct Setting {
    pub workload: Workload,
    pub layout: Layout,
    /// The workload's own.
    pub host: Host,
    pub seed: u64,
    pub control: Arc<Control>,
    pub recorder: Recorder,
}

impl Workload {
    pub fn port(&self) -> u16 {
        self.port.unwrap_or([80, 6379, 2379, 5432, 0][self.kind as usize])
    }
}

impl Setting {
    fn address(&self, node: usize) -> SocketAddr {
        (self.layout.hosts[node].address, self.workload.port()).into()
    }

    fn name(&self, node: usize) -> &str {
        &self.layout.hosts[node].name
    }
}

pub enum Order {
    Prepare,
    /// Is carried out when the last operation has ended.
    Run {
        origin: Instant,
        duration: Duration,
    },
    /// Reads what the checker needs at the end. With whether each host is running.
    Inspect {
        running: Vec<bool>,
    },
}

type Orders = mpsc::UnboundedReceiver<(Order, oneshot::Sender<Result<()>>)>;

/// The way to the workload's thread.
pub struct Clients(mpsc::UnboundedSender<(Order, oneshot::Sender<Result<()>>)>);

impl Clients {
    pub fn start(stage: &Stage, keeper: Pid) -> Result<Self> {
        let (layout, (sender, mut orders)) = (stage.variant.layout.clone(), mpsc::unbounded_channel());
        let (workload, own) =
            stage.variant.experiment.workload.clone().zip(layout.workload()).context("there is no workload")?;
        let (host, control, recorder) = (stage.nodes[own].host.clone(), stage.control.clone(), stage.recorder.clone());
        let setting = Setting { workload, layout, host, seed: stage.seed, control, recorder };
        std::thread::Builder::new().name("workload".into()).spawn(move || {
            if let (Err(error), Some((_, reply))) = (live(setting, keeper, &mut orders), orders.blocking_recv()) {
                let _ = reply.send(Err(error));
            }
        })?;
        Ok(Self(sender))
    }

    pub async fn carry_out(&self, order: Order) -> Result<()> {
        let (reply, done) = oneshot::channel();
        let _ = self.0.send((order, reply));
        done.await.context("the workload has failed")?
    }
}

fn live(setting: Setting, keeper: Pid, orders: &mut Orders) -> Result<()> {
    process::join_network_of(keeper).context("cannot enter the workload's host")?;
    let (runtime, own) = (tokio::runtime::Builder::new_current_thread().enable_all().build()?, setting.clone());
    tokio::task::LocalSet::new().block_on(&runtime, async {
        match setting.workload.kind {
            WorkloadKind::Http => Generator::serve(http::Http::new(own)?, setting, orders).await,
            WorkloadKind::Redis => Generator::serve(redis::Redis::new(own), setting, orders).await,
            WorkloadKind::Etcd => Generator::serve(etcd::Etcd(own), setting, orders).await,
            WorkloadKind::Postgres => Generator::serve(postgres::Postgres(own), setting, orders).await,
            WorkloadKind::Command => Generator::serve(command::Command(own), setting, orders).await,
        }
    })
}

pub fn checker_for(workload: &Workload) -> Option<service::Check> {
    match workload.check.unwrap_or(if workload.kind == WorkloadKind::Http { Check::None } else { Check::Set }) {
        Check::Set => Some(service::Check::Set),
        Check::Register => Some(service::Check::Register),
        Check::None => None,
    }
}

pub fn check(checker: &Checker, workload: &Workload) -> Verdict {
    let (name, own): (_, &[&str]) = match workload.kind {
        WorkloadKind::Http => ("http", &["path", "method", "headers", "body", "mask"]),
        WorkloadKind::Redis => ("redis", &["check", "keys", "password", "sentinels", "sentinel_port", "master"]),
        WorkloadKind::Etcd => ("etcd", &["check", "keys", "reads"]),
        WorkloadKind::Postgres => ("postgres", &["check", "keys", "user", "database", "password"]),
        WorkloadKind::Command => ("command", &["check", "keys", "command"]),
    };
    let common = ["kind", "target", "port", "rate", "timeout", "connections", "site"];
    checker.only_keys("workload", &format!("the {name} workload"), &[&common, own].concat())?;
    checker.names("workload/target", &workload.target, false)?;
    let has_first = checker.layout.named(&workload.target).iter().any(|&node| !checker.layout.hosts[node].is_spare);
    checker.require(has_first, "workload/target", "the workload needs a target that is there from the start")?;
    checker.names("workload/sentinels", &workload.sentinels, false)?;
    let is_sane = |rate| rate > 0.0 && rate <= control::HIGHEST_RATE;
    checker.require(
        workload.rate.is_none_or(is_sane),
        "workload/rate",
        "the rate is above 0 and at most 10 million a second",
    )?;
    checker.require(
        workload.timeout.is_none_or(|time| !time.0.is_zero()),
        "workload/timeout",
        "no answer comes in no time",
    )?;
    checker.require(
        workload.connections.is_none_or(|count| (1..=20_000).contains(&count)),
        "workload/connections",
        "connections is from 1 to 20000",
    )?;
    checker.require(workload.keys != Some(0), "workload/keys", "keys is from 1")?;
    let is_command = workload.kind == WorkloadKind::Command;
    checker.require(
        !is_command || workload.command.is_some(),
        "workload",
        "the command workload needs the key command",
    )?;
    checker.require(
        is_command || workload.check != Some(Check::None),
        "workload/check",
        "this workload's check is set or register",
    )?;
    http::check(checker, workload)
}
