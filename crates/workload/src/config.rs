//! The `[workload]` table of an experiment file.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use spec::values::{ConfigDuration, StringList};

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkloadKind {
    Http,
    Redis,
    Etcd,
    Postgres,
    Command,
    Tpcc,
    Dht,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum TpccDatabase {
    Postgres,
    Mariadb,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum WorkloadCheckKind {
    /// Each acknowledged write must be there at the end.
    Set,
    /// Reads and writes must be linearizable.
    Register,
    /// For a `command` that only makes requests.
    None,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReadConsistency {
    Linearizable,
    Serializable,
}

/// The clients, on a host of their own.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub kind: WorkloadKind,
    /// Operations go round these nodes or groups, with no retries.
    pub target: StringList,
    /// By default the protocol's own.
    pub port: Option<u16>,
    /// Operations a second, whatever the answers; 100 by default.
    pub rate: Option<f64>,
    /// From when an operation is due; 1s by default.
    pub timeout: Option<ConfigDuration>,
    /// The most at once to each node; 512 by default, 32 for postgres and 8 for command.
    pub connections: Option<usize>,
    pub site: Option<String>,
    pub check: Option<WorkloadCheckKind>,
    /// How many registers there are; 4 by default.
    pub keys: Option<u32>,
    /// http: what is asked for, in turn; "/" by default.
    #[serde(default)]
    pub path: StringList,
    pub method: Option<String>,
    #[serde(default)]
    pub headers: IndexMap<String, String>,
    pub body: Option<String>,
    /// http: regular expressions for what is left out when bodies are compared.
    #[serde(default)]
    pub mask: StringList,
    /// redis: nodes that are asked which target is the master.
    #[serde(default)]
    pub sentinels: StringList,
    pub sentinel_port: Option<u16>,
    /// redis: the sentinels' name for the master; "mymaster" by default.
    pub master: Option<String>,
    /// etcd: serializable reads are answered by any member on its own.
    pub reads: Option<ReadConsistency>,
    /// postgres: both "postgres" by default.
    pub user: Option<String>,
    pub database: Option<String>,
    /// postgres and redis.
    pub password: Option<String>,
    /// A floating address in 10.77.0.0/16, in place of the targets' own.
    pub address: Option<std::net::Ipv4Addr>,
    /// http: the status of a right answer; by default any below 400 that it has before any fault.
    pub status: Option<u16>,
    /// tpcc: postgres by default.
    pub system: Option<TpccDatabase>,
    /// tpcc: 1 by default.
    pub warehouses: Option<u32>,
    /// tpcc: the share of the customers, orders and items that there are; all by default.
    pub scale: Option<spec::values::Fraction>,
    /// dht: how many nodes look up each key at once; 3 by default.
    pub askers: Option<usize>,
    /// command: your own client, which speaks JSON lines.
    pub command: Option<String>,
}
