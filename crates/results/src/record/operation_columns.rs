//! Converts what an operation did to the columns `action`, `key`, `value` and `data`, and back.

use super::operation_data::OperationData;
use super::service::OperationAction;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// The stored form of an operation's action and data. Except in a read of a register, `value` is set only if the
/// operation changes data.
pub(crate) struct OperationColumns<Text> {
    pub action: Text,
    pub key: Option<i64>,
    pub value: Option<i64>,
    /// JSON, whose shape depends on the action.
    pub data: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct StoredTransfer {
    from: i64,
    to: i64,
}

#[derive(Serialize, Deserialize)]
struct StoredCas {
    from: Option<i64>,
    to: i64,
}

#[derive(Serialize, Deserialize)]
struct StoredDequeue {
    limit: u32,
    messages: Vec<i64>,
}

impl OperationColumns<&'static str> {
    pub fn encode(action: OperationAction, data: &OperationData) -> Self {
        use OperationAction::*;
        let (name, key, value) = match action {
            Request(number) => ("request", Some(number as i64), None),
            Custom { name, number, mark } => (name, Some(number as i64), mark),
            Add(value) => ("add", None, Some(value)),
            Write { key, value } => ("write", Some(key), Some(value)),
            Read { key, value } => ("read", Some(key), value),
            Cas { key, to, swapped: true, .. } => ("cas", Some(key), Some(to)),
            Cas { key, swapped: false, .. } => ("cas-mismatch", Some(key), None),
            Transaction { number, writes: true } => ("txn", Some(number as i64), Some(number as i64)),
            Transaction { number, writes: false } => ("read-txn", Some(number as i64), None),
            Transfer { amount, .. } => ("transfer", None, Some(amount)),
            ReadBalances => ("read-balances", None, None),
            Increment(delta) => ("increment", None, Some(delta)),
            ReadCounter(_) => ("read-counter", None, None),
            Enqueue { key, value } => ("enqueue", Some(key), Some(value)),
            Dequeue { key, .. } => ("dequeue", Some(key), None),
        };
        let data = match (action, data) {
            (Cas { from, to, .. }, _) => Some(json!(StoredCas { from, to })),
            (Transfer { from, to, .. }, _) => Some(json!(StoredTransfer { from, to })),
            (ReadCounter(count), _) => count.map(Into::into),
            (Dequeue { limit, .. }, OperationData::Messages(messages)) => {
                Some(json!(StoredDequeue { limit, messages: messages.clone() }))
            }
            (Dequeue { limit, .. }, _) => Some(json!(StoredDequeue { limit, messages: Vec::new() })),
            (_, OperationData::Steps(steps)) => Some(json!(steps)),
            (_, OperationData::Balances(balances)) => Some(json!(balances)),
            (_, OperationData::AcknowledgedWrite(label)) => Some(json!({ "acknowledged": label })),
            (_, OperationData::Messages(_) | OperationData::None) => None,
        };
        Self { action: name, key, value, data: data.map(|data| data.to_string()) }
    }
}

impl OperationColumns<&str> {
    /// Returns `None` for an operation that is part of no history, such as a plain request.
    pub fn decode(&self) -> Result<Option<(OperationAction, OperationData)>> {
        use OperationAction::*;
        let key = || self.key.context("the operation has no key");
        let value = || self.value.context("the operation has no value");
        let json = self.data.as_deref().unwrap_or("null");
        let mut data = OperationData::None;
        let action = match self.action {
            "add" => Add(value()?),
            "write" => Write { key: key()?, value: value()? },
            "read" => Read { key: key()?, value: self.value },
            "cas" | "cas-mismatch" => {
                let StoredCas { from, to } = serde_json::from_str(json)?;
                Cas { key: key()?, from, to, swapped: self.value.is_some() }
            }
            "txn" | "read-txn" if self.data.is_some() => {
                data = OperationData::Steps(serde_json::from_str(json)?);
                Transaction { number: key()? as u64, writes: self.value.is_some() }
            }
            "transfer" if self.data.is_some() => {
                let StoredTransfer { from, to } = serde_json::from_str(json)?;
                Transfer { from, to, amount: value()? }
            }
            "read-balances" => {
                data = OperationData::Balances(serde_json::from_str::<Option<_>>(json)?.unwrap_or_default());
                ReadBalances
            }
            "increment" => Increment(value()?),
            "read-counter" => ReadCounter(serde_json::from_str(json)?),
            "enqueue" => Enqueue { key: key()?, value: value()? },
            "dequeue" => {
                let StoredDequeue { limit, messages } = serde_json::from_str(json)?;
                data = OperationData::Messages(messages);
                Dequeue { key: key()?, limit }
            }
            _ => return Ok(None),
        };
        Ok(Some((action, data)))
    }
}
