//! What the operations of the append, bank, counter and queue checks record, and what those checks are told.

use checkers::ConsistencyLevel;
use serde::{Deserialize, Serialize};

/// The part of an operation that has no fixed size.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum OperationData {
    #[default]
    None,
    /// The steps of a transaction, whatever its outcome. Its reads count only if it succeeded.
    Steps(Vec<TransactionStep>),
    /// Each account that a read returned, with its balance.
    Balances(Vec<(i64, Option<i64>)>),
    /// The messages that a dequeue returned, in order. There are none if the queue was empty.
    Messages(Vec<i64>),
    /// The service acknowledged the write of a scenario, whatever became of the later steps; holds what users call that
    /// write, such as `order 17`.
    AcknowledgedWrite(String),
}

/// One step of a transaction on lists. In JSON it is one of Maelstrom's triples, `["append", 1, 5]` or `["r", 1, [5]]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "MaelstromTriple", into = "MaelstromTriple")]
pub enum TransactionStep {
    /// Appends a value that no other step appends to this key.
    Append { key: i64, value: i64 },
    /// Reads a list. It is `None` before the answer has come, and may be so for an empty list.
    Read { key: i64, list: Option<Vec<i64>> },
}

#[derive(Serialize, Deserialize)]
struct MaelstromTriple(MaelstromFunction, i64, MaelstromValue);

#[derive(Serialize, Deserialize)]
enum MaelstromFunction {
    #[serde(rename = "append")]
    Append,
    #[serde(rename = "r")]
    Read,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a step ends with a whole number, a list of whole numbers, or null")]
enum MaelstromValue {
    Element(i64),
    List(Option<Vec<i64>>),
}

impl From<TransactionStep> for MaelstromTriple {
    fn from(step: TransactionStep) -> Self {
        match step {
            TransactionStep::Append { key, value } => {
                Self(MaelstromFunction::Append, key, MaelstromValue::Element(value))
            }
            TransactionStep::Read { key, list } => Self(MaelstromFunction::Read, key, MaelstromValue::List(list)),
        }
    }
}

impl TryFrom<MaelstromTriple> for TransactionStep {
    type Error = &'static str;

    fn try_from(MaelstromTriple(function, key, value): MaelstromTriple) -> Result<Self, Self::Error> {
        match (function, value) {
            (MaelstromFunction::Append, MaelstromValue::Element(value)) => Ok(Self::Append { key, value }),
            (MaelstromFunction::Read, MaelstromValue::List(list)) => Ok(Self::Read { key, list }),
            (MaelstromFunction::Append, _) => Err("an append has one number"),
            (MaelstromFunction::Read, _) => Err("a read has a list or null"),
        }
    }
}

/// What a check needs to know besides the history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HistoryCheckParameters {
    Append {
        /// The level that the service claims.
        consistency: ConsistencyLevel,
    },
    Bank {
        accounts: Vec<i64>,
        /// The sum of all balances.
        total: i64,
        /// Whether a balance may be negative.
        negative_balances: bool,
    },
    Counter {
        initial: i64,
    },
    Queue {
        /// Whether messages must be delivered in the order in which they were enqueued.
        ordered: bool,
        /// Whether the broker may deliver a message more than once.
        redelivers: bool,
    },
}
