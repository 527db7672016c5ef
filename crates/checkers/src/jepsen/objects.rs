//! Reads the Jepsen histories of sets, counters, banks and queues, whose operations are each one call on one object.

use super::fields::{JepsenEntry, excerpt};
use super::labels::JepsenHistorySource;
use super::order::{JepsenEntryOrder, order_by_time};
use super::origin::JepsenOperationOrigin;
use super::pairing::{JepsenOperationReader, PairedOperation, read_operations};
use super::values::{JepsenValueInterner, parse_value};
use crate::counter::CounterAction;
use crate::history::RegisterValue;
use crate::queue::QueueAction;
use crate::set_history::SetAction;
use crate::timed::TimedOperation;
use anyhow::{Context, Result, bail};
use serde_json::Value as Json;
use std::collections::BTreeMap;

/// One call in a Jepsen history, with the key taken off its value.
pub struct JepsenCall<'a> {
    function: &'a str,
    /// The value of the invocation.
    argument: &'a Json,
    /// The value of the completion, if the call succeeded.
    result: Option<&'a Json>,
}

/// The action of an operation on one kind of object.
pub trait JepsenObjectAction: Sized {
    const SUBJECT: &str;
    /// The names of the operations, of which the first is the one that writes.
    const FUNCTIONS: &[&str];

    /// Whether the result of a read is a key and a value, as Jepsen writes it for independent keys.
    fn is_keyed_result(_result: &Json) -> bool {
        false
    }

    /// Returns `None` for a call that has no bearing on the check.
    fn parse(call: JepsenCall, values: &mut JepsenValueInterner) -> Result<Option<Self>>;
}

/// The operations on each object of a history. A file without keys has one object, under `None`.
pub type JepsenObjectHistories<Action> = BTreeMap<RegisterValue, Vec<TimedOperation<Action>>>;

/// Parses the text of a history. An error names its line.
pub fn parse_objects<Action: JepsenObjectAction>(
    text: &str,
    order: JepsenEntryOrder,
) -> Result<(JepsenObjectHistories<Action>, JepsenHistorySource)> {
    let mut reader =
        ObjectReader { objects: BTreeMap::new(), origins: Vec::new(), has_pairs: has_keyed_reads::<Action>(text) };
    let context = read_operations(text, order, &mut reader)?;
    let ObjectReader { mut objects, mut origins, .. } = reader;
    if order == JepsenEntryOrder::Time {
        order_by_time(&mut origins)?;
        objects.values_mut().flatten().for_each(|operation| operation.span = origins[operation.id].span());
    }
    Ok((objects, JepsenHistorySource { context, origins }))
}

/// Whether the first read that succeeded returned a key with its value. Every value is then such a pair.
fn has_keyed_reads<Action: JepsenObjectAction>(text: &str) -> bool {
    let mut entries = super::entries::JepsenEntryReader::new(text);
    let mut entries = std::iter::from_fn(|| entries.next().ok()?.map(JepsenEntry));
    let read =
        entries.find(|entry| entry.name_in(":type") == Some("ok") && entry.name_in(":f") != Some(Action::FUNCTIONS[0]));
    read.is_some_and(|entry| entry.get(":value").is_some_and(Action::is_keyed_result))
}

struct ObjectReader<Action> {
    objects: JepsenObjectHistories<Action>,
    origins: Vec<JepsenOperationOrigin>,
    /// Whether each value is a key and a value.
    has_pairs: bool,
}

struct ObjectRequest {
    function: &'static str,
    key: RegisterValue,
    argument: Json,
}

impl<Action> ObjectReader<Action> {
    fn key_and_value<'e>(
        &self,
        entry: &'e JepsenEntry,
        values: &mut JepsenValueInterner,
    ) -> Result<(RegisterValue, &'e Json)> {
        let value = entry.get(":value").unwrap_or(&Json::Null);
        match value.as_array().map(Vec::as_slice) {
            Some([key, value]) if self.has_pairs => Ok((values.intern(key)?, value)),
            _ if self.has_pairs && !value.is_null() => {
                bail!("the :value is {}; like the others it must be [key value]", excerpt(value))
            }
            _ => Ok((values.intern(entry.get(":key").unwrap_or(&Json::Null))?, value)),
        }
    }
}

impl<Action: JepsenObjectAction> JepsenOperationReader for ObjectReader<Action> {
    type Request = ObjectRequest;
    const SUBJECT: &str = Action::SUBJECT;

    fn knows_function(function: &str) -> bool {
        Action::FUNCTIONS.contains(&function)
    }

    fn invoke(&mut self, entry: &JepsenEntry, values: &mut JepsenValueInterner) -> Result<ObjectRequest> {
        let Some(&function) = Action::FUNCTIONS.iter().find(|&&name| entry.name_in(":f") == Some(name)) else {
            bail!(
                ":f is {}; a {}'s history has only {}, so choose another --model or remove the entry",
                excerpt(entry.required(":f")?),
                Action::SUBJECT,
                Action::FUNCTIONS.join(", ")
            );
        };
        let (key, argument) = self.key_and_value(entry, values)?;
        // A bad argument is reported on its own line.
        Action::parse(JepsenCall { function, argument, result: None }, values)?;
        Ok(ObjectRequest { function, key, argument: argument.clone() })
    }

    fn complete(&mut self, operation: PairedOperation<ObjectRequest>, values: &mut JepsenValueInterner) -> Result<()> {
        let PairedOperation { request: ObjectRequest { function, key, argument }, origin, answer } = operation;
        let (answered_key, result) = answer.map(|entry| self.key_and_value(entry, values)).transpose()?.unzip();
        if let Some(action) = Action::parse(JepsenCall { function, argument: &argument, result }, values)? {
            let operation = TimedOperation { id: self.origins.len(), span: origin.span(), action };
            self.objects.entry(key.or(answered_key.flatten())).or_default().push(operation);
        }
        self.origins.push(origin);
        Ok(())
    }
}

fn parse_integer(value: &Json) -> Result<i64> {
    let whole = || value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() < super::edn::MAX_EXACT_FLOAT);
    value
        .as_i64()
        .or_else(|| Some(whole()? as i64))
        .with_context(|| format!("{} is given; it must be a whole number", excerpt(value)))
}

/// Reads the members of a set, or the messages of a queue. Nil is an empty collection.
fn parse_elements(value: &Json, values: &mut JepsenValueInterner) -> Result<Vec<i64>> {
    match value {
        Json::Null => Ok(Vec::new()),
        Json::Array(elements) => elements.iter().map(|element| values.intern_any(element)).collect(),
        _ => bail!("{} was returned; it must be a set or a list, or else choose another --model", excerpt(value)),
    }
}

impl JepsenObjectAction for SetAction {
    const SUBJECT: &str = "set";
    const FUNCTIONS: &[&str] = &["add", "read"];

    fn is_keyed_result(result: &Json) -> bool {
        matches!(result.as_array().map(Vec::as_slice), Some([key, Json::Array(_) | Json::Null]) if !key.is_array())
    }

    fn parse(call: JepsenCall, values: &mut JepsenValueInterner) -> Result<Option<Self>> {
        match call.function {
            "add" => Ok(Some(Self::Add(values.intern_any(call.argument)?))),
            _ => call.result.map(|members| parse_elements(members, values).map(Self::Read)).transpose(),
        }
    }
}

impl JepsenObjectAction for CounterAction {
    const SUBJECT: &str = "counter";
    const FUNCTIONS: &[&str] = &["add", "read"];

    fn is_keyed_result(result: &Json) -> bool {
        result.is_array()
    }

    fn parse(call: JepsenCall, _: &mut JepsenValueInterner) -> Result<Option<Self>> {
        Ok(match (call.function, call.result) {
            // Without a read, nothing shows that the values are pairs, and nothing depends on it.
            ("add", _) => Some(Self::Add(parse_integer(call.argument.get(1).unwrap_or(call.argument))?)),
            (_, Some(Json::Null)) => Some(Self::Read(0)),
            (_, Some(count)) => Some(Self::Read(parse_integer(count)?)),
            (_, None) => None,
        })
    }
}

/// The accounts that a read of a bank returned, each with its balance.
pub struct JepsenBalances(pub Vec<(i64, Option<i64>)>);

impl JepsenObjectAction for JepsenBalances {
    const SUBJECT: &str = "bank";
    const FUNCTIONS: &[&str] = &["transfer", "read"];

    fn is_keyed_result(result: &Json) -> bool {
        result.get(1).is_some_and(Json::is_object)
    }

    fn parse(call: JepsenCall, values: &mut JepsenValueInterner) -> Result<Option<Self>> {
        let accounts: Vec<(Json, &Json)> = match call.result.filter(|_| call.function == "read") {
            None => return Ok(None),
            Some(Json::Null) => Vec::new(),
            Some(Json::Object(map)) => {
                map.iter().map(|(name, it)| (parse_value(name).unwrap_or(name.as_str().into()), it)).collect()
            }
            Some(Json::Array(list)) => (0..).map(Json::from).zip(list).collect(),
            Some(other) => bail!("{} was returned; it must be a map from accounts to balances", excerpt(other)),
        };
        let parse = |(account, balance): (Json, &Json)| {
            Ok((values.intern_any(&account)?, (!balance.is_null()).then(|| parse_integer(balance)).transpose()?))
        };
        accounts.into_iter().map(parse).collect::<Result<_>>().map(|balances| Some(Self(balances)))
    }
}

impl JepsenObjectAction for QueueAction {
    const SUBJECT: &str = "queue";
    /// A `poll` returns a batch of at most as many messages as its invocation says.
    const FUNCTIONS: &[&str] = &["enqueue", "dequeue", "drain", "poll"];

    fn parse(call: JepsenCall, values: &mut JepsenValueInterner) -> Result<Option<Self>> {
        let result = call.result.unwrap_or(&Json::Null);
        let (messages, limit) = match call.function {
            "enqueue" => return Ok(Some(Self::Enqueue(values.intern_any(call.argument)?))),
            "dequeue" if result.is_null() => (Vec::new(), 1),
            "dequeue" => (vec![values.intern_any(result)?], 1),
            _ => (parse_elements(result, values)?, call.argument.as_u64().map_or(usize::MAX, |limit| limit as usize)),
        };
        let is_exhaustive = messages.is_empty() || call.function == "drain";
        Ok(Some(Self::Dequeue { messages, limit, is_exhaustive }))
    }
}
