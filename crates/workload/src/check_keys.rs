//! The keys that choose a workload's consistency check, and with it the operations that are sent.

use results::service::{ConsistencyCheckKind, ConsistencyLevel};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spec::{ValidationResult, require};
use strum::IntoStaticStr;

/// The most accounts of a bank, all of which each read returns, and the most queues, each of which is emptied at the end.
const MAX_ACCOUNTS_OR_QUEUES: u32 = 10_000;

/// The consistency check that a workload's operations are made for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum WorkloadCheckKind {
    /// Values are added to a set, and each acknowledged one must be there at the end.
    Set,
    /// Registers are read and written, and their history must be linearizable.
    Register,
    /// Transactions read lists and append to them, and must show no anomaly that their consistency level forbids.
    Append,
    /// Transactions move money between accounts, whose total must never change.
    Bank,
    /// A counter is incremented and read, and must count each acknowledged increment once.
    Counter,
    /// Messages are enqueued and dequeued, and each acknowledged one must be delivered once and in order.
    Queue,
    /// No history is checked. This is for a client that judges each answer itself, and for your own SQL.
    None,
}

/// The keys of a workload on a data store that say how its history is checked.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct ConsistencyCheckKeys {
    /// The consistency check that the operations are made for. The default is "set".
    pub check: Option<WorkloadCheckKind>,
    /// How many registers, lists, accounts or queues are in use at a time. The default is 4, or 8 accounts, or 1 queue.
    pub keys: Option<u32>,
    /// Whether half of the register check's writes are compare-and-set operations. The default is false.
    pub cas: Option<bool>,
    /// The consistency level that the append check demands, such as "snapshot-isolation". The default is the
    /// one that the server documents for its isolation level.
    pub consistency: Option<String>,
    /// Whether the queue check demands that messages are delivered in order. The default is true.
    pub ordered: Option<bool>,
    /// Whether the queue check lets the broker deliver a message more than once. The default is false.
    pub redelivers: Option<bool>,
}

/// The operations that the load generator sends.
#[derive(Clone, Copy, PartialEq)]
pub enum WorkloadOperationFamily {
    /// Independent requests, each judged by its own answer.
    Requests,
    /// Additions of distinct numbers to a set, which is read back after the run.
    SetAdditions,
    /// Reads and writes, in equal shares, on `count` registers.
    Registers { count: u32, has_cas: bool },
    /// Transactions on lists, of which `count` are in use at a time.
    ListTransactions { count: u32 },
    /// Transfers between `count` accounts, and reads of them all.
    BankTransfers { count: u32 },
    /// Increments and reads of one counter.
    CounterIncrements,
    /// Messages that are sent to `count` queues, and taken from them.
    QueueMessages { count: u32 },
}

/// Reads a consistency level that an experiment can check.
pub fn parse_consistency(text: &str) -> Result<ConsistencyLevel, String> {
    let level = text.parse::<ConsistencyLevel>().map_err(|error| error.to_string())?;
    if level.has_sessions() {
        return Err(format!("the workload shares its connections, so it has no sessions on which to check {level}"));
    }
    Ok(level)
}

impl ConsistencyCheckKeys {
    /// The operations that these keys ask for.
    pub fn operation_mix(&self) -> WorkloadOperationFamily {
        use WorkloadOperationFamily::*;
        let count = |default| self.keys.unwrap_or(default);
        match self.check.unwrap_or(WorkloadCheckKind::Set) {
            WorkloadCheckKind::Set => SetAdditions,
            WorkloadCheckKind::Register => Registers { count: count(4), has_cas: self.cas == Some(true) },
            WorkloadCheckKind::Append => ListTransactions { count: count(4) },
            WorkloadCheckKind::Bank => BankTransfers { count: count(8) },
            WorkloadCheckKind::Counter => CounterIncrements,
            WorkloadCheckKind::Queue => QueueMessages { count: count(1) },
            WorkloadCheckKind::None => Requests,
        }
    }

    /// Checks the keys for a workload, such as "the redis workload", that has the `supported` checks.
    pub fn validate(&self, workload: &str, supported: &[WorkloadCheckKind]) -> ValidationResult {
        use WorkloadCheckKind::{Append, Bank, Queue, Register};
        let check = self.check.unwrap_or(WorkloadCheckKind::Set);
        for (key, is_given, needed_check) in [
            ("check", self.check.is_some(), None),
            ("keys", self.keys.is_some(), None),
            ("cas", self.cas.is_some(), Some(Register)),
            ("consistency", self.consistency.is_some(), Some(Append)),
            ("ordered", self.ordered.is_some(), Some(Queue)),
            ("redelivers", self.redelivers.is_some(), Some(Queue)),
        ] {
            let has_use = needed_check.map_or(!supported.is_empty(), |needed| supported.contains(&needed));
            require(!is_given || has_use, key, format!("{workload} has no use for {key}; leave it out"))?;
            if let Some(needed) = needed_check.filter(|&needed| is_given && needed != check) {
                require(false, key, format!("{key} needs check = \"{}\"", <&str>::from(needed)))?;
            }
        }
        let names = supported.iter().map(<&str>::from).collect::<Vec<_>>().join(", ");
        let is_supported = self.check.is_none_or(|check| supported.contains(&check));
        require(is_supported, "check", format!("the check of {workload} is one of {names}"))?;
        validate_key_count(self.keys)?;
        require(check != Bank || self.keys != Some(1), "keys", "a transfer needs two accounts")?;
        require(
            ![Bank, Queue].contains(&check) || self.keys <= Some(MAX_ACCOUNTS_OR_QUEUES),
            "keys",
            format!("this check takes at most {MAX_ACCOUNTS_OR_QUEUES} keys"),
        )?;
        match self.consistency.as_deref().map(parse_consistency) {
            Some(Err(message)) => require(false, "consistency", message),
            _ => Ok(()),
        }
    }
}

/// Checks a workload's key `keys`.
pub fn validate_key_count(keys: Option<u32>) -> ValidationResult {
    require(keys != Some(0), "keys", "keys is from 1")
}

impl WorkloadOperationFamily {
    /// The check that is applied to a history of these operations.
    pub fn consistency_check(self) -> Option<ConsistencyCheckKind> {
        Some(match self {
            Self::Requests => return None,
            Self::SetAdditions => ConsistencyCheckKind::Set,
            Self::Registers { .. } => ConsistencyCheckKind::Register,
            Self::ListTransactions { .. } => ConsistencyCheckKind::Append,
            Self::BankTransfers { .. } => ConsistencyCheckKind::Bank,
            Self::CounterIncrements => ConsistencyCheckKind::Counter,
            Self::QueueMessages { .. } => ConsistencyCheckKind::Queue,
        })
    }

    /// Whether the check looks for what operations do to each other when they overlap. At even intervals, each would
    /// be over before the next began.
    pub fn needs_overlap(self) -> bool {
        !matches!(self, Self::Requests | Self::SetAdditions | Self::Registers { has_cas: false, .. })
    }
}
